"""Reactions run by their equations: the mean equation, and the linear noise approximation.

The approximation starts afresh from the filter's mean in each gap, as in Fearnhead, Giagos and Sherlock (2014),
"Inference for reaction networks using the linear noise approximation".
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import diagonal
from dynx.gaussian.linearization import Rule, Taylor
from dynx.system.reactions.jump_process import JumpProcess
from dynx.system.reactions.network import Network, is_rate
from dynx.system.series import Inputs
from dynx.system.transition import Transition, Wrapper
from dynx.system.transitions.field import TIME

# Rates that depend on t are checked at this many times in a gap.
_CHECKED_TIMES = 16
# An update may leave the mean where a rate is negative, but within this many standard deviations of where it is not.
_WITHIN_SPREAD = 4.0
# A solver's error, as a share of a count.
_SOLVER_ERROR = 1e-3


def _without_negative_counts(network: Network, y: Array) -> Array:
    return jnp.where((np.arange(len(y)) < network.size) & (y < 0), 0.0, y)


def _checked_times(network: Network, inputs: Inputs) -> Array:
    count = _CHECKED_TIMES if network.rates.uses(TIME) else 1
    return inputs.t + inputs.dt * (np.arange(count) + 0.5 * (count > 1)) / count


def _has_valid_rates(network: Network, belief: Gaussian, inputs: Inputs) -> Array:
    """Whether each rate is valid at the mean, or else is positive near it."""
    network, (mean, cov), inputs = lax.stop_gradient((network, (belief.mean, belief.cov), inputs))

    def rates(y: Array) -> Array:
        at = _without_negative_counts(network, y)
        return jax.vmap(lambda t: network.rates(at, inputs.u, t))(_checked_times(network, inputs))

    is_valid = is_rate(rates(mean))

    def nearby() -> Array:
        moves = jnp.diag(_WITHIN_SPREAD * jnp.sqrt(diagonal(cov)) + _SOLVER_ERROR * abs(mean))
        return (is_valid | (lax.map(rates, mean + jnp.vstack([moves, -moves])) > 0).any(0)).all()

    return lax.cond(is_valid.all(), lambda: jnp.asarray(True), nearby)


def _explain_rates(network: Network, y: Array, inputs: Inputs) -> str | None:
    y = _without_negative_counts(network, y)
    causes = (network.explain_rates(y, inputs.u, t) for t in _checked_times(network, inputs))
    return next(filter(None, causes), None)


class CheckedRates(Wrapper):
    """`inner`, a solver of the reactions' equations, which gives NaN for a rate that is not valid."""

    network: Network

    @property
    def motion(self) -> Transition:
        return self.inner.motion

    def with_motion(self, change: Callable[[Transition], Transition]) -> Self:
        return self.replace(inner=self.inner.with_motion(change))

    def _checked(self, belief: Gaussian, inputs: Inputs) -> Array:
        return belief.mean + jnp.where(_has_valid_rates(self.network, belief, inputs), 0.0, jnp.nan)

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        return self.inner.linearize(rule, belief._replace(mean=self._checked(belief, inputs)), inputs)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        return self.inner.draw(key, self._checked(Gaussian.point(x), inputs), inputs)

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        return _explain_rates(self.network, x, inputs) or self.inner.explain_failure(x, inputs)


class LinearNoise(Wrapper):
    """The moment equations `inner`, along the mean. Draws, as of forecasts, are those of the jump `process`."""

    process: JumpProcess

    @property
    def is_linear(self) -> bool:
        # Even at constant rates the counts are not Gaussian.
        return False

    @property
    def law_name(self) -> str:
        return "reactions"

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        network = self.process.network
        # An update may leave a mean below zero, from which an epidemic would grow downward.
        mean = _without_negative_counts(network, belief.mean)
        mean += jnp.where(_has_valid_rates(network, belief, inputs), 0.0, jnp.nan)
        # The spread of a force does not shrink as the counts grow, so it is left to the filter's own rule.
        return self.inner.linearize(Taylor() if network.forces is None else rule, belief._replace(mean=mean), inputs)

    def _whole(self, key: Array, y: Array) -> Array:
        """A draw of a Gaussian as counts. Each is rounded up or down at random, which keeps its mean."""
        size = self.process.network.size
        return jnp.append(jnp.floor(jnp.maximum(y[:size], 0) + jax.random.uniform(key, (size,))), y[size:])

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        key, rounding_key = jax.random.split(key)
        return self.process.scored_draw(key, self._whole(rounding_key, x), inputs)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        return self.scored_draw(key, x, inputs)[0]

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        network = self.process.network
        x = _without_negative_counts(network, x)
        return _explain_rates(network, x, inputs) or self.inner.explain_failure(x, inputs)
