"""Find a smooth function's minimum, and the Gaussian whose log density has the same curvature there.

L-BFGS comes close, and Newton steps finish what poor scaling leaves. The Hessian comes from differences of the
gradient, which work through every solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# L-BFGS goes on until its relative gain is near rounding error.
_LBFGS_OPTIONS = {"ftol": 1e-13, "maxiter": 5000}
# Limits on the work of the Newton steps, and of the search along each.
_MOST_NEWTON_STEPS = 50
_MOST_HALVINGS = 20
# Each coordinate has a unit: its standard deviation with the others fixed. Until the curvature is known, the
# unit is the first of these shares of the coordinate's size. The second bounds it where there is no curvature.
_FIRST_UNIT = 1e-2
_LARGEST_UNIT = 10
# The step of a difference, in units: short against the distance over which the curvature matters.
_DIFFERENCE_STEP = 1e-3
# Keeps a curvature of zero out of a division.
_TINY = 1e-300
# A direction with less curvature than this, in units, counts as flat.
_LEAST_CURVATURE = 1e-6
# The Newton decrement is the squared distance to the minimum in standard deviations. The steps stop within
# 1e-5 of one, and a point that is further than a tenth of one is refused.
_CONVERGED_DECREMENT = 1e-10
_LARGEST_DECREMENT = 1e-2


class Minimum(NamedTuple):
    """A minimum, and the Gaussian that matches it.

    Attributes:
        point: `(n,)`.
        axes: `(n, n)`; the columns are directions that are independent under the Gaussian.
        stds: The standard deviation along each, `(n,)`; infinite where the function is flat.
    """

    point: np.ndarray
    axes: np.ndarray
    stds: np.ndarray


def central_differences(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The Jacobian of `function` at `x`, with a step of its own for each coordinate."""
    return np.column_stack([(function(x + step) - function(x - step)) / (2 * step.sum()) for step in np.diag(steps)])


def minimize(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], x: np.ndarray) -> Minimum:
    """A local minimum near `x`. `objective` gives its value and its gradient."""
    import scipy.optimize

    def value_at(x: np.ndarray) -> float:
        return objective(x)[0]

    def gradient_at(x: np.ndarray) -> np.ndarray:
        return objective(x)[1]

    first = value_at(x)
    if not np.isfinite(first):
        raise ValueError(
            "The log density is -inf at the starting values. Pass init_values at which the model is valid."
        )

    def bounded(x: np.ndarray) -> tuple[float, np.ndarray]:
        """Where the model is not valid, a finite value above the first, from which the line search backs away."""
        value, gradient = objective(x)
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (first + abs(first) + 1, np.zeros_like(x))

    x = scipy.optimize.minimize(bounded, x, jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS).x
    units = _FIRST_UNIT * np.maximum(abs(x), 1.0)
    for _ in range(_MOST_NEWTON_STEPS):
        value, gradient = objective(x)
        hessian = central_differences(gradient_at, x, _DIFFERENCE_STEP * units)
        units = 1 / np.sqrt(np.maximum(abs(np.diag(hessian)), _TINY))
        units = np.minimum(units, _LARGEST_UNIT * np.maximum(abs(x), 1.0))
        curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(units, units))
        axes = units[:, None] * axes
        # With the curvature's absolute value, the step goes downhill at a saddle too.
        step = -axes @ (gradient @ axes / np.maximum(abs(curvature), _LEAST_CURVATURE))
        decrement = -gradient @ step
        trials = step / 2.0 ** np.arange(_MOST_HALVINGS)[:, None]
        better = next((trial for trial in trials if value_at(x + trial) < value), None)
        if decrement < _CONVERGED_DECREMENT or better is None:
            break
        x = x + better
    if not decrement < _LARGEST_DECREMENT:
        raise RuntimeError("fit found no maximum. Try other init_values, more n_starts or proper priors.")
    stds = np.where(curvature > _LEAST_CURVATURE, 1 / np.sqrt(np.maximum(curvature, _LEAST_CURVATURE)), np.inf)
    return Minimum(x, axes, stds)


def lowest_minimum(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], starts: np.ndarray) -> Minimum:
    """The best that any of the starts, `(k, n)`, leads to. If all of them fail, the first one's error is raised."""
    found, failures = [], []
    for start in starts:
        try:
            found.append(minimize(objective, start))
        except (ValueError, RuntimeError) as failure:
            failures.append(failure)
    if not found:
        raise failures[0]
    return min(found, key=lambda minimum: objective(minimum.point)[0])
