"""Map a function over many states that lie along the last axis, where they fill the CPU's vector lanes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dynx.aliases import AnyArray
from dynx.native.arrays import is_small
from dynx.native.call import fills_lanes
from dynx.native.members import each_member
from dynx.native.rules import is_key
from dynx.staging.degree import AFFINE, degrees
from dynx.staging.leaves import partition
from dynx.staging.program import Op, Program
from dynx.staging.staged import Staged, stage

Result = TypeVar("Result")


def map_lanes(function: Callable[..., Result], *, as_members: bool = False) -> Callable[..., Result]:
    """`vmap` over the last axis, which stays last throughout.

    `vmap` alone moves it to the front to join arrays, so `jnp.array([...])` or `jnp.roll` in a user's
    function would transpose the whole ensemble. A small function that draws is compiled as one member's program,
    whose loops then wait only for a few neighbours, and so is any function `as_members`.
    """

    def mapped(*args: Array) -> Result:
        staged = stage(function, *(arg[..., 0] for arg in args))
        program = staged.signature.program
        if as_members or suits_members(staged, args[0].shape[-1]):
            return staged.signature.result.unflatten(_as_members(staged.hoisted(), args))
        return staged.signature.result.unflatten(_on_whole_arrays(program, staged.constants, args))

    return mapped


def suits_members(function: Staged, count: int) -> bool:
    """Whether the function draws, and the back end can hold all that it works out from its arguments in registers."""
    program = function.signature.program
    types = [program.types[slot] for slot, degree in _degrees(program).items() if degree]
    return fills_lanes(count) and any(is_key(x.dtype) for x in types) and all(is_small(x.shape) for x in types)


def _degrees(program: Program) -> dict[int, int]:
    return degrees(program, dict.fromkeys(program.inputs, AFFINE))


def _as_members(function: Staged, args: Sequence[Array]) -> list[Array]:
    program = function.signature.program
    shared, with_shared = partition(function.constants, [isinstance(x, Array) for x in function.constants])
    count = len(shared)

    def one(*values: Array) -> list[Array]:
        return program.run(program.typed(program.constants, with_shared(values[:count])), values[count:])

    def whole(*values: Array) -> list[Array]:
        return _on_whole_arrays(program, with_shared(values[:count]), values[count:])

    return each_member(one, whole, shared, args)


def _on_whole_arrays(program: Program, constants: Sequence[AnyArray], args: Sequence[Array]) -> list[Array]:
    count = args[0].shape[-1]
    varies = _degrees(program)

    def widened(slots: Sequence[int], values: Sequence[Array]) -> list[Array]:
        pairs = zip(slots, values, strict=True)
        return [x if varies[i] else jnp.broadcast_to(x[..., None], (*x.shape, count)) for i, x in pairs]

    def apply(op: Op, *values: Array) -> list[Array]:
        if not any(varies[i] for i in op.inputs):
            return op(*values)
        if op.primitive.name in ("concatenate", "stack"):
            return op(*widened(op.inputs, values))
        outputs = jax.vmap(op.__call__, [-1 if varies[i] else None for i in op.inputs], -1)(*values)
        return [x if varies[i] else x[..., 0] for i, x in zip(op.outputs, outputs, strict=True)]

    return widened(program.outputs, program.run(program.typed(program.constants, constants), args, apply))
