"""A random walk's proposal, and how warm-up tunes it.

Early on, each step stretches the proposal along its own direction if it was likely to be accepted, and else
shrinks it: Vihola (2012), "Robust adaptive Metropolis algorithm with coerced acceptance rate". That does not depend on
where the chain has been, so a long way to the posterior leaves no trace. Later the proposal follows the
draws' covariance: Haario, Saksman and Tamminen (2001), "An adaptive Metropolis algorithm".
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dynx.runtime.loops import select

# The variance in each unconstrained coordinate, until warm-up has learned it.
_FIRST_VARIANCE = 0.01
# Added to the variances as a share of them, so that a covariance in single precision keeps its rank.
_JITTER = 1e-6
# Given the covariance, the best step is about this over √(number of parameters), however noisy the likelihood:
# Sherlock, Thiery, Roberts and Rosenthal (2015). Noise alone rejects steps however short, so they have a floor too.
_BEST_STEP = 2.5
_SHORTEST_STEP = 1.0
# The later part starts half way through warm-up, but no sooner than this share of it after the energy has last fallen
# by the second number plus that of the parameters. It starts by the third share in any case.
_SETTLING_SHARE = 0.2
_CLIMB = 10
_LATEST_SHARE = 0.85
# The acceptance rates to aim for early and later. A noisy likelihood lowers the best from the usual 0.23.
_EARLY_ACCEPTANCE = 0.2
_LATE_ACCEPTANCE = 0.15
# Early on, how fast the log variance changes along the step, and in all directions.
_STRETCH_RATE = 0.5
_SCALE_RATE = 0.2
# The mean then forgets within this many steps for each parameter.
_MEMORY = 10
# Later, draw i has the weight gain / (i + delay × number of parameters). A gain above one forgets the
# early draws, and the delay keeps the covariance's rank. The step's length adapts at that weight to a power below one.
_GAIN = 2
_DELAY = 50
_STEP_RATE_POWER = 0.7


class RandomWalk(NamedTuple):
    """The posterior's mean and covariance as far as they are known, and the log of the steps' factor on the latter.

    `climbed` is the last step at which the chain was still on its way, and `energy` what it had there.
    """

    mean: Array
    cov: Array
    log_step: Array
    climbed: Array
    energy: Array

    @classmethod
    def at(cls, start: Array) -> "RandomWalk":
        """Before any tuning."""
        size = len(start)
        log_step = jnp.full((), math.log(_BEST_STEP / size**0.5), float)
        return cls(start, _FIRST_VARIANCE * jnp.eye(size), log_step, jnp.zeros((), int), jnp.full((), jnp.inf, float))

    def early_steps(self, num_warmup: float) -> Array:
        """How long the early part of warm-up lasts."""
        return jnp.clip(self.climbed + _SETTLING_SHARE * num_warmup, num_warmup / 2, _LATEST_SHARE * num_warmup)

    def having_reached(self, i: Array, energy: Array) -> "RandomWalk":
        """After step `i` of warm-up, which left the chain with this energy."""
        return select(energy < self.energy - _CLIMB - len(self.mean), self._replace(climbed=i, energy=energy), self)

    @property
    def proposal_cov(self) -> Array:
        """The covariance of a step."""
        return jnp.exp(2 * self.log_step)[..., None, None] * self.cov

    def direction(self, key: Array) -> tuple[Array, Array]:
        """A draw with the covariance `cov`, and its squared length in standard deviations."""
        noise = jax.random.normal(key, self.mean.shape)
        return jnp.linalg.cholesky(self.cov + _JITTER * jnp.diag(jnp.diag(self.cov))) @ noise, noise @ noise

    def tuned(
        self, i: Array, num_warmup: float, position: Array, tried: tuple[Array, Array], chance: Array
    ) -> "RandomWalk":
        """After step `i` of warm-up, which `tried` a direction, had this `chance`, and left the chain at `position`."""
        size = len(position)
        offset = position - self.mean
        direction, length = tried
        surplus = chance - _EARLY_ACCEPTANCE
        stretch = jnp.expm1(_STRETCH_RATE * jnp.minimum(size / jnp.sqrt(i + 1), 1.0) * surplus)
        early = self._replace(
            mean=self.mean + offset / (_MEMORY * size),
            cov=jnp.exp(_SCALE_RATE * surplus) * (self.cov + stretch / length * jnp.outer(direction, direction)),
        )

        rate = _GAIN / (jnp.maximum(i - self.early_steps(num_warmup), 0) + _DELAY * size)
        log_step = self.log_step + rate**_STEP_RATE_POWER * (chance - _LATE_ACCEPTANCE)
        late = self._replace(
            mean=self.mean + rate * offset,
            cov=self.cov + rate * (jnp.outer(offset, offset) - self.cov),
            log_step=jnp.clip(log_step, *(math.log(step / size**0.5) for step in (_SHORTEST_STEP, _BEST_STEP))),
        )
        return select(i < self.early_steps(num_warmup), early, late)
