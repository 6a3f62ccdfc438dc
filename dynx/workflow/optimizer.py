"""Find a smooth function's minimum, and the Gaussian whose log density has the same curvature there.

L-BFGS comes close, and Newton steps finish what poor scaling leaves. The Hessian comes from differences of the
gradient, which work through every solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From a point to the value and the gradient there.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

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
# A grid or a solver that places its own points leaves small jumps in the value. Those in this range count as such.
_LEAST_JUMP = 1e-5
_LARGEST_JUMP = 0.1
# A difference then spans this many times the distance over which the curvature adds one jump, up to a limit in units.
_ROUGH_DIFFERENCE = 10
_LONGEST_DIFFERENCE_STEP = 0.3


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


class _StalledError(Exception):
    """The steps gain less than the value jumps."""

    def __init__(self, point: np.ndarray, jump: float) -> None:
        self.point, self.jump = point, jump


def _until_stalled(objective: Objective) -> Objective:
    """`objective`, which raises once its gradients cannot explain the change in its value from one call to the next."""
    calls: list[tuple[float, np.ndarray, np.ndarray]] = []

    def watched(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(x)
        if calls:
            before, start, slope = calls[-1]
            changes = np.array([slope, gradient]) @ (x - start)
            if max(_LEAST_JUMP, *abs(changes)) < (jump := abs(value - before - changes.mean())) < _LARGEST_JUMP:
                raise _StalledError(min(calls, key=lambda call: call[0])[1], jump)
        calls[:] = *sorted(calls, key=lambda call: call[0])[:1], (value, x.copy(), gradient)
        return value, gradient

    return watched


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

    try:
        x = scipy.optimize.minimize(_until_stalled(bounded), x, jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS).x
        jump = 0.0
    except _StalledError as stalled:
        x, jump = stalled.point, stalled.jump
    span = np.clip(_ROUGH_DIFFERENCE * jump**0.5, _DIFFERENCE_STEP, _LONGEST_DIFFERENCE_STEP)
    units = _FIRST_UNIT * np.maximum(abs(x), 1.0)
    for _ in range(_MOST_NEWTON_STEPS):
        value, gradient = objective(x)
        hessian = central_differences(gradient_at, x, span * units)
        used, units = units, 1 / np.sqrt(np.maximum(abs(np.diag(hessian)), _TINY))
        units = np.minimum(units, _LARGEST_UNIT * np.maximum(abs(x), 1.0))
        curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(units, units))
        axes = units[:, None] * axes
        # With the curvature's absolute value, the step goes downhill at a saddle too.
        step = -axes @ (gradient @ axes / np.maximum(abs(curvature), _LEAST_CURVATURE))
        decrement = -gradient @ step
        # Among jumps, only a difference of about the right length tells the curvature.
        is_settled = not jump or np.allclose(np.log2(units), np.log2(used), atol=1)
        if is_settled and decrement < np.clip(jump, _CONVERGED_DECREMENT, _LARGEST_DECREMENT):
            break
        trials = step / 2.0 ** np.arange(_MOST_HALVINGS)[:, None]
        better = next((trial for trial in trials if value_at(x + trial) < value + jump), None)
        if better is None:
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
