"""Maximize a likelihood that particles estimate: iterated filtering from many starts, then Newton steps."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from dynx.effects.filter_noise import factor_range, scaled_count
from dynx.workflow.iterated_filtering import IteratedFilter, Swarm
from dynx.workflow.noisy_optimizer import NoisyMaximum, maximize
from dynx.workflow.objective import Estimates, Objective

# All starts get the first number of passes. The best third of them get the second number more.
_FIRST_PASSES = 12
_LATER_PASSES = 24
_KEPT_SHARE = 1 / 3
# Points are ranked by this many estimates each. The noise is measured by the second number.
_RANKING_ESTIMATES = 4
_NOISE_ESTIMATES = 24
# The log of an estimate is too low by half its variance, which differs between points. So the particles are multiplied,
# by at most the second number at a time, until its standard deviation is below the first.
_MOST_NOISE = 0.7
_MOST_GROWTH = 8
# Past this, neither the maximum nor its Monte Carlo error can be trusted.
_GRAVE_NOISE = 2.0
# A height is the mean of batches of estimates, up to this many in all.
_BATCH = 16
_MOST_ESTIMATES = 128


class Height(NamedTuple):
    """A log density, and its Monte Carlo standard error."""

    value: float
    mcse: float

    @classmethod
    def of(cls, estimates: Estimates) -> "Height":
        """Each series' likelihood is the mean of its own unbiased estimates. The error is the jackknife's."""
        count = len(estimates.values)
        if (finite := np.flatnonzero(np.isfinite(estimates.values))).size < 2:
            return cls(-np.inf, np.inf)
        scales = estimates.scales[0]
        exact = estimates.values[finite[0]] - estimates.series[finite[0]] @ scales
        pooled = np.logaddexp.reduce(estimates.series) - math.log(count)
        others = np.array([np.logaddexp.reduce(np.delete(estimates.series, k, axis=0)) @ scales for k in range(count)])
        return cls(float(exact + pooled @ scales), float(others.std() * math.sqrt(count - 1)))


class ParticleSearch:
    """A model's estimated log density, the factor on its particles, and whether its gradient has proved of use."""

    def __init__(self, objective: Objective, random: np.random.Generator) -> None:
        self.objective = objective
        self.random = random
        self.factor = 1.0
        self.by_gradients = True

    @property
    def n_particles(self) -> dict[str, int]:
        """By site."""
        return {name: scaled_count(count, self.factor) for name, count in self.objective.particle_sites.items()}

    def estimate(self, points: np.ndarray, with_gradient: bool) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each point, and its gradient if that is wanted."""
        found = self.objective.estimates(points, self.random, self.factor, with_gradient)
        return found.values, found.gradients

    def _repeated(self, point: np.ndarray, count: int) -> Estimates:
        return self.objective.estimates(np.tile(point, (count, 1)), self.random, self.factor, with_gradient=False)

    def height(self, point: np.ndarray, tolerance: float) -> Height:
        """From fresh estimates, so that it is not the best of several noisy ones."""
        estimates = self._repeated(point, 2 * _BATCH)
        while Height.of(estimates).mcse > tolerance and len(estimates.values) < _MOST_ESTIMATES:
            estimates = Estimates(*map(np.concatenate, zip(estimates, self._repeated(point, _BATCH), strict=True)))
        return Height.of(estimates)

    def rough_height(self, point: np.ndarray) -> float:
        """From a few estimates."""
        return Height.of(self._repeated(point, _RANKING_ESTIMATES)).value

    def _best(self, swarms: list[Swarm], count: int) -> list[Swarm]:
        heights = np.array([self.rough_height(swarm.centre) for swarm in swarms])
        return [swarms[i] for i in np.argsort(-heights, kind="stable")[:count]]

    def _add_particles(self, point: np.ndarray) -> float:
        """The noise that is left."""
        _, most = factor_range(list(self.objective.particle_sites.values()))
        while True:
            estimates = self._repeated(point, _NOISE_ESTIMATES).values
            noise = float(estimates.std(ddof=1)) if np.isfinite(estimates).all() else np.inf
            if noise <= _MOST_NOISE or self.factor >= most:
                if not np.isfinite(estimates).any():
                    raise ValueError(
                        "The log density is -inf wherever fit has searched. "
                        "Pass init_values at which the model is valid and can give the data."
                    )
                return noise
            growth = 2 ** math.ceil(math.log2(min((noise / _MOST_NOISE) ** 2, _MOST_GROWTH)))
            self.factor = min(self.factor * growth, most)

    def maximize(self, starts: np.ndarray, tolerance: float) -> NoisyMaximum:
        """The highest maximum that these starts, `(k, n)`, lead to."""
        spreads = self.objective.spreads
        passes = IteratedFilter(self.objective, self.random)
        swarms = [passes.iterate(passes.swarm(start), _FIRST_PASSES) for start in starts]
        swarms = [
            passes.iterate(own, _LATER_PASSES) for own in self._best(swarms, math.ceil(_KEPT_SHARE * len(starts)))
        ]
        # The passes draw blindly, so under sharp sensors they may end below the first start.
        (best,) = self._best([*swarms, Swarm(starts[0][:, None], swarms[0].reach)], 1)
        self._add_particles(best.centre)
        found = maximize(self.estimate, best.centre, np.diag(best.reach), spreads, self.random, tolerance=tolerance)
        factor = self.factor
        noise = self._add_particles(found.point)
        if self.factor > 2 * factor:
            found = maximize(self.estimate, found.point, found.axes, spreads, self.random, tolerance=tolerance)
        if noise > _GRAVE_NOISE:
            warnings.warn(
                f"With {self.n_particles} particles the log-likelihood still has a standard deviation of {noise:.2g}, "
                "so it is too low by more than its Monte Carlo error, and the maximum may be off. "
                "Use more particles or PFConfig(guided=True), or look for data that the model cannot give.",
                stacklevel=4,
            )
        self.by_gradients = found.by_gradients
        return found
