"""A row's move as its jumps, and then a fixed number of draws that are each Gaussian given the state.

A discrete step is one such draw. A differential equation is split: Runge–Kutta steps of its drift alternate with
kicks of its noise, and the first and last kicks are half as long. With additive noise that is of second order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.linear_sde import fastest_rate
from dynx.gaussian.linearization import Rule, Taylor, Unscented
from dynx.models.moments import has_moments, moments
from dynx.ode.runge_kutta import CLASSICAL
from dynx.runtime.loops import select
from dynx.system.kernel import Kernel
from dynx.system.series import Inputs, Series, Step
from dynx.system.system import System
from dynx.system.transition import Transition
from dynx.system.transitions.field import STATE, Field
from dynx.system.transitions.flow import Flow

# With this many steps in a gap, the variance of noise that is integrated once is right to 1%.
_STEPS = 8
# Noise that reads the state makes the splitting first order, and slopes say nothing of a dependence on t.
_STEPS_IF_UNEVEN = 32
# The root mean square of the steps, in time constants. A stationary variance is then right to 1%.
_USUAL_STEP = 0.15
# The longest of them, at which a Runge–Kutta step still errs by only 1%.
_LONGEST_STEP = 1.0
# A rate is read from this power of a step's slope.
_POWER = 4


class _Still(Transition):
    """No motion, which leaves a transition's jumps."""

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        return Conditional(jnp.eye(len(belief.mean)), Gaussian.point(belief.mean))

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        return x


class Stages(NamedTuple):
    """What happens in a row: `jumps`, if the model has any, and then `length` draws by `motion`."""

    jumps: Transition | None
    motion: Kernel | Field
    length: int

    @classmethod
    def of(cls, system: System, series: Series, refinement: int = 1) -> "Stages | None":
        """The stages, with `refinement` times the usual steps; `None` if the model's noise is not Gaussian."""
        motion = system.transition.motion
        rest = system.transition.with_motion(lambda _: _Still())
        given = series.rows.move.jumps
        # A dose at steady state runs the motion within its jump.
        has_cycles = given is not None and given.events is not None and given.events.cycle is not None
        if has_cycles or not rest.has_moments or not all(map(has_moments, system.initial.abstract)):
            return None
        jumps = None if isinstance(rest, _Still) else rest
        if isinstance(motion, Flow):
            field = motion.field
            is_even = field.is_autonomous and not (field.noise and field.noise.uses(STATE))
            return cls(jumps, field, refinement * (_STEPS if is_even else _STEPS_IF_UNEVEN) + 1)
        return cls(jumps, motion, 1) if isinstance(motion, Kernel) and motion.is_gaussian else None

    @property
    def is_exact(self) -> bool:
        """Whether they are the model's own steps, and no splitting of an equation."""
        return isinstance(self.motion, Kernel)

    @property
    def numbers(self) -> Array:
        """The number of each stage in a row."""
        return jnp.arange(self.length)

    def law(self, x: Array, step: Step, number: Array) -> Gaussian:
        """The state after one stage, given that before it."""
        inputs = step.move._replace(jumps=None)
        if isinstance(self.motion, Kernel):
            law = moments(self.motion.law(x, inputs))
        else:
            law = _split_step(self.motion, x, inputs, number, self.length - 1)
        return select(step.takes_time, law, Gaussian(x, jnp.zeros_like(law.cov), jnp.zeros_like(law.factor)))

    def linearize(self, belief: Gaussian, step: Step, number: Array) -> Conditional:
        """One stage about the belief's mean. A whole step may bend within the spread, and a short one hardly does."""
        if isinstance(self.motion, Field) or self.motion.is_linear:
            return Taylor()(lambda x: self.law(x, step, number), belief)
        return Unscented()(lambda x: self.law(x, step, number), belief, self.motion.is_additive)

    def linear_jumps(self, belief: Gaussian, step: Step) -> Conditional:
        """The row's jumps about the belief's mean."""
        assert self.jumps is not None
        move = self.jumps.linearize(Taylor(), belief, step.move)
        return select(step.moves, move, move.identity(belief.mean))

    def coarseness(self, slopes: Array, series: Series) -> Array:
        """How many times too long the steps are, given their slopes, `(rows, stages, d, d)`. Up to 1 is accurate."""
        if self.is_exact:
            return jnp.zeros(())
        # The middle step stands for its gap.
        middle = slopes[:, self.length // 2] - jnp.eye(slopes.shape[-1])
        # `fastest_rate` drops signs, which overstates the rate of a power far less than that of the matrix.
        lengths = jax.vmap(fastest_rate)(jnp.linalg.matrix_power(middle, _POWER)) ** (1 / _POWER)
        usual = jnp.sqrt((lengths**2).sum() / jnp.maximum(series.rows.moves.sum(), 1))
        return jnp.maximum(usual / _USUAL_STEP, lengths.max() / _LONGEST_STEP)


def _split_step(field: Field, x: Array, inputs: Inputs, number: Array, steps: int) -> Gaussian:
    """The drift up to the `number`th of `steps` even steps, and then the noise that falls to that time."""
    length = inputs.dt / steps
    t = inputs.t + number * length
    drifting = jnp.where(number == 0, 0.0, length)
    # The classical Runge–Kutta step, written with no stacked slopes, which would keep particles out of vector lanes.
    slope, change = jnp.zeros_like(x), jnp.zeros_like(x)
    for node, weight in zip(CLASSICAL.stages.sum(1), CLASSICAL.weights, strict=False):
        slope = drifting * field.drift(x + node * slope, inputs.u, t - (1 - node) * drifting)
        change += weight * slope
    x += change
    if field.consistent:
        x = field.consistent(x, inputs.u, t)
    if field.noise is None:
        return Gaussian.point(x)
    share = jnp.where((number == 0) | (number == steps), 0.5, 1.0)
    return Gaussian.from_factor(x, field.noise(x, inputs.u, t).factor * jnp.sqrt(share * length))
