"""From the model that a user declares to a `System`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from dynx.algorithms.exact_step import exact_step
from dynx.algorithms.flows import Field, FlowEvolution
from dynx.algorithms.initial import category_count, initial_laws, is_categorical, state_size, stationary_probs
from dynx.algorithms.kernels import GAP, NEXT_TIME, Kernel, Transition
from dynx.algorithms.moment_flow import MomentEvolution
from dynx.algorithms.series import Inputs
from dynx.algorithms.system import Regimes, Signal, System
from dynx.models.checks import accepted, check_call
from dynx.models.dynamical import DynamicalModel
from dynx.models.evolutions import ContinuousTimeStateEvolution
from dynx.models.first_order import first_order
from dynx.models.priors import split_states
from dynx.models.starts import Diffuse
from dynx.tracing.degree import AFFINE
from dynx.tracing.staging import stage

MOST_STATES = 2000


class Scheme(NamedTuple):
    """How a continuous evolution is made discrete."""

    discretize: Callable[[ContinuousTimeStateEvolution], Any]
    max_step: float | None = None
    substeps: int | None = None


def stage_model(model: DynamicalModel, scheme: Scheme | None, control_dim: int) -> System:
    """Check a model's shapes and stage its functions. Call it in double precision."""
    if not isinstance(model, DynamicalModel):
        raise TypeError(f"dynamics must be a DynamicalModel, or dsx.batched of one; got {type(model).__name__}.")
    if model.control_dim not in (None, control_dim):
        raise ValueError(
            f"The model has control_dim={model.control_dim}, but ctrl_values has {control_dim} columns. "
            "Make them agree."
        )
    inputs = Inputs(jnp.zeros(control_dim) if control_dim else None, 0.0, 0.0, 0.0, 0)
    state_dim = state_size(model, inputs)
    categorical = is_categorical(model, inputs)
    forces = model.state_evolution.forces if model.is_continuous else {}
    y = jnp.zeros(state_dim + sum(prior.size for prior in forces.values()))
    if len(y) > MOST_STATES:
        raise ValueError(
            f"{len(y)} states are more than the {MOST_STATES} that a dense covariance allows. Reduce the model."
        )

    def call(function: Callable[..., Any], y: Array, inputs: Inputs, *times: Any) -> Any:
        extras = model.state_evolution.force_values(y[state_dim:]) if forces else {}
        extras |= {"regime": inputs.regime} if model.regimes else {}
        x = y[0].astype(int) if categorical else y[:state_dim]
        return function(x, inputs.u, *times, **accepted(function, extras, 2 + len(times)))

    extras = accepted(model.observation_model, dict.fromkeys([*forces, *["regime"] * bool(model.regimes)]), 3)
    check_call("observation_model", model.observation_model, "x, u, t", tuple(extras))
    observation = Kernel.of("observation_model", lambda y, i: call(model.observation_model, y, i, i.t), y, inputs)
    on_grid = False
    if model.is_continuous:
        transition = _discretized(model, scheme, y, inputs)
    else:
        transition = Kernel.of(
            "state_evolution", lambda y, i: call(model.state_evolution, y, i, i.t, i.t_next), y, inputs
        )
        on_grid = getattr(model.state_evolution, "fixed_step", False) or not transition.function.uses(NEXT_TIME, GAP)
    if isinstance(transition, Kernel) and transition.size != len(y):
        raise ValueError(
            f"state_evolution gives a law over {transition.size} values, but the state has {len(y)}. Make them agree."
        )

    initial = stage(lambda *inputs: initial_laws(model, transition, observation, len(y), Inputs(*inputs)), *inputs)
    return System(
        initial,
        transition,
        observation,
        size=len(y),
        state_dim=state_dim,
        forces=_forces(forces, state_dim, y, inputs) or None,
        components=_components(model, state_dim, y, inputs) or None,
        regimes=_regimes(model),
        diffuse=model.initial_condition.dim if isinstance(model.initial_condition, Diffuse) else 0,
        categories=_count_categories(initial.abstract[0], transition) if categorical else 0,
        on_grid=on_grid,
    )


def _discretized(model: DynamicalModel, scheme: Scheme | None, y: Array, inputs: Inputs) -> Transition:
    declared, evolution = model.state_evolution, first_order(model.state_evolution)
    if scheme is None:
        field = Field.of(evolution, y, inputs.u)
        is_exact = field.is_linear and field.is_autonomous and not field.consistent
        discrete = functools.partial(exact_step, evolution) if is_exact else MomentEvolution(evolution)
    else:
        is_plain = not declared.forces and declared.mass_matrix is None and declared.equation_order == 1
        discrete = scheme.discretize(declared if is_plain else evolution)
        check_call("What the discretizer returns", discrete, "x, u, t_now, t_next")
    if isinstance(discrete, FlowEvolution):
        known = isinstance(model.initial_condition, dist.Delta) or hasattr(model.initial_condition, "dtype")
        limits = {"max_step": scheme.max_step, "substeps": scheme.substeps} if scheme else {}
        return discrete.flow(y, inputs.u, known_start=known, **limits)
    return Kernel.of("The discretized evolution", lambda y, i: discrete(y, i.u, i.t, i.t_next), y, inputs)


def _forces(priors: Any, state_dim: int, y: Array, inputs: Inputs) -> dict[str, Signal]:
    def before_link(index: int, y: Array, u: Any, t: Array) -> Array:
        prior, own = split_states(priors.values(), y[state_dim:])[index]
        return prior.before_link(own)

    return {
        name: Signal(stage(functools.partial(before_link, index), y, inputs.u, 0.0), stage(prior.after_link, 0.0))
        for index, (name, prior) in enumerate(priors.items())
    }


def _components(model: DynamicalModel, state_dim: int, y: Array, inputs: Inputs) -> dict[str, Signal]:
    signals = {}
    for name, share in (model.components or {}).items():
        linear = stage(lambda y, u, t, share=share: jnp.reshape(share(y[:state_dim], u, t), ()), y, inputs.u, 0.0)
        if linear.degree(0) > AFFINE:
            raise ValueError(f"components[{name!r}] must be linear in the state. Compute others from result.sample.")
        signals[name] = Signal(linear, stage(lambda value: value, 0.0))
    return signals


def _regimes(model: DynamicalModel) -> Regimes | None:
    if model.regimes is None:
        return None
    matrix, probs = jnp.asarray(model.regimes.transition_matrix, float), model.regimes.initial_probs
    return Regimes(matrix, stationary_probs(matrix) if probs is None else jnp.asarray(probs, float))


def _count_categories(start: dist.Distribution, transition: Transition) -> int:
    count = category_count(transition.function.abstract) if isinstance(transition, Kernel) else 0
    if not count or category_count(start) not in (0, count):
        raise ValueError(
            "A categorical state needs a state_evolution that returns dist.Categorical over the same values."
        )
    return count
