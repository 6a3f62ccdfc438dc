"""A linear, time-invariant filter's covariance converges. After that only the mean need run."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.algorithms.kalman import GaussianFilter
from dynx.algorithms.kernels import Kernel
from dynx.algorithms.series import Series, Step
from dynx.algorithms.system import System
from dynx.gaussian.algebra import Gain, Gaussian, gain, marginalize
from dynx.gaussian.factors import diagonal
from dynx.gaussian.linearization import Taylor
from dynx.tracing.loops import take
from dynx.tracing.staging import stage

_FEWEST_STATES, _CHUNK = 6, 32


def applies(system: System, series: Series) -> bool:
    """Whether every row does the same to the covariance, and the model is large enough to gain."""
    if system.size < _FEWEST_STATES or not (series.complete and series.regular) or series.length < 8 * _CHUNK:
        return False

    def matrices(row: Step) -> Any:
        step, origin = series.fill(row), Gaussian.point(jnp.zeros(system.size))
        parts = (
            system.transition.linearize(Taylor(), origin, step.move),
            system.observation.linearize(Taylor(), origin, step.here),
        )
        return [(part.slope, part.at_centre.cov) for part in parts]

    return isinstance(system.transition, Kernel) and not stage(matrices, take(series.rows, 0)).uses(0)


def log_likelihoods(config: GaussianFilter, system: System, series: Series) -> Array:
    """Each row's log density. Rows go in chunks, by the full filter until it has settled."""
    chunks = -(-series.length // _CHUNK)
    # The last chunk is filled up with repeats of the last row, whose terms are dropped.
    folded = take(series.rows, jnp.minimum(jnp.arange(chunks * _CHUNK), series.length - 1).reshape(chunks, _CHUNK))

    def next_gain(belief: Gaussian) -> tuple[Gain, Array]:
        move = config.linear_move(system, belief, series.at(1))
        sensors = config.linear_sensors(system, belief, series.at(1))
        update = gain(marginalize(belief, move), sensors)
        return update, move.slope - update.matrix @ (sensors.slope @ move.slope)

    def full(belief: Gaussian, rows: Step) -> tuple[Gaussian, Array]:
        return config.run(system, series.replace(rows=rows, previous=belief), lambda _, __, log_density: log_density)

    def steady(belief: Gaussian, rows: Step) -> tuple[Gaussian, Array]:
        update = next_gain(belief)[0]

        def row(mean: Array, step: Step) -> tuple[Array, Array]:
            mean = system.transition.law(mean, step.move).mean
            posterior, log_density = update.apply(mean, step.y - system.observation.law(mean, step.here).mean)
            return posterior.mean, log_density

        mean, log_densities = series.replace(rows=rows).scan(row, belief.mean)
        return Gaussian(mean, update.cov, update.factor), log_densities

    def review(belief: Gaussian, memory: Array) -> tuple[Array, Array]:
        """Settled: the covariance has stopped, and so has its derivative, since the start is forgotten."""
        update, closed_loop = next_gain(belief)
        memory, std = jnp.linalg.matrix_power(closed_loop, _CHUNK) @ memory, jnp.sqrt(diagonal(belief.cov))
        stopped = abs(update.cov - belief.cov) < 1e-12 * jnp.outer(std, std)
        forgotten = abs(memory) * std < 1e-5 * std[:, None]
        return memory, (stopped & forgotten).all() & (update.redundancy == 0).all()

    def chunk(carry: tuple[Gaussian, Array, Array], rows: Step) -> tuple[tuple[Gaussian, Array, Array], Array]:
        belief, memory, settled = carry
        belief, log_densities = lax.cond(settled, jax.checkpoint(steady), jax.checkpoint(full), belief, rows)
        frozen = lax.stop_gradient(stage(review, belief, memory)), lax.stop_gradient(belief)
        return (
            belief,
            *lax.cond(settled, lambda: (memory, settled), lambda: frozen[0](frozen[1], memory)),
        ), log_densities

    start = (config.start(system, series), jnp.eye(system.size), jnp.asarray(False))
    return lax.scan(chunk, start, folded)[1].reshape(-1)[: series.length]
