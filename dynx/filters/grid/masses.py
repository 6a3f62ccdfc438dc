"""Point masses on a grid, and a model's functions evaluated at each of them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Tree
from dynx.checks import is_traced
from dynx.filters.grid.placement import LOG_ZERO
from dynx.filters.posterior import Mixture
from dynx.runtime.forward_mode import is_forward_mode
from dynx.staging.leaves import is_perturbed, partition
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
    constants, rebuild = partition(staged, list(map(_is_real, jax.tree.leaves(staged))))
    # Each point gets a copy of the parameters, so that its part of their gradient can be dropped before the sum.
    copies = [jnp.broadcast_to(leaf, (len(rows[0]), *leaf.shape)) for leaf in constants]
    return jax.vmap(lambda constants, own: rebuild(constants)(*own))(*without_nan_gradient((copies, rows)))


def without_nan_gradient(tree: Tree) -> Tree:
    """The same arrays, with zero for any entry of their gradient that is not finite."""
    if is_forward_mode():
        return tree
    # One call takes them all. A parameter's own would be moved out of the loop over rows, and meet only their sum.
    leaves, rebuild = partition(tree, list(map(_is_real, jax.tree.leaves(tree))))
    return rebuild(_guarded(leaves))


def _is_real(leaf: Array) -> bool:
    return is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


@jax.custom_vjp
def _guarded(leaves: list[Array]) -> list[Array]:
    return leaves


def _forward(leaves: list[Array]) -> tuple[list[Array], list[tuple[()] | None]]:
    # Each leaf comes with a flag. One that is not differentiated gets no cotangent, so the work for that is dropped.
    flags = [() if leaf.perturbed else None for leaf in leaves]  # type: ignore[attr-defined]
    return jax.custom_derivatives.custom_vjp_primal_tree_values(leaves), flags


def _backward(flags: list[tuple[()] | None], cotangents: list[Array]) -> tuple[list[Array | None]]:
    def finite(cotangent: Array) -> Array:
        # `where` would make a weakly typed single into a double.
        return lax.select(jnp.isfinite(cotangent), cotangent, lax.full_like(cotangent, 0))

    wanted = [flag is not None and is_perturbed(own) for flag, own in zip(flags, cotangents, strict=True)]
    return ([finite(own) if is_wanted else None for is_wanted, own in zip(wanted, cotangents, strict=True)],)


_guarded.defvjp(_forward, _backward, symbolic_zeros=True)
