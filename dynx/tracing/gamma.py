"""log Γ and its derivative as plain arithmetic. JAX's are library calls on the CPU, and every count model has them."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_SHIFT = 10
# The Bernoulli numbers B2 to B14 of Stirling's series, which from 10 on is exact in double precision.
_BERNOULLI, _ORDERS = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6]), np.arange(2, 16, 2)


def _shifted(x: Array) -> tuple[Array, Array]:
    """A point from 10 on, and the factors by which Γ there exceeds Γ(x), or Γ(1 - x) for negative x."""
    x = jnp.where(x < 0, 1 - x, x)
    return jnp.where(x < _SHIFT, x + _SHIFT, x), x[..., None] + np.arange(_SHIFT)


def _series(coefficients: np.ndarray, z: Array) -> Array:
    return functools.reduce(lambda total, c: total / z**2 + c, coefficients[::-1], jnp.zeros_like(z))


def log_gamma(x: Array, **_: Any) -> Array:
    """`lax.lgamma`."""
    z, factors = _shifted(x)
    value = (
        (z - 0.5) * (jnp.log(z) - 1)
        + (np.log(2 * np.pi) - 1) / 2
        + _series(_BERNOULLI / (_ORDERS * (_ORDERS - 1)), z) / z
    )
    value -= jnp.log(jnp.where(factors[..., 0] < _SHIFT, factors.prod(-1), 1.0))
    return jnp.where(x < 0, jnp.log(np.pi / abs(jnp.sin(np.pi * (x - jnp.round(x))))) - value, value)


def digamma(x: Array, **_: Any) -> Array:
    """`lax.digamma`."""
    z, factors = _shifted(x)
    value = jnp.log(z) - 0.5 / z - _series(_BERNOULLI / _ORDERS, z) / z**2
    value -= jnp.where(factors[..., 0] < _SHIFT, (1 / factors).sum(-1), 0.0)
    return jnp.where(x < 0, value - np.pi / jnp.tan(np.pi * (x - jnp.round(x))), value)
