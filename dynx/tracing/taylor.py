"""Push a truncated power series through any traceable function.

Nested `jvp` doubles the program with each order, and `jax.experimental.jet` lacks many primitives.
Three rules cover them all: a locally linear operation acts on each coefficient, a product is a Cauchy
product, and any other operation y = p(x) is the integral of y' = jvp(p)(x, x'), one order shorter.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.tracing.degree import BILINEAR, LINEAR
from dynx.tracing.program import Op
from dynx.tracing.staging import stage

_LOCALLY_LINEAR = LINEAR | {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "sort", "rem"}
_LOCALLY_CONSTANT = {"sign", "floor", "ceil", "round", "stop_gradient"}


@dataclass(frozen=True)
class _Series:
    coefficients: Array


def push_series(function: Callable[..., Any], *series: Array) -> Any:
    """The coefficients of `function(*x(t))` from those of `x(t)`; axis 0 counts the powers of t."""
    staged = stage(function, *(x[0] for x in series))
    outputs = staged.signature.program.run(staged.constants, list(map(_Series, series)), _apply)
    return staged.signature.result.unflatten([_coefficients(y, len(series[0])) for y in outputs])


def _coefficients(value: Any, length: int) -> Array:
    if isinstance(value, _Series):
        return value.coefficients
    return _shift(jnp.asarray(value)[None], 0, length - 1)


def _shift(x: Array, before: int, after: int = 0) -> Array:
    return jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))


def _apply(op: Op, *values: Any) -> list[Any]:
    moving = [i for i, value in enumerate(values) if isinstance(value, _Series)]
    at_zero = [v.coefficients[0] if i in moving else v for i, v in enumerate(values)]
    outputs, name = op(*at_zero), op.primitive.name
    real = [k for k, y in enumerate(outputs) if jnp.issubdtype(y.dtype, jnp.floating)]
    if not moving or not real or name in _LOCALLY_CONSTANT:
        return outputs
    series = [values[i].coefficients for i in moving]
    length = len(series[0])
    if length == 1:
        return outputs

    def function(*x: Array) -> list[Array]:
        given = dict(zip(moving, x, strict=True))
        results = op(*(given.get(i, value) for i, value in enumerate(at_zero)))
        return [results[k] for k in real]

    if name in BILINEAR and len(moving) == 2:
        return [_Series(_cauchy_product(lambda a, b: op(a, b)[0], *series))]
    if name == "div" and 1 in moving:
        return [_Series(push_series(lambda a, b: a * b**-1, *(_coefficients(v, length) for v in values)))]
    if name in _LOCALLY_LINEAR | BILINEAR | {"div"}:
        start = [x[0] for x in series]
        tails = jax.vmap(lambda *dx: jax.jvp(function, start, list(dx))[1])(*(x[1:] for x in series))
    else:
        powers = np.arange(1.0, length)
        rates = push_series(
            lambda *both: jax.jvp(function, both[: len(moving)], both[len(moving) :])[1],
            *(x[:-1] for x in series),
            *((x[1:].T * powers.astype(x.dtype)).T for x in series),
        )
        tails = [(rate.T / powers.astype(rate.dtype)).T for rate in rates]
    for k, tail in zip(real, tails, strict=True):
        outputs[k] = _Series(jnp.concatenate([outputs[k][None], tail]))
    return outputs


def _cauchy_product(multiply: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    by_each = jax.vmap(multiply, in_axes=(None, 0))
    return functools.reduce(jnp.add, (_shift(by_each(a[i], b[: len(b) - i]), i) for i in range(len(a))))
