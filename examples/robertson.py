"""Robertson's reactions as a stiff DAE over sixteen decades of time: mass conservation replaces one equation."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import dynx as dsx

TIMES = np.logspace(-5, 11, 300)


def reactions(t, y):
    exchange = 1e4 * y[1] * y[2] - 0.04 * y[0]
    return jnp.array([exchange, -exchange - 3e7 * y[1] ** 2, y.sum() - 1])


solution = dsx.solve_ivp(
    reactions, (0, 1e11), [1, 0, 0], t_eval=TIMES, mass_matrix=np.diag([1, 1, 0]), order=3, atol=1e-14
)
print(f"{solution.num_steps} steps; the end is {solution.mean[-1]}")

ax = plt.subplots(figsize=(9, 4), layout="constrained")[1]
ax.semilogx(TIMES, solution.mean * np.array([1, 1e4, 1]), label=["A", "B × 10⁴", "C"])
ax.set(title="Robertson's reactions", xlabel="seconds", ylabel="concentration")
ax.legend(frameon=False)
plt.savefig("robertson.png")
