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
from jax.scipy.special import ndtr

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import diagonal
from dynx.gaussian.linearization import Rule, Taylor
from dynx.runtime.split_mix import fold_in, seed_of, uniform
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
# Takes the place of a variance of zero in a quotient.
_LEAST_VARIANCE = 1e-12


def _without_negative_counts(network: Network, y: Array) -> Array:
    return jnp.where((np.arange(len(y)) < network.size) & (y < 0), 0.0, y)


def _checked_times(network: Network, inputs: Inputs) -> Array:
    count = _CHECKED_TIMES if network.rates.uses(TIME) else 1
    return inputs.t + inputs.dt * (jnp.arange(count) + 0.5 * (count > 1)) / count


def _nearest_counts(network: Network, y: Array) -> Array:
    return jnp.append(jnp.maximum(y[: network.size], 0).round(), y[network.size :])


def _has_valid_rates(network: Network, belief: Gaussian, inputs: Inputs) -> Array:
    """Whether each rate is valid at the mean or the nearest counts, as x (x - 1) is, or else is positive nearby."""
    network, (mean, cov), inputs = lax.stop_gradient((network, (belief.mean, belief.cov), inputs))

    def rates(y: Array) -> Array:
        at = _without_negative_counts(network, y)
        return jax.vmap(lambda t: network.rates(at, inputs.u, t))(_checked_times(network, inputs))

    is_valid = is_rate(rates(mean))

    def nearby() -> Array:
        moves = jnp.diag(_WITHIN_SPREAD * jnp.sqrt(diagonal(cov)) + _SOLVER_ERROR * abs(mean))
        near = lax.map(rates, jnp.vstack([_nearest_counts(network, mean), mean + moves, mean - moves]))
        return (is_valid | is_rate(near[0]) | (near > 0).any(0)).all()

    return lax.cond(is_valid.all(), lambda: jnp.asarray(True), nearby)


def _is_overdrawn(network: Network, end: Array, inputs: Inputs) -> Array:
    """Whether a count has gone below zero by a reaction that goes on with nothing left to take."""
    network, end, inputs = lax.stop_gradient((network, end, inputs))
    rates = network.rates(_without_negative_counts(network, end), inputs.u, _checked_times(network, inputs)[-1])
    return ((end[: network.size] < 0) & (inputs.dt * rates @ network.stoichiometry.needs > _SOLVER_ERROR)).any()


def _is_wrong(network: Network, belief: Gaussian, end: Array, inputs: Inputs) -> Array:
    return ~_has_valid_rates(network, belief, inputs) | _is_overdrawn(network, end, inputs)


def _checked_move(network: Network, inner: Transition, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
    """`inner.linearize`, with a NaN mean if the reactions are at fault."""
    slope, law = inner.linearize(rule, belief, inputs)
    is_wrong = _is_wrong(network, belief, law.mean, inputs)
    return Conditional(slope, law._replace(mean=jnp.where(is_wrong, jnp.nan, law.mean)))


def _explain(network: Network, inner: Transition, y: Array, inputs: Inputs) -> str | None:
    times = _checked_times(network, inputs)
    if not _has_valid_rates(network, Gaussian.point(y), inputs):
        y = _without_negative_counts(network, y)
        return next(filter(None, (network.explain_rates(y, inputs.u, t) for t in times)), None)
    end = jax.jit(lambda: inner.tangent(y, inputs).at_centre.mean)()
    if _is_overdrawn(network, end, inputs):
        return network.explain_shortage(_without_negative_counts(network, end), inputs.u, times[-1])
    return inner.explain_failure(y, inputs)


class CheckedRates(Wrapper):
    """`inner`, a solver of the reactions' equations, which gives NaN for a rate that is not valid."""

    network: Network

    @property
    def motion(self) -> Transition:
        return self.inner.motion

    def with_motion(self, change: Callable[[Transition], Transition]) -> Self:
        return self.replace(inner=self.inner.with_motion(change))

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        return _checked_move(self.network, self.inner, rule, belief, inputs)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        end = self.inner.draw(key, x, inputs)
        return jnp.where(_is_wrong(self.network, Gaussian.point(x), end, inputs), jnp.nan, end)

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        return _explain(self.network, self.inner, x, inputs)


class LinearNoise(Wrapper):
    """The moment equations `inner`, along the mean. Draws, as of forecasts, are those of the jump `process`."""

    process: JumpProcess

    @property
    def is_linear(self) -> bool:
        # Even at constant rates the counts are not Gaussian.
        return False

    @property
    def is_strict(self) -> bool:
        return True

    @property
    def law_name(self) -> str:
        return "reactions"

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        network = self.process.network
        # An update may leave a mean below zero, from which an epidemic would grow downward.
        mean = _without_negative_counts(network, belief.mean)
        # Such a count is zero. It keeps as much of its spread as the Gaussian has mass above, against one half.
        kept = 2 * ndtr((belief.mean - mean) / jnp.sqrt(jnp.maximum(diagonal(belief.cov), _LEAST_VARIANCE)))
        # The spread of a force does not shrink as the counts grow, so it is left to the filter's own rule.
        rule = Taylor() if network.forces is None else rule
        slope, law = _checked_move(network, self.inner, rule, belief._replace(mean=mean), inputs)
        return Conditional(slope * kept, law)

    def _whole(self, key: Array, y: Array) -> Array:
        """A draw of a Gaussian as counts. Each is rounded up or down at random, which keeps its mean."""
        size = self.process.network.size
        return jnp.append(jnp.floor(jnp.maximum(y[:size], 0) + uniform(seed_of(key), np.arange(size))), y[size:])

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        return self.process.scored_draw(fold_in(key, 0), self._whole(fold_in(key, 1), x), inputs)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        return self.scored_draw(key, x, inputs)[0]

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        network = self.process.network
        x = _without_negative_counts(network, x)
        counts = _nearest_counts(network, x)
        return _explain(network, self.inner, x, inputs) or self.process.explain_failure(counts, inputs)
