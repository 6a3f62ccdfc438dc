"""A call that is traced and compiled only if it ever runs, for a costly branch that is seldom taken.

XLA sees a target that calls back into Python. That traces the function and hands it to LLVM. It cannot hand anything to
XLA, which would wait for the program that is running, so the back end must have a rule for the whole function.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

from dynx.native import call, ffi
from dynx.native.code import TooLargeError
from dynx.native.members import jvp_of
from dynx.native.rules import ArrayType

Result = TypeVar("Result")

_deferred = Primitive("deferred")
_deferred.multiple_results = True


@dataclass(frozen=True)
class _Flat:
    """`function` from leaves to leaves, and their types."""

    function: Callable[..., object]
    structure: PyTreeDef
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[ShapedArray, ...]

    def __call__(self, *leaves: Array) -> list[Array]:
        with jax.enable_x64(True):
            return jax.tree.leaves(self.function(*jax.tree.unflatten(self.structure, leaves)))

    def compiled(self) -> ffi.Target | None:
        with jax.enable_x64(True):
            traced = jax.make_jaxpr(self.__call__)(*self.inputs)
            pruned, _ = dce_jaxpr(traced.jaxpr, [True] * len(self.outputs), instantiate=True)
            program = ClosedJaxpr(pruned, traced.consts)
            assert [(x.shape, x.dtype) for x in program.out_avals] == [(x.shape, x.dtype) for x in self.outputs]
            if call.takes_all(program):
                with contextlib.suppress(TooLargeError):
                    return ffi.compile_program(program)
        warnings.warn(
            f"{self.function} could not be compiled on demand, and gives NaN. Set DYNX_NATIVE=0.", stacklevel=1
        )
        return None


def deferred(function: Callable[..., Result], like: Result, *args: object) -> Result:
    """`function(*args)`, whose result has the shapes of `like`. A derivative of it is traced at once.

    `function` compares by value and closes over no tracer. It is traced in a thread of its own, with no JAX context but
    double precision. If the back end cannot take all of it, the result is NaN.
    """
    leaves, structure = jax.tree.flatten(args)
    inputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in map(jax.typeof, leaves))
    outputs = tuple(ShapedArray(x.shape, x.dtype) for x in jax.tree.leaves(like))
    results = _deferred.bind(*leaves, flat=_Flat(function, structure, inputs, outputs))
    return jax.tree.unflatten(jax.tree.structure(like), results)


# Machine code is never freed, so neither is this.
@functools.cache
def _target(flat: _Flat) -> ffi.Target:
    return ffi.compile_on_demand(flat.compiled, [ArrayType(x.shape, x.dtype) for x in flat.outputs])


def _lower_now(context: mlir.LoweringRuleContext, *args: ir.Value, flat: _Flat) -> Sequence[ir.Value]:
    with jax.enable_x64(True):
        return mlir.lower_fun(flat.__call__)(context, *args)


def _lower(context: mlir.LoweringRuleContext, *args: ir.Value, flat: _Flat) -> Sequence[ir.Value]:
    with jax.enable_x64(True):
        return mlir.lower_fun(lambda *args: call.call_target(_target(flat), flat.outputs, *args))(context, *args)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, flat: _Flat) -> tuple[list[Array], list[int]]:
    return call.in_turn(functools.partial(_deferred.bind, flat=flat), args, axes)


def _evaluate(*args: Array, flat: _Flat) -> list[Array]:
    return flat(*args)


def _jvp(args: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, flat: _Flat) -> tuple[list[Array], list[Array]]:
    return jvp_of(flat, args, tangents)


_deferred.def_impl(_evaluate)
_deferred.def_abstract_eval(lambda *_, flat: flat.outputs)
_deferred.is_high = lambda *_, **__: False  # type: ignore[method-assign]
mlir.register_lowering(_deferred, _lower_now)
mlir.register_lowering(_deferred, _lower, platform="cpu")
batching.primitive_batchers[_deferred] = _batch
ad.primitive_jvps[_deferred] = _jvp
