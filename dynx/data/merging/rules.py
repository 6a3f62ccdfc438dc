"""The steps of the merge that are the same for concrete and traced times. `xp` is `numpy` or `jax.numpy`."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from dynx.aliases import AnyArray, Real
from dynx.checks import numpy_for
from dynx.data.stepping import Stepping

# The share of the least gap that a time may be moved by, so that distinct observations never merge.
_MOST_SNAP = 1e-2


class GivenTimes(NamedTuple):
    """Times along the last axis: one in `t0`, and perhaps none in `predict`, `ctrl` and `events`."""

    t0: AnyArray
    obs: AnyArray
    predict: AnyArray
    ctrl: AnyArray
    events: AnyArray


class SeriesTimes(NamedTuple):
    """One series' times, while those that differ only by rounding are made equal.

    Attributes:
        wanted: The observation and prediction times together, sorted.
        tolerance: The distance within which two times are the same.
    """

    t0: AnyArray
    obs: AnyArray
    predict: AnyArray
    ctrl: AnyArray
    events: AnyArray
    wanted: AnyArray
    tolerance: AnyArray


class Order(NamedTuple):
    """A time that may not come after another, and what to say if it does."""

    earlier: AnyArray
    later: AnyArray
    message: str


class Rows(NamedTuple):
    """The fields of a `Timeline` that say what happens in which row."""

    times: AnyArray
    observed: AnyArray
    predicted: AnyArray
    control: AnyArray | None
    events: AnyArray | None


def snap(times: AnyArray, onto: AnyArray, tolerance: Real | AnyArray) -> AnyArray:
    """Times within `tolerance` of one in the sorted `onto` become that one."""
    xp = numpy_for(times, onto, tolerance)
    nearest = onto[xp.minimum(xp.searchsorted(onto, times - tolerance), len(onto) - 1)]
    return xp.where(abs(nearest - times) <= tolerance, nearest, times)


def snap_predictions(xp: ModuleType, stepping: Stepping, given: GivenTimes) -> SeriesTimes:
    """One series' times, with each prediction that is at an observation but for rounding put there."""
    t0 = xp.asarray(given.t0[0])
    gaps = xp.diff(given.obs)
    least_gap = xp.where(gaps > 0, gaps, np.inf).min(initial=np.inf)
    largest = xp.maximum(abs(xp.concatenate([given.obs, given.predict])).max(), abs(t0))
    tolerance = xp.minimum(stepping.rounding(largest), _MOST_SNAP * least_gap)
    predict = snap(given.predict, given.obs, tolerance)
    wanted = xp.sort(xp.concatenate([given.obs, predict]))
    return SeriesTimes(t0, given.obs, predict, given.ctrl, given.events, wanted=wanted, tolerance=tolerance)


def snap_changes(xp: ModuleType, times: SeriesTimes) -> SeriesTimes:
    """The same for the controls and the events, so that rounding cannot put one on the wrong side of a row."""
    rows = xp.sort(xp.append(times.wanted, times.t0))
    events = snap(times.events, rows, times.tolerance) if len(times.events) else times.events
    return times._replace(ctrl=snap(times.ctrl, rows, times.tolerance), events=events)


def required_orders(times: SeriesTimes) -> list[Order]:
    """A series starts before anything happens in it, and has a control from its start."""
    return [
        Order(
            earlier=times.t0,
            later=times.wanted[0],
            message="The times start at {later} but t0 is {earlier}. t0 cannot be later than the first time.",
        ),
        Order(
            earlier=times.ctrl[0] if len(times.ctrl) else times.t0,
            later=times.t0,
            message="ctrl_times start at {earlier}, after the series does at {later}. Add a control for the start.",
        ),
    ]


def are_valid(xp: ModuleType, times: SeriesTimes) -> AnyArray:
    """Whether the times are finite, sorted, and in the required orders."""
    valid = xp.isfinite(times.wanted).all() & ~xp.isnan(times.events).any()
    for part in (times.obs, times.predict, times.ctrl):
        valid &= (part[1:] >= part[:-1]).all()
    for order in required_orders(times):
        valid &= order.later >= order.earlier - times.tolerance
    return xp.asarray(valid)


def other_times(xp: ModuleType, times: SeriesTimes, control_changes: AnyArray) -> AnyArray:
    """The times that need a row besides the observations': the start, predictions, changes of control and events."""
    changes = xp.concatenate([control_changes, times.events])
    # `clip` would halve the gradient in a time that is at either end.
    changes = xp.where(changes < times.t0, times.t0, xp.where(changes > times.wanted[-1], times.wanted[-1], changes))
    return xp.concatenate([times.t0[None], times.predict, changes])


def most_at_once(events: np.ndarray) -> int:
    """The most of these sorted times, `(..., E)`, that are equal in any series."""
    finite = [times[np.isfinite(times)] for times in events.reshape(-1, events.shape[-1] or 1)]
    return max((int(np.unique_counts(times).counts.max(initial=1)) for times in finite), default=1)


def lay_out(xp: ModuleType, times: SeriesTimes, extra: AnyArray) -> Rows:
    """A row for each observation and each `extra` time. At equal times the observations come last."""
    row_times = xp.sort(xp.concatenate([extra, times.obs]))
    return Rows(
        times=row_times,
        observed=xp.arange(len(times.obs)) + xp.searchsorted(xp.sort(extra), times.obs, side="right"),
        predicted=xp.searchsorted(row_times, times.predict, side="right") - 1,
        control=xp.searchsorted(times.ctrl, row_times, side="right") - 1 if len(times.ctrl) else None,
        events=xp.searchsorted(times.events, row_times, side="left") if len(times.events) else None,
    )
