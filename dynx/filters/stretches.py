"""A particle filter's likelihood, with each particle taken from one row with data to the next in one go.

Between two such rows no particle depends on another. So it stays in registers, and the cores meet once for each
observation and not once for each step. The draws are those of the filter that goes row by row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dynx.filters.cloud import Cloud, Purpose, move_key, resample_if_uneven, row_keys
from dynx.filters.protocol import FilterConfig
from dynx.runtime.lanes import map_lanes, suits_members
from dynx.runtime.split_mix import fold_in
from dynx.staging.staged import stage
from dynx.system.series import Series, Step
from dynx.system.system import System


class _Progress(NamedTuple):
    """The filter before a `row`, and the log density of each row's data so far."""

    row: Array
    cloud: Cloud
    terms: Array


def _next_with(flags: Array) -> Array:
    """For each row, the first from it on that is flagged; else the last of all."""
    return lax.cummin(jnp.where(flags, jnp.arange(len(flags)), len(flags) - 1), reverse=True)


def terms_by_stretches(
    config: FilterConfig[Cloud], system: System, series: Series, seed: int, ess_threshold: float
) -> Array | None:
    """Each row's log density given the earlier ones, with no derivative; `None` if the step is too large for this."""
    start = config.start(system, series)
    numbers = start.ancestors
    count = len(numbers)

    keys = series.map(lambda step: move_key(step, seed))

    def draw(number: Array, x: Array, key: Array, step: Step) -> Array:
        return system.transition.scored_draw(fold_in(key, number), x, step.move)[0]

    move = stage(draw, numbers[0], start.particles[:, 0], keys[0], series.at(0))
    if not suits_members(move, count):
        return None
    # The first row ends a stretch too, since a Gaussian start is drawn there.
    ends = _next_with(series.rows.seen.any(1).at[0].set(True))
    first_moves = _next_with(series.rows.moves)

    def stretch(before: _Progress) -> _Progress:
        first, cloud, terms = before
        last = ends[first]

        def through_rows(number: Array, x: Array) -> Array:
            def one_row(row: Array, x: Array) -> Array:
                step = series.at(row)
                return lax.cond(step.moves, lambda: move(number, x, keys[row], step), lambda: x)

            return lax.fori_loop(first, last + 1, one_row, x)

        moving = series.at(first_moves[first])
        threshold = jnp.where(moving.moves & (first_moves[first] <= last), ess_threshold, 0.0)
        key = row_keys(moving, seed, Purpose.RESAMPLE)[0]
        particles, log_weights, _ = resample_if_uneven(key, cloud.particles, cloud.log_weights, threshold)
        particles = map_lanes(through_rows, as_members=True)(jnp.arange(count, dtype=numbers.dtype), particles)
        step = series.at(last)
        cloud = cloud._replace(particles=particles, log_weights=log_weights)
        cloud, log_density = config.update(system.where_seen(step.seen), cloud, step)
        return _Progress(last + 1, cloud, terms.at[last].set(jnp.where(step.seen.any(), log_density, 0.0)))

    at_start = _Progress(jnp.zeros((), int), start, jnp.zeros(series.length))
    return lax.while_loop(lambda now: now.row < series.length, stretch, at_start).terms
