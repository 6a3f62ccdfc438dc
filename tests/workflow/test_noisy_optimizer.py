"""The search and the interval for noisy functions, on functions whose maximum is known."""

import numpy as np
import pytest

from dynx.workflow.adjusted_interval import adjusted_interval
from dynx.workflow.noisy_optimizer import maximize

# The log-likelihood of 30 normal draws in their mean and log standard deviation, which are at (500, log 40).
BEST = np.array([500.0, np.log(40.0)])
STDS = np.array([40 / 30**0.5, 60**-0.5])


def search(seed, distort=lambda gradients: gradients, idle=0):
    random = np.random.default_rng(seed)

    def estimate(points, _):
        offset, precision = points[:, 0] - 500, 30 * np.exp(-2 * points[:, 1])
        squares = precision * (offset**2 + 1600)
        gradients = (
            np.column_stack([-precision * offset, squares - 30]) + random.normal(size=(len(points), 2)) / STDS / 2
        )
        gradients = np.hstack([distort(gradients), np.zeros((len(points), idle))])
        return -30 * points[:, 1] - squares / 2 + random.normal(0, 0.5, len(points)), gradients

    size = 2 + idle
    return maximize(
        estimate, np.array([450, 3.0, 0])[:size], np.eye(size), np.array([100, 1, 1])[:size], random, tolerance=0.07
    )


def test_the_monte_carlo_error_is_the_spread_over_seeds():
    found = [search(seed) for seed in range(30)]
    errors = np.array([own.point for own in found]) - BEST
    scores = errors / [np.linalg.norm(own.noise, axis=1) for own in found]
    assert (abs(errors) < 0.25 * STDS).all()
    assert 0.75 < np.sqrt(np.mean(scores**2)) < 1.35
    stds = [np.linalg.norm(own.axes * own.stds, axis=1) for own in found]
    np.testing.assert_allclose(np.mean(stds, axis=0), STDS, rtol=0.06)


@pytest.mark.parametrize(
    "distort",
    [lambda g: g * [0, 1], lambda g: g + 1 / STDS, lambda g: g * 1e9 * np.cos(1e6 * g), lambda g: g * np.nan],
    ids=["blind", "biased", "wild", "undefined"],
)
def test_values_overrule_gradients(distort):
    found = search(0, distort)
    assert not found.by_gradients and (abs(found.point - BEST) < 0.25 * STDS).all()


def test_a_flat_direction_has_no_standard_error():
    found = search(0, idle=1)
    assert (abs(found.point[:2] - BEST) < 0.25 * STDS).all() and np.isinf(found.stds).sum() == 1


def test_the_adjusted_interval_covers_where_noise_is_large():
    random = np.random.default_rng(0)
    x, cutoff = np.linspace(-4, 4, 21), 1.9207
    exact = adjusted_interval(x, -(x**2) / 2, 0 * x, cutoff)
    np.testing.assert_allclose(exact, [0, -1.96, 1.96, cutoff, 1, 0], atol=0.001)
    # Noise moves the maximum, and the cutoff grows by as much as that adds to the variance of the estimate.
    found = np.array(
        [adjusted_interval(x, -(x**2) / 2 + random.normal(0, 1, 21), 1 + 0 * x, cutoff) for _ in range(30)]
    )
    assert 0.5 < (found[:, 3].mean() / cutoff - 1) / found[:, 0].var() < 2
