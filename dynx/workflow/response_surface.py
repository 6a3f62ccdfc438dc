"""A quadratic through noisy estimates of a function's values or gradients, with its errors by the jackknife.

The points lie around the origin, in units in which the curvature is near one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A difference is real if it is this many times its error.
SIGNIFICANT = 4.0
_JACKKNIFE_GROUPS = 16
_LEAST_POINTS_PER_COEFFICIENT = 2
# The values overrule a slope that is off by this much, or a curvature that is off by the second number.
_WRONG_SLOPE = 0.1
_WRONG_CURVATURE = 0.3
# A ridge counts as bent if it leaves a straight line by more than this at one standard deviation along it.
_BENT = 0.35
# A gradient costs about as much as this many values.
_GRADIENT_COST = 4.0
# Keeps a variance of zero out of a division.
_TINY = 1e-20


class Quadratic(NamedTuple):
    """height + slope·z − z·curvature·z / 2. With a first axis, the fit to all points and then the jackknife's."""

    height: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def at(self, z: np.ndarray) -> np.ndarray:
        return self.height + z @ self.slope - ((z @ self.curvature) * z).sum(1) / 2


def coefficient_count(size: int, *, crossed: bool) -> int:
    """How many there are in a regression of the values."""
    return 1 + 2 * size + (size * (size + 1) // 2 if crossed else size)


def _regress(terms: np.ndarray, targets: np.ndarray, misfit: np.ndarray) -> np.ndarray:
    """Least squares, with errors of two parts: noise, and the function's own shape, in proportion to `misfit`."""
    residuals = targets - terms @ np.linalg.lstsq(terms, targets)[0]
    squares = (residuals.reshape(len(terms), -1) ** 2).sum(1)
    noise = squares[misfit <= np.median(misfit)].mean() + _TINY
    shape = max((squares - noise).sum() / (misfit**2).sum(), 0.0)
    weights = (1 + shape / noise * misfit**2) ** -0.5
    return np.linalg.lstsq(weights[:, None] * terms, (weights * targets.T).T)[0]


def _from_gradients(z: np.ndarray, gradients: np.ndarray) -> Quadratic:
    """The term in |z|² takes up the skew, which would otherwise move the maximum."""
    squares = (z**2).sum(1)
    fitted = _regress(np.column_stack([np.ones(len(z)), squares, z]), gradients, squares)
    return Quadratic(np.zeros(()), fitted[0], -(fitted[2:] + fitted[2:].T) / 2)


def _from_values(z: np.ndarray, values: np.ndarray, *, crossed: bool) -> Quadratic:
    """With a diagonal curvature unless `crossed`. The terms in z|z|² take up the skew."""
    size = z.shape[1]
    i, j = np.triu_indices(size) if crossed else np.diag_indices(size)
    squares = (z**2).sum(1)
    terms = np.column_stack([np.ones(len(z)), z, z * squares[:, None], z[:, i] * z[:, j]])
    fitted = _regress(terms, values, squares**1.5)
    upper = np.zeros((size, size))
    upper[i, j] = fitted[1 + 2 * size :]
    return Quadratic(fitted[0], fitted[1 : 1 + size], -(upper + upper.T))


def _jackknife(fit: Callable[[np.ndarray], Quadratic], count: int) -> Quadratic:
    """`fit` of the flags of the points to use: all, and then all but each group."""
    groups = np.arange(count) % _JACKKNIFE_GROUPS
    fits = [fit(groups != left_out) for left_out in range(-1, _JACKKNIFE_GROUPS)]
    return Quadratic(*map(np.array, zip(*fits, strict=True)))


def deviations(fits: np.ndarray) -> np.ndarray:
    """The jackknife's deviations, scaled so that their squares add up to the variance of the first fit."""
    return (fits[1:] - fits[1:].mean(0)) * np.sqrt(1 - 1 / _JACKKNIFE_GROUPS)


def error(fits: np.ndarray) -> np.ndarray:
    """The standard error of the first fit."""
    return np.linalg.norm(deviations(fits), axis=0)


def diagonal(matrices: np.ndarray) -> np.ndarray:
    """Of each matrix."""
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def fit_values(z: np.ndarray, values: np.ndarray) -> Quadratic:
    """The quadratic from the values at the points `z`, `(K, n)`."""
    return _jackknife(lambda used: _from_values(z[used], values[used], crossed=True), len(z))


class GradientFit(NamedTuple):
    """The quadratic from the gradients; whether the values contradict it; and whether they are a better buy."""

    fits: Quadratic
    is_wrong: bool
    is_noisier: bool


def fit_gradients(z: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> GradientFit:
    """The values check it by a regression of what it leaves of them, with no cross terms if there are too many."""
    crossed = len(z) >= _LEAST_POINTS_PER_COEFFICIENT * coefficient_count(z.shape[1], crossed=True)

    def remainder(used: np.ndarray) -> Quadratic:
        rest = values[used] - _from_gradients(z[used], gradients[used]).at(z[used])
        return _from_values(z[used], rest, crossed=crossed)

    def variance(slope: np.ndarray, curvature: np.ndarray) -> float:
        # A standard error's relative error is half the curvature's.
        return float((error(slope) ** 2 + error(diagonal(curvature) / 2) ** 2).sum())

    fits = _jackknife(lambda used: _from_gradients(z[used], gradients[used]), len(z))
    rest = _jackknife(remainder, len(z))
    differences = [(rest.slope, _WRONG_SLOPE), (diagonal(rest.curvature), _WRONG_CURVATURE)]
    of_values = variance(fits.slope + rest.slope, fits.curvature + rest.curvature)
    return GradientFit(
        fits._replace(height=rest.height),
        is_wrong=any((abs(own[0]) > least + SIGNIFICANT * error(own)).any() for own, least in differences),
        is_noisier=crossed and _GRADIENT_COST * variance(fits.slope, fits.curvature) > of_values,
    )


def is_bent(z: np.ndarray, values: np.ndarray, quadratic: Quadratic, along: np.ndarray) -> bool:
    """Whether the ridge in the direction `along`, a unit vector, curves away from it.

    The function then falls faster along the straight line than along the ridge, and the quadratic is too narrow.
    """
    rest = values - quadratic.at(z)
    distance = z @ along
    terms = np.column_stack([np.ones(len(z)), distance**2, z, z * distance[:, None] ** 2])
    groups = np.arange(len(z)) % _JACKKNIFE_GROUPS
    fits = np.array([np.linalg.lstsq(terms[groups != k], rest[groups != k])[0] for k in range(-1, _JACKKNIFE_GROUPS)])
    bends = fits[:, -len(along) :] @ (np.eye(len(along)) - np.outer(along, along))
    variances = error(bends) ** 2
    return bool((bends[0] ** 2 - variances).sum() > max(_BENT**2, SIGNIFICANT * np.linalg.norm(variances)))
