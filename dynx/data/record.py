"""What every reader returns: values with their times and names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from dynx.aliases import AnyArray
from dynx.checks import numpy_for
from dynx.data.arrays import ReadTimes


@dataclass(frozen=True)
class Record:
    """Values with their times, which may still be dates.

    A ragged panel has a list of times, and values `(series, longest, columns)` filled up with NaN.

    Attributes:
        times: `None` if none were given and the values bring none.
        values: Empty if only times were given; NaN if flags of censoring came with them.
        columns, series: The names of the columns and the labels of the series, if the data have them.
        given, rows, row_count: For a table that was sorted: the table, each time's row in it (a list for
            several series), and how many rows it has.
        parts: The series' own records, if they were given as a list.
        series_dims: The xarray dimensions that count series.
        open_dim: An xarray dimension that is read as sensors, and may turn out to count series.
        censored: Shaped like `values`: 1 where the truth lies below the value, -1 above, else 0.
    """

    times: ReadTimes | None
    values: AnyArray = field(default_factory=lambda: np.zeros(0))
    columns: tuple[str, ...] | None = None
    series: tuple[Hashable, ...] | None = None
    given: object = None
    rows: np.ndarray | list[np.ndarray] | None = None
    row_count: int = 0
    parts: tuple[Record, ...] = ()
    series_dims: tuple[Hashable, ...] = ()
    open_dim: Hashable | None = None
    censored: AnyArray | None = None

    @property
    def times_shape(self) -> tuple[int, ...]:
        """The shape of the times, once a ragged panel's are filled up."""
        if isinstance(self.times, list):
            return len(self.times), max(map(len, self.times))
        return () if self.times is None else self.times.shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes that count series, as far as that is plain without the model."""
        return self.times_shape[:-1] or self.values.shape[:-2]

    def with_columns(self, argument: str, names: tuple[str, ...]) -> Record:
        """The record with its columns in the order of `names`. Columns with no names are taken to be in it."""
        if self.columns is None or self.columns == names:
            return replace(self, columns=names)
        if missing := [name for name in names if name not in self.columns]:
            raise ValueError(
                f"{argument} has no column {missing[0]!r}, which is a sensor of the model. Its columns are "
                f"{list(self.columns)}. Rename one, or add it with NaN where there are no data."
            )
        if len(self.columns) > len(names):
            extra = list((Counter(self.columns) - Counter(names)).elements())
            raise ValueError(
                f"{argument} has the columns {extra} besides the model's sensors, {list(names)}. Drop them."
            )
        order = np.array([self.columns.index(name) for name in names])
        censored = None if self.censored is None else self.censored[..., order]
        return replace(self, values=self.values[..., order], censored=censored, columns=names)


def ragged(role: str, parts: list[Record], series: tuple[Hashable, ...] | None = None) -> Record:
    """One record of series with their own times."""
    if names := parts[0].columns:
        parts = [p.with_columns(role, names) if sorted(p.columns or ()) == sorted(names) else p for p in parts]
    tables = [part.values.reshape(len(part.values), -1) for part in parts]
    times = []
    for index, (part, table) in enumerate(zip(parts, tables, strict=True)):
        if part.times is None or len(part.times) != len(table):
            count = 0 if part.times is None else len(part.times)
            raise ValueError(
                f"Series {index} has {count} {role}_times but {len(table)} rows of {role}_values. Give one time a row."
            )
        if table.shape[1] != tables[0].shape[1] or (part.columns != parts[0].columns and table.shape[1] > 1):
            raise ValueError(
                f"Series {index} of {role}_values has other columns than series 0. "
                "Give all the same, with NaN where missing."
            )
        times.append(part.times)
    xp = numpy_for(tables)
    longest = max(map(len, tables))
    padded = [xp.pad(1.0 * table, [(0, longest - len(table)), (0, 0)], constant_values=np.nan) for table in tables]
    return Record(times, xp.stack(padded), columns=parts[0].columns, series=series)
