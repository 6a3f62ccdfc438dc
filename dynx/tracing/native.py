"""Keep small loops in one native function on the CPU.

XLA compiles a loop as one function only if it calls no library: no Eigen product, no LAPACK routine,
no log Γ, no reduction of 4,096 elements or more. Otherwise it dispatches each operation by itself, ten to fifty
times slower. `native` rewrites small products and factorizations, in dynx's code and the user's, into
elementwise arithmetic. It runs after differentiation, so the backward pass gains too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from dynx.tracing.unrolled import KERNELS
from dynx.tracing.windows import window_length, windowed_scan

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
    if eqn.primitive.name not in KERNELS or any(v.aval.dtype != jnp.float64 for v in [*eqn.invars, *eqn.outvars]):
        return False
    return KERNELS[eqn.primitive.name][0](*_types(eqn), whole=whole, **eqn.params)


def _needs_library(eqn: Any) -> bool:
    if eqn.primitive.name in (*KERNELS, *_LIBRARY_ONLY):
        return not _is_small(eqn, whole=True)
    return any(_needs_library(inner) for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)


def _call(function: Callable[..., Any], types: Any) -> Any:
    """The equation that calls `function` on arrays of these types."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*types).eqns
    return call


@functools.cache
def _unrolled(name: str, types: tuple[Any, ...], params: tuple[Any, ...]) -> Any:
    return _call(functools.partial(KERNELS[name][1], **dict(params)), types)
