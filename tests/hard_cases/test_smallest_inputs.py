"""Cases of a row or two, and readings that add nothing, in every method that can serve them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import dynx as dsx
from tests.helpers import ar1_model, close, disguised, run
from tests.oracles.dense import dense, discretize

REGIMES = dsx.MarkovRegimes([[0.9, 0.1], [0.3, 0.7]])
METHODS = {
    "KF": (dsx.KFConfig(), 1e-10),
    "parallel": (dsx.KFConfig(parallel=True), 1e-10),
    "EKF": (dsx.EKFConfig(), 1e-10),
    "iterated": (dsx.IteratedEKFConfig(2), 1e-10),
    "UKF": (dsx.UKFConfig(), 1e-10),
    "quadrature": (dsx.QuadratureConfig(), 1e-6),
    "switching": (dsx.SwitchingConfig(), 1e-10),
    "PF": (dsx.PFConfig(50_000), 0.03),
    "EnKF": (dsx.EnKFConfig(50_000), 0.03),
}


def hidden(config):
    return (lambda x: x) if isinstance(config, dsx.KFConfig) else disguised


@pytest.mark.parametrize("name", METHODS)
def test_one_row_of_three_sensors(name):
    config, tolerance = METHODS[name]
    dynamics = dsx.DynamicalModel(
        dist.Normal(50.0),
        lambda x, u, t, t_next: dist.Normal(x),
        lambda x, u, t: dist.Normal(hidden(config)(x) * jnp.ones(3)),
        regimes=REGIMES if name == "switching" else None,
    )
    for y in np.array([[[52, np.nan, np.nan]], [[49, 50.5, 51]], [[np.nan] * 3]]):
        result, answer = run(dynamics, y, config), dense(50, 1, [], (np.ones(3), 0, np.eye(3)), y)
        close(result.log_likelihood, answer.log_likelihood, tolerance)
        close(result.smoothed.mean - 50, answer.mean - 50, tolerance)


@pytest.mark.parametrize("name", ["parallel", "EKF", "iterated", "PF", "EnKF"])
def test_long_gaps_at_clock_times(name):
    config, tolerance = METHODS[name]
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: -(disguised(x) if "EKF" in name else x), 1.0)
    dynamics = dsx.DynamicalModel(dist.Normal(), evolution, lambda x, u, t: dist.Normal(hidden(config)(x), 0.5))
    gaps, y = np.array([0.125, 0, 3, 120]), np.array([0.3, 0.9, 0.7, -0.5, 1.0])
    answer = dense(0, 1, [discretize(-1, 1, gap) for gap in gaps], (1, 0, 0.25), y)
    result = run(dynamics, y, config, times=1.7e9 + np.append(0, gaps.cumsum()))
    close(result.log_likelihood, answer.log_likelihood, max(tolerance, 1e-7))


@pytest.mark.parametrize("name", ["EKF", "iterated", "UKF", "quadrature", "PF", "HMM"])
def test_a_missing_count_is_no_count(name):
    config, dynamics = dsx.HMMConfig(), dsx.HMM([[0.8, 0.2], [0.3, 0.7]], dist.Poisson(jnp.array([0.5, 3.0])))
    if name != "HMM":
        config, dynamics = METHODS[name][0], ar1_model(lambda x, u, t: dist.Poisson(jnp.exp(x)))
    last, first = (run(dynamics, y, config).step_log_likelihood for y in ([2, 0, np.nan], [2, 0, 5]))
    close(last, [*first[:2], 0], 1e-12)
    if name == "HMM":
        close(np.exp(last[0]), stats.poisson.pmf(2, [0.5, 3.0]) @ [0.6, 0.4])


@pytest.mark.parametrize("name", ["EKF", "UKF"])
def test_exact_readings_of_what_a_nonlinear_model_conserves_add_nothing(name):
    def move(x, u, t, t_next):
        infected, recovered = 0.5 * x[0] * x[1] / 1e6, 0.2 * x[1]
        return dsx.FactoredNormal(x + jnp.array([-infected, infected - recovered, recovered]), factor=between)

    def sensors(x, u, t):
        return dsx.FactoredNormal(jnp.array([jnp.log(x[1]), 3 * jnp.log(x[1]), x.sum()]), factor=noise)

    between, noise = np.array([[1.0, 0], [-1, 1], [0, -1]]), np.array([[0.1], [0.3], [0]])
    dynamics = dsx.DynamicalModel(dsx.FactoredNormal([999_000.0, 1000, 0], factor=30 * between), move, sensors)
    logs = np.log(1000) + 0.26 * np.arange(12) + 0.1 * np.random.default_rng(0).normal(size=12)
    y = np.column_stack([logs, 3 * logs, np.full(12, 1e6)])
    redundant, plain = (run(dynamics, rows, METHODS[name][0]).log_likelihood for rows in (y, y * [1, np.nan, np.nan]))
    close(redundant, plain, 1e-7)


@pytest.mark.parametrize("name", ["KF", "EKF", "UKF"])
def test_the_gradient_in_a_variance_that_is_zero(name):
    config, y = METHODS[name][0], np.array([1.5, 0.2, 2.0, 1.1])

    def log_likelihood(q):
        move = dsx.GaussianStateEvolution(lambda x, u, t, t_next: 0.9 * hidden(config)(x), q)
        sensor = dsx.GaussianObservation(lambda x, u, t: hidden(config)(x), 1.0)
        return run(dsx.DynamicalModel(np.ones(1), move, sensor), y, config).log_likelihood

    values = [dense(1, 0, (0.9, 0, q), (1, 0, 1), y, precise=True).log_likelihood for q in (0, 1e-20)]
    close(jax.grad(log_likelihood)(0.0), (values[1] - values[0]) / 1e-20, 1e-7)
