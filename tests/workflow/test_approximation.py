"""`to_arviz` and `fit` hold an approximate method against particles, and pass, correct or refuse it."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import interpolate, special, stats

import dynx as dsx
from dynx.workflow.error_spread import Spread
from dynx.workflow.importance import moment_matched
from tests.helpers import KEY, ar1_model, close, ode_model, run
from tests.oracles.grids import grid_filter

LOGS = np.linspace(-2.0, 0.5, 80)
LOG_PRIOR = stats.norm.logpdf(LOGS, -0.7, 0.5)


def hidden_path(length):
    noise = np.random.default_rng(0).normal(size=(2, length))
    path = np.zeros(length)
    for k in range(1, length):
        path[k] = 0.7 * path[k - 1] + 0.5 * noise[0, k]
    return path, noise[1]


PATH, NOISE = hidden_path(250)
EXPONENTIALS = np.exp(1.4 * PATH) + 0.5 * NOISE


def exponential(q):
    return ar1_model(lambda x, u, t: dist.Normal(jnp.exp(x), 0.5), 0.7, q)


def with_prior(build, y, config=None):
    @dsx.Filter(config)
    def model():
        q = numpyro.sample("q", dist.LogNormal(-0.7, 0.5))
        dsx.sample("f", build(q), obs_times=np.arange(len(y)), obs_values=y)

    return model


def draws_under(build, y, config=None):
    """From the posterior of the method's own likelihood, as a sampler would give them."""
    shares = special.softmax(LOG_PRIOR + run(dsx.batched(build, q=np.exp(LOGS)), y, dsx.Filter(config)).log_likelihood)
    rng = np.random.default_rng(0)
    return {"q": np.exp(rng.choice(LOGS, 1000, p=shares) + rng.uniform(-0.5, 0.5, 1000) * (LOGS[1] - LOGS[0]))}


@pytest.fixture(scope="module")
def exact():
    """The log-likelihood of `EXPONENTIALS` at each of `LOGS`, and the posterior's mean and spread."""

    def log_density(y, x):
        return -2 * (y - np.exp(x)) ** 2 - np.log(np.pi / 2) / 2

    # The largest data pin the state to a fiftieth, so the grid is fine, and a spline fills in between few runs.
    knots = np.linspace(-0.9, 0.2, 6)
    known = [grid_filter(0.7, q, log_density, EXPONENTIALS, points=801)[0] for q in np.exp(knots)]
    values = np.nan_to_num(interpolate.CubicSpline(knots, known, extrapolate=False)(LOGS), nan=-np.inf)
    shares = special.softmax(LOG_PRIOR + values)
    return values, shares @ LOGS, np.sqrt(shares @ (LOGS - shares @ LOGS) ** 2)


def test_a_biased_posterior_is_corrected(exact, tmp_path):
    _, mean, std = exact
    draws = draws_under(exponential, EXPONENTIALS, dsx.EKFConfig())
    assert abs(np.log(draws["q"]).mean() - mean) > std
    dsx.to_arviz(draws, with_prior(exponential, EXPONENTIALS, dsx.EKFConfig())).to_netcdf(tmp_path / "f.nc")
    idata = az.from_netcdf(tmp_path / "f.nc")
    logs = np.log(idata["posterior"]["q"].values)
    assert abs(logs.mean() - mean) < 0.3 * std and abs(logs.std() / std - 1) < 0.2
    found = idata["approximation"]
    assert found["verdict"] == "corrected" and found["pareto_k"] < 0.7
    assert found["error"].shape == found["error_mcse"].shape
    # The paths are the particles', which the EKF's own miss by several times this.
    states = idata["states"]["f_states"].mean(["chain", "draw"])
    close(states, run(exponential(np.exp(mean)), EXPONENTIALS, dsx.PFConfig(1000)).smoothed.mean, 0.1)


def test_a_biased_optimum_is_corrected(exact):
    values, _, std = exact
    model = with_prior(exponential, EXPONENTIALS, dsx.EKFConfig())
    estimate, unchecked = (dsx.fit(model, method="mle", correct=correct) for correct in (True, False))
    top = slice(values.argmax() - 2, values.argmax() + 3)
    parabola = np.polynomial.Polynomial.fit(LOGS[top], values[top], 2)
    (best,) = parabola.deriv().roots()
    assert abs(np.log(unchecked.params["q"]) - best) > std and unchecked.approximation is None
    assert abs(np.log(estimate.params["q"]) - best) < 0.3 * std and estimate.approximation == "corrected"
    assert estimate.standard_errors["q"] / estimate.params["q"] == pytest.approx(std, rel=0.2)
    assert abs(estimate.log_likelihood - parabola(best)) < 1 < abs(unchecked.log_likelihood - parabola(best))


def test_a_hopeless_posterior_is_refused():
    """At zero the sensor has no slope, so the EKF never moves, and its posterior is the prior."""

    def build(q):
        return ar1_model(lambda x, u, t: dist.Normal(x**2, 1.0), 0.7, q)

    y = (2 * PATH[:100]) ** 2 + NOISE[:100]
    draws, model = draws_under(build, y, dsx.EKFConfig()), with_prior(build, y, dsx.EKFConfig())
    with pytest.raises(ValueError, match=r"EKFConfig at 'f'.*GridConfig.*PMMH.*correct=False"):
        dsx.to_arviz(draws, model)
    assert "approximation" not in dsx.to_arviz(draws, model, correct=False)


@pytest.mark.parametrize("x64", [False])
def test_a_sound_posterior_is_left_untouched(x64):
    def build(q):
        return ar1_model(lambda x, u, t: dist.Poisson(jnp.exp(1 + x)), 0.7, q)

    y = np.random.default_rng(1).poisson(np.exp(1 + PATH))
    draws = draws_under(build, y)
    idata = dsx.to_arviz(draws, with_prior(build, y))
    close(idata["posterior"]["q"][0], draws["q"], 1e-7)
    assert idata["approximation"]["verdict"] == "passed" and idata["approximation"].sizes["check"] == 32


@pytest.mark.parametrize(
    "build",
    [
        lambda q: ar1_model(lambda x, u, t: dist.Normal(x, 0.5), 0.7, q),
        lambda q: ode_model(jnp.ones(1), lambda x, u, t: -q * x**2),
        lambda q: ar1_model(lambda x, u, t: dist.Normal(x**2, 0.1), 0.7, q),
    ],
    ids=["linear", "deterministic", "gives way to the grid"],
)
def test_exact_methods_are_not_checked(build):
    assert "approximation" not in dsx.to_arviz({"q": np.linspace(0.3, 0.7, 20)}, with_prior(build, 1 + PATH[:5]))


@pytest.mark.parametrize("noise", [0.1, 0.7, 2.0, 10.0])
def test_noise_alone_is_no_error(noise):
    rng = np.random.default_rng(0)
    # The logs of unbiased estimates, whose noise differs between draws.
    scales = noise * np.exp(0.2 * rng.normal(size=(500, 256, 1)))
    assert not any(Spread.of(errors).is_real for errors in scales * rng.normal(size=(500, 256, 2)) - scales**2 / 2)


def test_moment_matching_leaves_a_constant_parameter_alone():
    points = np.random.default_rng(0).normal(size=(4000, 3)) * [1, 100, 0]
    moved = moment_matched(points, np.arange(4000), 0.5 * points[:, 0] - 0.005 * points[:, 1])
    close(moved.mean(0) / [1, 100, 1], [0.5, -0.5, 0], 0.1)
    assert abs(moved[:, 2]).max() < 1e-12


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x + 0 * x**2], ids=["linear", "drawn"])
def test_regimes_are_checked_against_the_sum_over_their_paths(read):
    y, matrix, slopes = np.array([2.0, -1.5, 0.3, 2.5, 2.0]), np.array([[0.8, 0.2], [0.4, 0.6]]), np.array([0.9, -0.9])

    def build(q):
        return dsx.DynamicalModel(
            dist.Normal(0.0, 2.0),
            lambda x, u, t, t_next, regime: dist.Normal(jnp.asarray(slopes)[regime] * x, q),
            lambda x, u, t: dist.Normal(read(x), 1.0),
            regimes=dsx.MarkovRegimes(matrix, initial_probs=[0.5, 0.5]),
        )

    def density(path):
        loading = np.linalg.inv(np.eye(5) - np.diag(slopes[path[1:]], -1)) * [2, *[0.5] * 4]
        chance = matrix[path[:-1], path[1:]].prod() / 2
        return chance * stats.multivariate_normal.pdf(y, cov=loading @ loading.T + np.eye(5))

    error = run(build(0.5), y).log_likelihood - np.log(sum(density(np.array(path)) for path in np.ndindex(*[2] * 5)))
    found = dsx.to_arviz({"q": np.linspace(0.499, 0.501, 32)}, with_prior(build, y))["approximation"]
    assert found["verdict"] == "passed"
    assert abs(found["error"].mean() - error) < 3 * found["error"].std() / 32**0.5 < 0.1


def test_a_fit_is_refused_where_even_the_particles_lose_the_state():
    """Three states and gaps that are most of a length scale, under an exponential link."""
    times = 3 * np.arange(60.0)

    def build(q):
        force = dsx.Matern(1.5, 5.0, 0.9, link=jnp.exp)
        evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t, f: f - x / 2, latent_forces={"f": force})
        return dsx.DynamicalModel(dist.Normal(2.0, 1.0), evolution, lambda x, u, t: dist.Normal(x, q))

    y = dsx.simulate(build(0.1), rng_key=KEY, predict_times=times).observations[0]

    @dsx.ODEFilter()
    def model():
        dsx.sample("f", build(numpyro.sample("q", dist.LogNormal())), obs_times=times, obs_values=y)

    with pytest.raises(ValueError, match=r"ODEFilter at 'f'.*LatentPath"):
        dsx.to_arviz({"q": np.geomspace(0.1, 0.6, 40)}, model)
