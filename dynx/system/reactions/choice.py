"""Which of the ways to run reactions a site's handlers ask for."""

import enum
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from dynx.checks import is_traced
from dynx.models.dynamical import DynamicalModel
from dynx.models.first_order import first_order
from dynx.models.placement import is_continuous
from dynx.models.reactions import ReactionStateEvolution
from dynx.models.sizes import holds_integers
from dynx.models.starts import SteadyState
from dynx.models.step_draws import is_discrete
from dynx.ode.held_evolution import HeldEvolution
from dynx.ode.switches import Switches
from dynx.system.controls import with_changes
from dynx.system.discretization import Scheme, discretized
from dynx.system.reactions.equations import CheckedRates, LinearNoise
from dynx.system.reactions.jump_process import JumpProcess
from dynx.system.reactions.network import Network
from dynx.system.reactions.steps import EulerMultinomial, ReactionSteps
from dynx.system.series import Inputs
from dynx.system.simulated import Simulated, stage_discrete
from dynx.system.transition import Transition
from dynx.system.transitions.ode_filter import SolverEvolution

# All paths together may have this many events in a gap, which take some seconds. Each has between the other two.
_EVENTS_OF_ALL_PATHS = 10**8
_LEAST_LIMIT = 10**5
_GREATEST_LIMIT = 10**7


class Holds(enum.Enum):
    """How a method holds the state: as draws that only the model moves, as draws that data move, or otherwise."""

    PARTICLES = enum.auto()
    ENSEMBLE = enum.auto()
    MOMENTS = enum.auto()


class Method(NamedTuple):
    """What reactions need to know of the method that will run them. `paths` is the number of its particles."""

    holds: Holds = Holds.MOMENTS
    paths: int = 1


def as_solved(model: DynamicalModel, scheme: Scheme | None) -> DynamicalModel:
    """The model, without the noise of its reactions if `scheme` is an ODE solver."""
    declared = model.state_evolution
    if not (isinstance(declared, ReactionStateEvolution) and scheme):
        return model
    mean = with_changes(declared, diffusion_coefficient=None)
    if not isinstance(scheme.discretize(mean), SolverEvolution):
        return model
    return replace(model, state_evolution=mean)


def stage_reactions(
    model: DynamicalModel, scheme: Scheme | None, method: Method, y: Array, inputs: Inputs
) -> Transition:
    """The transition of a model whose evolution is reactions."""
    declared = model.state_evolution
    assert isinstance(declared, ReactionStateEvolution)
    network = Network.of(declared, tuple(model.state_names) if model.state_names else None, y, inputs.u)
    is_whole = network.forces is None and _starts_with_integers(model)
    if scheme and isinstance(step := scheme.discretize(declared), EulerMultinomial):
        if method.holds is not Holds.PARTICLES:
            raise ValueError(
                "euler_multinomial draws counts, so it needs Filter(PFConfig()). For the linear noise approximation, "
                "use Filter() with no Discretizer."
            )
        _check_start(model, network)
        staged = stage_discrete(lambda y, i: step(y, i.u, i.t, i.t_next), y, inputs, has_integers=True)
        assert isinstance(staged, Simulated)
        return ReactionSteps(function=staged.function, keeps_integers=is_whole, network=network)
    if scheme is None and method.holds is Holds.PARTICLES:
        _check_start(model, network)
        return _jump_process(declared, network, method.paths, y, inputs).replace(keeps_integers=is_whole)
    solved = discretized(declared, scheme, y, inputs)
    if scheme is None and method.holds is Holds.MOMENTS:
        return LinearNoise(solved, _jump_process(declared, network, _LEAST_LIMIT, y, inputs).replace(leaps=True))
    # A scheme for SDEs, or an ensemble, runs the chemical Langevin equation, whose paths may pass zero.
    return solved if declared.diffusion_coefficient else CheckedRates(solved, network)


def _jump_process(
    declared: ReactionStateEvolution, network: Network, paths: int, y: Array, inputs: Inputs
) -> JumpProcess:
    held = HeldEvolution.of(first_order(with_changes(declared, diffusion_coefficient=None)), y, inputs.u)
    switches = Switches.of(held, y, inputs.u) if held and not all(held.in_state) else None
    limit = np.clip(_EVENTS_OF_ALL_PATHS // paths, _LEAST_LIMIT, _GREATEST_LIMIT)
    return JumpProcess(network, switches, jnp.asarray(limit, float))


def _starts_with_integers(model: DynamicalModel) -> bool:
    start = model.initial_condition
    return is_discrete(start) if isinstance(start, dist.Distribution) else holds_integers(start)


def _check_start(model: DynamicalModel, network: Network) -> None:
    """Refuse a start that is known not to be counts. One that is traced fails when it is run."""
    start = model.initial_condition
    start = start.v if isinstance(start, dist.Delta) else start
    if isinstance(start, SteadyState) or (isinstance(start, dist.Distribution) and is_continuous(start)):
        raise ValueError(
            f"Reactions move whole numbers, and the initial_condition {type(start).__name__} gives others. "
            "Use an array of counts, or a law over them such as dist.Poisson."
        )
    if hasattr(start, "dtype") and not is_traced(start) and (failure := network.explain_counts(np.atleast_1d(start))):
        raise ValueError(failure)
