"""Random words and keys that cost eight vector operations each, where JAX's Threefry costs a hundred.

The generator is SplitMix64: Steele, Lea and Flood (2014), "Fast splittable pseudorandom number generators". Its
n-th word is a formula of a seed and n, so a draw is the same whichever draws are made beside it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from dynx.native.expansions import join_words, split_word

# The step between states, and the shift and multiplier of each round that mixes one.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_MANTISSA_BITS = 52
_BITS_OF_ONE = np.float64(1).view(np.uint64)


def word(seed: Array, number: ArrayLike) -> Array:
    """The word of this number, from zero, that follows `seed`. It may serve as a seed in turn."""
    mixed = seed + np.uint64(_INCREMENT) * (jnp.asarray(number).astype(jnp.uint64) + 1)
    for shift, multiplier in _ROUNDS:
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(multiplier)
    return mixed


def seed_of(key: Array) -> Array:
    """The seed that one of JAX's keys stands for."""
    halves = jax.random.key_data(key)
    return join_words(halves) if len(halves) == 2 else jax.random.bits(key, dtype=jnp.uint64)


def fold_in(key: Array, number: ArrayLike) -> Array:
    """Like `jax.random.fold_in`, with a key for each entry of `number`."""
    return jax.random.wrap_key_data(split_word(word(seed_of(key), number)), impl="threefry2x32")


def uniform(seed: Array, number: ArrayLike) -> Array:
    """That word as a uniform draw, strictly between zero and one."""
    from_one_to_two = lax.bitcast_convert_type(word(seed, number) >> (64 - _MANTISSA_BITS) | _BITS_OF_ONE, jnp.float64)
    return from_one_to_two - (1 - 2.0 ** -(_MANTISSA_BITS + 1))


def normal(seed: Array, number: ArrayLike) -> Array:
    """A standard normal draw from that word and the next, by Box and Muller's method."""
    return jnp.sqrt(-2 * jnp.log(uniform(seed, number))) * jnp.cos(2 * np.pi * uniform(seed, number + 1))
