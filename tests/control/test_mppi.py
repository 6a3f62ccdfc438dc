"""MPPI against LQR, finite differences and its own rules. `examples/swing_up.py` has the pendulum."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.linalg import solve_discrete_are

import dynx as dsx
from tests.helpers import KEY, close, differences, unoptimized  # noqa: F401

A = np.array([[1.0, 0.3], [0.0, 1.05]])
B = np.array([[0.05, 0.2], [0.3, 0.0]])
CART = dsx.LTI_discrete(A=A, B=B, Q=[0.01, 0.04], H=[1, 0], R=0.2)


def quadratic(x, u, t):
    return x @ x + 0.3 * u @ u


def test_many_samples_reach_the_lqr_cost_in_any_units_of_cost():
    value = solve_discrete_are(A, B, np.eye(2), 0.3 * np.eye(2))
    gain = np.linalg.solve(0.3 * np.eye(2) + B.T @ value @ B, B.T @ value @ A)

    def mean_cost(policy):
        run = dsx.simulate(CART, rng_key=KEY, predict_times=np.arange(200), policy=policy)
        return float((run.states**2).sum() + 0.3 * (run.controls**2).sum())

    best = mean_cost(lambda estimate, t: -gain @ estimate.mean)
    for unit in (1e-6, 1e6):
        policy = dsx.MPPI(CART, lambda x, u, t, unit=unit: unit * quadratic(x, u, t), 10, n_samples=4096, n_rounds=32)
        assert mean_cost(policy) == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("x64", [False])
def test_by_hand_it_finds_the_best_control_through_a_discretizers_steps(x64):
    """Two Euler steps of x' = t u - x, from x = 1 at t = 2, end at 0.25 + 1.75 u."""
    dynamics = dsx.DynamicalModel(
        jnp.zeros(1), dsx.ContinuousTimeStateEvolution(lambda x, u, t: t * u - x), lambda x, u, t: dist.Normal(x, 1.0)
    )
    options = {"n_samples": 2048, "n_rounds": 32, "terminal_cost": lambda x, t: (x - t) ** 2}
    for high, expected in [(5.0, 1.75 * 2.75 / (1 + 1.75**2)), (0.5, 0.5)]:
        # The cost is undefined for the plans that go below zero.
        policy = dsx.MPPI(dynamics, lambda x, u, t: jnp.sqrt(u) ** 4, 1, bounds=(-5.0, high), **options)
        with dsx.Discretizer(dsx.euler_maruyama, substeps=2):
            memory = policy.init(KEY, 1.0)
        _, control = jax.jit(policy.step)(memory, dsx.Estimate(jnp.ones(1), jnp.eye(1)), 2.0)
        close(control, [expected], 2e-3)


def test_the_gradient_in_the_costs_weight_matches_differences():
    walk = dsx.DynamicalModel(jnp.ones(1), lambda x, u, t, t_next: dist.Normal(x + u, 0.1), dsx.DiracDeltaObservation())

    def distance(p):
        policy = dsx.MPPI(walk, lambda x, u, t: x**2 + p[0] * u**2, 2, n_samples=32, n_rounds=1, scale=p[1])
        return (dsx.simulate(walk, rng_key=KEY, predict_times=np.arange(3), policy=policy).states ** 2).sum()

    p = np.array([0.7, 1.0])
    gradient = jax.grad(distance)(p)
    assert abs(gradient).min() > 1e-3
    close(gradient, differences(distance, p, 1e-6), 1e-6)


BROADCASTING = dataclasses.replace(CART, state_evolution=lambda x, u, t, t_next: dist.Normal(x + u, 1.0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 0.5}, "horizon must be an integer"),
        ({"n_samples": 10}, "A round needs"),
        ({"bounds": (1, -1)}, "low below high"),
        ({"scale": 0.0}, "scale must be positive"),
        ({"cost": lambda x, u: 0.0}, r"cost is called with \(x, u, t\)"),
        ({"cost": lambda x, u, t: x**2}, r"one number, got shape \(2,\)"),
        ({"cost": lambda x, u, t: x[2]}, "cost uses index 2"),
        ({"dynamics": BROADCASTING}, "takes one control or 2"),
        ({"dynamics": dsx.LTI_discrete(A=1, B=1, Q=1, H=1, R=1)}, "must have the states"),
        ({"dynamics": dataclasses.replace(CART, dt="MS")}, "a calendar's"),
    ],
)
def test_a_mistake_gets_a_sentence(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        policy = dsx.MPPI(**{"dynamics": CART, "cost": quadratic, "horizon": 3} | changes)
        dsx.simulate(CART, rng_key=KEY, predict_times=[0, 1], policy=policy)
