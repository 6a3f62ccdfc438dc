"""The ODE filter as a transition: a probabilistic solve over each gap.

The textbook method conditions one joint Gaussian of solution, start and forces on the ODE. Its Wiener
prior then acts as a second prior on the start and the forces, and biases the likelihood at any step
size. Here the solver runs from the filter's mean as an exact start, with the forces on their expected
path, so it can inform neither. Their uncertainty is propagated by the Jacobians on that path.
A force with a link drives the state with E link(g), not link(E g).

The solver follows Tronarp, Kersting, Särkkä and Hennig (2019), "Probabilistic solutions to ordinary differential
equations as nonlinear Bayesian filtering: a new perspective". The Jacobians are integrated as in Blanes and Moan
(2006), "Fourth- and sixth-order commutator-free Magnus integrators for linear and non-linear dynamical systems".
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import Control, Real
from dynx.checks import as_array, is_traced
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import diagonal, psd_factor
from dynx.gaussian.linear_sde import LinearStep, fastest_rate, rough_step
from dynx.gaussian.linearization import Rule
from dynx.models.first_order import FirstOrderEvolution
from dynx.ode.collocation import collocated_slope
from dynx.ode.equation import Equation
from dynx.ode.held_evolution import HeldEvolution
from dynx.ode.powers import flat_at_zero
from dynx.ode.prior import Interpolant
from dynx.ode.solver import LoopState, Solver, explain_failure
from dynx.ode.staged_equation import Arguments, StagedEquation
from dynx.staging.degree import AFFINE
from dynx.staging.staged import Staged, stage
from dynx.system.series import Inputs
from dynx.system.transitions.field import STATE, TIME, Field
from dynx.system.transitions.flow import Flow, FlowEvolution, StepLimits

# A fourth-order, commutator-free Magnus step: two exponentials of the Jacobians at start, middle and end.
_MAGNUS = np.array([[3.0, 4, -1], [-1, 4, 3]]) / 12
# One evaluation a step can miss a feature in time, so with a drift that uses t the first step and the
# longest are these shares of the gap. Otherwise a step may take the whole gap.
_FIRST_TIMED_STEP = 0.037
_LONGEST_TIMED_STEP = 0.17
# The Jacobian's error in a step may be this multiple of the square root of `rtol`.
_JACOBIAN_TOLERANCE = 3
# In a Magnus step a fast mode settles to a Jacobian from before the step's end, an error of first order. So in a
# stiff step the Jacobian's change counts up to this many times more, which keeps that error near 0.3 √rtol.
_MOST_LAG = 50
# The forces' noise is followed to an entry through at most this many integrations.
_NOISE_DEPTH = 3


class _Sensitivity(NamedTuple):
    """Follows the solver with the linearized flow and the noise that the forces add."""

    flow: "SolverFlow"
    equation: Equation
    forces: Staged
    belief: Gaussian
    inputs: Inputs

    def _at(self, interpolant: Interpolant, fraction: Real) -> tuple[Array, Control, Array]:
        elapsed = interpolant.elapsed(self.equation, fraction)
        y = jnp.concatenate([interpolant.state(self.equation, fraction), self.forces(elapsed)])
        return y, self.inputs.u, self.inputs.t + elapsed

    def _jacobian(self, interpolant: Interpolant, fraction: Array) -> Array:
        jacobian = jax.jacfwd(flat_at_zero(self.flow.field.drift, STATE, TIME))(*self._at(interpolant, fraction))
        jacobian *= interpolant.length * self.equation.span
        return lax.stop_gradient(jacobian) if self.flow.known_path and self.flow.solver.adaptive else jacobian

    def _jacobians(self, interpolant: Interpolant, *fractions: float) -> Array:
        return jax.vmap(lambda fraction: self._jacobian(interpolant, fraction))(jnp.array(fractions))

    def _one_way(self, matrix: Array) -> Array:
        """The state does not act on the forces. Saying so lets the compiler skip that block."""
        is_force = np.arange(len(matrix)) >= self.flow.user_size
        return jnp.where(is_force[:, None] & ~is_force, 0.0, matrix)

    def follow(self, carried: LinearStep, interpolant: Interpolant) -> LinearStep:
        flow = self.flow
        if flow.known_path and flow.solver.adaptive:
            carried = lax.stop_gradient(carried)
        if interpolant.stiff is None or flow.field.noise:
            carried = self._by_exponentials(carried, interpolant)
        else:
            carried = lax.cond(interpolant.stiff, self._by_collocation, self._by_exponentials, carried, interpolant)
        return carried if interpolant.cov is None else _with_solver_error(carried, interpolant.cov)

    def _by_collocation(self, carried: LinearStep, interpolant: Interpolant) -> LinearStep:
        """The stiff step's own slope, whose error the solver has measured."""
        if self.flow.known_path and interpolant.slope is not None:
            growth = interpolant.slope - jnp.eye(len(interpolant.slope))
        else:
            count = self.flow.solver.order + 1 - self.equation.order
            growth = collocated_slope(lambda fraction: self._jacobian(interpolant, fraction), count)
        return carried.then(jax.tree.map(jnp.zeros_like, carried)._replace(growth=growth))

    def _by_exponentials(self, carried: LinearStep, interpolant: Interpolant) -> LinearStep:
        if self.flow.known_path:
            # Only the solver's own error is carried, so one exponential will do.
            return carried.then(rough_step(self._jacobians(interpolant, 0.5)[0], None))
        noise = self.flow.field.noise
        half = jnp.sqrt(interpolant.length * self.equation.span / 2)
        factor = noise(*self._at(interpolant, 0.5)).factor * half if noise else None
        halves = jnp.tensordot(_MAGNUS, self._jacobians(interpolant, 0.0, 0.5, 1.0), 1)

        def one_half(so_far: LinearStep, jacobian: Array) -> tuple[LinearStep, None]:
            step = rough_step(self._one_way(jacobian), factor)
            so_far, step = (part._replace(growth=self._one_way(part.growth)) for part in (so_far, step))
            return so_far.then(step), None

        return lax.scan(one_half, carried, halves)[0]

    def error(self, carried: LinearStep, interpolant: Interpolant) -> Array:
        """The mean may hardly move while the Jacobian does; then the Jacobian sets the step."""
        if self.flow.known_path:
            return jnp.zeros(())
        start, middle, end = self._jacobians(interpolant, 0.0, 0.5, 1.0)
        rate = jnp.minimum(fastest_rate(middle), 1)
        if interpolant.stiff is not None:
            own = self.flow.user_size
            rate = jnp.where(interpolant.stiff, jnp.clip(fastest_rate(middle[:own, :own]), rate, _MOST_LAG), rate)
        # The Jacobian's bend over the step, and a term for its not commuting with its own change.
        change = abs(start - 2 * middle + end) / 3 + abs(end - start) * rate / 12
        std = jnp.sqrt(diagonal(carried.slope @ self.belief.cov @ carried.slope.T + carried.cov))
        reach = std + (abs(start) + abs(middle) + abs(end)) @ std
        error = jnp.where(reach > 0, change @ std / reach, 0.0).max()
        if interpolant.stiff is not None and not self.flow.field.noise:
            error = jnp.where(interpolant.stiff, 0.0, error)
        return (error / (_JACOBIAN_TOLERANCE * jnp.sqrt(self.flow.solver.rtol))) ** ((self.flow.solver.order + 1) / 3)


def _with_solver_error(step: LinearStep, blocks: Array) -> LinearStep:
    """`step` with more noise in the user's part of the state, in the blocks of `StateError.cov`."""
    size = math.prod(blocks.shape[:3])
    own = jnp.einsum("akilj,ab->kailbj", blocks, np.eye(len(blocks))).reshape(size, size)
    return step._replace(cov=step.cov + jnp.pad(own, (0, len(step.cov) - size)))


class SolverFlow(Flow):
    """The transition that `IWP` and `ODEFilter` share. `known_path`: an exact start, and no forces."""

    solver: Solver
    staged: StagedEquation
    expected_forces: Staged
    link_shifts: Staged | None
    known_path: bool = False

    @property
    def user_size(self) -> int:
        """The number of states before the forces' hidden ones."""
        return int(self.staged.rhs.abstract.size * self.staged.order)

    def from_known_start(self) -> Self:
        return self.replace(known_path=self.field.noise is None)

    def fixed_steps(self, span: float, gaps: int) -> float:
        if is_traced(self.solver):
            return 0.0
        return span / float(self.solver.step_size or np.inf) + (self.solver.substeps or 0) * gaps

    def forces(self, belief: Gaussian, inputs: Inputs) -> Staged:
        """By the time elapsed in the gap, hidden states at which the forces have their expected values."""
        own = self.user_size
        z, cov = belief.mean[own:], belief.cov[own:, own:]

        def path(elapsed: Array) -> Array:
            expected: Array = self.expected_forces(z, elapsed)
            return expected + self.link_shifts(z, cov, inputs.dt, elapsed) if self.link_shifts else expected

        return stage(path, 0.0).hoisted()

    def problem(self, start: Array, forces: Staged, inputs: Inputs) -> tuple[Equation, Array]:
        """The equation over one gap from the joined state `start`, and the user's part of that state."""

        def arguments(x: Array, elapsed: Array) -> Arguments:
            return jnp.concatenate([x, forces(elapsed)]), inputs.u, inputs.t + elapsed

        level = 0.0
        if self.staged.invariants and not self.known_path:
            # An uncertain state lies near the invariants, not on them; each solve keeps what it starts with.
            level = self.staged.invariants(start, inputs.u, inputs.t)
        return self.staged.over(inputs.dt, arguments, level), start[: self.user_size]

    def _noise_reach(self, start: Array, inputs: Inputs) -> Array:
        """On the low side of the spread that the forces add to each entry over the gap."""
        if self.field.noise is None or not self.solver.adaptive:
            return jnp.zeros_like(start)
        drift, noise = lax.stop_gradient((self.field.drift, self.field.noise))
        at, gap = lax.stop_gradient(((start, inputs.u, inputs.t), inputs.dt))
        jacobian = jax.jacfwd(flat_at_zero(drift, STATE, TIME))(*at)
        reach = jnp.zeros_like(start)
        time = 1 / (2 * fastest_rate(jacobian) + 1 / gap)
        term = noise(*at).factor * jnp.sqrt(time)
        for k in range(1, _NOISE_DEPTH + 1):
            term = jacobian @ term * (time / k)
            reach = jnp.where(reach > 0, reach, jnp.sqrt((term**2).sum(1) / (2 * k + 1)))
        return reach

    def _march(self, belief: Gaussian, inputs: Inputs) -> tuple[Equation, LoopState[LinearStep]]:
        """Solve over the gap from the belief's mean, with the linearized flow carried along."""
        equation, x = self.problem(belief.mean, self.forces(belief, inputs), inputs)
        size = len(belief.mean)
        identity = LinearStep(growth=jnp.zeros((size, size)), shift=jnp.zeros((size, 0)), cov=jnp.zeros((size, size)))
        loop = self.solver.start(
            equation,
            x,
            carried=identity,
            solver_error=self.solver.no_error(equation, x),
            first=1.0 if self.field.is_autonomous else _FIRST_TIMED_STEP,
            noise=self._noise_reach(belief.mean, inputs)[: len(x)],
        )
        # A link's mean slope is that of its far tail. The slope at E g is nearer to the density of most data.
        follower = _Sensitivity(self, equation, self.replace(link_shifts=None).forces(belief, inputs), belief, inputs)
        until = jnp.where(inputs.t_next > inputs.t, 1.0, 0.0)
        longest = 1.0 if self.field.is_autonomous else _LONGEST_TIMED_STEP
        return equation, self.solver.march(equation, follower, loop, until, longest)

    def solve(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        equation, loop = self._march(belief, inputs)
        step_state, solution = loop
        x = equation.state(solution.rows, step_state.last_step)
        blocks = loop.solver_error.summary(equation, step_state.last_step).cov
        blocks = blocks * self.solver.variance_scale(loop.solver_error)
        carried = lax.stop_gradient(solution.carried) if self.known_path and self.solver.adaptive else solution.carried
        cov = _with_solver_error(carried, blocks).cov
        mean = jnp.concatenate([x, self.expected_forces(belief.mean[len(x) :], inputs.dt)])
        mean = jnp.where(step_state.failed, jnp.nan, mean)
        return Conditional(carried.slope, Gaussian(mean, cov, psd_factor(lax.stop_gradient(cov))))

    def can_start(self, start: Callable[[], Array], inputs: Inputs) -> Array:
        allowed = super().can_start(start, inputs)
        if self.staged.invariants and self.known_path:
            return allowed & self.staged.meets_invariants(start(), lambda y: (y, inputs.u, inputs.t))
        return allowed

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        _, (step_state, solution) = self._march(Gaussian.point(x), inputs)
        if not step_state.failed and jnp.isfinite(solution.rows).all():
            return None
        return explain_failure(self.solver, float(inputs.t + step_state.time * inputs.dt), float(step_state.steps))


class SolverEvolution(FlowEvolution):
    """The ODE filter's step, as a discrete evolution."""

    def __init__(self, evolution: FirstOrderEvolution, solver: Solver) -> None:
        if evolution.declared.diffusion_coefficient is not None:
            raise ValueError(
                "ODEFilter and IWP solve ODEs, and this model has a diffusion_coefficient. "
                "Use Filter() for an SDE, or declare the noise as a latent force."
            )
        self.evolution = evolution
        self.solver = solver

    def flow(self, y: Array, u: Control, limits: StepLimits) -> Flow:
        evolution = self.evolution
        declared = self.evolution.declared
        solver = self.solver
        if limits.max_step is not None or limits.substeps:
            solver = solver.replace(step_size=limits.max_step, substeps=limits.substeps)
        mass, algebraic = (m if m is None else as_array(m) for m in (evolution.mass(y), evolution.constraints(y)))
        # Constraints act through the covariance of the derivatives, and a global calibration needs every step's.
        can_restart = solver.adaptive and solver.time_varying and mass is None and not declared.invariants
        solver = solver.replace(restarts=can_restart, dense=False)
        field = Field.of(evolution, y, u)
        staged = StagedEquation(
            rhs=stage(evolution.equation, y, u, 0.0),
            invariants=stage(evolution.conserved, y, u, 0.0) if declared.invariants else None,
            mass=mass,
            algebraic=algebraic,
            order=declared.equation_order,
        )
        _, z = evolution.split(y)
        # Constraints are met, and switches in the state are found, with the forces at link(E g).
        is_tied = (
            algebraic is not None
            or declared.invariants
            or (isinstance(evolution, HeldEvolution) and any(evolution.in_state))
        )
        shifts = not is_tied and any(stage(f.after_link, 0.0).degree(0) > AFFINE for f in declared.forces.values())
        flow = SolverFlow(
            field=field,
            solver=solver,
            staged=staged,
            expected_forces=stage(evolution.expected_forces, z, 0.0),
            link_shifts=stage(evolution.link_shifts, z, jnp.outer(z, z), 0.0, 0.0) if shifts else None,
        )
        inputs = Inputs(u=u, t=0.0, t_next=1.0, dt=1.0, regime=0)
        equation, x = flow.problem(y, flow.forces(Gaussian.point(y), inputs), inputs)
        solver.check(equation, len(x))
        return flow
