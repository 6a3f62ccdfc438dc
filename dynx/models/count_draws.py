"""Exact Poisson and negative binomial draws, in operations that the CPU's back end compiles.

JAX's own samplers are left to XLA, which takes seconds to compile them in each program that draws. The methods are
those that NumPy uses: Marsaglia and Tsang's (2000) for the gamma law, and Hörmann's (1993) transformed rejection.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

# The transformed rejection holds from this rate on. Below it, inversion takes few steps.
_LEAST_REJECTION_RATE = 10.0
# At such a rate, the chance of a larger count is below the resolution of a uniform draw.
_LARGEST_INVERTED_COUNT = 60


def _until_accepted(key: Array, propose: Callable[[Array], tuple[Array, Array]], like: Array) -> Array:
    """For each entry, the first value from `propose(key)` that it accepts."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, values, done = state
        proposed, accepted = propose(jax.random.fold_in(key, count))
        return count + 1, jnp.where(done, values, proposed), done | accepted

    start = (jnp.uint32(0), jnp.zeros_like(like), jnp.zeros(like.shape, bool))
    return lax.while_loop(lambda state: ~state[2].all(), attempt, start)[1]


def _is_usable(parameter: Array) -> Array:
    return (parameter >= 0) & (parameter < jnp.inf)


def standard_gamma(key: Array, concentration: Array) -> Array:
    """Gamma draws of unit rate, with no derivative; NaN for a concentration that is not valid."""
    concentration = lax.stop_gradient(concentration)
    shape = jnp.where(_is_usable(concentration), concentration, 1.0)
    # Below one, a draw of shape + 1 is scaled down by U^(1 / shape).
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(key: Array) -> tuple[Array, Array]:
        radius, angle, test, scaling = 1 - jax.random.uniform(key, (4, *shape.shape), shape.dtype)
        normal = jnp.sqrt(-2 * jnp.log(radius)) * jnp.cos(2 * jnp.pi * angle)
        v = (1 + normal * lax.rsqrt(9 * d)) ** 3
        accepted = (v > 0) & (jnp.log(test) < normal**2 / 2 + d * (1 - v + jnp.log(v)))
        return d * v * jnp.where(shape < 1, jnp.exp(jnp.log(scaling) / shape), 1.0), accepted

    return jnp.where(_is_usable(concentration), _until_accepted(key, propose, shape), jnp.nan)


def poisson(key: Array, rate: Array) -> Array:
    """Poisson draws as floats; NaN for a rate that is not valid."""
    rate = lax.stop_gradient(rate)
    is_large = _is_usable(rate) & (rate >= _LEAST_REJECTION_RATE)
    small_key, large_key = jax.random.split(key)
    small = _by_inversion(small_key, jnp.where(is_large | ~_is_usable(rate), 0.0, rate))
    large = _by_rejection(large_key, jnp.where(is_large, rate, _LEAST_REJECTION_RATE), is_large)
    return jnp.where(is_large, large, jnp.where(_is_usable(rate), small, jnp.nan))


def _by_inversion(key: Array, rate: Array) -> Array:
    """Take each count's chance off a uniform draw, until none is left."""

    def take_off(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        k, chance, left, counts = state
        chance *= rate / (k + 1)
        return k + 1, chance, left - chance, counts + (left >= 0)

    of_zero = jnp.exp(-rate)
    left = jax.random.uniform(key, rate.shape, rate.dtype) - of_zero
    start = (jnp.zeros((), rate.dtype), of_zero, left, jnp.zeros_like(rate))
    return lax.while_loop(lambda s: (s[2] >= 0).any() & (s[0] < _LARGEST_INVERTED_COUNT), take_off, start)[3]


def _by_rejection(key: Array, rate: Array, wanted: Array) -> Array:
    """Hörmann's PTRS, with his constants."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    inverse_alpha = 1.1239 + 1.1328 / (b - 3.4)

    def propose(key: Array) -> tuple[Array, Array]:
        u, v = jax.random.uniform(key, (2, *rate.shape), rate.dtype)
        from_edge = 0.5 - abs(u - 0.5)
        k = jnp.floor((2 * a / from_edge + b) * (u - 0.5) + rate + 0.43)
        in_squeeze = (from_edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        is_possible = (k >= 0) & ((from_edge >= 0.013) | (v <= from_edge))
        log_hat = jnp.log(v * inverse_alpha / (a / from_edge**2 + b))
        return k, in_squeeze | ~wanted | (is_possible & (log_hat <= k * jnp.log(rate) - rate - lax.lgamma(k + 1)))

    return _until_accepted(key, propose, rate)


def binomial(key: Array, count: Array, chance: Array) -> Array:
    """Binomial draws as floats; NaN for a count that is not a whole number from zero up, or a chance outside [0, 1]."""
    count, chance = jnp.broadcast_arrays(*lax.stop_gradient((jnp.asarray(count, float), jnp.asarray(chance, float))))
    is_valid = _is_usable(count) & (count == jnp.floor(count)) & (chance >= 0) & (chance <= 1)
    drawn = jax.random.binomial(key, jnp.where(is_valid, count, 0.0), jnp.where(is_valid, chance, 0.0))
    return jnp.where(is_valid, drawn, jnp.nan)


def multinomial(key: Array, count: Array, weights: Array) -> Array:
    """`count` trials shared out in proportion to `weights`, `(..., K)`, by a binomial draw for each but the last."""
    weights = lax.stop_gradient(jnp.asarray(weights, float))
    later = lax.cumsum(weights, weights.ndim - 1, reverse=True)
    chances = jnp.where(_is_usable(weights).all(-1, keepdims=True), jnp.where(later > 0, weights / later, 0.0), jnp.nan)
    left = jnp.where(jnp.isnan(chances[..., 0]), jnp.nan, lax.stop_gradient(jnp.asarray(count, float)))
    shares = []
    for k in range(weights.shape[-1] - 1):
        shares.append(binomial(jax.random.fold_in(key, k), left, chances[..., k]))
        left -= shares[-1]
    return jnp.stack([*shares, left], -1)


def competing_risks(key: Array, count: Array, hazards: Array) -> Array:
    """How many of `count` leave by each of K ways, pomp's Euler-multinomial draw.

    `hazards`, `(..., K)`, are each way's rate for one individual times the step's length. Each individual leaves
    with the chance 1 - exp(-Σ hazards), by a way that is chosen in proportion to them.
    """
    leaving = binomial(jax.random.fold_in(key, hazards.shape[-1]), count, -jnp.expm1(-hazards.sum(-1)))
    return multinomial(key, leaving, hazards)
