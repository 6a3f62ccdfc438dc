"""The primitives that move entries about and compute nothing, and those that index."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from dynx.native import elementwise
from dynx.native.arrays import Array, Buffer, Counter, Filled, Place, Shape, Small, View, is_small
from dynx.native.rules import Call, Rule
from dynx.native.scalars import BOOL, INDEX, Scalar, compare, convert, maximum, minimum, select


def _window(*ranges: slice | int) -> View:
    return lambda x: x[(*ranges, ...)]


def _along(axis: int, part: slice | int) -> View:
    return _window(*[slice(None)] * axis, part)


def _view(make: Callable[[Call], View]) -> Rule:
    return lambda call: [call.space.view(call.arrays[0], make(call))]


def _broadcast(call: Call) -> View:
    added = [axis for axis in range(len(call.shape)) if axis not in call["broadcast_dimensions"]]
    return lambda x: np.broadcast_to(np.expand_dims(x, added), call.shape)


def _slice(call: Call) -> View:
    strides = call["strides"] or [1] * len(call.shape)
    return _window(*map(slice, call["start_indices"], call["limit_indices"], strides))


def _reverse(call: Call) -> View:
    return _window(*(slice(None, None, -1 if axis in call["dimensions"] else 1) for axis in range(len(call.shape))))


def _reshape(call: Call) -> list[Array]:
    array = call.arrays[0]
    if order := call.params.get("dimensions"):
        array = call.space.view(array, lambda x: x.transpose(order))
    return [call.space.reshape(array, call.shape)]


def _tile(call: Call) -> list[Array]:
    space = call.space
    (array,) = call.arrays
    paired = [size for pair in zip(call["reps"], array.shape, strict=True) for size in pair]
    repeated = space.view(array, lambda x: np.broadcast_to(np.expand_dims(x, [*range(0, len(paired), 2)]), paired))
    return [space.reshape(repeated, call.shape)]


def _parts(call: Call, parts: Sequence[slice | int]) -> list[Array]:
    (array,) = call.arrays
    array = array if isinstance(array, Small | Filled) else call.space.in_memory(array)
    return [call.space.view(array, _along(call["axis"], part)) for part in parts]


def _runs(sizes: Sequence[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _assemble(call: Call, parts: Sequence[tuple[View, Array]]) -> list[Array]:
    """The result in which each view holds its array. Later ones cover earlier ones."""
    space = call.space
    if is_small(call.shape):
        entries = np.empty(call.shape, object)
        for view, array in parts:
            view(entries)[...] = space.scalars(array).entries
        return [Small(call.shape, call.dtype, entries)]
    target = space.allocate(call.shape, call.dtype)
    for view, array in parts:
        space.write(target.view(view), array)
    return [target]


def _concatenate(call: Call) -> list[Array]:
    axis = call["dimension"]
    runs = _runs([array.shape[axis] for array in call.arrays])
    return _assemble(call, [(_along(axis, run), array) for run, array in zip(runs, call.arrays, strict=True)])


def _pad(call: Call) -> list[Array]:
    array, fill = call.arrays
    kept = []
    placed = []
    for size, total, (low, _, interior) in zip(array.shape, call.shape, call["padding_config"], strict=True):
        # Negative padding cuts entries off.
        step = interior + 1
        first, stop = max(-(low // step), 0), min(-((low - total) // step), size)
        count = max(stop - first, 0)
        kept.append(slice(first, first + count))
        placed.append(slice(low + first * step, low + (first + count) * step, step))
    array = array if kept == [slice(0, size) for size in array.shape] else call.space.view(array, _window(*kept))
    background = Filled(call.shape, call.dtype, call.space.scalars(fill).entries.item())
    return _assemble(call, [(_window(), background), (_window(*placed), array)])


def _iota(call: Call) -> list[Array]:
    counter = Counter(call.shape, INDEX, call["dimension"])
    return [elementwise.apply(call.space, lambda i: convert(i, call.dtype), [counter], call.dtype)]


def _as_index(start: Scalar) -> Scalar:
    return convert(minimum(start, np.iinfo(INDEX).max) if start.dtype == np.uint64 else start, INDEX)


def clamped(start: Scalar, room: int) -> Scalar:
    """XLA moves a window that would pass an end back inside."""
    return minimum(maximum(_as_index(start), 0), room) if room else start.code.constant(0)


def _dynamic_window(call: Call, starts: Sequence[Array], sizes: Shape) -> tuple[list[Scalar], View]:
    """The part of the window's start that is not known yet, and the window that is left without it."""
    rooms = np.subtract(call.arrays[0].shape, sizes).tolist()
    index = [clamped(call.space.scalars(x).entries.item(), room) for x, room in zip(starts, rooms, strict=True)]
    known = [int(i.value or 0) for i in index]
    window = _window(*(slice(first, first + size) for first, size in zip(known, sizes, strict=True)))
    return [i - first for i, first in zip(index, known, strict=True)], window


def _dynamic_slice(call: Call) -> list[Array]:
    array = call.arrays[0]
    moved, window = _dynamic_window(call, call.arrays[1:], call.shape)
    if isinstance(array, Filled) or all(i.value is not None for i in moved):
        return [call.space.view(array, window)]
    return [call.space.in_memory(array).starting_at(moved).view(window)]


def _changeable(call: Call) -> Buffer:
    """The first operand, to be changed in place unless another one reads it."""
    array, *others = call.arrays
    is_shared = any(array.blocks & other.blocks for other in others)
    return call.space.copied(array) if is_shared else call.space.owned(array)


def _dynamic_update_slice(call: Call) -> list[Array]:
    array, update, *starts = call.arrays
    moved, window = _dynamic_window(call, starts, update.shape)
    if is_small(call.shape) and all(i.value is not None for i in moved):
        return _assemble(call, [(_window(), array), (window, update)])
    target = _changeable(call)
    call.space.write(target.starting_at(moved).view(window), update)
    return [target]


class _Windows:
    """Where in the operand each entry of a gather's result, or of a scatter's update, lies."""

    def __init__(self, call: Call, shape: Shape, sizes: Sequence[int] | None) -> None:
        operand, indices, numbers = *call.arrays[:2], call["dimension_numbers"]
        self.window_axes, collapsed, self.indexed, self.operand_batches, self.index_batches = numbers[:5]
        self.operand_shape = operand.shape
        self.shape = shape
        self.space = call.space
        self.spanned = [axis for axis in range(len(operand.shape)) if axis not in (*collapsed, *self.operand_batches)]
        spans = {axis: shape[own] for axis, own in zip(self.spanned, self.window_axes, strict=True)}
        self.sizes = sizes or [spans.get(axis, 1) for axis in range(len(operand.shape))]
        self.in_scalars = is_small(shape) and isinstance(indices, Small)
        # In lanes there is no memory, so scalars are chosen among by comparing the index.
        self.in_scalars &= call.space.lanes > 1 or (isinstance(indices, Small) and indices.is_constant)
        self.indices = indices if is_small(shape) and isinstance(indices, Small) else call.space.in_memory(indices)

    def locate(self, place: Place) -> tuple[Place, Scalar]:
        """The operand's place, and whether its window is wholly inside."""
        code = self.space.code
        batch = [i for axis, i in enumerate(place.index) if axis not in self.window_axes]
        index = [code.constant(0)] * len(self.operand_shape)
        inside = code.constant(True, BOOL)
        for k, axis in enumerate(self.indexed):
            start = _as_index(self.indices.at(Place([*batch, code.constant(k)])))
            index[axis] = clamped(start, self.operand_shape[axis] - self.sizes[axis])
            inside &= compare("eq", start, index[axis])
        for axis, own in zip(self.operand_batches, self.index_batches, strict=True):
            index[axis] = batch[own]
        for axis, own in zip(self.spanned, self.window_axes, strict=True):
            index[axis] += place.index[own]
        return Place(index), inside

    def for_each(self, visit: Callable[[Place], None]) -> None:
        """Visit each entry in order, one at a time."""
        if is_small(self.shape):
            for place in self.space.places(self.shape):
                visit(place)
        else:
            self.space.loops(self.shape, lambda index: visit(Place(index)))


def _gather(call: Call) -> list[Array]:
    space = call.space
    source = call.arrays[0]
    windows = _Windows(call, call.shape, call["slice_sizes"])
    source = source if windows.in_scalars and isinstance(source, Small) else space.in_memory(source)
    small = Small(call.shape, call.dtype, np.empty(call.shape, object)) if is_small(call.shape) else None
    target = small or space.allocate(call.shape, call.dtype)

    def fetch(place: Place) -> None:
        there, inside = windows.locate(place)
        fills = call["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        target.put(place, select(inside, source.at(there), call["fill_value"] or 0) if fills else source.at(there))

    windows.for_each(fetch)
    return [target]


def _scatter(combine: Callable[[Scalar, Scalar], Scalar]) -> Rule:
    def rule(call: Call) -> list[Array]:
        space = call.space
        array, _, updates = call.arrays
        windows = _Windows(call, updates.shape, None)
        updates = space.scalars(updates) if is_small(updates.shape) else space.in_memory(updates)
        target: Small | Buffer
        if windows.in_scalars and isinstance(array, Small):
            target = Small(call.shape, call.dtype, array.entries.copy())
        else:
            target = _changeable(call)

        def update(place: Place) -> None:
            there, inside = windows.locate(place)
            old = target.at(there)
            new = combine(old, updates.at(place))
            target.put(there, new if call["mode"] == lax.GatherScatterMode.CLIP else select(inside, new, old))

        windows.for_each(update)
        return [target]

    return rule


def _blank(call: Call) -> list[Array]:
    return [Filled(call.shape, call.dtype, call.space.code.blank(call.dtype))]


def _same(call: Call) -> list[Array]:
    return list(call.arrays)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _view(_broadcast),
    "slice": _view(_slice),
    "rev": _view(_reverse),
    "transpose": _view(lambda call: lambda x: x.transpose(call["permutation"])),
    "squeeze": _view(lambda call: lambda x: x.squeeze(tuple(call["dimensions"]))),
    "reshape": _reshape,
    "tile": _tile,
    "split": lambda call: _parts(call, _runs(call["sizes"])),
    "unstack": lambda call: _parts(call, range(len(call.results))),
    "concatenate": _concatenate,
    "stack": lambda call: _assemble(call, [(_along(call["axis"], i), x) for i, x in enumerate(call.arrays)]),
    "pad": _pad,
    "iota": _iota,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter(lambda old, new: new),
    "scatter-add": _scatter(Scalar.__add__),
    "scatter-sub": _scatter(Scalar.__sub__),
    "scatter-mul": _scatter(Scalar.__mul__),
    "scatter-min": _scatter(minimum),
    "scatter-max": _scatter(maximum),
    **dict.fromkeys(("empty", "empty2"), _blank),
    **dict.fromkeys("copy stop_gradient optimization_barrier name pvary reshard".split(), _same),
}
