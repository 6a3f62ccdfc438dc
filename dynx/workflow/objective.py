"""What `fit` and `profile` maximize: a NumPyro model's log density, as a function of one unconstrained vector."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_median
from numpyro.infer.util import compute_log_probs
from tqdm.auto import tqdm

from dynx.aliases import AnyArray, Real
from dynx.effects.filter_noise import FilterNoise, particle_counts
from dynx.effects.plates import PATH_NOISE
from dynx.workflow.posterior_draws import Trace, site_scale
from dynx.workflow.whole_model import Message, WholeModel, as_arrays

# A prior's spread is read from the quartiles of this many draws. A normal law's are this many deviations apart.
_PRIOR_DRAWS = 200
_NORMAL_QUARTILES = 1.349
# On the scale of logs or logits, a vague prior's spread would lead where no model is valid.
_WIDEST_LOG_SPREAD = 1.5


class Point(NamedTuple):
    """What is reported beside the objective. `terms` are each site's log density."""

    log_likelihood: Real
    params: dict[str, Array]
    terms: dict[str, Array]


class Estimates(NamedTuple):
    """By particles, at one point or with a first axis of points.

    Attributes:
        values, gradients: Of the log density. The gradients are zero unless they were asked for.
        series, scales: The estimated log-likelihood of each series, and its weight in the log density.
    """

    values: Any
    gradients: Any
    series: Any
    scales: Any


def _support(site: Message) -> constraints.Constraint:
    return site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint", constraints.real)


def _is_free(site: Message) -> bool:
    return site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])


def _unconstrained(site: Message, value: object) -> Array:
    return jax.tree.map(lambda leaf: biject_to(_support(site)).inv(jnp.asarray(leaf, float)), value)


def _starting_trace(model: Callable[[], object], given: dict[str, Array]) -> Trace:
    """The model's sites, with the parameters at the given values or else at their priors' medians."""

    def start(site: Message) -> Array | None:
        return given[site["name"]] if _is_free(site) and site["name"] in given else init_to_median(site)

    sites = handlers.trace(handlers.substitute(model, substitute_fn=start)).get_trace()
    free = {name: site for name, site in sites.items() if _is_free(site)}
    if not free or any(_support(site).is_discrete for site in free.values()):
        raise ValueError(
            "fit needs real parameters, and no discrete ones. Declare them with numpyro.sample or numpyro.param."
        )
    if any(site.get("infer", {}).get(PATH_NOISE) for site in free.values()):
        raise ValueError("fit needs the path integrated out, and LatentPath samples it. Use NUTS or SVI, or Filter.")
    if unknown := [name for name in given if name not in sites]:
        raise ValueError(f"init_values names {unknown}, but the model's parameters are {list(free)}.")
    return sites


def _is_real(site: Message) -> bool:
    support = _support(site)
    return getattr(support, "base_constraint", support) is constraints.real


def _spread(site: Message) -> Array:
    """How far a site's unconstrained values may well lie from their start."""

    def with_no_prior(leaf: Array) -> np.ndarray:
        return np.maximum(abs(np.asarray(leaf)) * _is_real(site), 1.0)

    fallback = jax.tree.map(with_no_prior, _unconstrained(site, site["value"]))
    if site["type"] == "param":
        return fallback
    try:
        draws = _unconstrained(site, site["fn"].sample(jax.random.key(0), (_PRIOR_DRAWS,)))
    except NotImplementedError:  # an improper prior
        return fallback
    if draws.shape[1:] != fallback.shape:  # one starting value stands for a whole plate
        return fallback
    with np.errstate(invalid="ignore"):
        spread = np.ptp(np.quantile(draws, [0.25, 0.75], axis=0, method="nearest"), axis=0) / _NORMAL_QUARTILES
    spread = np.where(np.isfinite(spread) & (spread > 0), spread, fallback)
    return jnp.asarray(spread if _is_real(site) else np.minimum(spread, _WIDEST_LOG_SPREAD))


class Objective:
    """A model with its arguments. Make it and call it in double precision.

    Attributes:
        trace: The sites at `start`.
        free: Those that are parameters.
        particle_sites: The number of particles of each site whose likelihood they estimate.
    """

    def __init__(
        self, model: Callable[[], object], method: str, init_values: Mapping[str, object] | None, bar: tqdm
    ) -> None:
        if method not in ("map", "mle"):
            raise ValueError(f'method must be "map" or "mle", got {method!r}.')
        self._model = WholeModel(model)
        self._method = method
        self.bar = bar
        self.trace = _starting_trace(handlers.seed(self._model, 0), as_arrays(init_values or {}))
        self.free = {name: site for name, site in self.trace.items() if _is_free(site)}
        self.particle_sites = particle_counts(self.trace)
        start, self._unravel = ravel_pytree({name: _unconstrained(s, s["value"]) for name, s in self.free.items()})
        self.start = np.array(start)
        self._compiled = jax.jit(jax.value_and_grad(self.evaluate, has_aux=True))
        self._priors = jax.jit(self._without_likelihood)
        self._estimate = jax.jit(self._estimated, static_argnums=(2, 3))

    @functools.cached_property
    def spreads(self) -> np.ndarray:
        """Each coordinate's natural scale: its prior's, if it has one."""
        return np.array(ravel_pytree({name: _spread(site) for name, site in self.free.items()})[0])

    @functools.cached_property
    def is_real(self) -> np.ndarray:
        """Which coordinates are parameters as they are, and no logs, logits or the like."""
        values = self._unravel(jnp.asarray(self.start))
        flags = {k: jax.tree.map(lambda x, k=k: jnp.full(x.shape, _is_real(self.free[k])), values[k]) for k in values}
        return np.array(ravel_pytree(flags)[0])

    def model_at(self, flat: AnyArray) -> Callable[[], object]:
        """The model with its parameters fixed."""
        values = self._unravel(jnp.asarray(flat))

        def constrain(site: Message) -> Array | None:
            return jax.tree.map(biject_to(_support(site)), values[site["name"]]) if _is_free(site) else None

        return handlers.substitute(handlers.seed(self._model, 0), substitute_fn=constrain)

    def trace_at(self, flat: AnyArray) -> Trace:
        """The sites there."""
        return handlers.trace(self.model_at(flat)).get_trace()

    def total(self, terms: Mapping[str, Array]) -> Real:
        """The sum of those of the sites' log densities that are maximized."""
        return sum((term for name, term in terms.items() if self._method == "map" or name not in self.free), 0.0)

    def evaluate(self, flat: Array) -> tuple[Real, Point]:
        """The log density, and its parts."""
        terms, trace = compute_log_probs(self.model_at(flat), (), {}, {})
        likelihood = sum(term for name, term in terms.items() if name not in self.free)
        return self.total(terms), Point(likelihood, {name: trace[name]["value"] for name in self.free}, terms)

    def loss(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log density, and its gradient."""
        (value, _), gradient = self._compiled(flat.copy())
        self.report(float(value))
        return -float(value), -np.asarray(gradient)

    def point_at(self, flat: np.ndarray) -> Point:
        """The parameters and the log densities there."""
        (_, point), _ = self._compiled(flat.copy())
        return point

    def priors_at(self, flat: np.ndarray) -> Point:
        """The same with the priors' terms alone, so that no particle filter need run."""
        return self._priors(flat.copy())

    def params_at(self, flat: np.ndarray) -> dict[str, Array]:
        """The parameters there, by whichever program costs less."""
        return (self.priors_at if self.particle_sites else self.point_at)(flat).params

    def _without_likelihood(self, flat: Array) -> Point:
        _, params, terms = self.evaluate(flat)[1]
        return Point(0.0, params, {name: term for name, term in terms.items() if name in self.free})

    def _estimated(self, flat: Array, words: Array, particle_factor: float, with_gradient: bool) -> Estimates:
        def value(flat: Array) -> tuple[Real, tuple[Array, Array]]:
            with FilterNoise(words, particle_factor):
                terms, trace = compute_log_probs(self.model_at(flat), (), {}, {})
            sites = [trace[name] for name in self.particle_sites]
            parts = [site["fn"].log_prob(site["value"]) for site in sites]
            scales = [jnp.broadcast_to(site_scale(site), part.shape) for site, part in zip(sites, parts, strict=True)]
            return self.total(terms), (ravel_pytree(parts)[0], ravel_pytree(scales)[0])

        if with_gradient:
            (total, parts), gradient = jax.value_and_grad(value, has_aux=True)(flat)
        else:
            (total, parts), gradient = value(flat), jnp.zeros_like(flat)
        return Estimates(total, gradient, *parts)

    def estimates(
        self, points: np.ndarray, random: np.random.Generator, particle_factor: float, with_gradient: bool
    ) -> Estimates:
        """At each point, with fresh noise each time."""
        found = []
        for point, words in zip(points, random.integers(2**32, size=(len(points), 2), dtype=np.uint32), strict=True):
            found.append(self._estimate(point.copy(), words, particle_factor, with_gradient))
            self.report(float(found[-1].values))
        return Estimates(*map(np.array, zip(*found, strict=True)))

    def report(self, log_density: float) -> None:
        """Count one evaluation on the progress bar."""
        self.bar.set_postfix_str(f"log density {log_density:.6g}", refresh=False)
        self.bar.update()
