"""A call that JAX lowers and batches in double precision, whatever the flag says by then.

An outer `jit` lowers its program after dynx's `with jax.enable_x64(True)` has closed. Lowering rules
that trace, such as `argmax`'s, would then truncate. This primitive opens the context again.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from dynx.tracing.loops import partition

_double_call = Primitive("double_call")
_double_call.multiple_results = True
# Its lowering expands any high-level primitives in the program, so JAX need not do that first.
_double_call.is_high = lambda *_, **__: False  # type: ignore[method-assign]


def call_in_double(jitted: Any, *args: Any, dynamic: Any) -> Any:
    """`jitted(*args)`, where `dynamic` holds the arguments that are not static."""
    traced = jitted.trace(*args)
    outputs = _double_call.bind(*jax.tree.leaves(dynamic), program=traced.jaxpr)
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), outputs)


@functools.lru_cache(maxsize=256)
def _jitted(program: Any) -> Any:
    return jax.jit(jaxpr_as_fun(program))


@_double_call.def_impl
def _evaluate(*args: Any, program: Any) -> Any:
    with jax.enable_x64(True):
        return _jitted(program)(*args)


def _lower(context: Any, *args: Any, program: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(program))(context, *args)


def _batch(args: Any, axes: Any, *, program: Any) -> Any:
    with jax.enable_x64(True):
        outputs = call_in_double(jax.jit(jax.vmap(jaxpr_as_fun(program), tuple(axes))), *args, dynamic=args)
    return outputs, [0] * len(outputs)


def _jvp(args: Any, tangents: Any, *, program: Any) -> Any:
    def jvp(args: Any, tangents: Any) -> Any:
        moving, rebuild = partition(args, [t is not None for t in tangents])
        return jax.jvp(lambda moving: jaxpr_as_fun(program)(*rebuild(moving)), [moving], [jax.tree.leaves(tangents)])

    given = (list(args), [None if isinstance(t, ad.Zero) else t for t in tangents])
    with jax.enable_x64(True):
        return call_in_double(jax.jit(jvp), *given, dynamic=given)


_double_call.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_double_call, _lower)
batching.primitive_batchers[_double_call] = _batch
ad.primitive_jvps[_double_call] = _jvp
