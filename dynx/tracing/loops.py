"""The loops that the algorithms run on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.tracing.staging import Staged, stage

_STORED_NUMBERS = 2**19
_TAPE, _REPLAY_NUMBERS = 16, 8000


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` on every leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it holds for any member. A `cond` on it still skips a branch there."""
    return flag


anywhere.def_vmap(lambda size, batched, flags: (anywhere(flags.any()), False))


def or_else(quick: Array, careful: Callable[[], Array]) -> Array:
    """`quick` if it is finite, else `careful()`, which costs nothing to run or differentiate until then."""
    return lax.cond(anywhere(~jnp.isfinite(quick).all()), jax.checkpoint(careful), lambda: quick)


def map_rows(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function` of each row. A CPU core is fastest on one at a time, and an accelerator on all at once."""
    return lax.map(function, rows) if jax.default_backend() == "cpu" else jax.vmap(function)(rows)


def take(tree: Any, index: Any) -> Any:
    """Index every leaf along its first axis."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], tree)


def concatenate(*trees: Any) -> Any:
    """Join every leaf along its first axis."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def is_perturbed(tangent: Any) -> bool:
    """Whether a tangent, as a rule with symbolic zeros is given it, can be other than zero."""
    return not isinstance(tangent, jax.custom_derivatives.SymbolicZero) and tangent.dtype != jax.dtypes.float0


def partition(tree: Any, chosen: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves flagged in `chosen`, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, flag in enumerate(chosen) if flag]

    def rebuild(values: list[Any]) -> Any:
        new = dict(zip(places, values, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], rebuild


def scan(step: Callable[[Any, Any], Any], start: Any, rows: Any, *, reverse: bool = False) -> Any:
    """`lax.scan`, with constant work moved out of the loop, and checkpoints if the loop is long."""
    length = len(jax.tree.leaves(rows)[0])
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    body = stage(step, start, row).hoisted()
    run = functools.partial(lax.scan, lambda state, row: body(state, row), reverse=reverse)
    state_size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(start))
    if length * state_size <= 16 * _STORED_NUMBERS or reverse:
        return run(start, rows)

    chunks = length // max(_STORED_NUMBERS // state_size, int(length**0.5))
    head = length - length % chunks
    folded = jax.tree.map(lambda leaf: leaf[:head].reshape(chunks, head // chunks, *leaf.shape[1:]), rows)
    state, outputs = lax.scan(jax.checkpoint(run, prevent_cse=False), start, folded)
    outputs = jax.tree.map(lambda leaf: leaf.reshape(head, *leaf.shape[2:]), outputs)
    if head == length:
        return state, outputs
    state, rest = run(state, take(rows, slice(head, None)))
    return state, concatenate(outputs, rest)


def prefix_scan(combine: Callable[[Any, Any], Any], elements: Any, *, reverse: bool = False) -> Any:
    """An associative scan in log2(T) rounds. Unlike `lax.associative_scan`, it traces `combine` once."""
    length, direction = len(jax.tree.leaves(elements)[0]), -1 if reverse else 1

    def one_round(elements: Any, distance: Array) -> tuple[Any, None]:
        source = jnp.arange(length) - direction * distance
        combined = jax.vmap(combine)(take(elements, source % length), elements)
        return jax.vmap(select)((source >= 0) & (source < length), combined, elements), None

    return lax.scan(one_round, elements, 2 ** jnp.arange((length - 1).bit_length()))[0]


def adaptive_loop(
    running: Callable[[Any], Array],
    plan: Callable[[Any, Any], tuple[Any, Any]],
    advance: Callable[[Any, Any], Any],
    control: Any,
    state: Any,
) -> tuple[Any, Any]:
    """A while loop of unknown length that differentiates in reverse mode.

    While `running(control)`: `control, choice = plan(control, state)`, then
    `state = advance(state, choice)`. Gradients flow through `advance` alone, with the choices held
    fixed. Memory is bounded: steps that do not fit on the tape are replayed from the start.
    """
    planner = stage(plan, control, state).hoisted()
    advancer = stage(advance, state, planner.abstract[1]).hoisted()
    schedule = lax.stop_gradient((stage(running, control), planner, control))
    control, state = _adaptive_loop(schedule, advancer, state)
    return lax.stop_gradient(control), state


def _record(schedule: Any, advance: Staged, state: Any, tape: Any, first: Any, stop: Any) -> Any:
    running, plan, control = schedule

    def step(carry: Any) -> Any:
        count, control, state, tape = carry
        control, choice = plan(control, state)
        if tape is not None:
            place = jnp.maximum(count - first, 0)
            tape = jax.tree.map(
                lambda old, new: lax.dynamic_update_index_in_dim(old, new, place, 0), tape, (state, choice)
            )
        return count + 1, control, advance(state, choice), tape

    return lax.while_loop(lambda c: running(c[1]) & (c[0] < stop), step, (0, control, state, tape))


@jax.custom_vjp
def _adaptive_loop(schedule: Any, advance: Staged, state: Any) -> Any:
    return _record(schedule, advance, state, None, 0, 2**62)[1:3]


def _forward(*primals: Any) -> Any:
    perturbed = [() if constant.perturbed else None for constant in primals[1].constants]
    schedule, advance, start = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    entry = (start, schedule[1].abstract[1])
    tape = jax.tree.map(lambda leaf: jnp.zeros((_TAPE, *leaf.shape), leaf.dtype), entry)
    count, control, state, tape = _record(schedule, advance, start, tape, 0, 2**62)
    return (control, state), (schedule, advance, start, tape, count, perturbed)


def _backward(saved: Any, cotangents: Any) -> Any:
    schedule, advance, start, tape, count, perturbed = saved
    chosen = [flag is not None for flag in perturbed]
    parameters, rebuild = partition(advance, chosen)
    adjoint = jax.tree.map(
        lambda c: jnp.zeros(c.shape, c.dtype) if isinstance(c, jax.custom_derivatives.SymbolicZero) else c,
        cotangents[1],
    )
    longest = min(max(_REPLAY_NUMBERS * _TAPE // max(x.size for x in jax.tree.leaves(tape)), 2 * _TAPE), 128)
    tape = jax.tree.map(lambda x: jnp.pad(x, [(0, longest - _TAPE)] + [(0, 0)] * (x.ndim - 1)), tape)

    def unwind_segment(carry: Any) -> Any:
        stop, tape, sums = carry
        first = jnp.maximum(stop - longest, 0)
        tape = _record(schedule, advance, start, tape, first, jnp.where(count > _TAPE, stop, 0))[3]

        def unwind(i: Array, sums: Any) -> Any:
            state, choice = jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(x, stop - first - 1 - i, keepdims=False), tape
            )
            _, pull_back = jax.vjp(lambda p, s: rebuild(p)(s, choice), parameters, state)
            gradient, adjoint = pull_back(sums[1])
            return jax.tree.map(jnp.add, sums[0], gradient), adjoint

        return first, tape, lax.fori_loop(0, stop - first, unwind, sums)

    # A failed solve is long and has no gradient to give.
    failed = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(adjoint)]).any()
    carry = (jnp.where(failed, 0, count), tape, (jax.tree.map(jnp.zeros_like, parameters), adjoint))
    gradient, adjoint = lax.while_loop(lambda c: c[0] > 0, unwind_segment, carry)[2]
    by_constant = [gradient.pop(0) if flag else None for flag in chosen]
    return None, Staged(advance.signature, by_constant), adjoint


_adaptive_loop.defvjp(_forward, _backward, symbolic_zeros=True)
