"""A Gaussian filter that solves a gap again, from where the datum at its end says that the state was.

A differential equation is first linearized along the predicted path. Where the datum moves that path out of the range
in which the drift is linear, the row is taken again about the smoothed start. See Kullberg, Skog and Hendeby (2023),
"Iterated filters for nonlinear transition models".
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from dynx.aliases import Real
from dynx.filters.gaussian.filter import GaussianFilter, with_extra_entries
from dynx.filters.protocol import Keep, Kept, changes_steps
from dynx.gaussian.algebra import Gaussian, marginalize
from dynx.gaussian.factors import diagonal, psd_factor
from dynx.gaussian.linearization import Taylor
from dynx.runtime.loops import anywhere, select
from dynx.staging.staged import stage
from dynx.system.series import Step
from dynx.system.system import System
from dynx.system.transition import Transition
from dynx.system.transitions.equations import coefficients, field_of
from dynx.system.transitions.jumping import Jumping

# With noise in the gap, a third pass gains nothing. With none, the passes are Gauss–Newton steps on the start.
_PASSES_WITH_NOISE = 2
_MOST_PASSES = 6
# Those steps end when the drift strays from its tangent by under this share of the state's spread.
_TOLERANCE = 0.02
# Keeps a singular covariance invertible, as a share of each variance.
_JITTER = 1e-9
# Within one standard deviation an accumulator's slope changes by at most this power of e.
_MOST_BEND = 3.0


class _Centre(NamedTuple):
    """The law at the start of the gap about which a pass linearizes."""

    mean: Array
    cov: Array


class _Pass(NamedTuple):
    """One pass's results, the centre for the next, and whether that is needed."""

    predicted: Gaussian
    updated: Gaussian
    log_density: Array
    next_centre: _Centre
    goes_on: Array


class Relinearizing(GaussianFilter):
    """It takes more than one pass where the start of a gap accounts for much of what the data say.

    That is so with no noise, and for accumulators, which are reset there. Else a pass gains too little for its cost.
    """

    def row(self, system: System, state: Gaussian, step: Step, keep: Keep[Gaussian, Kept]) -> tuple[Gaussian, Kept]:
        field = field_of(system.transition.motion)
        gains = field and not field.is_linear and (field.noise is None or _accumulators(system.transition))
        if not gains or system.is_deterministic or changes_steps(self, GaussianFilter):
            return super().row(system, state, step, keep)
        assert field is not None
        is_noisy = field.noise is not None
        start = _Centre(*state.head(system.size)[:2])
        one_pass = stage(functools.partial(self._pass, system.where_seen(step.seen), state, step, is_noisy), start)
        one_pass = one_pass.hoisted()

        def attempt(last: _Pass, is_first: Array) -> tuple[_Pass, None]:
            def again() -> _Pass:
                new: _Pass = one_pass(last.next_centre)
                # What is reported as predicted must not have seen the datum.
                new = new._replace(predicted=select(is_first, new.predicted, last.predicted))
                # A step may overshoot to where the equation has no solution.
                is_usable = is_first | jnp.isfinite(new.log_density + new.updated.mean.sum())
                return select(is_usable, new, last._replace(goes_on=jnp.array(False)))

            return again() if is_noisy else lax.cond(anywhere(last.goes_on), again, lambda: last), None

        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), one_pass.abstract)
        are_first = jnp.arange(_PASSES_WITH_NOISE if is_noisy else _MOST_PASSES) == 0
        last, _ = lax.scan(attempt, blank._replace(next_centre=start, goes_on=jnp.array(True)), are_first)
        return last.updated, keep(last.predicted, last.updated, jnp.where(step.seen.any(), last.log_density, 0.0))

    def _pass(self, system: System, state: Gaussian, step: Step, is_noisy: bool, centre: _Centre) -> _Pass:
        size = system.size
        belief = state.head(size)

        def drift(x: Array) -> Array:
            return coefficients(system.transition.motion, x, step.move.u, step.move.t_next)[0]

        # A tangent needs only the mean. Sigma points narrow with the law, or they would never close in on the path.
        about = belief._replace(mean=centre.mean)
        if not isinstance(self.rule, Taylor):
            about = Gaussian(*centre, psd_factor(lax.stop_gradient(centre.cov)))
        move = self.linear_move(system, about, step)
        end = move.at_centre.mean
        predicted = marginalize(state, with_extra_entries(move.shifted(belief.mean - centre.mean), state))
        bend = _bend(drift, _accumulators(system.transition), end, predicted.cov[:size, :size])
        updated, log_density = self.update(system, predicted, step._replace(bend=bend))

        share = jnp.ones(())
        if not is_noisy:
            # The next step fades in, so that the likelihood stays continuous.
            strayed = _strayed(drift, end, updated.head(size), step.move.dt)
            share = jnp.where(step.takes_time, jnp.clip(strayed / _TOLERANCE - 1, 0, 1), 0.0)
        smoothed = _smoothed(belief, move.slope, predicted.head(size), updated.head(size))
        next_centre = jax.tree.map(lambda old, new: old + share * (new - old), centre, smoothed)
        return _Pass(predicted, updated, log_density, next_centre, share > 0)


def _accumulators(transition: Transition) -> tuple[int, ...]:
    return transition.accumulators if isinstance(transition, Jumping) else ()


def _smoothed(start: Gaussian, slope: Array, predicted: Gaussian, updated: Gaussian) -> _Centre:
    """One step back of the Rauch–Tung–Striebel smoother."""
    variance = diagonal(predicted.cov)
    factor = jnp.linalg.cholesky(predicted.cov + jnp.diag(jnp.where(variance > 0, _JITTER * variance, 1.0)))
    across = slope @ start.cov
    gain = cho_solve((factor, True), across).T
    mean = start.mean + across.T @ cho_solve((factor, True), updated.mean - predicted.mean)
    return _Centre(mean, start.cov + gain @ (updated.cov - predicted.cov) @ gain.T)


def _strayed(drift: Callable[[Array], Array], end: Array, updated: Gaussian, gap: Real) -> Array:
    """How far the drift's tangent at `end` would take the updated mean astray, in its standard deviations."""
    rate, change = jax.jvp(drift, (end,), (updated.mean - end,))
    variance = diagonal(updated.cov)
    strayed = jnp.where(variance > 0, abs(drift(updated.mean) - rate - change) * gap, 0.0)
    return (strayed / jnp.sqrt(jnp.where(variance > 0, variance, 1.0))).max()


def _bend(
    drift: Callable[[Array], Array], accumulators: tuple[int, ...], end: Array, cov: Array
) -> Callable[[Array], Array] | None:
    """The accumulators that a linearized state stands for. They bend as their rates do, but no more than exp does.

    So the count of a rate that is the exponential of a state is log-normal, and its spread never reaches below zero.
    """

    def curvature(i: int) -> Array:
        std = jnp.sqrt(jnp.where(cov[i, i] > 0, cov[i, i], 1.0))
        along = (cov[i] / std,)
        first, second = jax.jvp(lambda x: jax.jvp(drift, (x,), along)[1][i], (end,), along)
        most = 1 / jnp.maximum(abs(end[i]), std / _MOST_BEND)
        return jnp.clip(jnp.nan_to_num(second / jnp.where(first != 0, first, 1.0)) / std, -most, most)

    curvatures = {i: curvature(i) for i in accumulators}

    def bent(x: Array) -> Array:
        for i, k in curvatures.items():
            offset = x[i] - end[i]
            x = x.at[i].set(end[i] + jnp.where(k != 0, jnp.expm1(k * offset) / jnp.where(k != 0, k, 1.0), offset))
        return x

    return bent if accumulators else None
