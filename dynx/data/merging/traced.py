"""The timeline of traced times. Its length follows from their shapes, so a repeated time keeps its row."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dynx.aliases import AnyArray
from dynx.checks import is_traced
from dynx.data.clock import in_days
from dynx.data.merging import rules
from dynx.data.merging.rules import GivenTimes, SeriesTimes, snap
from dynx.data.stepping import GRID_SLACK, Stepping, subdivide
from dynx.data.timeline import MOST_ROWS, ONE_STEP_BOUND, Timeline
from dynx.system.series import NUDGE


def traced_timelines(stepping: Stepping, given: GivenTimes, shape: tuple[int, ...]) -> Timeline:
    """The timeline of each series of a batch of this shape."""
    build: Callable[[GivenTimes], Timeline] = functools.partial(_timeline, stepping)
    for _ in shape:
        build = jax.vmap(build)
    filled = given._replace(obs=_without_filling(given.obs), predict=_without_filling(given.predict))
    timeline = build(GivenTimes(*(jnp.broadcast_to(times, shape + times.shape[-1:]) for times in filled)))
    timeline = _with_filling_dropped(timeline, given)
    if timeline.events is None or stepping.is_continuous:
        return timeline
    most = given.events.shape[-1] if is_traced(given.events) else rules.most_at_once(np.asarray(given.events))
    return timeline.replace(most_events=most, valid=timeline.valid & (jnp.diff(timeline.events) <= most).all(-1))


def _is_filling(times: AnyArray) -> np.ndarray:
    """Where a short series of a panel is filled up with infinities. Traced times are never ragged."""
    return np.zeros(times.shape, bool) if is_traced(times) else np.isinf(np.asarray(times))


def _without_filling(times: AnyArray) -> AnyArray:
    """A short series repeats its last time instead."""
    is_filling = _is_filling(times)
    return np.maximum.accumulate(np.where(is_filling, -np.inf, times), axis=-1) if is_filling.any() else times


def _with_filling_dropped(timeline: Timeline, given: GivenTimes) -> Timeline:
    """The filling gets no rows. As at any time, the real observations at the last one have its last rows."""
    observed = timeline.observed
    if (is_filling := _is_filling(given.obs)).any():
        is_last = given.obs == _without_filling(given.obs)[..., -1:]
        observed = jnp.where(is_filling, MOST_ROWS, observed + is_last * is_filling.sum(-1, keepdims=True))
    predicted = jnp.where(_is_filling(given.predict), MOST_ROWS, timeline.predicted)
    return timeline.replace(observed=observed, predicted=predicted)


def _timeline(stepping: Stepping, given: GivenTimes) -> Timeline:
    times = rules.snap_changes(jnp, rules.snap_predictions(jnp, stepping, given))
    valid = rules.are_valid(jnp, times)
    if stepping.on_grid:
        return _on_grid(stepping, times, valid)
    if stepping.is_continuous and len(times.events):
        times = times._replace(events=_in_own_gaps(times, given.events))
    extra = rules.other_times(jnp, times, times.ctrl)
    if stepping.subdivides:
        extra = jnp.concatenate([extra, subdivide(stepping, jnp.sort(jnp.concatenate([extra, times.obs])))])
    rows = rules.lay_out(jnp, times, extra)
    return Timeline(**rows._asdict(), spacing=None, repeated_step=None, valid=valid, regular=False, direct=False)


def _in_own_gaps(times: SeriesTimes, given: AnyArray) -> AnyArray:
    """The events' times, each just after any row or earlier event at the same time, with the slope of those `given`.

    The gradient in an event's time needs the gap before it, and a gap of no length would be skipped.
    """
    events, rows = lax.stop_gradient((times.events, jnp.concatenate([times.wanted, times.ctrl, times.t0[None]])))
    ends = lax.stop_gradient(jnp.stack([times.t0, times.wanted[-1]]))
    nudge = NUDGE * abs(ends).max()
    events = jnp.where(jnp.isin(events, rows, method="binary_search"), events + nudge, events)
    # No event is less than a nudge after the one before it.
    steps = nudge * jnp.arange(len(events))
    earliest = jnp.append(-jnp.inf, lax.cummax(events - steps)[:-1]) + steps
    return jnp.maximum(events, earliest) + jnp.where(jnp.isfinite(given), given - lax.stop_gradient(given), 0.0)


def _on_grid(stepping: Stepping, times: SeriesTimes, valid: AnyArray) -> Timeline:
    """The number of steps is not known, so they get no rows: the transition repeats within a gap."""
    dt = jnp.asarray(in_days(stepping.dt), float)
    # A fixed step reads the control at its start, so a change counts from the next step on.
    next_steps = times.t0 + dt * jnp.ceil((times.ctrl - times.t0) / dt - GRID_SLACK)
    changes = snap(next_steps, times.wanted, GRID_SLACK * dt)
    times = times._replace(
        ctrl=jnp.minimum(times.ctrl, changes), events=snap(times.events, times.wanted, GRID_SLACK * dt)
    )
    rows = rules.lay_out(jnp, times, rules.other_times(jnp, times, changes))

    gaps = jnp.diff(rows.times)
    off_grid = abs(gaps - dt * jnp.round(gaps / dt))
    valid = valid & (off_grid <= GRID_SLACK * dt + times.tolerance).all() & (gaps < MOST_ROWS * dt).all()
    if stepping.one_step_a_row:
        valid = valid & (jnp.diff(times.obs) < ONE_STEP_BOUND * dt).all()
    is_even = stepping.one_step_a_row and not len(times.predict)
    return Timeline(
        **rows._asdict(),
        spacing=dt if is_even else None,
        repeated_step=None if is_even else dt,
        valid=valid,
        regular=False,
        direct=False,
    )
