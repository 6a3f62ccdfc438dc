"""Find a draw that failed, where most do not, for a transition that can then tell why."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.engine.problem import Run
from dynx.filters.cloud import Cloud
from dynx.filters.particle import PFConfig
from dynx.filters.protocol import FilterConfig
from dynx.system.simulation import simulate_path
from dynx.system.system import System

# What happened in one of n draws happens again in this many times n, but for one time in e^8.
_REPEATS = 8
_UNEXPLAINED = (
    "A path that was drawn is not defined: a rate is negative or NaN, a count goes below zero, or the jump process has "
    "too many events. For the last, use Discretizer(euler_multinomial, max_step=...)."
)


def explain_failed_paths(run: Run, count: int) -> str:
    """Why some of `count` simulated paths are NaN."""

    def again(last: tuple[Array, Array]) -> tuple[Array, Array]:
        return last[0] + 1, simulate_path(run.system, run.series, jax.random.key(last[0])).state

    start = (jnp.asarray(0), jnp.zeros((run.series.length, run.system.size)))
    _, states = lax.while_loop(lambda last: (last[0] < _REPEATS * count) & ~jnp.isnan(last[1]).any(), again, start)
    row = int(jnp.isnan(states).any(1).argmax())
    cause = run.system.transition.explain_failure(states[row - 1], run.series.at(row).move) if row else None
    return cause or _UNEXPLAINED


def has_strict_particles(system: System, config: FilterConfig | None) -> bool:
    """Whether the filter fails if any one particle does. The mean of the particles then says nothing of why."""
    return system.transition.is_strict and isinstance(config, PFConfig)


def explain_failed_particles(run: Run) -> str | None:
    """Why a particle became NaN, if one did before the filter failed in another way."""
    config, system, series = run.config, run.system, run.series

    def one_row(last: tuple[Array, Cloud, Cloud, Array]) -> tuple[Array, Cloud, Cloud, Array]:
        row, _, state, _ = last
        later, term = config.row(system, state, series.at(row), lambda predicted, updated, term: term)
        return row + 1, state, later, jnp.isfinite(term) & ~jnp.isnan(later.particles).any()

    start = config.start(system, series)
    rows, before, after, _ = lax.while_loop(
        lambda last: (last[0] < series.length) & last[3], one_row, (jnp.asarray(0), start, start, jnp.asarray(True))
    )
    is_lost = jnp.isnan(after.particles).any(0)
    if not is_lost.any():
        return None
    origin = before.particles[:, after.ancestors[is_lost.argmax()]]
    return system.transition.explain_failure(origin, series.at(rows - 1).move)
