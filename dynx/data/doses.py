"""Doses as events: a jump for each bolus, and a start and an end for each infusion."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dynx.aliases import AnyArray
from dynx.checks import is_traced, numpy_for
from dynx.data.arrays import ReadTimes
from dynx.data.events import Events, joined
from dynx.data.timeline import check_size


class Doses(NamedTuple):
    """The rows of a dose table that have an amount. Each array has an entry for each.

    Attributes:
        rows: Their places in the table, for messages.
        times, amounts, rates, intervals, repeats, is_steady, compartments: TIME, AMT, RATE, II, ADDL, SS and CMT.
        series, labels: Each one's place among the IDs, and those, if the table has any.
        is_by_position: Whether the IDs are only places in a list of tables.
    """

    rows: np.ndarray
    times: ReadTimes
    amounts: AnyArray
    rates: AnyArray
    intervals: AnyArray
    repeats: np.ndarray
    is_steady: np.ndarray
    compartments: np.ndarray
    series: np.ndarray
    labels: tuple[Hashable, ...] | None
    is_by_position: bool

    @property
    def may_infuse(self) -> np.ndarray:
        """Which doses are infusions, or have a sampled rate."""
        return np.ones(len(self.rows), bool) if is_traced(self.rates) else np.asarray(self.rates) > 0


def refuse_rows(bad: np.ndarray, fault: str, rows: np.ndarray | None = None) -> None:
    """Name the first bad row of the table. `rows` are the places of the entries, if some were left out."""
    if bad.any():
        raise ValueError(f"doses, row {bad.argmax() if rows is None else rows[bad.argmax()]}, {fault}.")


def dose_events(doses: Doses, times: AnyArray, size: int, names: Sequence[str]) -> Events:
    """The events of doses at these `times`, in a state of this `size`. With IDs, the batch axis counts those."""
    check_size(doses.repeats.sum(), "ADDL")
    counts = doses.repeats.astype(int) + 1
    # For each dose that is given, its row and the number of the repeat.
    row = np.repeat(np.arange(len(counts)), counts)
    repeat = np.arange(len(row)) - (counts.cumsum() - counts)[row]
    into = np.eye(size)[_states(doses, size, names)[row]]

    xp = numpy_for(doses.amounts, doses.rates)
    amounts, rates = (numpy_for(x).nan_to_num(x[row, None]) for x in (doses.amounts, doses.rates))
    intervals = numpy_for(doses.intervals).nan_to_num(doses.intervals[row, None])
    is_infusion = rates > 0
    lengths = xp.where(is_infusion, amounts / xp.where(is_infusion, rates, 1.0), 0.0)
    is_steady = (doses.is_steady[row] & (repeat == 0))[:, None]
    starts = times[row, None] + (repeat[:, None] * intervals if repeat.any() else 0.0)
    if is_traced(amounts, rates, intervals):
        needs_interval = is_steady | (repeat > 0)[:, None]
        is_bad = (amounts < 0) | (rates < 0) | (needs_interval & (intervals <= 0)) | (is_steady & (lengths > intervals))
        # Through the values, which leaves known times known.
        amounts = jnp.where(is_bad, np.nan, amounts)
    cycles = numpy_for(intervals, lengths).hstack([intervals, lengths]) * is_steady if is_steady.any() else None
    events = Events(
        times=starts,
        issued=times[row, None],
        values=amounts * into,
        jumps=1.0 * (~is_infusion & (amounts != 0)),
        cycles=cycles,
    )
    series = doses.series[row]
    if (infused := doses.may_infuse[row]).any():
        ends = _infusion_ends(starts[:, 0], lengths[:, 0], series, is_steady[:, 0])[infused, None]
        stops = Events(ends, events.issued[infused], 0 * into[infused], 0 * into[infused, :1], -(rates * into)[infused])
        events = joined(events._replace(rates=rates * into), stops)
        series = np.concatenate([series, series[infused]])
    return events if doses.labels is None else events.split(series, len(doses.labels))


def _infusion_ends(starts: AnyArray, lengths: AnyArray, series: np.ndarray, is_steady: np.ndarray) -> AnyArray:
    """A steady state replaces all that came before it, so it also ends an infusion that is still running."""
    ends = starts + lengths
    steady, earlier = np.nonzero(series[is_steady, None] == series)
    if not len(steady):
        return ends
    cuts = starts[is_steady][steady]
    cuts = numpy_for(starts).where(cuts > starts[earlier], cuts, np.inf)
    if is_traced(ends):
        return jnp.asarray(ends).at[earlier].min(cuts)
    ends = np.array(ends)
    np.minimum.at(ends, earlier, cuts)
    return ends


def _states(doses: Doses, size: int, names: Sequence[str]) -> np.ndarray:
    """The state that each dose goes into, counted from zero."""
    places: dict[Hashable, int] = {}
    for place in range(size):
        places |= dict.fromkeys([place + 1, f"{place + 1}", f"{place + 1}.0"], place)
    places |= {name: place for place, name in enumerate(names)}
    given = [name.strip() if isinstance(name, str) else name for name in doses.compartments]
    states = np.array([places.get(name, -1) for name in given], int)
    if (states < 0).any():
        known = f"one of {list(names)}" if names else "a name from the model's state_names"
        fault = f"has the CMT {given[states.argmin()]!r}, which is no state. Use {known}, or a number from 1 to {size}"
        refuse_rows(states < 0, fault, doses.rows)
    return states
