"""The loops that move an array from one form to another, and the scratch memory that they use."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dynx.native.arrays import TILE, Array, Buffer, Filled, Place, Shape, Small, Tape, View, is_small
from dynx.native.code import Code
from dynx.native.memory import Arena
from dynx.native.scalars import Scalar, join_lanes, minimum

# A row up to this long is one vector, which LLVM splits into registers. A longer one goes in pieces.
_WHOLE_ROW = 16
_PIECE = 8


def pieces(length: int, whole: int = _WHOLE_ROW, piece: int = _PIECE) -> list[tuple[int, int, int]]:
    """A row cut into runs of equal pieces: each run's first index, number of pieces and piece's length."""
    if length <= whole:
        return [(0, 1, length)]
    count, rest = divmod(length, piece)
    runs = [(0, count, piece)]
    if rest > 0:
        runs.append((count * piece, 1, rest))
    return runs


def vector_axis(shape: Shape) -> int:
    """The last axis that has more than one entry."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=0)


class Workspace:
    """The code being written and its scratch memory, with the means to move arrays between forms.

    Attributes:
        lanes: For how many members the program runs side by side.
        rules, expansions: Those that then take the place of the usual ones.
    """

    lanes = 1
    rules: Mapping[str, Callable[..., Sequence[Array]]] = {}
    expansions: Mapping[str, Callable[..., object]] = {}

    def __init__(self, code: Code, scratch: Scalar) -> None:
        self.code = code
        self.arena = Arena()
        self._scratch = scratch

    def allocate(self, shape: Shape, dtype: np.dtype, floor: int = 0) -> Buffer:
        """A buffer with nothing in it yet."""
        block = self.arena.allocate(math.prod(shape) * dtype.itemsize, floor)
        return Buffer.dense(shape, dtype, self._scratch, block.start, block)

    def constant(self, value: np.ndarray) -> Array:
        """A known array."""
        if is_small(value.shape):
            return Small.of([self.code.constant(x, value.dtype) for x in value.flat], value.shape, value.dtype)
        return Buffer.dense(value.shape, value.dtype, self.code.table(value.tobytes()))

    def places(self, shape: Shape) -> Iterator[Place]:
        """Each index of a small array."""
        return (Place(list(map(self.code.constant, index))) for index in np.ndindex(shape))

    def nest(
        self, counts: Sequence[int], step: Callable[[list[Scalar], list[Scalar]], Sequence[Scalar]], *start: Scalar
    ) -> list[Scalar]:
        """Nested loops: `state = step(index, state)` for each index."""
        if not counts:
            return list(step([], list(start)))

        def inner(i: Scalar, state: list[Scalar]) -> list[Scalar]:
            return self.nest(counts[1:], lambda index, state: step([i, *index], state), *state)

        return self.code.repeat(counts[0], inner, start)

    def loops(self, counts: Sequence[int], visit: Callable[[list[Scalar]], None]) -> None:
        """Nested loops that carry nothing."""

        def step(index: list[Scalar], _: list[Scalar]) -> list[Scalar]:
            visit(index)
            return []

        self.nest(counts, step)

    def for_each(self, shape: Shape, visit: Callable[[Place], None], *, is_flat: bool = False) -> None:
        """Loop over all places, a vector at a time."""
        shape = (math.prod(shape),) if is_flat else shape
        axis = vector_axis(shape)

        def piece(outer: list[Scalar], first: int, lanes: int, number: list[Scalar]) -> None:
            index = [*outer, number[0] * lanes + first, *[self.code.constant(0)] * len(shape)]
            visit(Place(index[: len(shape)], axis, lanes, is_flat))

        def along_row(outer: list[Scalar]) -> None:
            for first, count, lanes in pieces(shape[axis] if shape else 1):
                self.loops([count], functools.partial(piece, outer, first, lanes))

        self.loops(shape[:axis], along_row)

    def call(self, routine: Callable[..., None], *buffers: Buffer) -> None:
        """`routine(space, *buffers)`, which takes no scratch memory, as a function for all buffers of these layouts."""

        def write(code: Code) -> None:
            own = [replace(x, pointer=pointer, offset=0) for x, pointer in zip(buffers, code.arguments, strict=True)]
            routine(Workspace(code, code.arguments[0]), *own)

        layouts = [(buffer.shape, buffer.dtype, buffer.strides) for buffer in buffers]
        self.code.call((routine, *layouts), write, *(buffer.address for buffer in buffers))

    def write(self, target: Buffer, array: Array) -> None:
        """Put `array` in `target`."""
        if isinstance(array, Filled) and array.entry is self.code.blank(array.dtype):
            return
        if isinstance(array, Small) and not array.copy:
            for place in self.places(array.shape):
                target.put(place, array.at(place))
        elif isinstance(array, Tape):
            self.loops(array.shape[:1], lambda index: self.write(target.row(*index), array.row(index[0], {})))
        elif math.prod(array.shape):
            source = array.copy if isinstance(array, Small) and array.copy else array
            if isinstance(source, Buffer):
                self.call(_transpose if source.is_transposed and not target.is_transposed else _copy, target, source)
            else:
                _copy(self, target, source)

    def copied(self, array: Array) -> Buffer:
        """`array` in a new, dense buffer."""
        target = self.allocate(array.shape, array.dtype)
        self.write(target, array)
        return target

    def in_memory(self, array: Array) -> Buffer:
        """`array` in a buffer, which must not be changed."""
        if isinstance(array, Small) and array.copy:
            return array.copy
        if isinstance(array, Small) and array.is_constant and array.entries.size:
            data = np.array([entry.value for entry in array.entries.flat], array.dtype).tobytes()
            return Buffer.dense(array.shape, array.dtype, self.code.table(data))
        return array if isinstance(array, Buffer) else self.copied(array)

    def owned(self, array: Array) -> Buffer:
        """`array` in a dense buffer that may be changed: its own, if nothing else will read that."""
        if isinstance(array, Buffer) and array.is_dense and array.owners and array.pointer is self._scratch:
            return self.copied(array) if any(block.readers for block in array.owners) else array
        return self.copied(array)

    def scalars(self, array: Array) -> Small:
        """`array`, which is small, as scalars."""
        if isinstance(array, Small):
            return array
        if isinstance(array, Tape):
            rows = [array.row(self.code.constant(i), {}).entries for i in range(array.shape[0])]
            return Small.of([entry for row in rows for entry in row.flat], array.shape, array.dtype)
        small = Small.of([array.at(place) for place in self.places(array.shape)], array.shape, array.dtype)
        # A copy that is part of a larger array would keep that one from being changed in place.
        size = small.entries.size * array.dtype.itemsize
        if isinstance(array, Buffer) and all(block.end - block.start < 2 * size for block in array.owners):
            small.copy = array
        return small

    def view(self, array: Array, function: View) -> Array:
        """`function(array)`, for a NumPy function that returns a view."""
        if isinstance(array, Filled):
            return replace(array, shape=function(np.broadcast_to(np.uint8(0), array.shape)).shape)
        if isinstance(array, Small):
            entries = function(array.entries)
            if is_small(entries.shape):
                return Small(entries.shape, array.dtype, entries, array.copy and array.copy.view(function))
            if len(set(array.entries.flat)) == 1:
                return Filled(entries.shape, array.dtype, array.entries.flat[0])
        return self.in_memory(array).view(function)

    def reshape(self, array: Array, shape: Shape) -> Array:
        """`array` in another shape, copied only if its strides do not allow that."""
        if isinstance(array, Small) and is_small(shape):
            copy = array.copy if array.copy and array.copy.is_dense else None
            entries = array.entries.reshape(shape)
            return Small(shape, array.dtype, entries, copy and copy.view(lambda x: x.reshape(shape, copy=False)))
        array = array if isinstance(array, Filled) else self.in_memory(array)
        try:
            return self.view(array, lambda x: x.reshape(shape, copy=False))
        except ValueError:
            return self.reshape(self.copied(array), shape)

    def broadcast(self, array: Array, shape: Shape) -> Array:
        """`array`, repeated as NumPy would to fill `shape`."""
        return array if array.shape == shape else self.view(array, lambda x: np.broadcast_to(x, shape))


def _copy(space: Workspace, target: Buffer, source: Array) -> None:
    is_flat = target.is_dense and source.is_dense
    space.for_each(source.shape, lambda place: target.put(place, source.at(place)), is_flat=is_flat)


def _transpose(space: Workspace, target: Buffer, source: Buffer) -> None:
    """Copy a transposed buffer. The last tiles overlap the ones before them, so that all are whole."""
    *batch, height, width = source.shape

    def tile(index: list[Scalar]) -> None:
        *outer, down, across = index
        top, left = minimum(down * TILE, height - TILE), minimum(across * TILE, width - TILE)
        start, end = (buffer.starting_at([*outer, top, left]) for buffer in (source, target))
        zeros = [top.like(0)] * len(outer)
        steps = list(map(top.like, range(TILE)))
        columns = [start.at(Place([*zeros, steps[0], j], len(batch), TILE)) for j in steps]
        for i in range(TILE):
            row = join_lanes([column.lane(i) for column in columns])
            end.put(Place([*zeros, steps[i], steps[0]], len(batch) + 1, TILE), row)

    space.loops([*batch, math.ceil(height / TILE), math.ceil(width / TILE)], tile)
