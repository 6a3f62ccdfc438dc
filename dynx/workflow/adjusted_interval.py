"""A confidence interval from a profile likelihood whose points are noisy.

The points are smoothed, and the cutoff is lowered to cover the Monte Carlo error of the smooth's maximum: Ionides,
Bretó, Park, Smith and King (2017), "Monte Carlo profile confidence intervals for dynamic systems".
"""

from typing import NamedTuple

import numpy as np

# Each local quadratic is fitted to at most this share of the points, and to at least the second number.
_SPAN = 0.75
_FEWEST_NEIGHBOURS = 5
# The smooth's mean squared miss may be this many times the errors', plus the square of the second number.
_SPARE_VARIANCE = 1.5
_SLIGHT_MISFIT = 0.01
_GRID_POINTS = 501
_BOOTSTRAP_DRAWS = 400


class Interval(NamedTuple):
    """Where a profile is highest, the ends (infinite if it never falls that far), and how far it has fallen there.

    `std` and `mcse` are the statistical and the Monte Carlo errors of `best`.
    """

    best: float
    low: float
    high: float
    cutoff: float
    std: float = 1.0
    mcse: float = 0.0


def _local_quadratic(x: np.ndarray, centre: float, neighbours: int) -> np.ndarray:
    """The map from heights to the coefficients of 1, x and x² about `centre`, with tricube weights as in LOESS."""
    distances = abs(x - centre)
    reach = np.sort(distances)[neighbours] if neighbours < len(x) else 2 * distances.max()
    roots = np.maximum(1 - (distances / reach) ** 3, 0) ** 1.5
    return np.linalg.pinv(roots[:, None] * np.vander(x - centre, 3, increasing=True)) * roots


def _smoother(x: np.ndarray, at: np.ndarray, neighbours: int) -> np.ndarray:
    """The map from heights to their smooth."""
    return np.array([_local_quadratic(x, centre, neighbours)[0] for centre in at])


def adjusted_interval(x: np.ndarray, heights: np.ndarray, errors: np.ndarray, cutoff: float) -> Interval:
    """`errors` are the heights' own, and `cutoff` is the fall that would end the interval if there were none."""
    # A profile that is far from quadratic is smoothed less, until the smooth is as near as the errors allow.
    neighbours = max(int(_SPAN * len(x)), _FEWEST_NEIGHBOURS)
    allowed = _SPARE_VARIANCE * np.mean(errors**2) + _SLIGHT_MISFIT**2
    while neighbours > _FEWEST_NEIGHBOURS and np.mean((_smoother(x, x, neighbours) @ heights - heights) ** 2) > allowed:
        neighbours -= 1
    grid = np.interp(np.linspace(0, len(x) - 1, _GRID_POINTS), np.arange(len(x)), np.sort(x))
    smoother = _smoother(x, grid, neighbours)
    smooth = smoother @ heights
    best = grid[smooth.argmax()]

    # The cutoff grows by the maximum's Monte Carlo variance, as a share of its statistical one. It at most doubles,
    # since on a level stretch neither means much.
    noise = errors[:, None] * np.random.default_rng(0).standard_normal((len(x), _BOOTSTRAP_DRAWS))
    variance = grid[(smooth[:, None] + smoother @ noise).argmax(0)].var()
    to_curvature = -2 * _local_quadratic(x, best, neighbours)[2]
    curvature = to_curvature @ heights
    is_level = curvature <= np.linalg.norm(to_curvature * errors) or best in (grid[0], grid[-1])
    cutoff *= 1 + np.clip(variance * curvature, 0, 1)
    level = smooth.max() - cutoff
    first, last = np.flatnonzero(smooth > level)[[0, -1]]

    def crossing(outer: int, inner: int) -> float:
        return float(np.interp(level, smooth[[outer, inner]], grid[[outer, inner]]))

    low = crossing(first - 1, first) if first else -np.inf
    high = crossing(last + 1, last) if last + 1 < len(grid) else np.inf
    return Interval(best, low, high, cutoff, np.inf if is_level else curvature**-0.5, variance**0.5)
