"""Check that data fit the model, and bring them to the shape `(..., T, columns)`."""

from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from dynx.aliases import AnyArray
from dynx.data.arrays import on_device
from dynx.data.record import Record
from dynx.effects.plates import Plates
from dynx.models.dynamical import DynamicalModel
from dynx.models.factored_normal import FactoredNormal
from dynx.models.side_by_side import stretches
from dynx.models.supports import may_give
from dynx.models.tails import has_tails
from dynx.system.kernel import Kernel


class _Columns(NamedTuple):
    """Some columns of a record, `(..., T, k)`, from its column `first` on."""

    record: Record
    values: np.ndarray
    first: int = 0

    def refuse(self, bad: np.ndarray, message: str) -> None:
        """Raise `message` with the `place` and the `value` of the first bad entry, if there is one."""
        if not bad.any():
            return
        index = np.argwhere(bad)[0]
        *series, row, column = map(int, index)
        names, labels = self.record.columns, self.record.series
        place = f"column {repr(names[self.first + column]) if names else self.first + column}, row {row}"
        if series:
            place += f" of series {labels[series[0]] if labels else series[0]}"
        raise ValueError(message.format(place=place, value=self.values[tuple(index)]))


def shape_observations(record: Record, times: AnyArray, sensors: int, plates: Plates, is_panel: bool) -> AnyArray:
    """`obs_values` as `(..., T, sensors)`."""
    values = record.values
    length = times.shape[-1]
    # With one sensor its axis may be left out, if any axes before time can only count series.
    by_series = (
        plates.fits(values.shape[:-1]) if plates.shape else is_panel or times.ndim > 1 or len(record.series or ()) > 1
    )
    if (
        sensors == 1
        and values.shape[-1:] == (length,)
        and (values.ndim == 1 or by_series)
        and values.shape[-2:] != (1, 1)
    ):
        return values[..., None]
    if values.shape[-2:] == (length, sensors):
        return values
    got = f"obs_values has shape {values.shape}"
    if values.shape[-2:] == (sensors, length):
        if record.series and values.ndim == 2:
            return values.T
        raise ValueError(
            f"{got} but should be (T, obs_dim) = ({length}, {sensors}). It looks transposed: pass obs_values.T."
        )
    if values.ndim and values.shape[max(values.ndim - 2, 0)] != length:
        raise ValueError(
            f"{got}, but obs_times has length {length}. Give one row for each time, with NaN where data are missing."
        )
    columns = f" Its columns are {list(record.columns)}." if record.columns else ""
    raise ValueError(
        f"{got} but should be ({length}, {sensors}): the observation model has {sensors} entries. "
        f"Give one column for each.{columns}"
    )


def check_observations(record: Record, values: AnyArray, censored: AnyArray | None, observation: Kernel) -> None:
    """Refuse values and limits that the observation model cannot give, whatever its parameters."""
    for at, law in stretches(observation.function.abstract):
        data = None if on_device(values) else _Columns(record, np.asarray(values)[..., at], at.start)
        if censored is None:
            is_limit = np.asarray(False)
        elif on_device(censored):
            is_limit = np.asarray(True)
        else:
            sides = _Columns(record, np.asarray(censored)[..., at], at.start)
            _check_sides(sides, data, law)
            is_limit = sides.values != 0
        if data:
            _check_values(data, is_limit, law)


def check_differences(model: DynamicalModel, values: AnyArray) -> None:
    """Refuse ARIMA orders whose differences use up all of `values`, `(..., T, sensors)`, in every series."""
    if not (used := getattr(model.state_evolution, "differenced", 0)):
        return
    seen = np.ones(values.shape[-2:], bool) if on_device(values) else ~np.isnan(np.asarray(values))
    if 0 < (count := seen.sum((-2, -1)).max()) <= used:
        raise ValueError(
            f"ARIMA's differences use up {used} values, and the data have {count}, which leaves none to fit. "
            "Lower differences, seasonal_differences or period, or give a longer series."
        )


def _of_its_kind(abstract: dist.Distribution) -> dist.Distribution:
    """Only the kind of law matters here, so its parameters are all set to one."""
    return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), abstract)


def _check_sides(sides: _Columns, data: _Columns | None, law: dist.Distribution) -> None:
    sides.refuse(
        ~np.isin(sides.values, (-1, 0, 1)),
        "censored, {place}, is {value:g}. Use 1 or True if the truth is below the value, -1 if above, and else 0.",
    )
    is_limit = sides.values != 0
    name = "a multivariate normal law" if isinstance(law, FactoredNormal) else type(law).__name__
    if is_limit.any() and not has_tails(law):
        sides.refuse(
            is_limit,
            f"censored, {{place}}, flags a value of {name}, for which dynx has no distribution function. "
            "Give that sensor a law of its own from another family, such as Normal, LogNormal, Gamma or Poisson.",
        )
    if data is None:
        return
    data.refuse(
        is_limit & np.isnan(data.values),
        "obs_values, {place}, is censored but missing. Give the limit as its value, or clear its flag.",
    )
    if is_limit.any() and not isinstance(law, FactoredNormal):
        with jax.ensure_compile_time_eval():
            may_be_negative = np.asarray(may_give(_of_its_kind(law), -np.ones(law.shape())))
        data.refuse(
            (sides.values > 0) & (data.values <= 0) & ~may_be_negative,
            f"obs_values, {{place}}, is censored below {{value:g}}, and {name} gives nothing below that. "
            "The limit itself is left out: for a count of at most k, give k + 1.",
        )


def _check_values(data: _Columns, is_limit: np.ndarray, abstract: dist.Distribution) -> None:
    values = data.values
    has_bounds = isinstance(abstract, dist.IntervalCensoredDistribution)
    cure = "Any finite number will do for a censored bound." if has_bounds else "Use NaN for a missing value."
    data.refuse(np.isinf(values), "obs_values, {place}, is {value}: data must be finite. " + cure)
    if isinstance(abstract, FactoredNormal):
        return
    law = _of_its_kind(abstract)
    seen = ~np.isnan(values)
    name = type(law).__name__
    if law.event_shape:
        message = (
            f"obs_values, {{place}}, is missing but the rest of its row is not, and {name} is a law of whole rows. "
            "Mark the whole row as NaN."
        )
        data.refuse(~seen & seen.any(-1, keepdims=True), message)
    with jax.ensure_compile_time_eval():
        inside = np.asarray(may_give(law, values)).reshape(*values.shape[:-1], -1)
    message = (
        f"obs_values, {{place}}, is {{value:g}}, outside the support of {name}. "
        "Correct it, mark it as NaN, or change the observation model."
    )
    data.refuse(seen & ~inside & ~is_limit, message)


def shape_inputs(role: str, record: Record, plates: Plates) -> AnyArray:
    """`ctrl_values` or `event_values`, by the `role`, as `(..., times, columns)`."""
    what = "controls" if role == "ctrl" else "an event's values"
    values = record.values
    length = record.times_shape[-1]
    by_series = (
        values.ndim == 1
        or values.shape == record.times_shape
        or (values.shape[-2] != length and plates.fits(values.shape[:-1]))
    )
    values = values[..., None] if values.ndim and by_series else values
    if values.shape[-2:-1] != (length,):
        raise ValueError(
            f"{role}_values has shape {record.values.shape} but should be ({length}, {what}). "
            f"Give one row for each of {role}_times."
        )
    if not on_device(values):
        lengths = np.array(list(map(len, record.times)))[:, None] if isinstance(record.times, list) else length
        real_row = (np.arange(length) < lengths)[..., None]
        _Columns(record, np.asarray(values)).refuse(
            ~np.isfinite(np.asarray(values)) & real_row,
            f"{role}_values, {{place}}, is {{value}}: {what} cannot be missing. Fill it in, or drop the row.",
        )
    return values
