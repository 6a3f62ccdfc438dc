"""Reductions and matrix products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dynx.native import elementwise
from dynx.native.arrays import Array, Buffer, Filled, Formula, Place, Small, is_small
from dynx.native.rules import Call, Rule
from dynx.native.scalars import Scalar, across_lanes, convert, maximum, minimum, multiply_add
from dynx.native.workspace import Workspace, pieces, vector_axis

Combine = Callable[[Scalar, Scalar], Scalar]

# Each addition waits for the last, so a longer sum is split into parts that the processor can overlap.
_LONGEST_CHAIN = 6
_MOST_TILE_ROWS = 8
# In multiply-adds of a register: moving an entry, and summing a register's lanes.
_COPY_COST = 1
_LANE_SUM_COST = 6


class _Registers(NamedTuple):
    """A tile of a product is summed in `most` registers of `lanes` doubles, with up to `across` side by side."""

    lanes: int
    most: int
    across: int


# Three quarters of the registers of AVX2 and of AVX-512. The rest hold the factors.
_NARROW = _Registers(lanes=4, most=12, across=3)
_WIDE = _Registers(lanes=8, most=24, across=4)


@functools.cache
def _has_wide_registers() -> bool:
    import llvmlite.binding as llvm

    return bool(llvm.get_host_cpu_features().get("avx512f"))


def register_lanes() -> int:
    """How many doubles a register holds."""
    return (_WIDE if _has_wide_registers() else _NARROW).lanes


def _in_parts(total: Callable[[Sequence], Scalar], combine: Combine, terms: Sequence) -> Scalar:
    if len(terms) <= _LONGEST_CHAIN:
        return total(terms)
    half = len(terms) // 2
    return combine(_in_parts(total, combine, terms[:half]), _in_parts(total, combine, terms[half:]))


def reduce(space: Workspace, array: Array, axes: Sequence[int], combine: Combine, neutral: Scalar) -> Array:
    """`array` combined along `axes`."""
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape = tuple(array.shape[axis] for axis in kept)
    if not math.prod(array.shape):
        return space.broadcast(Small.of([neutral], (), array.dtype), shape)
    if is_small(array.shape):
        rows = space.scalars(array).entries.transpose(*kept, *axes).reshape(math.prod(shape), -1)
        chain = functools.partial(functools.reduce, combine)
        totals = [_in_parts(chain, combine, [x for x in row if x is not neutral] or [neutral]) for row in rows]
        return Small.of(totals, shape, array.dtype)
    target = space.allocate(shape, array.dtype)
    _reduce_into(space, target, array, sorted(axes), combine, neutral)
    return target


def _reduce_into(
    space: Workspace, target: Buffer, array: Array, axes: list[int], combine: Combine, neutral: Scalar
) -> None:
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    lane_axis = vector_axis(array.shape)

    def total(outer: Sequence[Scalar], lanes: int, first: int = 0, count: int = 0) -> Scalar:
        """Lane by lane. If the lanes lie along a reduced axis, `count` pieces of it from `first` on."""

        def step(inner: list[Scalar], state: list[Scalar]) -> list[Scalar]:
            index = dict(zip([*kept, *axes], [*outer, *inner], strict=True))
            if count:
                index[lane_axis] = index[lane_axis] * lanes + first
            return [combine(state[0], array.at(Place([index[axis] for axis in sorted(index)], lane_axis, lanes)))]

        counts = [count if axis == lane_axis else array.shape[axis] for axis in axes]
        return space.nest(counts, step, neutral.spread(lanes))[0].spread(lanes)

    def along_lanes(outer: list[Scalar]) -> None:
        runs = [total(outer, lanes, first, count) for first, count, lanes in pieces(array.shape[lane_axis])]
        target.put(Place(outer), functools.reduce(combine, [across_lanes(combine, run) for run in runs]))

    if lane_axis in kept:
        space.for_each(target.shape, lambda place: target.put(place, total(place.index, place.lanes)))
    else:
        space.loops(target.shape, along_lanes)


def _reduction(combine: Combine, neutral: Callable[[np.dtype], float]) -> Rule:
    def rule(call: Call) -> list[Array]:
        start = call.space.code.constant(neutral(call.dtype), call.dtype)
        return [reduce(call.space, call.arrays[0], call["axes"], combine, start)]

    return rule


def _extremes(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (False, True)


def _scalar_product(a: np.ndarray, b: np.ndarray, zero: Scalar) -> list[Scalar]:
    """The entries of `a @ b.mT`, for stacks of matrices."""

    def chain(pairs: Sequence[tuple[Scalar, Scalar]]) -> Scalar:
        return functools.reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), pairs, zero)

    def entry(row: list[Scalar], column: list[Scalar]) -> Scalar:
        pairs = [(x, y) for x, y in zip(row, column, strict=True) if x is not zero and y is not zero]
        return _in_parts(chain, Scalar.__add__, pairs)

    matrices = zip(a.tolist(), b.tolist(), strict=True)
    return [entry(row, column) for rows, columns in matrices for row in rows for column in columns]


def _multiply_in_tiles(space: Workspace, target: Buffer, a: Buffer, b: Buffer) -> None:
    batches, height, inner = a.shape
    width = b.shape[2]
    code = space.code
    zero = code.constant(0)
    registers = _WIDE if width >= _WIDE.lanes and _has_wide_registers() else _NARROW

    def tile(first: tuple[int, int], rows: int, lanes: int, index: list[Scalar]) -> None:
        batch, top, left = index[0], index[2] * rows + first[0], index[1] * lanes + first[1]
        a_rows, b_columns = a.starting_at([batch, top]), b.starting_at([batch, zero, left])

        # The last register overlaps the one before it, since a partly filled one is slow.
        size = min(lanes, registers.lanes)
        cells = [(i, min(j, lanes - size)) for i in range(rows) for j in range(0, lanes, size)]

        def step(k: Scalar, sums: list[Scalar]) -> list[Scalar]:
            column = [a_rows.at(Place([zero, k.like(i), k])) for i in range(rows)]
            row = {j: b_columns.at(Place([zero, k, k.like(j)], 2, size)) for i, j in cells if not i}
            return [multiply_add(column[i], row[j], total) for (i, j), total in zip(cells, sums, strict=True)]

        corner = target.starting_at([batch, top, left])
        sums = [code.constant(0, a.dtype, size)] * len(cells)
        for (i, j), total in zip(cells, code.repeat(inner, step, sums), strict=True):
            corner.put(Place([zero, zero.like(i), zero.like(j)], 2, size), total)

    widest = registers.across * registers.lanes
    for left, across, lanes in pieces(width, widest, widest if width % widest == 0 else 2 * registers.lanes):
        most = min(registers.most // math.ceil(lanes / registers.lanes), _MOST_TILE_ROWS)
        for top, down, rows in pieces(height, most, math.ceil(height / math.ceil(height / most))):
            space.loops([batches, across, down], functools.partial(tile, (top, left), rows, lanes))


def _tiled_product(space: Workspace, a: Buffer, b: Buffer) -> Buffer:
    """`a @ b`, for stacks of matrices, with the rows of `b` along the lanes."""
    b = b if b.strides[2] == b.dtype.itemsize else space.copied(b)
    target = space.allocate((*a.shape[:2], b.shape[2]), a.dtype)
    space.call(_multiply_in_tiles, target, a, b)
    return target


def _multiply_by_sums(space: Workspace, target: Buffer, rows: Buffer, columns: Buffer) -> None:
    shape = (*target.shape, rows.shape[2])
    factors = [
        space.broadcast(x, shape) for x in (rows.view(lambda x: x[:, :, None]), columns.view(lambda x: x[:, None]))
    ]
    terms = Formula(shape, target.dtype, Scalar.__mul__, factors)
    _reduce_into(space, target, terms, [3], Scalar.__add__, space.code.constant(0, target.dtype))


def _product_by_sums(space: Workspace, a: Buffer, b: Buffer) -> Array:
    """`a @ b`, for stacks of matrices, with the summed axis along the lanes."""
    rows, columns = (
        x if x.strides[2] == x.dtype.itemsize else space.copied(x) for x in (a, b.view(np.matrix_transpose))
    )
    target = space.allocate((*a.shape[:2], b.shape[2]), a.dtype)
    space.call(_multiply_by_sums, target, rows, columns)
    return target


def _product_in_memory(space: Workspace, a: Buffer, b: Buffer) -> Array:
    """`a @ b`, with whichever axis along the lanes costs least."""
    height, inner = a.shape[1:]
    width = b.shape[2]

    def registers(length: int) -> int:
        return math.ceil(length / _NARROW.lanes)

    def copy(x: Buffer, axis: int) -> int:
        return 0 if x.strides[axis] == x.dtype.itemsize else _COPY_COST * math.prod(x.shape[1:])

    by_columns = height * inner * registers(width) + copy(b, 2)
    by_rows = width * inner * registers(height) + copy(a, 1) + _COPY_COST * height * width * (min(height, width) > 1)
    # With no tile, each multiply-add loads both of its factors.
    by_sums = height * width * (2 * registers(inner) + _LANE_SUM_COST) + copy(a, 2) + copy(b, 1)
    if by_sums < min(by_columns, by_rows):
        return _product_by_sums(space, a, b)
    if by_columns <= by_rows:
        return _tiled_product(space, a, b)
    return _tiled_product(space, b.view(np.matrix_transpose), a.view(np.matrix_transpose)).view(np.matrix_transpose)


def _dot_general(call: Call) -> list[Array]:
    space = call.space
    dtype = call.dtype

    if any(isinstance(array, Filled) and array.entry.value == 0 for array in call.arrays):
        return [Filled(call.shape, dtype, space.code.constant(0, dtype))]
    is_scalar = is_small(call.shape) and all(isinstance(array, Small) for array in call.arrays)

    def as_stack(array: Array, summed: Sequence[int], batch: Sequence[int]) -> Array:
        """`(batches, free, summed)`."""
        if array.dtype != dtype:
            array = elementwise.apply(space, lambda x: convert(x, dtype), [array], dtype)
        groups = batch, [axis for axis in range(len(array.shape)) if axis not in (*summed, *batch)], summed
        sizes = tuple(math.prod(array.shape[axis] for axis in group) for group in groups)
        array = space.view(array, lambda x: x.transpose([axis for group in groups for axis in group]))
        return Small.of(space.scalars(array).entries, sizes, dtype) if is_scalar else space.reshape(array, sizes)

    a, b = map(as_stack, call.arrays, *call["dimension_numbers"])
    zero = space.code.constant(0, dtype)
    if is_scalar:
        return [Small.of(_scalar_product(space.scalars(a).entries, space.scalars(b).entries, zero), call.shape, dtype)]
    b = space.view(b, np.matrix_transpose)
    if not math.prod(a.shape) * math.prod(b.shape):
        return [space.broadcast(Small.of([zero], (), dtype), call.shape)]
    if a.shape[2] == 1:
        product = elementwise.apply(space, Scalar.__mul__, [a, b], dtype)
    else:
        product = _product_in_memory(space, space.in_memory(a), space.in_memory(b))
    return [space.reshape(product, call.shape)]


RULES: dict[str, Rule] = {
    "reduce_sum": _reduction(Scalar.__add__, lambda dtype: 0),
    "reduce_prod": _reduction(Scalar.__mul__, lambda dtype: 1),
    "reduce_max": _reduction(maximum, lambda dtype: _extremes(dtype)[0]),
    "reduce_min": _reduction(minimum, lambda dtype: _extremes(dtype)[1]),
    "reduce_or": _reduction(Scalar.__or__, lambda dtype: 0),
    "reduce_and": _reduction(Scalar.__and__, lambda dtype: ~dtype.type(0)),
    "dot_general": _dot_general,
}
