"""A confidence interval from a profile likelihood whose points are noisy.

The points are smoothed, and the cutoff is lowered to cover the Monte Carlo error of the smooth's maximum: Ionides,
Bretó, Park, Smith and King (2017), "Monte Carlo profile confidence intervals for dynamic systems".
"""

from typing import NamedTuple

import numpy as np

# Each local quadratic is fitted to this share of the points, and to at least the second number.
_SPAN = 0.75
_FEWEST_NEIGHBOURS = 6
_GRID_POINTS = 1001


class Interval(NamedTuple):
    """Where a profile is highest, the ends (infinite if it never falls that far), and how far it has fallen there."""

    best: float
    low: float
    high: float
    cutoff: float


class _Local(NamedTuple):
    """The coefficients of 1, x and x² about a centre, and their covariance."""

    coefficients: np.ndarray
    cov: np.ndarray


def _local_quadratic(x: np.ndarray, heights: np.ndarray, centre: float) -> _Local:
    """Least squares with tricube weights, as in LOESS."""
    distances = abs(x - centre)
    neighbours = max(int(_SPAN * len(x)), _FEWEST_NEIGHBOURS)
    reach = np.sort(distances)[neighbours] if neighbours < len(x) else 2 * distances.max()
    roots = np.maximum(1 - (distances / reach) ** 3, 0) ** 1.5
    terms = roots[:, None] * np.vander(x - centre, 3, increasing=True)
    inverse = np.linalg.pinv(terms)
    coefficients = inverse @ (roots * heights)
    variance = ((roots * heights - terms @ coefficients) ** 2).sum() / max(np.count_nonzero(roots) - 3, 1)
    return _Local(coefficients, variance * inverse @ inverse.T)


def adjusted_interval(x: np.ndarray, heights: np.ndarray, cutoff: float) -> Interval:
    """`cutoff` is the fall that would end the interval if there were no noise: half a quantile of χ²."""
    grid = np.interp(np.linspace(0, len(x) - 1, _GRID_POINTS), np.arange(len(x)), np.sort(x))
    smooth = np.array([_local_quadratic(x, heights, centre).coefficients[0] for centre in grid])
    best = grid[smooth.argmax()]
    (_, slope, bend), cov = _local_quadratic(x, heights, best)
    if bend < 0 and grid[0] < best < grid[-1]:
        # The quadratic's maximum is at −slope / (2 bend), and its statistical variance is −1 / (2 bend).
        gradient = np.array([0.0, -1 / (2 * bend), slope / (2 * bend**2)])
        cutoff *= 1 - 2 * bend * min(gradient @ cov @ gradient, -1 / (2 * bend))
    inside = grid[smooth > smooth.max() - cutoff]
    low, high = inside.min(), inside.max()
    return Interval(best, low if low > grid[0] else -np.inf, high if high < grid[-1] else np.inf, cutoff)
