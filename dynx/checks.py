"""Argument checks and size limits. Traced values pass here and give `-inf` later."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import AnyArray, Numbers, Real

Value = TypeVar("Value")

# A covariance of this many rows takes 800 MB.
MOST_ENTRIES = 10_000
# As doubles these take 8 GB.
MOST_STORED_NUMBERS = 10**9
# In correlations, how far a covariance may be from symmetric, and the sum with its transpose from semidefinite.
_MOST_ASYMMETRY = 1e-2
_MOST_INDEFINITENESS = 1e-4
# Takes the place of a variance of zero, so that any covariance with that entry shows as a huge correlation.
_TINY_VARIANCE = 1e-150


def is_traced(*values: object) -> bool:
    """Whether any leaf of `values` has no value yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def numpy_for(*values: object) -> ModuleType:
    """NumPy, which keeps known values known under `jit`, unless some are traced."""
    return jnp if is_traced(values) else np


def holds_arrays(value: object) -> bool:
    """Whether any leaf of `value` is an array."""
    return any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))


def as_array(value: Numbers) -> AnyArray:
    """An array. Python and NumPy numbers stay on the host, so they keep double precision.

    They are copied: see `dynx.runtime.precision.detached`.
    """
    array = value if isinstance(value, jax.Array) else jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if jnp.iscomplexobj(array):
        raise TypeError("dynx takes real numbers, and got complex ones. Give the real and imaginary parts as entries.")
    return array if isinstance(array, jax.Array) else np.array(array, dtype=float)


def as_matrix(name: str, value: Numbers, rows: int | None = None, columns: int | None = None) -> AnyArray:
    """A matrix of the given sizes. A scalar or a vector stands for the only matrix it can fill."""
    matrix = given = as_array(value)
    if matrix.ndim < 2:
        matrix = matrix.reshape((-1, 1) if (rows or 1) > 1 or columns == 1 else (1, -1))
    if matrix.ndim > 2 or any(n not in (None, m) for n, m in zip((rows, columns), matrix.shape, strict=True)):
        expected = f"({rows or 'any'}, {columns or 'any'})"
        raise ValueError(f"{name} must have shape {expected}, got {given.shape}.{batch_hint(matrix.ndim > 2)}")
    return matrix


def as_vector(name: str, value: Numbers, size: int) -> AnyArray:
    """A vector of this size. Nothing is broadcast."""
    vector = as_array(value)
    if vector.shape != (size,) and not (size == 1 and vector.ndim == 0):
        raise ValueError(f"{name} must have shape ({size},), got {vector.shape}.{batch_hint(vector.ndim > 1)}")
    return vector.reshape(size)


def as_covariance(name: str, value: Numbers, size: int) -> AnyArray:
    """A covariance matrix. A scalar or a vector gives the diagonal."""
    check_entries(name, size)
    cov = as_array(value)
    if cov.shape in ((), (size,)):
        cov = cov * np.eye(size)
    cov = as_matrix(name, cov, size, size)
    if not is_traced(cov):
        _check_covariance(name, np.asarray(cov, dtype=float))
    return cov


def _check_covariance(name: str, cov: np.ndarray) -> None:
    variance = np.diag(cov)
    if not np.isfinite(cov).all() or variance.min() < 0:
        raise ValueError(
            f"{name} has a negative or non-finite variance: its diagonal is {variance}. Use variances >= 0."
        )
    std = np.sqrt(np.where(variance > 0, variance, _TINY_VARIANCE))
    correlation = cov / np.outer(std, std)
    asymmetry = abs(correlation - correlation.T).max()
    if asymmetry > _MOST_ASYMMETRY or np.linalg.eigvalsh(correlation + correlation.T)[0] < -_MOST_INDEFINITENESS:
        raise ValueError(f"{name} must be symmetric and positive semidefinite. For a factor L, pass L @ L.T.")


def check_parameter(name: str, value: Real | AnyArray, *, zero: bool = False) -> None:
    """Refuse anything but one positive number, or zero if allowed."""
    if np.ndim(value):
        raise ValueError(f"{name} must be one number, got shape {np.shape(value)}.{batch_hint(True)}")
    if not is_traced(value) and not (0 < float(value) < np.inf or (zero and float(value) == 0)):
        allowed = "zero or positive" if zero else "positive"
        raise ValueError(f"{name} must be {allowed} and finite, got {value}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def check_entries(name: str, count: int) -> None:
    """Refuse a law over too many sensors or states, before its covariance is made."""
    if count > MOST_ENTRIES:
        raise ValueError(
            f"{name} is over {count:,} values, more than the limit of {MOST_ENTRIES:,}. "
            "Pool the sensors, or split them into the series of a panel."
        )


def check_storage(cause: str, numbers: int) -> None:
    """Refuse a setting before memory is taken for it."""
    if numbers > MOST_STORED_NUMBERS:
        raise ValueError(f"{cause} takes {numbers:.2g} numbers, more than the limit of 10^9. Use fewer.")


@contextlib.contextmanager
def written_in_jax(name: str) -> Iterator[None]:
    """Explain the errors that come of tracing a function that was written for NumPy."""
    needs_values = (
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
        jax.errors.ConcretizationTypeError,
    )
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        # NumPy wraps the error that it meets when it fills an array.
        if not isinstance(error, needs_values) and not isinstance(error.__cause__, needs_values):
            raise
        raise TypeError(
            f"{name} is traced by JAX, so it cannot hand its arguments to NumPy, math or a Python `if`. "
            "Use jax.numpy, jnp.where for a branch, and jnp.asarray on a table before indexing it."
        ) from error


def nonnegative(scale: Real | AnyArray) -> Array:
    """`scale`, with NaN for a negative value, which squaring would otherwise hide."""
    return jnp.where(scale < 0, jnp.nan, jnp.asarray(scale, float))


def check_call(name: str, function: object, arguments: str, keywords: tuple[str, ...] = ()) -> None:
    """Refuse a function that cannot be called with these positional arguments and keywords."""
    call = ", ".join([arguments, *keywords])
    if not callable(function):
        raise TypeError(f"{name} must be a function of ({call}), got {type(function).__name__}.")
    try:
        inspect.signature(function).bind(*arguments.split(", "), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{name} is called with ({call}) but {error}. Write it as `lambda {call}: ...`.") from None


def accepted(function: Callable[..., object], keywords: Mapping[str, Value], after: int) -> dict[str, Value]:
    """Those of `keywords` that `function` names after its first `after` parameters."""
    names = list(inspect.signature(function).parameters)[after:]
    return {name: value for name, value in keywords.items() if name in names}


def batch_hint(applies: bool) -> str:
    """The cure for a stray batch axis."""
    return " For one model per series, use dsx.batched(build, **params)." if applies else ""
