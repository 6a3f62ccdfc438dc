"""The unscented filter where a function ends or saturates within the state's spread, against a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import linalg, stats

import dynx as dsx
from tests.helpers import close, differences, run

RATES = np.array([0.04, 0.03, 0.015, 0.006, 0.005, 0.012, 0.03, 0.05])


def unscented(start, evolution, sensor, y, config=dsx.UKFConfig):
    dynamics = dsx.DynamicalModel(start, evolution, lambda x, u, t: sensor(x))
    return run(dynamics, y, dsx.Filter(config())).log_likelihood


def on_a_grid(start, moves, likelihoods):
    """`moves[i, j]` is the chance of going from point i to point j."""
    weights, total = start / start.sum(), 0.0
    for likelihood in likelihoods:
        total += np.log(weights @ likelihood)
        weights = (weights * likelihood / (weights @ likelihood)) @ moves
    return total


def square_root_process(sigma, y):
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: 0.5 * (0.04 - x), lambda x, u, t: sigma * jnp.sqrt(x))
    return unscented(dist.Normal(0.04, 0.005), evolution, lambda x: dist.Normal(x, 0.01), y)


def test_a_square_root_diffusion_has_the_moments_of_the_exact_one():
    """The state's mean and variance are linear in the last state's, so a Gaussian filter has a closed form."""
    mean, variance, expected, decay = 0.04, 0.005**2, 0.0, np.exp(-0.5)
    for y in RATES:
        expected += stats.norm.logpdf(y, mean, np.sqrt(variance + 1e-4))
        mean, variance = mean + variance / (variance + 1e-4) * (y - mean), 1 / (1 / variance + 1e4)
        variance = decay**2 * variance + 0.19**2 * (1 - decay) * (2 * decay * mean + 0.04 * (1 - decay))
        mean = 0.04 + decay * (mean - 0.04)
    close(square_root_process(0.19, RATES), expected, 1e-5)


def test_data_beyond_the_edge_give_a_value_and_its_gradient():
    def value(p):
        return square_root_process(p[0], np.array([0.04, 0.0, -0.02, -0.01, 0.01]))

    gradient = jax.grad(value)(jnp.array([0.19]))
    assert np.isfinite(gradient).all()
    close(gradient, differences(value, [0.19]), 1e-2)


@pytest.mark.parametrize(("read", "config"), [(np.sqrt, dsx.UKFConfig), (np.log, dsx.QuadratureConfig)])
def test_steps_and_sensors_with_roots_and_logarithms(read, config):
    rng, grid = np.random.default_rng(0), np.linspace(1e-3, 6, 1500)
    x = [0.5]
    while len(x) < 50:
        x.append(abs(0.3 + 0.6 * x[-1] + 0.35 * np.sqrt(x[-1]) * rng.normal()))
    y = read(x) + 0.3 * rng.normal(size=50)
    moves = stats.norm.pdf(grid, 0.3 + 0.6 * grid[:, None], 0.35 * np.sqrt(grid[:, None])) * (grid[1] - grid[0])
    expected = on_a_grid(stats.norm.pdf(grid, 0.5, 0.3), moves, stats.norm.pdf(y[:, None], read(grid), 0.3))
    ours = unscented(
        dist.Normal(0.5, 0.3),
        lambda x, u, t, t_next: dist.Normal(0.3 + 0.6 * x, 0.35 * jnp.sqrt(x)),
        lambda x: dist.Normal(getattr(jnp, read.__name__)(x), 0.3),
        y,
        config,
    )
    assert abs(ours - expected) < 0.01 * len(y)


def test_a_logarithm_of_a_state_that_is_spread_past_zero_has_a_value_and_its_gradient():
    def value(p):
        def step(x, u, t, t_next):
            return dist.LogNormal(p[1] * jnp.log(x), 0.8)

        return unscented(dist.Normal(p[0], 1.0), step, lambda x: dist.Normal(jnp.log(x), 0.5), np.array([0.1, -1, 0.5]))

    close(jax.grad(value)(jnp.array([0.5, 0.8])), differences(value, [0.5, 0.8]), 1e-5)


def test_a_root_that_a_where_guards_has_no_edge():
    def value(root):
        return unscented(
            dist.Normal(-1.0, 1.0),
            lambda x, u, t, t_next: dist.Normal(x, 1.0),
            lambda x: dist.Normal(root(x), 1),
            RATES,
        )

    close(value(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0.0)), value(lambda x: jnp.sqrt(jnp.maximum(x, 0))), 1e-12)


def test_a_drift_that_saturates_within_the_spread():
    rng, grid = np.random.default_rng(0), np.linspace(-6, 6, 481)
    step, drift = grid[1] - grid[0], -np.tanh(5 * grid)
    rates = np.diag((1 / step + drift)[:-1], 1) + np.diag((1 / step - drift)[1:], -1)
    moves = linalg.expm((rates - np.diag(rates.sum(1))) / (2 * step)).clip(0)
    path = [240]
    while len(path) < 200:
        path.append(rng.choice(481, p=moves[path[-1]] / moves[path[-1]].sum()))
    y = grid[path] + 0.2 * rng.normal(size=200)
    expected = on_a_grid(stats.norm.pdf(grid, 0, 0.5), moves, stats.norm.pdf(y[:, None], grid, 0.2))
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: -jnp.tanh(5 * x), 1.0)
    ours = unscented(dist.Normal(0.0, 0.5), evolution, lambda x: dist.Normal(x, 0.2), y)
    assert abs(ours - expected) < 0.025 * len(y)


def test_a_saturating_drift_of_one_direction_among_states_with_no_spread():
    """Turned into other coordinates, and beside a state that only adds it up, it is the same model."""
    y, turn = np.random.default_rng(0).normal(size=20) / 2, np.array([0.6, 0.8])
    one = dsx.ContinuousTimeStateEvolution(lambda x, u, t: -jnp.tanh(5 * x), 1.0)
    expected = unscented(dist.Normal(0.0, 0.5), one, lambda x: dist.Normal(x, 0.2), y)
    three = dsx.ContinuousTimeStateEvolution(
        lambda x, u, t: jnp.append(-turn * jnp.tanh(5 * turn @ x[:2]), x[0]), np.append(turn, 0)[:, None]
    )
    start = dsx.FactoredNormal(np.zeros(3), 0.25 * np.outer(*[np.append(turn, 0)] * 2))
    close(unscented(start, three, lambda x: dist.Normal(turn @ x[:2], 0.2), y), expected, 1e-3)
