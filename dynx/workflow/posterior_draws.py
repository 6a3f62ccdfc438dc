"""Run a model at each posterior draw, in one compiled program, and collect what `to_arviz` stores."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from tqdm.auto import tqdm

from dynx.effects.filter_noise import FilterNoise
from dynx.effects.series_law import SeriesDistribution
from dynx.engine.problem import Problem
from dynx.filters.backward_sampling import sample_backward
from dynx.filters.particle import PFConfig
from dynx.filters.posterior import Paths
from dynx.results.estimates import Simulation
from dynx.results.result import Result, raw_key
from dynx.runtime.double_call import detached
from dynx.system.series import Series
from dynx.system.system import System
from dynx.workflow.whole_model import Message, WholeModel

Trace = dict[str, Message]

# The draws go through in about this many calls of one shape, so that progress shows between them.
_PIECES = 50


class Outcome(NamedTuple):
    """What one draw gives, by site.

    Attributes:
        parameters: Latent and deterministic sites.
        terms: The log-likelihood of each time of a series, and of each entry of another observed site.
        paths: For a series, one joint draw at the observation times, and then at any `predict_times`.
        replicates: New observations of the other observed sites.
        scales: The weight that `handlers.scale` gives each series.
    """

    parameters: dict[str, Array]
    terms: dict[str, Array]
    paths: dict[str, list[dict[str, Array]]]
    replicates: dict[str, Array]
    scales: dict[str, Array]


class Replay(NamedTuple):
    """The filters that `PMMH` accepted: the words of each draw's noise, and the factor on their particles.

    A path from a fresh filter is biased. One from the very filter that was accepted is an exact draw.
    """

    noise: np.ndarray
    particle_factor: float


class _OnePath(PFConfig):
    """A particle filter whose smoother gives a single path."""

    def smooth(self, system: System, series: Series) -> Paths:
        if self.guided:
            return super().smooth(system, series)
        last, clouds = self.run(system, series, lambda predicted, updated, _: updated)
        last = last._replace(log_weights=jnp.log(self.marginal(system, last).weights))  # without undefined particles
        return sample_backward(system, series, last, clouds, self.seed, count=1)


class BoundModel(NamedTuple):
    """A model with its arguments."""

    model: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    def trace(self, values: dict[str, Array], key: Array) -> Trace:
        """The sites at one draw."""

        def drawn(site: Message) -> Array | None:
            if is_latent(site) and site["name"] in values:
                _check_plates(site, values[site["name"]])
            return values.get(site["name"]) if site["type"] == "param" or is_latent(site) else None

        model = handlers.substitute(handlers.seed(WholeModel(self.model), key), substitute_fn=drawn)
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def complete(self, draws: dict[str, Array], trace: Trace, key: Array) -> dict[str, Array]:
        """The draws that the model reads, with any discrete parameters that the sampler summed over."""
        latent = [name for name, site in trace.items() if is_latent(site)]
        read = [name for name in draws if name in latent or trace.get(name, {}).get("type") == "param"]
        draws = {name: draws[name] for name in read}
        if not (absent := [name for name in latent if name not in draws]):
            return draws
        if not all(trace[name]["fn"].has_enumerate_support for name in absent):
            raise ValueError(f"The draws lack {absent}. Pass a draw of every parameter.")
        predictive = numpyro.infer.Predictive(WholeModel(self.model), draws, return_sites=absent, infer_discrete=True)
        found = predictive(key, *self.args, **self.kwargs)
        return draws | {name: x.reshape(len(x), *np.shape(trace[name]["value"])) for name, x in found.items()}

    def outcomes(
        self,
        draws: dict[str, Array],
        keys: Array,
        smoothers: Mapping[str, PFConfig],
        bar: tqdm,
        replay: Replay | None = None,
    ) -> Outcome:
        """The outcome of each draw, stacked on the host. The sites in `smoothers` take their paths from those."""

        def one(draw: dict[str, Array], key: Array, noise: Array | None) -> Outcome:
            with (
                FilterNoise(noise, replay.particle_factor) if replay and noise is not None else contextlib.nullcontext()
            ):
                trace = self.trace(draw, key)
            return _outcome(trace, key, smoothers, has_own_noise=replay is not None)

        @jax.jit
        def run_piece(by_draw: tuple[dict[str, Array], Array, Array | None], rows: Array) -> Outcome:
            return jax.lax.map(lambda row: one(*jax.tree.map(lambda x: x[row], by_draw)), rows)

        distinct = places = np.arange(len(keys))
        if replay:  # a chain that has rejected a proposal repeats its draw, and its path with it
            columns = [
                np.asarray(leaf, float).reshape(len(keys), -1) for leaf in jax.tree.leaves((replay.noise, draws))
            ]
            _, distinct, places = np.unique(np.hstack(columns), axis=0, return_index=True, return_inverse=True)
        repeats = np.bincount(places)
        by_draw = (draws, keys, jnp.asarray(replay.noise) if replay else None)
        pieces = []
        size = math.ceil(len(distinct) / _PIECES)
        for first in range(0, len(distinct), size):
            # The last piece repeats the last draw, to keep its shape.
            rows = distinct.take(np.arange(first, first + size), mode="clip")
            pieces.append(jax.device_get(run_piece(by_draw, rows)))
            bar.update(int(repeats[first : first + size].sum()))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[places], *pieces)


def is_latent(site: Message) -> bool:
    """Whether a site is a random variable with no data."""
    return site["type"] == "sample" and not site["is_observed"]


def _check_plates(site: Message, value: Array) -> None:
    batch_shape = value.shape[: value.ndim - site["fn"].event_dim]
    for frame in site["cond_indep_stack"]:
        if len(batch_shape) >= -frame.dim and batch_shape[frame.dim] not in (1, frame.size):
            raise ValueError(
                f"Each draw of {site['name']!r} has {batch_shape[frame.dim]} entries, but the plate {frame.name!r} "
                f"has {frame.size}. Draw it for the whole plate, with no subsample_size."
            )


class _Unwrapped(NamedTuple):
    """A site's law as the model wrote it, and the masks that handlers have put around it."""

    law: dist.Distribution
    masks: list[Array | bool]


def _unwrapped(site: Message) -> _Unwrapped:
    law = site["fn"]
    masks = []
    while isinstance(law, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        if isinstance(law, dist.MaskedDistribution):
            masks.append(law._mask)
        law = law.base_dist
    return _Unwrapped(law, masks)


def series_results(trace: Trace) -> dict[str, Result]:
    """The result of each `dsx.sample` site that has data."""
    laws = {
        name: _unwrapped(site).law for name, site in trace.items() if site["type"] == "sample" and not is_latent(site)
    }
    return {name: law.result for name, law in laws.items() if isinstance(law, SeriesDistribution)}


def other_observed(trace: Trace) -> Trace:
    """The ordinary observed sites, and the factors."""
    series = series_results(trace)
    return {name: site for name, site in trace.items() if site.get("is_observed") and name not in series}


def site_scale(site: Message) -> Array:
    """The weight that `handlers.scale` gives a site."""
    return jnp.asarray(1.0 if site.get("scale") is None else site["scale"])


def is_factor(site: Message) -> bool:
    """Whether a site is a term of the density alone, with no data."""
    return isinstance(_unwrapped(site).law, dist.Unit)


def without_masked(result: Result, site: Message) -> Result:
    """A masked series says nothing, of the parameters or of its own states."""
    masks = _unwrapped(site).masks

    def blanked(problem: Problem) -> Problem:
        values = detached(problem.per_series.values)
        with jax.enable_x64(True):
            for mask in masks:
                values = jnp.where(jnp.asarray(mask)[..., None, None], values, jnp.nan)
        return problem.replace(per_series=problem.per_series._replace(values=values), complete=False)

    if not masks:
        return result
    return result.replace(problem=blanked(result.problem), forecast=result.forecast and blanked(result.forecast))


def _outcome(trace: Trace, key: Array, smoothers: Mapping[str, PFConfig], *, has_own_noise: bool) -> Outcome:
    parameters = {
        name: site["value"] for name, site in trace.items() if is_latent(site) or site["type"] == "deterministic"
    }
    outcome = Outcome(parameters, terms={}, paths={}, replicates={}, scales={})
    results = series_results(trace)
    # The model has split `key` itself, so the draws here fold in numbers that a split does not reach.
    keys = iter(jax.random.split(jax.random.fold_in(key, 2**31), len(trace)))
    for name, result in results.items():
        result = without_masked(result, trace[name])
        times = ("observed",) if result.forecast is None else ("observed", "predicted")
        outcome.terms[name] = result.step_log_likelihood
        outcome.scales[name] = site_scale(trace[name])
        own_key = next(keys)
        if isinstance(config := smoothers.get(name, result.problem.config), PFConfig):
            result = _smoothed_by(config, result, None if has_own_noise else jax.random.fold_in(own_key, 1))
        outcome.paths[name] = list(map(_arrays, result.draw(own_key, times=times)))
    for name, site in other_observed(trace).items():
        outcome.terms[name] = site["fn"].log_prob(site["value"])
        if not is_factor(site):
            # A law may have a density and no sampler.
            with contextlib.suppress(NotImplementedError):
                outcome.replicates[name] = site["fn"].expand(jnp.shape(outcome.terms[name])).sample(next(keys))
    return outcome


def _smoothed_by(config: PFConfig, result: Result, key: Array | None) -> Result:
    """The result under a particle filter. A `key` gives it noise of its own, so that draws share no particles."""
    if type(config) is PFConfig:
        config = _OnePath(**{field.name: getattr(config, field.name) for field in dataclasses.fields(config)})
    words = np.uint32(0) if key is None else raw_key(key)
    return result.with_problems(lambda problem: problem.replace(config=config, key=problem.key ^ words))


def _arrays(simulation: Simulation) -> dict[str, Array]:
    """The single draw of everything, by name."""
    regimes = {} if simulation.regimes is None else {"regimes": simulation.regimes}
    signals = simulation.forces | simulation.components | regimes
    vectors = {"states": simulation.states[..., 0, :, :], "observations": simulation.observations[..., 0, :, :]}
    return vectors | {name: values[..., 0, :] for name, values in signals.items()}
