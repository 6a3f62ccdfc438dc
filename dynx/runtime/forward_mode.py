"""Forward-mode derivatives of a loop that has a rule for reverse mode alone.

JAX gives a function a rule for one mode. But dynx traces a call anew for each derivative, and knows then
which mode it is for. In forward mode the loop carries its state's tangent along as more state, and so can
still be differentiated in reverse: an extended Kalman filter needs both, for a step that calls `solve_ivp`.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Tree
from dynx.staging.leaves import is_perturbed, partition
from dynx.staging.staged import Staged, stage

Progress = TypeVar("Progress")
State = TypeVar("State")
# A function like `adaptive_loop`, which gives its last progress and state.
Loop = Callable[..., tuple]
AnyLoop = TypeVar("AnyLoop", bound=Loop)

# How many forward derivatives will be taken of the code that is being traced, before any in reverse.
_ORDER = jax.make_user_context(0)


def forward_mode() -> AbstractContextManager[None]:
    """A context for tracing code whose next derivative is a forward one."""
    return _ORDER(_ORDER.value + 1)


def reverse_mode() -> AbstractContextManager[None]:
    """A context for tracing code whose next derivative, if any, is in reverse."""
    return _ORDER(0)


def is_forward_mode() -> bool:
    """Whether the code that is being traced must do without `custom_vjp`."""
    return bool(_ORDER.value)


def with_forward_mode(loop: AnyLoop) -> AnyLoop:
    """Decorate `loop(running, plan, advance, progress, state)`, whose plan gives the choice for `advance` second."""
    return cast(AnyLoop, functools.wraps(loop)(lambda *args: _loop_of_order(loop, _ORDER.value, *args)))


def _loop_of_order(
    loop: Loop, order: int, running: Callable, plan: Callable, advance: Callable, progress: Progress, state: State
) -> tuple[Progress, State]:
    if not order:
        with reverse_mode():
            return loop(running, plan, advance, progress, state)
    planner = stage(plan, progress, state)
    schedule = lax.stop_gradient((stage(running, progress), planner, progress))
    _, choice, *_ = planner.abstract
    return _staged_loop(loop, order, schedule, stage(advance, state, choice), state)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _staged_loop(
    loop: Loop, order: int, schedule: tuple[Staged, Staged, Progress], advance: Staged, state: State
) -> tuple[Progress, State]:
    running, plan, progress = schedule
    return _loop_of_order(loop, 0, running, plan, advance, progress, state)


def _with_tangent(
    loop: Loop,
    order: int,
    primals: tuple[tuple[Staged, Staged, Progress], Staged, State],
    tangents: tuple[object, Staged, State],
) -> tuple[tuple[Progress, State], tuple[Progress, State]]:
    (running, plan, progress), advance, state = primals
    _, d_advance, d_state = tangents
    moves = list(map(is_perturbed, jax.tree.leaves(d_advance)))
    parameters, with_parameters = partition(advance, moves)
    directions = partition(d_advance, moves)[0]
    is_real = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(state)]
    slopes = [t if is_perturbed(t) else jnp.zeros(t.shape, t.dtype) for t in partition(d_state, is_real)[0]]

    # A value and its slope share an array, so that `vmap` maps both or neither, as a reverse rule needs.
    def join(state: State, slopes: list[Array]) -> State:
        reals, with_reals = partition(state, is_real)
        return with_reals([jnp.stack(pair) for pair in zip(reals, slopes, strict=True)])

    def split(both: State) -> tuple[State, list[Array]]:
        pairs, with_reals = partition(both, is_real)
        return with_reals([pair[0] for pair in pairs]), [pair[1] for pair in pairs]

    def advance_both(both: State, choice: object) -> State:
        state, slopes = split(both)
        reals, with_reals = partition(state, is_real)
        state, tangent = jax.jvp(
            lambda parameters, reals: with_parameters(parameters)(with_reals(reals), choice),
            (parameters, reals),
            (directions, slopes),
        )
        return join(state, partition(tangent, is_real)[0])

    def plan_both(progress: Progress, both: State) -> object:
        # A next state that the plan gives would have no tangent.
        return plan(progress, split(both)[0])[:3]

    progress, both = _loop_of_order(loop, order - 1, running, plan_both, advance_both, progress, join(state, slopes))
    state, slopes = split(both)
    return (progress, state), (_no_tangent(progress), partition(_no_tangent(state), is_real)[1](slopes))


def _no_tangent(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.custom_derivatives.SymbolicZero(jax.typeof(leaf).to_tangent_aval()), tree)


_staged_loop.defjvp(_with_tangent, symbolic_zeros=True)
