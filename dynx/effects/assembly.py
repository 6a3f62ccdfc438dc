"""From a site to a result whose numbers are still to be computed."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from dynx.algorithms.flows import Flow
from dynx.algorithms.selection import default_config
from dynx.algorithms.staged_model import stage_model
from dynx.algorithms.system import System
from dynx.effects.clock import Clock, in_days, resolution
from dynx.effects.data_checks import check_observations, shape_controls, shape_observations
from dynx.effects.estimates import Labels
from dynx.effects.plates import Plates, fresh_filter_key
from dynx.effects.problem import Own, Problem
from dynx.effects.result import Result
from dynx.effects.stack import Site, no_handlers
from dynx.effects.tables import Record, on_device, read_record, read_times
from dynx.effects.timeline import Stepping, build_timeline, check_size, infer_dt
from dynx.models.checks import as_array, check_parameter
from dynx.models.dynamical import BatchedModel, DynamicalModel
from dynx.tracing.node import is_traced
from dynx.tracing.staging import Staged, stage


class _Times(NamedTuple):
    """All times as floats on one clock."""

    clock: Clock
    precision: float
    t0: Any
    obs: Any
    predict: Any
    ctrl: Any


def assemble(site: Site) -> tuple[Result, Any]:
    """The result without its log-likelihood, and the data in the shape that the site shows."""
    plates, (obs, ctrl, predict) = Plates.active(), _read(site)
    plates.refuse_enumeration(site.dynamics)
    ending = site.previous and site.previous.ending
    with no_handlers(), jax.enable_x64(True):
        data_shape = (len(obs.times),) if isinstance(obs.times, list) else np.shape(obs.times)[:-1]
        data_shape = data_shape or (() if obs.values is None else obs.values.shape[:-2])
        params = getattr(site.dynamics, "params", {})
        ranks = {name: plates.batch_rank(value, data_shape) for name, value in params.items()}
        controls = (
            None
            if ctrl.values is None
            else shape_controls(ctrl, Clock.starting(None, ctrl.times)[0].days("ctrl_times", ctrl.times), plates)
        )
        family, model = _stage(site, ranks, 0 if controls is None else controls.shape[-1])
        system: System = family.abstract
        if not isinstance(site.dynamics, BatchedModel):
            plates.refuse_hidden_axes(family.constants)

        times = _place_in_time(site, _first_time(site, model, ranks), obs, ctrl, predict)
        if ending and controls is not None:
            times, controls = _carry_control(times, controls, ending[1])
        sensors, is_scalar = system.observation.size, system.observation.function.abstract.shape() == ()
        values = np.full((times.obs.shape[-1], sensors), np.nan)
        if obs.values is not None:
            values = shape_observations(obs, times.obs, sensors, plates, is_panel=any(ranks.values()))
            check_observations(obs, values, system.observation)
            is_scalar = values.ndim > obs.values.ndim
        stepping = _stepping(site, model, system, times)
        timelines = [
            build_timeline(stepping, times.t0, times.obs, p, times.ctrl)
            for p in [None, times.predict][: 1 + (predict is not None)]
        ]

        shapes = [params[name].shape[:rank] for name, rank in ranks.items()] + [
            values.shape[:-2],
            timelines[-1].valid.shape,
        ]
        shapes += [() if controls is None else controls.shape[:-2], site.previous.problem.batch_shape if ending else ()]
        rank = max(map(len, [*shapes, plates.shape]))

        def arrange(tree: Any, batch_rank: int) -> Any:
            return plates.subsample(
                jax.tree.map(lambda x: x[(None,) * (rank - batch_rank)] if rank > batch_rank else x, tree), rank
            )

        shape, values = _broadcast(plates, shapes), arrange(values, values.ndim - 2)
        own = Own(
            params={name: arrange(value, ranks[name]) for name, value in params.items()},
            timeline=timelines[0],
            values=values,
            controls=None if controls is None else arrange(controls, controls.ndim - 2),
            previous=arrange(ending[0], len(shapes[-1])) if ending else None,
            number=np.arange(math.prod(shape)).reshape(shape),
        )
        method, config = _choose(site, system)
        complete = not on_device(values) and not np.isnan(values).any()
        problems = [
            Problem(family, config, _filter_key(site), own._replace(timeline=arrange(t, t.valid.ndim)), shape, complete)
            for t in timelines
        ]

        def shown(times: Any) -> Any:
            blanked = (jnp if is_traced(times) else np).where(times == np.inf, np.nan, times)
            return arrange(blanked, times.ndim - 1) if times.ndim > 1 else blanked

        series = obs.series if plates.shape == plates.full_shape else None
        result = Result(
            log_likelihood=None,
            method=method,
            is_smoother=bool(site.inference and site.inference.smooth),
            problem=problems[0],
            forecast=None if predict is None else problems[-1],
            obs_times=shown(times.obs),
            predict_times=None if predict is None else shown(times.predict),
            state_labels=Labels(times.clock, tuple(model.state_names or _numbered("x", system.state_dim)), series),
            sensor_labels=Labels(
                times.clock, obs.columns if len(obs.columns or ()) == sensors else _numbered("y", sensors), series
            ),  # type: ignore[arg-type]
            dt=stepping.dt,
        )
        return result, values[..., 0] if is_scalar else values


def _numbered(letter: str, count: int) -> tuple[str, ...]:
    return tuple(f"{letter}{i}" for i in range(count))


def _read(site: Site) -> tuple[Record, Record, Any]:
    obs, predict = (
        read_record("obs", site.obs_times, site.obs_values, site.group),
        read_times("predict_times", site.predict_times),
    )
    if obs.times is None:
        if obs.values is not None or predict is None:
            raise ValueError(
                "obs_times is missing. Pass the time of each row, such as obs_times=np.arange(T), or a table with a time index."
            )
        obs = replace(obs, times=predict)
    ctrl_columns = [
        *getattr(site.ctrl_values, "columns", ()),
        *getattr(getattr(site.ctrl_values, "index", None), "names", ()),
    ]
    ctrl_group = site.group if isinstance(site.group, str) and site.group in ctrl_columns else None
    same_column = site.ctrl_times is None and isinstance(site.obs_times, str) and site.obs_times in ctrl_columns
    ctrl = read_record("ctrl", site.obs_times if same_column else site.ctrl_times, site.ctrl_values, ctrl_group)
    if ctrl.values is None and ctrl.times is not None:
        raise ValueError("ctrl_times was given without ctrl_values. Pass both, or neither.")
    if ctrl.series and ctrl.series != obs.series:
        raise ValueError(
            f"ctrl_values has the groups {ctrl.series} but obs_values has {obs.series}. Give controls for each series."
        )
    if ctrl.values is not None and ctrl.times is None:
        ctrl = replace(ctrl, times=obs.times)
    return obs, ctrl, predict


def _stage(site: Site, ranks: dict[str, int], control_dim: int) -> tuple[Staged, DynamicalModel]:
    """The map from one series' parameters to its system, and one of the models for its settings."""
    dynamics, built = site.dynamics, []

    def system(params: dict[str, Any]) -> System:
        doubled = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in params.items()}
        built.append(dynamics.build(**doubled) if isinstance(dynamics, BatchedModel) else dynamics)
        return stage_model(built[0], site.scheme, control_dim)

    example = {
        name: jax.ShapeDtypeStruct(dynamics.params[name].shape[rank:], dynamics.params[name].dtype)
        for name, rank in ranks.items()
    }
    # NumPyro would refuse a singular covariance. Parameters are checked by the filter, traced ones too.
    with numpyro.validation_enabled(False):
        return stage(system, example), built[0]


def _first_time(site: Site, model: DynamicalModel, ranks: dict[str, int]) -> Any:
    if site.previous:
        return site.previous.problem.own.timeline.times[..., -1]
    if not (ranks and is_traced(model.t0)):
        return model.t0
    params = site.dynamics.params
    signature = ",".join(
        f"({','.join(f'{name}{i}' for i in range(params[name].ndim - rank))})" for name, rank in ranks.items()
    )
    each = jnp.vectorize(
        lambda *values: site.dynamics.build(**dict(zip(ranks, values, strict=True))).t0, signature=f"{signature}->()"
    )
    return each(*params.values())


def _place_in_time(site: Site, t0: Any, obs: Record, ctrl: Record, predict: Any) -> _Times:
    clock, start = (site.previous.state_labels.clock, t0) if site.previous else Clock.starting(t0, obs.times, predict)
    if (
        clock.origin is not None
        and site.ctrl_times is None
        and ctrl.times is not None
        and not hasattr(ctrl.times, "tz")
        and not isinstance(ctrl.times, list)
    ):
        raise ValueError(
            "The data have dates but ctrl_values has a plain index. Give it a date index, or pass ctrl_times."
        )
    named = {"obs_times": obs.times, "predict_times": predict, "ctrl_times": ctrl.times}
    days = [clock.days(name, times) for name, times in named.items()]
    if start is None:
        xp = jnp if is_traced(days[0]) else np
        start = (
            days[0][..., 0] if days[1] is None or is_traced(days[1]) else xp.minimum(days[0][..., 0], days[1][..., 0])
        )
    precision = resolution(*named.values(), t0)
    return _Times(clock, precision, (as_array(start) if is_traced(start) else np.asarray(start)).astype(float), *days)


def _carry_control(times: _Times, controls: Any, last: Any) -> tuple[_Times, Any]:
    """The last control of an earlier result holds until the first new one."""
    xp = jnp if is_traced(times.ctrl, times.t0) else np
    shape = np.broadcast_shapes(times.t0.shape, times.ctrl.shape[:-1])
    ctrl = xp.broadcast_to(times.ctrl, (*shape, times.ctrl.shape[-1]))
    ctrl = xp.concatenate([xp.minimum(times.t0, ctrl[..., 0])[..., None], ctrl], axis=-1)
    shape = np.broadcast_shapes(last.shape[:-1], controls.shape[:-2])
    parts = [jnp.broadcast_to(part, shape + part.shape[-2:]) for part in (last[..., None, :], controls)]
    return times._replace(ctrl=ctrl), jnp.concatenate(parts, axis=-2)


def _stepping(site: Site, model: DynamicalModel, system: System, times: _Times) -> Stepping:
    stepping = Stepping(times.clock, times.precision)
    if system.on_grid:
        dt = site.previous.dt if model.dt is None and site.previous else model.dt
        if in_days(dt) is not None:
            check_parameter("dt", in_days(dt))
        return replace(
            stepping, on_grid=True, dt=infer_dt(stepping, times.obs, times.predict, times.t0) if dt is None else dt
        )
    if not (site.scheme and model.is_continuous):
        return stepping
    if not isinstance(system.transition, Flow):
        return replace(stepping, max_step=site.scheme.max_step, substeps=site.scheme.substeps)
    solver = getattr(system.transition, "solver", None)
    if solver and not is_traced(times.obs, times.t0, solver):
        span = np.where(np.isfinite(times.obs), times.obs, -np.inf).max() - times.t0.min()
        check_size(
            span / (solver.step_size or np.inf) + (solver.substeps or 0) * times.obs.shape[-1],
            "The solver's fixed step",
        )
    return stepping


def _broadcast(plates: Plates, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    def subsampled(shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = dict(enumerate(zip(plates.full_shape, plates.shape, strict=True), start=len(shape) - len(plates.shape)))
        return tuple(sizes[i][1] if i in sizes and n == sizes[i][0] else n for i, n in enumerate(shape))

    try:
        return np.broadcast_shapes(plates.shape, *map(subsampled, shapes))
    except ValueError:
        counts = sorted({shape for shape in [plates.shape, *shapes] if shape})
        raise ValueError(
            f"The plates, parameters and data disagree on the number of series: {counts}. Give each one entry a series."
        ) from None


def _choose(site: Site, system: System) -> tuple[str | None, Any]:
    if site.inference is None:
        return None, None
    config = site.inference.config or default_config(system)
    method = site.inference.label or type(config).__name__
    if site.previous and site.previous.method != method:
        raise ValueError(
            f"previous was filtered by {site.previous.method}, and this handler uses {method}. Go on with the same method."
        )
    return method, config.prepare(system.replace(diffuse=0) if site.previous else system)


def _filter_key(site: Site) -> Any:
    if (key := fresh_filter_key()) is not None:
        return key
    # Each piece of an online run needs noise of its own.
    return site.previous.problem.key + np.uint32(1) if site.previous else np.zeros(2, np.uint32)
