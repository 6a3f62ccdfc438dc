"""Jumps that the state sets off, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import dynx as dsx
from tests.helpers import KEY, close, ode_model, run

TIMES = np.array([0.5, 1.3, 1.9, 2.6, 3.1])
BALL = np.array([5.0, 9.8, 0.7])  # the height, gravity and the restitution


def flight(p, times=TIMES):
    """The height and the velocity, `(T, 2)`."""
    height, gravity, kept = p
    landing = jnp.sqrt(2 * height / gravity)
    speed, state = gravity * landing, jnp.stack([height - gravity * times**2 / 2, -gravity * times], 1)
    for _ in range(8):
        speed, since = kept * speed, times - landing
        later = jnp.stack([speed * since - gravity * since**2 / 2, speed - gravity * since], 1)
        state, landing = jnp.where(since[:, None] > 0, later, state), landing + 2 * speed / gravity
    return state


def solved(p, times=TIMES):
    bounce = dsx.Trigger(lambda t, y: -y[0], lambda t, y: y.at[1].multiply(-p[2]))
    return dsx.solve_ivp(
        lambda t, x, v: -p[1], (0, times[-1]), p[:1], v0=[0], t_eval=times, order=3, triggers=[bounce]
    ).mean


def ball(p, spread=None, noise=None):
    bounce = dsx.Trigger(lambda x, u, t: -x[0], lambda x, u, t: x.at[1].multiply(-p[2]))
    evolution = dsx.SecondOrderStateEvolution(lambda x, v, u, t: -p[1], noise, triggers=[bounce])
    start = jnp.array([p[0], 0.0])
    start = start if spread is None else dist.Normal(start, spread)
    return dsx.DynamicalModel(start, evolution, lambda x, u, t: dist.Normal(x[0], 0.05), t0=0)


WAYS = {
    "solve_ivp": solved,
    "ODEFilter": lambda p: run(ball(p), np.nan * TIMES, dsx.ODEFilter(), times=TIMES).filtered.mean,
    "Filter": lambda p: run(ball(p), np.nan * TIMES, dsx.Filter(), times=TIMES).filtered.mean,
    "simulate": lambda p: dsx.simulate(ball(p), rng_key=KEY, predict_times=TIMES).states[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_bouncing_ball(way):
    states, pull_back = jax.vjp(WAYS[way], jnp.asarray(BALL))
    exact, exact_pull_back = jax.vjp(flight, jnp.asarray(BALL))
    weights = np.random.default_rng(0).normal(size=exact.shape)
    close(states, exact, 1e-9)
    close(pull_back(weights)[0], exact_pull_back(weights)[0], 1e-7)


@pytest.mark.long
def test_a_ball_that_comes_to_rest_is_named():
    for kept, end in [(0.0, "1"), (0.5, "3"), (0.95, "39")]:
        with pytest.raises(ValueError, match=f"t = {end}: a trigger fires again and again"):
            solved(np.array([5, 10, kept]), TIMES + 50)
    with pytest.raises(ValueError, match="t = 3: a trigger fires again and again"):
        float(run(ball([5.0, 10.0, 0.5]), [1.0, 0.0], dsx.Filter(), times=[1.5, 4.0]).log_likelihood)


def test_the_spread_of_a_ball_and_an_update_that_puts_it_below_the_floor():
    slope = jax.jacfwd(lambda height: flight([height, *BALL[1:]]))(5.0)
    spread = np.array([0.1, 1e-9])
    close(run(ball(BALL, spread), np.nan * TIMES, dsx.Filter(), times=TIMES).filtered.std, 0.1 * abs(slope), 1e-6)

    times, y = np.array([1.005, 1.3, 1.9, 2.2, 2.3]), np.array([-0.05, *[np.nan] * 4])
    mean = run(ball(BALL, spread), y, dsx.Filter(), times=times).filtered.mean
    assert mean[0, 0] < -0.01
    close(mean[1:], flight([mean[0, 0] + 4.9 * 1.005**2, *BALL[1:]], times[1:]), 1e-4)


def test_a_ball_in_a_noisy_wind():
    dynamics = ball(BALL, noise=0.02)
    draws = dsx.simulate(dynamics, rng_key=KEY, predict_times=TIMES, n_simulations=500).states
    filtered = run(dynamics, np.nan * TIMES, dsx.Filter(), times=TIMES).filtered
    close(draws.mean(0), flight(BALL), 2e-3)
    close(draws.std(0) / filtered.std, np.ones((5, 2)), 0.12)


def test_triggers_in_time_fire_once_and_in_order_after_an_observation():
    def states(date):
        triggers = [
            dsx.Trigger(lambda x, u, t: t - date, lambda x, u, t: x + u),
            dsx.Trigger(lambda x, u, t: t - date, lambda x, u, t: 2 * x),
            dsx.Trigger(lambda x, u, t: t + 1, lambda x, u, t: 0 * x),  # above zero from the start
        ]
        dynamics = ode_model(np.ones(1), lambda x, u, t: -x, t0=0, triggers=triggers)
        controls = {"ctrl_times": [0.0], "ctrl_values": [3.0]}
        return run(dynamics, np.full(3, np.nan), dsx.Filter(), times=[1.0, 2, 3], **controls).filtered.mean[:, 0]

    close(states(2.0), [np.exp(-1), np.exp(-2), 2 * np.exp(-3) + 6 * np.exp(-1)])
    close(jax.grad(lambda date: states(date)[-1])(2.0), 6 * np.exp(-1))


def test_a_trigger_on_a_latent_force():
    def collected(start):
        # The datum puts the force at `start`, from which its mean decays through 1.
        evolution = dsx.ContinuousTimeStateEvolution(
            lambda x, u, t, push: jnp.array([0.0, push < 1]),
            latent_forces={"push": dsx.Matern(0.5, 2.0, 1.0)},
            triggers=[dsx.Trigger(lambda x, u, t, push: 1 - push, lambda x, u, t, push: x.at[0].add(push * t))],
        )
        dynamics = dsx.DynamicalModel(np.zeros(2), evolution, lambda x, u, t, push: dist.Normal(push, 1e-6))
        return run(dynamics, jnp.array([start, np.nan]), dsx.Filter(), times=[0.0, 5.0]).filtered.mean[1]

    close(collected(3.0), [2 * np.log(3), 5 - 2 * np.log(3)], 1e-7)


def test_a_neuron_that_counts_its_spikes():
    spike = dsx.Trigger(lambda t, y: y[0] - 1, lambda t, y: jnp.array([0.0, y[1] + 1]))
    solution = dsx.solve_ivp(lambda t, y: jnp.array([2 - y[0], 0]), (0, 200), [0, 0], triggers=[spike])
    count, since = divmod(200, np.log(2))
    close(solution.mean[-1], [2 * (1 - np.exp(-since)), count], 1e-7)
    assert solution.mean[:, 0].max() < 1 + 1e-9


def test_a_discretizer_obeys_triggers_or_refuses_them():
    evolution = ball(BALL).state_evolution
    close(dsx.moment_matching(evolution)(jnp.array([5.0, 0]), None, 0.0, 3.1).mean, flight(BALL)[-1])
    handlers = dsx.Filter(dsx.EKFConfig()), dsx.Discretizer(dsx.IWP(order=3), substeps=2)
    close(run(ball(BALL), np.nan * TIMES, *handlers, times=TIMES).filtered.mean, flight(BALL))
    for scheme in [dsx.euler_maruyama, dsx.local_linearization, lambda cte: lambda x, u, t, t_next: dist.Normal(x)]:
        with pytest.raises(ValueError, match="cannot find when a trigger fires"):
            run(ball(BALL), TIMES, dsx.Filter(), dsx.Discretizer(scheme), times=TIMES)


def test_faulty_triggers_are_named():
    def solve(*triggers, **options):
        return dsx.solve_ivp(lambda t, y: -y, (0, 1), [1.0, 2.0], triggers=list(triggers), **options)

    fine = dsx.Trigger(lambda t, y: y[0], lambda t, y: y)
    for trigger, message in [
        (dsx.Trigger(lambda t, y: y, fine.jump), "one real number"),
        (dsx.Trigger(lambda t, y: y[0] > 1, fine.jump), "got bool"),
        (dsx.Trigger(lambda t, y: y[2], fine.jump), "uses index 2"),
        (dsx.Trigger(fine.condition, lambda t, y: y[0]), r"jump must have shape \(2,\)"),
        (dsx.Trigger(lambda x, u, t: x[0], fine.jump), r"condition is called with \(t, y\)"),
        (fine.condition, "must be a list of triggers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            solve(trigger)
    with pytest.raises(ValueError, match="invariants"):
        solve(fine, invariants=lambda t, y: 2 * y[0] - y[1])
    reset = dsx.Trigger(lambda x, u, t: x[0] - 1, lambda x, u, t: 0 * x)
    with pytest.raises(ValueError, match="Stationary"):
        run(ode_model(dsx.Stationary(), lambda x, u, t: -x, diffusion_coefficient=1.0, triggers=[reset]), TIMES)
