"""A while loop of unknown length that differentiates in reverse mode, for solvers that choose their own steps."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from dynx.runtime.forward_mode import with_forward_mode
from dynx.runtime.loops import select
from dynx.staging.leaves import partition
from dynx.staging.staged import Staged, stage

Progress = TypeVar("Progress")
State = TypeVar("State")
Choice = TypeVar("Choice")
Plan: TypeAlias = tuple[Progress, Choice, Array | bool] | tuple[Progress, Choice, Array | bool, State]


@runtime_checkable
class Realigning(Protocol):
    """The progress of a loop whose last state depends on where its steps fell."""

    def realigned(self, state: State, other: Self) -> State:
        """`state`, as a run that ended with the progress `other` would hold it. It is linear in `state`."""


class _TapeSize(NamedTuple):
    numbers: int
    fewest_steps: int
    most_steps: int

    def steps(self, row_size: int) -> int:
        return min(max(self.numbers // row_size, self.fewest_steps), self.most_steps)


# A filter keeps a tape for each gap, so that one is short.
_KEPT = _TapeSize(numbers=320, fewest_steps=2, most_steps=8)
# Replays share one, as long as the cache allows.
_REPLAYED = _TapeSize(numbers=2**18, fewest_steps=32, most_steps=512)
# A count of steps that is never reached.
_NO_END = 2**62


class _Schedule(NamedTuple, Generic[Progress]):
    """What decides the steps. It has no gradient."""

    running: Staged
    plan: Staged
    progress: Progress


class _Run(NamedTuple, Generic[Progress, State]):
    """The loop after `steps` accepted steps.

    A row of the tape holds a step's starting state and its choice. The tape is a ring, with the latest steps and
    one row for the attempt at the next.
    """

    steps: Array
    progress: Progress
    state: State
    tape: Array | None


class _Saved(NamedTuple, Generic[Progress, State]):
    """What the forward pass leaves for the backward one."""

    schedule: _Schedule[Progress]
    advance: Staged
    start: State
    tape: Array
    steps: Array
    end: Progress
    # For each constant of `advance`, `()` if it needs a gradient. These are empty pytrees, so they stay static.
    perturbed: list[tuple[()] | None]


class _Cotangents(NamedTuple, Generic[State]):
    """Of the constants of `advance`, summed over the steps undone so far, and of the state before those steps."""

    constants: list[Array]
    state: State


class _Unwinding(NamedTuple, Generic[State]):
    """The backward pass, with the steps before `stop` still to undo."""

    stop: Array
    tape: Array
    cotangents: _Cotangents[State]


@with_forward_mode
def adaptive_loop(
    running: Callable[[Progress], Array],
    plan: Callable[[Progress, State], Plan[Progress, Choice, State]],
    advance: Callable[[State, Choice], State],
    progress: Progress,
    state: State,
) -> tuple[Progress, State]:
    """While `running(progress)`: plan a step, and if the plan accepts it, take it.

    `plan(progress, state)` gives the next progress, a choice, and whether to go on to `advance(state, choice)`.
    A plan that has worked out that next state may give it too, and `advance` then runs only for derivatives.

    Gradients flow through `advance` alone, with the choices held fixed. Memory is bounded: steps that do
    not fit on the tape are replayed from the start. A replay is compiled apart, and rounding can lead it to other
    steps. So it runs to its own end, and a `Realigning` progress joins that to the first run's.
    """
    planner = stage(plan, progress, state).hoisted()
    _, choice, *_ = planner.abstract
    advancer = stage(advance, state, choice).hoisted()
    schedule = lax.stop_gradient(_Schedule(stage(running, progress), planner, progress))
    progress, state = _adaptive_loop(schedule, advancer, state)
    return lax.stop_gradient(progress), state


@jax.custom_jvp
def _advanced(advance: Staged, state: State, choice: object, planned: list[State]) -> State:
    return planned[0] if planned else advance(state, choice)


@_advanced.defjvp
def _advanced_jvp(primals: tuple[Staged, State, object, object], tangents: tuple[object, ...]) -> tuple[State, State]:
    """A Hessian takes the forward derivative of both passes. A loop within `advance` has one only under `vjp`."""
    *moving, choice, _ = primals
    return jax.jvp(lambda *at: jax.vjp(lambda f, state: f(state, choice), *at)[0], moving, list(tangents[:2]))


@jax.jit
def _attempt(plan: Staged, advance: Staged, progress: Progress, state: State) -> tuple[Progress, State, Array, Array]:
    """The next progress and state, whether that is a step, and its row of the tape. One trace serves all passes."""
    progress, choice, accepted, *planned = plan(progress, lax.stop_gradient(state))
    later = select(accepted, _advanced(advance, state, choice, planned), state)
    return progress, later, accepted, ravel_pytree((state, choice))[0]


def _run(
    schedule: _Schedule[Progress],
    advance: Staged,
    state: State,
    tape: Array | None,
    stop: Array | int,
) -> _Run[Progress, State]:
    """Take at most `stop` steps, and put them on the tape."""

    def step(run: _Run[Progress, State]) -> _Run[Progress, State]:
        progress, state, accepted, row = _attempt(schedule.plan, advance, run.progress, run.state)
        tape = run.tape
        if tape is not None:
            tape = lax.dynamic_update_index_in_dim(
                tape, row, lax.rem(run.steps, len(tape)), 0, allow_negative_indices=False
            )
        return _Run(run.steps + accepted, progress, state, tape)

    start = _Run(jnp.zeros((), int), schedule.progress, state, tape)
    return lax.while_loop(lambda run: schedule.running(run.progress) & (run.steps < stop), step, start)


def _blank_row(schedule: _Schedule[Progress], state: State) -> tuple[Array, Callable[[Array], tuple[State, object]]]:
    """A row of zeros for the tape, and the function that reads a state and a choice from a row."""
    _, choice, *_ = schedule.plan.abstract
    return ravel_pytree(jax.tree.map(jnp.zeros_like, (state, choice)))


@jax.custom_vjp
def _adaptive_loop(schedule: _Schedule[Progress], advance: Staged, state: State) -> tuple[Progress, State]:
    run = _run(schedule, advance, state, None, _NO_END)
    return run.progress, run.state


def _forward(
    schedule: _Schedule[Progress], advance: Staged, start: State
) -> tuple[tuple[Progress, State], _Saved[Progress, State]]:
    # Each leaf comes wrapped, with a flag that says whether it is differentiated.
    perturbed = [() if constant.perturbed else None for constant in jax.tree.leaves(advance)]
    schedule, advance, start = jax.custom_derivatives.custom_vjp_primal_tree_values((schedule, advance, start))
    row, _ = _blank_row(schedule, start)
    tape = lax.empty((_KEPT.steps(len(row)) + 1, len(row)), row.dtype)
    run = _run(schedule, advance, start, tape, _NO_END)
    assert run.tape is not None
    return (run.progress, run.state), _Saved(
        schedule, advance, start, run.tape[:-1], run.steps, run.progress, perturbed
    )


def _backward(saved: _Saved[Progress, State], cotangents: tuple[Progress, State]) -> tuple[None, Staged, State]:
    schedule, advance, start, tape, steps, end, perturbed = saved
    chosen = [flag is not None for flag in perturbed]
    parameters, rebuild = partition(advance, chosen)
    _, unravel = _blank_row(schedule, start)
    _, of_state = cotangents
    adjoint = jax.tree.map(
        lambda c: jnp.zeros(c.shape, c.dtype) if isinstance(c, jax.custom_derivatives.SymbolicZero) else c, of_state
    )
    is_taped = steps <= len(tape)
    longest = _REPLAYED.steps(tape.shape[1])
    tape = lax.dynamic_update_slice(lax.empty((longest + 1, tape.shape[1]), tape.dtype), tape, (0, 0))

    def unwind_segment(now: _Unwinding[State]) -> _Unwinding[State]:
        """Replay the last steps that fit on the tape, unless they are there already, and undo them."""
        replay = _run(schedule, advance, start, now.tape, jnp.where(is_taped, 0, now.stop))
        tape = replay.tape
        assert tape is not None
        stop = jnp.where(is_taped, steps, replay.steps)
        count = jnp.minimum(stop, longest)
        cotangents = now.cotangents
        if isinstance(replay.progress, Realigning) and isinstance(end, Realigning):
            _, pull_back = jax.vjp(functools.partial(replay.progress.realigned, other=end), start)
            adjoint = lax.cond(now.stop == _NO_END, pull_back, lambda same: (same,), cotangents.state)[0]
            cotangents = cotangents._replace(state=adjoint)

        def unwind(i: Array, later: _Cotangents[State]) -> _Cotangents[State]:
            state, choice = unravel(lax.dynamic_index_in_dim(tape, lax.rem(stop - 1 - i, len(tape)), keepdims=False))
            _, pull_back = jax.vjp(lambda p, s: rebuild(p)(s, choice), parameters, state)
            gradient, adjoint = pull_back(later.state)
            return _Cotangents(jax.tree.map(jnp.add, later.constants, gradient), adjoint)

        return _Unwinding(stop - count, tape, lax.fori_loop(0, count, unwind, cotangents))

    # A failed solve is long and has no gradient to give.
    failed = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(adjoint)]).any()
    stop = jnp.where(failed, 0, jnp.where(is_taped, steps, _NO_END))
    at_end = _Unwinding(stop, tape, _Cotangents(jax.tree.map(jnp.zeros_like, parameters), adjoint))
    gradient, adjoint = lax.while_loop(lambda now: now.stop > 0, unwind_segment, at_end).cotangents
    by_constant = [gradient.pop(0) if flag else None for flag in chosen]
    return None, jax.tree.unflatten(jax.tree.structure(advance), by_constant), adjoint


_adaptive_loop.defvjp(_forward, _backward, symbolic_zeros=True)
