"""Choose the number of particles for `PMMH` by a short pilot chain.

Fewer particles make a step cheaper and the chain stickier. The best trade is where the log-likelihood's estimate has a
standard deviation of about one: Pitt, Silva, Giordani and Kohn (2012), "On some properties of Markov chain Monte Carlo
simulation methods based on the particle filter". Its variance is inversely proportional to the number of particles.
"""

import math
import warnings
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jax import Array

from dynx.effects.filter_noise import factor_range

State = TypeVar("State")
# From a state, whether to propose its own point again, and the factor on the particles: the next state, and the
# proposal's energy.
Step = Callable[[State, bool, float], tuple[State, Array]]

_TARGET_VARIANCE = 1.0
# The pilot has at most this many rounds. The second half of each measures the noise at the second number of points.
_MOST_ROUNDS = 10
_POINTS = 24
# Two estimates that differ by more than this, or of which one has lost all its particles, count as this far apart.
_WIDEST_DIFFERENCE = 7.0
# In one round the particles are multiplied by at most this.
_MOST_GROWTH = 8
# The pilot is still on its way if a round's energy is lower than the last by this much more than the noise. The
# particles then stay as they are, unless it cannot move for a noise above the second number.
_CLIMB = 2.0
_BLINDING_NOISE = 3.0
# With more noise than this, a chain sticks for hundreds of steps.
_GRAVE_NOISE = 2.5


class Tuned(NamedTuple, Generic[State]):
    """The factor on each site's particles, the log-likelihood's standard deviation with it, and the pilot's end."""

    factor: float
    noise: float
    state: State


def tune_particles(step: Step[State], state: State, counts: list[int], round_length: int) -> Tuned[State]:
    """Run the pilot from `state`, for sites whose configs have these `counts` of particles."""
    least, most = factor_range(counts)
    factor, energy = 1.0, np.inf
    for _ in range(_MOST_ROUNDS):
        state, pairs = _round(step, state, factor, round_length)
        with np.errstate(invalid="ignore"):
            differences = np.fmin(abs(pairs[:, 0] - pairs[:, 1]), _WIDEST_DIFFERENCE)
            before, energy = energy, float(np.median(pairs))
            noise = math.sqrt(np.mean(differences**2) / 2)
            is_climbing = before - energy > _CLIMB + noise
        if is_climbing and noise < _BLINDING_NOISE:
            continue
        growth = min(max(noise**2 / _TARGET_VARIANCE, least / factor), most / factor, _MOST_GROWTH)
        growth = 2.0 ** round(math.log2(growth))
        factor *= growth
        noise /= math.sqrt(max(growth, 1 / 2))
        if not is_climbing and 1 / 2 <= growth <= 2:
            break
    if noise > _GRAVE_NOISE:
        warnings.warn(
            f"PMMH will mix badly: with {factor:g} times the particles, the log-likelihood still has a standard "
            f"deviation of {noise:.2g}. Use more particles, PFConfig(guided=True) or a better init_strategy.",
            stacklevel=2,
        )
    return Tuned(factor, noise, state)


def _round(step: Step[State], state: State, factor: float, length: int) -> tuple[State, np.ndarray]:
    """The state after `length` steps, and pairs of fresh energies at points of their second half, `(n, 2)`."""
    measured = set(np.linspace(length // 2, length - 1, _POINTS).astype(int))
    pairs = []
    for number in range(length):
        state, _ = step(state, False, factor)
        if number in measured:
            state, first = step(state, True, factor)
            state, second = step(state, True, factor)
            pairs.append((float(first), float(second)))
    return state, np.array(pairs)
