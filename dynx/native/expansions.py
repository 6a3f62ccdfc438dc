"""Primitives that are written in JAX, in terms of those that have rules. Each takes its primitive's parameters."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from dynx.native.arrays import is_small

State = TypeVar("State")

# Below this, three terms of the series of erf's inverse are exact in double precision.
_SMALL_ERF = 3e-3
# From this many entries on, a long function runs on a vector that is padded until it is no longer held as scalars.
_FEWEST_IN_VECTOR = 6
_SHORTEST_VECTOR = 32


def _for_rows(a: Array, step: Callable[[Array, State], State], start: State) -> State:
    """A loop over a matrix's rows. For a small one it is unrolled, and its masks and zeros then vanish."""
    count = min(a.shape)
    return lax.fori_loop(0, count, step, start, unroll=is_small(a.shape))


def _each_matrix(function: Callable[..., Array | tuple[Array, ...]]) -> Callable[..., Array | tuple[Array, ...]]:
    def mapped(*stacks: Array, **params: object) -> Array | tuple[Array, ...]:
        if stacks[0].ndim == 2:
            return function(*stacks, **params)
        return lax.map(lambda matrices: mapped(*matrices, **params), stacks)

    return mapped


def _in_one_vector(function: Callable[..., Array], *arrays: Array) -> Array:
    """A long elementwise `function`. As scalars it would be written out, and compiled, once for each entry."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    shape = arrays[0].shape
    size = math.prod(shape)
    if size < _FEWEST_IN_VECTOR or not is_small(shape):
        return function(*arrays)
    padded = [jnp.pad(x.reshape(size), (0, max(_SHORTEST_VECTOR - size, 0))) for x in arrays]
    return function(*padded)[:size].reshape(shape)


def _entry(x: Array, i: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(x, i, axis, keepdims=False, allow_negative_indices=False)


def _with_row(x: Array, i: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, i, 0, allow_negative_indices=False)


def _cholesky(a: Array) -> Array:
    place = jnp.arange(len(a))

    def add_row(i: Array, upper: Array) -> Array:
        row = _entry(a, i, 1) - _entry(upper, i, 1) @ upper
        return _with_row(upper, i, jnp.where(place >= i, row * (1 / jnp.sqrt(_entry(row, i))), 0.0))

    factor = _for_rows(a, add_row, jnp.zeros_like(a)).T
    # A failed pivot makes all later ones NaN. XLA marks the whole triangle.
    return jnp.where((factor[-1, -1] > 0) | (place[:, None] < place), factor, jnp.nan)


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: object
) -> Array:
    if transpose_a == left_side:
        a = a.T
        lower = not lower
    b = b if left_side else b.T
    place = jnp.arange(len(a))

    def add_row(count: Array, x: Array) -> Array:
        i = count if lower else len(a) - 1 - count
        row = _entry(a, i)
        rest = _entry(b, i) - jnp.where(place < i if lower else place > i, row, 0.0) @ x
        return _with_row(x, i, rest if unit_diagonal else rest * (1 / _entry(row, i)))

    x = _for_rows(a, add_row, jnp.zeros_like(b))
    return x if left_side else x.T


def _lu(a: Array) -> tuple[Array, Array, Array]:
    rows, columns = jnp.arange(a.shape[0], dtype=jnp.int32), jnp.arange(a.shape[1])

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        best = jnp.argmax(jnp.where(rows >= k, abs(_entry(a, k, 1)), -1.0)).astype(jnp.int32)
        a, order = (_with_row(_with_row(x, best, _entry(x, k)), k, _entry(x, best)) for x in (a, order))
        row = _entry(a, k)
        shares = _entry(a, k, 1) / jnp.where(_entry(row, k) == 0, 1.0, _entry(row, k))
        below = jnp.where(columns == k, shares[:, None], jnp.where(columns > k, a - jnp.outer(shares, row), a))
        return jnp.where(rows[:, None] > k, below, a), _with_row(pivots, k, best), order

    return _for_rows(a, eliminate, (a, rows[: min(a.shape)], rows))


def _qr(a: Array, **_: object) -> tuple[Array, Array]:
    """Householder's reflections, with LAPACK's signs. Both factors are the thin ones."""
    rows = jnp.arange(len(a))
    count = min(a.shape)

    def reflect(mirror: Array, x: Array) -> Array:
        return x - jnp.outer(mirror, mirror @ x)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, mirrors = state
        column = _entry(upper, k, 1)
        pivot = _entry(column, k)
        below = jnp.where(rows > k, column, 0.0)
        length = jnp.where(pivot < 0, -1.0, 1.0) * jnp.sqrt(pivot**2 + below @ below)
        mirror = jnp.where(rows == k, pivot + length, below) / jnp.sqrt(length * (pivot + length))
        mirror = jnp.where(below @ below == 0, 0.0, mirror)
        return reflect(mirror, upper), _with_row(mirrors, k, mirror)

    upper, mirrors = _for_rows(a, eliminate, (a, jnp.zeros((count, len(a)), a.dtype)))
    basis = _for_rows(a, lambda k, x: reflect(_entry(mirrors, count - 1 - k), x), jnp.eye(len(a), count, dtype=a.dtype))
    return basis, jnp.triu(upper[:count])


def _cumulative(combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool) -> Array:
    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        total = jnp.where(state[0], row, combine(state[1], row))
        return (jnp.asarray(False), total), total

    rows = jnp.moveaxis(x, axis, 0)
    start = jnp.asarray(True), jnp.zeros(rows.shape[1:], x.dtype)
    return jnp.moveaxis(lax.scan(step, start, rows, reverse=reverse, unroll=is_small(x.shape))[1], 0, axis)


def _first_at(extreme: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: np.dtype) -> Array:
    (axis,) = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return jnp.where(is_extreme, lax.broadcasted_iota(index_dtype, x.shape, axis), x.shape[axis]).min(axis)


def _sort(keys: Array, *others: Array, dimension: int, **_: object) -> list[Array]:
    """By counting the entries that go before each. NaN goes last."""
    last = jnp.moveaxis(keys, dimension, -1)
    place = np.arange(keys.shape[dimension])
    own, other = last[..., :, None], last[..., None, :]
    less = (other < own) | ((own != own) & (other == other))
    more = (other > own) | ((other != other) & (own == own))
    rank = (less | (~more & (place < place[:, None]))).sum(-1)
    order = jnp.moveaxis(((rank[..., None, :] == place[:, None]) * place).sum(-1), -1, dimension)
    return [jnp.take_along_axis(x, order, dimension) for x in (keys, *others)]


def _inverse_erf(x: Array) -> Array:
    wide = x.astype(float)
    # The normal quantile would lose the digits of a small x, where three terms of the series are exact.
    near = wide * math.pi**0.5 / 2
    near *= 1 + near**2 / 3 + 7 * near**4 / 30
    far = -jnp.sign(wide) * ndtri((1 - abs(wide)) / 2) / 2**0.5
    return jnp.where(abs(wide) < _SMALL_ERF, near, jnp.where(abs(wide) <= 1, far, jnp.nan)).astype(x.dtype)


def join_words(words: Array, **_: object) -> Array:
    """The pairs of 32-bit words along the last axis, each as one of 64."""
    return words[..., 0].astype(jnp.uint64) << 32 | words[..., 1].astype(jnp.uint64)


def split_word(word: Array) -> Array:
    """The reverse of `join_words`."""
    return jnp.stack([word >> 32, word], axis=-1).astype(jnp.uint32)


def _hash_counters(
    key: Array, *, shape: tuple[int, ...], apply: Callable[..., Array] = _in_one_vector, **_: object
) -> Array:
    """Threefry of 0, 1, 2, …, which is what both new keys and random bits are."""

    def hashed(key: Array, counters: Array) -> Array:
        keys = jax.random.wrap_key_data(split_word(key), impl="threefry2x32")
        return join_words(jax.random.key_data(jnp.vectorize(jax.random.fold_in)(keys, counters)))

    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return apply(hashed, key.reshape(key.shape + (1,) * len(shape)), counters)


def _random_bits(key: Array, *, bit_width: int, **params: Any) -> Array:  # noqa: ANN401
    words = _hash_counters(key, **params)
    return words if bit_width == 64 else (words >> 32 ^ words).astype(f"uint{bit_width}")


EXPANSIONS: dict[str, Callable[..., Array | Sequence[Array]]] = {
    "cholesky": _each_matrix(_cholesky),
    "triangular_solve": _each_matrix(_triangular_solve),
    "qr": _each_matrix(_qr),
    "lu": _each_matrix(_lu),
    "cumsum": functools.partial(_cumulative, jnp.add),
    "cumprod": functools.partial(_cumulative, jnp.multiply),
    "cummax": functools.partial(_cumulative, jnp.maximum),
    "cummin": functools.partial(_cumulative, jnp.minimum),
    "argmax": functools.partial(_first_at, jnp.max),
    "argmin": functools.partial(_first_at, jnp.min),
    "sort": _sort,
    "erf_inv": functools.partial(_in_one_vector, _inverse_erf),
    "random_seed": lambda seed, **_: seed.astype(f"u{max(seed.dtype.itemsize, 4)}").astype(jnp.uint64),
    "random_wrap": join_words,
    "random_unwrap": split_word,
    "random_split": _hash_counters,
    "random_bits": _random_bits,
}
# Where each scalar is a vector already, there is none to fill.
IN_LANES: dict[str, Callable[..., Array]] = {
    "erf_inv": _inverse_erf,
    "random_split": functools.partial(_hash_counters, apply=operator.call),
    "random_bits": functools.partial(_random_bits, apply=operator.call),
}
