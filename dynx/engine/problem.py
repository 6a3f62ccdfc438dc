"""A site as one pytree, and the rows that it gives a filter. Every number in a result is computed from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import AnyArray
from dynx.data.events import Events
from dynx.data.timeline import ONE_STEP_BOUND, Timeline
from dynx.engine.closed_loop import Controller
from dynx.engine.rows import in_rows, reported, stacked_rows, with_jumps
from dynx.filters.paths.known import KnownPath
from dynx.filters.paths.sampled import SampledPath
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig
from dynx.runtime.node import Node
from dynx.staging.staged import Staged
from dynx.system.controls import ControlLayout
from dynx.system.policy import StagedPolicy
from dynx.system.series import Series
from dynx.system.system import System
from dynx.system.transitions.repeated import Repeated


class PathNoise(NamedTuple):
    """The noise of a sampled path, and the data's timeline if the problem's own has predictions too."""

    noise: AnyArray
    timeline: Timeline | None = None


class PerSeries(NamedTuple):
    """What may differ between series. Each leaf starts with the batch axes, of size one where it is shared.

    Attributes:
        params: The parameters of a `batched` model.
        values, controls: The data, `(..., T, m)` and `(..., C, c)`.
        previous: The filter's state at the end of an earlier result, or `None`.
        number: Each series' place in the batch, which gives it noise of its own.
        censored: Shaped like `values`, if any of them are bounds.
        resets: Which accumulators the last row of an earlier result reported.
        marginals: What an earlier call found, for a summary to start from.
        path: Under `LatentPath`, what the sampler has chosen.
    """

    params: dict[str, AnyArray]
    timeline: Timeline
    values: AnyArray
    controls: AnyArray | None
    previous: object
    number: AnyArray
    censored: AnyArray | None = None
    events: Events | None = None
    resets: AnyArray | None = None
    marginals: Mixture | None = None
    path: PathNoise | None = None


class Run(NamedTuple):
    """One series, ready for an algorithm.

    Attributes:
        chosen_config: The filter; `None` if the model is only simulated.
        valid: False if traced inputs break a rule that would otherwise be an error.
        reports: Which accumulators each row reports, `(rows, a)`, if there are any.
    """

    chosen_config: FilterConfig | None
    system: System
    series: Series
    timeline: Timeline
    valid: Array
    reports: Array | None = None
    marginals: Mixture | None = None
    controller: Controller | None = None

    @property
    def config(self) -> FilterConfig:
        """The filter, for work that needs one."""
        if self.chosen_config is None:
            raise ValueError("This needs a handler to infer the states with. Use Filter, Smoother or ODEFilter.")
        return self.chosen_config


class Problem(Node):
    """A model, a filter and the data of a batch of series.

    Attributes:
        family: The map from one series' parameters to its `System`.
        key: Two words, from which a Monte Carlo filter takes its noise.
        complete: Whether it is known that no value is missing.
        has_values: False if the series is to be drawn, so that every sensor will have a value in every row.
        controls: What a row of the controls holds, before any infusions.
        reporters: For each accumulator, the sensor whose values reset it; `None` if every observation does.
        policy: In a closed loop, what chooses the controls of each draw.
        filtered_family: In a closed loop, `family` as it is staged for the filter.
    """

    family: Staged
    config: FilterConfig | None
    key: AnyArray
    per_series: PerSeries
    batch_shape: tuple[int, ...]
    complete: bool
    has_values: bool
    controls: ControlLayout
    reporters: tuple[int | None, ...]
    policy: StagedPolicy | None = None
    filtered_family: Staged | None = None

    @property
    def mapped_shape(self) -> tuple[int, ...]:
        """The axes that `vmap` or `scan` has put in front of every leaf."""
        return self.key.shape[:-1]

    def with_values(self, values: AnyArray) -> "Problem":
        """The problem for other data at the same times, `(..., T, m)`, perhaps of more series."""
        shape = np.broadcast_shapes(self.batch_shape, values.shape[:-2])
        per_series = jax.tree.map(lambda x: x[(None,) * (len(shape) - len(self.batch_shape))], self.per_series)
        per_series = per_series._replace(values=values[(None,) * (len(shape) + 2 - values.ndim)])
        return self.replace(per_series=per_series, batch_shape=shape, complete=False, has_values=True)

    def _driven(self, config: SampledPath, path: PathNoise) -> "Problem":
        """The problem whose rows the noise belongs to, with each event's noise after its values."""
        events = self.per_series.events
        if events is not None and config.layout and config.layout.event:
            events = events._replace(
                values=jnp.hstack([events.values, config.layout.of_events(jnp.asarray(path.noise))])
            )
        data = self.per_series._replace(timeline=path.timeline or self.per_series.timeline, events=events, path=None)
        return self.replace(config=config.replace(forecasts=False), per_series=data)

    def open(self) -> Run:
        """The run of a problem with no batch axes."""
        data = self.per_series
        timeline = data.timeline
        system = self.family(data.params)
        # A path has a state for each step of the data, and none for steps that a traced gap hides.
        holds_each_step = isinstance(self.config, KnownPath) and self.config.has_data and not self.config.forecasts
        if timeline.repeated_step is not None and not holds_each_step:
            dt = jnp.asarray(timeline.repeated_step)
            system = system.replace(transition=system.transition.with_motion(lambda step: Repeated(step, dt)))

        y = in_rows(timeline, data.values, np.nan)
        censored = None if data.censored is None else in_rows(timeline, data.censored, 0.0)
        u = None if data.controls is None else jnp.asarray(data.controls, float)[timeline.control]
        reports = reported(timeline, y, self.reporters if self.has_values else (None,) * len(self.reporters))
        rows = with_jumps(stacked_rows(timeline, y, u, censored), timeline, data.events, reports, data.resets)
        series = Series(
            rows=rows,
            spacing=None if timeline.spacing is None else jnp.asarray(timeline.spacing),
            key=jax.random.fold_in(self.key, data.number),
            complete=self.complete and timeline.direct,
            regular=timeline.regular,
            previous=data.previous,
        )

        if (system.regimes or holds_each_step) and timeline.repeated_step is not None:
            # Regimes switch at each step, so their steps cannot be merged.
            are_single = (series.rows.move.dt < ONE_STEP_BOUND * timeline.repeated_step).all()
            timeline = timeline.replace(valid=timeline.valid & are_single)
        valid = jnp.asarray(timeline.valid) & ~jnp.isinf(y).any() & (u is None or jnp.isfinite(u).all())
        if data.events is not None:
            valid &= jnp.isfinite(data.events.values).all()
        valid &= data.previous is not None or system.starts_consistently(series.at(0))
        config = self.config
        if isinstance(config, SampledPath) and data.path is not None:
            own = self._driven(config, data.path).open()
            config = config.replace(noise=data.path.noise, data=(own.system, own.series))
            valid &= own.valid
        controller = None
        if self.policy is not None:
            controller = Controller(self.policy, self.replace(family=self.filtered_family, policy=None).open().system)
        return Run(config, system, series, timeline, valid, reports, marginals=data.marginals, controller=controller)
