"""How far the state's law is from the Gaussians that a filter holds for it.

Each row adds about the Kullback–Leibler divergence that its prediction and its update bring in. They are read at
Gauss–Hermite nodes of the filter's own Gaussians, so this suits one or two states.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from dynx.filters.gaussian.nodes import hermite_grid
from dynx.gaussian.algebra import Gaussian
from dynx.models.moments import moments
from dynx.system.kernel import STATE
from dynx.system.series import Step
from dynx.system.system import System
from dynx.system.transitions.equations import coefficients, field_of
from dynx.system.transitions.repeated import Repeated

# Nodes along each state, by the number of states. They reach 4.5 and 2.9 standard deviations.
_NODES = {1: 9, 2: 5}
# The fewest that see a bend.
_FEWEST_NODES = 3
# Keeps a singular covariance invertible: a share of each variance, and a least one.
_JITTER = 1e-10
_LEAST_VARIANCE = 1e-200


def misfit(system: System, step: Step, before: Gaussian, predicted: Gaussian, updated: Gaussian, term: Array) -> Array:
    """One row's, given the filter's Gaussians and the row's log density `term`. NaN if a node is undefined."""
    total = jnp.zeros(())
    if not system.transition.is_linear:
        total += jnp.where(step.takes_time, _of_prediction(system, step, before, predicted), 0.0)
    if not (system.observation.is_linear or is_oscillator(system)):
        total += jnp.where(step.seen.any(), _of_update(system, step, predicted, updated, term), 0.0)
    return total


def is_oscillator(system: System) -> bool:
    """Whether it is an SDE of two states with constant noise and no force.

    The moment equations follow these through far more bending than one step across the gap suggests. So their misfit
    is read roughly, and only a gross one counts.
    """
    field = field_of(system.transition.motion)
    return bool(field and field.noise and not field.noise.uses(STATE) and system.size == 2 and not system.forces)


def _root(law: Gaussian) -> Array:
    return jnp.linalg.cholesky(law.cov + jnp.diag(_JITTER * jnp.diagonal(law.cov) + _LEAST_VARIANCE))


def _rule(size: int, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    weights, unit = hermite_grid(size, count or _NODES[size])
    return np.asarray(weights), np.asarray(unit)


def _of_prediction(system: System, step: Step, before: Gaussian, predicted: Gaussian) -> Array:
    transition, inputs = system.transition, step.move._replace(jumps=None)
    motion = transition.motion
    if field_of(motion):
        # The state forgets a push within the drift's time constant, here taken across the predicted spread.
        stds = jnp.diagonal(_root(predicted))
        above, below = (
            jax.vmap(lambda x: coefficients(motion, x, inputs.u, inputs.t)[0])(predicted.mean + side * jnp.diag(stds))
            for side in (1, -1)
        )
        time = inputs.dt / (1 + abs(jnp.diagonal(above - below) / (2 * stds)).min() * inputs.dt)

        def over_gap(x: Array) -> tuple[Array, Array]:
            drift, noise = coefficients(motion, x, inputs.u, inputs.t)
            return drift * time, noise * time

        if is_oscillator(system):
            return _bend(over_gap, predicted, predicted, _FEWEST_NODES)
        # The law between the two times is about as wide as the wider end.
        return jnp.maximum(*(_bend(over_gap, law, predicted) for law in (before, predicted)))

    single, first, count = motion, inputs, jnp.ones(())
    if isinstance(motion, Repeated):
        single, first, count = motion.inner, motion.inputs_at(jnp.zeros(()), inputs), motion.count(inputs)

    def one_step(x: Array) -> tuple[Array, Array]:
        law = moments(single.law(transition.point_before(x, step.move), first))
        return law.mean, law.cov

    bend = _bend(one_step, before, predicted)
    if single is motion:
        return bend
    return bend + jnp.where(count > 1, (count - 1) * _bend(one_step, predicted, predicted), 0.0)


def _bend(
    step: Callable[[Array], tuple[Array, Array]], law: Gaussian, predicted: Gaussian, count: int | None = None
) -> Array:
    """The part of the predicted spread that a line through a step's means leaves out, and how much its noise varies."""
    weights, unit = _rule(len(law.mean), count)
    means, covs = jax.vmap(step)(law.mean + unit @ _root(law).T)
    whiten = solve_triangular(_root(predicted), jnp.eye(len(law.mean)), lower=True)
    # Differences from one node are exactly zero where the state is known.
    means, covs = (means - means[0]) @ whiten.T, whiten @ (covs - covs[0]) @ whiten.T
    means -= weights @ means
    residuals = means - unit @ ((weights * unit.T) @ means)
    changes = covs - jnp.tensordot(weights, covs, 1)
    return weights @ ((residuals**2).sum(1) + (changes**2).sum((1, 2)) / 4)


def _of_update(system: System, step: Step, predicted: Gaussian, updated: Gaussian, term: Array) -> Array:
    """Twice the squared Hellinger distance from the updated Gaussian to what Bayes' rule gives."""
    weights, unit = _rule(system.size)
    prior_root, root = _root(predicted), _root(updated)
    offsets = unit @ root.T
    scores = solve_triangular(prior_root, (updated.mean - predicted.mean + offsets).T, lower=True)
    log_ratios = ((unit**2).sum(1) - (scores**2).sum(0)) / 2 + jnp.log(
        jnp.diagonal(root) / jnp.diagonal(prior_root)
    ).sum()
    log_densities = jax.vmap(lambda x: system.observation.log_prob(step.y, x, step.here, step.seen))(
        updated.mean + offsets
    )
    # Where the sensors are undefined the true law has no mass.
    log_densities = jnp.where(jnp.isnan(log_densities), -jnp.inf, log_densities)
    return 2 * weights @ jnp.expm1((log_ratios + log_densities - term) / 2) ** 2
