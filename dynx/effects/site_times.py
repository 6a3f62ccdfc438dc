"""Put a site's times on one clock, and decide how its gaps are cut."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dynx.aliases import AnyArray, Time
from dynx.checks import check_parameter, is_traced, numpy_for
from dynx.data.arrays import ReadTimes
from dynx.data.clock import Clock, in_days, resolution
from dynx.data.stepping import Stepping, infer_dt
from dynx.data.timeline import check_size
from dynx.effects.stack import Site
from dynx.models.dynamical import BatchedModel, DynamicalModel
from dynx.system.system import System


class SiteTimes(NamedTuple):
    """All times as floats on one clock. `precision` is the relative rounding error that they came with."""

    clock: Clock
    precision: float
    t0: AnyArray
    obs: AnyArray
    predict: AnyArray | None
    ctrl: AnyArray | None


def first_time(site: Site, model: DynamicalModel, ranks: dict[str, int]) -> Time | AnyArray | None:
    """Each series' `t0` as it was given. `ranks` says how many batch axes each parameter has."""
    if site.previous:
        return site.previous.problem.per_series.timeline.times[..., -1]
    dynamics = site.dynamics
    if not (isinstance(dynamics, BatchedModel) and ranks and is_traced(model.t0)):
        return model.t0

    # `t0` depends on the parameters, so the model is built for each series.
    def own_axes(name: str) -> str:
        return ",".join(f"{name}{i}" for i in range(dynamics.params[name].ndim - ranks[name]))

    signature = ",".join(f"({own_axes(name)})" for name in ranks) + "->()"
    starts = jnp.vectorize(
        lambda *values: dynamics.build(**dict(zip(ranks, values, strict=True))).t0, signature=signature
    )
    return starts(*dynamics.params.values())


def place_in_time(
    site: Site,
    t0: Time | AnyArray | None,
    obs: ReadTimes,
    predict: ReadTimes | None,
    ctrl: ReadTimes | None,
    events: list[ReadTimes],
) -> SiteTimes:
    """The times as checked numbers, with the default `t0` filled in."""
    if site.previous:
        clock = site.previous.state_labels.clock
        start = t0
    else:
        clock, start = Clock.starting(t0, obs, predict)
    has_plain_index = site.ctrl_times is None and not (ctrl is None or hasattr(ctrl, "tz") or isinstance(ctrl, list))
    if clock.origin is not None and has_plain_index:
        raise ValueError(
            "The data have dates but ctrl_values has a plain index. Give it a date index, or pass ctrl_times."
        )
    obs_days = clock.days("obs_times", obs)
    predict_days = None if predict is None else clock.days("predict_times", predict)
    ctrl_days = None if ctrl is None else clock.days("ctrl_times", ctrl)
    if start is None:
        start = _earliest(obs_days, predict_days)
    return SiteTimes(
        clock=clock,
        precision=resolution(obs, predict, ctrl, t0, *events),
        t0=(jnp.asarray(start) if is_traced(start) else np.asarray(start)).astype(float),
        obs=obs_days,
        predict=predict_days,
        ctrl=ctrl_days,
    )


def _earliest(obs: AnyArray, predict: AnyArray | None) -> AnyArray:
    """Each series' first time. Traced predictions are left out, or they would make the data's timeline traced."""
    if predict is None or is_traced(predict):
        return obs[..., 0]
    xp = numpy_for(obs)
    return xp.minimum(obs[..., 0], predict[..., 0])


def carry_control(times: SiteTimes, controls: AnyArray | None, last: AnyArray) -> tuple[SiteTimes, AnyArray]:
    """The last control of an earlier result holds until the first new one."""
    if times.ctrl is None or controls is None:
        raise ValueError("previous had controls, and this call has none. Pass ctrl_values.")
    xp = numpy_for(times.ctrl, times.t0)
    shape = np.broadcast_shapes(times.t0.shape, times.ctrl.shape[:-1])
    ctrl = xp.broadcast_to(times.ctrl, (*shape, times.ctrl.shape[-1]))
    ctrl = xp.concatenate([xp.minimum(times.t0, ctrl[..., 0])[..., None], ctrl], axis=-1)
    shape = np.broadcast_shapes(last.shape[:-1], controls.shape[:-2])
    parts = [jnp.broadcast_to(part, shape + part.shape[-2:]) for part in (last[..., None, :], controls)]
    return times._replace(ctrl=ctrl), jnp.concatenate(parts, axis=-2)


def choose_stepping(site: Site, model: DynamicalModel, system: System, times: SiteTimes) -> Stepping:
    """The grid of a fixed-step model, or the discretizer's limits. A solver cuts its own gaps."""
    stepping = Stepping(times.clock, times.precision, is_continuous=model.is_continuous)
    if system.on_grid:
        dt = site.previous.dt if model.dt is None and site.previous else model.dt
        if (days := in_days(dt)) is not None:
            check_parameter("dt", days)
        is_from_data = dt is None and model.t0 is None and (times.predict is None or is_traced(times.predict))
        dt = infer_dt(stepping, times.obs, times.predict, times.t0) if dt is None else dt
        return replace(stepping, on_grid=True, dt=dt, one_step_a_row=is_from_data)
    if not (site.scheme and model.is_continuous):
        return stepping
    if not system.transition.cuts_gaps:
        return replace(stepping, max_step=site.scheme.max_step, substeps=site.scheme.substeps)
    if not is_traced(times.obs, times.t0):
        obs = np.asarray(times.obs)
        span = np.where(np.isfinite(obs), obs, -np.inf).max() - times.t0.min()
        check_size(system.transition.fixed_steps(span, times.obs.shape[-1]), "The solver's fixed step")
    return stepping
