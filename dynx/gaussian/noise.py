"""Standard normal noise for the Monte Carlo filters, whose largest cost it would otherwise be.

Each word of SplitMix64 gives two draws by Box and Muller (1958),
"A note on the generation of random normal deviates".
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.runtime.split_mix import word


def standard_normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws by Box and Muller's method. Single precision is twice as fast, and adds no visible error."""
    size = math.prod(shape)
    words = word(jax.random.bits(key, dtype=jnp.uint64), jnp.arange(-(-size // 2)))
    # A word's high 31 bits give a number in (0, 1], and its low 32 an angle in [-π, π).
    uniform = ((words >> 33).astype(jnp.int32).astype(jnp.float32) + 1) * 2.0**-31
    angle = words.astype(jnp.int32).astype(jnp.float32) * (math.pi * 2.0**-31)
    # The barriers stop XLA from working the draws out again for each of their uses.
    radius, angle = lax.optimization_barrier((jnp.sqrt(-2 * jnp.log(uniform)), angle))
    halves = lax.optimization_barrier((radius * jnp.cos(angle), radius * jnp.sin(angle)))
    return lax.optimization_barrier(jnp.concatenate(halves))[:size].reshape(shape)
