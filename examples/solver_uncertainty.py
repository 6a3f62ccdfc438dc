"""Does the solver know how wrong it is? Its standard deviation beside its true error, on Lotka–Volterra."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.integrate

import dynx as dsx

START, TIMES = [33.0, 6.0], np.linspace(0, 20, 401)[1:]


def predation(t, x, xp=jnp):
    return xp.array([(0.55 - 0.028 * x[1]) * x[0], (0.024 * x[0] - 0.8) * x[1]])


truth = scipy.integrate.solve_ivp(predation, (0, 20), START, "DOP853", TIMES, args=(np,), rtol=1e-13, atol=1e-13).y[0]
top, bottom = plt.subplots(2, sharex=True, figsize=(9, 6), layout="constrained")[1]
for color, step_size in [("C0", 0.8), ("C1", 0.2), ("C2", 0.05)]:
    solution = dsx.solve_ivp(predation, (0, 20), START, t_eval=TIMES, order=2, step_size=step_size)
    mean, std = np.asarray(solution.mean[:, 0]), np.asarray(solution.std[:, 0])
    print(f"Step {step_size}: the truth is within 3 sd at {np.mean(abs(mean - truth) < 3 * std):.0%} of the times")
    top.plot(TIMES, mean, color, label=f"step {step_size}")
    top.fill_between(TIMES, mean - 2 * std, mean + 2 * std, color=color, alpha=0.2, linewidth=0)
    bottom.semilogy(TIMES, std, color, TIMES, abs(mean - truth), f"{color}:")
top.plot(TIMES, truth, "k--", linewidth=1, label="truth")
top.set(title="A second-order solver at three step sizes", ylabel="hares, ± 2 sd")
top.legend(frameon=False, ncols=4)
bottom.set(xlabel="years", ylabel="sd (solid), true error (dotted)", ylim=(1e-5, None))
plt.savefig("solver_uncertainty.png")
