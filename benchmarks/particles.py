"""The particle filter beside pypomp's, at the same number of particles and steps. Both data sets come with pypomp.

pypomp has its approximate `fast_binomial`, steps that are vectorized by hand, and whichever precision is faster.
dynx runs as it does by default, in double precision with exact draws.
"""

import contextlib
import importlib
from importlib.resources import files

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pypomp
from jax.scipy.stats import nbinom
from pypomp.core.model_mechanics import vectorized

import dynx as dsx
from benchmarks.timing import Compiled, best_seconds, compiled, report

DATA = files("pypomp") / "data"
PARTICLES, TARGET = 2000, 2
# He, Ionides and King's (2010) measles in Consett, at the estimate in King and Ionides' course.
MEASLES = {"beta": 3.788053, "rho": 0.0578516}
POPULATION, SUSCEPTIBLE, RECOVERY, CONCENTRATION, DAY = 38_000, 22_362, 2.0, 10.0, 1 / 7
# Log-likelihoods: the measles model's, and that of King and others' (2008) cholera in Dhaka.
MEASLES_VALUE, CHOLERA_VALUE = -104.36, -3748.6
CHOLERA_STEP, FIRST_YEAR, LEAST_DENSITY = 1 / 240, 1891.0, 1e-18


def weekly_cases():
    table = pd.read_csv(DATA / "uk_measles/measles.csv.gz")
    return table.query("unit == 'Consett' and date >= '1948'").cases.to_numpy(float)[:42]


def measles_with(evolution, p, **settings):
    def reports(x, u, t):
        return dist.NegativeBinomial2(p["rho"] * x[2] + 1e-10, CONCENTRATION)

    return dsx.DynamicalModel([SUSCEPTIBLE, 1, 0], evolution, reports, t0=0, accumulators=[2], **settings)


def measles_as_step(p):
    def step(x, u, t, t_next):
        s, i, counted = x
        infected = numpyro.sample("infected", dist.Binomial(s, 1 - jnp.exp(-p["beta"] * i / POPULATION * DAY)))
        recovered = numpyro.sample("recovered", dist.Binomial(i, 1 - jnp.exp(-RECOVERY * DAY)))
        return jnp.array([s - infected, i + infected - recovered, counted + recovered])

    return measles_with(step, p, dt=DAY)


def measles_as_reactions(p):
    def rates(x, u, t):
        return jnp.array([p["beta"] * x[0] * x[1] / POPULATION, RECOVERY * x[1]])

    return measles_with(dsx.ReactionStateEvolution([[-1, 1, 0], [0, -1, 1]], rates), p)


def measles_in_pypomp(cases):
    def start(theta_, key, covars, t0):
        return {"S": float(SUSCEPTIBLE), "I": 1.0, "H": 0.0}

    @vectorized
    def step(X_, theta_, key, covars, t, dt):
        s, i, keys = X_["S"], X_["I"], jax.random.split(key)
        infected = pypomp.random.fast_binomial(keys[0], s, 1 - jnp.exp(-theta_["beta"] * i / POPULATION * dt))
        recovered = pypomp.random.fast_binomial(keys[1], i, jnp.full_like(i, 1 - jnp.exp(-RECOVERY * dt)))
        return {"S": s - infected, "I": i + infected - recovered, "H": X_["H"] + recovered}

    def density(Y_, X_, theta_, covars, t):
        mean = theta_["rho"] * X_["H"] + 1e-10
        return nbinom.logpmf(Y_["cases"], CONCENTRATION, CONCENTRATION / (CONCENTRATION + mean))

    return pypomp.Pomp(
        ys=pd.DataFrame({"cases": cases}, index=1.0 + np.arange(len(cases))),
        theta=pypomp.PompParameters(MEASLES),
        statenames=["S", "I", "H"],
        t0=0.0,
        rinit=start,
        rproc=step,
        dmeas=density,
        nstep=7,
        accumvars=["H"],
    )


class Deaths(dist.Distribution):
    """A normal report with a floor under its density, which is all that a path that `has_failed` gets."""

    support = dist.constraints.real

    def __init__(self, loc, scale, has_failed):
        self.loc, self.scale, self.has_failed = loc, scale, has_failed
        super().__init__()

    def log_prob(self, value):
        normal = jax.scipy.stats.norm.logpdf(value, self.loc, self.scale + LEAST_DENSITY)
        return jnp.logaddexp(jnp.where(self.has_failed, -jnp.inf, normal), np.log(LEAST_DENSITY))


def cholera_data():
    """Monthly deaths, and at each step the trend, the population's growth and size, and six seasonal splines."""
    deaths = pd.read_csv(DATA / "dacca/dacca.csv")["cholera.deaths"].to_numpy(float)
    knots = pd.read_csv(DATA / "dacca/covart.csv", index_col=0).to_numpy()[:, 0]
    covariates = pd.read_csv(DATA / "dacca/covars.csv", index_col=0).to_numpy()
    steps = FIRST_YEAR + CHOLERA_STEP * np.arange(20 * len(deaths) + 1)
    controls = np.stack([np.interp(steps, knots, column) for column in covariates.T], axis=1)
    return {"obs_times": steps[20::20], "obs_values": deaths, "ctrl_times": steps, "ctrl_values": controls}


def cholera(p, first_population):
    """The state: susceptible, ill, mildly infected, three stages of immunity, the month's deaths, and failures."""
    contact, reservoir = (jnp.array([p[f"{name}{k}"] for k in range(1, 7)]) for name in ("bs", "omegas"))
    shares = jnp.array([p[f"{name}_0"] for name in ("S", "I", "Y", "R1", "R2", "R3")])

    def step(x, u, t, t_next):
        s, i, y, first, second, third, _, failures = x
        trend, growth, population, seasons = u[0], u[1], u[2], u[3:]
        white_noise = numpyro.sample("white_noise", dist.Normal(0.0, CHOLERA_STEP**-0.5))
        beta = jnp.exp(p["beta_trend"] * trend + seasons @ contact) + p["sigma"] * white_noise
        infections = s * (jnp.exp(seasons @ reservoir) + beta * (i / population) ** p["alpha"])
        waning = 3 * p["epsilon"]
        flows = [
            growth + p["delta"] * (population - s) - infections + waning * third + p["rho"] * y,
            p["c"] * infections - (p["m"] + p["delta"] + p["gamma"]) * i,
            (1 - p["c"]) * infections - (p["delta"] + p["rho"]) * y,
            p["gamma"] * i - (waning + p["delta"]) * first,
            waning * first - (waning + p["delta"]) * second,
            waning * second - (waning + p["delta"]) * third,
            p["m"] * i,
        ]
        moved = x[:7] + CHOLERA_STEP * jnp.array(flows)
        return jnp.append(jnp.maximum(moved, 0), failures + (moved < 0).any())

    return dsx.DynamicalModel(
        jnp.append(first_population * shares / shares.sum(), jnp.zeros(2)),
        step,
        lambda x, u, t: Deaths(x[6], p["tau"] * x[6], x[7] > 0),
        t0=FIRST_YEAR,
        dt=CHOLERA_STEP,
        accumulators=[6],
    )


def in_dynx(model, parameters, data, discretizer=contextlib.nullcontext):
    """Its argument is the number of a run, which has noise of its own."""

    def run(parameters, number):
        with dsx.Filter(dsx.PFConfig(PARTICLES, seed=number)), discretizer():
            return dsx.condition(model(parameters), **data).log_likelihood

    return compiled(run, parameters, 0, gradient=False)


def in_pypomp(make):
    """The same, through its functional interface, in single precision and in double."""

    def in_precision(is_double):
        with jax.enable_x64(is_double):
            model = make()
            struct, parameters = model.to_struct(), model.theta.to_jax_array(model.canonical_param_names)

            def run(parameters, number):
                return pypomp.functional.pfilter(struct, parameters, PARTICLES, jax.random.key(number)[None, None])

            lowered = jax.jit(lambda *args: run(*args)["logLik"][0, 0]).lower(parameters, 0).compile()

        def call(parameters, number):
            with jax.enable_x64(is_double):
                return lowered(parameters, number)

        return Compiled(call, (parameters, 0), call(parameters, 0))

    return in_precision(False), in_precision(True)


def estimate(run, count):
    """The log of the mean of `count` estimates of the likelihood, and its standard error."""
    values = np.array([run.function(run.args[0], number) for number in range(count)], float)
    ratios = np.exp(values - values.max())
    return values.max() + np.log(ratios.mean()), ratios.std(ddof=1) / ratios.mean() / count**0.5


def race(name, ours, theirs, published, runs):
    seconds, *peers = best_seconds(ours.call, *(run.call for run in theirs))
    (value, error), (other, other_error) = estimate(ours, runs), estimate(theirs[np.argmin(peers)], runs)
    print(f"{name}: {value:.2f} ± {error:.2f}; pypomp {other:.2f} ± {other_error:.2f}; published {published}")
    report(f"{name}, {PARTICLES:,} particles", "pypomp", seconds, min(peers), TARGET, ours.compile_seconds)


def measles():
    cases = weekly_cases()
    data = {"obs_times": 1.0 + np.arange(len(cases)), "obs_values": cases}
    theirs = in_pypomp(lambda: measles_in_pypomp(cases))
    race("Measles, a step that draws", in_dynx(measles_as_step, MEASLES, data), theirs, MEASLES_VALUE, 100)
    ours = in_dynx(measles_as_reactions, MEASLES, data, lambda: dsx.Discretizer(dsx.euler_multinomial, max_step=DAY))
    race("Measles, as reactions", ours, theirs, MEASLES_VALUE, 100)


def dhaka():
    data = cholera_data()
    estimates = importlib.import_module("pypomp.models.dacca").theta
    ours = in_dynx(lambda p: cholera(p, data["ctrl_values"][0, 2]), estimates, data)
    race("Cholera in Dhaka", ours, in_pypomp(pypomp.models.dhaka), CHOLERA_VALUE, 40)


def main():
    measles()
    dhaka()
