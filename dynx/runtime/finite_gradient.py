"""Keep the NaN gradient of work whose result is dropped out of the gradient of the rest."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Tree
from dynx.checks import is_traced
from dynx.runtime.forward_mode import is_forward_mode
from dynx.staging.leaves import is_perturbed, partition


def without_nan_gradient(tree: Tree) -> Tree:
    """The same arrays, with zero for any entry of their gradient that is not finite."""
    if is_forward_mode():
        return tree
    # One call takes them all. A parameter's own would be moved out of the loop over rows, and meet only their sum.
    leaves, rebuild = partition(tree, list(map(is_traced_real, jax.tree.leaves(tree))))
    return rebuild(_guarded(leaves))


def is_traced_real(leaf: Array) -> bool:
    """Whether a leaf can have a gradient."""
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
