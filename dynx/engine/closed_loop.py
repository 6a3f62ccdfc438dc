"""The model, a filter and a policy in one scan: at each time observe, filter, then act."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dynx.engine import signal_laws
from dynx.filters.gaussian.filter import GaussianFilter
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig
from dynx.runtime.finite_gradient import without_nan_gradient
from dynx.system.policy import Estimate, StagedPolicy
from dynx.system.series import Inputs, Series, Step, previous_row
from dynx.system.simulation import Trajectory, advance, draw_observation, draw_start, move_keys
from dynx.system.system import System


class Controller(NamedTuple):
    """A policy, and the model as its filter holds it. That may differ from the one that is drawn, as reactions do."""

    policy: StagedPolicy
    system: System


class LoopKeys(NamedTuple):
    """The first two are used as in an open loop, which therefore retraces the run if it is given the same controls."""

    path: Array
    sensors: Array
    policy: Array


class _Loop(NamedTuple):
    """What one row hands to the next: the true state, the filter's, the policy's, and the control in force."""

    truth: Trajectory
    belief: object
    memory: object
    control: Array


def state_estimate(system: System, mixture: Mixture) -> Estimate:
    """The moments of the user's state, and the chances of its categories or regimes."""
    size = system.state_dim
    mean, cov = mixture.moments()
    probs = None
    if system.categories:
        probs = mixture.weights @ (mixture.means == jnp.arange(system.categories))
    elif system.regimes:
        probs = mixture.weights.reshape(len(system.regimes.matrix), -1).sum(1)
    return Estimate(mean[:size], cov[:size, :size], probs, force_states=mean[size:] if system.forces else None)


def _shown_estimate(system: System, mixture: Mixture, inputs: Inputs) -> Estimate:
    """`state_estimate`, with the forces."""
    forces = {name: signal_laws.moments(force, mixture, inputs).mean for name, force in (system.forces or {}).items()}
    return state_estimate(system, mixture)._replace(forces=forces or None)


def _under(control: Array, inputs: Inputs) -> Inputs:
    """The inputs of one row or of all, with this control before any rates of infusion."""
    assert inputs.u is not None
    return inputs._replace(u=jnp.concatenate([control, inputs.u[..., control.shape[-1] :]], axis=-1))


def close_loop(
    config: FilterConfig, system: System, series: Series, controller: Controller, keys: LoopKeys
) -> tuple[Trajectory, Series]:
    """A path under the policy, and the series with its controls. The policy acts in the rows that are `seen`."""
    if not config.may_give_way:
        path, controls, _ = _run(config, system, series, controller, keys)
    else:
        # Whether a filter serves is judged on a whole run. If it does not, the run is made again by the one that does.
        # A run that went wrong may have a NaN gradient even where its result is not used.
        trial = _run(config, *without_nan_gradient((system, series, controller)), keys)

        def by(own: FilterConfig, _: Series) -> tuple[Trajectory, Array, Series]:
            return trial if isinstance(own, GaussianFilter) else _run(own, system, series, controller, keys)

        path, controls, _ = config.either(controller.system, lax.stop_gradient(trial[2]), by)
    rows = series.rows
    return path, series.with_rows(move=_under(previous_row(controls), rows.move), here=_under(controls, rows.here))


def _run(
    config: FilterConfig, system: System, series: Series, controller: Controller, keys: LoopKeys
) -> tuple[Trajectory, Array, Series]:
    """The path, the control that leaves each row, and the rows as the filter saw them.

    A row's data come before its control, so they are drawn and filtered under the last one. A control may only shift
    the sensors' readings, which leaves the estimate as it is.
    """
    policy, assumed = controller

    def observe(truth: Trajectory, step: Step, number: Array | int) -> Array:
        return jnp.where(step.seen, draw_observation(system, keys.sensors, number, truth, step), 0.0)

    def row(last: _Loop, step: Step, key: Array, number: Array) -> tuple[_Loop, tuple[Trajectory, Array, Array]]:
        step = step._replace(move=_under(last.control, step.move), here=_under(last.control, step.here))
        truth = lax.cond(step.moves, lambda: advance(system, key, last.truth, step), lambda: last.truth)
        step = step._replace(y=observe(truth, step, number))
        belief, _ = config.row(assumed, last.belief, step, lambda *_: None)

        def act() -> tuple[object, Array]:
            estimate = _shown_estimate(assumed, config.marginal(assumed, belief), step.here)
            return policy.step(last.memory, estimate, step.here.t)

        memory, control = lax.cond(step.seen.any(), act, lambda: (last.memory, last.control))
        return _Loop(truth, belief, memory, control), (truth, control, step.y)

    truth = draw_start(system, series, keys.path)
    # A grid lays its first points where the first data will leave the state.
    opening = series.with_rows(y=series.rows.y.at[0].set(observe(truth, series.at(0), 0)))
    first = _Loop(truth, config.start(assumed, opening), policy.init(keys.policy), jnp.zeros(policy.size))
    is_observed = series.rows.seen.any(1)
    _, outputs = series.scan(row, first, move_keys(series, keys.path), is_observed.cumsum() - is_observed)
    path, controls, y = outputs
    held = jnp.vstack([first.control, controls[:-1]])
    return (
        path,
        controls,
        series.with_rows(y=y, move=_under(held, series.rows.move), here=_under(held, series.rows.here)),
    )
