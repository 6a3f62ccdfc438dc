"""Unbiased estimates of a model's likelihood at given draws, for the sites whose own method is approximate."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import AnyArray
from dynx.engine.batching import map_problems
from dynx.engine.problem import Run
from dynx.engine.query_call import query
from dynx.filters import regime_particles
from dynx.filters.backward_sampling import sample_backward
from dynx.filters.cloud import Cloud
from dynx.filters.discrete.hmm import HMMConfig
from dynx.filters.grid.config import GridConfig
from dynx.filters.linear.config import KFConfig
from dynx.filters.particle import PFConfig
from dynx.filters.paths.known import KnownPath
from dynx.filters.posterior import Posterior
from dynx.filters.protocol import FilterConfig
from dynx.gaussian.algebra import Gaussian
from dynx.gaussian.factors import psd_factor
from dynx.results.result import Result, raw_key
from dynx.system.series import Series
from dynx.system.system import System
from dynx.workflow.posterior_draws import Trace, series_results, site_scale, without_masked

# Two estimates at each draw tell the noise, in which they differ, from the error, which they share.
REPLICATES = 2
# A blind particle costs less than a guided one and is worth far less, so there are this many times more.
_MORE_IF_BLIND = 8
# About how many steps a blind draw of a differential equation takes in a gap.
_BLIND_STEPS = 64


def is_approximate(result: Result) -> bool:
    """Whether a site's likelihood may differ from its model's."""
    is_exact = isinstance(result.problem.config, KFConfig | HMMConfig | GridConfig | KnownPath)
    return not is_exact and not result.problem.family.abstract.is_deterministic


def _for_particles(series: Series, system: System, config: FilterConfig | None) -> Series:
    """The series, going on from the moments of any law that `config` ended an earlier result with."""
    if config is None or system.regimes or isinstance(series.previous, Cloud | None):
        return series
    mean, cov = config.marginal(system, config.start(system, series)).moments()
    return series.replace(previous=Gaussian(mean, cov, psd_factor(cov)))


class Estimates(NamedTuple):
    """At one draw, or with a first axis of draws.

    Attributes:
        log_likelihoods: `(REPLICATES,)`, each with noise of its own.
        pooled: The estimate from all of those together.
        coarseness: How many times too long the steps through a differential equation were.
        steps: How many moves one particle made, in all series.
    """

    log_likelihoods: AnyArray
    pooled: AnyArray
    coarseness: AnyArray
    steps: AnyArray


class Reference(PFConfig):
    """A particle filter that reports steps that are too long, and whose smoother is quick to give one path.

    Attributes:
        replaced: The filter whose place it takes as a smoother.
    """

    replaced: FilterConfig | None = None

    def start(self, system: System, series: Series) -> Cloud:
        return super().start(system, _for_particles(series, system, self.replaced))

    def prepare(self, system: System) -> FilterConfig:
        return self if system.regimes else super().prepare(system)

    def _blind(self) -> PFConfig:
        return PFConfig(_MORE_IF_BLIND * self.n_particles)

    def smooth(self, system: System, series: Series) -> Posterior:  # type: ignore[override]
        if system.regimes and self.replaced:
            return self.replaced.smooth(system, series)
        series = _for_particles(series, system, self.replaced)
        if model := self.guided_model(system, series):
            return model.sweep(self.n_particles, self.ess_threshold, self.seed).paths(series, self.seed)
        last, clouds = self._blind().run(system, series, lambda predicted, updated, _: updated)
        return sample_backward(system, series, last, clouds, self.seed, proposals=1)

    def of_series(self, run: Run, key: Array) -> Estimates:
        """The estimates for one series."""
        run = run._replace(series=_for_particles(run.series, run.system, run.config))
        model = None if run.system.regimes else self.guided_model(run.system, run.series)

        def replicate(key: Array) -> Array:
            series = run.series.replace(key=key)
            if run.system.regimes:
                count = self.n_particles if run.system.is_linear else self._blind().n_particles
                return regime_particles.log_likelihood(run.system, series, count)
            if model is None:
                return self._blind().log_likelihood(run.system, series)
            return model._replace(series=series).sweep(self.n_particles, self.ess_threshold, self.seed).log_likelihood

        values = lax.map(replicate, jax.random.split(jax.random.fold_in(key, run.series.key[0]), REPLICATES))
        pooled = jax.nn.logsumexp(values) - math.log(REPLICATES)
        blind_steps = _MORE_IF_BLIND * (_BLIND_STEPS if run.system.transition.cuts_gaps else 1)
        steps = jnp.asarray(float(run.series.length * (blind_steps if model is None else model.stages.length)))
        return Estimates(values, pooled, jnp.zeros(()) if model is None else model.guide.coarseness, steps)

    def at_draws(
        self, trace_at: Callable[[dict[str, Array]], Trace], sites: Sequence[str]
    ) -> Callable[[dict[str, np.ndarray], Array], Estimates]:
        """A compiled function from one draw and a key to the estimates for these sites together."""

        @jax.jit
        def by_series(draw: dict[str, Array], key: Array) -> list[tuple[Estimates, Array]]:
            trace = trace_at(draw)
            results = series_results(trace)
            return [
                (self._of_site(without_masked(results[name], trace[name]), own), site_scale(trace[name]))
                for name, own in zip(sites, jax.random.split(key, len(sites)), strict=True)
            ]

        def estimate(draw: dict[str, np.ndarray], key: Array) -> Estimates:
            # The sums are taken on the host, in double precision.
            parts = jax.device_get(by_series(draw, key))
            pairs = [(scale[..., None] * own.log_likelihoods).reshape(-1, REPLICATES) for own, scale in parts]
            return Estimates(
                log_likelihoods=np.vstack(pairs).sum(0),
                pooled=np.sum([(scale * own.pooled).sum() for own, scale in parts]),
                coarseness=np.max([own.coarseness.max() for own, _ in parts]),
                steps=np.sum([own.steps.sum() for own, _ in parts]),
            )

        return estimate

    def _of_site(self, result: Result, key: Array) -> Estimates:
        return map_problems(
            result.problem, lambda problem: query(problem, _of_series, (raw_key(key),), self, unrounded=True)
        )


def _of_series(run: Run, key: Array, reference: Reference) -> Estimates:
    return reference.of_series(run, key)
