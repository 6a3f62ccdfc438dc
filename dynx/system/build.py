"""From the model that a user declares to a `System`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from dynx.aliases import Real
from dynx.checks import accepted, written_in_jax
from dynx.models.distributions import category_count
from dynx.models.dynamical import DynamicalModel
from dynx.models.factored_normal import PointMass
from dynx.models.reactions import ReactionStateEvolution
from dynx.models.sizes import has_integer_state, is_categorical, state_size
from dynx.models.starts import Diffuse, SteadyState
from dynx.models.step_draws import NoDraws
from dynx.staging.equality import comparable
from dynx.staging.staged import stage
from dynx.system.categories import stationary_probs
from dynx.system.controls import ControlLayout, reading
from dynx.system.discretization import Scheme, discretized
from dynx.system.indices import check_indices, map_staged
from dynx.system.jumps import EventKinds, check_infusions, with_jumps
from dynx.system.kernel import GAP, NEXT_TIME
from dynx.system.reactions.choice import Method, as_solved, stage_reactions
from dynx.system.sensors import stage_sensors
from dynx.system.series import Inputs
from dynx.system.signals import stage_components, stage_forces
from dynx.system.simulated import Simulated, stage_discrete
from dynx.system.starts import initial_laws
from dynx.system.system import Regimes, System
from dynx.system.transition import Transition

# The filters hold dense covariances, so a step costs d² in memory and d³ in time.
MOST_STATES = 2000


class SiteInputs(NamedTuple):
    """What a site gives its model besides times and observed values."""

    controls: ControlLayout
    events: EventKinds | None = None
    is_censored: bool = False
    method: Method = Method()


def stage_model(model: DynamicalModel, scheme: Scheme | None, given: SiteInputs) -> System:
    """Check a model's shapes and stage its functions. Call it in double precision."""
    if not isinstance(model, DynamicalModel):
        raise TypeError(f"dynamics must be a DynamicalModel, or dsx.batched of one; got {type(model).__name__}.")
    control_dim = given.controls.dim
    if model.control_dim not in (None, control_dim):
        raise ValueError(
            f"The model has control_dim={model.control_dim}, but ctrl_values has {control_dim} columns. "
            "Make them agree."
        )
    if scheme and scheme.required_by and not model.is_continuous:
        raise ValueError(
            f"{scheme.required_by} needs a ContinuousTimeStateEvolution, and this model is discrete. Use Filter()."
        )
    with written_in_jax("A model's function"), NoDraws():
        system = _staged(model, scheme, given)
    check_indices(system)
    return map_staged(comparable, system)


def _example(control_dim: int) -> Inputs:
    return Inputs(u=jnp.zeros(control_dim) if control_dim else None, t=0.0, t_next=0.0, dt=0.0, regime=0)


def _staged(model: DynamicalModel, scheme: Scheme | None, given: SiteInputs) -> System:
    own_control = _example(given.controls.dim).u
    state_dim = state_size(model, own_control)
    categorical = is_categorical(model, own_control)
    has_integers = not categorical and has_integer_state(model, own_control)
    has_fixed_step = model.dt is not None or getattr(model.state_evolution, "fixed_step", False)
    layout = given.controls
    if given.events and given.events.infuses:
        check_infusions(model)
        if isinstance(model.state_evolution, ReactionStateEvolution):
            raise ValueError("Reactions have no drift for a dose's RATE. Add a reaction whose rate is a control.")
        layout = layout._replace(infused=state_dim)
    model = as_solved(reading(model, layout), scheme)
    inputs = _example(layout.width)
    equation = model.continuous_evolution
    forces = equation.forces if equation else {}
    y = jnp.zeros(state_dim + sum(prior.size for prior in forces.values()))
    if len(y) > MOST_STATES:
        raise ValueError(
            f"{len(y)} states are more than the {MOST_STATES} that a dense covariance allows. Reduce the model."
        )

    def call(function: Callable[..., dist.Distribution], y: Array, inputs: Inputs, *times: Real) -> dist.Distribution:
        """A user's function at the joined state `y`, given the forces and the regime if it names them."""
        extras: dict[str, object] = dict(equation.force_values(y[state_dim:])) if equation else {}
        extras |= {"regime": inputs.regime} if model.regimes else {}
        x = y[0].astype(int) if categorical else y[:state_dim]
        x = x.astype(int) if has_integers else x
        return function(x, inputs.u, *times, **accepted(function, extras, 2 + len(times)))

    observation = stage_sensors(model, call, y, inputs, is_censored=given.is_censored, has_integers=has_integers)
    if equation:
        if isinstance(equation, ReactionStateEvolution):
            transition = stage_reactions(model, scheme, given.method, y, inputs)
        else:
            transition = discretized(equation, scheme, y, inputs)
        on_grid = False
        adds_noise = equation.diffusion_coefficient is not None or bool(forces)
    else:
        law = model.discrete_evolution
        assert law is not None
        step = stage_discrete(lambda y, i: call(law, y, i, i.t, i.t_next), y, inputs, has_integers=has_integers)
        if categorical and isinstance(step, Simulated):
            # With no table of chances, a category is a whole number like any other.
            step = step.replace(keeps_integers=True)
        transition = step
        on_grid = has_fixed_step or not step.function.uses(NEXT_TIME, GAP)
        adds_noise = not isinstance(step.function.abstract, PointMass)
    initial = stage(lambda *at: initial_laws(model, transition, observation, len(y), layout, Inputs(*at)), *inputs)
    has_table = categorical and not isinstance(transition, Simulated)
    count = _count_categories(initial.abstract[0], transition) if has_table else 0

    motion = transition
    transition = with_jumps(motion, model, given.events, state_dim, y, inputs)
    has_known_path = _has_known_start(model) and not transition.has_random_jumps
    # From a known start a solver holds the invariants at zero, which a jump may leave.
    if has_known_path and (transition is motion or not (equation and equation.invariants)):
        transition = transition.from_known_start()
    return System(
        initial=initial,
        transition=transition,
        observation=observation,
        size=len(y),
        state_dim=state_dim,
        forces=stage_forces(forces, state_dim, y, inputs) or None,
        components=stage_components(model, state_dim, y, inputs) or None,
        regimes=_regimes(model),
        diffuse=model.initial_condition.dim if isinstance(model.initial_condition, Diffuse) else 0,
        categories=count,
        on_grid=on_grid,
        is_deterministic=has_known_path and not adds_noise,
    )


def _has_known_start(model: DynamicalModel) -> bool:
    return isinstance(model.initial_condition, dist.Delta | SteadyState) or hasattr(model.initial_condition, "dtype")


def _regimes(model: DynamicalModel) -> Regimes | None:
    if model.regimes is None:
        return None
    matrix = jnp.asarray(model.regimes.transition_matrix, float)
    probs = model.regimes.initial_probs
    return Regimes(matrix, stationary_probs(matrix) if probs is None else jnp.asarray(probs, float))


def _count_categories(start: dist.Distribution, transition: Transition) -> int:
    count = transition.categories
    if not count or category_count(start) not in (0, count):
        raise ValueError(
            "A categorical state needs a state_evolution that returns dist.Categorical over the same values."
        )
    return count
