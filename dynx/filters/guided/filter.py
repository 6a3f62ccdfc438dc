"""Particles that are steered by a guide, and weighted so that the likelihood's estimate is unbiased whatever it is.

Each Gaussian draw is taken from its law times the lookahead, and particles are resampled by their weights times
the lookahead. In a linear Gaussian model every estimate is then exact. This is the idea of the ψ-auxiliary filter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.filters.cloud import Purpose, draw_start, resample_if_uneven, row_keys, systematic_resample
from dynx.filters.discrete.chain import log_normalize
from dynx.filters.guided.guide import Guide, find_guide, gaussian_filter
from dynx.filters.guided.lookahead import Lookahead
from dynx.filters.guided.stages import Stages
from dynx.filters.posterior import Paths
from dynx.gaussian.algebra import Gaussian
from dynx.gaussian.noise import standard_normal
from dynx.runtime.lanes import map_lanes
from dynx.runtime.loops import take
from dynx.system.series import Series, Step
from dynx.system.system import System


class _Swarm(NamedTuple):
    """Particles, `(d, N)`, and log weights whose exponentials sum to the estimate of the likelihood so far."""

    particles: Array
    log_weights: Array


class Sweep(NamedTuple):
    """One run: its estimate, the last row's log weights, and each row's particles with their ancestors' numbers."""

    log_likelihood: Array
    log_weights: Array
    particles: Array
    ancestors: Array

    def paths(self, series: Series, seed: int) -> Paths:
        """Equally likely lines of descent."""

        def back(chosen: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            particles, ancestors = row
            return ancestors[chosen], particles.T[chosen]

        ends = systematic_resample(row_keys(series.at(0), seed, Purpose.PATH_ENDS)[0], self.log_weights)
        return Paths(lax.scan(back, ends, (self.particles, self.ancestors), reverse=True)[1])


class GuidedModel(NamedTuple):
    """A model and its data, with the guide that any number of runs can share."""

    system: System
    series: Series
    stages: Stages
    start: Gaussian
    guide: Guide

    @classmethod
    def of(cls, system: System, series: Series, refinement: int = 1) -> "GuidedModel | None":
        """`None` if no Gaussian filter can serve the model, or its moves cannot be steered."""
        stages = Stages.of(system, series, refinement)
        if stages is None or not isinstance(series.previous, Gaussian | None) or gaussian_filter(system) is None:
            return None
        start = system.initial_moments(series.at(0)) if series.previous is None else series.previous
        # The estimate's mean does not depend on the guide, so no derivative need go through that.
        frozen_system, frozen_series, frozen_start = lax.stop_gradient((system, series, start))
        frozen_stages = Stages.of(frozen_system, frozen_series, refinement)
        assert frozen_stages is not None
        return cls(system, series, stages, start, find_guide(frozen_system, frozen_series, frozen_stages, frozen_start))

    def unguided(self) -> "GuidedModel":
        """The same steps with flat lookaheads, which no poor guide can lead astray."""
        before, after = jax.tree.map(jnp.zeros_like, (self.guide.before, self.guide.after))
        return self._replace(guide=self.guide._replace(before=before, after=after))

    def sweep(self, count: int, ess_threshold: float, seed: int) -> Sweep:
        """A run of `count` particles."""

        def row(swarm: _Swarm, step: Step, before: Lookahead, after: Lookahead) -> tuple[_Swarm, tuple[Array, Array]]:
            swarm, ancestors = _resampled(swarm, before, row_keys(step, seed, Purpose.RESAMPLE)[0], ess_threshold)
            swarm = self._observed(self._moved(self._jumped(swarm, step, seed), step, after, seed), step)
            return swarm, (swarm.particles, ancestors)

        last, history = self.series.scan(row, self._first(count, seed), self.guide.before, self.guide.after)
        log_weights, log_likelihood = log_normalize(last.log_weights)
        return Sweep(log_likelihood, log_weights, *history)

    def _first(self, count: int, seed: int) -> _Swarm:
        step = self.series.at(0)
        if self.system.has_gaussian_start or self.series.previous is not None:
            steered = take(self.guide.before, 0).steer(self.start)
            noise = _noise(row_keys(step, seed, Purpose.START)[0], (len(steered.shift), count))
            particles, log_weights = map_lanes(lambda noise: steered.draw(self.start, noise))(noise)
        else:
            particles, log_weights = draw_start(self.system, step, seed, count)
        return _Swarm(particles, log_weights - jnp.log(count))

    def _jumped(self, swarm: _Swarm, step: Step, seed: int) -> _Swarm:
        if (jumps := self.stages.jumps) is None:
            return swarm
        keys = row_keys(step, seed, Purpose.MOVE, len(swarm.log_weights)).T
        particles, scores = map_lanes(lambda key, x: jumps.scored_draw(key, x, step.move))(keys, swarm.particles)
        return _Swarm(jnp.where(step.moves, particles, swarm.particles), swarm.log_weights + step.moves * scores)

    def _moved(self, swarm: _Swarm, step: Step, after: Lookahead, seed: int) -> _Swarm:
        stages = self.stages
        width = jax.eval_shape(lambda x: stages.law(x, step, jnp.asarray(0)), swarm.particles[:, 0]).factor.shape[1]
        key = row_keys(step, seed, Purpose.PENDING_NOISE)[0]

        def stage(swarm: _Swarm, own: tuple[Array, Lookahead, Array]) -> tuple[_Swarm, None]:
            number, lookahead, noise = own

            def one(x: Array, noise: Array) -> tuple[Array, Array]:
                law = stages.law(x, step, number)
                return lookahead.steer(law).draw(law, noise)

            particles, log_weights = map_lanes(one)(swarm.particles, noise)
            return _Swarm(particles, swarm.log_weights + log_weights), None

        noise = _noise(key, (stages.length, width, len(swarm.log_weights)))
        return lax.scan(stage, swarm, (stages.numbers, after, noise))[0]

    def _observed(self, swarm: _Swarm, step: Step) -> _Swarm:
        sensors = self.system.observation
        log_densities = map_lanes(lambda x: sensors.log_prob(step.y, x, step.here, step.seen))(swarm.particles)
        return swarm._replace(log_weights=_defined(swarm.log_weights + log_densities))


def _noise(key: Array, shape: tuple[int, ...]) -> Array:
    return standard_normal(key, shape).astype(float)


def _defined(log_weights: Array) -> Array:
    """A particle for which the model is not defined has no weight."""
    return jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)


def _resampled(swarm: _Swarm, lookahead: Lookahead, key: Array, ess_threshold: float) -> tuple[_Swarm, Array]:
    """The same law from the particles that later data will favour, and their ancestors."""
    promise = map_lanes(lookahead.log_value)(swarm.particles)
    log_shares, log_total = log_normalize(_defined(swarm.log_weights + promise))
    (particles, promise), log_shares, ancestors = resample_if_uneven(
        key, (swarm.particles, promise), log_shares, ess_threshold
    )
    return _Swarm(particles, log_total + log_shares - promise), ancestors
