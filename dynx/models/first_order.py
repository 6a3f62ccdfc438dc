"""Any continuous evolution as a plain first-order SDE on the state joined with its forces."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import AnyArray, Control, Real, StateFunction
from dynx.checks import accepted, as_matrix, as_vector, is_traced, numpy_for
from dynx.gaussian.algebra import Gaussian, independent
from dynx.models.evolutions import ContinuousTimeStateEvolution
from dynx.models.link_spread import shift_per_variance
from dynx.models.priors import split_states, stack_processes
from dynx.models.triggers import Trigger

# A fixed number of steps makes the solve a scan, which reverse mode can differentiate.
_NEWTON_STEPS = 12
# Newton's method converges quadratically, so a last move of this share of the state leaves about its square.
_NEGLIGIBLE_SHARE = 1e-6
# Rounding in equations with terms of order one moves a state by up to this much, however near zero it is.
_NEGLIGIBLE_MOVE = 1e-14
# Singular values of the mass matrix below this share of the largest are rounding error.
_RANK_TOLERANCE = 1e-13


class FirstOrderEvolution(ContinuousTimeStateEvolution):
    """What a discretization scheme receives: no forces, no mass matrix, no second derivative.

    Its state is the user's, followed by the forces' hidden states.
    """

    declared: ContinuousTimeStateEvolution
    drift: Callable[..., Array]

    def __init__(self, declared: ContinuousTimeStateEvolution) -> None:
        has_noise = declared.diffusion_coefficient is not None or bool(declared.forces)
        super().__init__(
            self._drift,
            (lambda y, u, t: self.noise(y, u, t).factor) if has_noise else None,
            triggers=[self._joined(trigger) for trigger in declared.triggers or ()] or None,
        )
        object.__setattr__(self, "declared", declared)

    def _call(self, function: StateFunction, y: Array, u: Control, t: Real) -> Array:
        """A declared function at the joined state, given the forces that it names."""
        x, z = self.split(y)
        return jnp.asarray(function(x, u, t, **accepted(function, self.declared.force_values(z), 3)))

    def _joined(self, trigger: Trigger) -> Trigger:
        """The trigger on the joined state. Its jump leaves the forces as they are."""

        def condition(y: Array, u: Control, t: Real) -> Array:
            level = self._call(trigger.condition, y, u, t)
            if level.size != 1 or level.dtype == bool:
                raise ValueError(
                    f"A trigger's condition must be one real number, got {level.dtype} of shape {level.shape}. "
                    "For x[0] > c write x[0] - c, and give each condition a Trigger of its own."
                )
            return level.reshape(()).astype(y.dtype)

        def jump(y: Array, u: Control, t: Real) -> Array:
            x, z = self.split(y)
            after = as_vector("The value of a trigger's jump", self._call(trigger.jump, y, u, t), len(x))
            return jnp.concatenate([after.astype(y.dtype), z])

        return Trigger(condition, jump)

    def split(self, y: Array) -> tuple[Array, Array]:
        """The user's state and the forces' hidden states."""
        size = len(y) - self.declared.force_size
        return y[:size], y[size:]

    def equation(self, y: Array, u: Control, t: Real) -> Array:
        """The declared right-hand side."""
        x, z = self.split(y)
        return self.declared.right_hand_side(x, u, t, **self.declared.force_values(z))

    def conserved(self, y: Array, u: Control, t: Real) -> Array:
        """The declared invariants."""
        assert self.declared.invariants is not None
        return self._call(self.declared.invariants, y, u, t).reshape(-1)

    def expected_forces(self, z: Array, elapsed: Array) -> Array:
        """The mean of the forces' hidden states some time after they were `z`."""
        parts = split_states(self.declared.forces.values(), z)
        return jnp.concatenate([z[:0], *(prior.expected(own, elapsed) for prior, own in parts)])

    def link_shifts(self, z: Array, cov: Array, gap: Real, elapsed: Array) -> Array:
        """Some time into a gap from N(z, cov): what to add to `expected_forces` to get each link's mean."""
        shifts = []
        own = slice(0, 0)
        for prior in self.declared.forces.values():
            own = slice(own.stop, own.stop + prior.size)
            if prior.link is None:
                shifts.append(jnp.zeros_like(z[own]))
            else:
                unit = shift_per_variance(prior, z[own], cov[own, own], gap)
                shifts.append(unit * prior.variance(cov[own, own], elapsed))
        return jnp.concatenate(shifts)

    def mass(self, y: Array) -> AnyArray | None:
        """The mass matrix, or `None`."""
        x, _ = self.split(y)
        size = len(x) // self.declared.equation_order
        given = self.declared.mass_matrix
        return None if given is None else as_matrix("mass_matrix", given, size, size)

    def constraints(self, y: Array) -> AnyArray | None:
        """The projector on the equations that are algebraic, or `None` if there are none."""
        mass = self.mass(y)
        projector = None if mass is None else algebraic_projector(mass)
        if projector is not None and self.declared.equation_order > 1 and not is_traced(projector):
            raise ValueError("A second-order equation needs an invertible mass_matrix. Write a DAE in first order.")
        return projector if self.declared.equation_order == 1 else None

    def _drift(self, y: Array, u: Control, t: Real) -> Array:
        x, z = self.split(y)
        rate = self.equation(y, u, t)
        z_rate = stack_processes(self.declared.forces.values()).drift @ z if len(z) else z
        if (algebraic := self.constraints(y)) is not None:
            # The derivative of the constraints takes their place.
            direction = jnp.concatenate([jnp.zeros_like(x), z_rate])
            one = jnp.ones((), y.dtype)
            _, pull = jax.jvp(lambda y, t: self.equation(y, u, t), (y, t * one), (direction, one))
            rate = jnp.linalg.solve(self._pencil(y, u, t), rate - algebraic @ (rate + pull))
        elif (mass := self.mass(y)) is not None:
            rate = jnp.linalg.inv(mass) @ rate
        # In a second-order equation the velocities come first, as the positions' rates.
        return jnp.concatenate([x[len(rate) :], rate, z_rate])

    def _pencil(self, y: Array, u: Control, t: Real) -> Array:
        """M + P ∂f/∂x, with P the projector on the algebraic equations. It is invertible in a DAE of index 1."""
        jacobian = jax.jacfwd(self.equation)(y, u, t)
        mass = self.mass(y)
        algebraic = self.constraints(y)
        assert mass is not None and algebraic is not None
        return mass + algebraic @ jacobian[:, : len(jacobian)]

    def declared_noise(self, y: Array, u: Control, t: Real) -> Gaussian:
        """The noise on the declared equations."""
        x, z = self.split(y)
        given = self.declared.diffusion_coefficient
        forces = accepted(given, self.declared.force_values(z), 3) if callable(given) else {}
        return self.declared.noise(x, u, t, **forces)

    def noise(self, y: Array, u: Control, t: Real, **_: Array) -> Gaussian:  # type: ignore[override]
        x, z = self.split(y)
        noise = self.declared_noise(y, u, t)
        if len(z):
            of_forces = stack_processes(self.declared.forces.values()).noise
            noise = noise._replace(factor=noise.factor[:, :0]) if self.declared.diffusion_coefficient is None else noise
            noise = independent(noise, Gaussian.from_factor(jnp.zeros_like(z), of_forces))
        if (mass := self.mass(y)) is None:
            return noise
        # How a kick to the equations moves the state, algebraic variables included.
        rows = slice(len(x) - len(mass), len(x))
        algebraic = self.constraints(y)
        kick = jnp.eye(len(y))[rows]
        if algebraic is not None:
            through_forces = jax.jacfwd(self.equation)(y, u, t) * (np.arange(len(y)) >= len(x))
            mass = self._pencil(y, u, t)
            kick = kick - algebraic @ (kick + through_forces)
        response = jnp.eye(len(y)).at[rows].set(jnp.linalg.solve(mass, kick))
        return Gaussian(noise.mean, response @ noise.cov @ response.T, response @ noise.factor)

    def consistent(self, y: Array, u: Control, t: Real) -> Array:
        """`y` with its algebraic variables solved for by Newton's method; NaN if that does not converge."""
        algebraic = self.constraints(y)
        if algebraic is None:
            return y

        def newton(y: Array, _: None) -> tuple[Array, Array]:
            move = jnp.linalg.solve(self._pencil(y, u, t), algebraic @ self.equation(y, u, t))
            return y - jnp.pad(move, (0, len(y) - len(move))), abs(lax.stop_gradient(move)).max()

        solved, move_sizes = lax.scan(newton, y, length=_NEWTON_STEPS)
        x, _ = self.split(lax.stop_gradient(solved))
        converged = move_sizes[-1] <= _NEGLIGIBLE_SHARE * abs(x).max() + _NEGLIGIBLE_MOVE
        return jnp.where(converged, solved, jnp.nan)


def algebraic_projector(mass: AnyArray) -> AnyArray | None:
    """The projector on the null space of `mass.T`; `None` if that is known to be empty."""
    xp = numpy_for(mass)
    mass = lax.stop_gradient(mass) if is_traced(mass) else np.asarray(mass, float)
    projector = xp.eye(len(mass)) - mass @ xp.linalg.pinv(mass, rtol=_RANK_TOLERANCE)
    # A projector's trace is its rank.
    return projector if is_traced(mass) or np.trace(projector) > 0.5 else None


def first_order(evolution: ContinuousTimeStateEvolution) -> FirstOrderEvolution:
    """The first-order form of any continuous evolution."""
    if not isinstance(evolution, ContinuousTimeStateEvolution):
        raise TypeError(f"A discretizer takes a ContinuousTimeStateEvolution, got {type(evolution).__name__}.")
    return evolution if isinstance(evolution, FirstOrderEvolution) else FirstOrderEvolution(evolution)
