"""Functions that are written out in arithmetic: those that C's library lacks, or has only one lane at a time."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dynx.native.scalars import (
    DOUBLE,
    INDEX,
    WORD,
    Scalar,
    any_lane,
    compare,
    convert,
    instruction,
    intrinsic,
    join_lanes,
    multiply_add,
    reinterpret,
    select,
)

# log 2 in two parts, the first of which has so few bits that its product with any exponent is exact.
_LOG2_HIGH = math.ldexp(round(math.ldexp(math.log(2), 32)), -32)
_LOG2_LOW = -4.2009150726810846e-11
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
# Adding this to a float rounds it to a whole number, which its last bits then hold.
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS
_EXP_SERIES = [1 / math.factorial(k) for k in range(2, 14)]
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]
_COSINE_SERIES = [(-1) ** k / math.factorial(2 * k) for k in range(9)]
# π/2 as a sum of three floats, which is enough up to this angle.
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_LARGEST_ANGLE = 1e9
_ATANH_SERIES = [2 / k for k in range(3, 23, 2)]
# A larger exponent would bring out the error of the logarithm.
_LARGEST_POWER = 32

# From here on Stirling's series, with the Bernoulli numbers B2 to B14, is exact in double precision.
_STIRLING_FROM = 10
_BERNOULLI = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6])
_ORDERS = np.arange(2, 16, 2)

_HALF_WORD = np.dtype(np.uint32)
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


def polynomial(coefficients: Sequence[float] | np.ndarray, x: Scalar) -> Scalar:
    """c[0] + c[1] x + …, with the even and odd powers as two chains that the processor can overlap."""

    def horner(part: Sequence[float] | np.ndarray) -> Scalar:
        total = x.like(0)
        for coefficient in reversed(part):
            total = multiply_add(total, x * x, x.like(coefficient))
        return total

    return multiply_add(horner(coefficients[1::2]), x, horner(coefficients[::2]))


def from_library(name: str, fold: Callable[..., np.generic], *operands: Scalar) -> Scalar:
    """A function of C's library, in double precision and a lane at a time."""
    dtype = operands[0].dtype
    code = operands[0].code
    lanes = max(x.lanes for x in operands)
    if lanes > 1:
        return join_lanes([from_library(name, fold, *(x.lane(i) for x in operands)) for i in range(lanes)])
    code.declare(name, "double", ["double"] * len(operands))
    text = f"call double @{name}({', '.join(f'double {{{i}}}' for i in range(len(operands)))})"
    return convert(instruction(fold, text, *(convert(x, DOUBLE) for x in operands)), dtype)


def _for_lanes(fold: np.ufunc) -> Callable[[Callable[[Scalar], Scalar]], Callable[[Scalar], Scalar]]:
    """The function serves vectors, in double precision. One number goes to the library, which is faster for that."""

    def decorate(function: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
        @functools.wraps(function)
        def either(x: Scalar) -> Scalar:
            if x.lanes == 1:
                return from_library(fold.__name__, fold, x)
            return convert(function(convert(x, DOUBLE)), x.dtype)

        return either

    return decorate


def _doublings(x: Scalar) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """x = a + b + n log(2): a, a tiny b, and 2ⁿ in two factors, since it may be out of range where exp(x) is not."""
    # Past these the result is infinite or zero anyway. NaN fails both tests, and so goes through.
    x = select(compare("gt", x, 710), x.like(710), select(compare("lt", x, -746), x.like(-746), x))
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    twice_biased = reinterpret(shifted + 2 * _EXPONENT_BIAS, WORD) & 0xFFF
    half = twice_biased >> 1
    first, second = (reinterpret(part << _MANTISSA_BITS, DOUBLE) for part in (half, twice_biased - half))
    return x - n * _LOG2_HIGH, n * -_LOG2_LOW, first, second


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """exp(x) = (1 + p) 2ⁿ: p, and the two factors of 2ⁿ."""
    high, low, first, second = _doublings(x)
    r = high + low
    return multiply_add(r * r, polynomial(_EXP_SERIES, r), r), first, second


@_for_lanes(np.exp)
def exp(x: Scalar) -> Scalar:
    """By a series on what is left of x after a whole number of doublings."""
    rest, first, second = _exp_parts(x)
    return (1 + rest) * first * second


@_for_lanes(np.expm1)
def expm1(x: Scalar) -> Scalar:
    """exp(x) - 1, from the same series."""
    rest, first, second = _exp_parts(x)
    less_one = multiply_add(rest, first * second, first * second - 1)
    return with_signed_zero(x, select(compare("gt", x, _MANTISSA_BITS), (1 + rest) * first * second, less_one))


@_for_lanes(np.tanh)
def tanh(x: Scalar) -> Scalar:
    """From exp(-2|x|) - 1, which keeps the digits of a small x."""
    less_one = expm1(-2 * abs(x))
    return intrinsic(None, "copysign", less_one / (2 + less_one), x)


def _sine(x: Scalar, quarter_turns: int, exact: Callable[[], Scalar]) -> Scalar:
    """sin(x + quarter_turns π/2), by the series of the sine or the cosine on what is left after whole quarters."""
    shifted = x * (2 / math.pi) + _ROUNDER
    r = functools.reduce(lambda r, part: intrinsic(None, "fma", shifted - _ROUNDER, r.like(-part), r), _HALF_PI, x)
    sine, cosine = multiply_add(r * r * r, polynomial(_SINE_SERIES, r * r), r), polynomial(_COSINE_SERIES, r * r)
    quarter = reinterpret(shifted, WORD) + quarter_turns
    value = select(compare("eq", quarter & 1, 0), sine, cosine)
    value = reinterpret(reinterpret(value, WORD) ^ ((quarter & 2) << 62), DOUBLE)
    return _unless_rare(compare("gt", abs(x), _LARGEST_ANGLE), value, exact)


@_for_lanes(np.sin)
def sin(x: Scalar) -> Scalar:
    """The sine."""
    return with_signed_zero(x, _sine(x, 0, lambda: from_library("sin", np.sin, x)))


@_for_lanes(np.cos)
def cos(x: Scalar) -> Scalar:
    """The cosine."""
    return _sine(x, 1, lambda: from_library("cos", np.cos, x))


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and f, where x = 2ⁿ (1 + f) and 1 + f is within a factor √2 of one."""
    least, one = (int(np.float64(value).view(np.int64)) for value in (0.5**0.5, 1.0))
    bits = reinterpret(x, WORD) + (one - least)
    n = reinterpret(bits >> _MANTISSA_BITS | reinterpret(x.like(_ROUNDER), WORD), DOUBLE) - (_ROUNDER + _EXPONENT_BIAS)
    return n, reinterpret((bits & (2**_MANTISSA_BITS - 1)) + least, DOUBLE) - 1


@_for_lanes(np.log)
def log(x: Scalar) -> Scalar:
    """log(x) = n log(2) + 2 atanh(f / (2 + f))."""
    n, f = _log_parts(x)
    s = f / (2 + f)
    value = n * _LOG2_HIGH + (f - (s * (f - s * s * polynomial(_ATANH_SERIES, s * s)) - n * _LOG2_LOW))
    # Like XLA, this takes a subnormal number for zero.
    tiny = np.finfo(float).tiny
    low = select(compare("gt", x, -tiny), x.like(-np.inf), np.nan)
    return select(compare("lt", x, np.inf), select(compare("ge", x, tiny), value, low), x)


def _exact_sum(large: Scalar, small: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, small - (total - large)


def power(x: Scalar, y: Scalar) -> Scalar:
    """exp(y log x), with each part held as a sum of two floats, so that a whole power such as 10³ is exact."""
    exactly = functools.partial(from_library, "pow", np.power, x, y)
    if max(x.lanes, y.lanes) == 1 or x.dtype != DOUBLE:
        return exactly()

    def fused(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        return intrinsic(None, "fma", a, b, c)

    n, f = _log_parts(x)
    inverse = 1 / (2 + f)
    # Written as `fma`, a product is rounded here and not again merged into a later sum.
    s = fused(f, inverse, f.like(0))
    lost = fused(-s, f, f - 2 * s) * inverse
    high, low = _exact_sum(n * _LOG2_HIGH, 2 * s)
    high, low = _exact_sum(
        high, low + 2 * lost * (1 + s * s) + n * _LOG2_LOW + s * s * s * polynomial(_ATANH_SERIES, s * s)
    )
    exponent = fused(y, high, y.like(0))
    reduced, correction, first, second = _doublings(exponent)
    r, lost = _exact_sum(reduced, correction + fused(y, high, -exponent) + y * low)
    leading, rest = _exact_sum(r.like(1), r)
    value = (leading + (rest + lost * leading + r * r * polynomial(_EXP_SERIES, r))) * first * second
    is_zero = compare("eq", reinterpret(x, WORD), 0) & compare("gt", y, 0)
    is_ordinary = (
        compare("ge", x, np.finfo(float).tiny) & compare("lt", x, np.inf) & compare("lt", abs(y), _LARGEST_POWER)
    )
    return _unless_rare(~(is_ordinary | is_zero), select(is_zero, x.like(0), value), exactly)


def with_signed_zero(x: Scalar, value: Scalar) -> Scalar:
    """`value`, but `x` itself at zero. JAX's binomial draw divides by log1p(-0), and never ends if that is +0."""
    return select(compare("eq", x, 0), x, value)


def log1p(x: Scalar) -> Scalar:
    """log(1 + x): the logarithm of the rounded sum, corrected for what the rounding lost."""
    total = 1 + x
    correction = select(compare("gt", total, 0) & compare("lt", total, np.inf), (x - (total - 1)) / total, 0)
    return with_signed_zero(x, log(total) + correction)


def _unless_rare(is_rare: Scalar, usual: Scalar, rare: Callable[[], Scalar]) -> Scalar:
    """`rare()` where `is_rare`, which is not worked out unless some lane needs it."""
    code = usual.code
    anywhere = convert(any_lane(is_rare), INDEX)
    branches = [lambda: [usual], lambda: [select(is_rare, rare(), usual)]]
    return code.once(("unless rare", is_rare, usual), lambda: code.switch(anywhere, branches)[0])


def _shifted_up(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """A point z at which Stirling's series holds, with p = Γ(z) / Γ(x) and its derivative in x."""
    is_low = compare("lt", x, _STIRLING_FROM)
    product = x
    slope = x.like(1)
    for k in range(1, _STIRLING_FROM):
        product, slope = product * (x + k), slope * (x + k) + product
    return select(is_low, x + _STIRLING_FROM, x), select(is_low, product, 1), select(is_low, slope, 0)


def _angle(x: Scalar) -> Scalar:
    return math.pi * (x - intrinsic(np.rint, "roundeven", x))


def log_gamma(x: Scalar) -> Scalar:
    """log |Γ(x)|, by Stirling's series, and by reflection below zero."""
    dtype = x.dtype
    x = convert(x, DOUBLE)
    is_negative = compare("lt", x, 0)
    z, product, _ = _shifted_up(select(is_negative, 1 - x, x))
    series = polynomial(_BERNOULLI / (_ORDERS * (_ORDERS - 1)), (1 / z) * (1 / z)) * (1 / z)
    value = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - log(product)

    def reflected() -> Scalar:
        finite = log(math.pi / abs(from_library("sin", np.sin, _angle(x)))) - value
        return select(compare("eq", x, -np.inf), x.like(np.inf), finite)

    return convert(_unless_rare(is_negative, value, reflected), dtype)


def digamma(x: Scalar) -> Scalar:
    """The derivative of `log_gamma`; NaN at its poles."""
    dtype = x.dtype
    x = convert(x, DOUBLE)
    z, product, slope = _shifted_up(select(compare("lt", x, 0), 1 - x, x))
    square = (1 / z) * (1 / z)
    value = log(z) - 0.5 * (1 / z) - polynomial(_BERNOULLI / _ORDERS, square) * square - slope / product

    def reflected() -> Scalar:
        return select(
            compare("eq", _angle(x), 0), x.like(np.nan), value - math.pi / from_library("tan", np.tan, _angle(x))
        )

    return convert(_unless_rare(compare("le", x, 0), value, reflected), dtype)


def threefry(key: Scalar, counter: Scalar) -> Scalar:
    """JAX's generator, Threefry-2x32 with 20 rounds. Each pair of 32-bit words is one of 64, the first on top."""
    keys, (a, b) = ([convert(word >> 32, _HALF_WORD), convert(word, _HALF_WORD)] for word in (key, counter))
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << rotation | b >> (32 - rotation)) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return convert(a, WORD) << 32 | convert(b, WORD)
