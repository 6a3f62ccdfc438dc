"""Run a long scan in windows, so that its inner loop touches only small arrays.

XLA gives up on compiling a loop as one function when two of its operations each touch 256 kB, and it
counts the whole of a stacked input or output, though a step touches one row.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

_WINDOW_BYTES, _SHORTEST_WINDOW = 40_000, 4


def _stacked(outer: Any, inner: Any) -> list[bool]:
    return [a.aval.ndim > b.aval.ndim for a, b in zip(outer, inner, strict=True)]


def window_length(eqn: Any) -> int | None:
    """How many steps of this `scan` to take at a time; `None` to leave it whole."""
    body = eqn.params["jaxpr"].jaxpr
    outer, inner = [*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars]
    if any(v.aval.sharding.mesh.size > 1 for v in outer + inner):
        return None  # tracing the body again would have to reproduce its sharded types
    rows = [v.aval for v, stacked in zip(inner, _stacked(outer, inner), strict=True) if stacked]
    longest = _WINDOW_BYTES // max([aval.size * aval.dtype.itemsize for aval in rows] + [1])
    length = eqn.params["length"]
    return math.ceil(length / math.ceil(length / longest)) if rows and _SHORTEST_WINDOW <= longest < length else None


def windowed_scan(eqn: Any, window: int, *args: Any) -> list[Any]:
    """What the `scan` equation `eqn` gives for `args`."""
    body, length, reverse = eqn.params["jaxpr"], eqn.params["length"], eqn.params["reverse"]
    carried = _stacked(eqn.outvars, body.jaxpr.outvars).count(False)
    first_row = _stacked(eqn.invars, body.jaxpr.invars).count(False)
    constants, start, rows = args[: first_row - carried], list(args[first_row - carried : first_row]), args[first_row:]
    count = math.ceil(length / window)
    spare = count * window - length

    def run_window(index: Any, state: Any) -> Any:
        # The short window goes first, so that the next one overwrites what it did not reach.
        done = jnp.maximum(index * window - spare, 0)
        offset = length - window - done if reverse else done
        inputs = [lax.dynamic_slice_in_dim(x, offset, window, allow_negative_indices=False) for x in rows]

        def step(i: Any, inner: Any) -> Any:
            place = window - 1 - i if reverse else i
            row = [lax.dynamic_index_in_dim(x, place, keepdims=False, allow_negative_indices=False) for x in inputs]
            results = jaxpr_as_fun(body)(*constants, *inner[0], *row)
            return results[:carried], _write(inner[1], [y[None] for y in results[carried:]], place)

        carry, buffers = lax.fori_loop(0, window - spare * (index == 0), step, state[:2])
        return carry, buffers, _write(state[2], buffers, offset)

    def blank(size: int) -> list[Any]:
        return [jnp.zeros((size, *v.aval.shape[1:]), v.aval.dtype) for v in eqn.outvars[carried:]]

    carry, _, outputs = lax.fori_loop(0, count, run_window, (start, blank(window), blank(length)))
    return [*carry, *outputs]


def _write(targets: list[Any], values: list[Any], place: Any) -> list[Any]:
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_slice_in_dim(x, y, place, 0, allow_negative_indices=False), targets, values
    )
