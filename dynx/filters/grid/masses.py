"""Point masses on a grid, and a model's functions evaluated at each of them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dynx.filters.grid.placement import LOG_ZERO
from dynx.filters.posterior import Mixture
from dynx.runtime.finite_gradient import is_traced_real, without_nan_gradient
from dynx.staging.leaves import partition
from dynx.staging.staged import stage

Output = TypeVar("Output")


class Masses(NamedTuple):
    """States `(n, ..., d)`, with one axis of n for each of their d entries, and the log of the mass at each."""

    points: Array
    log_masses: Array

    @property
    def states(self) -> Array:
        """The points in a row, `(N, d)`."""
        return self.points.reshape(-1, self.points.shape[-1])

    def mixture(self) -> Mixture:
        """The same law. A point with no mass may lie where the model is undefined, so it joins the heaviest."""
        weights = jnp.exp(self.log_masses).reshape(-1)
        return Mixture(weights, jnp.where(weights[:, None] == 0, self.states[weights.argmax()], self.states))


def product(nodes: Array) -> Array:
    """All points `(n, ..., d)` of the grid with these axes, `(d, n)`."""
    return jnp.stack(jnp.meshgrid(*nodes, indexing="ij"), -1)


def floored(logs: Array) -> Array:
    """Logs that are all finite: where a model is undefined there is no mass."""
    return jnp.where((logs > LOG_ZERO) & (logs < jnp.inf), logs, LOG_ZERO)


def at_each(function: Callable[..., Output], *rows: Array) -> Output:
    """`vmap`, in which a point where the function is undefined puts no NaN into the others' gradient."""
    staged = stage(function, *(row[0] for row in rows)).hoisted()
    constants, rebuild = partition(staged, list(map(is_traced_real, jax.tree.leaves(staged))))
    # Each point gets a copy of the parameters, so that its part of their gradient can be dropped before the sum.
    copies = [jnp.broadcast_to(leaf, (len(rows[0]), *leaf.shape)) for leaf in constants]
    return jax.vmap(lambda constants, own: rebuild(constants)(*own))(*without_nan_gradient((copies, rows)))
