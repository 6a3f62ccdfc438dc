"""The Gaussian filter and smoother, on square-root factors.

Each step replaces the transition and the sensors by linear Gaussian laws, and is exact for those. The Kalman
filter, the EKF and the UKF differ only in the rule that makes them. See Särkkä (2013), Bayesian Filtering
and Smoothing.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from dynx.filters.gaussian import linear_limits, quadrature, sensor_blocks, sensor_groups
from dynx.filters.gaussian.chain import BackwardStep, GaussianChain
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig
from dynx.gaussian.algebra import Conditional, Gaussian, condition_on, marginalize
from dynx.gaussian.factors import attach_derivative
from dynx.gaussian.linearization import Rule, Taylor
from dynx.runtime.loops import select
from dynx.system.kernel import Kernel
from dynx.system.series import Series, Step
from dynx.system.system import System


class GaussianFilter(FilterConfig[Gaussian]):
    """A filter whose state is one Gaussian.

    The Gaussian may have entries after the system's own. The transition leaves them as they are
    and the sensors do not read them; the smoother keeps the previous state there.
    """

    @property
    def rule(self) -> Rule:
        """How nonlinear Gaussian kernels are linearized."""
        return Taylor()

    def integrates(self, observation: Kernel) -> bool:
        """Whether the update is by quadrature, and not by linearization."""
        return not observation.is_gaussian or observation.hides_state_in_spread

    @property
    def quadrature_nodes(self) -> int | None:
        """The number of nodes in each direction; `None` for the default."""
        return None

    def check_moments(self, system: System) -> None:
        """Refuse laws that a Gaussian cannot stand for."""
        if not system.transition.has_moments:
            raise ValueError(
                f"{type(self).__name__} needs the transition's mean and covariance, and has none for "
                f"{system.transition.law_name}. Use PFConfig()."
            )
        for part in filter(self.integrates, system.observation.uncensored.parts):
            quadrature.check(system.replace(observation=part), self.quadrature_nodes)

    def init(self, system: System, step: Step) -> Gaussian:
        return system.initial_moments(step).tracked()

    def _linearized_transition(self, system: System, belief: Gaussian, step: Step) -> Conditional:
        inputs = system.transition.inputs_of(step)
        return _about(step.centre_before, belief, lambda b: system.transition.linearize(self.rule, b, inputs))

    def linear_move(self, system: System, belief: Gaussian, step: Step) -> Conditional:
        """The row's transition about the belief's mean; the identity if the row does not move."""
        move = self._linearized_transition(system, belief, step)
        return select(step.moves, move, move.identity(belief.mean))

    def linear_sensors(self, system: System, belief: Gaussian, step: Step) -> Conditional:
        """The row's observed entries about the belief's mean."""
        sensors = _about(step.centre, belief, lambda b: system.observation.linearize(self.rule, b, step.here))
        return sensors.masked(step.seen)

    def predict(self, system: System, state: Gaussian, step: Step) -> Gaussian:
        move = self._linearized_transition(system, state.head(system.size), step)
        return marginalize(state, with_extra_entries(move, state))

    def unmoved(self, state: Gaussian, predicted: Gaussian) -> Gaussian:
        """The predicted factor has the noise's columns too."""
        added = predicted.factor.shape[1] - state.factor.shape[1]
        factor = lax.stop_gradient(jnp.pad(state.factor, [(0, 0), (0, added)]))
        return state._replace(factor=factor, rounding=None if predicted.rounding is None else state.rounding)

    def update(self, system: System, state: Gaussian, step: Step) -> tuple[Gaussian, Array]:
        log_densities = []
        for sensors, own_row in sensor_groups.groups(system, step, self.integrates):
            state, term = self.update_group(system.replace(observation=sensors), state, own_row)
            log_densities.append(term)
        return state, functools.reduce(jnp.add, log_densities)

    def update_group(self, system: System, state: Gaussian, step: Step) -> tuple[Gaussian, Array]:
        """The update by sensors that are all linearized, or all integrated."""
        system = system.where_seen(step.seen)
        if not self.integrates(system.observation):
            if sensor_blocks.applies(system) and (system.observation.is_linear or isinstance(self.rule, Taylor)):
                return sensor_blocks.update(system, state, step)
            sensors = self.linear_sensors(system, state.head(system.size), step)
            y = step.y
        elif step.centre is None and linear_limits.applies(system):
            return linear_limits.update(system, state, step)
        elif step.centre is None:
            return quadrature.update(system, state, step, self.quadrature_nodes)
        else:
            sensors, y = quadrature.newton_observation(system.observation, state.mean[: system.size], step.centre, step)
        return condition_on(state, sensors.of_first_entries(len(state.mean)), y)

    def marginal(self, system: System, state: Gaussian) -> Mixture:
        return Mixture.of(state)

    def backward_step(self, system: System, state: Gaussian, step: Step) -> tuple[Gaussian, BackwardStep]:
        """One row of the filter, run on the state joined to the previous state's whitened coordinates."""
        size = system.size
        joint, _ = self.row(system, with_whitened_copy(state), step, lambda *_: None)
        return joint.head(size)._replace(factor=joint.factor[:size, :size]), BackwardStep.of(joint)

    def smooth(self, system: System, series: Series) -> GaussianChain:
        _, steps = series.scan(lambda state, step: self.backward_step(system, state, step), self.start(system, series))
        return GaussianChain(steps)


def with_whitened_copy(state: Gaussian) -> Gaussian:
    """The joint law of the state and its own whitened coordinates."""
    root = attach_derivative(state.factor, state.cov)
    identity = jnp.eye(len(state.mean))
    cov = jnp.block([[state.cov, root], [root.T, identity]])
    mean, rounding = jax.tree.map(lambda x: jnp.concatenate([x, jnp.zeros_like(x)]), (state.mean, state.rounding))
    return Gaussian(mean, cov, jnp.vstack([state.factor, identity]), rounding)


def with_extra_entries(move: Conditional, state: Gaussian) -> Conditional:
    """`move`, extended to leave the further entries of `state` as they are."""
    slope, noise = move
    if not (extra := len(state.mean) - len(slope)):
        return move
    mean = jnp.concatenate([noise.mean, state.mean[len(slope) :]])
    cov = jnp.pad(noise.cov, (0, extra))
    factor, rounding = jax.tree.map(lambda rows: jnp.pad(rows, [(0, extra), (0, 0)]), (noise.factor, noise.rounding))
    return Conditional(block_diag(slope, jnp.eye(extra)), Gaussian(mean, cov, factor, rounding))


def _about(centre: Array | None, belief: Gaussian, linearize: Callable[[Gaussian], Conditional]) -> Conditional:
    """A conditional about the belief's mean, which is linearized at `centre` if that is given."""
    return (
        linearize(belief) if centre is None else linearize(belief._replace(mean=centre)).shifted(belief.mean - centre)
    )
