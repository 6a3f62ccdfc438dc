"""A categorical state's laws as tables of probabilities."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from dynx.models.factored_normal import FactoredNormal
from dynx.models.moments import CATEGORICAL
from dynx.system.series import Inputs
from dynx.system.transition import Transition

# Probabilities whose sum is this near one are rescaled to it. Any others become NaN.
_SUM_TOLERANCE = 1e-4


def stationary_probs(matrix: Array) -> Array:
    """The long-run law of a Markov chain with one closed class."""
    size = len(matrix)
    # p (I - P) = 0 and Σ p = 1 together are p (I - P + 1) = 1.
    probs = jnp.linalg.solve((jnp.eye(size) - matrix + 1).T, jnp.ones(size))
    return jnp.where(probs < 0, 0.0, probs)


def category_probs(law: dist.Distribution, count: int) -> Array:
    """The chance of each value under a categorical law, or under a point mass."""
    if isinstance(law, FactoredNormal):
        return (jnp.arange(count) == law.loc).astype(float)
    probs = jnp.asarray(law.probs, float)
    probs = probs.reshape(-1) if isinstance(law, CATEGORICAL) else jnp.stack([1 - probs, probs])
    total = probs.sum()
    return jnp.where((probs >= 0).all() & (abs(total - 1) < _SUM_TOLERANCE), probs / lax.stop_gradient(total), jnp.nan)


def transition_matrix(transition: Transition, inputs: Inputs, count: int | None = None) -> Array:
    """The chance of going from each value of a categorical state to each other. A jump must be told their `count`."""
    size = count or transition.categories
    return jax.vmap(lambda x: category_probs(transition.law(x, inputs), size))(jnp.arange(float(size))[:, None])
