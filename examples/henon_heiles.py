"""A star in the Hénon–Heiles potential, solved with coarse steps, with and without its energy as an invariant."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import dynx as dsx

START, TIMES = np.array([0.0, 0.1, 0.5, 0.0]), np.linspace(0, 1000, 10_001)


def acceleration(t, x, v):
    return -x - jnp.array([2 * x[0] * x[1], x[0] ** 2 - x[1] ** 2])


def energy(s):
    return (s**2).sum(0) / 2 + s[0] ** 2 * s[1] - s[1] ** 3 / 3


axes = plt.figure(figsize=(9, 7), layout="constrained").subplot_mosaic(
    [["without", "with"], ["error"] * 2], height_ratios=[2, 1]
)
for label, invariants in {"without": None, "with": lambda t, s: energy(s) - energy(START)}.items():
    solution = dsx.solve_ivp(
        acceleration, (0, 1000), START[:2], v0=START[2:], t_eval=TIMES, order=4, step_size=0.4, invariants=invariants
    )
    path = np.asarray(solution.mean, float).T
    error = abs(energy(path) - energy(START))
    print(f"Largest energy error {label} the invariant: {error.max():.1e}")
    (line,) = axes["error"].semilogy(TIMES[1:].reshape(-1, 50)[:, -1], error[1:].reshape(-1, 50).max(1), label=label)
    axes[label].plot(*path[:2, -2500:], color=line.get_color(), linewidth=0.6)
    axes[label].set(
        title=f"The last 250 time units, {label} the invariant", xlim=(-0.7, 0.7), ylim=(-0.7, 0.7), aspect="equal"
    )
axes["error"].set(xlabel="time", ylabel="energy error")
axes["error"].legend(frameon=False)
plt.savefig("henon_heiles.png")
