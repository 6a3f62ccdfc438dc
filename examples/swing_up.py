"""MPPI swings up a pendulum whose motor is too weak to lift it, and whose angle is seen only through noise."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import dynx as dsx

RUNS = 3 if "--quick" in sys.argv else 50
DT, GRAVITY, MOST_TORQUE = 0.05, 9.81, 4.0
TIMES = DT * np.arange(200)


def step(x, u, t, t_next):
    speed = x[1] + DT * (u[0] - GRAVITY * jnp.sin(x[0]))
    return dist.Normal(jnp.array([x[0] + DT * speed, speed]), jnp.array([0.002, 0.02]))


def cost(x, u, t):
    return 1 + jnp.cos(x[0]) + 0.01 * x[1] ** 2 + 0.001 * u[0] ** 2


pendulum = dsx.DynamicalModel(
    initial_condition=dist.Normal(jnp.zeros(2), 0.05),  # hanging, at rest
    state_evolution=step,
    observation_model=lambda x, u, t: dist.Normal(x[0], 0.05),
    state_names=["angle", "speed"],
)
policy = dsx.MPPI(pendulum, cost, horizon=25, bounds=(-MOST_TORQUE, MOST_TORQUE))
runs = dsx.simulate(pendulum, rng_key=jax.random.key(0), predict_times=TIMES, policy=policy, n_simulations=RUNS)

angles, readings = (np.degrees(values[..., 0]) for values in (runs.states, runs.observations))
tilts = abs(angles % 360 - 180)
print(f"Upright through the last two seconds: {(tilts[:, -40:] < 15).all(1).sum()} of {RUNS}")

top, bottom = plt.figure(figsize=(9, 6), layout="constrained").subplots(2, sharex=True, height_ratios=[2, 1])
top.plot(TIMES, angles[1:].T, color="0.8", linewidth=0.6)
top.plot(TIMES, readings[0], "k.", markersize=3, label="its readings", zorder=3)
top.plot(TIMES, angles[0], label="one run")
top.set(title=f"{RUNS} swing-ups; ±180° is upright", ylabel="angle, degrees")
top.yaxis.set_major_locator(plt.MultipleLocator(180))
top.legend(frameon=False, reverse=True)
bottom.step(TIMES, runs.controls[0, :, 0], where="post")
bottom.set(xlabel="seconds", ylabel="torque / inertia")
plt.savefig("swing_up.png")
