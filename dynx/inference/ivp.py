"""A probabilistic ODE solve with no data, called as SciPy's is."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dynx.aliases import AnyArray, Numbers, Real, StateFunction
from dynx.checks import (
    as_array,
    as_matrix,
    as_vector,
    check_count,
    check_parameter,
    check_storage,
    is_traced,
    numpy_for,
    written_in_jax,
)
from dynx.data.timeline import check_size
from dynx.engine.context import no_handlers
from dynx.inference.tolerances import Tolerance, as_atol, refuse_unused_tolerances
from dynx.models.evolutions import ContinuousTimeStateEvolution, SecondOrderStateEvolution
from dynx.models.first_order import algebraic_projector, first_order
from dynx.models.triggers import Trigger, check_triggers
from dynx.ode.held_evolution import HeldEvolution
from dynx.ode.initial_value import Draws, InitialValueProblem, Marginals, SmoothProblem, Solve, solve_at_own_steps
from dynx.ode.piecewise_problem import PiecewiseProblem
from dynx.ode.solver import Solver
from dynx.ode.staged_equation import StagedEquation
from dynx.results.result import raw_key
from dynx.runtime.precision import Precise, Precision
from dynx.staging.equality import comparable
from dynx.staging.indices import first_overrun
from dynx.staging.staged import Staged, stage
from dynx.staging.switches import may_switch
from dynx.system.indices import map_staged

Setting = TypeVar("Setting")

_DEFAULT_RTOL = 1e-6
# Single-precision times may pass the ends of the span by this share of it, through rounding.
_END_ROUNDING = 1e-6


class Derivative(NamedTuple):
    """A derivative of an `ODESolution` at its `T` times: the `mean` and the solver's `std`, each `(T, d)`."""

    mean: Array
    std: Array


class ODESolution(Precise):
    """What `solve_ivp` returns: the solution's Gaussian law at `T` times, for `d` states.

    `t`, `y` and `success` are as in SciPy.

    Attributes:
        times: The times, `(T,)`.
        mean: The solution, `(T, d)`.
        std: The solver's standard deviation for each entry of `mean`, `(T, d)`.
        num_steps: The number of steps that the solver took.

    Examples:
        >>> solution = dsx.solve_ivp(lambda t, y: y * (1 - y), (0, 5), [0.1], t_eval=[5.0])
        >>> solution.times, solution.mean.shape, solution.success
        (array([5.]), (1, 1), True)
    """

    times: AnyArray
    mean: Array
    std: Array
    num_steps: Array
    # `sample` and `derivative` solve the problem again, at these fractions of its span.
    problem: InitialValueProblem
    fractions: AnyArray

    @property
    def t(self) -> AnyArray:
        """`times`."""
        return self.times

    @property
    def y(self) -> Array:
        """`mean` with time along the last axis, `(d, T)`."""
        return self.mean.mT

    @property
    def success(self) -> bool | Array:
        """Whether the solve reached every time. Only a traced one can fail without an error."""
        reached = jnp.isfinite(self.mean).all((-2, -1))
        return reached if is_traced(reached) or reached.ndim else bool(reached)

    def sample(self, key: Array, n: int = 1) -> Array:
        """Draw whole solutions, whose errors are correlated over time.

        Args:
            key: A JAX random key.
            n: The number of draws.

        Returns:
            The draws at `times`, `(n, T, d)`.
        """
        check_count("n", n)
        check_storage(f"Drawing {n:,} solutions", int(n) * self.mean.size)
        with no_handlers():
            return Precision.of_caller().run(Draws(n), (self.problem, self.fractions, raw_key(key)))

    def derivative(self, k: int = 1) -> Derivative:
        """The solution's k-th derivative in time, which the solver estimates along with it.

        Each derivative is about one order less accurate than the last. At a switch it is that of either side.

        Args:
            k: From 0 to the solver's `order`. With `v0` the state holds a derivative already, so one less.

        Returns:
            Its `mean` and `std` at `times`, each `(T, d)`.

        Examples:
            >>> solution = dsx.solve_ivp(lambda t, y: -2 * y, (0, 1), [1.0], t_eval=[0.5])
            >>> round(float(solution.derivative(2).mean[0, 0]), 3)  # 4 exp(-1)
            1.472
        """
        check_count("k", k, least=0)
        order = self.problem.solver.order
        beyond = k + self.problem.staged.order - 1 - order
        if beyond > 0:
            raise ValueError(f"derivative({k}) needs order={order + beyond} or more, and the solve had order={order}.")
        if k == 0:
            return Derivative(self.mean, self.std)
        with no_handlers():
            mean, std, _ = Precision.of_caller().run(Solve(int(k)), (self.problem, self.fractions))
        return Derivative(jnp.asarray(mean), jnp.asarray(std))

    def __repr__(self) -> str:
        return f"ODESolution(mean={self.mean.shape}, num_steps={self.num_steps})"


def solve_ivp(
    fun: Callable[..., Numbers],
    t_span: Sequence[ArrayLike] | AnyArray,
    y0: Numbers,
    method: str = "EK1",
    t_eval: Numbers | None = None,
    *,
    order: int = 5,
    rtol: Real = _DEFAULT_RTOL,
    atol: Tolerance | None = None,
    step_size: Real | None = None,
    max_step: Real | None = None,
    args: Sequence[object] | None = None,
    v0: Numbers | None = None,
    mass_matrix: Numbers | None = None,
    invariants: Callable[[Array, Array], Numbers] | None = None,
    triggers: Sequence[Trigger] | None = None,
    calibration: str | None = None,
    max_steps: int = 1_000_000,
) -> ODESolution:
    """Solve `y' = fun(t, y)` and say how wrong the answer may be. It works under `jit`, `grad` and `vmap`.

    Where `fun` switches, as by `jnp.where`, `sign` or `%`, the solver lands on the switch and starts afresh.

    Args:
        fun: `(t, y, *args) -> (d,)`; with `v0`, the acceleration `(t, y, v, *args) -> (d,)`.
        t_span: The first and last time, in either order.
        y0: The start, `(d,)`.
        t_eval: The times to report, `(T,)`. By default the solver's own steps, or the two ends if
            adaptive steps are traced.
        max_step: The longest step, as a guard against stepping over a short, smooth bump.
        args: Further arguments of `fun`.
        v0: The starting velocity of a second-order equation, whose solution is `concatenate([y, v])`.
        mass_matrix: M in `M y' = fun`, `(d, d)`; singular for a DAE of index 1.
        invariants: `(t, state) -> (k,)`, zero along the solution.
        triggers: Jumps that the state sets off, each a `Trigger` whose functions take `(t, state)`.
        method, order, rtol, atol, step_size, calibration, max_steps: As for `ODEFilter`.

    Returns:
        An `ODESolution`, whose `mean` and `std` are `(T, d)`, or `(T, 2 * d)` with `v0`.

    Raises:
        ValueError: If the solve cannot reach the end. A traced one gives NaN from there on instead.

    Examples:
        >>> solution = dsx.solve_ivp(lambda t, y: y * (1 - y), (0, 5), [0.1], t_eval=[5.0])
        >>> round(float(solution.mean[0, 0]), 4), bool(solution.std[0, 0] < 1e-5)
        (0.9428, True)
    """
    if args is not None and not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple of fun's further arguments: write args=({args},).")
    extras = () if args is None else tuple(args)
    check_triggers(triggers, "t, y", has_invariants=invariants is not None)
    precision = Precision.of_caller()
    refuse_unused_tolerances(step_size, rtol, atol, _DEFAULT_RTOL)
    max_step, step_size = _step_limits(max_step, step_size)
    solver = Solver(
        order=order,
        method=method,
        calibration=calibration,
        rtol=_copied(rtol),
        atol=as_atol(atol),
        step_size=_copied(step_size),
        max_steps=max_steps,
    )
    with no_handlers():
        with jax.enable_x64(True):
            smooth = _stage(solver, lambda *at: fun(*at, *extras), t_span, y0, v0, mass_matrix, invariants)
            problem = _with_switches(smooth, triggers or ())
            problem = problem.replace(max_step=None if max_step is None else _host(max_step))
            _check_step_count(problem)
            grid = _own_grid(problem) if t_eval is None else _given_grid(problem, t_eval)
            # Inside `jit` even a sum of constants is traced.
            traced = is_traced(problem, grid, jnp.zeros(()) + 0)
            if grid is None and not traced:
                fractions, marginals = solve_at_own_steps(problem)
                return _solution(problem, _Grid.at(problem, fractions), marginals, precision.dtype)
            if grid is None:
                grid = _Grid.at(problem, np.array([0.0, 1.0]))
        marginals = precision.run(Solve(), (problem, grid.fractions))
    marginals.report.raise_if_failed(problem)
    return _solution(problem, grid, marginals)


class _Grid(NamedTuple):
    """The times to report, and the same as fractions of the span."""

    times: AnyArray
    fractions: AnyArray

    @classmethod
    def at(cls, problem: InitialValueProblem, fractions: AnyArray) -> "_Grid":
        return cls(problem.t0 + fractions * problem.span, fractions)


def _solution(
    problem: InitialValueProblem, grid: _Grid, marginals: Marginals, dtype: DTypeLike | None = None
) -> ODESolution:
    return ODESolution(
        times=grid.times,
        mean=jnp.asarray(marginals.mean, dtype),
        std=jnp.asarray(marginals.std, dtype),
        num_steps=marginals.report.steps.astype(jnp.int32),
        problem=problem,
        fractions=grid.fractions,
    )


def _host(value: Numbers) -> AnyArray:
    """Real numbers in double precision. They are a copy, since `sample` solves again later."""
    return as_array(value).astype(float) if is_traced(value) else np.array(as_array(value), float)


def _copied(setting: Setting) -> Setting:
    """A setting that the caller can no longer change."""
    return setting.copy() if isinstance(setting, np.ndarray) else setting


def _step_limits(max_step: Real | None, step_size: Real | None) -> tuple[Real | None, Real | None]:
    """The limit on adaptive steps and the size of fixed ones, of which at most one applies."""
    if max_step is None or (not is_traced(max_step) and np.all(max_step == np.inf)):  # SciPy's default
        return None, step_size
    check_parameter("max_step", max_step)
    if step_size is None:
        return max_step, None
    check_parameter("step_size", step_size)
    return None, jnp.minimum(max_step, step_size) if is_traced(max_step, step_size) else min(max_step, step_size)


def _stage_function(name: str, function: Callable[[Array, Array], Array], start: AnyArray) -> Staged:
    with written_in_jax(name):
        staged = stage(function, 0.0, start)
    if overrun := first_overrun(staged):
        raise ValueError(
            f"{name} uses index {overrun.position} of an array of length {overrun.length}. "
            "Correct the index, or give y0 and the other arrays all their entries."
        )
    return comparable(staged)


def _stage(
    solver: Solver,
    fun: Callable[..., Numbers],
    t_span: Sequence[ArrayLike] | AnyArray,
    y0: Numbers,
    v0: Numbers | None,
    mass_matrix: Numbers | None,
    invariants: Callable[[Array, Array], Numbers] | None,
) -> SmoothProblem:
    if len(t_span) != 2:
        raise ValueError(f"t_span must be the first and the last time, got {len(t_span)} times. Pass those as t_eval.")
    start = _host(y0)
    t0, t1 = map(_host, t_span)
    if start.ndim > 1:
        raise ValueError(f"y0 must be a vector, got shape {start.shape}. For many starts, use jax.vmap.")
    if not is_traced(t0, t1) and not 0 < abs((t1 - t0).item()) < np.inf:
        raise ValueError(f"t_span must be two different, finite times, got ({t0}, {t1}).")
    size = start.size
    start = start.reshape(-1)
    if v0 is not None:
        start = numpy_for(start, v0).concatenate([start, as_vector("v0", _host(v0), size)])
    rhs = _stage_function(
        "fun", lambda t, y: jnp.asarray(as_vector("fun's value", fun(t, *y.reshape(-1, size)), size), float), start
    )
    mass = None if mass_matrix is None else _host(as_matrix("mass_matrix", mass_matrix, size, size))
    algebraic = None if mass is None else algebraic_projector(mass)
    conserved = None
    if invariants:
        conserved = _stage_function("invariants", lambda t, y: jnp.asarray(invariants(t, y)).reshape(-1), start)
    staged = StagedEquation(rhs=rhs, invariants=conserved, mass=mass, algebraic=algebraic, order=1 if v0 is None else 2)
    problem = SmoothProblem(solver=solver, staged=staged, start=start, t0=t0, span=t1 - t0, max_step=None)
    solver.check(problem.equation(), len(start))
    return problem


def _with_switches(problem: SmoothProblem, triggers: Sequence[Trigger]) -> InitialValueProblem:
    """The problem in segments, if it has triggers or its equation switches."""
    staged = problem.staged
    if not triggers and not may_switch(staged.rhs):
        return problem

    def in_model_form(name: str, function: Callable[[Array, Array], Numbers]) -> StateFunction:
        of_time = _stage_function(name, lambda t, y: jnp.asarray(function(t, y)), problem.start)
        return lambda x, u, t: of_time(t, x)

    def drift(*arguments: Array) -> Array:
        *derivatives, _, t = arguments
        return staged.rhs(t, jnp.concatenate(derivatives))

    evolution = (ContinuousTimeStateEvolution if staged.order == 1 else SecondOrderStateEvolution)(
        drift,
        mass_matrix=staged.mass,
        invariants=in_model_form("invariants", staged.invariants) if staged.invariants else None,
        triggers=[
            Trigger(
                in_model_form("A trigger's condition", each.condition), in_model_form("A trigger's jump", each.jump)
            )
            for each in triggers
        ],
    )
    held = HeldEvolution.of(first_order(evolution), jnp.zeros(len(problem.start)), None)
    return problem if held is None else map_staged(comparable, PiecewiseProblem.of(problem, held))


def _check_step_count(problem: InitialValueProblem) -> None:
    """Refuse steps so short that there would be too many."""
    step_size = problem.solver.step_size
    if step_size is not None and not is_traced(problem.span, problem.solver):
        check_size(abs(problem.span.item()) / float(step_size), f"step_size={step_size:g}")
    if problem.max_step is not None and not is_traced(problem.span, problem.max_step):
        check_size(abs(problem.span.item()) / float(problem.max_step), f"max_step={problem.max_step:g}")


def _own_grid(problem: InitialValueProblem) -> _Grid | None:
    """The solver's own steps; `None` if it has to find them."""
    if problem.solver.adaptive or is_traced(problem.span, problem.solver):
        return None
    with jax.ensure_compile_time_eval():
        fractions = np.linspace(0, 1, int(problem.solver.fixed_count(problem.span)) + 1)
    return _Grid.at(problem, fractions)


def _given_grid(problem: InitialValueProblem, t_eval: Numbers) -> _Grid:
    times = _host(t_eval).reshape(-1)
    fractions = (times - problem.t0) / problem.span
    is_within = abs(fractions - 0.5) < 0.5 + _END_ROUNDING
    fractions = numpy_for(fractions).where(is_within, fractions.clip(0, 1), np.nan)
    if not is_traced(fractions) and (np.isnan(fractions).any() or (np.diff(fractions) < 0).any()):
        raise ValueError("t_eval must lie within t_span and be sorted in its direction.")
    return _Grid(times, fractions)
