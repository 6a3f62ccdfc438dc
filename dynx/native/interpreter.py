"""Walk a JAX program and write its code: each equation by its rule, and the loops and branches here."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from dynx.native import elementwise, shapes, sums
from dynx.native.arrays import Array, Buffer, Column, Filled, Formula, Place, Small, Tape, is_small
from dynx.native.expansions import EXPANSIONS
from dynx.native.rules import ArrayType, Call, Rule
from dynx.native.scalars import BOOL, BYTE, INDEX, Scalar, convert, select, strict_product
from dynx.native.workspace import Workspace
from dynx.staging.jaxprs import AnyJaxpr, constants_of, scan_operands, unwrapped

# The primitives that only call a program, and the parameter that holds it.
CALLS = dict.fromkeys(("jit", "remat2", "native_call"), "jaxpr") | {
    "custom_vmap_call": "call",
    "double_call": "program",
}
CALLS |= dict.fromkeys(("closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_COLUMN_BYTES = 8


def run(
    space: Workspace, program: AnyJaxpr, arguments: Sequence[Array], homes: Mapping[int, Buffer] = {}
) -> list[Array]:
    """The program's results. Memory is freed, or changed in place, once its last reader is done.

    `homes` has, by their numbers, where some results are to go. Working them out there saves a copy.
    """
    jaxpr: Any = unwrapped(program)
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    uses = Counter(atom for atom in atoms if isinstance(atom, Var))
    values = {}
    home_of = {jaxpr.outvars[i]: home for i, home in homes.items() if isinstance(jaxpr.outvars[i], Var)}

    def bind(variables: Sequence[Var], arrays: Sequence[Array]) -> None:
        for var, array in zip(variables, arrays, strict=True):
            if var in home_of and isinstance(array, Formula):
                space.write(home_of[var], array)
                array = home_of[var]
            if uses[var]:
                values[var] = _settled(space, array, is_shared=uses[var] > 1)
                _count_reader(values[var], +1)

    def take(atom: Var | Literal) -> Array:
        if isinstance(atom, Literal):
            return _constant(space, atom, atom.val)
        uses[atom] -= 1
        if not uses[atom]:
            _count_reader(values[atom], -1)
        return values[atom] if uses[atom] else values.pop(atom)

    constants = zip(jaxpr.constvars, constants_of(program), strict=True)
    bind([*jaxpr.constvars, *jaxpr.invars], [*(_constant(space, *pair) for pair in constants), *arguments])
    for eqn in jaxpr.eqns:
        bind(eqn.outvars, _equation(space, eqn, list(map(take, eqn.invars))))
    return list(map(take, jaxpr.outvars))


def _constant(space: Workspace, atom: Var | Literal, value: ArrayLike) -> Array:
    return space.constant(np.asarray(value, ArrayType.of(atom).dtype))


def _count_reader(array: Array, change: int) -> None:
    for block in array.blocks:
        block.readers += change


@contextlib.contextmanager
def _kept(arrays: Sequence[Array]) -> Iterator[None]:
    """Within it, these arrays are not changed in place."""
    for array in arrays:
        _count_reader(array, +1)
    yield
    for array in arrays:
        _count_reader(array, -1)


def _settled(space: Workspace, array: Array, *, is_shared: bool) -> Array:
    """A small array as scalars, and a formula that would be worked out more than once in memory."""
    if is_small(array.shape) and not isinstance(array, Tape):
        return space.scalars(array)
    return space.copied(array) if is_shared and isinstance(array, Formula) else array


def _plain(space: Workspace, array: Array) -> Array:
    """`array` in the form that its size calls for. What a loop stacked is left as it is until a rule needs it."""
    if is_small(array.shape):
        return space.scalars(array)
    return space.in_memory(array) if isinstance(array, Tape | Small) else array


def _equation(space: Workspace, eqn: JaxprEqn, arrays: list[Array]) -> Sequence[Array]:
    name = eqn.primitive.name
    results = list(map(ArrayType.of, eqn.outvars))
    if name in CALLS:
        return run(space, eqn.params[CALLS[name]], arrays)
    call = Call(space, arrays if name == "scan" else [_plain(space, x) for x in arrays], eqn.params, results)
    if name in EXPANSIONS:
        types = tuple(map(ArrayType.of, eqn.invars))
        return run(
            space,
            _expansion(space.expansions.get(name, EXPANSIONS[name]), types, tuple(eqn.params.items())),
            call.arrays,
        )
    if name in RULES:
        return space.rules.get(name, RULES[name])(call)
    function = elementwise.FUNCTIONS[name]
    if name in elementwise.LONG:
        return [elementwise.apply_in_lanes(space, function, call.arrays[0])]
    if name == "mul" and any(isinstance(x, Literal) and not np.ndim(x.val) and x.val == 0 for x in eqn.invars):
        function = strict_product  # `0 * x` is written to pass on a NaN
    settings = {key: eqn.params[key] for key in elementwise.PARAMETERS if key in eqn.params}
    return [elementwise.apply(space, functools.partial(function, **settings), call.arrays, call.dtype)]


@functools.lru_cache(maxsize=256)
def _expansion(
    expand: Callable[..., object], types: tuple[ArrayType, ...], params: tuple[tuple[str, object], ...]
) -> ClosedJaxpr:
    function = functools.partial(expand, **dict(params))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*type) for type in types))


class _State:
    """What a loop carries: scalars for the small arrays, and a buffer of its own for each large one."""

    def __init__(self, space: Workspace, start: Sequence[Array]) -> None:
        self.space = space
        self.types = [ArrayType(array.shape, array.dtype) for array in start]
        self.start = flatten(space, start)
        self.buffers: dict[int, Buffer] = {}
        for i, array in enumerate(start):
            if not is_small(array.shape):
                with _kept([*start[i + 1 :], *self.buffers.values()]):
                    self.buffers[i] = space.owned(array)

    def read(self, scalars: Sequence[Scalar]) -> list[Array]:
        """The arrays, given the scalars."""
        rest = iter(scalars)
        return [self.buffers.get(i) or next_small(rest, type) for i, type in enumerate(self.types)]

    def write(self, arrays: Sequence[Array]) -> list[Scalar]:
        """Make these the arrays of the next step, and give their scalars."""
        scalars = flatten(self.space, arrays)
        changed = {}
        for i, buffer in self.buffers.items():
            if arrays[i] is not buffer:
                is_safe = not any(self._is_overwritten(part) for part in _leaves(arrays[i]) if part is not buffer)
                changed[i] = arrays[i] if is_safe else self.space.copied(arrays[i])
        for i, array in changed.items():
            self.space.write(self.buffers[i], array)
        return scalars

    def _is_overwritten(self, array: Array) -> bool:
        return any(array.blocks & buffer.blocks for buffer in self.buffers.values())


def _leaves(array: Array) -> list[Array]:
    return [leaf for part in array.operands for leaf in _leaves(part)] if isinstance(array, Formula) else [array]


def flatten(space: Workspace, arrays: Sequence[Array]) -> list[Scalar]:
    """The entries of those arrays that are small."""
    return [entry for array in arrays if is_small(array.shape) for entry in space.scalars(array).entries.flat]


def next_small(scalars: Iterator[Scalar], type: ArrayType) -> Small:
    """The array of the next of `scalars`."""
    return Small.of([next(scalars) for _ in np.ndindex(type.shape)], *type)


def _invariant(space: Workspace, array: Array) -> Array:
    """An array that each step of a loop reads, worked out before it."""
    return space.copied(array) if isinstance(array, Formula) else array


def row_of(space: Workspace, array: Array, i: Scalar, loaded: dict[Column, Scalar]) -> Array:
    """`array[i]`. `loaded` has the columns of tapes that were already read in this row."""
    if isinstance(array, Tape):
        return array.row(i, loaded)
    if isinstance(array, Filled):
        return Filled(array.shape[1:], array.dtype, array.entry)
    if isinstance(array, Small):
        return Small.of(
            [array.at(Place([i, *at.index])) for at in space.places(array.shape[1:])], array.shape[1:], array.dtype
        )
    return space.in_memory(array).row(i)


def _scan(call: Call) -> list[Array]:
    space = call.space
    body = call["jaxpr"]
    length = call["length"]
    constants, start, stacked = scan_operands(call.params, call.arrays)
    constants = [_invariant(space, array) for array in constants]
    carried = len(start)
    is_unrolled = call["unroll"] == 0 or max(call["unroll"], 1) >= length
    readable = Tape | Filled | (Small if is_unrolled or space.lanes > 1 else Buffer)
    stacked = [array if isinstance(array, readable) else space.in_memory(array) for array in stacked]

    types = call.results[carried:]
    stacks: dict[int, Array] = {}
    buffers = {k: space.allocate(*type) for k, type in enumerate(types) if not is_small(type.shape[1:])}

    def step(state: Sequence[Array], count: Scalar) -> tuple[list[Array], dict[int, Small], Scalar]:
        """The next state, the small rows by their numbers, and their index. The large rows are written."""
        i = length - 1 - count if call["reverse"] else count
        loaded: dict[Column, Scalar] = {}
        homes = {carried + k: buffer.row(i) for k, buffer in buffers.items()}
        results = run(space, body, [*constants, *state, *(row_of(space, array, i, loaded) for array in stacked)], homes)
        for k, home in homes.items():
            if results[k] is not home:
                space.write(home, results[k])
        return results[:carried], {k: space.scalars(x) for k, x in enumerate(results[carried:]) if k not in buffers}, i

    def record(count: Scalar, scalars: list[Scalar]) -> list[Scalar]:
        first_block = len(space.arena.ends)
        arrays, rows, i = step(state.read(scalars), count)
        varying = {x: None for row in rows.values() for x in row.entries.flat if x.depth == space.code.depth}
        # The tape's size is known only now, so it must lie beyond all that a step uses.
        floor = max(space.arena.ends[first_block:], default=0)
        tape = space.allocate((length, _COLUMN_BYTES * len(varying)), BYTE, floor)
        here = tape.row(i)
        offsets = dict(zip(varying, itertools.count(0, _COLUMN_BYTES)))
        columns = {
            x: Column(at, space.code.store_if_loaded(here.pointer, here.offset + at, x)) for x, at in offsets.items()
        }
        stacks.update(
            {k: Tape(*types[k], [columns.get(x, x) for x in row.entries.flat], tape) for k, row in rows.items()}
        )
        return state.write(arrays)

    with _kept([*constants, *stacked, *buffers.values()]):
        if is_unrolled:
            # Small rows stay scalars, however many they are, so that the backward pass knows their zeros.
            entries = {k: np.empty(type.shape, object) for k, type in enumerate(types) if k not in buffers}
            for count in range(length):
                start, rows, i = step([_invariant(space, array) for array in start], space.code.constant(count))
                for k, row in rows.items():
                    entries[k][int(i), ...] = row.entries
            stacks = {k: Small(*types[k], own) for k, own in entries.items()}
        else:
            state = _State(space, start)
            start = state.read(space.code.repeat(length, record, state.start))
    return [*start, *((stacks | buffers)[k] for k in range(len(types)))]


def _while(call: Call) -> list[Array]:
    space = call.space
    tested = call["cond_nconsts"]
    fixed = call["cond_nconsts"] + call["body_nconsts"]
    constants = [_invariant(space, array) for array in call.arrays[:fixed]]

    def flags(arrays: list[Array]) -> Array:
        with _kept(arrays):
            return run(space, call["cond_jaxpr"], [*constants[:tested], *arrays])[0]

    def running(scalars: list[Scalar]) -> Scalar:
        each = _plain(space, flags(state.read(scalars)))
        any_of = sums.reduce(space, each, range(len(each.shape)), Scalar.__or__, space.code.constant(False, BOOL))
        return space.scalars(any_of).entries.item()

    def step(scalars: list[Scalar]) -> list[Scalar]:
        old = state.read(scalars)
        if not call["cond_jaxpr"].out_avals[0].ndim:
            return state.write(run(space, call["body_jaxpr"], [*constants[tested:], *old]))
        # Under `vmap` each member has its own flag, and one that is done stays as it is.
        each = _plain(space, flags(old))
        with _kept(old):
            new = run(space, call["body_jaxpr"], [*constants[tested:], *old])
        return state.write([where(space, each, _plain(space, a), b) for a, b in zip(new, old, strict=True)])

    with _kept(constants):
        state = _State(space, call.arrays[fixed:])
        return state.read(space.code.loop(state.start, running, step))


def where(space: Workspace, flags: Array, if_true: Array, if_false: Array) -> Array:
    """A choice by `flags`, which have the leading axes."""
    flags = space.reshape(flags, flags.shape + (1,) * (len(if_true.shape) - len(flags.shape)))
    return elementwise.apply(space, select, [flags, if_true, if_false], if_true.dtype)


def _cond(call: Call) -> list[Array]:
    space = call.space
    index = call.space.scalars(call.arrays[0]).entries.item()
    operands = call.arrays[1:]
    if index.value is not None:
        return run(space, call["branches"][int(index.value)], operands)
    buffers: list[list[Buffer]] = []

    def branch(program: AnyJaxpr) -> list[Scalar]:
        """The small results' scalars, then the large ones' addresses."""
        results = run(space, program, operands)
        large = [array for array in results if not is_small(array.shape)]
        buffers.append([x if isinstance(x, Buffer) and x.is_dense else space.copied(x) for x in large])
        return [*flatten(space, results), *(buffer.address for buffer in buffers[-1])]

    with _kept(operands):
        joined = space.code.switch(convert(index, INDEX), [functools.partial(branch, b) for b in call["branches"]])
    first_address = len(joined) - len(buffers[0])
    scalars, large = iter(joined), iter(zip(joined[first_address:], *buffers, strict=True))

    def result(type: ArrayType) -> Array:
        if is_small(type.shape):
            return next_small(scalars, type)
        address, *options = next(large)
        return Buffer.dense(*type, address, 0, *(block for option in options for block in option.blocks))

    return list(map(result, call.results))


def _platform_index(call: Call) -> list[Array]:
    """The CPU's branch of `lax.platform_dependent`, which `jnp.diagonal` calls."""
    index = next(i for i, names in enumerate(call["platforms"]) if names is None or "cpu" in names)
    return [call.space.constant(np.asarray(index, call.dtype))]


def _linear_solve(call: Call) -> list[Array]:
    counts = call["const_lengths"]
    first = counts.matvec + counts.vecmat
    arguments = [*call.arrays[first : first + counts.solve], *call.arrays[sum(counts) :]]
    return run(call.space, call["jaxprs"].solve, arguments)


RULES: dict[str, Rule] = shapes.RULES | sums.RULES
RULES |= {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "platform_index": _platform_index,
}
