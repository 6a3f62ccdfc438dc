"""The plots. Each takes a result, or what `to_arviz` returns, and gives back its axes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from matplotlib.axes import Axes

from dynx.plot import bands
from dynx.plot.bands import Curve, Data
from dynx.results.estimates import Estimates, SignalEstimates
from dynx.results.result import Result

if TYPE_CHECKING:
    import xarray as xr

# One axes, or several.
AxesGrid: TypeAlias = Axes | np.ndarray | Sequence[Axes]
# Which sensor's data go on top of each curve.
DataOnTop: TypeAlias = bool | str | Mapping[str, str]

# Light, so that bands that overlap grow darker towards the median.
_BAND_ALPHA = 0.16
_DATA_COLOR = "0.15"
_LINE_WIDTH = 1.3
# From this many points on the dots are small, so that they stay apart.
_MANY_POINTS = 200
# 95% of a standard normal law lies within this of zero.
_NORMAL_95 = 1.96
_MOST_LAGS = 20


def _axes(ax: AxesGrid | None, count: int) -> list[Axes]:
    """An axes for each of `count` curves: new ones, those given, or the same one for all."""
    if ax is None:
        size = (9, 0.8 + 2.2 * count)
        _, grid = plt.subplots(count, sharex=True, squeeze=False, figsize=size, layout="constrained")
        return list(grid[:, 0])
    given = np.asarray(ax).ravel()
    if given.size not in (1, count):
        raise ValueError(
            f"There are {count} things to draw but {given.size} axes. Pass one, or one for each, or choose with names=."
        )
    return list(np.broadcast_to(given, count))


def _known(offered: list[str], names: Sequence[str] | str | None) -> Sequence[str]:
    names = offered if names is None else [names] if isinstance(names, str) else names
    if not names or set(names) - set(offered):
        raise ValueError(f"There is nothing called {list(names)} to draw. The names are {offered}.")
    return names


def _chosen(curves: list[Curve], names: Sequence[str] | str | None) -> list[Curve]:
    by_name = {curve.name: curve for curve in curves}
    return [by_name[name] for name in _known(list(by_name), names)]


def _fan(ax: Axes, curve: Curve, label: str, color: str | None = None, is_future: np.ndarray | None = None) -> None:
    """The median and the bands. The median is dashed where it `is_future`."""
    past = len(curve.times) if is_future is None else int((~is_future).sum())
    median = curve.values[bands.MEDIAN]
    (line,) = ax.plot(curve.times[:past], median[:past], color=color, linewidth=_LINE_WIDTH, label=label)
    if past < len(curve.times):
        ahead = slice(max(past - 1, 0), None)
        ax.plot(curve.times[ahead], median[ahead], "--", color=line.get_color(), linewidth=_LINE_WIDTH)
    for level in range(bands.MEDIAN):
        lower, upper = curve.values[level], curve.values[-1 - level]
        ax.fill_between(curve.times, lower, upper, color=line.get_color(), alpha=_BAND_ALPHA, linewidth=0)


def _dots(ax: Axes, curve: Curve, label: str | None = None) -> None:
    size = 5 if len(curve.times) < _MANY_POINTS else 2
    ax.plot(curve.times, curve.values, ".", color=_DATA_COLOR, markersize=size, label=label)


def _sensor(ax: Axes, data: Data, name: str, is_in_legend: bool) -> None:
    """A sensor's values as dots, and its limits as triangles that point to where the truth is."""
    (curve,) = _chosen(data.values, name)
    sides = data.sides.get(name, np.zeros(len(curve.times)))
    for side, marker, label in ((1, "v", "below a limit"), (-1, "^", "above a limit")):
        if (sides == side).any():
            _, times, limits = curve.at(sides == side)
            label = _label(label, is_in_legend)
            ax.plot(times, limits, marker, color=_DATA_COLOR, markersize=5, fillstyle="none", label=label)
    _dots(ax, curve.at(sides == 0), _label("data", is_in_legend))


def _label(text: str, is_in_legend: bool) -> str:
    """Matplotlib leaves a label that starts with an underscore out of the legend."""
    return text if is_in_legend else f"_{text}"


def _sensors_on(curves: list[Curve], data: Data | None, wanted: DataOnTop) -> dict[str, str]:
    """By a curve's name, the sensor whose data go on top of it."""
    if not wanted:
        return {}
    if data is None:
        raise ValueError("Estimates hold no data to draw. Pass the result itself.")
    names = [curve.name for curve in curves]
    if isinstance(wanted, Mapping):
        _chosen(curves, list(wanted))
        return dict(wanted)
    sensors = [curve.name for curve in data.values]
    if isinstance(wanted, str) or len(sensors) == 1:
        return dict.fromkeys(names, wanted if isinstance(wanted, str) else sensors[0])
    if not set(names) & set(sensors):
        raise ValueError(f"There are several sensors, {sensors}. Choose one, as in data={sensors[0]!r}.")
    return {name: name for name in names if name in sensors}


def _band_about_zero(ax: Axes, half_width: float) -> None:
    ax.axhspan(-half_width, half_width, color="C0", alpha=_BAND_ALPHA, linewidth=0)


def _finish(axes: list[Axes], curves: list[Curve]) -> AxesGrid:
    distinct = list(dict.fromkeys(axes))
    for ax, curve in zip(axes, curves, strict=True):
        if len(distinct) == len(axes):
            ax.set_ylabel(curve.name)
        if len(ax.get_legend_handles_labels()[0]) > 1:
            ax.legend(frameon=False)
        if is_dated := np.asarray(curve.times).dtype.kind not in "fiu":
            zone = getattr(curve.times, "tz", None)
            ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(ax.xaxis.get_major_locator(), zone))
    axes[-1].set_xlabel("" if is_dated else "time")
    return distinct[0] if len(distinct) == 1 else np.array(distinct)


def _draw(
    curves: list[Curve], ax: AxesGrid | None, label: str | None, data: Data | None, on_top: DataOnTop
) -> AxesGrid:
    sensors = _sensors_on(curves, data, on_top)
    axes = _axes(ax, len(curves))
    for own_ax, curve in zip(axes, curves, strict=True):
        _fan(own_ax, curve, label or curve.name, is_future=data.is_future(curve) if data else None)
        if data and curve.name in sensors:
            _sensor(own_ax, data, sensors[curve.name], is_in_legend=False)
    return _finish(axes, curves)


def states(
    source: "Result | Estimates | SignalEstimates | xr.DataTree",
    *,
    ax: AxesGrid | None = None,
    names: Sequence[str] | str | None = None,
    series: Hashable = None,
    site: str | None = None,
    label: str | None = None,
    data: DataOnTop = False,
) -> AxesGrid:
    """The states with their 50%, 80% and 95% bands: smoothed under a smoother, else filtered.

    The curves go through any `predict_times`, and are dashed after the last datum.

    Args:
        source: A result, estimates such as `result.filtered`, or what `to_arviz` returns.
        ax: One axes for all, or one for each state; a new figure by default.
        names: The states to draw; all by default.
        series: One series of a panel, by label or position.
        site: The name of the `dsx.sample` site, if an ArviZ object has several.
        label: The legend's text, in the place of the names.
        data: Data to draw on top: a sensor's name, or a dict of them by the curves' names. `True` takes the only
            sensor, or those that are named as the curves are.

    Returns:
        The axes, or an array with one for each state.

    Examples:
        >>> dsx.plot.states(idata).get_xlabel()
        'time'
    """
    if isinstance(source, Result):
        at_data = bands.of_estimates(source.smoothed or source.filtered, series)
        curves = bands.joined(at_data, bands.of_estimates(source.predicted, series))
    elif isinstance(source, Estimates | SignalEstimates) or not hasattr(source, "posterior_predictive"):
        return _draw(_chosen(bands.of_estimates(source, series), names), ax, label, None, data)
    else:
        site = bands.site_name(source, site)
        curves = bands.of_paths(source, f"{site}_states", site, series)
    return _draw(_chosen(curves, names), ax, label, bands.data_of(source, site, series), data)


def forces(
    source: "Result | xr.DataTree",
    *,
    ax: AxesGrid | None = None,
    names: Sequence[str] | str | None = None,
    series: Hashable = None,
    site: str | None = None,
    label: str | None = None,
    data: DataOnTop = False,
) -> AxesGrid:
    """The latent forces after their links, and the components, with their bands.

    The curves go through any `predict_times`, and are dashed after the last datum.

    Args:
        source: A result, or what `to_arviz` returns.
        ax: One axes for all, or one for each force; a new figure by default.
        names: The forces to draw; all by default.
        series: One series of a panel, by label or position.
        site: The name of the `dsx.sample` site, if an ArviZ object has several.
        label: The legend's text, in the place of the names.
        data: Data to draw on top: a sensor's name, or a dict of them by the curves' names. `True` takes the only
            sensor, or those that are named as the curves are.

    Returns:
        The axes, or an array with one for each force.

    Examples:
        >>> dsx.plot.forces(idata).get_ylabel()
        'level'
    """
    if isinstance(source, Result):
        at_data, predicted = (
            [curve for signal in signals.values() for curve in bands.of_estimates(signal, series)]
            for signals in (source.forces | source.components, source.predicted_forces | source.predicted_components)
        )
        curves = bands.joined(at_data, predicted)
    else:
        site = bands.site_name(source, site)
        stored = [name for name, own in source["states"].data_vars.items() if f"{site}_time" in own.coords]
        curves = [c for name in stored if name != f"{site}_states" for c in bands.of_paths(source, name, site, series)]
    return _draw(_chosen(curves, names), ax, label, bands.data_of(source, site, series), data)


def forecast(
    source: "Result | xr.DataTree",
    *,
    ax: AxesGrid | None = None,
    names: Sequence[str] | str | None = None,
    series: Hashable = None,
    site: str | None = None,
) -> AxesGrid:
    """The data, the fit, and a fan for new observations after the last datum.

    `predict_times` before or between the data are part of the fit. A result's bands are Gaussian, but for a forecast
    that a `Simulator` drew. A censored value is a triangle at its limit.

    Args:
        source: A result, or what `to_arviz` returns.
        ax: One axes for all, or one for each sensor; a new figure by default.
        names: The sensors to draw; all by default.
        series: One series of a panel, by label or position.
        site: The name of the `dsx.sample` site, if an ArviZ object has several.

    Returns:
        The axes, or an array with one for each sensor.

    Examples:
        >>> [line.get_label() for line in dsx.plot.forecast(idata).lines]
        ['fit', 'data']
    """
    data = bands.data_of(source, site, series)
    if isinstance(source, Result):
        fitted = bands.of_estimates(source.fitted, series)
        fit = ahead = bands.joined(fitted, bands.of_estimates(source.predicted_observations, series))
        if source.forecast is not None and (drawn := source.simulation) and drawn.observations.shape[-3] > 1:
            ahead = bands.joined(bands.of_simulation(drawn, series), fitted)
    else:
        site = bands.site_name(source, site)
        fitted = bands.of_variable(source["posterior_predictive"][site], site, series)
        fit = ahead = bands.joined(fitted, bands.of_stored(source, "predictions", f"{site}_observations", site, series))
    sensors = _chosen(data.values, names)
    axes = _axes(ax, len(sensors))
    for index, (own_ax, sensor) in enumerate(zip(axes, sensors, strict=True)):
        for curves, label, color in ((fit, "fit", "C0"), (ahead, "forecast", "C1")):
            (curve,) = _chosen(curves, sensor.name)
            if (is_shown := data.is_future(curve) == (label == "forecast")).any():
                _fan(own_ax, curve.at(is_shown), _label(label, index == 0), color)
        _sensor(own_ax, data, sensor.name, is_in_legend=index == 0)
    return _finish(axes, sensors)


def impulse_response(
    responses: "xr.Dataset",
    *,
    ax: AxesGrid | None = None,
    names: Sequence[str] | str | None = None,
    shocks: Sequence[str] | str | None = None,
    series: Hashable = None,
) -> np.ndarray:
    """Impulse responses with their 50%, 80% and 95% bands: a row for each sensor, and a column for each shock.

    Args:
        responses: What `dsx.impulse_response` returns.
        ax: The axes, `(sensors, shocks)`; a new figure by default.
        names: The sensors to draw; all by default.
        shocks: The shocks to draw; all by default.
        series: One series of a panel, by label or position.

    Returns:
        The axes, `(sensors, shocks)`.

    Examples:
        >>> with dsx.Filter():
        ...     result = dsx.condition(dsx.LTI_discrete(0.5, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> dsx.plot.impulse_response(dsx.impulse_response(result))[0, 0].get_title()
        'shock: x0'
    """
    by_shock = bands.of_responses(responses, series)
    columns = {shock: _chosen(by_shock[shock], names) for shock in _known(list(by_shock), shocks)}
    shape = (len(next(iter(columns.values()))), len(columns))
    if ax is None:
        size = (1.5 + 2.8 * shape[1], 0.8 + 2 * shape[0])
        _, ax = plt.subplots(*shape, sharex=True, sharey="row", figsize=size, layout="constrained")
    grid = np.reshape(np.array(_axes(ax, shape[0] * shape[1])), shape)
    for column, (shock, curves) in zip(grid.T, columns.items(), strict=True):
        for own_ax, first_ax, curve in zip(column, grid[:, 0], curves, strict=True):
            own_ax.axhline(0, color=_DATA_COLOR, linewidth=0.5)
            _fan(own_ax, curve, f"{curve.name}, after {shock}")
            first_ax.set_ylabel(curve.name)
        column[0].set_title(f"shock: {shock}")
        column[-1].set_xlabel("step")
    return grid


def residuals(
    result: Result,
    *,
    ax: AxesGrid | None = None,
    names: Sequence[str] | str | None = None,
    series: Hashable = None,
) -> AxesGrid:
    """Standardized one-step-ahead residuals along time, their autocorrelation, and their normal quantiles.

    Args:
        result: What `condition` returns under a filter or a smoother.
        ax: Three axes for each sensor, `(m, 3)`; a new figure by default. With a single axes, or one for each
            sensor, only the residuals along time are drawn.
        names: The sensors to draw; all by default.
        series: One series of a panel, by label or position.

    Returns:
        `ax`, or the new axes: `(3,)` for one sensor, else `(m, 3)`.

    Examples:
        >>> with dsx.Filter():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=range(9), obs_values=np.arange(9.0) % 4)
        >>> axes = dsx.plot.residuals(result)
        >>> [ax.get_xlabel() for ax in axes]
        ['time', 'lag', 'normal quantile']
    """
    if not isinstance(result, Result):
        raise TypeError("residuals takes a result. Get one with dsx.condition at an estimate of the parameters.")
    curves = _chosen(bands.of_values(result, result.residuals, series), names)
    if ax is None:
        size = (11, 0.6 + 2.4 * len(curves))
        _, ax = plt.subplots(len(curves), 3, figsize=size, width_ratios=(2, 1, 1), layout="constrained")
    given = np.asarray(ax)
    has_three_each = given.size == 3 * len(curves)
    grid = given.reshape(-1, 3 if has_three_each else 1)
    axes = _axes(grid[:, 0], len(curves))
    for time_ax, curve in zip(axes, curves, strict=True):
        _band_about_zero(time_ax, _NORMAL_95)
        _dots(time_ax, curve)
    if has_three_each:
        for (_, lag_ax, normal_ax), curve in zip(grid, curves, strict=True):
            seen = np.sort(curve.values[~np.isnan(curve.values)])
            _autocorrelation(lag_ax, np.nan_to_num(curve.values - seen.mean()), len(seen))
            _normal_quantiles(normal_ax, seen)
    _finish(axes, [curve._replace(name=f"{curve.name}, residual") for curve in curves])
    return ax


def _autocorrelation(ax: Axes, centred: np.ndarray, count: int) -> None:
    """`centred` is zero where data are missing, and `count` is the number that are not."""
    lags = np.arange(1, min(_MOST_LAGS, count // 2) + 1)
    # The autocorrelations of white noise have a standard deviation of 1 / √count.
    _band_about_zero(ax, _NORMAL_95 / count**0.5)
    ax.vlines(lags, 0, [centred[lag:] @ centred[:-lag] / (centred @ centred) for lag in lags], color=_DATA_COLOR)
    ax.set(xlabel="lag", ylabel="autocorrelation")


def _normal_quantiles(ax: Axes, ordered: np.ndarray) -> None:
    levels = (np.arange(len(ordered)) + 0.5) / len(ordered)
    ax.axline((0, 0), slope=1, color="C0")
    _dots(ax, Curve("", scipy.stats.norm.ppf(levels), ordered))
    ax.set(xlabel="normal quantile", ylabel="residual")
