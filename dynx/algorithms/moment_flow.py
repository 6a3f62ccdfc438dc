"""The continuous-discrete prediction: moment equations, integrated with error control.

With m the mean, A the drift's expected Jacobian and W the expected noise covariance,
m' = E[drift], Φ' = A Φ and Q' = A Q + Q Aᵀ + W. The covariance is then Φ P Φᵀ + Q.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.algorithms.flows import Field, Flow, FlowEvolution
from dynx.algorithms.series import Inputs
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import diagonal, psd_factor
from dynx.gaussian.linear_sde import fastest_rate
from dynx.gaussian.linearization import Rule, Taylor

_RTOL, _ATOL, _MOST_STEPS = 1e-8, 1e-10, 100_000


class MomentFlow(Flow):
    """The moment equations under the filter's own linearization rule."""

    def solve(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        mean, slope, cov, reached = self._integrate(rule, belief, inputs)
        return Conditional(slope, Gaussian(jnp.where(reached < 1, jnp.nan, mean), cov, psd_factor(cov)))

    def explain_failure(self, x: Array, inputs: Inputs) -> str:
        reached = self._integrate(Taylor(), Gaussian.point(x), inputs)[3]
        return (
            f"The solve stopped at t = {float(inputs.t + reached % 1 * inputs.dt):.6g}: the solution probably blows up "
            "there, or the equation is stiff. For a stiff ODE, use ODEFilter()."
        )

    def _units(self, belief: Gaussian, inputs: Inputs) -> tuple[Array, Array]:
        """How far each entry may move in the gap, and how far it may spread."""
        drift, noise, at = self.field.drift, self.field.noise, (belief.mean, inputs.u, inputs.t)
        jacobian = jax.jacfwd(drift)(*at)
        time = 1 / (fastest_rate(jacobian) + 1 / inputs.dt)
        spread = jnp.sqrt(diagonal(belief.cov) + (diagonal(noise(*at).cov) * time if noise else 0.0))
        sizes = jnp.stack([spread + abs(drift(*at)) * time + 1e-3 * abs(belief.mean), spread])
        for _ in range(3):
            sizes = jnp.maximum(sizes, sizes @ abs(jacobian).T * time)
        moves = jnp.where(sizes[0] > 0, sizes[0], jnp.where(sizes[0].max() > 0, sizes[0].max(), 1.0))
        return moves, jnp.where(sizes[1] > 0, sizes[1], 1e-2 * moves)

    def _integrate(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> tuple[Array, Array, Array, Array]:
        import diffrax

        drift, noise, size = self.field.drift, self.field.noise, len(belief.mean)
        moves, spread = lax.stop_gradient(self._units(*lax.stop_gradient((belief, inputs))))
        units = jnp.vstack([moves, jnp.outer(spread, 1 / spread), jnp.outer(spread, spread)])

        def unpack(scaled: Array) -> tuple[Array, Array, Array]:
            values = scaled * units
            return belief.mean + values[0], values[1 : size + 1], values[size + 1 :]

        def rates(s: Any, scaled: Array, _: None) -> Array:
            (mean, slope, cov), t = unpack(scaled), inputs.t + s * inputs.dt
            weights, points = rule.points(mean, slope @ belief.cov @ slope.T + cov)

            def expect(function: Any) -> Array:
                return jnp.tensordot(weights, jax.vmap(lambda y: function(y, inputs.u, t))(points), 1)

            jacobian = expect(jax.jacfwd(drift))
            growth = jacobian @ cov + (expect(lambda *at: noise(*at).cov) / 2 if noise else 0.0)
            return jnp.vstack([expect(drift), jacobian @ slope, growth + growth.T]) * inputs.dt / units

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            diffrax.Tsit5(),
            t0=0.0,
            t1=jnp.where(jnp.isfinite(belief.mean).all() & (inputs.t_next > inputs.t), 1.0, 0.0),
            dt0=1.0 if self.field.is_autonomous else 0.0123,
            y0=jnp.eye(2 * size + 1, size, k=-1),
            stepsize_controller=diffrax.PIDController(_RTOL, _ATOL, dtmin=1e-13, force_dtmin=False),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=16),
            max_steps=_MOST_STEPS,
            throw=False,
        )
        assert solution.ys is not None and solution.ts is not None
        reached = jnp.where(solution.result == diffrax.RESULTS.successful, 1.0, solution.ts[0])
        return *unpack(solution.ys[0]), reached


class MomentEvolution(FlowEvolution):
    """A Gaussian step with the mean and covariance that the moment equations give."""

    def flow(self, y: Array, u: Any, *, known_start: bool = False, **step_limits: Any) -> Flow:
        return MomentFlow(Field.of(self.evolution, y, u))
