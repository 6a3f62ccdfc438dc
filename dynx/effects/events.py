"""Read a site's events and doses, and put them on its clock and into its series."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dynx.aliases import AnyArray
from dynx.checks import is_traced, numpy_for
from dynx.data.arrays import ReadTimes, is_sequence_of_series, read_array, read_times
from dynx.data.doses import Doses, dose_events, refuse_rows
from dynx.data.events import Events, joined
from dynx.data.record import Record
from dynx.effects.controls import read_beside
from dynx.effects.data_checks import shape_inputs
from dynx.effects.plates import Plates
from dynx.effects.site_times import SiteTimes
from dynx.effects.stack import Site
from dynx.models.dynamical import DynamicalModel
from dynx.system.jumps import EventKinds

_EARLY = "is at {time}, before the series starts at {start}. Give the model an earlier t0"


class GivenEvents(NamedTuple):
    """A site's events as they were read, before the model is known.

    Attributes:
        jumps: `event_times`, with `event_values` as `(..., E, e)`.
        places: If some series have none of those, the place of each series in `jumps`, or -1.
        earlier: The events of the result that the site goes on from.
    """

    jumps: Record | None
    places: np.ndarray | None
    doses: Doses | None
    earlier: Events | None

    @property
    def times(self) -> list[ReadTimes]:
        """The times as they were given."""
        return [part.times for part in (self.jumps, self.doses) if part is not None and part.times is not None]

    @property
    def kinds(self) -> EventKinds | None:
        """What the model must be staged for; `None` if there are no events."""
        jumps, _, doses, earlier = self
        if jumps is None and doses is None and earlier is None:
            return None
        widths = [part.values.shape[-1] for part in (jumps, earlier) if part is not None]
        return EventKinds(
            width=widths[0] if doses is None else None,
            infuses=bool(doses and doses.may_infuse.any()) or bool(earlier and earlier.rates is not None),
            settles=bool(doses and doses.is_steady.any()) or bool(earlier and earlier.cycles is not None),
        )

    @property
    def labels(self) -> tuple[Hashable, ...] | None:
        """The IDs of a dose table that has several."""
        doses = self.doses
        return doses.labels if doses and len(doses.labels or ()) > 1 and not doses.is_by_position else None


def read_events(site: Site, obs: Record, plates: Plates) -> GivenEvents:
    """`event_times`, `event_values` and `doses`."""
    doses = None
    if site.doses is not None:
        from dynx.data.dose_tables import read_doses  # it imports pandas, which is slow

        doses = read_doses(site.doses, site.group)
    jumps, places = _read_jumps(site, obs, plates)
    earlier = site.previous.problem.per_series.events if site.previous else None
    return GivenEvents(jumps, places, doses if doses and len(doses.rows) else None, earlier)


def _is_empty(given: object) -> bool:
    return hasattr(given, "__len__") and bool(getattr(given, "ndim", 1)) and not len(given)


def _read_jumps(site: Site, obs: Record, plates: Plates) -> tuple[Record | None, np.ndarray | None]:
    times = site.event_times
    values = site.event_values
    given = values if times is None or isinstance(times, str) else times
    if given is None or _is_empty(given):
        return None, None
    places = None
    if is_sequence_of_series(given) and any(map(_is_empty, given)):
        has_some = np.array([not _is_empty(part) for part in given])
        if not has_some.any():
            return None, None
        places = np.where(has_some, has_some.cumsum() - 1, -1)
        times, values = (_chosen(parts, has_some) for parts in (times, values))

    if values is None or isinstance(values, int | float) or getattr(values, "ndim", None) == 0:
        # No values, or one for all events.
        value = np.zeros(0) if values is None else read_array("event_values", values).reshape(1)
        record = Record(read_times("event_times", times))
        record = replace(record, values=value * np.ones((record.times_shape[-1], 1)))
    else:
        record = read_beside("event", times, values, site, obs)
    if record.series and obs.series and record.series != obs.series:
        places = _places("event_values", record.series, obs.series)
    if record.times_shape == (1,) and record.values.ndim == 1:
        record = replace(record, values=record.values[None])  # one event's values
    return replace(record, values=shape_inputs("event", record, plates)), places


def _chosen(parts: object, keep: np.ndarray) -> object:
    if not isinstance(parts, list | tuple) or len(parts) != len(keep):
        return parts
    return [part for part, flag in zip(parts, keep, strict=True) if flag]


def _places(name: str, labels: Sequence[Hashable], series: Sequence[Hashable]) -> np.ndarray:
    """The place of each of the observations' `series` among `labels`, or -1."""
    places = {label: place for place, label in enumerate(labels)}
    if unknown := places.keys() - set(series):
        raise ValueError(
            f"{name} has the series {min(unknown, key=places.__getitem__)!r}, which obs_values lacks: its first is "
            f"{series[0]!r}. Make the labels agree, or drop those rows."
        )
    return np.array([places.get(label, -1) for label in series])


def place_events(given: GivenEvents, obs: Record, times: SiteTimes, model: DynamicalModel, size: int) -> Events | None:
    """All events in order of time, for a model with `size` states."""
    parts = []
    if given.jumps is not None:
        parts.append(_jump_events(given, times, model, size))
    if given.doses is not None:
        parts.append(_dose_events(given, obs, times, model, size))
    if not parts:
        return given.earlier
    earlier = [given.earlier] if given.earlier else []
    if len(widths := {part.values.shape[-1] for part in parts + earlier}) > 1:
        raise ValueError(
            f"The events have {min(widths)} and {max(widths)} values each, but `jump` takes one kind. Give "
            "event_values as many columns as it had before, and with doses one for each state."
        )
    events = joined(*parts)
    # An earlier result's rows count until this call's first, so that a table may be given whole or in pieces.
    return joined(*(part.only(part.issued < events.first_issued()) for part in earlier), events).in_order()


def _jump_events(given: GivenEvents, times: SiteTimes, model: DynamicalModel, size: int) -> Events:
    record = given.jumps
    assert record is not None and record.times is not None
    values = record.values
    names = list(model.state_names or ())
    if model.jump is None and record.columns and set(record.columns) <= set(names):
        values = values @ np.eye(size)[[names.index(name) for name in record.columns]]
    if model.jump is None and values.shape[-1] != size:
        raise ValueError(
            f"event_values has {values.shape[-1]} columns, and the default jump adds them to {size} states. Give one "
            "for each state, name them as in state_names, or give the model a jump(x, e, t)."
        )
    when = times.clock.days("event_times", record.times, is_sorted=False)
    xp = numpy_for(values, when)
    events = Events.of_jumps(when, xp.where(when[..., None] == np.inf, 0.0, values))
    if given.places is not None:
        events = events.of_series(given.places)
    events, early = _not_before_start(events, times, given.earlier)
    if early:
        *series, row = early.place
        of_series = f" of series {series[0]}" if series else ""
        raise ValueError(f"Event {row}{of_series} {early.fault}.")
    return events


def _dose_events(given: GivenEvents, obs: Record, times: SiteTimes, model: DynamicalModel, size: int) -> Events:
    doses = given.doses
    assert doses is not None
    when = times.clock.days("doses' TIME", doses.times, is_sorted=False)
    events = dose_events(doses, when, size, model.state_names or ())
    places = np.arange(len(doses.labels or [None]))
    if doses.labels and obs.series and not doses.is_by_position:
        places = _places("doses", doses.labels, obs.series)
        events = events.of_series(places)
    elif doses.labels and len(doses.labels) == 1:
        events = jax.tree.map(lambda leaf: leaf[0], events)
    events, early = _not_before_start(events, times, given.earlier)
    if early:
        place = places[early.place[-2]] if len(places) > 1 else doses.series
        refuse_rows((when == early.time) & (doses.series == place), early.fault, doses.rows)
    return events


class _Early(NamedTuple):
    """An event that comes before its series starts: its series and its place there, its time, and what to say."""

    place: tuple[int, ...]
    time: float
    fault: str


def _not_before_start(events: Events, times: SiteTimes, earlier: Events | None) -> tuple[Events, _Early | None]:
    """The events, with NaN for a traced time that is too early; and the first known one that is."""
    start = times.t0[..., None, None]
    issued = events.issued
    _check_series(events.batch_shape, times.t0.shape)
    is_early: AnyArray = issued < start - 2 * times.precision * numpy_for(start).abs(start)
    if earlier is not None:
        is_early &= ~(issued == earlier.issued.mT).any(-1, keepdims=True)
    if is_traced(issued, start, is_early):
        marked = events._replace(times=jnp.where(is_early, np.nan, events.times))
        return marked.over(marked.batch_shape), None
    if not is_early.any():
        return events, None
    index = tuple(map(int, np.argwhere(is_early)[0]))
    time, first = (float(np.broadcast_to(x, is_early.shape)[index]) for x in (issued, start))
    dates = times.clock.dates([time, first])
    return events, _Early(index[:-1], time, _EARLY.format(time=dates[0], start=dates[1]))


def _check_series(of_events: tuple[int, ...], of_data: tuple[int, ...]) -> None:
    if any(1 != a != b != 1 for a, b in zip(of_events[::-1], of_data[::-1], strict=False)):
        raise ValueError(f"The events are for {of_events} series and the data for {of_data}. Make them agree.")
