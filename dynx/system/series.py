"""A series as the algorithms see it: one row for each time at which anything happens."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import Control, Real, Tree
from dynx.runtime.loops import scan, take
from dynx.runtime.node import Node

State = TypeVar("State")
Output = TypeVar("Output")

# The gap, as a share of the largest time, by which a traced event follows a row that is at the same time.
NUDGE = 1e-13


class Event(NamedTuple):
    """One event, or a slot that holds none.

    Attributes:
        jumps: Whether `jump` is called, with these `values`.
        cycle: If any dose is at steady state, this one's interval and the length of its infusion; else zeros.
        rates: The rate of that infusion into each state.
    """

    jumps: Array
    values: Array
    cycle: Array | None
    rates: Array | None


class Jumps(NamedTuple):
    """What happens to the state at the start of a move.

    Attributes:
        resets: Which accumulators go to zero.
        lasts: Whether time passes after that, if it need not: a reset may come between two rows at one time.
        events: As many slots as there are ever events at one time.
    """

    resets: Array | None
    lasts: Array | None
    events: Event | None


class Inputs(NamedTuple):
    """What a model's function is given besides the state. For an observation `t_next` is `t`.

    Attributes:
        jumps: In a move, if the model has accumulators or the series has events.
        censored: In an observation, if any are censored, `(m,)`: 1 where the truth lies below the value, -1 above.
    """

    u: Control
    t: Real
    t_next: Real
    dt: Real
    regime: int | Array | None  # `None` in a stored row, until `Series.fill` sets it
    jumps: Jumps | None = None
    censored: Array | None = None


class Step(NamedTuple):
    """One row: a move to its time, then an observation there.

    Attributes:
        move: The inputs of the transition from the previous row.
        here: The inputs of the observation model.
        moves: False in the first row and at a repeated time, where the state stays as it is, unless an
            accumulator is reset there.
        y: The observed values, `(m,)`, with zero where they are missing.
        seen: Which entries of `y` are data.
        key: A random key of the row's own.
        centre_before, centre: If given, the states about which to linearize the move and the observation.
        bend: If given, quadrature reads the sensors at `bend(x)`, which a linearized state x stands for.
    """

    move: Inputs
    here: Inputs
    moves: Array
    y: Array
    seen: Array
    key: Array
    centre_before: Array | None = None
    centre: Array | None = None
    bend: Callable[[Array], Array] | None = None

    @property
    def takes_time(self) -> Array:
        """`moves`, but for a move that only resets accumulators."""
        jumps = self.move.jumps
        return self.moves if jumps is None or jumps.lasts is None else self.moves & jumps.lasts

    def in_regime(self, regime: int | Array) -> "Step":
        """The same row with the model in one regime."""
        return self._replace(move=self.move._replace(regime=regime), here=self.here._replace(regime=regime))


class Series(Node):
    """All rows. The first is at `t0`.

    A field that is the same in every row is held once, so that work which depends on it alone leaves
    the loop: `spacing` is the gap if all gaps are equal, and `complete` says that nothing is missing.
    `regular` says that every row after the first moves.
    """

    rows: Step
    spacing: Array | None
    key: Array
    complete: bool = False
    regular: bool = False
    previous: Any = None  # a filter state to go on from, in the place of the initial condition

    @property
    def length(self) -> int:
        """The number of rows."""
        return len(self.rows.moves)

    def fill(self, row: Step) -> Step:
        """A stored row with its shared fields put in; `rows.key` holds the rows' numbers."""
        if self.spacing is not None:
            row = row._replace(move=row.move._replace(dt=self.spacing))
        if self.complete:
            row = row._replace(seen=cast(Array, np.ones(row.y.shape, bool)))  # NumPy's, so that `is_complete` can tell
        return row._replace(key=jax.random.fold_in(self.key, row.key)).in_regime(0)

    def at(self, index: int | Array) -> Step:
        """One row."""
        return self.fill(take(self.rows, index))

    def scan(
        self, function: Callable[..., tuple[State, Output]], start: State, *extras: object, reverse: bool = False
    ) -> tuple[State, Output]:
        """Run `function(state, step, *extras of the row) -> (state, output)` along the rows."""

        def one_row(state: State, row: tuple[Step, tuple[object, ...]]) -> tuple[State, Output]:
            stored, own_extras = row
            return function(state, self.fill(stored), *own_extras)

        return scan(one_row, start, (self.rows, extras), reverse=reverse)

    def map(self, function: Callable[..., Output], *extras: object) -> Output:
        """`function(step, *extras of the row)` for all rows at once."""
        return jax.vmap(lambda row, *rest: function(self.fill(row), *rest))(self.rows, *extras)

    def data_rows(self) -> Array:
        """For each row, the first with data from it on before the next move; else itself.

        Traced times have spare rows, so a move need not end in the row that holds its time's data.
        """
        numbers = jnp.arange(self.length)
        found = lax.cummin(jnp.where(self.rows.seen.any(1), numbers, self.length - 1), reverse=True)
        moves_so_far = jnp.cumsum(self.rows.moves)
        return jnp.where(moves_so_far[found] == moves_so_far, found, numbers)

    def with_rows(self, **fields: Any) -> "Series":  # noqa: ANN401
        """The series with some fields of its rows replaced."""
        return self.replace(rows=self.rows._replace(**fields))


def is_complete(seen: Array | None) -> bool:
    """Whether it is known, before the filter runs, that no value of a row is missing."""
    return seen is None or (isinstance(seen, np.ndarray) and bool(seen.all()))


def previous_row(tree: Tree) -> Tree:
    """Each row's predecessor; the first row stands for its own."""
    return jax.tree.map(lambda leaf: jnp.concatenate([leaf[:1], leaf[:-1]]), tree)
