"""`simulate(policy=)`: against LQG theory, the filter, the open loop and finite differences."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.linalg import solve_discrete_are

import dynx as dsx
from tests.helpers import KEY, close, differences, unoptimized  # noqa: F401

TIMES = np.arange(8.0)
A = np.array([[1.0, 0.3], [0.0, 1.05]])
B = np.array([[0.05], [0.3]])
H = np.array([[1.0, 0.0]])
Q = np.diag([0.01, 0.04])
R = np.array([[0.2]])
CART = dsx.LTI_discrete(A=A, B=B, Q=Q, H=H, R=R)


def loop(dynamics, policy, *handlers, times=TIMES, **options):
    with contextlib.ExitStack() as stack:
        for handler in handlers:
            stack.enter_context(handler)
        return dsx.simulate(dynamics, rng_key=KEY, predict_times=times, policy=policy, **options)


def scalar_model(step=lambda x: 0.9 * x, sensor=lambda x, u, t: dist.Normal(x, 0.3), start=None, **options):
    start = dist.Normal(1.0, 0.5) if start is None else start
    return dsx.DynamicalModel(start, lambda x, u, t, t_next: dist.Normal(step(x) + u[0], 0.3), sensor, **options)


def equation(drift=lambda x, u, t: u[0] - jnp.sin(x), **options):
    evolution = dsx.ContinuousTimeStateEvolution(drift, **options)
    return dsx.DynamicalModel(dist.Normal(1.0, 0.2), evolution, lambda x, u, t: dist.Normal(x, 0.1))


def recording(estimate, t):
    """The models read the first control alone, so the others keep what the policy saw."""
    return jnp.hstack([0.1 * jnp.sin(t) - 0.4 * estimate.mean[0], estimate.mean, estimate.cov.ravel()])


def test_the_mean_cost_under_the_lqr_gain_is_lqg_theorys():
    state_cost, control_cost = np.diag([1.0, 0.5]), np.array([[0.3]])
    value = solve_discrete_are(A, B, state_cost, control_cost)
    curvature = control_cost + B.T @ value @ B
    gain = np.linalg.solve(curvature, B.T @ value @ A)
    predicted = solve_discrete_are(A.T, H.T, Q, R)
    filtered = predicted - predicted @ H.T @ np.linalg.solve(H @ predicted @ H.T + R, H @ predicted)
    theory = np.trace(value @ Q) + np.trace(gain.T @ curvature @ gain @ filtered)

    run = loop(CART, lambda estimate, t: -gain @ estimate.mean, times=np.arange(1100), n_simulations=400)
    x, u = np.asarray(run.states[:, 100:]), np.asarray(run.controls[:, 100:])
    costs = ((x @ state_cost * x).sum(-1) + (u @ control_cost * u).sum(-1)).mean(1)
    error = costs.std() / len(costs) ** 0.5
    assert abs(costs.mean() - theory) < 3 * error < 0.02 * theory


SWITCHING = dsx.DynamicalModel(
    dist.Normal(0.0, 1.0),
    lambda x, u, t, t_next, regime: dist.Normal(x + u[0], jnp.array([0.1, 1.0])[regime]),
    lambda x, u, t: dist.Normal(x, 0.3),
    regimes=dsx.MarkovRegimes([[0.7, 0.3], [0.3, 0.7]]),
)
CATEGORIES = dsx.DynamicalModel(
    dist.Categorical(jnp.ones(3) / 3),
    lambda x, u, t, t_next: dist.Categorical(logits=jnp.eye(3)[x] + u[0] * jnp.arange(3)),
    lambda x, u, t: dist.Normal(1.0 * x, 0.5),
)
FEEDTHROUGH = scalar_model(sensor=lambda x, u, t: dist.Normal(x + 3 * jnp.tanh(u[0]), 0.3))
CASES = {
    "Kalman, with sensors that read u": (FEEDTHROUGH, []),
    "guided particles": (FEEDTHROUGH, [dsx.Filter(dsx.PFConfig(20, guided=True))]),
    "regimes": (SWITCHING, []),
    "categories": (CATEGORIES, []),
    "seen exactly": (scalar_model(jnp.sin, dsx.DiracDeltaObservation()), []),
    "Euler steps": (
        equation(diffusion_coefficient=0.2),
        [dsx.Filter(dsx.EKFConfig()), dsx.Discretizer(dsx.euler_maruyama, max_step=0.3)],
    ),
    "ODEFilter": (equation(), [dsx.ODEFilter(order=2, step_size=0.25)]),
}


def refiltered(dynamics, run, *handlers, draw=0, **options):
    with contextlib.ExitStack() as stack:
        is_named = any(isinstance(handler, dsx.Filter | dsx.ODEFilter) for handler in handlers)
        for handler in handlers if is_named else [dsx.Filter(), *handlers]:
            stack.enter_context(handler)
        data = {"obs_values": np.asarray(run.observations[draw]), "ctrl_values": np.asarray(run.controls[draw])}
        return dsx.condition(dynamics, obs_times=run.dates, **data, **options)


def check_what_was_seen(dynamics, run, *handlers, draw=0, **options):
    filtered = refiltered(dynamics, run, *handlers, draw=draw, **options).filtered
    close(run.controls[draw, :, 1:], np.hstack([filtered.mean, filtered.cov.reshape(len(filtered.mean), -1)]))


@pytest.mark.parametrize("name", CASES)
def test_filtering_the_run_gives_what_the_policy_saw(name):
    dynamics, handlers = CASES[name]
    check_what_was_seen(dynamics, loop(dynamics, recording, *handlers, n_simulations=2), *handlers, draw=1)


def test_the_loop_gives_way_to_a_grid_where_the_filter_does():
    # Near zero this sensor cannot tell the state's sign, and far from it the sensor is nearly linear.
    for start, is_gaussian in [(dist.Normal(0.0, 2.0), False), (dist.Normal(300.0, 0.1), True)]:
        dynamics = scalar_model(sensor=lambda x, u, t: dist.Normal(x**2 + u[0], 0.3), start=start)
        run = loop(dynamics, recording, times=TIMES[:4])
        check_what_was_seen(dynamics, run)
        gaussian = loop(dynamics, recording, dsx.Filter(dsx.QuadratureConfig()), times=TIMES[:4])
        assert np.allclose(run.controls, gaussian.controls, rtol=1e-9) == is_gaussian


def test_an_open_loop_with_the_same_key_and_controls_retraces_the_run():
    dynamics = equation(lambda x, u, t: u[0] - x, diffusion_coefficient=0.2)
    options = {"times": pd.to_datetime("2024-01-01") + pd.to_timedelta([0, 1, 1.5, 4], "D")}
    doses = {"TIME": pd.to_datetime(["2024-01-02", "2024-01-03"]), "AMT": [2.0, 1.0], "RATE": [0.0, 2.0]}
    run = loop(dynamics, recording, doses=doses, **options)
    again = loop(dynamics, None, ctrl_values=np.asarray(run.controls[0]), doses=doses, **options)
    close(run.states, again.states)
    close(run.observations, again.observations)
    check_what_was_seen(dynamics, run, doses=doses)
    close(run.to_frame()["u0"], run.controls[0, :, 0])
    assert again.controls is None and "u2" in run.to_xarray()


def test_the_gradient_in_the_policy_and_the_model_matches_differences():
    def cost(p):
        dynamics = scalar_model(lambda x: p[2] * jnp.sin(x))
        policy = lambda estimate, t: p[0] * estimate.mean + p[1] * estimate.std  # noqa: E731
        run = loop(dynamics, policy, dsx.Filter(dsx.EKFConfig()), n_simulations=2)
        return (run.states**2).mean() + (run.controls**2).mean()

    p = np.array([-0.5, 0.2, 1.2])
    gradient = jax.jit(jax.grad(cost))(jnp.asarray(p))
    close(gradient, differences(cost, p, 1e-5), 1e-7)


class Integrating:
    def init(self, key, dt):
        return {"sum": 0.0, "dt": dt, "offset": jax.random.normal(key)}

    def step(self, memory, estimate, t):
        total = memory["sum"] + memory["dt"] * estimate.mean[0]
        return memory | {"sum": total}, [-0.2 * total, estimate.mean[0], memory["offset"]]


def test_memory_goes_from_each_time_to_the_next_in_each_series_of_a_panel():
    panel = dsx.batched(lambda a: scalar_model(lambda x: a * x, t0=-1.0, dt=0.25), a=[0.5, 0.9])
    run = loop(panel, Integrating(), times=[TIMES / 2, TIMES[:5] / 2], n_simulations=2)
    controls = np.asarray(run.controls)
    assert (
        np.isnan(controls[1, :, 5:]).all() and np.isfinite(controls[0]).all() and np.isfinite(controls[:, :, :5]).all()
    )
    close(controls[..., 0], -0.2 * 0.5 * controls[..., 1].cumsum(-1), allow_nan=True)
    assert len(np.unique(controls[:, :, :5, 2])) == 4


def test_a_policy_sees_the_forces():
    dynamics = equation(lambda x, u, t, push: u[0] + push - x, latent_forces={"push": dsx.Matern(0.5, 5.0, 1.0)})
    run = loop(dynamics, lambda estimate, t: -estimate.forces["push"])
    close(run.controls[0, :, 0], -refiltered(dynamics, run).forces["push"].mean)


class Forgetful(Integrating):
    def step(self, memory, estimate, t):
        return super().step(memory, estimate, t)[::-1]


def reading(sensor):
    return {"dynamics": scalar_model(sensor=sensor)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ctrl_values": np.zeros(8)}, "cannot go with ctrl_values"),
        ({"ctrl_interpolation": "linear"}, "holds until"),
        ({"policy": lambda estimate, t: estimate.mean}, "returns 2 controls, and the model takes 1"),
        ({"dynamics": scalar_model(control_dim=3)}, "returns 1 controls, and the model takes 3"),
        ({"policy": lambda estimate, t: estimate.cov}, r"one control.*got shape \(2, 2\)"),
        ({"policy": lambda estimate, t: None}, "one control.*got NoneType"),
        ({"policy": lambda estimate: 0.0}, r"called with \(estimate, t\)"),
        ({"policy": lambda estimate, t: 1.0 if estimate.mean[0] > 0 else 0.0}, "The policy is traced by JAX"),
        ({"policy": lambda estimate, t: numpyro.sample("u", dist.Normal())}, "cannot draw with NumPyro"),
        ({"policy": lambda estimate, t: jnp.sqrt(2.5 - t)}, "The control is NaN at t = 3"),
        ({"policy": Forgetful()}, "memory starts as"),
        ({"times": [0, 1, 1]}, "a time twice"),
        ({"dynamics": scalar_model(start=dsx.Stationary())}, "depends on the first control"),
        ({"dynamics": scalar_model(start=dsx.Diffuse(1))}, "no first estimate"),
        (reading(lambda x, u, t: dist.Normal(x * u, 1.0)), "may only add"),
        (reading(lambda x, u, t: dist.Normal(jnp.where(u > 0, x, 0.0), 1.0)), "may only add"),
        (reading(lambda x, u, t: dist.Normal(x, jnp.exp(u))), "may only add"),
        (reading(lambda x, u, t: dist.Poisson(jnp.exp(x) + u**2)), "may only add"),
    ],
)
def test_a_mistake_gets_a_sentence(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loop(**{"dynamics": CART, "policy": lambda estimate, t: 0.0} | changes)


@pytest.mark.parametrize("handler", [dsx.LatentPath(), dsx.ODEFilter(likelihood="fenrir")])
def test_a_method_that_needs_the_whole_series_is_refused(handler):
    with pytest.raises(ValueError, match="a policy"):
        loop(equation(), recording, handler)
