"""Explicit Runge–Kutta pairs, for the moment equations. Time runs from 0 to 1, and an error of 1 is just acceptable.

The 5(4) pair is from Dormand and Prince (1980), "A family of embedded Runge-Kutta formulae". The other is
the classical fourth-order method with one more stage for its error, known as Zonneveld's 4(3).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.ode.step_control import END, step_factor
from dynx.runtime.adaptive import adaptive_loop

Rates = Callable[[Array, Array], Array]

# A solve fails after this many steps, rejected ones included.
MOST_ATTEMPTS = 100_000
# It also fails once a step is this short, and so near the rounding of the time.
_SHORTEST_STEP = 1e-13
# A step may be this much longer than planned, so that rounding adds no step.
_MOST_STRETCH = 1e-9


class Pair(NamedTuple):
    """Each stage's weights on the earlier ones, and the weights of the step and of its error estimate."""

    stages: np.ndarray
    weights: np.ndarray
    error_weights: np.ndarray
    error_order: int

    def _sums(self, rates: Rates, y: Array, start: Array, h: Array, outputs: np.ndarray, unroll: bool) -> list[Array]:
        """For each row of `outputs`, the sum of the stages' slopes with those weights, times the step."""
        count = outputs.shape[1]
        table = np.vstack([self.stages[:count, :count], outputs])
        # Each slope is added at once to all the sums that need it. They queue in the order of their use.
        shares = np.array([np.pad(table[i + 1 :, i], (0, i)) for i in range(count)])

        def stage(sums: list[Array], row: tuple[Array, list[Array]]) -> tuple[list[Array], None]:
            time, own = row
            slope = h * rates(start + h * time, y + sums[0])
            later = [*sums[1:], jnp.zeros_like(y)]
            return [total + share * slope for total, share in zip(later, own, strict=True)], None

        rows = table[:count].sum(1), list(shares.T)
        return lax.scan(stage, [jnp.zeros_like(y)] * shares.shape[1], rows, unroll=unroll)[0][: len(outputs)]

    def step(self, rates: Rates, y: Array, start: Array, h: Array, *, unroll: bool = False) -> Array:
        """The solution one step on. The last stage serves only the error estimate."""
        return y + self._sums(rates, y, start, h, self.weights[None], unroll)[0]

    def error(self, rates: Rates, y: Array, start: Array, h: Array, *, unroll: bool = False) -> tuple[Array, Array]:
        """The solution one step on, and its estimated error."""
        change, error = self._sums(rates, y, start, h, np.array([[*self.weights, 0], self.error_weights]), unroll)
        return y + change, error


def _pair(stages: list[list[float]], weights: list[float], lower_order: list[float], error_order: int) -> Pair:
    table = np.array([row + [0] * (len(stages) - len(row)) for row in stages], float)
    return Pair(table, np.array(weights), np.append(weights, 0) - lower_order, error_order)


CLASSICAL = _pair(
    [[], [1 / 2], [0, 1 / 2], [0, 0, 1], [5 / 32, 7 / 32, 13 / 32, -1 / 32]],
    [1 / 6, 1 / 3, 1 / 3, 1 / 6],
    [-1 / 2, 7 / 3, 7 / 3, 13 / 6, -16 / 3],
    error_order=3,
)
_FIFTH_ORDER = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]
DORMAND_PRINCE = _pair(
    [
        [],
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        _FIFTH_ORDER,
    ],
    _FIFTH_ORDER,
    [5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40],
    error_order=4,
)


def step_after_trial(error: Array) -> Array:
    """The step for `integrate` to try first, once a `CLASSICAL` one over the whole span had this error."""
    return step_factor(error, jnp.ones(()), DORMAND_PRINCE.error_order, jnp.array(True))


class _Progress(NamedTuple):
    time: Array
    next_step: Array
    last_error: Array
    attempts: Array


def integrate(
    rates: Rates, y: Array, norm: Callable[[Array, Array], Array], first: Array, longest: Array
) -> tuple[Array, Array]:
    """The solution at time 1, and the time that was reached, which is less if the solve failed.

    `norm(error, solution)` is the size of a step's error. Gradients hold the steps fixed.
    """

    def running(now: _Progress) -> Array:
        return (now.time < END) & (now.next_step >= _SHORTEST_STEP) & (now.attempts < MOST_ATTEMPTS)

    def plan(now: _Progress, y: Array) -> tuple[_Progress, tuple[Array, Array], Array, Array]:
        left = 1 - now.time
        h = left / jnp.ceil(left / jnp.minimum(now.next_step, longest) - _MOST_STRETCH)
        after, estimate = DORMAND_PRINCE.error(rates, y, now.time, h)
        error = norm(estimate, after)
        accepted = error <= 1
        later = _Progress(
            time=jnp.where(accepted, now.time + h, now.time),
            next_step=h * step_factor(error, now.last_error, DORMAND_PRINCE.error_order, now.time == 0),
            last_error=jnp.where(accepted, error, now.last_error),
            attempts=now.attempts + 1,
        )
        return later, (now.time, h), accepted, after

    start = _Progress(
        time=jnp.zeros(()), next_step=jnp.asarray(first, float), last_error=jnp.ones(()), attempts=jnp.zeros(())
    )
    end, y = adaptive_loop(running, plan, lambda y, step: DORMAND_PRINCE.step(rates, y, *step), start, y)
    return y, jnp.where(end.time < END, end.time, 1.0)
