"""Find the maximum of a function that can only be estimated, with its curvature and its Monte Carlo error.

Each round estimates the function at points within about two standard deviations of the centre, fits a quadratic to
them, and takes a Newton step. The quadratic is fitted to the gradients. But a particle filter's gradient is blind to
what is rounded or switched, and wild in a chaotic model, so the values take its place if they disagree with it or are
more precise. Once the steps are short, rounds are pooled until the errors are small.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dynx.workflow.response_surface import (
    SIGNIFICANT,
    Quadratic,
    coefficient_count,
    deviations,
    diagonal,
    error,
    fit_gradients,
    fit_values,
    is_bent,
)

# From points, `(K, n)`, and whether gradients are wanted, to the estimates of the values and of the gradients.
Estimator = Callable[[np.ndarray, bool], tuple[np.ndarray, np.ndarray]]

# The points lie within this many standard deviations, or within √n if that is more.
_RADIUS = 2.0
# A round has at least this many points, and the second number for each coefficient of a regression.
_FEWEST_POINTS = 48
_POINTS_PER_COEFFICIENT = 3
# In one round a step is at most this long, and a width changes by at most the second factor.
_LONGEST_STEP = 3.0
_MOST_STRETCH = 3.0
# Rounds are pooled while the steps stay below this, and the widths change by less than the second factor.
_SHORT_STEP = 0.5
_SLIGHT_STRETCH = 1.5
# A centre whose value has fallen by this much more than its error is given up.
_FALL = 2.0
# A round in which more than this share of the points have no finite value is done again, nearer the centre.
_MOST_INVALID = 0.25
# Where the function is flat, no width grows past this many spreads, or the second share of the coordinate's size.
_WIDEST = 2.0
_WIDEST_SHARE = 1 / 3
# A curvature or a slope counts as zero below this, or below the second number times its error.
_NEGLIGIBLE = 1e-4
_PLAUSIBLE_ERRORS = 2.0
# Limits on all rounds, and on those that are pooled.
_MOST_ROUNDS = 100
_MOST_POOLED = 24


class NoisyMaximum(NamedTuple):
    """A maximum, and the Gaussian that matches it.

    Attributes:
        point: `(n,)`.
        axes: `(n, n)`; the columns are directions that are independent under the Gaussian.
        stds: The standard deviation along each, `(n,)`; infinite where the function is flat.
        noise: `(n, k)`, a square root of the Monte Carlo covariance of `point`.
        by_gradients: Whether the gradients were used to the end.
        ridge: If the function's ridge is bent, its direction at `point`. The Gaussian is too narrow along that.
    """

    point: np.ndarray
    axes: np.ndarray
    stds: np.ndarray
    noise: np.ndarray
    by_gradients: bool
    ridge: np.ndarray | None = None

    @property
    def shortfalls(self) -> np.ndarray:
        """How far below the maximum the Monte Carlo error is expected to leave the function, along each axis."""
        return ((np.linalg.solve(self.axes, self.noise) / self.stds[:, None]) ** 2).sum(1) / 2


class _Sample(NamedTuple):
    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray


class _Move(NamedTuple):
    """A Newton step, along the curvature's own `axes`.

    Attributes:
        steps: Along each, from the fit to all points and then the jackknife's.
        stretch: The factor on each width.
        error: The largest Monte Carlo error: of a step in standard deviations, or of one of those relatively.
    """

    axes: np.ndarray
    stds: np.ndarray
    steps: np.ndarray
    stretch: np.ndarray
    is_short: bool
    error: float


def _newton(fits: Quadratic, loading: np.ndarray, widest: np.ndarray) -> _Move:
    """`widest` bounds the width in each coordinate."""
    curvature, turn = np.linalg.eigh(fits.curvature[0])
    axes = loading @ turn
    slopes = fits.slope @ turn
    curvatures = diagonal(turn.T @ fits.curvature @ turn)
    doubt = error(curvatures)
    is_flat = curvature < np.maximum(_PLAUSIBLE_ERRORS * doubt, _NEGLIGIBLE)
    is_level = is_flat & (abs(slopes[0]) < np.maximum(_PLAUSIBLE_ERRORS * error(slopes), _NEGLIGIBLE))
    # A curvature that may be noise is taken at its largest, so that noise does not lead far.
    cautious = np.maximum(np.maximum(abs(curvature), doubt), _NEGLIGIBLE)
    steps = np.where(is_level, 0.0, slopes / np.where(is_flat, cautious, np.maximum(curvatures, cautious / 2)))
    room = 1 / np.linalg.norm(axes / widest[:, None], axis=0)
    stretch = np.minimum(np.clip(cautious**-0.5, 1 / _MOST_STRETCH, _MOST_STRETCH), room)

    noise = error(steps) * np.sqrt(cautious)
    is_near = abs(steps[0]) * np.sqrt(cautious) < _SHORT_STEP + _PLAUSIBLE_ERRORS * noise
    is_kept = abs(np.log(stretch)) < np.log(_SLIGHT_STRETCH)
    # A direction is known to be flat only once it has been looked at widely.
    errors = np.where(is_flat, np.where(room < _SLIGHT_STRETCH, 0.0, np.inf), np.maximum(noise, doubt / cautious / 2))
    stds = np.where(is_flat, np.inf, cautious**-0.5)
    return _Move(axes, stds, steps, stretch, bool((is_near & is_kept).all()), float(errors.max()))


def _sample(
    estimate: Estimator, centre: np.ndarray, loading: np.ndarray, by_gradients: bool, random: np.random.Generator
) -> _Sample | None:
    """One round's estimates; `None` if too many of them are not finite."""
    size = len(centre)
    count = max(_FEWEST_POINTS, _POINTS_PER_COEFFICIENT * coefficient_count(size, crossed=not by_gradients))
    z = random.standard_normal((count, size))
    z *= random.uniform(0, max(_RADIUS, size**0.5), (count, 1)) / np.linalg.norm(z, axis=1, keepdims=True)
    points = centre + z @ loading.T
    values, gradients = estimate(points, by_gradients)
    is_valid = np.isfinite(values)
    if is_valid.mean() < 1 - _MOST_INVALID:
        return None
    return _Sample(points[is_valid], values[is_valid], gradients[is_valid])


def maximize(
    estimate: Estimator,
    centre: np.ndarray,
    loading: np.ndarray,
    spreads: np.ndarray,
    random: np.random.Generator,
    *,
    tolerance: float,
    by_gradients: bool = True,
) -> NoisyMaximum:
    """A local maximum, to within `tolerance` standard deviations if a limited number of estimates can give that.

    `loading` is a guess at a square root of the inverse curvature, and `spreads` are the coordinates' natural scales.
    """
    pool: list[_Sample] = []
    safe_centre, safe_height = centre, -np.inf
    for _ in range(_MOST_ROUNDS):
        if (sample := _sample(estimate, centre, loading, by_gradients, random)) is None:
            centre, loading, pool = (centre + safe_centre) / 2, loading / 2, []
            continue
        pool.append(sample)
        points, values, gradients = map(np.concatenate, zip(*pool, strict=True))
        z = np.linalg.solve(loading, (points - centre).T).T
        if by_gradients:
            fits, is_wrong, is_noisier = fit_gradients(
                z, values, np.nan_to_num(gradients, posinf=0, neginf=0) @ loading
            )
            # One round says little of the noise.
            if is_wrong or (is_noisier and len(pool) > 1):
                by_gradients = False
                continue
        else:
            fits = fit_values(z, values)
        margin = SIGNIFICANT * error(fits.height)
        if fits.height[0] + margin < safe_height - _FALL:
            centre, loading, pool = (centre + safe_centre) / 2, loading / 2, []
            safe_height -= _FALL  # it may have been too high
            continue
        safe_centre, safe_height = centre, fits.height[0] - margin

        move = _newton(fits, loading, np.maximum(_WIDEST * spreads, _WIDEST_SHARE * abs(centre)))
        step = move.steps[0] / max(1.0, float(np.linalg.norm(move.steps[0])) / _LONGEST_STEP)
        centre = centre + move.axes @ step
        if not move.is_short:
            pool = []
        elif (len(pool) > 1 and move.error < tolerance) or len(pool) >= _MOST_POOLED:
            # A ridge is the longest axis, against the natural scales, of those that are not flat.
            bounded = move.axes[:, np.isfinite(move.stds)]
            ridge = bounded @ np.linalg.svd(bounded / spreads[:, None])[2][0] if bounded.shape[1] > 1 else None
            if ridge is not None and not is_bent(
                z, values, Quadratic(*(own[0] for own in fits)), np.linalg.solve(loading, ridge)
            ):
                ridge = None
            noise = move.axes @ deviations(move.steps).T
            return NoisyMaximum(centre, move.axes, move.stds, noise, by_gradients, ridge)
        loading = move.axes * move.stretch
    raise RuntimeError("The particles' likelihood shows no maximum. Try more particles, or proper priors.")
