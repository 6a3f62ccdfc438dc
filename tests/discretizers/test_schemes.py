import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import dynx as dsx
from tests.helpers import KEY, close, ode_model, run
from tests.oracles.dense import dense, discretize

F, L, Q = np.array([[0, 1.0], [-2, -0.5]]), np.array([[0.0], [1]]), np.array([[0.5]])
TIMES, Y = np.array([0, 0.4, 0.5, 1.5, 1.9]), np.array([0.1, 0.7, 0.6, -0.4, -0.9])
EVOLUTION = dsx.ContinuousTimeStateEvolution(lambda x, u, t: F @ x + 1, L, diffusion_covariance=Q)
MODEL = dsx.DynamicalModel(dist.Normal(jnp.zeros(2)), EVOLUTION, lambda x, u, t: dist.Normal(x[0], 0.2))


def oracle(step):
    return dense([0, 0], np.eye(2), [step(gap) for gap in np.diff(TIMES)], ([1, 0], 0, 0.04), Y).log_likelihood


def euler(gap, count):
    A, b, cov, h = np.eye(2), np.zeros(2), np.zeros((2, 2)), gap / count
    for step in [np.eye(2) + h * F] * count:
        A, b, cov = step @ A, step @ b + h, step @ cov @ step.T + h * L @ Q @ L.T
    return A, b, cov


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, lambda gap: 1), ({"substeps": 3}, lambda gap: 3), ({"max_step": 0.1}, lambda gap: round(10 * gap))],
)
def test_euler_maruyama(options, count):
    result = run(MODEL, Y, dsx.Filter(), dsx.Discretizer(**options), times=TIMES, predict_times=[1.03])
    close(result.log_likelihood, oracle(lambda gap: euler(gap, count(gap))))


@pytest.mark.parametrize("scheme", [dsx.exact_linear, dsx.local_linearization, dsx.moment_matching])
def test_schemes_that_are_exact_on_a_linear_model(scheme):
    result = run(MODEL, Y, dsx.Filter(), dsx.Discretizer(scheme), times=TIMES)
    close(result.log_likelihood, oracle(lambda gap: discretize(F, L @ Q @ L.T, gap, np.ones(2))), 1e-7)


def test_a_users_own_scheme():
    def own(cte):
        return lambda x, u, t, t_next: dist.Normal(
            x + cte.drift(x, u, t) * (t_next - t), jnp.sqrt(0.5 * (t_next - t)) * L[:, 0]
        )

    close(
        run(MODEL, Y, dsx.Filter(), dsx.Discretizer(own), times=TIMES).log_likelihood, oracle(lambda gap: euler(gap, 1))
    )


def test_many_time_points_at_once():
    step = dsx.euler_maruyama(dsx.ContinuousTimeStateEvolution(lambda x, u, t: F @ x + u * t, lambda x, u, t: x[0] * L))
    x, u, now = np.arange(1.0, 5).reshape(2, 2), np.array([[1.0, -1]]), np.array([0.0, 1])
    law = step(x, u, now, now + np.array([0.1, 0.2]))
    assert (law.batch_shape, law.event_shape) == ((2,), (2,))
    close(law.mean, (x + (F @ x + u * now) * [0.1, 0.2]).T)
    close(law.covariance_matrix, [0.1 * L @ L.T, 0.8 * L @ L.T])


def test_a_solvers_evolution_can_be_called():
    law = dsx.IWP(3)(dsx.ContinuousTimeStateEvolution(lambda x, u, t: -x))(jnp.ones(1), None, 0.0, 0.1)
    assert 0 < abs(law.mean[0] - np.exp(-0.1)) < 3 * law.variance[0] ** 0.5 < 1e-4


def test_simulating_an_ode_and_a_nonlinear_sde():
    logistic = ode_model(np.array([0.1]), lambda x, u, t: x * (1 - x))
    close(
        dsx.simulate(logistic, rng_key=KEY, predict_times=[0, 1, 9]).states[0, :, 0],
        1 / (1 + 9 * np.exp([0, -1, -9])),
        1e-7,
    )
    wells = ode_model(np.zeros(1), lambda x, u, t: x - x**3, diffusion_coefficient=1.0)
    draws, grid = (
        dsx.simulate(wells, rng_key=KEY, predict_times=[0, 8], n_simulations=4000).states[:, 1],
        np.linspace(-4, 4, 999),
    )
    close((draws**2).mean(), np.average(grid**2, weights=np.exp(grid**2 - grid**4 / 2)), 0.04)
