"""Profile likelihoods against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import dynx as dsx
from tests.helpers import close, unoptimized  # noqa: F401

Y = np.array([1.0, 2.5, 2.0, 6.0, 3.5, 0.5])
N, MEAN, SD = len(Y), Y.mean(), Y.std()
CUTOFF = stats.chi2.ppf(0.95, 1) / 2


def roots(fall, low, best, high, cutoff=CUTOFF):
    return [optimize.brentq(lambda x: fall(x) - cutoff, *ends, xtol=1e-12) for ends in ((low, best), (best, high))]


@dsx.Filter()
def level_model():
    level, noise = numpyro.sample("level", dist.Normal(0, 1)), numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.deterministic("variance", noise**2)
    dsx.sample(
        "y", dsx.LTI_discrete(1, 0, 1, noise**2, initial_mean=level, initial_cov=0), obs_times=range(N), obs_values=Y
    )


def test_the_mean_of_normal_data(x64):
    values = np.array([7.0, 1.0, MEAN])
    found = dsx.profile(level_model, "level", values=values, level=0.9)
    variances = SD**2 + (values - MEAN) ** 2
    close(found.log_likelihood, -N / 2 * (np.log(2 * np.pi * variances) + 1))
    close(found.to_frame().noise, np.sqrt(variances), 1e-4)
    half = SD * np.sqrt(np.expm1(stats.chi2.ppf(0.9, 1) / N))
    close([found.estimate, *found.interval], [MEAN, MEAN - half, MEAN + half], 1e-5)


def test_a_deterministic_site():
    found = dsx.profile(level_model, "variance")
    close(found.interval, roots(lambda v: N / 2 * (np.log(v / SD**2) + SD**2 / v - 1), 0.1, SD**2, 99), 1e-5)
    assert found.values[0] < found.interval[0] and found.interval[1] < found.values[-1] and not found.mcse.any()


def test_an_entry_of_a_simplex():
    def model():
        numpyro.sample(
            "n", dist.Multinomial(20, numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=np.array([3, 5, 12])
        )

    expected = roots(lambda p: stats.binom.logpmf(5, 20, 0.25) - stats.binom.logpmf(5, 20, p), 1e-3, 0.25, 0.99)
    close(dsx.profile(model, "p[1]").interval, expected, 1e-5)


@pytest.mark.parametrize("seen", [0.5, 1.5], ids=["maximum at zero", "level toward zero"])
def test_an_interval_may_end_with_the_support(seen):
    def model():
        numpyro.sample("y", dist.Normal(0, jnp.sqrt(1 + numpyro.sample("extra", dist.HalfNormal(1.0)))), obs=seen)

    best = max(seen, 1.0)
    high = optimize.brentq(
        lambda s: stats.norm.logpdf(seen, 0, best) - stats.norm.logpdf(seen, 0, s) - CUTOFF, best, 99
    )
    close(dsx.profile(model, "extra").interval, [0, high**2 - 1], 1e-5)


def test_what_the_data_cannot_tell_has_no_ends():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.param("a", 0.0) + numpyro.param("b", 0.0)), obs=Y)

    assert dsx.profile(model, "a").interval == (-np.inf, np.inf)


def two_peaks():
    x = numpyro.sample("x", dist.Normal(-1.0, 2.0))
    numpyro.factor("f", jnp.logaddexp(-2 * (x + 1) ** 2, 1 - 2 * (x - 1) ** 2))


def test_a_lesser_maximum_is_left():
    assert dsx.fit(two_peaks, method="mle").params["x"] < 0
    close(dsx.fit(two_peaks, method="mle", n_starts=8).params["x"], 1, 1e-3)
    close(dsx.profile(two_peaks, "x").estimate, 1, 1e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("sd", {}, "none named 'sd'.*'noise'"), ("noise", {"level": 95}, "level"), ("noise", {"values": [-1]}, "support")],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        dsx.profile(level_model, name, **options)
