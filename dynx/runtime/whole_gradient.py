"""A scalar whose gradient is taken together with its value, and not in the backward pass of the program around it."""

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from dynx.aliases import Tree
from dynx.staging.leaves import is_perturbed, partition

# From the argument, and flags for its leaves, to the value and its gradient in the flagged ones.
ValueAndGradient: TypeAlias = Callable[[Tree, tuple[bool, ...]], tuple[Array, list[Array]]]


def value_and_gradient(
    function: Callable[[Tree], Array], given: Tree, chosen: tuple[bool, ...]
) -> tuple[Array, list[Array]]:
    """`function(given)`, and its gradient in the `chosen` leaves. That is zero where the value is not finite."""
    leaves, rebuild = partition(given, chosen)
    value, gradient = jax.value_and_grad(lambda leaves: function(rebuild(leaves)))(leaves)
    return value, [jnp.where(jnp.isfinite(value), part, 0.0).astype(part.dtype) for part in gradient]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_whole_gradient(value: Callable[[Tree], Array], both: ValueAndGradient[Tree], given: Tree) -> Array:
    """`value(given)`, which is differentiated by `both`. Neither may close over a tracer."""
    return value(given)


def _tangent(
    value: object, both: ValueAndGradient[Tree], primals: tuple[Tree], tangents: tuple[object]
) -> tuple[Array, Array]:
    chosen = tuple(map(is_perturbed, jax.tree.leaves(tangents)))
    total, gradient = both(*primals, chosen)
    return total, sum(map(jnp.sum, map(operator.mul, gradient, partition(tangents, chosen)[0])), jnp.zeros(()))


with_whole_gradient.defjvp(_tangent, symbolic_zeros=True)
