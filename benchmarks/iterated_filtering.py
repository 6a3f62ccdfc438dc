"""`fit` under a particle filter against known maxima, and `to_arviz` after `PMMH` beside the sampling.

The measles model and its published maximum are from King and Ionides' course on simulation-based inference, and the
data from He, Ionides and King (2010).
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import dynx as dsx
from benchmarks.timing import report

DATA = Path(__file__).parents[2] / "shared" / "data"
PUBLISHED = {"beta": 3.788053, "rho": 0.0578516}
# The course gives -104.27, the best of many noisy runs. This is the mean of many at the same point.
LOG_LIKELIHOOD = -104.36
STARTS = [(1.5, 0.9), (60.0, 0.5), (20.0, 0.01), (0.8, 0.02)]
DAY = 1 / 7


def measles(cases):
    beta = numpyro.sample("beta", dist.LogNormal(np.log(10), 1.0))
    rho = numpyro.sample("rho", dist.Uniform())

    def step(x, u, t, t_next):
        infected = numpyro.sample("infected", dist.Binomial(x[0], -jnp.expm1(-beta * x[1] / 38_000 * DAY)))
        recovered = numpyro.sample("recovered", dist.Binomial(x[1], -jnp.expm1(-2 * DAY)))
        return x + jnp.array([-infected, infected - recovered, recovered])

    def reports(x, u, t):
        return dist.NegativeBinomial2(rho * x[2] + 1e-10, 10.0)

    dynamics = dsx.DynamicalModel([22_362, 1, 0], step, reports, t0=0, dt=DAY, accumulators=[2])
    dsx.sample("cases", dynamics, obs_times=1 + np.arange(len(cases)), obs_values=cases)


def weekly_cases():
    return np.loadtxt(DATA / "measles_consett_1948.csv", delimiter=",", skiprows=1)[:, 1]


def autoregression(y):
    start, slope = numpyro.sample("start", dist.Normal(0.0, 5.0)), numpyro.sample("slope", dist.Uniform(-1.0, 1.0))
    shock, noise = numpyro.sample("scales", dist.LogNormal(np.zeros(2), 1.0))
    dynamics = dsx.DynamicalModel(
        dist.Normal(start, 1.0),
        lambda x, u, t, t_next: dist.Normal(slope * x, shock),
        lambda x, u, t: dist.Normal(x, noise),
    )
    dsx.sample("y", dynamics, obs_times=np.arange(len(y)), obs_values=y)


def volatility(y):
    persistence, shock = (
        numpyro.sample("persistence", dist.Beta(20, 1.5)),
        numpyro.sample("shock", dist.HalfNormal(0.5)),
    )
    level = numpyro.sample("level", dist.LogNormal())
    dynamics = dsx.DynamicalModel(
        dsx.Stationary(),
        lambda x, u, t, t_next: dist.Normal(persistence * x, shock),
        lambda x, u, t: dist.Normal(0.0, level * jnp.exp(x / 2)),
    )
    dsx.sample("y", dynamics, obs_times=np.arange(len(y)), obs_values=y)


def returns():
    return np.random.default_rng(0).normal(size=500) * np.exp(np.sin(np.arange(500) / 20))


def timed_fit(label, model, data, **options):
    start = time.perf_counter()
    found = dsx.fit(dsx.Filter(dsx.PFConfig())(model), data, method="mle", progress_bar=False, **options)
    estimates = ", ".join(
        f"{name} {row.estimate:.4g} ± {row.standard_error:.2g}" for name, row in found.to_frame().iterrows()
    )
    height = f"{found.log_likelihood:.2f} ± {found.log_likelihood_mcse:.2f}"
    print(f"  ({label}: {estimates}; log-likelihood {height}; {time.perf_counter() - start:.0f} s)", flush=True)
    return found


def consett():
    for seed, start in enumerate(STARTS):
        options = {"init_values": dict(zip(PUBLISHED, start, strict=True)), "rng_key": jax.random.key(seed)}
        found = timed_fit(f"Measles from {start}", measles, weekly_cases(), **options)
        assert abs(found.log_likelihood - LOG_LIKELIHOOD) < 0.2
        assert all(abs(found.params[name] - PUBLISHED[name]) < 0.35 * found.standard_errors[name] for name in PUBLISHED)


def linear():
    truth = dsx.LTI_discrete(0.8, 1.0, 1.0, 1.0, initial_mean=4.0)
    y = np.asarray(dsx.simulate(truth, rng_key=jax.random.key(0), predict_times=np.arange(200)).observations[0])
    exact = dsx.fit(dsx.Filter()(autoregression), y, method="mle", progress_bar=False)
    found = timed_fit("Linear", autoregression, y)
    ours, theirs = found.to_frame(), exact.to_frame()
    apart = (abs(ours.estimate - theirs.estimate) / theirs.standard_error).max()
    ratios = ours.standard_error / theirs.standard_error
    print(
        f"  (The Kalman filter's: log-likelihood {exact.log_likelihood:.2f}; at most {apart:.2f} standard errors "
        f"away; the standard errors are {ratios.min():.2f} to {ratios.max():.2f} times its own)"
    )
    assert apart < 0.2 and abs(ratios - 1).max() < 0.15 and abs(found.log_likelihood - exact.log_likelihood) < 0.2


SAMPLED = {
    "Measles": (measles, weekly_cases, dsx.PFConfig()),
    "Volatility": (volatility, returns, dsx.PFConfig()),
    "Volatility, guided": (volatility, returns, dsx.PFConfig(16, guided=True)),
}


def child(name):
    """In a process of its own, so that both sides wait for their compiling, and `to_arviz` for ArviZ's import."""
    model, read, config = SAMPLED[name]
    model, data = dsx.Filter(config)(model), read()
    mcmc = MCMC(dsx.PMMH(model), num_warmup=1000, num_samples=5000, progress_bar=False)
    start = time.perf_counter()
    mcmc.run(jax.random.key(0), data)
    jax.block_until_ready(mcmc.get_samples())
    sampled = time.perf_counter()
    dsx.to_arviz(mcmc, model, data, progress_bar=False)
    print(json.dumps([time.perf_counter() - sampled, sampled - start, *mcmc.sampler.n_particles.values()]))


def conversion():
    for name in SAMPLED:
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.iterated_filtering", name], text=True)
        converting, sampling, count = json.loads(output.splitlines()[-1])
        report(f"{name}: `to_arviz` of 5,000 draws", f"`PMMH` itself, {count} particles", converting, sampling, 1)


def main():
    consett()
    linear()
    conversion()


if __name__ == "__main__":
    child(*sys.argv[1:])
