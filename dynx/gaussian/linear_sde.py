"""Exact transitions and stationary laws of linear stochastic differential equations."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SERIES_TERMS, _SERIES_RADIUS, _MOST_DOUBLINGS = 12, 0.25, 64
_TABLE_TERMS, _TABLE_RADIUS = 32, 2.0


class LinearStep(NamedTuple):
    """x -> x + growth @ x + shift + N(0, cov). Holding the slope less one keeps short steps exact."""

    growth: Array
    shift: Array
    cov: Array

    @property
    def slope(self) -> Array:
        """The transition matrix."""
        return jnp.eye(len(self.growth)) + self.growth

    def then(self, later: "LinearStep") -> "LinearStep":
        """This step followed by another."""
        return LinearStep(
            self.growth + later.growth + later.growth @ self.growth,
            later.slope @ self.shift + later.shift,
            later.slope @ self.cov @ later.slope.T + later.cov,
        )


@functools.partial(jax.jit, static_argnames="terms")
def linear_step(matrix: Array, shift: Array, noise_cov: Array, terms: int = _SERIES_TERMS) -> LinearStep:
    """Solve dx = (matrix @ x + shift) dt + N(0, noise_cov dt) over unit time. `shift` may be a matrix.

    A power series on a short step is doubled up to the whole. Unlike Van Loan's block exponential,
    this never forms exp(-matrix), so gaps of any length are safe.
    """
    doublings, fraction = _halvings(abs(matrix).sum(1).max() / _SERIES_RADIUS)
    matrix, shift, noise_cov = matrix * fraction, shift * fraction, noise_cov * fraction

    def horner(sums: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
        spread = matrix @ sums[1] * weight
        return (jnp.eye(len(matrix)) + matrix @ sums[0] * weight, noise_cov + spread + spread.T), None

    weights = 1 / jnp.arange(terms + 1.0, 1.0, -1.0)
    (integral, cov), _ = lax.scan(horner, (jnp.eye(len(matrix)), noise_cov), weights)

    return _doubled(LinearStep(matrix @ integral, integral @ shift, cov), doublings, stored=2)


def _halvings(size: Array) -> tuple[Array, Array]:
    """How often to halve a step to bring `size` below one, and the part of it that is left."""
    size = lax.stop_gradient(size)

    def halve() -> tuple[Array, Array]:
        count = jnp.ceil(jnp.log2(size))
        return count, jnp.where(count > _MOST_DOUBLINGS, jnp.nan, jnp.exp2(-count))

    return lax.cond(size <= 1, lambda: (jnp.zeros(()), jnp.ones(())), halve)


def _doubled(step: LinearStep, count: Array, stored: int) -> LinearStep:
    """Most steps need at most `stored` doublings. The rest are recomputed in the backward pass."""

    def double(step: LinearStep, levels: range) -> LinearStep:
        def once(step: LinearStep, level: Array) -> tuple[LinearStep, None]:
            return lax.cond(level < count, lambda: step.then(step), lambda: step), None

        return lax.scan(once, step, jnp.array(levels))[0] if levels else step

    finish = jax.checkpoint(lambda step: double(step, range(stored, _MOST_DOUBLINGS)), prevent_cse=False)
    return lax.cond(count > stored, finish, lambda step: step, double(step, range(stored)))


@jax.jit
def invariant_step(matrix: Array, noise_cov: Array, dt: Array) -> LinearStep:
    """`linear_step` over `dt`, with the identity as the shift, for a matrix that is used for many gaps.

    The series' terms do not depend on `dt`, so they leave the filter's loop. A gap then costs a
    weighted sum of them, and no matrix product.
    """
    # Norms of powers bound the series' tail far more tightly than the norm itself (Al-Mohy and Higham).
    fourth = jnp.linalg.matrix_power(lax.stop_gradient(matrix), 4)
    rate = jnp.maximum(
        abs(fourth).sum(1).max() ** (1 / 4), abs(fourth @ lax.stop_gradient(matrix)).sum(1).max() ** (1 / 5)
    )
    unit = lax.stop_gradient(jnp.where(rate > 0, 1 / rate, 1.0))

    def next_terms(terms: Array, k: Array) -> tuple[Array, Array]:
        power, spread = matrix @ terms * unit / k
        return jnp.stack([power, spread + spread.T]), terms

    terms = lax.scan(
        next_terms, jnp.stack([jnp.eye(len(matrix)), noise_cov]) * unit, jnp.arange(2.0, _TABLE_TERMS + 2)
    )[1]
    # A nilpotent matrix has no rate, and its series ends.
    terms, longest = (
        terms * ((rate > 0) | (np.arange(_TABLE_TERMS) < 8))[:, None, None, None],
        _TABLE_RADIUS / lax.stop_gradient(rate),
    )

    doublings, fraction = _halvings(dt / longest)
    powers = (dt * fraction / unit)[None]
    while len(powers) < _TABLE_TERMS:
        powers = jnp.concatenate([powers, jnp.minimum(powers * powers[-1], 1e150)])
    integral, cov = jnp.tensordot(powers, terms, 1)
    return _doubled(LinearStep(matrix @ integral, integral, cov), doublings, stored=0)


@jax.jit
def stationary_moments(step: LinearStep) -> tuple[Array, Array]:
    """The mean and covariance that repeating `step` leads to; NaN if it is not stable."""
    limit, _ = lax.scan(lambda step, _: (step.then(step), None), step, length=48)
    return jnp.where(abs(limit.slope).max() < 1e-6, limit.shift, jnp.nan), limit.cov


def fastest_rate(matrix: Array) -> Array:
    """About the largest eigenvalue's modulus, whatever the units of the states."""
    powers = [jnp.ones(len(matrix))]
    for _ in range(8):
        powers.append(abs(matrix) @ powers[-1])
    return jnp.sqrt(jnp.sqrt(jnp.where(powers[4].sum() > 0, powers[8].sum() / powers[4].sum(), 0.0)))
