"""Point masses through a row's move: jumps, and then one step, several, or an SDE.

An SDE is split as in Strang's scheme: half a step of noise, then steps of drift and of noise in turn, and a last half
of noise. The drift moves the points, and the noise spreads them onto a new grid.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.filters.grid import spreading
from dynx.filters.grid.masses import Masses, at_each
from dynx.filters.grid.placement import Axes
from dynx.filters.grid.spreading import Data, Resolution, Spread
from dynx.ode.runge_kutta import CLASSICAL
from dynx.runtime.adaptive import adaptive_loop
from dynx.runtime.loops import select
from dynx.system.series import Inputs
from dynx.system.transition import Transition
from dynx.system.transitions.equations import coefficients, field_of, softened_drift
from dynx.system.transitions.repeated import Repeated

# A gap counts as at least this many time constants, by the number of states. With two, one may get its noise only
# through the other, and that takes several steps however slow the drift.
_LEAST_TIME_CONSTANTS = {1: 0.25, 2: 0.9}
# The time constants say nothing of a dependence on t, so the least is then this many times more.
_MORE_IF_TIME_VARYING = 4
# Noise that grows with the state counts as a rate: this times the square of its slope.
_NOISE_RATE_WEIGHT = 12.0
# A switch is spread by the noise of this share of a step, which is about as far as the points are apart.
_SOFTENING = 1 / 20
# Towards the end of a gap the steps halve, down to this share of their usual length.
_SHORTEST_SHARE = 0.3
# A gap that needs more steps than this is given up.
_MOST_STEPS = 5000
# Slopes are read this many of a step's standard deviations from each mass, and the step is shortened this many times.
_AHEAD = np.array([-2.0, 0.0, 2.0])
_ROUNDS = 3
# They are read at every so many points along an axis, by the number of states.
_STRIDE = {1: 1, 2: 3}
# Where there is no noise, a slope is taken across this share of the state.
_SMALL_MOVE = 1e-6
# The steps' lengths add up to the gap only to within rounding.
_WHOLE_GAP = 1 - 1e-12

Stage = TypeVar("Stage")


class _Split(NamedTuple):
    """One step of an SDE, in parts of the gap: its start, its drift's length, and the next drift's."""

    start: Array
    length: Array
    following: Array


def moved(transition: Transition, masses: Masses, inputs: Inputs, data: Data, resolution: Resolution) -> Masses:
    """The law after the move, on points that resolve its product with the data's density."""
    masses = jumped(transition, masses, inputs)
    motion = transition.motion
    inputs = inputs._replace(jumps=None)
    if field_of(motion):
        return _along_sde(motion, masses, inputs, data, resolution)
    if isinstance(motion, Repeated):
        return _repeatedly(motion, masses, inputs, data, resolution)
    spread = one_step(motion, masses, inputs)
    return jax.checkpoint(type(spread).on)(spread, spread.axes(data, resolution))


def jumped(transition: Transition, masses: Masses, inputs: Inputs) -> Masses:
    """The same masses, where resets and events put them."""
    if transition.motion is transition:
        return masses
    states = at_each(lambda x: transition.point_before(x, inputs), masses.states)
    return masses._replace(points=states.reshape(masses.points.shape))


def one_step(step: Transition, masses: Masses, inputs: Inputs) -> Spread:
    """The law after a step that has a closed form."""
    return spreading.laws(masses, lambda x: step.law(x, inputs))


def at_a_point(transition: Transition, x: Array, inputs: Inputs) -> list[Array]:
    """All that a grid reads of a Gaussian step or an SDE, at one state."""
    x, motion = transition.point_before(x, inputs), transition.motion
    if field_of(motion):
        t, dt = jnp.asarray(inputs.t), jnp.asarray(inputs.dt)
        return [softened_drift(motion, x, inputs.u, t, dt), _noise(motion, x, inputs, t)]
    step = motion.inner if isinstance(motion, Repeated) else motion
    return jax.tree.leaves(step.law(x, inputs._replace(jumps=None)))


def _in_stages(
    spread_of: Callable[[Masses, Stage], Spread],
    next_stage: Callable[[Masses, Stage], tuple[Stage, Array]],
    first: Stage,
    masses: Masses,
    data: Data,
    resolution: Resolution,
) -> Masses:
    """Steps until `next_stage`, given the stage before, says that one is the last. Only that one heeds the data."""

    def plan(
        progress: tuple[Stage, Array], masses: Masses
    ) -> tuple[tuple[Stage, Array], tuple[Stage, Axes, Array], bool]:
        stage, is_last = next_stage(masses, progress[0])
        heeded = Data(lambda x: jnp.where(is_last, data.log_density(x), 0.0), jnp.where(is_last, data.values, jnp.nan))
        is_whole = jnp.isnan(heeded.values).all()
        return (stage, is_last), (stage, spread_of(masses, stage).axes(heeded, resolution), 1.0 * is_whole), True

    def advance(masses: Masses, choice: tuple[Stage, Axes, Array]) -> Masses:
        stage, axes, is_whole = choice
        spread = spread_of(masses, stage)
        after = spread.on(axes)
        return select(is_whole > 0, spread.restored(after, axes), after)

    return adaptive_loop(lambda progress: ~progress[1], plan, advance, (first, jnp.asarray(False)), masses)[1]


def _repeatedly(steps: Repeated, masses: Masses, inputs: Inputs, data: Data, resolution: Resolution) -> Masses:
    count = steps.count(inputs)
    return _in_stages(
        lambda masses, index: one_step(steps.inner, masses, steps.inputs_at(index, inputs)),
        lambda _, index: (index + 1, index + 2 >= count),
        jnp.asarray(-1.0),
        masses,
        data,
        resolution,
    )


def _along_sde(sde: Transition, masses: Masses, inputs: Inputs, data: Data, resolution: Resolution) -> Masses:
    def spread_of(masses: Masses, split: _Split) -> Spread:
        def rate(s: Array, x: Array) -> Array:
            softening = _SOFTENING * split.length * inputs.dt
            return softened_drift(sde, x, inputs.u, inputs.t + s * inputs.dt, softening) * inputs.dt

        def drifted(x: Array) -> Array:
            return CLASSICAL.step(rate, x, split.start, split.length, unroll=True)

        means = at_each(drifted, masses.states)
        t = inputs.t + (split.start + split.length) * inputs.dt
        covs = at_each(lambda x: _noise(sde, x, inputs, t), means)
        return spreading.gaussians(masses, means, covs * (inputs.dt * (split.length + split.following) / 2))

    def next_stage(masses: Masses, last: _Split) -> tuple[_Split, Array]:
        start = last.start + last.length
        end = start + last.following
        length = resolution.step / _time_constants(sde, masses, inputs, inputs.t + start * inputs.dt, resolution)
        # The scheme's error is mostly what its last steps leave, which no later noise smooths. So they are shorter.
        length = jnp.clip((1 - end) / 2, _SHORTEST_SHARE * length, length)
        is_last = ~(end < _WHOLE_GAP)
        # A step of NaN leaves no mass, and ends the loop.
        length = jnp.where(length * _MOST_STEPS > 1, jnp.minimum(length, 1 - end), jnp.nan)
        return _Split(start, last.following, jnp.where(is_last, 0.0, length)), is_last

    zero = jnp.zeros(())
    return _in_stages(spread_of, next_stage, _Split(zero, zero, zero), masses, data, resolution)


def _noise(sde: Transition, x: Array, inputs: Inputs, t: Array) -> Array:
    """The noise's covariance. A Gaussian step may cross the edge of its domain, and only the drift acts out there."""
    _, cov = coefficients(sde, x, inputs.u, t)
    return jnp.where(jnp.isnan(cov), 0.0, cov)


def _time_constants(sde: Transition, masses: Masses, inputs: Inputs, t: Array, resolution: Resolution) -> Array:
    """How many the gap lasts, by slopes across the distance that one step's noise goes. So a switch has a slope."""
    size = masses.points.shape[-1]
    masses = jax.tree.map(lambda leaf: leaf[(np.s_[:: _STRIDE[size]],) * size], masses)
    states, weights = masses.states, jax.nn.softmax(masses.log_masses.reshape(-1))
    field = field_of(sde)
    least = _LEAST_TIME_CONSTANTS[size] * (1 if field and field.is_autonomous else _MORE_IF_TIME_VARYING)

    def drift_and_noise(x: Array) -> Array:
        return jnp.stack([coefficients(sde, x, inputs.u, t)[0], jnp.sqrt(jnp.diagonal(_noise(sde, x, inputs, t)))])

    usual_noise = weights @ jax.vmap(drift_and_noise)(states)[:, 1]

    def squared_rate(x: Array, reach: Array) -> Array:
        moves = reach + _SMALL_MOVE * (abs(x) + _SMALL_MOVE)
        differences = jax.vmap(lambda e: drift_and_noise(x + e) - drift_and_noise(x - e), 0, 2)(jnp.diag(moves))
        drift, noise = differences / (2 * moves)
        # Products around a loop of states are free of their units, and so are changes of the noise as shares of it.
        changes = jnp.where(usual_noise[:, None] > 0, noise * usual_noise / usual_noise[:, None], 0.0)
        noise_rate = _NOISE_RATE_WEIGHT * (changes**2).sum(1).max()
        return jnp.nan_to_num(abs(drift * drift.T).sum(1).max() + noise_rate**2)

    def refined(count: Array, _: None) -> tuple[Array, None]:
        reach = usual_noise * jnp.sqrt(inputs.dt * resolution.step / count)
        # The step is planned ahead, so the slopes are read where the noise will have taken the masses by then.
        ahead = states + _AHEAD[:, None, None] * reach
        squares = jax.vmap(jax.vmap(squared_rate, (0, None)), (0, None))(ahead, reach).mean(0)
        return jnp.maximum(jnp.sqrt(weights @ squares) * inputs.dt, count), None

    return lax.scan(refined, jnp.asarray(least), length=_ROUNDS)[0]
