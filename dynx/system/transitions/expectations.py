"""What the moment equations need of a drift f and a noise W under N(m, P): E[f], a slope A, and E[W].

The slope should have A P = E[f (x - m)ᵀ], which is statistical linearization. For a Gaussian that is the mean
Jacobian, but a few Jacobians miss what f does between the points, and secants do not.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Control, Real
from dynx.gaussian.factors import psd_factor
from dynx.gaussian.linearization import Rule, Taylor
from dynx.ode.powers import flat_at_zero
from dynx.staging.degree import AFFINE, BILINEAR, LINEAR, degrees
from dynx.staging.domain import Domain
from dynx.staging.staged import Staged
from dynx.system.transitions.field import STATE, TIME, Field

# With more states than this, a Hessian's d³ entries outgrow the cache.
_LARGEST_HESSIAN = 40
# A secant that differs from the tangents by under this share of the drift's terms differs by rounding.
_LEAST_EXCESS = 1e-11
# Of an affine function, these have no narrow feature for the Jacobians to miss.
_ENTIRE = {"exp", "expm1", "sin", "cos", "sinh", "cosh"}


def drift_and_slope(
    field: Field, rule: Rule, mean: Array, cov: Array, u: Control, t: Real, *, with_secants: bool = True
) -> tuple[Array, Array]:
    """E[f] and A."""
    drift = field.drift
    guarded = flat_at_zero(drift, STATE, TIME)

    def tangent_at(y: Array) -> tuple[Array, Array]:
        jacobian, value = jax.jacfwd(lambda y: (guarded(y, u, t),) * 2, has_aux=True)(y)
        return value, jacobian

    if isinstance(rule, Taylor) or drift.degree(STATE) <= AFFINE:
        return tangent_at(mean)
    if len(mean) <= _LARGEST_HESSIAN and drift.is_quadratic(STATE):
        # Sigma points are exact for mass action, and so is this, with no factor of the covariance.
        # E[f] = f(m) + tr(f'' P) / 2, and E[f'] = f'(m).
        _, hessian = jax.jacfwd(tangent_at)(jnp.zeros_like(mean))
        value, slope = tangent_at(mean)
        return value + jnp.tensordot(hessian, cov) / 2, slope
    domain = Domain.of(drift)
    centre, root = rule.within(domain, mean, _root(field, cov), u, t)
    weights, points = rule.points_along(centre, root)
    values, jacobians = jax.vmap(tangent_at)(points)
    value, slope = weights @ values, jnp.tensordot(weights, jacobians, 1)
    if with_secants and may_saturate(drift):
        slope += _secants_excess(rule.spread(len(mean)), centre, root, values, jacobians)
    return (value + slope @ (mean - centre) if domain else value), slope


def noise_covariance(field: Field, rule: Rule, mean: Array, cov: Array, u: Control, t: Real) -> Array:
    """E[W]."""
    noise = field.noise
    assert noise is not None
    guarded: Callable[..., Array] = flat_at_zero(noise.part(lambda law: law.cov), STATE)
    if isinstance(rule, Taylor) or not noise.uses(STATE):
        return guarded(mean, u, t)
    weights, points = rule.points_along(*rule.within(Domain.of(noise), mean, _root(field, cov), u, t))
    return jnp.tensordot(weights, jax.vmap(lambda y: guarded(y, u, t))(points), 1)


def _root(field: Field, cov: Array) -> Array:
    """The forces are factored first. A link's spread shared between two axes would lose its fourth moment."""
    if not (count := field.force_size):
        return psd_factor(cov)
    return jnp.roll(psd_factor(jnp.roll(cov, count, (0, 1))), -count, 0)


def _secants_excess(spread: float, centre: Array, root: Array, values: Array, jacobians: Array) -> Array:
    """What turns the mean of the three Jacobians on each column of `root` into the secant along it."""
    size = len(root)
    plus, minus = slice(1, size + 1), slice(size + 1, None)
    secants = (values[plus] - values[minus]) / (2 * spread**0.5)
    along = jacobians[0] + ((jacobians[plus] + jacobians[minus]) / 2 - jacobians[0]) / spread
    excess = secants - (along * root.T[:, None]).sum(-1)
    terms = abs(values[0]) + abs(jacobians[0]) @ abs(centre)
    excess = jnp.where(abs(excess) <= _LEAST_EXCESS * terms, 0.0, excess).T
    # Each row of the slope moves only as that row's Jacobians do. That is exact for a function of one direction,
    # and dividing by `root` would make the slope unbounded in an entry with hardly any spread.
    changes = jacobians[1:] - jacobians[0]
    changes = _scaled(changes, abs(changes).max((0, 2), keepdims=True))
    direction = ((changes * (excess @ root.T)).sum(-1, keepdims=True) * changes).sum(0)
    direction = _scaled(direction, abs(direction @ root).max(1, keepdims=True))
    effect = direction @ root
    square = (effect**2).sum(1, keepdims=True)
    return direction * (effect * excess).sum(1, keepdims=True) / jnp.where(square > 0, square, 1.0)


def _scaled(array: Array, size: Array) -> Array:
    """For a result that does not depend on the scale, which could underflow."""
    return array / lax.stop_gradient(jnp.where(size > 0, size, 1.0))


def may_saturate(drift: Staged) -> bool:
    """False for a polynomial in the state, its exponentials and its sines, where Jacobians beat secants."""
    program = drift.signature.program
    degree = degrees(program, dict.fromkeys(drift.slots(STATE), AFFINE))
    return not all(
        op.primitive.name in LINEAR | BILINEAR | {"square"}
        or (op.primitive.name == "integer_pow" and op.params["y"] >= 0)
        or (op.primitive.name in _ENTIRE and degree[op.inputs[0]] <= AFFINE)
        or (op.primitive.name == "div" and not degree[op.inputs[1]])
        for op in program.ops
        if any(degree[slot] for slot in op.inputs)
    )
