"""Derivatives of draws that cannot be reparameterized, by the score function."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from dynx.models.distributions import draw, log_prob_terms
from dynx.models.factored_normal import FactoredNormal


@jax.custom_jvp
def only_derivative(value: Array) -> Array:
    """Zero, with the derivative of `value`, which is not worked out unless that is wanted."""
    # Under `vmap` the zero must have the axes of its derivative, which a plain constant would lack.
    return jnp.where(False, value, 0.0)


@only_derivative.defjvp
def _only_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return only_derivative(*primals), jnp.where(jnp.isfinite(*primals), tangents[0], 0.0)


def has_density(law: dist.Distribution) -> bool:
    """Whether `law` has a `log_prob` of its own."""
    return type(law).log_prob is not dist.Distribution.log_prob and law.support is not None


def scored_draw(law: dist.Distribution, key: Array) -> tuple[Array, Array]:
    """A draw, and a zero with the derivative of its log density, unless the draw itself has the derivative."""
    x = draw(law, key)
    if isinstance(law, FactoredNormal) or law.has_rsample or not has_density(law):
        return x, jnp.zeros(())
    x = lax.stop_gradient(x)
    return x, only_derivative(log_prob_terms(law, x, jnp.ones(x.shape, bool)).sum())
