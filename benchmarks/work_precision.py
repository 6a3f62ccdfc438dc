"""Time against the error at the end, for Lotka–Volterra and HIRES. It saves work_precision.png."""

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.integrate

import dynx as dsx
from benchmarks.ode_problems import HIRES_END, HIRES_START, LOTKA_START, hires, lotka, probdiffeq_end_value
from benchmarks.timing import best_seconds, report

ORDER, TOLERANCES = 5, 10.0 ** -np.arange(2, 11)
PROBLEMS = {
    "Lotka–Volterra": (lotka, LOTKA_START, 20.0, diffrax.Tsit5(), "DOP853"),
    "HIRES": (hires, HIRES_START, HIRES_END, diffrax.Kvaerno5(), "LSODA"),
}


def solvers(drift, start, end, classical, scipy_method):
    def by_diffrax(rtol):
        term, control = diffrax.ODETerm(lambda t, x, _: drift(x)), diffrax.PIDController(rtol, 1e-3 * rtol)
        return diffrax.diffeqsolve(
            term, classical, 0.0, end, 1e-3, jnp.asarray(start), stepsize_controller=control, max_steps=10**5
        ).ys[0]

    def by_scipy(rtol):
        return scipy.integrate.solve_ivp(
            lambda t, x: drift(x, xp=np), (0, end), start, scipy_method, rtol=rtol, atol=1e-3 * rtol
        ).y[:, -1]

    return {
        "dynx": jax.jit(
            lambda rtol: dsx.solve_ivp(
                lambda t, x: drift(x), (0, end), start, t_eval=[end], order=ORDER, rtol=rtol, atol=1e-3 * rtol
            ).mean[0]
        ),
        "probdiffeq": jax.jit(lambda rtol: probdiffeq_end_value(drift, start, end, ORDER, rtol, 1e-3 * rtol)),
        f"diffrax, {type(classical).__name__}": jax.jit(by_diffrax),
        f"SciPy, {scipy_method}": by_scipy,
    }


def main():
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for ax, (name, (drift, start, end, *peers)) in zip(axes, PROBLEMS.items(), strict=True):
        truth = scipy.integrate.solve_ivp(
            lambda t, x, f=drift: f(x, xp=np), (0, end), start, "Radau", rtol=1e-13, atol=1e-16
        ).y[:, -1]
        curves = {}
        for label, solve in solvers(drift, start, end, *peers).items():
            errors = np.array([np.linalg.norm(solve(rtol) - truth) / np.linalg.norm(truth) for rtol in TOLERANCES])
            calls = [lambda rtol=rtol, solve=solve: jax.block_until_ready(solve(rtol)) for rtol in TOLERANCES]
            curves[label] = errors, best_seconds(*calls, budget=0.5)
            ax.loglog(*curves[label], "o-", markersize=3, label=label)
        ax.set(title=name, xlabel="relative error at the end", ylabel="seconds")
        ax.legend(frameon=False)
        # At each of the peer's accuracies, the least time in which each solver was at least as accurate.
        levels = [error for error in curves["probdiffeq"][0] if error > max(np.nanmin(curves["dynx"][0]), 1e-11)]
        pairs = [
            [seconds[errors <= level].min() for errors, seconds in (curves["dynx"], curves["probdiffeq"])]
            for level in levels
        ]
        report(
            f"{name}, solve, at the accuracy where dynx leads least",
            "probdiffeq",
            *min(pairs, key=lambda pair: pair[1] / pair[0]),
            1,
        )
    figure.savefig("work_precision.png")
