"""From a site and a policy to a closed loop: count the controls, stage the policy, and choose the filter."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import AnyArray, Numbers, Real
from dynx.checks import check_call, is_traced, numpy_for, written_in_jax
from dynx.effects.assembly import assemble
from dynx.effects.loop_checks import check_closable, loop_filter
from dynx.effects.stack import Site
from dynx.engine.problem import Problem
from dynx.models.step_draws import MisplacedDrawError, NoDraws
from dynx.results.description import Description
from dynx.staging.equality import comparable
from dynx.staging.staged import stage
from dynx.system.policy import Estimate, StagedPolicy
from dynx.system.system import System

# Each number of controls that is tried costs a trace of the model, so a larger one must be stated.
_MOST_PROBED_CONTROLS = 16
# What a model raises when it is given too few controls, or too many.
_MISFITS = (TypeError, ValueError, IndexError)


@runtime_checkable
class PolicyWithMemory(Protocol):
    """A policy that carries a pytree of arrays from each time to the next."""

    def init(self, key: Array, dt: Real) -> Any:  # noqa: ANN401
        """The first memory, given a random key of the run's own and the median gap between its times."""

    def step(self, memory: Any, estimate: Estimate, t: Real) -> tuple[Any, Numbers]:  # noqa: ANN401
        """The next memory, and the control that holds from `t`."""


Policy: TypeAlias = Callable[[Estimate, Real], Numbers] | PolicyWithMemory


def with_zero_controls(site: Site, count: int) -> Description:
    """The site with no filter, and with this many controls, all zero, for a policy to fill in."""
    description = assemble(replace(site, inference=None, open_controls=count)).description
    problem = description.problem
    data = problem.per_series
    timeline = data.timeline
    data = data._replace(
        controls=np.zeros((1,) * len(problem.batch_shape) + (1, count)),
        timeline=timeline.replace(control=np.zeros(timeline.times.shape, int), predicted=timeline.observed),
        values=np.zeros(data.values.shape),
    )
    return description.replace(problem=problem.replace(per_series=data, complete=True), forecast=None)


def takes_controls(site: Site, count: int) -> bool:
    """Whether the site's model can be run with this many controls."""
    try:
        with_zero_controls(site, count)
    except _MISFITS:
        return False
    return True


def with_fewest_controls(site: Site) -> Description:
    """`with_zero_controls`, with `control_dim` of them or else the fewest that the model takes."""
    if count := getattr(site.dynamics, "control_dim", None):
        return with_zero_controls(site, count)
    errors = []
    for count in range(1, _MOST_PROBED_CONTROLS + 1):
        try:
            return with_zero_controls(site, count)
        except _MISFITS as error:
            errors.append(error)
    if len(set(map(str, errors))) > 1:
        errors[0].add_note("This was with one control. If the model takes several, give it a control_dim.")
    raise errors[0]


def closed_loop(site: Site, policy: Policy) -> Description:
    """The description of a site whose controls the policy chooses."""
    if site.ctrl_values is not None or site.ctrl_times is not None:
        raise ValueError(
            "A policy chooses the controls, so it cannot go with ctrl_values or ctrl_times. Pass only one."
        )
    if site.ctrl_interpolation != "hold":
        raise ValueError("A policy's control holds until it next acts. Leave out ctrl_interpolation.")
    description = with_fewest_controls(site)
    staged = _stage(policy, description.problem, _median_gap(description.obs_times))
    if staged.size != (fewest := description.problem.controls.dim):
        try:
            description = with_zero_controls(site, staged.size)
        except _MISFITS as error:
            raise ValueError(
                f"The policy returns {staged.size} controls, and the model takes {fewest}. Return shape ({fewest},)."
            ) from error
    problem = description.problem
    check_closable(problem.family.abstract)
    config, family = loop_filter(replace(site, open_controls=staged.size), problem.family)
    return description.replace(problem=problem.replace(config=config, policy=staged, filtered_family=family))


def _median_gap(times: AnyArray) -> Real:
    """Over all series; one if there is no gap."""
    with jax.enable_x64(True):
        xp = numpy_for(times)
        gaps = xp.diff(xp.asarray(times))
        if is_traced(gaps):
            return jnp.nanmedian(gaps) if gaps.size else 1.0
    if (gaps == 0).any():
        raise ValueError("predict_times has a time twice, and a policy acts once at each. Give distinct times.")
    return float(np.nanmedian(gaps)) if (gaps > 0).any() else 1.0


def _stage(policy: Policy, problem: Problem, gap: Real) -> StagedPolicy:
    if isinstance(policy, PolicyWithMemory):
        check_call("The policy's init", policy.init, "key, dt")
        check_call("The policy's step", policy.step, "memory, estimate, t")
    else:
        check_call("A policy with no init and step", policy, "estimate, t")

    def init(key: Array) -> object:
        return _in_double(policy.init(key, gap)) if isinstance(policy, PolicyWithMemory) else None

    def step(memory: object, estimate: Estimate, t: Array) -> tuple[object, Array]:
        if not isinstance(policy, PolicyWithMemory):
            return None, _as_control(policy(estimate, t))
        before = _layout(memory)
        returned = policy.step(memory, estimate, t)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise TypeError("The policy's step must return a pair: the next memory, and the control.")
        later = _in_double(returned[0])
        if (after := _layout(later)) != before:
            raise ValueError(
                f"The policy's memory starts as {before} and its step returns {after}. Keep its shapes and types, "
                "and return (memory, control) in that order."
            )
        return later, _as_control(returned[1])

    try:
        with jax.enable_x64(True), written_in_jax("The policy"), NoDraws():
            start = stage(init, jax.random.key(0, impl="threefry2x32"))
            later = stage(step, start.abstract, _example_estimate(problem.family.abstract), 0.0)
            return StagedPolicy(comparable(start), comparable(later))
    except MisplacedDrawError as error:
        raise ValueError(
            "A policy cannot draw with NumPyro. Sample its parameters outside it; for noise, keep init's key in its "
            "memory and use jax.random."
        ) from error


def _layout(memory: object) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", memory))


def _in_double(memory: object) -> object:
    return jax.tree.map(
        lambda x: jnp.asarray(x, float if jnp.issubdtype(jnp.result_type(x), np.floating) else None), memory
    )


def _as_control(value: Numbers) -> Array:
    try:
        control = None if value is None else jnp.asarray(value, float)
    except (TypeError, ValueError):
        control = None
    if control is None or control.ndim > 1 or not control.size:
        got = type(value).__name__ if control is None else f"shape {control.shape}"
        raise ValueError(f"The policy must return one control, a number or a vector of shape (c,); got {got}.")
    return control.reshape(-1)


def _example_estimate(system: System) -> Estimate:
    size = system.state_dim
    choices = system.categories or (system.regimes.matrix.shape[0] if system.regimes else 0)
    return Estimate(
        mean=jnp.zeros(size),
        cov=jnp.eye(size),
        probs=jnp.zeros(choices) if choices else None,
        forces=dict.fromkeys(system.forces, jnp.zeros(())) if system.forces else None,
        force_states=jnp.zeros(system.size - size) if system.forces else None,
    )
