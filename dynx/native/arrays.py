"""The forms that an array takes in compiled code.

A small array is a NumPy array of scalars, so reshaping it costs nothing and its zeros are known. A larger
one lies in memory, or is a formula that is worked out inside the loop of whatever reads it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dynx.native.memory import Block
from dynx.native.scalars import Scalar, compare, instruction, join_lanes, llvm_type, select

Shape = tuple[int, ...]
View = Callable[[np.ndarray], np.ndarray]

# Past these sizes vector loops run faster than scalars, and compile sooner.
_MOST_SCALARS = 60
_LONGEST_SCALAR_AXIS = 24
# A few matrices with sides this short do not fill the registers, and so gain nothing from loops.
_FEW_MATRICES = 8
_SHORT_SIDE = 4
# A matrix is transposed in squares of this side, whose rows are registers.
TILE = 4


def is_small(shape: Shape) -> bool:
    """Whether an array of this shape is held as scalars."""
    if not shape or 0 in shape:
        return True
    *others, longest = sorted(shape)
    if longest <= _FEW_MATRICES and math.prod(others) <= _SHORT_SIDE**2 and max(others, default=0) <= _SHORT_SIDE:
        return True
    return math.prod(shape) <= _MOST_SCALARS and longest <= _LONGEST_SCALAR_AXIS


@dataclass(eq=False)
class Place:
    """An index, which covers `lanes` neighbours along `axis`. If `is_flat`, it counts all entries in order."""

    index: Sequence[Scalar]
    axis: int = 0
    lanes: int = 1
    is_flat: bool = False
    known: dict[Array, Scalar] = field(default_factory=dict)

    @property
    def is_known(self) -> bool:
        """Whether the index is constant."""
        return all(i.value is not None for i in self.index)


@dataclass(eq=False)
class Array:
    """What all forms share."""

    shape: Shape
    dtype: np.dtype

    @property
    def blocks(self) -> frozenset[Block]:
        """The scratch memory that it reads."""
        return frozenset()

    @property
    def is_dense(self) -> bool:
        """Whether it can be read at a flat place."""
        return False

    def at(self, place: Place) -> Scalar:
        """Its entries there."""
        raise NotImplementedError


@dataclass(eq=False)
class Small(Array):
    """An array of scalars, and any copy of them that lies in memory."""

    entries: np.ndarray
    copy: Buffer | None = None

    @classmethod
    def of(cls, entries: Sequence[Scalar] | np.ndarray, shape: Shape, dtype: np.dtype) -> Small:
        """The array of these entries, in row-major order."""
        return cls(shape, dtype, np.array(entries, object).reshape(shape))

    @property
    def blocks(self) -> frozenset[Block]:
        return self.copy.blocks if self.copy else frozenset()

    @property
    def is_constant(self) -> bool:
        """Whether every entry is known."""
        return all(entry.value is not None for entry in self.entries.flat)

    def _candidates(self, place: Place) -> Iterator[tuple[Shape, Scalar]]:
        """Each index that a place may be, and whether it is."""
        options = [
            range(size) if i.value is None else [int(i)] for i, size in zip(place.index, self.shape, strict=True)
        ]
        for index in itertools.product(*options):
            yield (
                index,
                functools.reduce(Scalar.__and__, [compare("eq", *x) for x in zip(place.index, index, strict=True)]),
            )

    def at(self, place: Place) -> Scalar:
        if place.is_known:
            return self.entries.item(tuple(map(int, place.index)))
        value = self.entries.flat[0]
        for index, is_there in self._candidates(place):
            value = select(is_there, self.entries[index], value)
        return value

    def put(self, place: Place, value: Scalar) -> None:
        """Change an entry of an array that is under construction."""
        if place.is_known:
            self.entries[tuple(map(int, place.index))] = value
            return
        for index, is_there in self._candidates(place):
            self.entries[index] = select(is_there, value, self.entries[index])


@dataclass(eq=False)
class Filled(Array):
    """One scalar everywhere."""

    entry: Scalar

    @property
    def is_dense(self) -> bool:
        return True

    def at(self, place: Place) -> Scalar:
        return self.entry


@dataclass(eq=False)
class Buffer(Array):
    """Entries in memory, from `offset` bytes after `pointer`. `strides` are in bytes."""

    pointer: Scalar
    offset: int
    strides: Shape
    owners: frozenset[Block] = frozenset()

    @classmethod
    def dense(cls, shape: Shape, dtype: np.dtype, pointer: Scalar, offset: int = 0, *owners: Block) -> Buffer:
        """A buffer in row-major order."""
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, dtype, pointer, offset, strides, frozenset(owners))

    @property
    def blocks(self) -> frozenset[Block]:
        return self.owners

    @property
    def is_dense(self) -> bool:
        dense = Buffer.dense(self.shape, self.dtype, self.pointer).strides
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in memory lie down the columns of its last two axes, which have room for a tile."""
        is_wide = len(self.shape) > 1 and min(self.shape[-2:]) >= TILE
        return is_wide and self.strides[-2] == self.dtype.itemsize != self.strides[-1] and self.strides[-1] != 0

    @property
    def address(self) -> Scalar:
        """Where its first entry is."""
        return self.pointer.code.shifted(self.pointer, self.pointer.code.constant(self.offset))

    def view(self, function: View) -> Buffer:
        """The view that `function` takes of a NumPy array with this layout, whose entries are never read."""
        before = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        after = function(before)
        offset = self.offset + after.ctypes.data - before.ctypes.data
        return replace(self, shape=after.shape, strides=after.strides, offset=offset)

    def starting_at(self, index: Sequence[Scalar]) -> Buffer:
        """The same layout, moved to begin at this index of the leading axes."""
        pointer, offset = self.pointer, self.offset
        for i, stride in zip(index, self.strides, strict=False):
            if i.value is None:
                pointer = pointer.code.shifted(pointer, i * stride)
            else:
                offset += int(i.value) * stride
        return Buffer(self.shape, self.dtype, pointer, offset, self.strides, self.owners)

    def row(self, i: Scalar) -> Buffer:
        """`self[i]`."""
        return replace(self.starting_at([i]), shape=self.shape[1:], strides=self.strides[1:])

    def _locate(self, place: Place) -> tuple[Scalar, int, int]:
        """The pointer and offset of a place, and the stride between its lanes."""
        layout = replace(self, strides=(self.dtype.itemsize,)) if place.is_flat else self
        first = layout.starting_at(place.index)
        return first.pointer, first.offset, layout.strides[place.axis] if place.lanes > 1 else 0

    def at(self, place: Place) -> Scalar:
        code = self.pointer.code
        if (lanes := max((i.lanes for i in place.index), default=1)) > 1:
            return join_lanes([self.at(Place([i.lane(lane) for i in place.index])) for lane in range(lanes)])
        pointer, offset, stride = self._locate(place)
        if stride in (0, self.dtype.itemsize):
            return code.load(pointer, offset, self.dtype, place.lanes if stride else 1)
        return join_lanes([code.load(pointer, offset + lane * stride, self.dtype) for lane in range(place.lanes)])

    def put(self, place: Place, value: Scalar) -> None:
        """Write the entries at a place."""
        code = self.pointer.code
        pointer, offset, stride = self._locate(place)
        if stride == self.dtype.itemsize:
            code.store(pointer, offset, value.spread(place.lanes))
            return
        for lane in range(place.lanes):
            code.store(pointer, offset + lane * stride, value.lane(lane))


@dataclass(eq=False)
class Formula(Array):
    """`function` of the entries of arrays of the same shape, not yet worked out."""

    function: Callable[..., Scalar]
    operands: Sequence[Array]

    def __post_init__(self) -> None:
        self._blocks = frozenset().union(*(operand.blocks for operand in self.operands))
        self._is_dense = all(operand.is_dense for operand in self.operands)
        self.length: int = 1 + sum(getattr(operand, "length", 0) for operand in self.operands)

    @property
    def blocks(self) -> frozenset[Block]:
        return self._blocks

    @property
    def is_dense(self) -> bool:
        return self._is_dense

    def at(self, place: Place) -> Scalar:
        for operand in self.operands:
            if operand not in place.known:
                place.known[operand] = operand.at(place)
        return self.function(*(place.known[operand] for operand in self.operands))


@dataclass(eq=False)
class Counter(Array):
    """Each entry's index along `axis`."""

    axis: int

    def at(self, place: Place) -> Scalar:
        first = place.index[self.axis]
        if place.lanes == 1 or place.axis != self.axis:
            return first
        steps = ", ".join(f"{llvm_type(first.dtype)} {lane}" for lane in range(place.lanes))
        return instruction(None, f"add $ {{0}}, <{steps}>", first.spread(place.lanes))


class Column(NamedTuple):
    """One scalar that a loop wrote in each row of a `Tape`."""

    offset: int
    store: Scalar


@dataclass(eq=False)
class Tape(Array):
    """A small array from each step of a loop, stacked.

    Each of a row's `entries` is a `Column` of `rows`, or a scalar that all rows share. So the backward pass
    knows the forward one's zeros and repeats, and what it does not read is never written.
    """

    entries: Sequence[Scalar | Column]
    rows: Buffer

    @property
    def blocks(self) -> frozenset[Block]:
        return self.rows.blocks

    def row(self, i: Scalar, loaded: dict[Column, Scalar]) -> Small:
        """`self[i]`. `loaded` has the columns that were already read in this row."""
        start = self.rows.row(i)
        for entry in self.entries:
            if isinstance(entry, Column) and entry not in loaded:
                loaded[entry] = i.code.load(start.pointer, start.offset + entry.offset, self.dtype, 1, entry.store)
        entries = [loaded[entry] if isinstance(entry, Column) else entry for entry in self.entries]
        return Small.of(entries, self.shape[1:], self.dtype)
