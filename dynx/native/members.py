"""The JAX primitive that stands for one program run for many members, which `lanes` compiles.

Everything else that JAX does with it, from derivatives to XLA's code, is done to the same function of whole arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from dynx.aliases import AnyArray

Flat = Callable[..., list[Array]]

_each_member = Primitive("each_member")
_each_member.multiple_results = True


@dataclass(eq=False)
class _Whole:
    """The function of all members at once, and the types of its arguments."""

    function: Flat
    types: Sequence[jax.ShapeDtypeStruct]

    def __call__(self, *args: Array) -> list[Array]:
        with jax.enable_x64(True):
            return self.function(*args)

    def program(self) -> ClosedJaxpr:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.make_jaxpr(self)(*self.types)


def each_member(one: Flat, whole: Flat, shared: Sequence[AnyArray], members: Sequence[Array]) -> list[Array]:
    """`one(*shared, *member)` for each member along the last axis, which is what `whole(*shared, *members)` gives."""
    own = [jax.ShapeDtypeStruct(x.shape[:-1], x.dtype) for x in members]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*shared, *members)]
    jaxpr = jax.make_jaxpr(one)(*types[: len(shared)], *own)
    return _each_member.bind(*shared, *members, jaxpr=jaxpr, whole=_Whole(whole, types))


def jvp_of(
    function: Flat, args: Sequence[Array], tangents: Sequence[Array | ad.Zero]
) -> tuple[list[Array], list[Array]]:
    """The derivative of a primitive that gives what `function` does."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    with jax.enable_x64(True):
        return jax.jvp(
            lambda own: function(*(dict(enumerate(args)) | own).values()), [{i: args[i] for i in moving}], [moving]
        )


def _types(*avals: jax.core.ShapedArray, jaxpr: ClosedJaxpr, whole: _Whole) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray((*aval.shape, avals[-1].shape[-1]), aval.dtype) for aval in jaxpr.out_avals]


def _lower(context: mlir.LoweringRuleContext, *args: ir.Value, jaxpr: ClosedJaxpr, whole: _Whole) -> Sequence[ir.Value]:
    with jax.enable_x64(True):
        return mlir.lower_fun(whole)(context, *args)


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, whole: _Whole
) -> tuple[list[Array], list[int]]:
    return jax.vmap(whole, tuple(axes))(*args), [0] * len(jaxpr.out_avals)


_each_member.def_impl(lambda *args, jaxpr, whole: whole(*args))
_each_member.def_abstract_eval(_types)
_each_member.is_high = lambda *_, **__: False  # type: ignore[method-assign]
mlir.register_lowering(_each_member, _lower)
batching.primitive_batchers[_each_member] = _batch
ad.primitive_jvps[_each_member] = lambda args, tangents, *, jaxpr, whole: jvp_of(whole, args, tangents)
