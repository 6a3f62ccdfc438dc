"""What `sample` and `condition` return."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import AnyArray, Tree
from dynx.checks import check_count, is_traced
from dynx.engine import queries
from dynx.engine.batching import map_problems
from dynx.engine.diagnosis import raise_if_any_path_failed
from dynx.engine.likelihood import log_likelihood
from dynx.engine.problem import Problem, Run
from dynx.engine.queries import Draws, Ending, Moments, View
from dynx.engine.query_call import query
from dynx.filters.gaussian.giving_way import GivingWay, state_for
from dynx.filters.grid.config import GridConfig
from dynx.filters.posterior import Joint
from dynx.results.description import Description
from dynx.results.estimates import Estimates, SignalEstimates, Simulation
from dynx.results.keeping import Keeper, kept
from dynx.system.simulated import keeps_integers

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def raw_key(key: Array) -> Array:
    """Any JAX key as two words."""
    return jax.random.bits(key, (2,), jnp.uint32)


def _ask(
    problem: Problem,
    function: Callable[..., Tree],
    *settings: Hashable,
    arrays: tuple[AnyArray, ...] = (),
    unrounded: bool = False,
) -> Tree:
    """`query`, for a problem that may have come out of `vmap` or `scan`."""
    return map_problems(problem, lambda problem: query(problem, function, arrays, *settings, unrounded=unrounded))


def _integer_draws(run: Run, key: Array, count: int, posterior: bool, *times: str) -> list[Draws]:
    """`queries.draws` with the states as integers, before single precision can round them; -1 for NaN."""
    drawn = queries.draws(run, key, count, posterior, *times)
    for own in drawn:
        is_defined = run.valid & ~jnp.isnan(own["states"])
        own["states"] = jnp.where(is_defined, own["states"], -1).astype(jnp.int32)
    return drawn


def _uses_grid(run: Run) -> Array:
    config = run.config
    assert isinstance(config, GivingWay)
    return config.gives_way(run.system, run.series)


def draw_simulations(
    site: Description, key: Array, count: int, *, times: tuple[str, ...], posterior: bool
) -> list[Simulation]:
    """`count` joint draws, read at each set of `times`."""
    check_count("The number of draws", count)
    draws = _integer_draws if keeps_integers(site.problem.family.abstract.transition) else queries.draws
    drawn = _ask(site._problem(*times), draws, int(count), posterior, *times, arrays=(raw_key(key),))
    labels = site.state_labels.renamed(site.state_labels.names + site.sensor_labels.names)
    simulations = []
    for name, arrays in zip(times, drawn, strict=True):
        if (at := site._times(name)) is None:
            raise ValueError(f"There are no {name} times to draw at. Pass predict_times.")
        raise_if_any_path_failed(site._problem(*times), arrays["states"], name)
        simulations.append(Simulation(times=at, labels=labels, **arrays))
    return simulations


class Result(Description, Keeper):
    """A model given its data. Each field is computed when it is first read, and then kept.

    It is a pytree, so it can be returned from `jit` and `vmap`. The shapes are for `T` observation times, `P`
    prediction times, `d` states and `m` sensors. A panel's axes come first in every array.

    Attributes:
        method: The name of the method that was used, such as `"KFConfig"`; `None` under a `Simulator` alone.
            It is `"GridConfig"` where the default filter gave way to the grid, and names both if only some series of a
            panel did. Inside `jit` that is not yet known, and it names the filter that is tried first.
        used_grid: Whether the grid gave the numbers, one flag for each series. It can be read inside `jit`.
        log_likelihood: log p(y), one number for each series; `None` if there were no data.
        step_log_likelihood: Its term for each time, `(T,)`.
        filtered: `Estimates` of the states, `(T, d)`, each given the data up to it.
        smoothed: The same given all data; `None` except under a smoother.
        predicted: `Estimates` of the states at `predict_times`, `(P, d)`; `None` if there are none.
        fitted: `Estimates` of new observations at `obs_times`, `(T, m)`, noise included.
        predicted_observations: The same at `predict_times`, `(P, m)`.
        one_step_ahead: `Estimates` of each observation given the data before it, `(T, m)`.
        observed: The data as dynx read them, `(T, m)`.
        censored: Their flags, `(T, m)`: 1 where the truth is below the value, -1 above, else 0; `None` if none came.
        residuals: One-step-ahead errors in standard deviations, `(T, m)`.
        forces: `SignalEstimates` of each latent force, `(T,)`, by name.
        components: The same for each component.
        predicted_forces: The forces at `predict_times`, `(P,)`.
        predicted_components: The components at `predict_times`, `(P,)`.
        map_path: Under a smoother, the most probable path, `(T, d)`.
        simulation: What a `Simulator` drew, or the series that was drawn where there were no data.
        states: The simulation's states, `(n_simulations, T, d)`, at `predict_times` if there are any.
        observations: The simulation's observations, `(n_simulations, T, m)`.

    Examples:
        >>> with dsx.Smoother():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> result.method
        'KFConfig'
        >>> print(np.asarray(result.filtered.mean)[:, 0].round(3), np.asarray(result.smoothed.mean)[:, 0].round(3))
        [0.5 1.4] [0.8 1.4]
    """

    simulation: Simulation | None = None
    has_data: bool = False
    computed_log_likelihood: Array | None = None

    @classmethod
    def of(
        cls, site: Description, *, has_data: bool, likelihood: Array | None = None, simulation: Simulation | None = None
    ) -> Result:
        """A site's result. If it has data and no `likelihood`, that is computed when it is first read."""
        described = {field.name: getattr(site, field.name) for field in fields(Description)}
        return cls(**described, simulation=simulation, has_data=has_data, computed_log_likelihood=likelihood)

    def _needs_grid(self, times: str) -> Array:
        return self.keep(("needs grid", times), lambda: _ask(self._problem(times), _uses_grid))

    def _settled(self, times: str) -> Problem:
        """The problem at these times; with no grid in reserve, if it is known that no series needs one."""
        problem = self._problem(times)
        if not isinstance(problem.config, GivingWay) or is_traced(problem):
            return problem
        if is_traced(flags := self._needs_grid(times)) or np.asarray(flags).any():
            return problem
        config, data = problem.config.gaussian, problem.per_series
        return problem.replace(config=config, per_series=data._replace(previous=state_for(config, data.previous)))

    def _summarize(
        self, function: Callable[..., Tree], view: View, *settings: Hashable, arrays: tuple[AnyArray, ...] = ()
    ) -> Tree:
        """A query of the view's marginals. They are kept, so only the first one compiles and runs the filter."""
        problem = self._settled(view.times)
        count = math.prod(problem.mapped_shape + problem.batch_shape)
        marginals = self.keep(view, lambda: _ask(problem, queries.marginals, view, count, unrounded=True))
        problem = problem.replace(per_series=problem.per_series._replace(marginals=marginals))
        return _ask(problem, function, view, *settings, arrays=arrays)

    @property
    @kept
    def log_likelihood(self) -> Any:  # noqa: ANN401  # so that a caller with data need not test for `None`
        """log p(y); `None` if there were no data."""
        if self.computed_log_likelihood is None and self.has_data:
            return map_problems(self.problem, log_likelihood)
        return self.computed_log_likelihood

    @property
    def used_grid(self) -> AnyArray:
        """Whether the grid gave each series' numbers."""
        problem = self.problem
        if isinstance(problem.config, GivingWay):
            return self._needs_grid("observed")
        return np.full(problem.mapped_shape + problem.batch_shape, isinstance(problem.config, GridConfig))

    @property
    def method(self) -> str | None:
        """The name of the method that gave the numbers."""
        if not isinstance(self.problem.config, GivingWay) or is_traced(self.problem) or is_traced(self.used_grid):
            return self.label
        flags = np.asarray(self.used_grid)
        return GridConfig.__name__ if flags.all() else f"{self.label} and GridConfig" if flags.any() else self.label

    def _view(self, times: str = "observed") -> View:
        return View("smoothed" if self.is_smoother else "filtered", times)

    def _estimates(self, function: Callable[..., Moments], view: View) -> Any:  # noqa: ANN401
        """`Estimates`; `None` with no method or no such times. Each field's own type says which to expect."""
        times = self._times(view.times)
        if self.label is None or times is None:
            return None
        labels = self.state_labels if function is queries.states else self.sensor_labels
        moments = self._summarize(function, view)
        return Estimates(times=times, labels=labels, mean=moments.mean, cov=moments.cov, probs=moments.probs)

    def _signals(self, kind: str, at: str) -> dict[str, SignalEstimates]:
        """The `"forces"` or `"components"`, at the `"observed"` or `"predicted"` times."""
        times = self._times(at)
        if self.label is None or times is None or not getattr(self.problem.family.abstract, kind):
            return {}
        view = self._view(at)
        return {
            name: SignalEstimates(
                times=times,
                labels=self.state_labels.renamed((name,)),
                mean=moments.mean,
                std=moments.std,
                quantiles=jax.tree_util.Partial(_Quantiles(view, kind, name), self),
            )
            for name, moments in self._summarize(queries.signal_moments, view, kind).items()
        }

    @property
    @kept
    def step_log_likelihood(self) -> Array:
        """log p(y[k] | earlier data), `(T,)`; zero where all is missing."""
        terms = _ask(self.problem, queries.step_log_likelihood)
        return jnp.where(jnp.isnan(terms), -jnp.inf, terms)

    @property
    @kept
    def filtered(self) -> Estimates:
        """The states at `obs_times`, each given the data up to it."""
        return self._estimates(queries.states, View("filtered", "observed"))

    @property
    @kept
    def smoothed(self) -> Estimates | None:
        """Under a smoother, the states at `obs_times` given all data."""
        return self._estimates(queries.states, self._view()) if self.is_smoother else None

    @property
    @kept
    def predicted(self) -> Estimates | None:
        """The states at `predict_times`: given all data under a smoother, else the data up to each."""
        return self._estimates(queries.states, self._view("predicted"))

    @property
    @kept
    def predicted_observations(self) -> Estimates | None:
        """New observations at `predict_times`, noise included."""
        return self._estimates(queries.observations, self._view("predicted"))

    @property
    @kept
    def fitted(self) -> Estimates:
        """New observations at `obs_times`, noise included."""
        return self._estimates(queries.observations, self._view())

    @property
    @kept
    def one_step_ahead(self) -> Estimates:
        """Each observation given the data before it."""
        return self._estimates(queries.observations, View("before", "observed"))

    @property
    def observed(self) -> AnyArray:
        """The data as dynx read them, `(T, m)`."""
        return self.problem.per_series.values

    @property
    def censored(self) -> AnyArray | None:
        """Beside `observed`: 1 where the truth is below the value, -1 above, else 0; `None` with no `censored=`."""
        return self.problem.per_series.censored

    @property
    def residuals(self) -> Array:
        """One-step-ahead errors in standard deviations, `(T, m)`; NaN where data are missing or censored."""
        expected = self.one_step_ahead
        is_limit = False if self.censored is None else self.censored != 0
        return jnp.where(jnp.isinf(expected.std) | is_limit, jnp.nan, (self.observed - expected.mean) / expected.std)

    @property
    @kept
    def forces(self) -> dict[str, SignalEstimates]:
        """Each latent force at `obs_times`, after its link."""
        return self._signals("forces", "observed")

    @property
    @kept
    def predicted_forces(self) -> dict[str, SignalEstimates]:
        """Each latent force at `predict_times`."""
        return self._signals("forces", "predicted")

    @property
    @kept
    def components(self) -> dict[str, SignalEstimates]:
        """Each component at `obs_times`."""
        return self._signals("components", "observed")

    @property
    @kept
    def predicted_components(self) -> dict[str, SignalEstimates]:
        """Each component at `predict_times`."""
        return self._signals("components", "predicted")

    @property
    def states(self) -> Array | None:
        """The simulation's states, `(n_simulations, T, d)`."""
        return None if self.simulation is None else self.simulation.states

    @property
    def observations(self) -> Array | None:
        """The simulation's observations, `(n_simulations, T, m)`."""
        return None if self.simulation is None else self.simulation.observations

    def _need_smoother(self, what: str) -> None:
        if not self.is_smoother:
            raise ValueError(
                f"{what} needs the backward pass. Use Smoother() in the place of Filter(), or ODEFilter(smooth=True)."
            )

    def draw(
        self, key: Array, n: int = 1, *, times: tuple[str, ...] = ("observed",), posterior: bool = True
    ) -> list[Simulation]:
        """Joint draws of the states, forces, components and new observations.

        Args:
            key: A JAX random key.
            n: The number of draws.
            times: Where to read each path: `"observed"`, `"predicted"`, or both.
            posterior: Whether to draw given the data, or from the model alone.

        Returns:
            A `Simulation` for each entry of `times`, all of the same paths, with states `(n, T, d)` or `(n, P, d)`.

        Examples:
            >>> with dsx.Smoother():
            ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
            >>> result.draw(jax.random.key(0), 3)
            [Simulation(states=(3, 2, 1), observations=(3, 2, 1))]
        """
        return draw_simulations(self, key, n, times=times, posterior=posterior)

    def sample(self, key: Array, n: int = 1) -> Array:
        """Joint draws of the path given all data. It needs a smoother.

        Args:
            key: A JAX random key.
            n: The number of draws.

        Returns:
            The states at `obs_times`, `(n, T, d)`.

        Examples:
            >>> with dsx.Smoother():
            ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
            >>> result.sample(jax.random.key(0), 3).shape
            (3, 2, 1)
        """
        self._need_smoother("sample")
        return self.draw(key, n)[0].states

    @property
    @kept
    def map_path(self) -> Array:
        """The most probable path at `obs_times`: `(T, d)`, or `(T,)` for a categorical state."""
        self._need_smoother("map_path")
        return _ask(self.problem, queries.most_probable_path)

    def joint(self, i: int | Array, j: int | Array) -> Joint:
        """The joint law of the states at two times, given all data. It needs a smoother.

        Args:
            i: The first time's position in `obs_times`; a negative one counts from the end.
            j: The second time's position.

        Returns:
            The two states stacked: `mean` `(2d,)`, `cov` `(2d, 2d)` and `cross_cov` `(d, d)`. For a categorical
            state, `probs` `(K, K)`.

        Examples:
            >>> with dsx.Smoother():
            ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
            >>> print(result.joint(0, 1).cov.round(3))
            [[0.4 0.2]
             [0.2 0.6]]
        """
        self._need_smoother("joint")
        length = self.obs_times.shape[-1]
        if any(isinstance(k, int | np.integer) and not -length <= k < length for k in (i, j)):
            raise IndexError(f"joint({i}, {j}) takes positions in obs_times, which has {length}.")
        return _ask(self.problem, queries.joint, arrays=(jnp.asarray(i), jnp.asarray(j)))

    @property
    @kept
    def ending(self) -> Ending:
        """The filter's last state and the last control, from which `previous=` goes on."""
        return _ask(self.problem, queries.ending, unrounded=True)

    def _everything(self) -> list[Estimates | SignalEstimates]:
        return [self.smoothed or self.filtered, *self.forces.values(), *self.components.values()]

    def to_frame(self) -> pd.DataFrame:
        """The states, forces and components at `obs_times`: smoothed under a smoother, else filtered.

        Returns:
            A pandas table with a row for each time, and each series of a panel, and the columns `{name}_mean` and
            `{name}_std`. With no method, the simulation's table.

        Examples:
            >>> with dsx.Smoother():
            ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
            >>> print(result.to_frame().round(2).reset_index())
               time  x0_mean  x0_std
            0   0.0      0.8    0.63
            1   1.0      1.4    0.77
        """
        import pandas as pd

        if not self.label and self.simulation:
            return self.simulation.to_frame()
        return pd.concat([part.to_frame() for part in self._everything()], axis=1)

    def to_xarray(self) -> xr.Dataset:
        """What `to_frame` holds, with named dimensions.

        Returns:
            An xarray `Dataset`: `mean` and `std` of the states, `(time, name)`, and `{name}_mean` and `{name}_std` of
            each force and component, `(time,)`. With no method, the simulation's dataset.

        Examples:
            >>> with dsx.Smoother():
            ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
            >>> dict(result.to_xarray()["mean"].sizes)
            {'time': 2, 'name': 1}
        """
        if not self.label and self.simulation:
            return self.simulation.to_xarray()
        states, *signals = self._everything()
        dataset = states.to_xarray()
        for signal in signals:
            dataset = dataset.assign(
                {f"{signal.names[0]}_{stat}": values for stat, values in signal.to_xarray().items()}
            )
        return dataset

    def __repr__(self) -> str:
        shape = (*self.problem.batch_shape, *self.observed.shape[-2:])
        return (
            f"Result(method={self.method}, log_likelihood={self.log_likelihood}, data={shape}, "
            f"states={self.state_labels.names})"
        )


@dataclass(frozen=True)
class _Quantiles:
    """One signal's quantiles. It compares by value, so results of one model have the same pytree structure."""

    view: View
    kind: str
    name: str

    def __call__(self, result: Result, levels: AnyArray) -> Array:
        return result._summarize(queries.signal_quantiles, self.view, self.kind, self.name, arrays=(levels,))
