"""Run a program of one member, such as a particle, for many: a member in each vector lane, and on all cores.

Each scalar of the program becomes a vector, so a member's whole step stays in registers. Loops and branches run
for as long as some lane needs them, under a mask, as in Pharr and Mark (2012), "ispc: a SPMD compiler for
high-performance CPU programming". A member's result does not depend on its lane or its thread.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from jax.extend.core import Var

from dynx.native import interpreter, sums, threads
from dynx.native.arrays import Array, Buffer, Filled, Formula, Place, Shape, Small, is_small
from dynx.native.code import Code, TooLargeError
from dynx.native.expansions import IN_LANES
from dynx.native.interpreter import flatten, next_small
from dynx.native.rules import ArrayType, Call
from dynx.native.scalars import (
    BOOL,
    INDEX,
    POINTER,
    NotInLanesError,
    Scalar,
    any_lane,
    compare,
    convert,
    minimum,
    select,
)
from dynx.native.shapes import clamped
from dynx.native.workspace import Workspace
from dynx.staging.jaxprs import AnyJaxpr, scan_operands, unwrapped

# Each value fills this many registers, whose work the processor overlaps.
_REGISTERS = 2
# A thread takes this many vectors at a time.
_VECTORS_PER_TASK = 4
# A longer program takes more time to compile in lanes than it saves.
_MOST_INSTRUCTIONS = 40_000
_POINTER_BYTES = 8
# Otherwise each register that is put on the stack lies across two cache lines.
_ALIGNED_STACK = 'alignstack(64) "stackrealign"'


class _Lanes(Workspace):
    """A workspace with no memory, which threads would have to share. Only the lanes that are `active` count."""

    def __init__(self, code: Code, lanes: int) -> None:
        super().__init__(code, code.arguments[0])
        self.lanes = lanes
        self.rules = _RULES
        self.expansions = IN_LANES
        self.active = code.constant(True, BOOL)

    def allocate(self, shape: Shape, dtype: np.dtype, floor: int = 0) -> Buffer:
        if math.prod(shape):
            raise NotInLanesError
        return super().allocate(shape, dtype)

    @contextlib.contextmanager
    def only(self, active: Scalar) -> Iterator[None]:
        """Within it, the other lanes may hold anything, and so must not keep a loop running."""
        outer, self.active = self.active, active
        yield
        self.active = outer

    def spread(self, arrays: Sequence[Array], flags: Sequence[bool]) -> list[Array]:
        """The arrays, with a vector for each entry of those that are flagged."""
        if not all(is_small(array.shape) for array in arrays):
            raise NotInLanesError
        return [
            Small.of([x.spread(self.lanes if flag else 1) for x in flatten(self, [array])], array.shape, array.dtype)
            for array, flag in zip(arrays, flags, strict=True)
        ]


def _varies(array: Array) -> bool:
    """Whether it may differ between lanes."""
    if isinstance(array, Formula):
        return any(map(_varies, array.operands))
    if isinstance(array, Filled):
        return array.entry.lanes > 1
    return isinstance(array, Small) and any(entry.lanes > 1 for entry in array.entries.flat)


def _varying_results(program: AnyJaxpr, flags: Sequence[bool]) -> list[bool]:
    """Which results may differ between lanes, if the flagged arguments do."""
    jaxpr: Any = unwrapped(program)
    varying = {var for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}
    for eqn in jaxpr.eqns:
        own = [isinstance(atom, Var) and atom in varying for atom in eqn.invars]
        inner = interpreter.CALLS.get(eqn.primitive.name)
        results = _varying_results(eqn.params[inner], own) if inner else [any(own)] * len(eqn.outvars)
        varying.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
    return [isinstance(atom, Var) and atom in varying for atom in jaxpr.outvars]


def _varying_state(body: AnyJaxpr, before: Sequence[Array], start: Sequence[Array], *after: Array) -> list[bool]:
    """Which parts of a loop's state come to differ between lanes. Its body also takes arrays before and after them."""
    flags = list(map(_varies, start))
    while True:
        results = _varying_results(body, [*map(_varies, before), *flags, *map(_varies, after)])
        widened = [old or new for old, new in zip(flags, results, strict=False)]
        if widened == flags:
            return flags
        flags = widened


def _arrays(scalars: Iterator[Scalar], types: Sequence[ArrayType]) -> list[Array]:
    return [next_small(scalars, type) for type in types]


def _while(call: Call) -> list[Array]:
    """A lane's result is kept when its test fails. Its state runs on, so a counter stays one scalar for all lanes."""
    space = cast(_Lanes, call.space)
    test, body = call["cond_jaxpr"], call["body_jaxpr"]
    tested, fixed = call["cond_nconsts"], call["cond_nconsts"] + call["body_nconsts"]
    of_test, of_body, start = call.arrays[:tested], call.arrays[tested:fixed], call.arrays[fixed:]
    flags = _varying_state(body, of_body, start)
    test_type = ArrayType(test.out_avals[0].shape, BOOL)
    everywhere = [True] * len(start)
    if not any(_varying_results(test, [*map(_varies, of_test), *flags])):
        arrays = [*call.arrays[:fixed], *space.spread(start, flags)]
        return list(interpreter.RULES["while"](Call(space, arrays, call.params, call.results)))

    def going_on(state: Sequence[Array], so_far: Sequence[Scalar]) -> list[Scalar]:
        passed = flatten(space, interpreter.run(space, test, [*of_test, *state]))
        return [(a & b).spread(space.lanes) for a, b in zip(so_far, passed, strict=True)]

    # Under `vmap` a lane holds several members, each with a flag. One that is done must not go on changing.
    count = math.prod(test_type.shape)
    start = space.spread(start, everywhere if test_type.shape else flags)

    def step(scalars: list[Scalar]) -> list[Scalar]:
        rest = iter(scalars)
        active, state, kept = next_small(rest, test_type), _arrays(rest, call.results), _arrays(rest, call.results)
        with space.only(functools.reduce(Scalar.__or__, scalars[:count])):
            state = interpreter.run(space, body, [*of_body, *state])
            kept = [interpreter.where(space, active, new, old) for new, old in zip(state, kept, strict=True)]
            state = kept if test_type.shape else state
            return [*going_on(state, scalars[:count]), *flatten(space, [*state, *kept])]

    def running(scalars: list[Scalar]) -> Scalar:
        return any_lane(functools.reduce(Scalar.__or__, scalars[:count]))

    first = [*going_on(start, [space.active] * count), *flatten(space, [*start, *space.spread(start, everywhere)])]
    last = iter(space.code.loop(first, running, step)[count:])
    return _arrays(last, [*call.results, *call.results])[len(start) :]


def _scan(call: Call) -> list[Array]:
    space = cast(_Lanes, call.space)
    constants, start, stacked = scan_operands(call.params, call.arrays)
    flags = _varying_state(call["jaxpr"], constants, start, *stacked)
    outputs = call.results[len(start) :]
    if not all(is_small(type.shape) for type in outputs):
        raise NotInLanesError
    arrays = [*constants, *space.spread(start, flags), *stacked]
    if not outputs or call["length"] <= 1 or call["unroll"] != 1:
        params = {**call.params, "unroll": 0} if outputs else call.params
        return list(interpreter.RULES["scan"](Call(space, arrays, params, call.results)))

    # With no memory for a tape, the rows that it stacks are part of its state.
    def step(count: Scalar, scalars: list[Scalar]) -> list[Scalar]:
        i = call["length"] - 1 - count if call["reverse"] else count
        state = _arrays(iter(scalars), call.results)
        rows = [interpreter.row_of(space, array, i, {}) for array in stacked]
        results = interpreter.run(space, call["jaxpr"], [*constants, *state[: len(start)], *rows])
        stacks = [
            _updated(space, x, row, [i]) for x, row in zip(state[len(start) :], results[len(start) :], strict=True)
        ]
        return flatten(space, [*results[: len(start)], *stacks])

    stacked_flags = _varying_results(call["jaxpr"], list(map(_varies, arrays)))[len(start) :]
    first = flatten(space, space.spread([*start, *_zeros(space, outputs)], flags + stacked_flags))
    return _arrays(iter(space.code.repeat(call["length"], step, first)), call.results)


def _zeros(space: Workspace, types: Sequence[ArrayType]) -> list[Array]:
    return [Filled(*type, space.code.constant(0, type.dtype)) for type in types]


def _cond(call: Call) -> list[Array]:
    space = cast(_Lanes, call.space)
    code = space.code
    (index,), operands = flatten(space, call.arrays[:1]), call.arrays[1:]

    def run(branch: AnyJaxpr, flags: Sequence[bool]) -> list[Scalar]:
        return flatten(space, space.spread(interpreter.run(space, branch, operands), flags))

    if index.lanes == 1:
        by_branch = [_varying_results(branch, list(map(_varies, operands))) for branch in call["branches"]]
        flags = list(map(any, zip(*by_branch, strict=True)))
        branches = [functools.partial(run, branch, flags) for branch in call["branches"]]
        return _arrays(iter(code.switch(convert(index, INDEX), branches)), call.results)

    everywhere = [True] * len(call.results)

    def merged(branch: AnyJaxpr, takes: Scalar, others: list[Scalar]) -> list[Scalar]:
        with space.only(takes):
            own = run(branch, everywhere)
        return [select(takes, new, old).spread(space.lanes) for new, old in zip(own, others, strict=True)]

    results = flatten(space, space.spread(_zeros(space, call.results), everywhere))
    for number, branch in enumerate(call["branches"]):
        takes = compare("eq", index, number) & space.active
        options: list[Callable[[], list[Scalar]]] = [results.copy, functools.partial(merged, branch, takes, results)]
        results = code.switch(convert(any_lane(takes), INDEX), options)
    return _arrays(iter(results), call.results)


def _corner(call: Call, starts: Sequence[Array], sizes: Shape) -> list[Scalar]:
    rooms = np.subtract(call.arrays[0].shape, sizes).tolist()
    return list(map(clamped, flatten(call.space, starts), rooms))


def _dynamic_slice(call: Call) -> Sequence[Array]:
    array, *starts = call.arrays
    if not is_small(call.shape) or not (isinstance(array, Small) or any(map(_varies, starts))):
        return interpreter.RULES["dynamic_slice"](call)
    array = array if isinstance(array, Small) else call.space.in_memory(array)
    corner = _corner(call, starts, call.shape)
    entries = [array.at(Place(list(map(Scalar.__add__, corner, at.index)))) for at in call.space.places(call.shape)]
    return [Small.of(entries, call.shape, call.dtype)]


def _updated(space: Workspace, array: Array, window: Array, corner: Sequence[Scalar]) -> Small:
    """`array` with `window` from `corner` on. If that has fewer axes than the array, the window is one row."""
    if not is_small(array.shape):
        raise NotInLanesError
    result = Small(array.shape, array.dtype, space.scalars(array).entries.copy())
    is_row = len(window.shape) < len(array.shape)
    for place, entry in zip(space.places(window.shape), flatten(space, [window]), strict=True):
        result.put(Place([*corner, *place.index] if is_row else list(map(Scalar.__add__, corner, place.index))), entry)
    return result


def _dynamic_update_slice(call: Call) -> list[Array]:
    array, window, *starts = call.arrays
    return [_updated(call.space, array, window, _corner(call, starts, window.shape))]


_RULES = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}


def lane_count() -> int:
    """How many members run side by side."""
    return _REGISTERS * sums.register_lanes()


def _task(code: Code, program: AnyJaxpr, shared: Sequence[Array], buffers: Sequence[Buffer], outputs: int) -> None:
    """Write one task. The table in its first argument has the addresses of `buffers`.

    Those are the shared arrays in memory, then the members' arguments, then as many results as `outputs`.
    """
    space = _Lanes(code, lane_count())
    table, task = code.arguments
    own = [replace(x, pointer=code.load(table, _POINTER_BYTES * i, POINTER), offset=0) for i, x in enumerate(buffers)]
    arguments, results = own[len(shared) : len(own) - outputs], own[len(own) - outputs :]
    count = results[0].shape[-1]

    def inside(outside: Array, buffer: Buffer) -> Array:
        """A small array is loaded once, and its known entries stay known."""
        if not isinstance(outside, Small):
            return buffer
        pairs = zip(space.places(outside.shape), outside.entries.flat, strict=True)
        entries = [buffer.at(at) if x.value is None else code.constant(x.value, x.dtype) for at, x in pairs]
        return Small.of(entries, outside.shape, outside.dtype)

    constants = list(map(inside, shared, own))

    def vector(state: list[Scalar]) -> list[Scalar]:
        # The last vector overlaps the one before it, and writes the same numbers there.
        first = minimum(state[0], count - space.lanes)

        def places(buffer: Buffer) -> list[Place]:
            return [Place([*at.index, first], len(at.index), space.lanes) for at in space.places(buffer.shape[:-1])]

        members = [Small.of(list(map(x.at, places(x))), x.shape[:-1], x.dtype) for x in arguments]
        for buffer, array in zip(results, interpreter.run(space, program, [*constants, *members]), strict=True):
            for place, entry in zip(places(buffer), flatten(space, [array]), strict=True):
                buffer.put(place, entry)
        return [state[0] + space.lanes]

    size = _VECTORS_PER_TASK * space.lanes
    stop = minimum(task * size + size, count)
    code.loop([task * size], lambda state: compare("lt", state[0], stop), vector)


def _in_lanes(call: Call) -> list[Array]:
    space = call.space
    code = space.code
    program = call["jaxpr"]
    shared = [array for array, aval in zip(call.arrays, program.in_avals, strict=True) if len(array.shape) == aval.ndim]
    if space.lanes > 1 or call.shape[-1] < lane_count():
        raise NotInLanesError
    results = [space.allocate(*type) for type in call.results]
    buffers = [*map(space.in_memory, call.arrays), *results]
    task = Code(2, code, _MOST_INSTRUCTIONS)
    task.arguments[1].dtype = INDEX
    _task(task, program, shared, buffers, len(results))
    table = space.allocate((len(buffers),), INDEX)
    for i, buffer in enumerate(buffers):
        code.store(table.pointer, table.offset + _POINTER_BYTES * i, buffer.address)
    tasks = math.ceil(call.shape[-1] / (_VECTORS_PER_TASK * lane_count()))
    code.declare_as("dynx_share", threads.DECLARATION)
    text = f"call void @dynx_share(ptr {{0}}, ptr @{code.define(task, _ALIGNED_STACK)}, ptr {{1}}, i64 {tasks})"
    code.effect(text, code.arguments[0], table.address)
    return list(results)


def _rule(call: Call) -> list[Array]:
    """The rule of `members.each_member`. A program that needs memory of its own runs on whole arrays instead."""
    with contextlib.suppress(NotInLanesError, TooLargeError):
        return _in_lanes(call)
    return interpreter.run(call.space, call["whole"].program(), call.arrays)


interpreter.RULES["each_member"] = _rule
