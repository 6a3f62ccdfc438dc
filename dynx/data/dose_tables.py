"""Read a table of doses with NONMEM's columns, and refuse what cannot be read as it was meant."""

import re
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from dynx.aliases import AnyArray
from dynx.checks import is_traced, numpy_for
from dynx.data.arrays import is_sequence_of_series, is_table, read_time_array
from dynx.data.columns import number_column, time_column, to_pandas
from dynx.data.doses import Doses, refuse_rows
from dynx.data.frames import rows_by_label

_READ = ("ID", "TIME", "AMT", "CMT", "RATE", "II", "ADDL", "SS", "EVID")
_MAY_BE_SAMPLED = ("TIME", "AMT", "RATE", "II")
# Columns that NONMEM, nlmixr2 or Monolix would act on, each with what to do in its place.
_UNSUPPORTED = {
    r"DUR|TINF|D\d+|R\d+": "Give an infusion's RATE",
    r"A?LAG\d*|TLAG": "Add the lag to TIME",
    r"F\d+": "Multiply AMT by the fraction",
    r"DATE|DAT[123]": "Put the date and the time together in TIME",
    r"ADM": "Name the state in CMT",
}
# NONMEM's mark for a field that has no value.
_BLANK = "."


class _Table:
    """A table's columns by their names in capitals. Sampled ones are held beside the frame."""

    def __init__(self, given: object, group: object) -> None:
        self.sampled: dict[str, AnyArray] = {}
        frame = self._frame(given)
        frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
        names = [str(name).strip().upper() for name in frame.columns]
        if "ID" not in names and isinstance(group, str) and group in frame:
            names[list(frame.columns).index(group)] = "ID"
        for name in _READ:
            if names.count(name) > 1:
                raise ValueError(f"doses has {names.count(name)} columns that are named {name}. Keep one.")
        if missing := [name for name in ("TIME", "AMT") if name not in names]:
            raise ValueError(f"doses needs a column {missing[0]}, and has {list(frame.columns)}. Rename yours.")
        self.frame = frame.set_axis(names, axis=1).loc[:, ~pd.Index(names).duplicated()].reset_index(drop=True)

    def _frame(self, given: object) -> pd.DataFrame:
        if is_sequence_of_series(given):
            parts = [self._frame(part).assign(ID=number) for number, part in enumerate(given)]
            if self.sampled:
                raise ValueError("A list of dose tables cannot hold sampled values. Give one dict, with an ID.")
            return pd.concat(parts)
        if is_table(given):
            return pd.DataFrame(to_pandas(given))
        if not isinstance(given, Mapping):
            raise TypeError(f"doses must be a table or a dict of columns, got {type(given).__name__}.")
        known = {}
        for name, column in given.items():
            if is_traced(column):
                if name.upper() not in _MAY_BE_SAMPLED:
                    raise ValueError(f"doses' column {name} must be known before tracing. Pass it as a NumPy array.")
                self.sampled[name.upper()] = read_time_array(name, column).astype(float)
                column = np.ones(len(self.sampled[name.upper()]))
            known[name] = pd.Series(to_pandas(column)).reset_index(drop=True)
        lengths = {len(column) for column in known.values()} - {1}
        if len(lengths) > 1:
            raise ValueError(f"doses has columns of {sorted(lengths)} entries. Give each one entry, or one a row.")
        count = max(lengths, default=1)
        return pd.DataFrame({name: c.repeat(count).array if len(c) == 1 else c for name, c in known.items()})

    def column(self, name: str) -> pd.Series:
        """A column, in which anything blank is missing. One that the table lacks is all missing."""
        column = self.frame.get(name, pd.Series(np.nan, self.frame.index, name=name))
        return column if column.dtype.kind != "O" else column.mask(column.astype(str).str.strip().isin([_BLANK, ""]))

    def numbers(self, name: str) -> np.ndarray:
        """A column as numbers, with zero for a blank. A sampled one has ones in its place."""
        column = self.column(name)
        is_interval = name == "II" and column.dtype.kind == "m"
        values = time_column("doses", column) if is_interval else number_column("doses", column)
        refuse_rows(np.isinf(values), f"has an infinite {name}. Correct it")
        return np.nan_to_num(values)

    def values(self, name: str, rows: np.ndarray) -> AnyArray:
        """These rows of a column of numbers, sampled or not."""
        values = self.sampled.get(name)
        if values is None:
            return self.numbers(name)[rows]
        xp = numpy_for(values)
        return xp.broadcast_to(values, len(self.frame))[rows]


def read_doses(given: object, group: object) -> Doses:
    """The rows of a table, or of a dict of columns, that have an amount. `group` may name the column of IDs."""
    table = _Table(given, group)
    is_dose = table.numbers("AMT") != 0
    _refuse_unknown_meanings(table, is_dose)
    _refuse_contradictions(table, is_dose)
    rows = np.flatnonzero(is_dose)
    times = table.values("TIME", rows) if "TIME" in table.sampled else time_column("doses", table.column("TIME"))[rows]
    labels, series = _series(table, is_dose)
    return Doses(
        rows=rows,
        times=times,
        amounts=table.values("AMT", rows),
        rates=table.values("RATE", rows),
        intervals=table.values("II", rows),
        repeats=table.numbers("ADDL")[rows],
        is_steady=table.numbers("SS")[rows] == 1,
        compartments=table.column("CMT").astype(object).fillna(1).to_numpy()[rows],
        series=series[rows],
        labels=labels,
        is_by_position=is_sequence_of_series(given),
    )


def _series(table: _Table, is_dose: np.ndarray) -> tuple[tuple[Hashable, ...] | None, np.ndarray]:
    """The IDs, in the order that a long table's series have, and each row's place among them."""
    series = np.zeros(len(is_dose), int)
    if "ID" not in table.frame:
        return None, series
    labels = table.column("ID")
    refuse_rows(is_dose & labels.isna().to_numpy(), "has an amount but no ID. Fill it in")
    by_label = rows_by_label(labels, np.flatnonzero(labels.notna()))
    for number, rows in enumerate(by_label.values()):
        series[rows] = number
    return tuple(by_label), series


def _refuse_unknown_meanings(table: _Table, is_dose: np.ndarray) -> None:
    for name in table.frame:
        for pattern, cure in _UNSUPPORTED.items():
            if re.fullmatch(pattern, name):
                column = table.column(name)
                is_set = (column.notna() & (pd.to_numeric(column, errors="coerce") != 0)).to_numpy(bool)
                refuse_rows(is_dose & is_set, f"has a {name}, which dynx does not act on. {cure}, and drop the column")
    is_comment = (table.column("C").astype(str).str.upper() == "C").to_numpy(bool)
    refuse_rows(is_dose & is_comment, "is marked C, as a row to ignore. Drop it, or the column")
    kinds = table.numbers("EVID")
    refuse_rows(~np.isin(kinds, (0, 1, 2)), "has an EVID other than 0, 1 or 2. For a reset, start a new ID")
    has_kind = table.column("EVID").notna().to_numpy()
    refuse_rows(is_dose & has_kind & (kinds != 1), "has an amount, but its EVID is not 1. Correct one of them")
    refuse_rows(table.numbers("RATE") < 0, "has a negative RATE. For a rate that is fitted, pass its sampled value")
    refuse_rows(~np.isin(table.numbers("SS"), (0, 1)), "has an SS other than 0 or 1. Write the doses out with ADDL")


def _refuse_contradictions(table: _Table, is_dose: np.ndarray) -> None:
    amounts, rates, intervals, repeats, steady = map(table.numbers, ("AMT", "RATE", "II", "ADDL", "SS"))
    refuse_rows(amounts < 0, "has a negative AMT. To take some away, use event_values")
    refuse_rows(is_dose & table.column("TIME").isna().to_numpy(), "has an amount but no TIME. Fill it in")
    refuse_rows(~is_dose & (steady > 0) & (rates > 0), "is a constant infusion at steady state. Use SteadyState")
    refuse_rows(is_dose & ((repeats < 0) | (repeats % 1 != 0)), "has an ADDL that is no count. Use 0, 1, 2, ...")
    refuse_rows(is_dose & (repeats + steady > 0) & (intervals <= 0), "has ADDL or SS but no II. Give the interval")
    if not table.sampled:
        is_overlap = (steady > 0) & (rates > 0) & (amounts > rates * intervals * (1 + np.finfo(np.float32).eps))
        refuse_rows(is_overlap, "has SS with an infusion that outlasts II. Write the doses out with ADDL")
