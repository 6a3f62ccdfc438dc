"""Hold an approximate likelihood against an unbiased estimate over draws, and weight the draws by the difference.

The weights are right however noisy the estimate is, since it is unbiased. A few draws and a few particles come
first, and more of either are spent only while the answer is in doubt.
"""

import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from dynx.filters.gaussian.giving_way import GivingWay
from dynx.filters.particle import PFConfig
from dynx.results.result import Result
from dynx.workflow.error_spread import Spread
from dynx.workflow.importance import RELIABLE_K, Weights, moment_matched
from dynx.workflow.population import Draw, Population
from dynx.workflow.posterior_draws import Trace, series_results
from dynx.workflow.reference import Estimates, Reference, is_approximate

# Fewer distinct draws than this are a few chosen points, and no posterior.
FEWEST_DRAWS = 10
# The error is first measured at this many draws. That doubles, up to the second number, while it is in doubt.
_FIRST_DRAWS = 32
_MOST_DRAWS = 256
# If the grid serves this many, it is taken to serve the posterior. Each may cost seconds.
_DRAWS_BY_GRID = 4
# The particle filters to try in turn, by their size and whether they are guided. A guide can mislead.
_FILTERS = ((64, True), (512, True), (512, False), (4096, True), (4096, False))
# After the first, none is tried that would move its particles more often than this at one draw: about a second.
_MOST_MOVES = 10**7
# A correction weights as many draws as this many moves allow, and at least the second number of them.
_MOVES_TO_CORRECT = 10**9
_FEWEST_WEIGHTED = 500
# Steps that are too long are cut by at most this factor at a time, and by that in all, with a little to spare.
_MOST_CUT = 8
_MOST_REFINEMENT = 64
_SPARE_CUT = 1.3
# The share of the draws at which the steps must be short enough.
_ACCURATE_SHARE = 0.9
# With fewer effective draws than this, a corrected mean is not known to a seventh of a standard deviation.
_FEWEST_EFFECTIVE = 50
# Weights that keep this share of the draws effective are so even that Pareto's k reads only their noise.
_EVEN_WEIGHTS = 0.5
# Those that keep this share, with a light tail, are not worth moving the draws again for.
_FAIR_WEIGHTS = 0.25
# Draws are moved at most this many times, each by up to about a standard deviation and a half.
_MOST_MATCHES = 5
# More particles cannot mend weights whose noise is below this.
_SLIGHT_NOISE = 0.4
# An error that varies by more than this leaves one draw in 10⁴ effective: the draws say little of the posterior.
_HOPELESS = 3.0
# One that varies by more than this is too large to let through, even if the check is too noisy to correct it.
_GRAVE = 1.0
# So is one of this much in each row, whether or not it can be seen to vary. A sound method has a fifth of it.
_GROSS_PER_ROW = 0.05


class Check(NamedTuple):
    """What the check found.

    Attributes:
        verdict: `"passed"`, `"corrected"`, or `"inconclusive"` if the estimates stayed too noisy.
        reference: The particle filter that made the estimates.
        rows: The numbers of the draws at which it did, `(n,)`.
        draws: Those draws, which a correction may have moved.
        errors: At each, the approximate log-likelihood less the estimate.
        mcse: The Monte Carlo error of each of those.
        log_weights: Their log importance weights.
    """

    verdict: str
    reference: Reference
    spread: Spread
    rows: np.ndarray
    draws: Draw
    errors: np.ndarray
    mcse: np.ndarray
    log_weights: np.ndarray

    @property
    def weights(self) -> Weights:
        """The smoothed weights. They take ArviZ, which a `fit` that passes need not import."""
        return Weights.of(self.log_weights)


def sites_to_check(trace: Trace, *, particles_are_exact: bool) -> dict[str, Result]:
    """The sites whose method is approximate."""
    return {
        name: result
        for name, result in series_results(trace).items()
        if is_approximate(result) and not (particles_are_exact and isinstance(result.problem.config, PFConfig))
    }


class _Sample(NamedTuple):
    """One filter's estimates at some draws, less the approximate log-likelihoods there.

    `log_ratios` are what moving the draws has added to their log densities.
    """

    rows: np.ndarray
    draws: Draw
    excess: Estimates
    log_ratios: np.ndarray

    @property
    def spread(self) -> Spread:
        return Spread.of(np.asarray(self.excess.log_likelihoods))

    @property
    def shortfall(self) -> Spread:
        """The spread of how far the method is too low. Particles that have lost the state cannot feign that.

        An unbiased estimate is more than k times too high with a chance below 1 / k.
        """
        return Spread.of(np.maximum(self.excess.log_likelihoods, 0.0))

    @property
    def log_weights(self) -> np.ndarray:
        return np.asarray(self.excess.pooled) + self.log_ratios

    @property
    def effective_share(self) -> float:
        return Weights.of(self.log_weights).effective / len(self.rows)

    def head(self, count: int) -> "_Sample":
        return jax.tree.map(lambda leaf: leaf[:count], self)

    def check(self, verdict: str, reference: Reference, spread: Spread) -> Check:
        with np.errstate(invalid="ignore"):
            # The mean of two estimates is uncertain by half their difference.
            mcse = np.ptp(self.excess.log_likelihoods, axis=1) / 2
        errors = -np.asarray(self.excess.pooled)
        return Check(verdict, reference, spread, self.rows, self.draws, errors, mcse, self.log_weights)


class Checker:
    """The check of a model's approximate `sites`, over a `population` of draws."""

    def __init__(self, population: Population, sites: Mapping[str, Result], key: Array, bar: tqdm) -> None:
        self._population = population
        self._sites = sites
        self._key = key
        self._bar = bar
        # The first few of a shuffle lie in all chains, and far apart in each.
        self._order = np.random.default_rng(0).permutation(population.size)
        self._estimator = functools.cache(lambda reference: reference.at_draws(population.trace, list(sites)))
        self._points = functools.cache(population.points)
        self._log_density = functools.cache(lambda row: population.moved(row, self._points()[row]).log_density)

    def run(self) -> Check | None:
        """The verdict; `None` if the grid gave the numbers. A real error that is past repair raises a `ValueError`."""
        if self._is_all_by_grid():
            return None
        noisy: list[tuple[Reference, _Sample]] = []
        repair = None
        for reference, sample in self._first_samples():
            while sample.spread.is_in_doubt and len(sample.rows) < _MOST_DRAWS:
                sample = self._grown(sample, reference, 2 * len(sample.rows))
            if sample.spread.is_real and not sample.spread.is_noisy and sample.spread.std < _HOPELESS:
                # A correction needs these draws anyway, and they may overturn a verdict from few.
                sample = self._grown(sample, reference, _MOST_DRAWS)
            spread = sample.spread
            if spread.is_harmless or (spread.seems_harmless and not spread.is_real):
                return sample.check("passed", reference, spread)
            if sample.shortfall.is_real and sample.shortfall.std > _HOPELESS:
                raise self._refusal(sample.shortfall)
            if spread.is_noisy or not spread.is_real:
                noisy.append((reference, sample))
            elif spread.std > _HOPELESS:
                raise self._refusal(spread)
            elif _is_reliable(repair := self._corrected(reference, sample)):
                return repair
            elif spread.noise < _SLIGHT_NOISE:
                break
        if repair is not None:
            raise self._refusal(repair.spread, repair.weights)
        return self._from_noisy(noisy)

    def _is_all_by_grid(self) -> bool:
        if not all(isinstance(result.problem.config, GivingWay) for result in self._sites.values()):
            return False

        @jax.jit
        def by_grid(draw: dict[str, Array]) -> Array:
            results = series_results(self._population.trace(draw))
            return jnp.stack([results[name].used_grid.all() for name in self._sites]).all()

        return all(by_grid(self._population.draw(int(row)).draw) for row in self._order[:_DRAWS_BY_GRID])

    def log_densities(self, reference: Reference, points: np.ndarray) -> np.ndarray:
        """Estimates of the true log density at other `points`, no more of them than there are draws."""
        self._key, key = jax.random.split(self._key)
        found = []
        for row, (point, own_key) in enumerate(zip(points, jax.random.split(key, len(points)), strict=True)):
            draw, log_likelihood, log_density = self._population.moved(row, point)
            found.append(log_density - log_likelihood + float(self._estimator(reference)(draw, own_key).pooled))
        return np.array(found)

    def _from_noisy(self, tried: list[tuple[Reference, _Sample]]) -> Check:
        """A filter that has lost the state is too low in both its estimates, so two different ones must agree."""
        # The log of an unbiased estimate is the higher, the better the estimate.
        tried = sorted(tried, key=lambda pair: -np.median(np.nan_to_num(pair[1].excess.pooled, nan=-np.inf)))
        reference, sample = tried[0]
        spread = sample.spread
        sure = sample.shortfall
        if len(tried) > 1 and not sure.is_real:
            sure = Spread.of(np.column_stack([own.excess.pooled[:_FIRST_DRAWS] for _, own in tried[:2]]))
        if sure.is_real:
            if sure.std > _HOPELESS:
                raise self._refusal(sure)
            if _is_reliable(check := self._corrected(reference, sample)):
                return check
            if sure.std > _GRAVE:
                raise self._refusal(sure, check.weights)
        rows = sum(np.size(result.step_log_likelihood) for result in self._sites.values())
        if (too_low := np.median(sample.excess.pooled)) > _HOPELESS + _GROSS_PER_ROW * rows:
            raise ValueError(
                f"The log-likelihood of {self._subject()} is at least {too_low:.0f} too low, and particles are too "
                f"noisy to correct it. {self._cure()}"
            )
        found = f"estimate it only to ±{spread.noise:.2g}" if np.isfinite(spread.noise) else "give no estimate of it"
        warnings.warn(
            f"The likelihood of {self._subject()} is approximate and could not be checked: particles {found}. "
            f"The fit is left as it is. {self._cure()}",
            stacklevel=4,
        )
        return sample.check("inconclusive", reference, spread)

    def _first_samples(self) -> Iterator[tuple[Reference, _Sample]]:
        """Ever larger filters, each with steps that are short enough, and their estimates at the first few draws."""
        refinement: int | None = 1
        steps = 0.0
        for n_particles, guided in _FILTERS:
            while (refinement or not guided) and n_particles * steps <= _MOST_MOVES:
                reference = Reference(n_particles, guided=guided, refinement=refinement or 1, splits=bool(refinement))
                sample = self._sample(reference, range(_FIRST_DRAWS))
                coarseness = np.nan_to_num(sample.excess.coarseness, nan=_MOST_CUT)
                if refinement is None or (needed := np.quantile(coarseness, _ACCURATE_SHARE)) <= 1:
                    steps = np.nanmax(sample.excess.steps, initial=0.0)
                    yield reference, sample
                    break
                finer = min(math.ceil(refinement * min(_SPARE_CUT * needed, _MOST_CUT)), _MOST_REFINEMENT)
                refinement = finer if finer > refinement else None

    def _sample(self, reference: Reference, places: range, points: np.ndarray | None = None) -> _Sample:
        """At these places among the shuffled draws, which start again if they run out; moved to `points`, if given."""
        self._key, key = jax.random.split(self._key)
        found = []
        for place, own_key in zip(places, jax.random.split(key, len(places)), strict=True):
            self._bar.set_postfix_str(f"checking the approximation, draw {place + 1}", refresh=False)
            row = int(self._order[place % len(self._order)])
            scored = self._population.draw(row) if points is None else self._population.moved(row, points[row])
            log_ratio = 0.0 if points is None else scored.log_density - self._log_density(row)
            own = self._estimator(reference)(scored.draw, own_key)
            with np.errstate(invalid="ignore"):
                pair, pooled = own.log_likelihoods - scored.log_likelihood, own.pooled - scored.log_likelihood
            found.append((row, scored.draw, own._replace(log_likelihoods=pair, pooled=pooled), log_ratio))
        return _Sample(*jax.tree.map(lambda *parts: np.stack(parts), *found))

    def _grown(self, sample: _Sample, reference: Reference, count: int, points: np.ndarray | None = None) -> _Sample:
        """The sample with this many draws."""
        if count <= len(sample.rows):
            return sample.head(count)
        more = self._sample(reference, range(len(sample.rows), count), points)
        return jax.tree.map(lambda *parts: np.concatenate(parts), sample, more)

    def _corrected(self, reference: Reference, sample: _Sample) -> Check:
        """Weighted draws. While the weights are uneven, the draws are moved to their weighted moments."""
        spread = sample.spread
        affordable = int(_MOVES_TO_CORRECT / (reference.n_particles * np.nanmax(sample.excess.steps)))
        count = min(self._population.size, max(affordable, _FEWEST_WEIGHTED))
        few = min(count, _MOST_DRAWS)
        sample = self._grown(sample, reference, few)
        points = None
        attempts = []
        for attempt in range(_MOST_MATCHES + 1):
            if attempt:
                points = moment_matched(self._points() if points is None else points, sample.rows, sample.log_weights)
                sample = self._sample(reference, range(few), points)
            if sample.effective_share >= _EVEN_WEIGHTS:
                sample = self._grown(sample, reference, count, points)
                check = sample.check("corrected", reference, spread)
                if sample.effective_share >= _FAIR_WEIGHTS and check.weights.pareto_k <= RELIABLE_K:
                    return check
            attempts.append((sample, points))
            if not sample.effective_share:
                break
        sample, points = max(attempts, key=lambda attempt: attempt[0].effective_share)
        return self._grown(sample, reference, count, points).check("corrected", reference, spread)

    def _subject(self) -> str:
        return " and ".join(f"{result.method} at {name!r}" for name, result in self._sites.items())

    def _cure(self) -> str:
        systems = [result.problem.family.abstract for result in self._sites.values()]
        is_small = all(system.size <= 2 for system in systems)
        methods = f"{'Filter(GridConfig()), ' * is_small}LatentPath(), or Filter(PFConfig()) with PMMH"
        if any(system.regimes for system in systems):
            methods = "Filter(PFConfig()) with PMMH, and make the regime a state that the step draws"
        return f"Use {methods}. correct=False skips this check."

    def _refusal(self, spread: Spread, weights: Weights | None = None) -> ValueError:
        why = (
            ""
            if weights is None
            else f" (Pareto k {weights.pareto_k:.2f}, {weights.effective:.0f} effective draws of {len(weights.shares)})"
        )
        return ValueError(
            f"The likelihood of {self._subject()} is wrong by an amount that varies by {spread.std:.2g} over the "
            f"posterior, too much to correct{why}. {self._cure()}"
        )


def _is_reliable(check: Check) -> bool:
    weights = check.weights
    is_even = weights.effective >= _EVEN_WEIGHTS * len(check.rows)
    are_enough = weights.effective >= min(_FEWEST_EFFECTIVE, _FAIR_WEIGHTS * len(check.rows))
    return is_even or (weights.pareto_k <= RELIABLE_K and are_enough)
