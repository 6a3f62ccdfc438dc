"""The primitives that act on each entry by itself, with XLA's meaning at the edges."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dynx.native import special
from dynx.native.arrays import Array, Buffer, Filled, Formula, Shape, Small, is_small
from dynx.native.scalars import (
    Scalar,
    compare,
    convert,
    instruction,
    intrinsic,
    join_lanes,
    maximum,
    minimum,
    multiply_add,
    reinterpret,
    select,
)
from dynx.native.workspace import Workspace

# A formula is written out when it is used, so its length must not grow without bound.
_LONGEST_FORMULA = 64
_FEWEST_LANES = 3


def apply(space: Workspace, function: Callable[..., Scalar], arrays: Sequence[Array], dtype: np.dtype) -> Array:
    """`function` of each entry of the arrays, which are broadcast to one shape."""
    shape: Shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if is_small(shape):
        columns = [np.broadcast_to(space.scalars(array).entries, shape).flat for array in arrays]
        return Small.of(list(map(function, *columns)), shape, dtype)
    arrays = [space.broadcast(array, shape) for array in arrays]
    if len(entries := [array.entry for array in arrays if isinstance(array, Filled)]) == len(arrays):
        return Filled(shape, dtype, function(*entries))
    arrays = [space.copied(x) if isinstance(x, Buffer) and x.is_transposed else x for x in arrays]
    formula = Formula(shape, dtype, function, arrays)
    return space.copied(formula) if formula.length > _LONGEST_FORMULA else formula


def apply_in_lanes(space: Workspace, function: Callable[[Scalar], Scalar], array: Array) -> Array:
    """`apply`, for a function that is long enough to repay putting a small array's entries side by side."""
    unknown = [x for x in dict.fromkeys(array.entries.flat) if x.value is None] if isinstance(array, Small) else []
    if len(unknown) < _FEWEST_LANES or space.lanes > 1:
        return apply(space, function, [array], array.dtype)
    vector = function(join_lanes(unknown))
    results = {x: vector.lane(lane) for lane, x in enumerate(unknown)}
    return apply(space, lambda x: results.get(x) or function(x), [array], array.dtype)


def _integer_division(a: Scalar, b: Scalar, *, remainder: bool) -> Scalar:
    """Dividing by zero or overflowing would stop the process, so neither is tried."""
    is_signed = a.dtype.kind == "i"
    by_zero = compare("eq", b, 0)
    unsafe = by_zero | (compare("eq", a, np.iinfo(a.dtype).min) & compare("eq", b, -1)) if is_signed else by_zero

    def fold(a: np.integer, b: np.integer) -> np.integer:
        return np.fmod(a, b) if remainder else (a - np.fmod(a, b)) // b

    opcode = "us"[is_signed] + ("rem" if remainder else "div")
    value = instruction(fold, opcode + " $ {0}, {1}", a, select(unsafe, b.like(1), b))
    return select(by_zero, a if remainder else ~a.like(0), value)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    return a / b if a.dtype.kind == "f" else _integer_division(a, b, remainder=False)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind != "f":
        return _integer_division(a, b, remainder=True)
    if b.value == 1:
        # This is how NumPyro tests for a whole number, and the library is slow.
        return intrinsic(np.copysign, "copysign", a - intrinsic(np.trunc, "trunc", a), a)
    return special.from_library("fmod", np.fmod, a, b)


def _shift(kind: str, move: Callable[[Scalar, Scalar], Scalar], x: Scalar, by: Scalar) -> Scalar:
    """A shift of `x` taken as signed (`"i"`) or not (`"u"`). One past its width leaves only the sign."""
    width = 8 * x.dtype.itemsize
    dtype = np.dtype(f"{kind}{x.dtype.itemsize}")
    by = convert(by, np.dtype(f"u{x.dtype.itemsize}"))
    moved = move(convert(x, dtype), convert(minimum(by, width - 1), dtype))
    return convert(moved if kind == "i" else select(compare("lt", by, width), moved, 0), x.dtype)


def _sign(x: Scalar) -> Scalar:
    below = x if x.dtype.kind == "u" else select(compare("lt", x, 0), x.like(-1), x)
    return select(compare("gt", x, 0), x.like(1), below)


def _nearest_whole(x: Scalar) -> Scalar:
    return intrinsic(np.rint, "roundeven", x)


def _sin_pi(x: Scalar) -> Scalar:
    whole = _nearest_whole(x)
    value = special.sin(np.pi * (x - whole))
    return special.with_signed_zero(x, select(compare("eq", whole / 2, _nearest_whole(whole / 2)), value, -value))


def _polynomial(x: Scalar, *coefficients: Scalar) -> Scalar:
    return functools.reduce(lambda total, coefficient: multiply_add(total, x, coefficient), reversed(coefficients))


def _round(x: Scalar, *, rounding_method: int) -> Scalar:
    return _nearest_whole(x) if rounding_method else intrinsic(None, "round", x)


def _integer_power(x: Scalar, *, y: int) -> Scalar:
    if y <= 0:
        return 1 / _integer_power(x, y=-y) if y else x.like(1)
    half = _integer_power(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _select_n(which: Scalar, *cases: Scalar) -> Scalar:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = select(which if which.dtype.kind == "b" else compare("ge", which, number), case, chosen)
    return chosen


def _from_scipy(name: str, x: np.generic) -> np.generic:
    import scipy.special

    return getattr(scipy.special, name)(x)


_IN_LIBRARY = {name: getattr(np, name) for name in "exp2 log2 tan sinh cosh cbrt".split()}
_IN_LIBRARY |= {name: getattr(np, f"arc{name[1:]}") for name in "asin acos atan atan2 asinh acosh atanh".split()}
_IN_LIBRARY |= {name: functools.partial(_from_scipy, name) for name in ("erf", "erfc")}

# A function that takes keywords gets the primitive's parameters of those names.
FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "add": Scalar.__add__,
    "add_any": Scalar.__add__,
    "sub": Scalar.__sub__,
    "mul": Scalar.__mul__,
    "div": _divide,
    "rem": _remainder,
    "neg": Scalar.__neg__,
    "abs": abs,
    "sign": _sign,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "and": Scalar.__and__,
    "or": Scalar.__or__,
    "xor": Scalar.__xor__,
    "not": Scalar.__invert__,
    "shift_left": functools.partial(_shift, "u", Scalar.__lshift__),
    "shift_right_logical": functools.partial(_shift, "u", Scalar.__rshift__),
    "shift_right_arithmetic": functools.partial(_shift, "i", Scalar.__rshift__),
    "select_n": _select_n,
    "is_finite": lambda x: compare("lt", abs(x), np.inf),
    "convert_element_type": lambda x, *, new_dtype: convert(x, np.dtype(new_dtype)),
    "bitcast_convert_type": lambda x, *, new_dtype: reinterpret(x, np.dtype(new_dtype)),
    "round": _round,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "sinpi": _sin_pi,
    "cospi": lambda x: _sin_pi(0.5 - abs(x - 2 * _nearest_whole(x / 2))),
    "integer_pow": _integer_power,
    "pow": lambda x, y: special.power(x, convert(y, x.dtype)),
    "rsqrt": lambda x: 1 / intrinsic(np.sqrt, "sqrt", x),
    "exp": special.exp,
    "expm1": special.expm1,
    "log": special.log,
    "sin": special.sin,
    "cos": special.cos,
    "tanh": special.tanh,
    "log1p": special.log1p,
    "logistic": lambda x: 1 / (1 + special.exp(-x)),
    "lgamma": special.log_gamma,
    "digamma": special.digamma,
    "random_fold_in": lambda key, data: special.threefry(key, convert(data, key.dtype)),
    **{name: functools.partial(compare, name) for name in "eq ne lt le gt ge".split()},
    **{name: functools.partial(intrinsic, getattr(np, name), name) for name in "sqrt floor ceil".split()},
    **{name: functools.partial(special.from_library, name, fold) for name, fold in _IN_LIBRARY.items()},
}
LONG = ("exp", "log", "log1p", "logistic", "sin", "cos", "tanh", "lgamma", "digamma")
PARAMETERS = ("y", "new_dtype", "rounding_method")
