"""Exact transitions and stationary laws of linear stochastic differential equations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_SERIES_TERMS, _SERIES_RADIUS, _MOST_DOUBLINGS = 12, 0.25, 64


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


@jax.jit
def linear_step(matrix: Array, shift: Array, noise_cov: Array) -> LinearStep:
    """Solve dx = (matrix @ x + shift) dt + N(0, noise_cov dt) over unit time. `shift` may be a matrix.

    A power series on a short step is doubled up to the whole. Unlike Van Loan's block exponential,
    this never forms exp(-matrix), so gaps of any length are safe.
    """
    norm = lax.stop_gradient(abs(matrix).sum(1).max())
    doublings = jnp.maximum(jnp.ceil(jnp.log2(norm / _SERIES_RADIUS)), 0)
    fraction = jnp.where(doublings > _MOST_DOUBLINGS, jnp.nan, jnp.exp2(-doublings))
    matrix, shift, noise_cov = matrix * fraction, shift * fraction, noise_cov * fraction

    def horner(sums: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
        spread = matrix @ sums[1] * weight
        return (jnp.eye(len(matrix)) + matrix @ sums[0] * weight, noise_cov + spread + spread.T), None

    weights = 1 / jnp.arange(_SERIES_TERMS + 1.0, 1.0, -1.0)
    (integral, cov), _ = lax.scan(horner, (jnp.eye(len(matrix)), noise_cov), weights)

    def double(step: LinearStep, levels: range) -> LinearStep:
        def once(step: LinearStep, level: Array) -> tuple[LinearStep, None]:
            return lax.cond(level < doublings, lambda: step.then(step), lambda: step), None

        return lax.scan(once, step, jnp.array(levels))[0]

    # Most steps need few doublings; the rest are recomputed in the backward pass, not stored.
    step = double(LinearStep(matrix @ integral, integral @ shift, cov), range(4))
    finish = jax.checkpoint(lambda step: double(step, range(4, _MOST_DOUBLINGS)), prevent_cse=False)
    return lax.cond(doublings > 4, finish, lambda step: step, step)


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
    return jnp.where(powers[4].sum() > 0, powers[8].sum() / powers[4].sum(), 0.0) ** 0.25
