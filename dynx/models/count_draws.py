"""Binomial, multinomial, Poisson and gamma draws that are exact in law, in operations that the back end compiles.

Small counts are found by inversion, and large ones by transformed rejection: Hörmann (1993), "The generation of
binomial random variates", and (1993), "The transformed rejection method for generating Poisson random variables".
Gamma draws follow Marsaglia and Tsang (2000), "A simple method for generating gamma variables".

Parameters may be arrays. Draws are floats, and NaN where a parameter is not valid. Only gamma draws have a derivative.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from dynx.runtime.split_mix import fold_in, normal, seed_of, uniform, word

# Below this mean, inversion is the faster. Above it, no count is likely at which Stirling's series is not exact.
_LEAST_REJECTION_MEAN = 50.0
# Below that mean, the chance of a larger count is below the resolution of a uniform draw.
_LARGEST_INVERTED_COUNT = 130
# Inversion looks whether it is done after this many counts, which is cheaper than after each.
_COUNTS_PER_TEST = 4
# Of log k! - (k + 1/2) log z + z - log √(2π), in the odd powers of 1/z, for z = k + 1.
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
# An attempt at a draw may use this many of its seed's words.
_WORDS_PER_ATTEMPT = 3


def _as_numbers(*parameters: ArrayLike) -> Sequence[Array]:
    return jnp.broadcast_arrays(*(lax.stop_gradient(jnp.asarray(x, float)) for x in parameters))


def _seeds(key: Array, like: Array) -> Array:
    """A seed for each entry."""
    return word(seed_of(key), jnp.arange(like.size).reshape(like.shape))


def _is_usable(parameter: Array) -> Array:
    return (parameter >= 0) & (parameter < jnp.inf)


def _where_wanted(wanted: Array, draw: Callable[[], Array], otherwise: Array) -> Array:
    """`jnp.where`, which does not draw unless some entry is wanted."""
    return lax.cond(wanted.any(), lambda: jnp.where(wanted, draw(), otherwise), lambda: otherwise)


def _until_accepted(propose: Callable[[Array], tuple[Array, Array]], wanted: Array) -> Array:
    """For each entry that is wanted, the first value that `propose(number of a word)` accepts."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, values, waiting = state
        proposed, accepted = propose(number)
        return number + _WORDS_PER_ATTEMPT, jnp.where(waiting, proposed, values), waiting & ~accepted

    return lax.while_loop(lambda state: state[2].any(), attempt, (jnp.uint64(1), jnp.zeros(wanted.shape), wanted))[1]


def _by_inversion(seeds: Array, wanted: Array, log_of_zero: Array, a: Array, b: ArrayLike) -> Array:
    """Take each count's chance off a uniform draw, until none is left. That of k is a / k - b times the one before."""

    def take_off(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        k, chance, left, counts = state
        for _ in range(_COUNTS_PER_TEST):
            counts = jnp.where(left >= 0, k, counts)
            chance *= a * (1 / k) - b
            left -= chance
            k += 1
        return k, chance, left, counts

    of_zero = jnp.exp(log_of_zero)
    start = jnp.ones(()), of_zero, jnp.where(wanted, uniform(seeds, 0) - of_zero, -jnp.inf), jnp.zeros(wanted.shape)
    return lax.while_loop(lambda s: (s[2] >= 0).any() & (s[0] <= _LARGEST_INVERTED_COUNT), take_off, start)[3]


def _stirling_error(k: Array) -> Array:
    inverse = 1 / (k + 1)
    return inverse * sum(c * inverse ** (2 * power) for power, c in enumerate(_STIRLING_SERIES))


@jax.jit
def poisson(key: Array, rate: ArrayLike) -> Array:
    """Poisson draws."""
    (rate,) = _as_numbers(rate)
    seeds = _seeds(key, rate)
    is_large = _is_usable(rate) & (rate >= _LEAST_REJECTION_MEAN)
    is_small = (rate > 0) & (rate < _LEAST_REJECTION_MEAN)
    counts = jnp.where(rate == 0, 0.0, jnp.nan)
    counts = _where_wanted(is_small, lambda: _by_inversion(seeds, is_small, -rate, rate, 0.0), counts)
    return _where_wanted(is_large, lambda: _large_poisson(seeds, is_large, rate), counts)


def _large_poisson(seeds: Array, wanted: Array, rate: Array) -> Array:
    """Hörmann's PTRS, with his constants."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    height = (1.1239 + 1.1328 / (b - 3.4)) * jnp.sqrt(2 * math.pi * rate)

    def propose(number: Array) -> tuple[Array, Array]:
        u = uniform(seeds, number) - 0.5
        steepness = 1 / (0.5 - abs(u))
        k = jnp.floor((2 * a * steepness + b) * u + rate + 0.43)
        level = uniform(seeds, number + 1) * height / (a * steepness**2 + b)
        # The log of √(2π rate) times the chance of k, in terms that keep their digits at any rate.
        excess = k + 1 - rate
        log_chance = excess - (k + 0.5) * jnp.log1p(excess / rate) - _stirling_error(k)
        return k, (k >= 0) & (jnp.log(level) <= log_chance)

    return _until_accepted(propose, wanted)


@jax.jit
def binomial(key: Array, count: ArrayLike, chance: ArrayLike) -> Array:
    """Binomial draws. `count` must be a whole number."""
    n, chance = _as_numbers(count, chance)
    seeds = _seeds(key, n)
    # The rarer outcome is the one that is counted.
    p = jnp.where(chance > 0.5, 1 - chance, chance)
    is_valid = _is_usable(n) & (n == jnp.floor(n)) & (p >= 0)
    is_large = is_valid & (n * p >= _LEAST_REJECTION_MEAN)
    is_small = is_valid & (n * p > 0) & ~is_large

    def small() -> Array:
        odds = p / (1 - p)
        return jnp.minimum(_by_inversion(seeds, is_small, n * jnp.log1p(-p), (n + 1) * odds, odds), n)

    counts = _where_wanted(is_small, small, jnp.where(is_valid, 0.0, jnp.nan))
    counts = _where_wanted(is_large, lambda: _large_binomial(seeds, is_large, n, p), counts)
    return jnp.where(chance > 0.5, n - counts, counts)


def _large_binomial(seeds: Array, wanted: Array, n: Array, p: Array) -> Array:
    """Hörmann's BTRS, with his constants."""
    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    height = (2.83 + 5.1 / b) * spread
    odds = p / (1 - p)
    mode = jnp.floor((n + 1) * p)
    at_mode = _stirling_error(mode) + _stirling_error(n - mode)

    def propose(number: Array) -> tuple[Array, Array]:
        u = uniform(seeds, number) - 0.5
        steepness = 1 / (0.5 - abs(u))
        k = jnp.floor((2 * a * steepness + b) * u + n * p + 0.5)
        level = uniform(seeds, number + 1) * height / (a * steepness**2 + b)
        # The log of the chance of k over that of the mode, in terms that keep their digits at any count.
        excess = k - mode
        log_ratio = (mode + 0.5) * jnp.log1p(-excess / (k + 1)) + (n - mode + 0.5) * jnp.log1p(excess / (n - k + 1))
        log_ratio += excess * jnp.log(odds * (n - k + 1) / (k + 1))
        log_ratio += at_mode - _stirling_error(k) - _stirling_error(n - k)
        return k, (k >= 0) & (k <= n) & (jnp.log(level) <= log_ratio)

    return _until_accepted(propose, wanted)


def multinomial(key: Array, count: ArrayLike, weights: ArrayLike) -> Array:
    """`count` trials shared out in proportion to `weights`, `(..., K)`, by a binomial draw for each but the last."""
    (weights,) = _as_numbers(weights)
    count, _ = _as_numbers(count, weights[..., 0])
    by_outcome = jnp.moveaxis(weights, -1, 0)
    later = lax.cumsum(by_outcome, reverse=True)
    is_valid = _is_usable(by_outcome).all(0) & _is_usable(count) & (count == jnp.floor(count))

    def share(left: Array, outcome: tuple[Array, Array]) -> tuple[Array, Array]:
        number, chance = outcome
        taken = binomial(fold_in(key, number), left, chance)
        return left - taken, taken

    chances = jnp.where(later > 0, by_outcome / later, 0.0)[:-1]
    start = jnp.where(is_valid & ((later[0] > 0) | (count == 0)), count, jnp.nan)
    left, shares = lax.scan(share, start, (jnp.arange(len(chances)), chances))
    return jnp.moveaxis(jnp.concatenate([shares, left[None]]), 0, -1)


def competing_risks(key: Array, count: ArrayLike, hazards: Array) -> Array:
    """How many of `count` leave by each of K ways, which is pomp's Euler-multinomial draw.

    `hazards`, `(..., K)`, are each way's rate for one individual times the step's length. Each individual leaves
    with the chance 1 - exp(-Σ hazards), by a way that is chosen in proportion to them.
    """
    ways = hazards.shape[-1]
    leaving = binomial(fold_in(key, ways), count, -jnp.expm1(-hazards.sum(-1)))
    return multinomial(key, leaving, hazards)


@jax.custom_jvp
def standard_gamma(key: Array, concentration: Array) -> Array:
    """Gamma draws of unit rate. Their derivative is that of their quantile."""
    return _standard_gamma(key, concentration)


@standard_gamma.defjvp
def _gamma_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    key, concentration = primals
    value = standard_gamma(key, concentration)
    return value, lax.random_gamma_grad(concentration, value) * tangents[1]


@jax.jit
def _standard_gamma(key: Array, concentration: Array) -> Array:
    (shape,) = _as_numbers(concentration)
    seeds = _seeds(key, shape)
    # Below one, a draw of shape + 1 is scaled down by U^(1 / shape).
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(number: Array) -> tuple[Array, Array]:
        z = normal(seeds, number)
        t = z * lax.rsqrt(9 * d)
        # This is 1 - v + log v for v = (1 + t)³, in terms that keep their digits at any shape.
        log_ratio = z**2 / 2 + d * (3 * (jnp.log1p(t) - t) - t**2 * (3 + t))
        return d * (1 + t) ** 3, jnp.log(uniform(seeds, number + 2)) < log_ratio

    values = jnp.where(_is_usable(shape), _until_accepted(propose, _is_usable(shape)), jnp.nan)
    return _where_wanted(shape < 1, lambda: values * jnp.exp(jnp.log(uniform(seeds, 0)) / abs(shape)), values)
