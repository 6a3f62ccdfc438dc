"""Check an approximate likelihood over draws of the Gaussian that matches its maximum, and correct that Gaussian."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from dynx.results.result import Result
from dynx.workflow.approximation import Checker
from dynx.workflow.optimizer import Minimum
from dynx.workflow.population import Scored
from dynx.workflow.posterior_draws import Trace

# Enough to place a correction to a twentieth of a standard error. Only a correction visits them all.
_DRAWS = 1000
# A draw counts if the log density has fallen by at most this many times what the Gaussian says, plus the second number.
_MOST_FALL = 2
_SPARE_FALL = 3
# A gradient is read within this many standard deviations: near enough for skew not to count, and yet above the noise.
_NEAR = 0.5


class Densities(NamedTuple):
    """At one point: the log-likelihood of the sites that are checked, and what is maximized."""

    log_likelihood: float
    log_density: float


class CheckedOptimum(NamedTuple):
    """The check's verdict, the optimum after any correction, and the log-likelihood's error that was taken out."""

    verdict: str | None
    minimum: Minimum
    error: float


class _AroundOptimum:
    """The `Population` of the Gaussian at `centre`. A point is in its standard deviations, along `loading`."""

    size = _DRAWS

    def __init__(
        self,
        centre: np.ndarray,
        loading: np.ndarray,
        trace_at: Callable[[Array], Trace],
        densities: Callable[[np.ndarray], Densities],
    ) -> None:
        self._centre = centre
        self._loading = loading
        self._trace_at = trace_at
        self._densities = densities
        self._top = densities(centre).log_density
        self._points = np.random.default_rng(0).standard_normal((self.size, loading.shape[1]))

    def trace(self, draw: dict[str, Array]) -> Trace:
        return self._trace_at(draw["parameters"])

    def draw(self, row: int) -> Scored:
        """Far out, the Gaussian may reach where the posterior does not. Such a draw is pulled in."""
        point = self._points[row]
        while True:
            scored = self.moved(row, point)
            if self._top - scored.log_density <= _MOST_FALL * point @ point / 2 + _SPARE_FALL:
                return scored
            point /= 2

    def points(self) -> np.ndarray:
        return np.stack([self.draw(row).draw["point"] for row in range(self.size)])

    def moved(self, row: int, point: np.ndarray) -> Scored:
        parameters = self._centre + self._loading @ point
        return Scored({"point": point, "parameters": parameters}, *self._densities(parameters))


def checked_optimum(
    minimum: Minimum,
    trace_at: Callable[[Array], Trace],
    sites: Mapping[str, Result],
    densities: Callable[[np.ndarray], Densities],
    bar: tqdm,
) -> CheckedOptimum:
    """`trace_at` and `densities` take the parameters in the coordinates of `minimum`."""
    is_bounded = np.isfinite(minimum.stds)
    loading = minimum.axes[:, is_bounded] * minimum.stds[is_bounded]
    population = _AroundOptimum(minimum.point, loading, trace_at, densities)
    checker = Checker(population, sites, jax.random.key(0), bar)
    check = checker.run()
    if check is None or check.verdict != "corrected":
        return CheckedOptimum(check.verdict if check else None, minimum, 0.0)

    # What the correction changes in the draws' moments is free of most of the draws' own noise.
    shares = check.weights.shares
    before, after = population.points()[check.rows], check.draws["point"]
    old, new = (np.atleast_2d(np.cov(points.T, aweights=own)) for points, own in ((before, None), (after, shares)))
    stretch = np.linalg.solve(np.linalg.cholesky(old).T, np.linalg.cholesky(new).T).T
    mean = shares @ after - stretch @ before.mean(0)

    # The mode is one Newton step from there, with the gradient from a regression on estimates nearby.
    nearby = _NEAR * np.random.default_rng(1).standard_normal((_DRAWS // 2, len(mean)))
    heights = checker.log_densities(check.reference, mean + nearby @ stretch.T) + (nearby**2).sum(1) / 2
    usable = np.isfinite(heights)
    height, *gradient = np.linalg.lstsq(np.insert(nearby, 0, 1.0, axis=1)[usable], heights[usable])[0]
    point = minimum.point + loading @ (mean + stretch @ gradient)
    error = densities(point).log_density - height - np.dot(gradient, gradient) / 2
    axes = minimum.axes.copy()
    axes[:, is_bounded] = loading @ stretch / minimum.stds[is_bounded]
    return CheckedOptimum(check.verdict, Minimum(point, axes, minimum.stds), float(error))
