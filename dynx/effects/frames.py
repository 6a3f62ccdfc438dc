"""The part of reading data that needs pandas, which is slow to import."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from dynx.effects.tables import Record, ragged, read_times


def _to_pandas(data: Any) -> Any:
    if isinstance(data, pd.DataFrame | pd.Series | pd.Index):
        return data
    native = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(native, nw.DataFrame):
        return pd.DataFrame({name: _to_pandas(native[name].to_native()) for name in native.columns})
    if not isinstance(native, nw.Series):
        return pd.Series(np.atleast_1d(data) if not isinstance(data, list | tuple) else data)
    if zone := getattr(native.dtype, "time_zone", None):
        utc = native.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(utc, name=native.name).dt.tz_localize("UTC").dt.tz_convert(zone)
    return pd.Series(native.to_numpy(), name=native.name)


def _blank(column: pd.Series) -> pd.Series:
    return column.isna() | (column.astype(str).str.strip() == "") if column.dtype.kind == "O" else column.isna()


def _refuse_unread(where: str, column: pd.Series, read: pd.Series, expected: str) -> None:
    if (unread := (read.isna() & ~_blank(column)).to_numpy()).any():
        row = int(unread.argmax())
        label = "" if str(column.index[row]) == str(row) else f" ({column.index[row]})"
        raise ValueError(f"{where}, row {row}{label}, holds {column.iloc[row]!r}, which is not {expected}.")


def _number_column(name: str, column: pd.Series) -> np.ndarray:
    where = f"{name}, column {column.name!r}"
    if column.dtype.kind in "mM":
        raise ValueError(
            f"{where}, holds times, not data. Drop it, or name it as {name.replace('values', 'times')}={column.name!r}."
        )
    read = column if column.dtype.kind in "fiub" else pd.to_numeric(column.astype(object), errors="coerce")
    _refuse_unread(where, column, read, "a number. Correct it, mark it as missing, or drop the column")
    return read.to_numpy(dtype=float, na_value=np.nan)


def numbers(name: str, values: Any) -> np.ndarray:
    """An array or nested list that holds `pd.NA` or text, as floats."""
    array = np.asarray(values, dtype=object)
    if array.ndim == 1 and any(np.ndim(part) for part in array):
        raise ValueError(f"{name} has series of unequal length. Pass a list of times too, one for each series.")
    frame = pd.DataFrame(array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1))
    return np.column_stack([_number_column(name, frame[column]) for column in frame]).reshape(array.shape)


def time_column(name: str, times: Any) -> Any:
    """A float array, or a `DatetimeIndex`. Time deltas become days."""
    column = pd.Series(_to_pandas(times) if np.ndim(times) < 2 else _only_column(name, times))
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if kind == "period":
        return pd.PeriodIndex(column).to_timestamp()
    if kind in ("timedelta", "timedelta64"):
        return (pd.to_timedelta(column) / pd.Timedelta(days=1)).to_numpy(float)
    if kind in ("datetime", "datetime64", "date"):
        return pd.DatetimeIndex(column)
    if column.dtype.kind == "f":
        return column.to_numpy(na_value=np.nan)
    read = pd.to_numeric(column.astype(object), errors="coerce")
    if read.notna().sum() < (~_blank(column)).sum() / 2:
        # Only ISO dates are read: 01/02/2024 has two meanings.
        read = pd.to_datetime(column.astype(object), format="ISO8601", errors="coerce")
    where = name if column.name is None else f"{name}, column {column.name!r}"
    _refuse_unread(
        where, column, read, "a number or an ISO date. Parse it first, as with pd.to_datetime(..., format=...)"
    )
    return pd.DatetimeIndex(read) if read.dtype.kind == "M" else read.to_numpy(dtype=float, na_value=np.nan)


def _only_column(name: str, times: Any) -> pd.Series:
    frame = pd.DataFrame(_to_pandas(times) if hasattr(times, "columns") else times)
    if frame.shape[1] != 1:
        raise ValueError(f"{name} must be one column of times, got shape {frame.shape}. For a panel, pass a list.")
    return frame.iloc[:, 0]


def _read_xarray(role: str, times: Any, array: Any) -> Record:
    if hasattr(array, "data_vars"):
        array = array.to_dataarray("sensor").transpose(..., "sensor")
    dated = [
        dim
        for dim in array.dims
        if dim in ("time", times if isinstance(times, str) else "t") or array[dim].dtype.kind in "mM"
    ]
    time = dated[0] if dated else array.dims[max(array.ndim - 2, 0)]
    if array.ndim == 1 or (array.ndim == 2 and array.dims[0] == time):
        return read_table(role, None if isinstance(times, str) else times, array.to_pandas(), None)
    array = array.sortby(time) if time in array.coords else array
    times = array[time].to_index() if times is None or isinstance(times, str) else times
    by_series = array.dims[0] != time and array.dims[0] in array.coords
    columns = tuple(map(str, array[array.dims[-1]].values)) if array.dims[-1] != time else None
    if array.dims[0] == time:
        array = array.transpose(*array.dims[1:-1], time, array.dims[-1])
    series = tuple(array[array.dims[0]].values.tolist()) if by_series else None
    return Record(read_times(f"{role}_times", times), np.asarray(array, float), columns, series)


def _take_column(frame: pd.DataFrame, argument: str, given: Any) -> Any:
    """The column or index level that `given` names, removed from the frame; or `given` itself."""
    if not isinstance(given, str):
        if len(given) != len(frame):
            raise ValueError(
                f"{argument} has {len(given)} entries but the table has {len(frame)} rows. Give one for each row."
            )
        return given
    if given in frame.columns:
        return frame.pop(given)
    if given in frame.index.names:
        return frame.index.get_level_values(given)
    raise ValueError(f"{argument}={given!r} is not a column of the table. Its columns are {list(frame.columns)}.")


def _default_times(frame: pd.DataFrame, group: Any, has_index: bool) -> Any:
    dated = [
        c for c in frame.columns if pd.api.types.infer_dtype(frame[c]) in ("datetime", "datetime64", "date", "period")
    ]
    if len(dated) == 1:
        return frame.pop(dated[0])
    levels = [level for level, name in enumerate(frame.index.names) if not (isinstance(group, str) and name == group)]
    is_row_number = isinstance(frame.index, pd.RangeIndex) and group is not None
    return frame.index.get_level_values(levels[0]) if has_index and len(levels) == 1 and not is_row_number else None


def read_table(role: str, times: Any, values: Any, group: Any) -> Record:
    """A table, sorted by its own times; with `group`, one series for each label, in sorted order."""
    if hasattr(values, "dims"):
        return _read_xarray(role, times, values)
    frame = pd.DataFrame(values if isinstance(values, np.ndarray) else _to_pandas(values)).copy()
    owns_times = times is None or isinstance(times, str) or hasattr(times, "to_numpy") or group is not None
    labels = None if group is None else _to_pandas(_take_column(frame, "group", group))
    if times is None:
        times = _default_times(frame, group, isinstance(values, pd.DataFrame | pd.Series))
    else:
        times = _take_column(frame, f"{role}_times", times)
    times = read_times(f"{role}_times", times)
    if not frame.shape[1]:
        raise ValueError(f"{role}_values has no columns of data. Keep one for each sensor.")
    table = np.column_stack([_number_column(f"{role}_values", column) for _, column in frame.items()])
    columns = None if isinstance(frame.columns, pd.RangeIndex) else tuple(map(str, frame.columns))
    if times is None and group is not None:
        raise ValueError(f"A long table needs its times: name their column, as in {role}_times='time'.")
    if times is None or not owns_times:
        return Record(times, table[:, 0] if len(getattr(values, "shape", ())) == 1 else table, columns)

    for what, absent in (
        ("time", pd.isna(times)),
        ("group", np.zeros(len(table), bool) if labels is None else np.asarray(pd.isna(labels))),
    ):
        if (orphans := absent & ~np.isnan(table).all(1)).any():
            row = int(orphans.argmax())
            name = frame.columns[int(np.isnan(table[row]).argmin())]
            raise ValueError(
                f"{role}_values, column {name!r}, row {row}, has a value but no {what}. Fill it in, or drop the row."
            )
    order = np.argsort(times.asi8 if isinstance(times, pd.DatetimeIndex) else times, kind="stable")
    order = order[~pd.isna(times)[order]]
    if labels is None:
        return Record(times[order], table[order, 0] if len(values.shape) == 1 else table[order], columns)
    rows = pd.Series(order).groupby(np.asarray(labels, dtype=object)[order], sort=True)
    parts = [Record(times[index.to_numpy()], table[index], columns) for _, index in rows]
    return ragged(role, parts, tuple(rows.groups))
