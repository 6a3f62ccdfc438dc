"""The questions that a result can ask of one series. Each is compiled when it is first asked."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import Control, Tree
from dynx.checks import MOST_STORED_NUMBERS
from dynx.engine import signal_laws
from dynx.engine.closed_loop import LoopKeys, close_loop, state_estimate
from dynx.engine.problem import Run
from dynx.engine.signal_laws import SignalMoments
from dynx.filters.gaussian.quadrature import observation_moments
from dynx.filters.posterior import Joint, Mixture, Posterior
from dynx.runtime.loops import map_rows, take
from dynx.system.series import Inputs, Series
from dynx.system.simulation import simulate_observations, simulate_path, without_forecast
from dynx.system.system import Signal

# A result holds on to at most 160 MB for a view. Beyond that each summary runs the filter, a series at a time.
MOST_KEPT_NUMBERS = 2 * 10**7


class View(NamedTuple):
    """Which data are known (`"before"` a row, up to it, or all), and at which times."""

    given: str  # "before", "filtered" or "smoothed"
    times: str  # "observed" or "predicted"


class Moments(NamedTuple):
    """The mean and covariance of a vector, and the chances of any categories or regimes."""

    mean: Array
    cov: Array
    probs: Array | None = None


class Draws(TypedDict):
    """The arrays of a `Simulation`."""

    states: Array
    observations: Array
    forces: dict[str, Array]
    components: dict[str, Array]
    regimes: Array | None
    controls: Array | None


class Ending(NamedTuple):
    """The filter's last state, and the control then in force."""

    state: object
    control: Control


def _rows(run: Run, times: str) -> Array:
    return jnp.asarray(getattr(run.timeline, times))


def _blank_padding(run: Run, rows: Array, tree: Tree, fill: float = np.nan) -> Tree:
    """`fill`, or -1 for integers, in the rows that only fill up a short series of a panel."""
    real = rows < run.series.length
    return jax.tree.map(
        lambda x: jnp.where(real.reshape(-1, *[1] * (x.ndim - 1)), x, fill if x.dtype.kind == "f" else -1), tree
    )


def _stored_numbers(run: Run, copies: int = 1) -> int:
    state = jax.eval_shape(run.config.start, run.system, run.series) if run.chosen_config else None
    return run.series.length * (sum(leaf.size for leaf in jax.tree.leaves(state)) + copies * run.system.size)


def _check_memory(run: Run, copies: int = 1) -> None:
    if (numbers := _stored_numbers(run, copies)) > MOST_STORED_NUMBERS:
        raise ValueError(
            f"Keeping the states of {run.series.length} steps takes {numbers:.2g} numbers, more than the limit of "
            "10^9. "
            "Use log_likelihood alone, fewer draws, or go through the series in pieces with `previous=`."
        )


def _marginals(run: Run, view: View) -> Mixture:
    _check_memory(run)
    if view.given == "smoothed":
        mixtures = run.config.smooth(run.system, run.series).marginals()
    else:
        mixtures = run.config.filtered(run.system, run.series, view.given == "before")
    return mixtures if _is_every_row(run, view) else take(mixtures, _rows(run, view.times))


def marginals(run: Run, view: View, series_count: int) -> Mixture | None:
    """The state's law at each of the view's times, if its shape is known and all series' are small enough to keep."""
    if run.config.may_give_way:
        return None
    return _marginals(run, view) if series_count * _stored_numbers(run) <= MOST_KEPT_NUMBERS else None


def _is_every_row(run: Run, view: View) -> bool:
    return view.times == "observed" and run.timeline.direct


def _by_either(run: Run, work: Callable[[Run], Tree]) -> Tree:
    """`work` under whichever filter serves the series."""
    return run.config.either(
        run.system, run.series, lambda own, series: work(run._replace(chosen_config=own, series=series))
    )


def _each_time(run: Run, view: View, function: Callable[[Mixture, Inputs], Tree], is_large: bool = False) -> Tree:
    """`function(mixture, the row's inputs)` at each of the view's times; one after another if its work `is_large`."""
    return _by_either(run, lambda run: _at_each_time(run, view, function, is_large))


def _at_each_time(run: Run, view: View, function: Callable[[Mixture, Inputs], Tree], is_large: bool) -> Tree:
    mixtures = _marginals(run, view) if run.marginals is None else run.marginals
    if _is_every_row(run, view) and not is_large:
        return run.series.map(lambda step, mixture: function(mixture, step.here), mixtures)

    def one(at: tuple[Mixture, Array]) -> Tree:
        mixture, row = at
        return function(mixture, run.series.at(row).here)

    rows = _rows(run, view.times)
    each = functools.partial(lax.map, jax.checkpoint(one, prevent_cse=False)) if is_large else jax.vmap(one)
    return _blank_padding(run, rows, each((mixtures, rows)))


def step_log_likelihood(run: Run) -> Array:
    """One term for each observation time."""
    rows = _rows(run, "observed")
    terms = run.config.log_likelihoods(run.system, run.series)
    return _blank_padding(run, rows, terms[rows], fill=0.0)


def states(run: Run, view: View) -> Moments:
    """The mean and covariance of the user's state, and the chances of its categories or regimes."""

    def summarize(mixture: Mixture, _: Inputs) -> Moments:
        estimate = state_estimate(run.system, mixture)
        return Moments(estimate.mean, estimate.cov, estimate.probs)

    return _each_time(run, view, summarize)


def observations(run: Run, view: View) -> Moments:
    """The mean and covariance of the observations."""
    regimes = run.system.regimes
    sensors = run.system.observation.uncensored

    def summarize(mixture: Mixture, inputs: Inputs) -> Moments:
        def one(mean: Array, cov: Array | None, regime: Array) -> tuple[Array, Array]:
            return observation_moments(sensors, mean, cov, inputs._replace(regime=regime))

        count = len(mixture.weights)
        # The mixture's Gaussians are ordered by regime, with as many for each.
        regime = jnp.arange(count) * (len(regimes.matrix) if regimes else 0) // count
        means, covs = jax.vmap(one)(mixture.means, mixture.own_covs(), regime)
        return Moments(*Mixture(mixture.weights, means, covs).moments())

    return _each_time(run, view, summarize)


def signal_moments(run: Run, view: View, kind: str) -> dict[str, SignalMoments]:
    """The mean and standard deviation of each force or component, after its link."""
    signals: dict[str, Signal] = getattr(run.system, kind)

    def summarize(mixture: Mixture, inputs: Inputs) -> dict[str, SignalMoments]:
        return {name: signal_laws.moments(signal, mixture, inputs) for name, signal in signals.items()}

    is_large = not all(signal.is_linear_before_link for signal in signals.values())
    return _each_time(run, view, summarize, is_large)


def signal_quantiles(run: Run, levels: Array, view: View, kind: str, name: str) -> Array:
    """Quantiles of one force or component, `(T, levels)`."""
    signal: Signal = getattr(run.system, kind)[name]
    summarize = functools.partial(signal_laws.quantiles, signal, levels)
    return _each_time(run, view, summarize, is_large=not signal.is_linear_before_link)


def _users_part(run: Run, states: Array) -> Array:
    """The states that the user declared, without those of the forces and the solver."""
    return states[..., : run.system.state_dim].astype(jnp.int32 if run.system.categories else float)


def draws(run: Run, key: Array, count: int, posterior: bool, *times: str) -> list[Draws]:
    """Joint paths, and what they give at each set of `times`; the draws' axis comes first."""
    _check_memory(run, count)
    if not posterior:
        return _draws(run, None, key, count, times)
    with_data = without_forecast(run.series, run.timeline.data_rows) if "predicted" in times else run.series
    return run.config.either(
        run.system, with_data, lambda own, series: _draws(run, own.smooth(run.system, series), key, count, times)
    )


def _draws(run: Run, law: Posterior | None, key: Array, count: int, times: tuple[str, ...]) -> list[Draws]:
    system = run.system

    def one(key: Array) -> list[Draws]:
        posterior_key, path_key, *noise_keys = jax.random.split(key, 2 + len(times))
        series = run.series
        regimes: Array | None
        given = None if law is None else law.draw(posterior_key)
        if run.controller is not None:
            # A closed loop draws no posterior, so that key is free for the policy.
            keys = LoopKeys(path=path_key, sensors=noise_keys[0], policy=jax.random.wrap_key_data(posterior_key))
            (states, regimes), series = close_loop(run.config, system, series, run.controller, keys)
        elif given is None or "predicted" in times:
            states, regimes = simulate_path(system, series, path_key, given)
        else:
            states, regimes = given
        if regimes is None:
            regimes = jnp.zeros(series.length, int)
        return [
            at_rows(series, states, regimes, _rows(run, name), key) for name, key in zip(times, noise_keys, strict=True)
        ]

    def at_rows(series: Series, states: Array, regimes: Array, rows: Array, key: Array) -> Draws:
        def values(signal: Signal) -> Array:
            return jax.vmap(lambda row: signal.value(states[row], series.at(row).here))(rows)

        controls = run.controller and jnp.asarray(series.rows.here.u)[rows, : run.controller.policy.size]
        drawn = Draws(
            states=_users_part(run, states[rows]),
            observations=simulate_observations(system, series, key, (states, regimes), rows),
            forces={name: values(signal) for name, signal in (system.forces or {}).items()},
            components={name: values(signal) for name, signal in (system.components or {}).items()},
            regimes=regimes[rows].astype(jnp.int32) if system.regimes else None,
            controls=controls,
        )
        return _blank_padding(run, rows, drawn)

    return map_rows(one, jax.random.split(jax.random.fold_in(key, run.series.key[0]), count))


def most_probable_path(run: Run) -> Array:
    """The mode at the observation times."""
    _check_memory(run)
    rows = _rows(run, "observed")
    path = _blank_padding(run, rows, _users_part(run, run.config.most_probable_path(run.system, run.series)[rows]))
    return path[:, 0] if run.system.categories else path


def joint(run: Run, i: Array, j: Array) -> Joint:
    """The user's states at two observation times."""
    _check_memory(run)
    rows = _rows(run, "observed")
    size = run.system.state_dim
    law = _by_either(run, lambda run: run.config.smooth(run.system, run.series).joint(rows[i], rows[j]))
    if law.mean is None or law.cov is None:
        return law
    keep = np.r_[:size, run.system.size : run.system.size + size]
    return Joint(law.mean[keep], law.cov[keep][:, keep])


def ending(run: Run) -> Ending:
    """What a later call needs in order to go on from this series."""
    return Ending(run.config.last_state(run.system, run.series), run.series.at(-1).here.u)
