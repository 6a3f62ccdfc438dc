"""Which models and filters a closed loop can run, and what to say when a run is lost."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from dynx.checks import is_traced
from dynx.effects.assembly import assemble
from dynx.effects.stack import Inference, Site
from dynx.engine.problem import Problem
from dynx.filters.gaussian.configs import Fenrir
from dynx.filters.particle import PFConfig
from dynx.filters.paths.known import KnownPath
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig
from dynx.models.factored_normal import FactoredNormal
from dynx.results.estimates import Simulation
from dynx.staging.degree import AFFINE, NONLINEAR, degrees
from dynx.staging.staged import Staged
from dynx.system.kernel import CONTROL, REGIME, STATE, Kernel
from dynx.system.series import Step
from dynx.system.system import System

# A change of `loc` moves all draws of these families alike, or their logs.
_LOCATION_FAMILIES = (
    *(FactoredNormal, dist.StudentT, dist.MultivariateStudentT, dist.Cauchy, dist.Laplace, dist.Logistic),
    *(dist.Gumbel, dist.LogNormal),
)


class _SeenExactly(FilterConfig[Array]):
    """The state is the last observation."""

    def init(self, system: System, step: Step) -> Array:
        return step.y

    def predict(self, system: System, state: Array, step: Step) -> Array:
        return state

    def update(self, system: System, state: Array, step: Step) -> tuple[Array, Array]:
        return step.y, jnp.zeros(())

    def marginal(self, system: System, state: Array) -> Mixture:
        return Mixture(jnp.ones(1), state[None])


def loop_filter(site: Site, family: Staged) -> tuple[FilterConfig, Staged]:
    """The filter and the staged model that give `filtered` for the run's data. `family` is the model that is drawn."""
    inference = site.inference or Inference(None, smooth=False, record=False)
    config = inference.config
    system: System = family.abstract
    if isinstance(config, KnownPath):
        raise ValueError(
            "LatentPath samples a path given all its data, and a policy acts on them as they come. Use Filter()."
        )
    if isinstance(config, Fenrir):
        raise ValueError(
            'Fenrir solves the whole ODE before it filters, which a policy prevents. Use likelihood="filter".'
        )
    if config is None and system.observation.is_exact and not (system.forces or system.regimes):
        return _SeenExactly(), family
    problem = assemble(replace(site, inference=inference)).description.problem
    assert problem.config is not None
    # A guide looks ahead, at data that a closed loop has not yet made.
    return problem.config._blind() if isinstance(problem.config, PFConfig) else problem.config, problem.family


def check_closable(system: System) -> None:
    """Refuse a model in which an estimate would depend on the control that is chosen from it."""
    if system.diffuse:
        raise ValueError("A Diffuse start has no draws, and gives a policy no first estimate. Use a wide Normal.")
    if system.initial.uses(0):
        raise ValueError(
            "This initial_condition depends on the first control, which the policy chooses only after the start. "
            "Give a distribution, or SteadyState(start, control)."
        )
    if not all(map(_is_only_shifted, system.observation.parts)):
        raise ValueError(
            "A policy acts after it observes, so its control may only add to the sensors' location, as in "
            "Normal(h(x) + g(u), noise). For any other effect keep the last control as a state, and read that."
        )


def _is_only_shifted(sensors: Kernel) -> bool:
    """Whether the control leaves as it is what these sensors say of the state."""
    function = sensors.function
    if not (function.uses(CONTROL) and function.uses(STATE, REGIME)):
        return True
    program = function.signature.program
    in_state, in_control = (
        degrees(program, dict.fromkeys(function.slots(*arguments), AFFINE))
        for arguments in ([STATE, REGIME], [CONTROL])
    )
    slots = function.signature.result.unflatten(program.outputs)
    while isinstance(slots, dist.ExpandedDistribution):
        slots = slots.base_dist
    if not isinstance(slots, _LOCATION_FAMILIES):
        return False
    location = vars(getattr(slots, "base_dist", slots))["loc"]
    # The location is h(x) + g(u) if it is affine in those values that depend on only one of the two.
    one_sided = {
        slot: AFFINE if jnp.issubdtype(kind.dtype, np.floating) else NONLINEAR
        for slot, kind in enumerate(program.types)
        if bool(in_state[slot]) != bool(in_control[slot])
    }
    meetings = tuple(op for op in program.ops if not any(slot in one_sided for slot in op.outputs))
    is_sum = degrees(replace(program, ops=meetings), one_sided)[location] <= AFFINE
    return is_sum and not any(in_control[slot] for slot in program.outputs if slot != location)


def raise_if_lost(problem: Problem, simulation: Simulation) -> None:
    """Raise if a control is NaN while the state is still finite."""
    controls = simulation.controls
    if controls is None or is_traced(controls, simulation.times) or not controls.is_fully_addressable:
        return
    times = np.broadcast_to(np.asarray(simulation.times)[..., None, :], controls.shape[:-1])
    is_lost = np.isnan(np.asarray(controls)).any(-1) & ~np.isnan(times)
    is_first = is_lost & (is_lost.cumsum(-1) == 1) & np.isfinite(np.asarray(simulation.states)).all(-1)
    if is_first.any():
        assert problem.config is not None
        when = f" at t = {simulation.labels.clock.dates(times[is_first][:1])[0]}"
        cause = problem.config.explain_failure(problem.family.abstract, when)
        raise ValueError(
            f"The control is NaN{when}. Either the policy is undefined at that estimate, or the filter has failed. "
            + (cause or "Check the policy, or name another filter.")
        )
