"""The Lotka–Volterra likelihood and its gradient, at equal accuracy, beside probdiffeq and diffrax."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.integrate
import scipy.stats

import dynx as dsx
from benchmarks.ode_problems import LOTKA_PARAMS, LOTKA_START, lotka, probdiffeq_log_likelihood
from benchmarks.timing import best_seconds, compiled, race, through_numpyro

TIMES, NOISE, ACCURACY = np.arange(21.0), 2.0, 1e-3
TRUTH = scipy.integrate.solve_ivp(
    lambda t, x: lotka(x, xp=np), (0, 20), LOTKA_START, "DOP853", TIMES, rtol=1e-12, atol=1e-12
).y.T
DATA = TRUTH + NOISE * np.random.default_rng(0).normal(size=TRUTH.shape)
EXACT = scipy.stats.norm.logpdf(DATA, TRUTH, NOISE).sum()


def with_dynx(p, handler):
    @handler
    def model(p):
        evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: lotka(x, p))
        dynamics = dsx.DynamicalModel(LOTKA_START, evolution, lambda x, u, t: dist.Normal(x, NOISE))
        dsx.sample("f", dynamics, obs_times=TIMES, obs_values=DATA)

    return through_numpyro(model)(p)


def with_diffrax(p, rtol):
    term, control = diffrax.ODETerm(lambda t, x, _: lotka(x, p)), diffrax.PIDController(rtol, rtol)
    solution = diffrax.diffeqsolve(
        term,
        diffrax.Tsit5(),
        0.0,
        20.0,
        0.1,
        jnp.asarray(LOTKA_START),
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=control,
    )
    return dist.Normal(solution.ys, NOISE).log_prob(DATA).sum()


def fastest_accurate(label, function, exact_gradient, orders=(None,)):
    """For each order, the loosest tolerance that brings the value within 0.001 and the gradient within 0.1%."""
    found, params = {}, jnp.asarray(LOTKA_PARAMS)
    for order in orders:
        candidate = compiled(lambda p, rtol, order=order: function(p, order, rtol), params, 1e-2)
        for rtol in 10 ** np.arange(-1.5, -9, -0.5):
            value, gradient = candidate.again(params, float(rtol)).value
            if (
                abs(value - EXACT) < ACCURACY
                and abs(gradient - exact_gradient).max() < ACCURACY * abs(exact_gradient).max()
            ):
                found[order, rtol] = candidate.again(params, float(rtol))
                break
    settings = list(found)[int(np.argmin(best_seconds(*(each.call for each in found.values()))))]
    print(f"  ({label}: order {settings[0]}, rtol {settings[1]:.0e})")
    return found[settings]


def main():
    gradient = jax.grad(with_diffrax)(jnp.asarray(LOTKA_PARAMS), 1e-11)
    ours = fastest_accurate(
        "dynx", lambda p, order, rtol: with_dynx(p, dsx.ODEFilter(order, rtol=rtol)), gradient, (3, 4, 5)
    )
    default = compiled(lambda p: with_dynx(p, dsx.ODEFilter()), jnp.asarray(LOTKA_PARAMS))
    assert abs(default.value[0] - EXACT) < ACCURACY
    theirs = fastest_accurate(
        "probdiffeq",
        lambda p, order, rtol: probdiffeq_log_likelihood(
            lambda x: lotka(x, p), LOTKA_START, TIMES, jnp.asarray(DATA), NOISE, order, rtol
        ),
        gradient,
        (3, 4, 5),
    )
    classical = fastest_accurate("diffrax", lambda p, order, rtol: with_diffrax(p, rtol), gradient)
    race("Lotka–Volterra", ours, "probdiffeq, dense", theirs, 50, rtol=1e-2)
    race("Lotka–Volterra", ours, "diffrax, Tsit5", classical, 0.2, rtol=1e-2)
    race("Lotka–Volterra, default settings", default, "probdiffeq, dense", theirs, None, rtol=1e-2)
