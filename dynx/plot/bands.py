"""Results and posterior draws, reduced to what a plot shows: a median and bands along time."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import scipy.stats

from dynx.aliases import AnyArray
from dynx.results.estimates import Estimates, SignalEstimates, Simulation, Timed
from dynx.results.result import Result
from dynx.workflow.impulse_responses import LEVELS
from dynx.workflow.names import series_site

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

MEDIAN = len(LEVELS) // 2
# A state counts as categorical if its mean is that of its chances to within this, which allows for single precision.
_SAME_MEAN = 1e-4


class Curve(NamedTuple):
    """One quantity: its quantiles at `LEVELS`, `(7, T)`, or its observed values, `(T,)`."""

    name: str
    times: "np.ndarray | pd.DatetimeIndex"
    values: np.ndarray

    def at(self, index: np.ndarray) -> "Curve":
        """The curve at some of its times."""
        return self._replace(times=self.times[index], values=self.values[..., index])

    def joined(self, other: "Curve") -> "Curve":
        """The curve with the other's points at any further times, all in order."""
        other = other.at(~np.isin(other.times, self.times))
        own = self.times
        times = np.concatenate([own, other.times]) if isinstance(own, np.ndarray) else own.append(other.times)
        whole = Curve(self.name, times, np.concatenate([self.values, other.values], -1))
        return whole.at(times.argsort(kind="stable"))


class Data(NamedTuple):
    """One series' data: a curve for each sensor, and beside each its flags of censoring."""

    values: list[Curve]
    sides: dict[str, np.ndarray]

    def is_future(self, curve: Curve) -> np.ndarray:
        """Which of the curve's times are after the last datum."""
        has_data = ~np.isnan(np.stack([own.values for own in self.values])).all(0)
        if not has_data.any():
            return np.ones(len(curve.times), bool)
        return np.asarray(curve.times > self.values[0].times[has_data].max())


def joined(curves: list[Curve], predicted: list[Curve]) -> list[Curve]:
    """Each curve through the observation times and any prediction times."""
    by_name = {curve.name: curve for curve in predicted}
    return [curve.joined(by_name[curve.name]) if curve.name in by_name else curve for curve in curves]


def _pick(labels: Iterable[Hashable] | None, shape: tuple[int, ...], series: Hashable) -> tuple[int, ...]:
    """The index of one series in a panel of this shape, from its label or its position."""
    if not shape:
        return ()
    if series is None:
        raise ValueError(f"This is a panel of shape {shape}. Choose one series with series=.")
    if labels is not None and series in list(labels):
        return (list(labels).index(series),)
    # It is no label, so it is a position, or one for each of the panel's axes.
    return cast(tuple[int, ...], series if isinstance(series, tuple) else (series,))


def _curves(source: Timed, names: Sequence[str], values: np.ndarray, series: Hashable) -> list[Curve]:
    """`values` is `(levels, *panel, T, columns)`."""
    index = _pick(source.labels.series, values.shape[1:-2], series)
    times = np.broadcast_to(source.times, values.shape[1:-1])[index]
    real = ~np.isnan(times)
    own = np.moveaxis(values, 0, -3)[index]
    return [Curve(name, source.labels.clock.dates(times[real]), own[:, real, i]) for i, name in enumerate(names)]


def of_estimates(estimates: Estimates | SignalEstimates | None, series: Hashable) -> list[Curve]:
    """Gaussian bands, a force's own quantiles, or the chances of discrete values."""
    if estimates is None:
        return []
    if isinstance(estimates, SignalEstimates):
        return _curves(estimates, estimates.names, np.asarray(estimates.quantile(LEVELS))[..., None], series)
    assert isinstance(estimates, Estimates)
    quantiles = np.asarray(estimates.mean) + np.multiply.outer(scipy.stats.norm.ppf(LEVELS), estimates.std)
    curves = _curves(estimates, estimates.names, quantiles, series)
    if estimates.probs is None:
        return curves
    names = [f"P({k})" for k in range(estimates.probs.shape[-1])]
    chances = _curves(estimates, names, np.repeat(np.asarray(estimates.probs)[None], len(LEVELS), 0), series)
    is_categorical = np.allclose(
        estimates.probs @ np.arange(len(names)), estimates.mean[..., 0], atol=_SAME_MEAN, equal_nan=True
    )
    return chances if is_categorical else curves + chances


def of_simulation(simulation: Simulation, series: Hashable) -> list[Curve]:
    """The quantiles of drawn observations."""
    values = np.quantile(simulation.observations, LEVELS, axis=-3)
    return _curves(simulation, simulation.names[-values.shape[-1] :], values, series)


def of_responses(responses: "xr.Dataset", series: Hashable) -> dict[str, list[Curve]]:
    """What `impulse_response` returns: by shock, a curve for each sensor."""
    array = _one_series(responses["bands"], "series", series)
    return {
        str(shock): [Curve(str(name), own["step"].values, own.sel(sensor=name).values) for name in own["sensor"].values]
        for shock, own in zip(array["shock"].values, array.transpose("shock", ...), strict=True)
    }


def of_values(result: Result, values: AnyArray, series: Hashable) -> list[Curve]:
    """Data or residuals, `(*panel, T, m)`, at the observation times."""
    values = np.broadcast_to(values, (*result.problem.batch_shape, *np.shape(values)[-2:]))[None]
    curves = _curves(Timed(result.obs_times, result.sensor_labels), result.sensor_labels.names, values, series)
    return [curve._replace(values=curve.values[0]) for curve in curves]


def data_of(source: "Result | xr.DataTree", site: str | None, series: Hashable) -> Data:
    """The data that a result, or a site of `to_arviz`'s output, was given."""
    if isinstance(source, Result):
        values = of_values(source, source.observed, series)
        sides = [] if source.censored is None else of_values(source, source.censored, series)
    else:
        site = site_name(source, site)
        values = of_variable(source["observed_data"][site], site, series)
        sides = of_stored(source, "constant_data", f"{site}_censored", site, series)
    return Data(values, {curve.name: curve.values for curve in sides})


def of_stored(idata: "xr.DataTree", group: str, name: str, site: str, series: Hashable) -> list[Curve]:
    """`of_variable`, for one that may be absent."""
    return of_variable(idata[group][name], site, series) if hasattr(idata, group) and name in idata[group] else []


def of_paths(idata: "xr.DataTree", name: str, site: str, series: Hashable) -> list[Curve]:
    """The states, a force or a component from `to_arviz`, through any prediction times."""
    return joined(of_variable(idata["states"][name], site, series), of_stored(idata, "predictions", name, site, series))


def site_name(idata: "xr.DataTree", site: str | None) -> str:
    """The site to plot, if there is only one."""
    return series_site(idata["observed_data"], site)


def _one_series(array: "xr.DataArray", prefix: str, series: Hashable) -> "xr.DataArray":
    """One series of the panel whose axes' names start with `prefix`."""
    panel = [dim for dim in array.dims if dim.startswith(prefix)]
    index = _pick(array[panel[0]].values if len(panel) == 1 else None, tuple(array.sizes[dim] for dim in panel), series)
    return array.isel(dict(zip(panel, index, strict=True)))


def of_variable(array: "xr.DataArray", site: str, series: Hashable) -> list[Curve]:
    """A variable from `to_arviz`."""
    array = _one_series(array, f"{site}_series", series)
    if "draw" in array.dims:
        time = {f"{site}_time": array[f"{site}_time"]}
        array = array.quantile(LEVELS, ("chain", "draw"), skipna=False).assign_coords(time)
    clock = array[f"{site}_time"]
    array = array.isel({clock.dims[0]: clock.notnull().values})  # a short series of a panel is filled up
    times = array[f"{site}_time"].values
    # A lone sensor's name is a coordinate of every variable in its group.
    if array.name in (site, f"{site}_observations", f"{site}_censored") and f"{site}_sensor" in array.coords:
        array = array if f"{site}_sensor" in array.dims else array.expand_dims(f"{site}_sensor", -1)
    for dim in (f"{site}_state", f"{site}_sensor"):
        if dim in array.dims:
            return [Curve(str(name), times, array.sel({dim: name}).values) for name in array[dim].values]
    return [Curve(array.name.removeprefix(f"{site}_"), times, array.values)]
