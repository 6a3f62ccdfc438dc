"""The continuous-discrete prediction: moment equations, integrated with error control.

With m the mean, A the drift's slope and W the expected noise covariance, as `expectations.py` gives them,
m' = E[drift], Φ' = A Φ and Q' = A Q + Q Aᵀ + W. The covariance is then Φ P Φᵀ + Q.
See Särkkä and Solin (2019), Applied Stochastic Differential Equations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Control
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import diagonal, psd_factor
from dynx.gaussian.linear_sde import fastest_rate
from dynx.gaussian.linearization import Rule, Taylor
from dynx.ode.powers import flat_at_zero, is_rough
from dynx.ode.runge_kutta import CLASSICAL, integrate, step_after_trial
from dynx.staging.degree import AFFINE
from dynx.system.series import Inputs
from dynx.system.transitions.expectations import drift_and_slope, may_saturate, noise_covariance
from dynx.system.transitions.field import STATE, TIME, Field
from dynx.system.transitions.flow import Flow, FlowEvolution, StepLimits

# What a step's error estimate may be: a part of the solution, of how far it may move, and of the state's spread.
_RTOL = 1e-8
_ATOL = 1e-10
_SPREAD_TOLERANCE = 1e-3
# `_ATOL` for Φ after a start on a power of zero. Under a square root, Φ's rate is infinite there.
_ROUGH_ATOL = 1e-6
# Errors add up over a gap's steps, so where there are several each gets this part of the last tolerance.
_MANY_STEPS = 1e-2
# The unit of an entry with no spread, as a part of how far it may move.
_LEAST_SPREAD = 1e-2
# No round number, so that the first steps do not fall in time with a periodic drift.
_FIRST_STEP = 0.0123
# Even at rest, an entry is taken to move by this part of its size.
_LEAST_MOVE = 1e-3
# An entry inherits the units of those that drive it, through chains of up to this many entries.
_COUPLING_ROUNDS = 3


class _Start(NamedTuple):
    """The state's moments at the start of the gap."""

    mean: Array
    cov: Array


class MomentFlow(Flow):
    """The moment equations under the filter's own rule, in at least `substeps` steps, none longer than `max_step`."""

    max_step: Array | float | None = None
    substeps: int | None = None

    def solve(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        solution, reached = self._integrate(rule, belief, inputs)
        mean, slope, cov = _unpack(solution, belief.mean)
        return Conditional(slope, Gaussian(jnp.where(reached < 1, jnp.nan, mean), cov, psd_factor(cov)))

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        solution, reached = self._integrate(Taylor(), Gaussian.point(x), inputs)
        if reached >= 1 and jnp.isfinite(solution[0]).all():
            return None
        return (
            f"The solve stopped at t = {float(inputs.t + reached * inputs.dt):.6g}: the solution probably blows up "
            "there, or the equation is stiff. For a stiff ODE, use ODEFilter()."
        )

    def _units(self, belief: Gaussian, inputs: Inputs) -> tuple[Array, Array, Array]:
        """How far each entry may move in the gap, how far it may spread, and the part of that which an error may be."""
        drift = flat_at_zero(self.field.drift, STATE, TIME)
        noise = self.field.noise
        at = (self.field.inside(belief.mean, inputs.u, inputs.t), inputs.u, inputs.t)
        jacobian = jax.jacfwd(drift)(*at)
        time = 1 / (fastest_rate(jacobian) + 1 / inputs.dt)
        spread = jnp.sqrt(
            diagonal(belief.cov)
            + (diagonal(flat_at_zero(noise.part(lambda law: law.cov), STATE)(*at)) * time if noise else 0.0)
        )
        sizes = jnp.stack([spread + abs(drift(*at)) * time + _LEAST_MOVE * abs(belief.mean), spread])
        for _ in range(_COUPLING_ROUNDS):
            sizes = jnp.maximum(sizes, sizes @ abs(jacobian).T * time)
        moves = jnp.where(sizes[0] > 0, sizes[0], jnp.where(sizes[0].max() > 0, sizes[0].max(), 1.0))
        # A Gaussian closure errs where the drift bends within the spread, so only there may a step be rough too.
        change = abs(jax.jacfwd(drift)(belief.mean + sizes[1], inputs.u, inputs.t) - jacobian)
        bend = jnp.where(sizes[1] > 0, change @ sizes[1] * time / sizes[1], 0.0).max()
        return moves, sizes[1], jnp.fmin(bend, _SPREAD_TOLERANCE)

    def _integrate(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> tuple[Array, Array]:
        """The mean's change, Φ and Q, stacked, and the part of the gap that was crossed."""
        size = len(belief.mean)
        problem = self.field, rule, _Start(belief.mean, belief.cov), inputs
        rates = jax.tree_util.Partial(_rates, *problem)
        moves, spread, share = lax.stop_gradient(self._units(*lax.stop_gradient((belief, inputs))))
        wide = jnp.where(spread > 0, spread, _LEAST_SPREAD * moves)
        units = jnp.vstack([moves, jnp.outer(wide, 1 / wide), jnp.outer(wide, wide)])
        visible = jnp.vstack([spread, jnp.outer(spread, 1 / wide), jnp.outer(spread, spread)])
        floor = _ATOL * units
        if (rough := is_rough(self.field.drift, (belief.mean, inputs.u, inputs.t), STATE, TIME)) is not None:
            floor = floor.at[1 : size + 1].multiply(jnp.where(rough, _ROUGH_ATOL / _ATOL, 1.0))

        def norm(error: Array, solution: Array, share: Array) -> Array:
            return jnp.sqrt(((error / (floor + _RTOL * abs(solution) + share * visible)) ** 2).mean())

        start = jnp.eye(2 * size + 1, size, k=-1)  # no change of the mean, Φ = I and Q = 0
        zero = jnp.zeros(())
        one = jnp.ones(())
        moving = jnp.isfinite(belief.mean).all() & (inputs.t_next > inputs.t)

        def in_steps(first: Array | float) -> tuple[Array, Array]:
            first = jnp.where(moving, first, 0.0)
            longest = jnp.minimum(1 / (self.substeps or 1), 1.0 if self.max_step is None else self.max_step / inputs.dt)
            solution, reached = integrate(
                rates, start, functools.partial(norm, share=share * _MANY_STEPS), first, longest
            )
            return solution, jnp.where(moving, reached, 1.0)

        is_affine = self.field.drift.degree(STATE) <= AFFINE
        if is_affine or not self.field.is_autonomous or self.max_step is not None or self.substeps:
            # One step can miss a feature in time, so a drift that uses t starts with a short one.
            return in_steps(1.0 if self.field.is_autonomous else _FIRST_STEP)
        needs_test = not isinstance(rule, Taylor) and may_saturate(self.field.drift)
        quick = jax.tree_util.Partial(_rates_without_secants, *problem) if needs_test else rates
        # The trial has no gradient, since one that overflows would make it NaN. Its work is merged with the step's.
        trial, error = CLASSICAL.error(lax.stop_gradient(quick), start, zero, one, unroll=True)
        step_error = norm(error, trial, share)
        if needs_test:
            error = abs(error) + abs(lax.stop_gradient(rates)(one, trial) - lax.stop_gradient(quick)(one, trial))
        is_easy = moving & (norm(error, trial, share) <= 1)
        return lax.cond(
            is_easy,
            lambda: (CLASSICAL.step(quick, start, zero, one, unroll=True), one),
            lambda: in_steps(step_after_trial(step_error)),
        )


def _unpack(solution: Array, mean: Array) -> tuple[Array, Array, Array]:
    """The mean, Φ and Q, given the `mean` at the start."""
    return mean + solution[0], solution[1 : len(mean) + 1], solution[len(mean) + 1 :]


@functools.partial(jax.jit, static_argnames="with_secants")
def _rates(
    field: Field, rule: Rule, start: _Start, inputs: Inputs, s: Array, solution: Array, *, with_secants: bool = True
) -> Array:
    """The moment equations' right-hand side, `s` of the way through the gap from `start`."""
    mean, slope, added = _unpack(solution, start.mean)
    t = inputs.t + s * inputs.dt
    cov = slope @ start.cov @ slope.T + added
    drift, jacobian = drift_and_slope(field, rule, mean, cov, inputs.u, t, with_secants=with_secants)
    # Q' is this plus its transpose. With no noise Q stays zero, and no error shows that a step is unstable for it.
    growth = jnp.zeros_like(added)
    if field.noise:
        growth = jacobian @ added + noise_covariance(field, rule, mean, cov, inputs.u, t) / 2
    return jnp.vstack([drift, jacobian @ slope, growth + growth.T]) * inputs.dt


_rates_without_secants = functools.partial(_rates, with_secants=False)


class MomentEvolution(FlowEvolution):
    """A Gaussian step with the mean and covariance that the moment equations give."""

    def flow(self, y: Array, u: Control, limits: StepLimits) -> Flow:
        return MomentFlow(Field.of(self.evolution, y, u), limits.max_step, limits.substeps)
