"""Follow a likelihood's ridge: its maximum over the parameters, given the value of one quantity.

The quantity is held by solving for the coordinate that moves it most, so it may be an entry of a simplex or a function
of several parameters. A value is named by its `place`: the distance, in standard errors, at which the quantity takes
it on a straight line from the maximum. No place leads out of the support.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from dynx.workflow.adjusted_interval import Interval, adjusted_interval
from dynx.workflow.noisy_optimizer import NoisyMaximum, maximize
from dynx.workflow.objective import Objective
from dynx.workflow.optimizer import Minimum, minimize
from dynx.workflow.particle_fit import Height, ParticleSearch

# Newton's method holds the quantity to within this relative error of the coordinate, in at most this many steps.
_HOLD_TOLERANCE = 1e-11
_MOST_HOLD_STEPS = 100
# The Monte Carlo errors to aim for under particles: of the other parameters in standard errors, and of a height.
_POINT_TOLERANCE = 0.2
_HEIGHT_TOLERANCE = 0.07
# The points are about this far apart in √(2 × fall), which is the place itself if the profile is quadratic. A step that
# comes out longer than the second number is halved, and at the third it has met the edge of the valid models.
_SPACING = 0.4
_WIDEST_SPACING = 1.2
_SHORTEST_STEP = 1e-6
# To measure a bent ridge, it is followed until it has fallen this far. Its direction is read over the second number of
# its standard errors.
_RIDGE_FALL = 1.0
_TANGENT_REACH = 0.5
# A step is doubled after one that came out shorter than this.
_LEVEL = 0.1
# A profile that has not fallen by this place never will. Nor will one at a log or a logit this far from its start.
_FARTHEST_PLACE = 200.0
_FARTHEST_LOG = 20.0


class ProfilePoint(NamedTuple):
    """The quantity's place and value, the unconstrained parameters that are best there, and their log density."""

    place: float
    value: float
    flat: np.ndarray
    height: Height


class ProfilePath:
    """The profile of `quantity`, a function of the unconstrained parameters. `points` are those found so far."""

    def __init__(
        self,
        objective: Objective,
        minimum: Minimum,
        particles: ParticleSearch | None,
        quantity: Callable[[Array], Array],
    ) -> None:
        self._objective = objective
        self._particles = particles
        self._quantity = jax.jit(jax.value_and_grad(quantity))
        self._centre, axes, stds = minimum
        value, gradient = self._measure(self._centre)
        loading = axes * np.where(np.isinf(stds), 1.0, stds)
        slopes = gradient @ loading
        if not (np.isfinite(slopes).all() and slopes.any()):
            raise ValueError("The quantity to profile does not change smoothly with the parameters.")
        slopes /= np.linalg.norm(slopes)
        self._direction = loading @ slopes
        self._held = int(abs(gradient * self._direction).argmax())
        # A square root of the other coordinates' covariance, given the quantity.
        given = np.delete(loading - np.outer(self._direction, slopes), self._held, axis=0)
        self._loading = np.linalg.qr(given.T, mode="r").T
        self.points = [ProfilePoint(0.0, value, self._centre, self._height(self._centre))]

    @property
    def top(self) -> ProfilePoint:
        """The highest point so far."""
        return max(self.points, key=lambda point: point.height.value)

    def _measure(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._quantity(flat.copy())
        return float(value), np.asarray(gradient)

    def _height(self, flat: np.ndarray) -> Height:
        if self._particles:
            return self._particles.height(flat, _HEIGHT_TOLERANCE)
        return Height(-self._objective.loss(flat)[0], 0.0)

    def value_at(self, place: float) -> float:
        """The quantity's value; at an infinite place, the end of its range."""
        if np.isfinite(place):
            return self._measure(self._centre + place * self._direction)[0]
        flat = self._centre.copy()
        flat[self._held] = place * self._direction[self._held]
        return place if np.isnan(value := self._measure(flat)[0]) else value

    def _hold(self, flat: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray] | None:
        """`flat` with the quantity at `value`, and the held coordinate's slope in the others; or `None`."""
        flat, held = flat.copy(), self._held
        last_gap, step = np.inf, 0.0
        for _ in range(_MOST_HOLD_STEPS):
            found, gradient = self._measure(flat)
            if not (abs(found - value) <= last_gap and gradient[held]):
                step /= 2
                flat[held] -= step
                continue
            last_gap, step = abs(found - value), (value - found) / gradient[held]
            if abs(step) < _HOLD_TOLERANCE * (1 + abs(flat[held])) or last_gap < 4 * np.spacing(abs(value)):
                return flat, -np.delete(gradient, held) / gradient[held]
            flat[held] += step
        return None

    def _guess(self, place: float) -> np.ndarray:
        """On the line through the two nearest points."""
        near, *others = sorted(self.points, key=lambda point: abs(point.place - place))
        others = [point for point in others if abs(point.place - near.place) >= abs(place - near.place) / 4]
        if not others or place == near.place:
            return near.flat + (place - near.place) * self._direction
        return near.flat + (place - near.place) * (others[0].flat - near.flat) / (others[0].place - near.place)

    def point_at(self, place: float, tolerance: float = _POINT_TOLERANCE) -> ProfilePoint:
        """The best point there, from a guess by its neighbours. Its height is `-inf` if that guess is not valid."""
        value, guess, held = self.value_at(place), self._guess(place), self._held
        invalid = ProfilePoint(place, value, np.full_like(guess, np.nan), Height(-np.inf, 0.0))
        if (first := self._hold(guess, value)) is None:
            return invalid
        guess = first[0]

        def lifted(others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            found = self._hold(np.insert(others, held, guess[held]), value)
            return found or (np.full_like(guess, np.nan), others)

        def projected(gradient: np.ndarray, slopes: np.ndarray) -> np.ndarray:
            return np.delete(gradient, held, axis=-1) + gradient[..., held, None] * slopes

        def loss(others: np.ndarray) -> tuple[float, np.ndarray]:
            flat, slopes = lifted(others)
            own, gradient = self._objective.loss(flat)
            return own, projected(gradient, slopes)

        def estimate(points: np.ndarray, with_gradient: bool) -> tuple[np.ndarray, np.ndarray]:
            assert self._particles
            flats, slopes = map(np.array, zip(*map(lifted, points), strict=True))
            values, gradients = self._particles.estimate(flats, with_gradient)
            return values, projected(gradients, slopes)

        others, shortfalls = np.delete(guess, held), np.zeros(1)
        if not np.isfinite(self._particles.rough_height(guess) if self._particles else loss(others)[0]):
            return invalid
        if len(others) and self._particles:
            spreads, random = np.delete(self._objective.spreads, held), self._particles.random
            found = maximize(
                estimate,
                others,
                self._loading,
                spreads,
                random,
                tolerance=tolerance,
                by_gradients=self._particles.by_gradients,
            )
            others, shortfalls = found.point, found.shortfalls
        elif len(others):
            others = minimize(loss, others).point
        flat = lifted(others)[0]
        height, mcse = self._height(flat)
        # Each shortfall is a multiple of χ² with one degree of freedom.
        mcse = float(np.sqrt(mcse**2 + 2 * shortfalls @ shortfalls))
        return ProfilePoint(place, value, flat, Height(height + shortfalls.sum(), mcse))

    def _depth(self, point: ProfilePoint) -> float:
        return float(np.sqrt(2 * max(self.top.height.value - point.height.value, 0.0)))

    def walk(self, sign: int, fall: float) -> float | None:
        """Add points on one side until the profile has fallen this far. If the valid models end first, that place."""
        last, held = max(self.points, key=lambda point: sign * point.place), self._held
        # At the edge of a support a standard error is huge, and the profile changes within a few spreads.
        step = _SPACING * min(
            1.0, max(self._objective.spreads[held], abs(last.flat[held])) / abs(self._direction[held])
        )
        shortest = _SHORTEST_STEP * step
        while self._depth(last) ** 2 / 2 < fall:
            place = last.place + sign * step
            distance = self._centre[held] + place * self._direction[held] - self._objective.start[held]
            is_extreme = distance * np.sign(sign * self._direction[held]) > _FARTHEST_LOG
            is_over = not 0 < sign * (self.value_at(place) - last.value) < np.inf
            if abs(place) > _FARTHEST_PLACE or is_over or (is_extreme and not self._objective.is_real[held]):
                break
            point = self.point_at(place)
            deepening = self._depth(point) - self._depth(last)
            if deepening > _WIDEST_SPACING + self._slack(point):
                if (step := step / 2) < shortest:
                    return last.place
                continue
            self.points.append(last := point)
            even = _SPACING * abs(place) / max(self._depth(point), _SPACING)
            step = 2 * step if abs(deepening) < _LEVEL else min(2 * step, even)
        return None

    def adjusted(self, cutoff: float) -> Interval:
        """The interval of noisy points, in places."""
        places, heights, errors = np.array([(point.place, *point.height) for point in self.points]).T
        return adjusted_interval(places, heights, errors, cutoff)

    def _slack(self, point: ProfilePoint) -> float:
        """What noise may add to a depth."""
        return float(np.sqrt(2 * point.height.mcse)) if np.isfinite(point.height.value) else 0.0


def along_ridge(objective: Objective, particles: ParticleSearch, found: NoisyMaximum, tolerance: float) -> NoisyMaximum:
    """The maximum on a bent ridge, and its errors in that direction, from the ridge's own profile."""
    assert found.ridge is not None
    loading = found.axes * np.where(np.isinf(found.stds), 1.0, found.stds)
    unit = np.linalg.solve(loading, found.ridge)
    unit /= np.linalg.norm(unit)
    to_place = np.linalg.solve(loading.T, unit)
    minimum = Minimum(found.point, found.axes, found.stds)
    path = ProfilePath(objective, minimum, particles, lambda flat: (flat - found.point) @ to_place)
    for sign in (-1, 1):
        path.walk(sign, _RIDGE_FALL)
    fitted = path.adjusted(_RIDGE_FALL)
    best = path.point_at(fitted.best, tolerance)

    points = sorted(path.points, key=lambda point: point.place)
    places, flats = np.array([point.place for point in points]), np.array([point.flat for point in points])
    ends = np.clip(fitted.best + _TANGENT_REACH * fitted.std * np.array([-1, 1]), places[0], places[-1])
    tangent = np.array([np.diff(np.interp(ends, places, own))[0] for own in flats.T]) / np.ptp(ends)
    # The axes across the ridge stay: the bounded ones turn so that the first lies along it, and that one is replaced.
    (bounded,) = np.nonzero(np.isfinite(found.stds))
    axes, stds = loading.copy(), np.where(np.isinf(found.stds), np.inf, 1.0)
    axes[:, bounded] = loading[:, bounded] @ np.linalg.qr(unit[bounded, None], mode="complete")[0]
    across = tolerance * axes[:, bounded[1:]]
    axes[:, bounded[0]] = tangent * (np.ptp(places) if np.isinf(fitted.std) else fitted.std)
    stds[bounded[0]] = np.inf if np.isinf(fitted.std) else 1.0
    return NoisyMaximum(best.flat, axes, stds, np.column_stack([fitted.mcse * tangent, across]), found.by_gradients)
