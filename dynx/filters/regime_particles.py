"""An unbiased estimate of the likelihood of a model with regimes, against which Kim's filter is checked.

Each particle has a child in every regime, and as many are kept as there were parents. In a linear model a particle
holds the Kalman filter's Gaussian given its regimes, as in Chen and Liu (2000), "Mixture Kalman filters".
"""

import jax
import jax.numpy as jnp
from jax import Array

from dynx.filters.cloud import Purpose, row_keys, systematic_resample
from dynx.filters.discrete.chain import log_normalize, safe_log
from dynx.filters.gaussian.filter import GaussianFilter
from dynx.filters.switching import Bank
from dynx.gaussian.algebra import Gaussian
from dynx.runtime.loops import take
from dynx.system.series import Series, Step
from dynx.system.system import System

_State = Gaussian | Array


def log_likelihood(system: System, series: Series, count: int) -> Array:
    """The estimate from `count` particles."""
    assert system.regimes is not None
    matrix = system.regimes.matrix
    regimes = jnp.arange(len(matrix))

    def row(parents: tuple[Array, _State], step: Step) -> tuple[tuple[Array, _State], Array]:
        def family(key: Array, state: _State) -> tuple[_State, Array]:
            return jax.vmap(lambda regime: _child(system, key, state, step.in_regime(regime)))(regimes)

        children, terms = jax.vmap(family)(row_keys(step, 0, Purpose.MOVE, count), parents[1])
        terms += safe_log(jnp.where(step.takes_time, matrix, jnp.eye(len(matrix))))[parents[0]]
        log_weights, log_total = log_normalize(jnp.where(jnp.isnan(terms), -jnp.inf, terms).T.ravel())
        # Every K-th of a systematic sample, from a random first one, is a smaller systematic sample.
        key, first = row_keys(step, 0, Purpose.RESAMPLE, 2)
        chosen = systematic_resample(key, log_weights).reshape(count, -1)[:, jax.random.choice(first, regimes)]
        regime, parent = jnp.divmod(chosen, count)
        return (regime.astype(int), take(children, (parent, regime))), log_total - jnp.log(count)

    return series.scan(row, _start(system, series, count))[1].sum()


def _start(system: System, series: Series, count: int) -> tuple[Array, _State]:
    assert system.regimes is not None
    step, previous = series.at(0), series.previous
    keys = row_keys(step, 0, Purpose.START, count + 1)
    log_probs = previous.log_weights if isinstance(previous, Bank) else safe_log(system.regimes.initial_probs)
    regimes = jax.random.categorical(keys[0], log_probs, shape=(count,)).astype(int)

    def state(key: Array, regime: Array) -> _State:
        if isinstance(previous, Bank):
            law = take(previous.laws, regime)
            return law if system.is_linear else law.draw(key)
        return GaussianFilter().init(system, step) if system.is_linear else system.draw_initial(key, step)

    return regimes, jax.vmap(state)(keys[1:], regimes)


def _child(system: System, key: Array, state: _State, step: Step) -> tuple[_State, Array]:
    """The state after one row in the step's regime, and the log density of the row's data."""
    if isinstance(state, Gaussian):
        return GaussianFilter().row(system, state, step, lambda predicted, updated, log_density: log_density)
    x = jnp.where(step.moves, system.transition.draw(key, state, step.move), state)
    return x, system.observation.log_prob(step.y, x, step.here, step.seen)
