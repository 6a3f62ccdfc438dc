"""The solver's settings and its loop.

With fixed steps everything is differentiated. With adaptive steps, the step sizes, gains and error
variances are the method's own choices and are held fixed; the gradient is then the same method's
solution of the sensitivity equation.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.models.checks import check_count, check_parameter
from dynx.ode.correction import Move, Spread, correct, correct_with_gains, linearize
from dynx.ode.equation import Equation
from dynx.ode.prior import Piece
from dynx.ode.step_control import Tolerance, step_factor
from dynx.tracing.loops import adaptive_loop
from dynx.tracing.node import Node

METHODS = ("EK1", "EK0", "DiagonalEK1")
CALIBRATIONS = ("global", "time_varying")
MOST_DENSE_ROWS = 4000
_END = 1 - 1e-14


class Follower(Protocol):
    """Something carried along the solution, which may also ask for shorter steps."""

    def follow(self, carried: Any, piece: Piece) -> Any:
        """The carried value after one more step."""

    def error(self, carried: Any, piece: Piece) -> Array:
        """Above 1 if the step is too long."""


class Control(NamedTuple):
    """The part of the loop's state that has no gradient."""

    time: Array
    last_step: Array
    next_step: Array
    last_error: Array
    steps: Array
    failed: Array
    tolerance: Tolerance
    spread: Spread | None


class Path(NamedTuple):
    """The part of the loop's state that has one."""

    rows: Array
    carried: Any
    spread: Spread | None


class Solver(Node):
    """The settings of the ODE filter. With `step_size` or `substeps` the steps are fixed."""

    order: int
    method: str = "EK1"
    calibration: str | None = None
    rtol: Any = 1e-6
    atol: Any = None
    step_size: Any = None
    substeps: int | None = None
    max_steps: int = 10_000

    def __post_init__(self) -> None:
        check_count("order", self.order)
        check_count("max_steps", self.max_steps)
        if self.order > 11:
            raise ValueError(f"order must be from 1 to 11, got {self.order}.")
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, got {self.method!r}.")
        if self.calibration not in (None, *CALIBRATIONS):
            raise ValueError(f"calibration must be one of {CALIBRATIONS}, got {self.calibration!r}.")
        check_parameter("rtol", self.rtol)
        if self.step_size is not None:
            check_parameter("step_size", self.step_size)
        if isinstance(self.atol, float | int):
            check_parameter("atol", self.atol, zero=True)

    @property
    def adaptive(self) -> bool:
        """Whether the tolerances choose the steps."""
        return self.step_size is None and self.substeps is None

    @property
    def time_varying(self) -> bool:
        """Whether each step has its own diffusion: the default with adaptive steps."""
        return self.calibration == "time_varying" if self.calibration else self.adaptive

    def check(self, equation: Equation, size: int) -> None:
        """Refuse an equation that these settings cannot solve."""
        if self.order < equation.order:
            raise ValueError(f"order={self.order} is too low for a second-order equation. Use order=2 or more.")
        if equation.algebraic is not None and self.method != "EK1":
            raise ValueError(f'method="{self.method}" cannot solve a DAE. Use method="EK1".')
        width = size // equation.order
        if equation.blocks(self.method, width) == 1 and width * (self.order + 1) > MOST_DENSE_ROWS:
            raise ValueError(f'{size} states are too many for a dense covariance. Use method="DiagonalEK1" or "EK0".')

    def fixed_count(self, span: Any) -> Array:
        """The number of equal steps over `span`."""
        count = 1.0 if self.step_size is None else jnp.ceil(abs(span) / self.step_size * (1 - 1e-7))
        return jnp.maximum(count, float(self.substeps or 1))

    def no_spread(self, equation: Equation, state: Array) -> Spread:
        """The uncertainty at an exact start: none."""
        size = len(state) // equation.order
        blocks = equation.blocks(self.method, size)
        factor = jnp.zeros((blocks, *[(self.order + 1) * size // blocks] * 2))
        return Spread(None if self.adaptive else factor, factor, jnp.zeros(size), jnp.zeros(()), jnp.zeros(()))

    def start(
        self, equation: Equation, state: Array, carried: Any, spread: Spread, first: float, noise: Any = 0.0
    ) -> tuple[Control, Path]:
        """The loop's state at time 0; an adaptive solve first tries the step `first`."""
        rows = equation.taylor_rows(state, self.order)
        step = jnp.asarray(first) if self.adaptive else 1 / self.fixed_count(equation.span)
        tolerance = Tolerance(self.rtol, self.atol, state, jnp.zeros_like(state), noise)
        zero, one = jnp.zeros(()), jnp.ones(())
        control = Control(zero, one, step, one, zero, step < 1e-8, tolerance, spread if self.adaptive else None)
        return control, Path(rows, carried, None if self.adaptive else spread)

    def march(
        self, equation: Equation, follower: Follower, control: Control, path: Path, until: Any, longest: float
    ) -> tuple[Control, Path]:
        """Step until time `until` is reached or passed. The last step of the solve lands on time 1."""

        def plan(control: Control, path: Path) -> tuple[Control, Move]:
            if self.adaptive:
                return self._plan_adaptive(equation, follower, control, path, longest)
            h = control.next_step
            move = Move((control.steps + 1) * h, h, control.last_step)
            failed = ~jnp.isfinite(path.rows[0]).all()
            time = jnp.where(failed, control.time, move.end)
            return control._replace(time=time, last_step=h, steps=control.steps + 1, failed=failed), move

        def advance(path: Path, move: Move) -> Path:
            predicted, spread = move.matrix(path.rows) @ path.rows, path.spread
            if spread is None:
                rows = correct_with_gains(equation, predicted, move)
            else:
                local = linearize(equation, self.method, predicted, move, spread.size, self.time_varying)
                rows, spread, _ = correct(equation, predicted, spread, move, local, self.time_varying)
            return Path(rows, follower.follow(path.carried, Piece(predicted, rows, move.end, move.length)), spread)

        return adaptive_loop(lambda c: ~c.failed & (c.time < until * _END), plan, advance, control, path)

    def _plan_adaptive(
        self, equation: Equation, follower: Follower, control: Control, path: Path, longest: float
    ) -> tuple[Control, Move]:
        assert control.spread is not None
        spread, tolerance, left = control.spread, control.tolerance, 1 - control.time
        before = equation.state(path.rows, control.last_step)

        def attempt(carry: Any) -> Any:
            h = left / jnp.ceil(left / jnp.minimum(carry[0], longest) - 1e-3)
            move = Move(control.time + h, h, control.last_step)
            predicted = move.matrix(path.rows) @ path.rows
            local = linearize(equation, self.method, predicted, move, spread.size, self.time_varying)
            piece = Piece(predicted, predicted - local.local_error, move.end, h)
            after = equation.state(piece.corrected, h)
            error = tolerance.error_norm(2 * equation.state(local.local_error, h), before, after, h)
            if self.method == "EK1":
                ratio = tolerance.rest_ratio(after, local.slope[0], equation.order, h)
                error = jnp.maximum(error, ratio ** (self.order + 1))
            error = jnp.maximum(error, follower.error(path.carried, piece))
            return (
                h * step_factor(error, control.last_error, self.order, control.steps == 0),
                error,
                (move, predicted, local),
            )

        def is_hopeless(h: Array) -> Array:
            return (h < 1e-15 * control.time + 1e-40) | ~jnp.isfinite(path.rows).all()

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, (control.next_step,))[2])
        first = (control.next_step, jnp.asarray(jnp.inf), blank)
        h, error, (move, predicted, local) = lax.while_loop(lambda c: ~(c[1] <= 1) & ~is_hopeless(c[0]), attempt, first)
        rows, new, gains = correct(equation, predicted, spread, move, local, self.time_varying)
        failed = ~(error <= 1) | (control.steps >= self.max_steps)
        time, tolerance = jnp.where(failed, control.time, move.end), tolerance.after(equation.state(rows, move.length))
        control = Control(time, move.length, h, error, control.steps + 1, failed, tolerance, new)
        return control, move._replace(gains=gains)

    def variance_scale(self, spread: Spread) -> Array:
        """The factor on all covariances: the diffusion's closed-form estimate, unless steps have their own."""
        return jnp.ones(()) if self.time_varying else spread.misfit / jnp.maximum(spread.steps, 1)


def explain_failure(solver: Solver, time: float, count: float) -> str:
    """Why a solve stopped at `time` after `count` steps."""
    if count == 0 and not solver.adaptive:
        return f"step_size={solver.step_size} needs more than 10^8 steps. Use a larger one."
    if not solver.adaptive:
        cause = "the solution blew up there, or the steps are too long for it. Use shorter steps, or adaptive ones"
    elif count > solver.max_steps:
        stiff = 'If the equation is stiff, use method="EK1"; else raise' if solver.method != "EK1" else "Raise"
        cause = f"it used all max_steps={solver.max_steps} steps. {stiff} max_steps, the order or rtol"
    else:
        cause = "the step size fell to zero. The solution probably blows up there, or the drift is not finite"
    return f"The ODE solve stopped at t = {time:.6g}: {cause}."
