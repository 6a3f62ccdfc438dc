"""What a result holds for a set of times, with the names and dates to make tables of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import AnyArray, Numbers
from dynx.data.clock import Clock
from dynx.gaussian.factors import safe_sqrt
from dynx.runtime.node import Node

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@jax.tree_util.register_static
@dataclass(frozen=True)
class Labels:
    """The clock, a name for each column, and a label for each series of a panel."""

    clock: Clock
    names: tuple[str, ...]
    series: tuple[Hashable, ...] | None = None

    def renamed(self, names: tuple[str, ...]) -> Labels:
        """The labels of other columns of the same series."""
        return replace(self, names=names)


class Timed(Node):
    """Arrays along `times`, `(T,)`. A panel's axes come first; a short series ends in NaN."""

    times: AnyArray
    labels: Labels

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column."""
        return self.labels.names

    @property
    def dates(self) -> np.ndarray | pd.DatetimeIndex:
        """The times as they were given: dates if they were dates."""
        dates = self.labels.clock.dates(np.ravel(self.times))
        return dates if np.ndim(self.times) == 1 else np.asarray(dates).reshape(np.shape(self.times))

    def columns(self) -> dict[str, AnyArray]:
        """The table's columns, each `(..., T)`."""
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """A pandas table indexed by time, and by series in a panel."""
        import pandas as pd

        columns = {name: np.asarray(values) for name, values in self.columns().items()}
        shape = next(iter(columns.values())).shape
        times = np.broadcast_to(self.times, shape).reshape(-1)
        index = pd.Index(self.labels.clock.dates(times), name="time")
        if axes := self.series_coordinates(shape[:-1]):
            places = np.unravel_index(np.arange(len(times)), shape)
            levels = [np.asarray(labels)[place] for labels, place in zip(axes.values(), places, strict=False)]
            index = pd.MultiIndex.from_arrays([*levels, index], names=[*axes, "time"])
        return pd.DataFrame({name: values.reshape(-1) for name, values in columns.items()}, index)[~np.isnan(times)]

    def series_coordinates(self, shape: tuple[int, ...]) -> dict[str, Sequence[Hashable]]:
        """A name and labels for each batch axis."""
        axes: dict[str, Sequence[Hashable]] = {
            f"series_{i}" if len(shape) > 1 else "series": range(n) for i, n in enumerate(shape)
        }
        if self.labels.series and shape == (len(self.labels.series),):
            axes["series"] = list(self.labels.series)
        return axes

    def time_coordinates(self, shape: tuple[int, ...], prefix: str = "") -> tuple[list[str], dict[str, object]]:
        """xarray's dimensions and coordinates for `(*shape, T)`. Series with their own times share a `step` axis."""
        axes = {prefix + axis: labels for axis, labels in self.series_coordinates(shape).items()}
        name = f"{prefix}time"
        dates = self.labels.clock.dates(np.ravel(self.times))
        # NetCDF holds no time zone.
        if hasattr(dates, "tz_convert") and self.labels.clock.zone:
            dates = dates.tz_convert(None)
        dates = np.asarray(dates).reshape(np.shape(self.times))
        if dates.ndim == 1:
            return [*axes, name], {**axes, name: dates}
        dims = [*axes, f"{prefix}step"]
        return dims, {**axes, name: (dims, np.broadcast_to(dates, (*shape, dates.shape[-1])))}


class Estimates(Timed):
    """The law of the states or observations at each time.

    A panel's axes come first in every array. `to_frame()` and `to_xarray()` give the same as tables.

    Attributes:
        times: `(T,)`; days since `t0` if the data had dates.
        dates: `(T,)`; the times as they were given.
        names: The name of each of the `d` states or sensors.
        mean: `(T, d)`.
        std: `(T, d)`.
        cov: `(T, d, d)`.
        probs: `(T, K)` for a categorical state or a regime, else `None`.

    Examples:
        >>> with dsx.Smoother():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> result.smoothed
        Estimates(mean=(2, 1), names=('x0',))
        >>> print(result.smoothed.cov[:, 0, 0].round(3))
        [0.4 0.6]
    """

    mean: Array
    cov: Array
    probs: Array | None = None

    @property
    def std(self) -> Array:
        """Standard deviations, `(T, d)`."""
        return safe_sqrt(jnp.diagonal(self.cov, axis1=-2, axis2=-1))

    def columns(self) -> dict[str, AnyArray]:
        stats = {"mean": np.asarray(self.mean), "std": np.asarray(self.std)}
        columns: dict[str, AnyArray] = {
            f"{name}_{stat}": values[..., i] for i, name in enumerate(self.names) for stat, values in stats.items()
        }
        chances = () if self.probs is None else np.moveaxis(np.asarray(self.probs), -1, 0)
        return columns | {f"prob_{k}": values for k, values in enumerate(chances)}

    def to_xarray(self) -> xr.Dataset:
        """An xarray `Dataset` with `mean`, `std` and any `probs`."""
        import xarray as xr

        dims, coords = self.time_coordinates(self.mean.shape[:-2])
        data = {stat: ([*dims, "name"], np.asarray(getattr(self, stat))) for stat in ("mean", "std")}
        data |= {} if self.probs is None else {"probs": ([*dims, "category"], np.asarray(self.probs))}
        return xr.Dataset(data, coords | {"name": list(self.names)})

    def __repr__(self) -> str:
        return f"Estimates(mean={self.mean.shape}, names={self.names})"


class SignalEstimates(Timed):
    """The law of a latent force or a component at each time, after its link.

    A panel's axes come first in every array. `quantile(q)` gives its quantiles, and `to_frame()` and `to_xarray()`
    its moments as tables.

    Attributes:
        times: `(T,)`; days since `t0` if the data had dates.
        dates: `(T,)`; the times as they were given.
        mean: `(T,)`.
        std: `(T,)`.

    Examples:
        >>> dynamics = dsx.structural({"level": dsx.Matern(0.5, 5.0, 1.0)}, 1.0)
        >>> with dsx.Filter():
        ...     level = dsx.condition(dynamics, obs_times=[0, 1], obs_values=[1.0, 2.0]).components["level"]
        >>> print(level.mean.round(2), level.std.round(2))
        [0.5  1.04] [0.71 0.63]
        >>> print(level.quantile(0.975).round(2))
        [1.89 2.28]
    """

    mean: Array
    std: Array
    quantiles: Callable[[AnyArray], Array]

    def quantile(self, q: Numbers) -> Array:
        """Quantiles at each time.

        Args:
            q: A level between 0 and 1, or several.

        Returns:
            `(T,)` for one level, `(len(q), T)` for several.
        """
        levels = q if isinstance(q, jax.Array) else np.asarray(q)
        if not isinstance(q, jax.core.Tracer) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
            raise ValueError(f"q must be between 0 and 1, got {q}. For a percentage, divide by 100.")
        values = self.quantiles(levels.reshape(-1) if isinstance(levels, jax.Array) else levels.ravel().astype(float))
        return jnp.moveaxis(values, -1, 0).reshape(levels.shape + values.shape[:-1])

    def columns(self) -> dict[str, AnyArray]:
        return {f"{self.names[0]}_mean": self.mean, f"{self.names[0]}_std": self.std}

    def to_xarray(self) -> xr.Dataset:
        """An xarray `Dataset` with `mean` and `std`."""
        import xarray as xr

        dims, coords = self.time_coordinates(self.mean.shape[:-1])
        return xr.Dataset({stat: (dims, np.asarray(getattr(self, stat))) for stat in ("mean", "std")}, coords)

    def __repr__(self) -> str:
        return f"SignalEstimates({self.names[0]!r}, mean={self.mean.shape})"


class Simulation(Timed):
    """`n` joint draws at each time.

    A panel's axes come before the draws'. `to_frame()` and `to_xarray()` give the same as tables.

    Attributes:
        times: `(T,)`; days since `t0` if the times were dates.
        dates: `(T,)`; the times as they were given.
        names: The names of the `d` states, and then of the `m` sensors.
        states: `(n, T, d)`.
        observations: `(n, T, m)`.
        forces: Each latent force, `(n, T)`, by name.
        components: Each component, `(n, T)`, by name.
        regimes: `(n, T)` for a switching model, else `None`.
        controls: `(n, T, c)` under a policy, each holding from its time until the next; else `None`. In tables they
            are `u0`, `u1` and so on.

    Examples:
        >>> dynamics = dsx.LTI_discrete(1, 1, 1, 1)
        >>> drawn = dsx.simulate(dynamics, rng_key=jax.random.key(0), predict_times=[0, 1], n_simulations=3)
        >>> drawn.states.shape, drawn.names
        ((3, 2, 1), ('x0', 'y0'))
    """

    states: Array
    observations: Array
    forces: dict[str, Array]
    components: dict[str, Array]
    regimes: Array | None
    controls: Array | None = None

    def columns(self) -> dict[str, AnyArray]:
        values = np.moveaxis(np.concatenate([self.states, self.observations], axis=-1), -1, 0)
        size = self.states.shape[-1]
        signals = self.forces | self.components
        # A sensor is often named for the state or the component that it reads, and a component for a state.
        states = [f"{name}_state" if name in signals else name for name in self.names[:size]]
        sensors = [f"{name}_observed" if name in (*states, *signals) else name for name in self.names[size:]]
        columns = dict(zip(states + sensors, values, strict=True)) | signals
        for i, control in enumerate(() if self.controls is None else np.moveaxis(np.asarray(self.controls), -1, 0)):
            columns[f"u{i}_control" if f"u{i}" in columns else f"u{i}"] = control
        return columns

    def series_coordinates(self, shape: tuple[int, ...]) -> dict[str, Sequence[Hashable]]:
        return super().series_coordinates(shape[:-1]) | {"simulation": range(shape[-1])}

    def _by_draw(self) -> Simulation:
        return self if np.ndim(self.times) == 1 else self.replace(times=self.times[..., None, :])

    def to_frame(self) -> pd.DataFrame:
        return Timed.to_frame(self._by_draw())

    def to_xarray(self) -> xr.Dataset:
        """An xarray `Dataset` with a variable for each state, sensor, force, component and control."""
        import xarray as xr

        dims, coords = self._by_draw().time_coordinates(self.states.shape[:-2])
        return xr.Dataset({name: (dims, np.asarray(values)) for name, values in self.columns().items()}, coords)

    def __repr__(self) -> str:
        controls = "" if self.controls is None else f", controls={self.controls.shape}"
        return f"Simulation(states={self.states.shape}, observations={self.observations.shape}{controls})"
