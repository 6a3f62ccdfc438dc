"""From a site to its description: read the data, stage the model, lay out the rows and choose the filter."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import numpyro
from jax import Array

from dynx.aliases import AnyArray, Tree
from dynx.checks import numpy_for
from dynx.data.arrays import ReadTimes, on_device, read_optional_times
from dynx.data.events import Events
from dynx.data.merging.build import build_timeline
from dynx.data.record import Record
from dynx.data.stepping import Stepping
from dynx.data.timeline import Timeline
from dynx.effects.controls import read_controls
from dynx.effects.data_checks import check_differences, shape_inputs
from dynx.effects.events import place_events, read_events
from dynx.effects.filter_noise import fresh_filter_key
from dynx.effects.observations import match_observations, read_observations
from dynx.effects.paths import moves_if_traced, path_config, starting_with_data
from dynx.effects.plates import Plates
from dynx.effects.site_times import SiteTimes, carry_control, choose_stepping, first_time, place_in_time
from dynx.effects.stack import Site
from dynx.engine.context import no_handlers
from dynx.engine.problem import PerSeries, Problem, Run
from dynx.engine.query_call import query
from dynx.filters.ensemble import EnKFConfig
from dynx.filters.gaussian.giving_way import state_for
from dynx.filters.particle import PFConfig
from dynx.filters.paths.sampled import SampledPath
from dynx.filters.protocol import FilterConfig
from dynx.filters.selection import choose_filter, name_of
from dynx.models.dynamical import BatchedModel, DynamicalModel
from dynx.results.description import Description
from dynx.results.estimates import Labels
from dynx.runtime.double_call import unchecked_variation
from dynx.staging.equality import comparable
from dynx.staging.staged import Staged, stage
from dynx.system.build import SiteInputs, stage_model
from dynx.system.controls import ControlLayout, with_slopes
from dynx.system.jumps import accumulator_sensors
from dynx.system.reactions.choice import Holds, Method
from dynx.system.system import System


class Assembled(NamedTuple):
    """A site's description, and its data in the shape of the NumPyro site's value; NaN if it has none."""

    description: Description
    data: AnyArray


class _Given(NamedTuple):
    """A site's observations and times as they were read, before the model is known."""

    obs: Record
    obs_times: ReadTimes
    predict_times: ReadTimes | None


class _Data(NamedTuple):
    """A site's data, checked against its model. `previous` is the filter's state to go on from, if any."""

    times: SiteTimes
    stepping: Stepping
    values: AnyArray
    censored: AnyArray | None
    controls: AnyArray | None
    layout: ControlLayout
    events: Events | None
    reporters: tuple[int | None, ...]
    previous: object


def assemble(site: Site) -> Assembled:
    """Check a site and describe it. No filter is run on its data."""
    given = _read(site)
    open_dim = given.obs.open_dim
    try:
        assembled = _assemble(site, given)
    except ValueError:
        # If the controls share the open dimension and it counts series, the model has been given too many.
        if open_dim not in getattr(site.ctrl_values, "dims", ()):
            raise
        return assemble(replace(site, group=open_dim))
    return assembled or assemble(replace(site, group=open_dim))


def _read(site: Site) -> _Given:
    obs = read_observations(site)
    predict = read_optional_times("predict_times", site.predict_times)
    if obs.times is not None:
        return _Given(obs, obs_times=obs.times, predict_times=predict)
    if site.obs_values is not None or predict is None:
        raise ValueError(
            "obs_times is missing. "
            "Pass the time of each row, such as obs_times=np.arange(T), or a table with a time index."
        )
    return _Given(replace(obs, times=predict), obs_times=predict, predict_times=predict)


def _assemble(site: Site, given: _Given) -> Assembled | None:
    """`None` if the data turn out to be a panel, and must be read again."""
    obs = given.obs
    plates = Plates.active()
    ctrl = read_controls(site, obs)
    plates.refuse_enumeration(site.dynamics)
    ending = site.previous.ending if site.previous else None
    with no_handlers(), jax.enable_x64(True):
        events = read_events(site, obs, plates)
        ranks = {name: plates.batch_rank(value, obs.batch_shape) for name, value in _params(site).items()}
        controls = None if ctrl is None else shape_inputs("ctrl", ctrl, plates)
        count = site.open_controls if controls is None else controls.shape[-1]
        layout = ControlLayout(count, is_linear=count > 0 and site.ctrl_interpolation == "linear")
        inputs = SiteInputs(layout, events.kinds, is_censored=obs.censored is not None, method=_method(site))
        family, model = _stage(site, ranks, inputs)
        system: System = family.abstract
        if obs.open_dim and system.observation.size == 1 < obs.values.shape[1]:
            # The data's second dimension cannot hold one sensor, so it counts series.
            return None
        if not isinstance(site.dynamics, BatchedModel):
            plates.refuse_hidden_axes(family.constants)

        t0 = first_time(site, model, ranks)
        ctrl_times = None if ctrl is None else ctrl.times
        times = place_in_time(site, t0, given.obs_times, given.predict_times, ctrl_times, events.times)
        if t0 is None and site.inference and isinstance(site.inference.config, SampledPath):
            times = starting_with_data(times)
        if (
            site.previous
            and ending
            and (last := site.previous.problem.controls.at(ending.control, times.t0)) is not None
        ):
            times, controls = carry_control(times, controls, last)
        if layout.is_linear and controls is not None and times.ctrl is not None:
            controls = with_slopes(times.ctrl, controls.astype(float))
        seen = match_observations(site, obs, times.obs, system.observation, plates, is_panel=any(ranks.values()))
        if site.previous is None:
            check_differences(model, seen.values)
        data = _Data(
            times=times,
            stepping=choose_stepping(site, model, system, times),
            values=seen.values,
            censored=seen.censored,
            controls=controls,
            layout=layout,
            events=place_events(events, obs, times, model, system.state_dim),
            reporters=accumulator_sensors(model, seen.names, system.observation.size),
            previous=None if ending is None else ending.state,
        )

        method, config = _choose(site, model, system)
        if isinstance(config, SampledPath):
            config = config.replace(least_moves=moves_if_traced(site, t0, times, data.stepping, data.events))
        data = data._replace(previous=state_for(config, data.previous))
        problem, forecast = _problems(site, plates, data, ranks, family, config)
        # A subsample has no fixed labels.
        series = (obs.series or events.labels) if plates.shape == plates.full_shape else None
        description = Description(
            label=method,
            is_smoother=bool(site.inference and site.inference.smooth),
            problem=problem,
            forecast=forecast,
            obs_times=_shown(times.obs, plates),
            predict_times=None if times.predict is None else _shown(times.predict, plates),
            state_labels=Labels(times.clock, _names(model.state_names, "x", system.state_dim), series),
            sensor_labels=Labels(times.clock, _names(seen.names, "y", system.observation.size), series),
            dt=data.stepping.dt,
        )
        observed = problem.per_series.values
        return Assembled(description, observed if seen.has_sensor_axis else observed[..., 0])


def _method(site: Site) -> Method:
    """How the site's state will be held, which decides how reactions are run."""
    if site.inference is None:
        return Method(Holds.PARTICLES, site.n_simulations or 1)
    config = site.inference.config
    if isinstance(config, PFConfig):
        return Method(Holds.PARTICLES, config.n_particles)
    return Method(Holds.ENSEMBLE if isinstance(config, EnKFConfig) else Holds.MOMENTS)


def _params(site: Site) -> Mapping[str, AnyArray]:
    """The parameters that vary between series."""
    return site.dynamics.params if isinstance(site.dynamics, BatchedModel) else {}


def _problems(
    site: Site, plates: Plates, data: _Data, ranks: dict[str, int], family: Staged, config: FilterConfig | None
) -> tuple[Problem, Problem | None]:
    """The problem on the data's own timeline, and one with `predict_times` if there are any."""
    times = data.times
    event_times = None if data.events is None else data.events.times[..., 0]
    timeline = build_timeline(data.stepping, times.t0, times.obs, None, times.ctrl, event_times)
    forecast_timeline = None
    if times.predict is not None:
        forecast_timeline = build_timeline(data.stepping, times.t0, times.obs, times.predict, times.ctrl, event_times)

    params = _params(site)
    params_shapes = [params[name].shape[:rank] for name, rank in ranks.items()]
    values_shape = data.values.shape[:-2]
    times_shape = (forecast_timeline or timeline).valid.shape
    controls_shape = () if data.controls is None else data.controls.shape[:-2]
    previous_shape = site.previous.problem.batch_shape if site.previous else ()
    shape = plates.broadcast([*params_shapes, values_shape, times_shape, controls_shape, previous_shape])

    def align(tree: Tree, rank: int) -> Tree:
        return plates.align(tree, rank, len(shape))

    def align_timeline(timeline: Timeline) -> Timeline:
        return align(timeline, timeline.valid.ndim)

    per_series = PerSeries(
        params={name: align(value, ranks[name]) for name, value in params.items()},
        timeline=align_timeline(timeline),
        values=align(data.values, len(values_shape)),
        controls=align(data.controls, len(controls_shape)),
        previous=align(data.previous, len(previous_shape)),
        censored=align(data.censored, len(values_shape)),
        events=align(data.events, 0 if data.events is None else len(data.events.batch_shape)),
        resets=align(_pending_resets(site.previous.problem), len(previous_shape)) if site.previous else None,
        number=np.arange(math.prod(shape)).reshape(shape),
    )
    problem = Problem(
        family=family,
        config=config,
        key=_filter_key(site),
        per_series=per_series,
        batch_shape=shape,
        complete=not on_device(data.values) and not np.isnan(np.asarray(data.values)).any(),
        has_values=site.obs_values is not None,
        controls=data.layout,
        reporters=data.reporters,
    )
    if forecast_timeline is None:
        return problem, None
    return problem, problem.replace(per_series=per_series._replace(timeline=align_timeline(forecast_timeline)))


def _pending_resets(problem: Problem) -> Array | None:
    """Which accumulators have been reported in each series' last row, and so must start again from zero."""
    return query(problem, _last_reports, unrounded=True) if problem.reporters else None


def _last_reports(run: Run) -> Array | None:
    return None if run.reports is None else run.reports[-1]


def _shown(times: AnyArray, plates: Plates) -> AnyArray:
    """Times as a result reports them: a short series ends in NaN, and the batch axes are the plates'."""
    times = numpy_for(times).where(times == np.inf, np.nan, times)
    rank = times.ndim - 1
    return plates.align(times, rank, max(rank, len(plates.shape))) if rank else times


def _names(given: Sequence[str] | None, letter: str, count: int) -> tuple[str, ...]:
    return tuple(given) if given and len(given) == count else tuple(f"{letter}{i}" for i in range(count))


def _stage(site: Site, ranks: dict[str, int], given: SiteInputs) -> tuple[Staged, DynamicalModel]:
    """The map from one series' parameters to its system, and one of the models for its settings."""
    dynamics = site.dynamics
    built: list[DynamicalModel] = []

    def system(params: dict[str, Array]) -> System:
        doubled = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in params.items()}
        built.append(dynamics.build(**doubled) if isinstance(dynamics, BatchedModel) else dynamics)
        return stage_model(built[0], site.scheme, given)

    example = {name: jax.ShapeDtypeStruct(x.shape[ranks[name] :], x.dtype) for name, x in _params(site).items()}
    # NumPyro would refuse a singular covariance. Parameters are checked by the filter, traced ones too.
    # The program is staged with no mesh, so that it can run under any.
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with numpyro.validation_enabled(False), no_mesh, unchecked_variation():
        return comparable(stage(system, example)), built[0]


def _choose(site: Site, model: DynamicalModel, system: System) -> tuple[str | None, FilterConfig | None]:
    """The method's name and its filter. An earlier result takes the place of a diffuse start."""
    if site.inference is None:
        return None, None
    system = system.replace(diffuse=0) if site.previous else system
    config = choose_filter(path_config(site.inference.config, model, system), system)
    method = site.inference.label or name_of(config)
    if site.previous and site.previous.label != method and site.previous.method != method:
        raise ValueError(
            f"previous was filtered by {site.previous.method}, and this handler uses {method}. "
            "Go on with the same method."
        )
    return method, config


def _filter_key(site: Site) -> AnyArray:
    if (key := fresh_filter_key()) is not None:
        return key
    # Each piece of an online run needs noise of its own.
    return site.previous.problem.key + np.uint32(1) if site.previous else np.zeros(2, np.uint32)
