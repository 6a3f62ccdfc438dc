"""Dates as days since an origin, and the calendar's idea of an even step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import jax
import numpy as np

from dynx.aliases import AnyArray, Numbers, Real, Time
from dynx.checks import is_traced, numpy_for
from dynx.data.arrays import ReadTimes, read_optional_times, read_time_array

if TYPE_CHECKING:
    import datetime

    import pandas as pd

# A model's `dt`: a number, a time delta, or a pandas frequency such as "MS".
StepSize: TypeAlias = "Real | str | np.timedelta64 | datetime.timedelta | pd.DateOffset"

_MICROSECONDS_A_DAY = 86_400_000_000
_DAY = np.timedelta64(_MICROSECONDS_A_DAY, "us")
_MONTH = 365.25 / 12
# In days. No run of calendar months differs by this much from as many average ones.
_MONTH_SLACK = 3
# In days. A clock change makes a day longer or shorter by an hour, which is 0.042.
_DAY_SLACK = 0.05


def _is_dated(times: object) -> TypeGuard[pd.DatetimeIndex]:
    return hasattr(times, "tz")


def _by_series(*all_times: object) -> list[object]:
    """The times of each argument, with a ragged panel's taken apart."""
    return [part for times in all_times for part in (times if isinstance(times, list) else [times])]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Clock:
    """`origin` is the date of time zero, or `None` if times are plain numbers."""

    origin: pd.Timestamp | None = None

    @property
    def zone(self) -> datetime.tzinfo | None:
        """The origin's time zone, if it has one."""
        return None if self.origin is None else self.origin.tz

    @classmethod
    def starting(cls, t0: Time | None, *all_times: ReadTimes | None) -> tuple[Clock, Time | None]:
        """The clock for these times, and `t0` on it. With dates, a numeric `t0` counts days from the first."""
        firsts = [part.min() for part in _by_series(*all_times) if _is_dated(part)]
        start = read_optional_times("t0", t0)
        if _is_dated(start):
            if not firsts:
                raise ValueError("t0 is a date but the times are numbers. Use dates for both, or numbers for both.")
            return cls(cls(firsts[0])._local(start)[0]), 0.0
        if not firsts:
            return cls(), t0
        zone = firsts[0].tz
        first = min(date if (date.tz is None) == (zone is None) else date.tz_localize(zone) for date in firsts)
        if t0 is None or is_traced(t0) or np.asarray(t0).ndim:
            return cls(first), t0
        return cls(first + float(np.asarray(t0)) * _DAY), 0.0

    def _local(self, dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
        return dates.tz_convert(self.zone) if dates.tz and self.zone else dates.tz_localize(self.zone)

    def days(self, name: str, times: ReadTimes, *, is_sorted: bool = True) -> AnyArray:
        """Times as one float array; a ragged panel's are filled up with infinity."""
        if isinstance(times, list):
            parts = [self.days(name, part, is_sorted=is_sorted) for part in times]
            xp = numpy_for(parts)
            longest = max(map(len, parts))
            return xp.stack([xp.pad(part, (0, longest - len(part)), constant_values=np.inf) for part in parts])
        if _is_dated(times):
            if self.origin is None:
                raise ValueError(
                    f"{name} are dates but the other times are numbers. Use dates for all, or numbers for all."
                )
            times = np.asarray((self._local(times) - self.origin) / _DAY)
        if not is_traced(times):
            _check_times(name, np.asarray(times), is_sorted)
        return times.astype(float)

    def dates(self, days: Numbers) -> np.ndarray | pd.DatetimeIndex:
        """A `DatetimeIndex`, or the numbers themselves if there is no origin."""
        return np.asarray(days) if self.origin is None else self._date_index(days)

    def _date_index(self, days: Numbers) -> pd.DatetimeIndex:
        import pandas as pd

        microseconds = np.round(np.asarray(days, float) * _MICROSECONDS_A_DAY)
        return self.origin + pd.TimedeltaIndex(microseconds * np.timedelta64(1, "us"))

    def steps_near(self, gap: float, start: float) -> list[StepSize]:
        """The calendar steps that a gap of this many days may be: months, or days on the wall clock."""
        import pandas as pd

        steps = []
        months = round(gap / _MONTH)
        if months and abs(gap - _MONTH * months) < _MONTH_SLACK:
            if self._date_index([start])[0].is_month_end:
                steps.append(pd.offsets.MonthEnd(months))
            steps.append(pd.DateOffset(months=months))
        days = round(gap)
        if days > 0 and abs(gap - days) < _DAY_SLACK:
            steps.append(pd.offsets.Day(days))
        return steps

    def readings(self, dt: StepSize, start: float) -> list[StepSize]:
        """The calendar steps that a model's `dt` may mean."""
        days = in_days(dt)
        if self.origin is None:
            if days is None:
                raise ValueError(f"dt={dt!r} is a calendar step, but the times are not dates. Give dt as a number.")
            return []
        if days is not None:
            # Only where clocks change do whole days on the wall clock differ from multiples of 24 hours.
            return self.steps_near(float(days), start)[-1:] if self.zone is not None and days % 1 == 0 else []
        if isinstance(dt, np.timedelta64):
            return self.steps_near(dt.astype("m8[M]").astype(int) * _MONTH, start)
        return [dt]

    def grid(self, step: StepSize, start: float, end: float) -> np.ndarray:
        """The times from `start` to `end` by a calendar step."""
        import pandas as pd

        first, last = self._date_index([start, end]).tz_localize(None)
        wall = pd.date_range(first, last, freq=step, unit=first.unit)
        wall = wall if len(wall) else pd.DatetimeIndex([first])
        dates = wall.tz_localize(self.zone, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward")
        return np.asarray(self.days("dt", dates))


def in_days(dt: StepSize | None) -> Real | None:
    """A step as a number; `None` for one that only a calendar can give."""
    is_in_months = isinstance(dt, np.timedelta64) and np.datetime_data(dt.dtype)[0] in ("M", "Y")
    if dt is None or isinstance(dt, str) or hasattr(dt, "rollforward") or is_in_months:
        return None
    if isinstance(dt, jax.Array) and is_traced(dt):
        return dt
    return float(read_time_array("dt", dt)[0])


def _check_times(name: str, times: np.ndarray, is_sorted: bool) -> None:
    if not times.size:
        raise ValueError(f"{name} is empty. Give at least one time.")
    if not np.isfinite(times).all():
        place = np.argwhere(~np.isfinite(times))[0]
        raise ValueError(
            f"{name} must be finite, but row {place[-1]} is {times[tuple(place)]}. Drop that row; "
            "NaN marks missing values only."
        )
    if is_sorted and (falls := times[..., 1:] < times[..., :-1]).any():
        *series, row = np.argwhere(falls)[0]
        before, after = times[tuple(series)][row : row + 2]
        raise ValueError(
            f"{name} must be sorted, but row {row + 1} ({after:g}) comes after {before:g}. "
            "Sort the times and values together."
        )


def resolution(*all_times: ReadTimes | Time | None) -> float:
    """The relative rounding error of the least precise of these times."""
    dtypes = [part.dtype for part in _by_series(*all_times) if hasattr(part, "dtype")]
    errors = [float(np.finfo(dtype).eps) for dtype in dtypes if getattr(dtype, "kind", "") == "f"]
    return max([*errors, np.finfo(float).eps])
