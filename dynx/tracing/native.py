"""Keep small loops in one native function on the CPU.

XLA compiles a loop as one function only if it calls no library: no Eigen product, no LAPACK routine,
no reduction of 4,096 elements or more. Otherwise it dispatches each operation by itself, ten to fifty
times slower. `native` rewrites small products and factorizations, in dynx's code and the user's, into
elementwise arithmetic. It runs after differentiation, so the backward pass gains too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

_LIBRARY_REDUCTION = 4096
_LARGEST_PRODUCT = 32 * 24 * 24
_LARGEST_FACTOR = 12


def native(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with small linear algebra unrolled where that pays."""
    if jax.default_backend() != "cpu":
        return function(*args)
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    outputs = jaxpr_as_fun(_rewrite(closed))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _rewrite(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_rewrite, value))
    if isinstance(value, Jaxpr):
        return value.replace(eqns=list(map(_rewrite_equation, value.eqns)))
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_rewrite(value.jaxpr))
    return value


def _rewrite_equation(eqn: Any) -> Any:
    if eqn.primitive.name in _KERNELS:
        types = tuple(jax.ShapeDtypeStruct(v.aval.shape, eqn.outvars[0].aval.dtype) for v in eqn.invars)
        call = _unrolled(eqn.primitive.name, types, tuple(eqn.params.items()))
        if call and all(v.aval.dtype == jnp.float64 for v in [*eqn.invars, *eqn.outvars]):
            return eqn.replace(primitive=call.primitive, params=call.params)
    return eqn.replace(params={name: _rewrite(value) for name, value in eqn.params.items()})


@functools.cache
def _unrolled(name: str, types: tuple[Any, ...], params: tuple[Any, ...]) -> Any:
    is_small, kernel = _KERNELS[name]
    if not is_small(*types, **dict(params)):
        return None
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(kernel, **dict(params))))(*types).eqns
    return call


def _is_small_product(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> bool:
    (summed, _), (batch, _) = dimension_numbers  # type: ignore[assignment]
    inner, batches = (math.prod(a.shape[i] for i in axes) for axes in (summed, batch))
    if not a.size * b.size:
        return False
    work = a.size * b.size // (inner * batches)
    return inner <= 4 or work < _LIBRARY_REDUCTION or (inner <= 32 and work <= _LARGEST_PRODUCT)


def _product(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    def arrange(x: Array, summed: Any, batch: Any) -> tuple[Array, list[int]]:
        free = [i for i in range(x.ndim) if i not in (*summed, *batch)]
        x = x.transpose(*batch, *summed, *free)
        inner = math.prod(x.shape[len(batch) : len(batch) + len(summed)])
        return x.reshape(*x.shape[: len(batch)], inner, -1), list(x.shape[x.ndim - len(free) :])

    (a, rows), (b, columns) = map(arrange, (a, b), *dimension_numbers)
    inner = a.shape[-2]
    if inner > 4 and a.size * b.shape[-1] < _LIBRARY_REDUCTION:
        total = (a[..., None] * b[..., None, :]).sum(-3)
    else:
        total = functools.reduce(jnp.add, (a[..., k, :, None] * b[..., k, None, :] for k in range(inner)))
    return total.reshape((*a.shape[:-2], *rows, *columns))


def _is_small_factor(a: Any, *_: Any, **__: Any) -> bool:
    return 0 < a.shape[-1] <= _LARGEST_FACTOR


def _cholesky(a: Array, **_: Any) -> Array:
    size, columns = a.shape[-1], []
    for i in range(size):
        column = jnp.where(jnp.arange(size) >= i, a[..., i] / jnp.sqrt(a[..., i, i, None]), 0.0)
        a = a - column[..., None] * column[..., None, :]
        columns.append(column)
    return jnp.stack(columns, axis=-1)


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
    "triangular_solve": (_is_small_factor, _triangular_solve),
}
