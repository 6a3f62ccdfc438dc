"""One number of the compiled program, or one vector of lanes, and arithmetic on it.

Constants are folded as the code is written. A constant zero is a structural one, as in a sparse matrix:
its products vanish, even with NaN or infinity. That is what makes a sparse Jacobian cheap.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dynx.native.code import Code

BOOL = np.dtype(bool)
BYTE = np.dtype(np.uint8)
INDEX = np.dtype(np.int64)
WORD = np.dtype(np.uint64)
DOUBLE = np.dtype(np.float64)
POINTER = np.dtype(object)


class NotInLanesError(Exception):
    """A program cannot run with a member in each lane, as when it needs memory of its own."""


@functools.cache
def llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    """The type's name in LLVM's text."""
    names = {BOOL: "i1", DOUBLE: "double", np.dtype(np.float32): "float", POINTER: "ptr"}
    name = names.get(dtype, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"<{lanes} x {name}>"


def literal(value: np.generic) -> str:
    """A number in LLVM's text, with every bit of a float."""
    return "0x" + struct.pack(">d", float(value)).hex() if value.dtype.kind == "f" else str(int(value))


class Scalar:
    """A constant, whose `value` is known, or the result of one instruction.

    Attributes:
        text: The instruction, with `{r}` for its result and `{0}`, `{1}`, … for its `operands`.
        depth: How many loops and branches enclose it.
    """

    __slots__ = ("code", "depth", "dtype", "lanes", "name", "operands", "text", "value")

    def __init__(self, code: Code, name: str, dtype: np.dtype, lanes: int = 1, depth: int = 0) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.depth = depth
        self.value: np.generic | None = None
        self.text = ""
        self.operands: Sequence[Scalar] = ()

    @property
    def type(self) -> str:
        """Its LLVM type."""
        return llvm_type(self.dtype, self.lanes)

    def __index__(self) -> int:
        """A constant serves as an index into an array of scalars."""
        assert self.value is not None
        return int(self.value)

    def like(self, other: Operand) -> Scalar:
        """`other`, as a constant of this dtype if it is a Python number."""
        return other if isinstance(other, Scalar) else self.code.constant(other, self.dtype)

    def spread(self, lanes: int) -> Scalar:
        """The same number in each of `lanes`."""
        if lanes == self.lanes:
            return self
        if self.value is not None:
            return self.code.constant(self.value, self.dtype, lanes)
        if self.lanes > 1:
            raise NotInLanesError
        vector = llvm_type(self.dtype, lanes)
        text = (
            f"{{r}}.0 = insertelement {vector} poison, {self.type} {{0}}, i32 0\n"
            f"{{r}} = shufflevector {vector} {{r}}.0, {vector} poison, <{lanes} x i32> zeroinitializer"
        )
        return self.code.pure(text, (self,), self.dtype, lanes)

    def lane(self, number: int) -> Scalar:
        """One of its lanes. A scalar stands for itself in all."""
        text = f"{{r}} = extractelement {self.type} {{0}}, i32 {number}"
        return self if self.lanes == 1 else self.code.pure(text, (self,), self.dtype)

    def pick(self, lanes: range) -> Scalar:
        """Some of its lanes."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"{{r}} = shufflevector {self.type} {{0}}, {self.type} poison, {mask}"
        return self.code.pure(text, (self,), self.dtype, len(lanes))

    def __add__(self, other: Operand) -> Scalar:
        a, b = _ordered(self, self.like(other))
        if b.value == 0:
            return a
        return _binary(np.add, {"f": "fadd contract", "b": "or"}.get(a.dtype.kind, "add"), a, b)

    def __sub__(self, other: Operand) -> Scalar:
        other = self.like(other)
        if other.value == 0:
            return self
        if self.value == 0 and other.value is None and self.dtype.kind == "f":
            return -other
        return _binary(np.subtract, "fsub contract" if self.dtype.kind == "f" else "sub", self, other)

    def __mul__(self, other: Operand) -> Scalar:
        a, b = _ordered(self, self.like(other))
        if a.value is None and b.value is not None and b.value in (0, 1, -1):
            return b if b.value == 0 else a if b.value == 1 else -a
        return strict_product(a, b)

    def __truediv__(self, other: Operand) -> Scalar:
        other = self.like(other)
        if other.value == 1 or (self.value == 0 and other.value is None):
            return self
        return _binary(np.divide, "fdiv", self, other)

    def __neg__(self) -> Scalar:
        return instruction(np.negative, "fneg $ {0}" if self.dtype.kind == "f" else "sub $ zeroinitializer, {0}", self)

    def __abs__(self) -> Scalar:
        if self.dtype.kind == "f":
            return intrinsic(np.abs, "fabs", self)
        return select(compare("lt", self, 0), -self, self)

    def __and__(self, other: Operand) -> Scalar:
        a, b = _ordered(self, self.like(other))
        if a.dtype == BOOL and b.value is not None:
            return a if b.value else b
        return _binary(np.bitwise_and, "and", a, b)

    def __or__(self, other: Operand) -> Scalar:
        a, b = _ordered(self, self.like(other))
        if a.dtype == BOOL and b.value is not None:
            return b if b.value else a
        return _binary(np.bitwise_or, "or", a, b)

    def __xor__(self, other: Operand) -> Scalar:
        return _binary(np.bitwise_xor, "xor", *_ordered(self, self.like(other)))

    def __invert__(self) -> Scalar:
        return self ^ self.code.constant(~self.dtype.type(0), self.dtype)

    def __lshift__(self, other: Operand) -> Scalar:
        return _binary(np.left_shift, "shl", self, self.like(other))

    def __rshift__(self, other: Operand) -> Scalar:
        return _binary(np.right_shift, "ashr" if self.dtype.kind == "i" else "lshr", self, self.like(other))

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__


Operand = Scalar | float
Fold = Callable[..., np.generic | float]


def _ordered(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """One order for the operands of a commutative operation, with any constant last, so that repeats merge."""
    return (b, a) if b.value is None and (a.value is not None or a.name > b.name) else (a, b)


def instruction(fold: Fold | None, text: str, *operands: Scalar, dtype: np.dtype | None = None) -> Scalar:
    """The result of `text`, in which `$` is the last operand's type; or `fold` of operands that are constant."""
    last = operands[-1]
    dtype = last.dtype if dtype is None else dtype
    lanes = 1
    is_constant = fold is not None
    for operand in operands:
        is_constant = is_constant and operand.value is not None
        lanes = max(lanes, operand.lanes)
    if is_constant and fold:
        return last.code.constant(fold(*(operand.value for operand in operands)), dtype)
    if lanes > 1:
        operands = tuple(operand.spread(lanes) for operand in operands)
    return last.code.pure("{r} = " + text.replace("$", llvm_type(last.dtype, lanes)), operands, dtype, lanes)


def _binary(fold: Fold, opcode: str, a: Scalar, b: Scalar) -> Scalar:
    return instruction(fold, opcode + " $ {0}, {1}", a, b)


def intrinsic(fold: Fold | None, name: str, *operands: Scalar) -> Scalar:
    """One of LLVM's functions whose operands and result have one type."""
    last = operands[-1]
    lanes = max(operand.lanes for operand in operands)
    function = f"llvm.{name}.{_suffix(last.dtype, lanes)}"
    kind = llvm_type(last.dtype, lanes)
    last.code.declare(function, kind, [kind] * len(operands))
    arguments = ", ".join(f"$ {{{i}}}" for i in range(len(operands)))
    return instruction(fold, f"call $ @{function}({arguments})", *operands)


def _suffix(dtype: np.dtype, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + ("f" if dtype.kind == "f" else "i") + str(8 * dtype.itemsize)


def strict_product(a: Scalar, b: Scalar) -> Scalar:
    """`a * b`, in which zero times NaN or infinity is NaN."""
    return _binary(np.multiply, {"f": "fmul contract", "b": "and"}.get(a.dtype.kind, "mul"), a, b)


def multiply_add(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """`a * b + c`. As one instruction it halves the text of a matrix product."""
    if a.dtype.kind != "f" or a.value is not None or b.value is not None or c.value == 0:
        return a * b + c
    return intrinsic(None, "fmuladd", *_ordered(a, b), c)


def compare(relation: str, a: Scalar, b: Operand) -> Scalar:
    """`a` is `"eq"`, `"ne"`, `"lt"`, `"le"`, `"gt"` or `"ge"` to `b`. NaN is unequal to everything."""
    if a.dtype.kind == "f":
        opcode = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
    else:
        opcode = "icmp " + ("" if relation in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u") + relation
    return instruction(getattr(operator, relation), opcode + " $ {0}, {1}", a, a.like(b), dtype=BOOL)


def select(condition: Scalar, if_true: Scalar, if_false: Operand) -> Scalar:
    """One of two values, both of which are computed."""
    if_false = if_true.like(if_false)
    if condition.value is not None or if_true is if_false:
        return if_true if condition.value else if_false
    flags = llvm_type(BOOL, max(condition.lanes, if_true.lanes, if_false.lanes))
    return instruction(None, f"select {flags} {{0}}, $ {{1}}, $ {{2}}", condition, if_true, if_false)


def maximum(a: Scalar, b: Operand) -> Scalar:
    """The larger one; NaN if either is."""
    b = a.like(b)
    return intrinsic(np.maximum, "maximum", a, b) if a.dtype.kind == "f" else select(compare("gt", a, b), a, b)


def minimum(a: Scalar, b: Operand) -> Scalar:
    """The smaller one; NaN if either is."""
    b = a.like(b)
    return intrinsic(np.minimum, "minimum", a, b) if a.dtype.kind == "f" else select(compare("lt", a, b), a, b)


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """The same number in another dtype. A float too large for an integer saturates, and NaN gives zero."""
    source = x.dtype
    target = llvm_type(dtype, x.lanes)
    if dtype == source:
        return x
    if dtype == BOOL:
        return compare("ne", x, 0)
    if source == DOUBLE and dtype == INDEX and x.lanes > 1 and x.value is None:
        # LLVM would saturate a vector one lane at a time.
        inside = instruction(None, f"fptosi $ {{0}} to {target}", x, dtype=dtype)
        ends = np.iinfo(dtype)
        beyond = select(
            compare("gt", x, 0), inside.like(ends.max), select(compare("lt", x, 0), inside.like(ends.min), 0)
        )
        return select(compare("lt", abs(x), -float(ends.min)), inside, beyond)
    if source.kind == "f" and dtype.kind != "f":
        function = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{_suffix(dtype, x.lanes)}"
        function += "." + _suffix(source, x.lanes)
        x.code.declare(function, target, [x.type])
        bounds = np.iinfo(dtype)

        def saturated(value: np.generic) -> int:
            return int(min(max(np.nan_to_num(value).item(), bounds.min), bounds.max))

        return instruction(saturated, f"call {target} @{function}($ {{0}})", x, dtype=dtype)
    if dtype.kind == "f":
        widens = dtype.itemsize > source.itemsize
        opcode = {"f": "fpext" if widens else "fptrunc", "i": "sitofp"}.get(source.kind, "uitofp")
    elif source == BOOL or dtype.itemsize > source.itemsize:
        opcode = "sext" if source.kind == "i" else "zext"
    else:
        opcode = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
    return instruction(lambda value: value.astype(dtype), f"{opcode} $ {{0}} to {target}", x, dtype=dtype)


def reinterpret(x: Scalar, dtype: np.dtype) -> Scalar:
    """The same bits in another dtype of the same size."""
    text = f"bitcast $ {{0}} to {llvm_type(dtype, x.lanes)}"
    return x if dtype == x.dtype else instruction(lambda value: value.view(dtype), text, x, dtype=dtype)


def join_lanes(entries: Sequence[Scalar]) -> Scalar:
    """The vector of these scalars."""
    vector = entries[0].spread(len(entries))
    for lane, entry in enumerate(entries[1:], 1):
        text = f"{{r}} = insertelement {vector.type} {{0}}, {entry.type} {{1}}, i32 {lane}"
        vector = entry.code.pure(text, (vector, entry), entry.dtype, len(entries))
    return vector


def any_lane(flags: Scalar) -> Scalar:
    """Whether any lane is true."""
    if flags.lanes == 1 or flags.value is not None:
        return flags if flags.value is None else flags.code.constant(flags.value, BOOL)
    bits = f"i{flags.lanes}"
    text = f"{{r}}.0 = bitcast {flags.type} {{0}} to {bits}\n{{r}} = icmp ne {bits} {{r}}.0, 0"
    return flags.code.pure(text, (flags,), BOOL)


def across_lanes(combine: Callable[[Scalar, Scalar], Scalar], x: Scalar) -> Scalar:
    """The lanes of `x` combined into one, by halves."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    total = across_lanes(combine, combine(x.pick(range(half)), x.pick(range(half, 2 * half))))
    return combine(total, x.lane(2 * half)) if x.lanes % 2 else total
