"""Keep small loops in one native function on the CPU.

XLA compiles a loop as one function only if it calls no library: no Eigen product, no LAPACK routine,
no log Γ, no reduction of 4,096 elements or more. Otherwise it dispatches each operation by itself, ten to fifty
times slower. `native` rewrites small products and factorizations, in dynx's code and the user's, into
elementwise arithmetic. It runs after differentiation, so the backward pass gains too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from dynx.tracing.gamma import digamma, log_gamma
from dynx.tracing.windows import window_length, windowed_scan

_LIBRARY_REDUCTION, _VECTOR = 4096, 8
_LARGEST_PRODUCT = 32 * 24 * 24
_LARGEST_FACTOR, _FEW_SUMS = 32, 16
_LIBRARY_ONLY = ("qr", "lu", "svd", "eigh", "sort", "fft")


def native(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with small linear algebra unrolled where that pays."""
    if jax.default_backend() != "cpu":
        return function(*args)
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    pruned, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    outputs = jaxpr_as_fun(ClosedJaxpr(_rewrite(pruned), closed.consts))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _rewrite(value: Any, whole: bool = True) -> Any:
    """`whole` says whether the loop that `value` is in can become one function."""
    if type(value) is tuple:
        return tuple(_rewrite(item, whole) for item in value)
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_rewrite_equation(eqn, whole) for eqn in value.eqns])
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_rewrite(value.jaxpr, whole))
    return value


def _rewrite_equation(eqn: Any, whole: bool) -> Any:
    if _is_small(eqn, whole):
        call = _unrolled(eqn.primitive.name, _types(eqn), tuple(eqn.params.items()))
        return eqn.replace(primitive=call.primitive, params=call.params)
    if eqn.primitive.name in ("scan", "while"):
        whole = not _needs_library(eqn)
    eqn = eqn.replace(params={name: _rewrite(value, whole) for name, value in eqn.params.items()})
    if eqn.primitive.name == "scan" and whole and (window := window_length(eqn)):
        call = _call(functools.partial(windowed_scan, eqn, window), [v.aval for v in eqn.invars])
        return eqn.replace(primitive=call.primitive, params=call.params)
    return eqn


def _types(eqn: Any) -> tuple[Any, ...]:
    return tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)


def _is_small(eqn: Any, whole: bool) -> bool:
    if eqn.primitive.name not in _KERNELS or any(v.aval.dtype != jnp.float64 for v in [*eqn.invars, *eqn.outvars]):
        return False
    return _KERNELS[eqn.primitive.name][0](*_types(eqn), whole=whole, **eqn.params)


def _needs_library(eqn: Any) -> bool:
    if eqn.primitive.name in (*_KERNELS, *_LIBRARY_ONLY):
        return not _is_small(eqn, whole=True)
    return any(_needs_library(inner) for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)


def _call(function: Callable[..., Any], types: Any) -> Any:
    """The equation that calls `function` on arrays of these types."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*types).eqns
    return call


@functools.cache
def _unrolled(name: str, types: tuple[Any, ...], params: tuple[Any, ...]) -> Any:
    return _call(functools.partial(_KERNELS[name][1], **dict(params)), types)


def _is_small_product(a: Any, b: Any, *, whole: bool, dimension_numbers: Any, **_: Any) -> bool:
    (summed, _), (batch, _) = dimension_numbers
    inner, batches = (math.prod(a.shape[i] for i in axes) for axes in (summed, batch))
    if not a.size * b.size:
        return False
    work = a.size * b.size // (inner * batches)
    if work <= _FEW_SUMS * inner:
        return True
    # The library is faster for a product of middle size, so that is unrolled only to keep its loop whole.
    return inner <= 4 or work < _LIBRARY_REDUCTION or (whole and inner <= 48 and work <= _LARGEST_PRODUCT)


def _product(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    def arrange(x: Array, summed: Any, batch: Any) -> tuple[Array, list[int]]:
        free = [i for i in range(x.ndim) if i not in (*summed, *batch)]
        x = x.transpose(*batch, *summed, *free)
        inner = math.prod(x.shape[len(batch) : len(batch) + len(summed)])
        return x.reshape(*x.shape[: len(batch)], inner, -1), list(x.shape[x.ndim - len(free) :])

    (a, rows), (b, columns) = map(arrange, (a, b), *dimension_numbers)
    if a.shape[-2] > 48 and a.size * b.shape[-1] >= _LIBRARY_REDUCTION:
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


_KERNELS: dict[str, tuple[Callable[..., bool], Callable[..., Array]]] = {
    "dot_general": (_is_small_product, _product),
    "cholesky": (_is_small_factor, _cholesky),
    "triangular_solve": (_is_small_solve, _triangular_solve),
    "lgamma": (_is_short, log_gamma),
    "digamma": (_is_short, digamma),
}
