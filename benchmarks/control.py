"""A pendulum's swing-up by MPPI with an EKF in the loop, beside dynestyx: the same samples, horizon and steps."""

import dynestyx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from dynestyx.control import MPPI
from dynestyx.inference.filters import EKFConfig

import dynx as dsx
from benchmarks.timing import compiled, race, report

DT, GRAVITY, MOST_TORQUE = 0.05, 9.81, 3.0
SAMPLES, HORIZON, STEPS = 512, 30, 200
TIMES = DT * np.arange(STEPS)
RUNS = 10


def step(x, u, t_now, t_next):
    speed = x[1] + DT * (jnp.clip(u[0], -MOST_TORQUE, MOST_TORQUE) - GRAVITY * jnp.sin(x[0]))
    return jnp.array([x[0] + DT * speed, speed])


def cost(x, u, t):
    return 1 + jnp.cos(x[..., 0]) + 0.01 * x[..., 1] ** 2 + 0.001 * u[..., 0] ** 2


def pendulum(library, **options):
    return library.DynamicalModel(
        dist.MultivariateNormal(jnp.zeros(2), 0.05**2 * jnp.eye(2)),
        library.GaussianStateEvolution(step, jnp.diag(jnp.array([0.002, 0.02]) ** 2)),
        library.LinearGaussianObservation(jnp.array([[1.0, 0.0]]), 0.05**2 * jnp.eye(1)),
        control_dim=1,
        **options,
    )


def with_dynx(key):
    model = pendulum(dsx)
    policy = dsx.MPPI(model, cost, HORIZON, n_samples=SAMPLES)
    return dsx.simulate(model, rng_key=key, predict_times=TIMES, policy=policy).states[0]


def with_dynestyx(key):
    model = pendulum(dynestyx, observation_control_alignment="previous_transition")
    key, policy_key = jax.random.split(key)
    policy = MPPI(
        model,
        lambda rollout: cost(rollout.states, rollout.controls, None).sum(),
        DT * jnp.arange(HORIZON + 1),
        n_samples=SAMPLES,
        rng_key=policy_key,
    )
    return dynestyx.simulate(
        model,
        rng_key=key,
        predict_times=jnp.asarray(TIMES),
        control_policy=policy,
        initial_policy_state=policy.initial_state(),
        filter_config=EKFConfig(),
    ).states[0]


def upright(run):
    """In how many runs it is within 15° of the top through the last two seconds."""
    angles = np.array([run.function(jax.random.key(seed))[-40:, 0] for seed in range(RUNS)])
    return int((np.cos(angles) < -np.cos(np.radians(15))).all(1).sum())


def main():
    key = jax.random.key(0)
    theirs = compiled(with_dynestyx, key, gradient=False)
    for name, function in {"EKF": dsx.Filter(dsx.EKFConfig())(with_dynx), "default filter": with_dynx}.items():
        ours = compiled(function, key, gradient=False)
        print(f"  (upright in {upright(ours)} of {RUNS} runs; dynestyx in {upright(theirs)})")
        race(f"Swing-up by MPPI, {name}", ours, "dynestyx", theirs, 2, rtol=None)
        report(f"Swing-up by MPPI, {name}, first call", "dynestyx", ours.compile_seconds, theirs.compile_seconds, None)
