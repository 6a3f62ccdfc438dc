"""Elementwise stand-ins for library calls, and the sizes at which each pays.

`whole` says whether the loop around the call can become one native function.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynx.tracing.gamma import digamma, log_gamma

_LIBRARY_REDUCTION, _VECTOR = 4096, 8
_LARGEST_PRODUCT, _LONGEST_SUM, _FEW_SUMS = 32 * 24 * 24, 48, 16
_LARGEST_FACTOR = 32


def _is_small_product(a: Any, b: Any, *, whole: bool, dimension_numbers: Any, **_: Any) -> bool:
    (summed, _), (batch, _) = dimension_numbers
    inner, batches = (math.prod(a.shape[i] for i in axes) for axes in (summed, batch))
    if not a.size * b.size:
        return False
    work = a.size * b.size // (inner * batches)
    if work <= _FEW_SUMS * inner:
        return True
    # The library is faster for a product of middle size, so that is unrolled only to keep its loop whole.
    return inner <= 4 or work < _LIBRARY_REDUCTION or (whole and inner <= _LONGEST_SUM and work <= _LARGEST_PRODUCT)


def _product(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    def arrange(x: Array, summed: Any, batch: Any) -> tuple[Array, list[int]]:
        free = [i for i in range(x.ndim) if i not in (*summed, *batch)]
        x = x.transpose(*batch, *summed, *free)
        inner = math.prod(x.shape[len(batch) : len(batch) + len(summed)])
        return x.reshape(*x.shape[: len(batch)], inner, -1), list(x.shape[x.ndim - len(free) :])

    (a, rows), (b, columns) = map(arrange, (a, b), *dimension_numbers)
    if a.shape[-2] > _LONGEST_SUM and a.size * b.shape[-1] >= _LIBRARY_REDUCTION:
        # A few long sums, as over particles: XLA's own product is slow for these.
        a, b = lax.optimization_barrier((a.mT, b.mT))
        sums = [(a[..., i, :] * b[..., j, :]).sum(-1) for i in range(a.shape[-2]) for j in range(b.shape[-2])]
        return jnp.stack(sums, -1).reshape((*a.shape[:-2], *rows, *columns))
    # The longer side goes last, along the vector lanes.
    total = _outer_sum(b, a).mT if a.shape[-1] > max(b.shape[-1], 4 * _VECTOR) else _outer_sum(a, b)
    return total.reshape((*a.shape[:-2], *rows, *columns))


def _outer_sum(a: Array, b: Array) -> Array:
    """`a.mT @ b`."""
    inner, width = b.shape[-2:]
    is_large = a.size * width >= _LIBRARY_REDUCTION
    if is_large and _VECTOR < width < 8 * _VECTOR:
        b = jnp.pad(b, [(0, 0)] * (b.ndim - 1) + [(0, -width % _VECTOR)])
    # Without the barrier XLA fuses an operand's whole computation into each of its many uses.
    a, b = lax.optimization_barrier((a, b))
    if inner > 4 and not is_large:
        total = (a[..., None] * b[..., None, :]).sum(-3)
    else:
        total = functools.reduce(jnp.add, (a[..., k, :, None] * b[..., k, None, :] for k in range(inner)))
    return lax.optimization_barrier(total)[..., :width] if is_large else total


def _is_short(x: Any, **_: Any) -> bool:
    return bool(x.size <= 256)


def _is_small_factor(a: Any, *_: Any, **__: Any) -> bool:
    return 0 < a.shape[-1] <= _LARGEST_FACTOR


def _is_small_solve(a: Any, *_: Any, whole: bool, **__: Any) -> bool:
    return 0 < a.shape[-1] <= (_LARGEST_FACTOR if whole or a.ndim > 2 else _VECTOR)


def _cholesky(a: Array, **_: Any) -> Array:
    size = a.shape[-1]

    def add_row(i: Array, upper: Array) -> Array:
        above = lax.optimization_barrier(lax.dynamic_index_in_dim(upper, i, -1))
        row = lax.optimization_barrier(lax.dynamic_index_in_dim(a, i, -2, keepdims=False) - (upper * above).sum(-2))
        row = jnp.where(jnp.arange(size) >= i, row, 0.0) / jnp.sqrt(lax.dynamic_index_in_dim(row, i, -1))
        return lax.dynamic_update_index_in_dim(upper, row, i, -2)

    a = a.mT
    return lax.fori_loop(jnp.uint32(0), jnp.uint32(size), add_row, jnp.zeros_like(a)).mT


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Array:
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    size, rows = a.shape[-1], {}
    for i in range(size) if lower else reversed(range(size)):
        rows[i] = b[..., i, :] if unit_diagonal else b[..., i, :] / a[..., i, i, None]
        b = b - a[..., i, None] * rows[i][..., None, :]
    return jnp.stack([rows[i] for i in range(size)], axis=-2 if left_side else -1)


KERNELS: dict[str, tuple[Callable[..., bool], Callable[..., Array]]] = {
    "dot_general": (_is_small_product, _product),
    "cholesky": (_is_small_factor, _cholesky),
    "triangular_solve": (_is_small_solve, _triangular_solve),
    "lgamma": (_is_short, log_gamma),
    "digamma": (_is_short, digamma),
}
