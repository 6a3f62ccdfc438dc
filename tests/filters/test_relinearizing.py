"""Gaps over which the datum moves the path out of the drift's linear range, against integrals over the start."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import dynx as dsx
from tests.helpers import close, differences

TIMES = 2.0 * np.arange(2, 8)
STARTS = np.linspace(-6, 6, 20_001)


def log_logistic(start, times):
    return -np.log1p(np.expm1(-start) * np.exp(-times))


def over_starts(log_likelihoods):
    """The log-likelihood, and the weight of each of `STARTS`, which are standard normal."""
    terms = log_likelihoods.sum(1) + stats.norm.logpdf(STARTS)
    return special.logsumexp(terms) + np.log(STARTS[1] - STARTS[0]), special.softmax(terms)


def growth(p, y, handler):
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: 1 - jnp.exp(x))
    model = dsx.DynamicalModel(dist.Normal(p[0], p[1]), evolution, lambda x, u, t: dist.Normal(x, 0.05), t0=0.0)
    with handler:
        return dsx.condition(model, obs_times=TIMES, obs_values=y)


@pytest.mark.parametrize("handler", [dsx.ODEFilter(smooth=True), dsx.Smoother()], ids=["solver", "moments"])
def test_a_wide_start_long_before_the_data(handler):
    """One pass is 0.6 to 1 too low here."""
    paths = log_logistic(-5 + 1.5 * np.minimum(STARTS, 3)[:, None], TIMES)
    y = log_logistic(-7.8, TIMES) + 0.05 * np.random.default_rng(0).normal(size=len(TIMES))
    expected, weights = over_starts(stats.norm.logpdf(y, paths, 0.05))
    result = growth([-5.0, 1.5], y, handler)
    assert abs(result.log_likelihood - expected) < 0.03
    assert abs(result.smoothed.mean[:, 0] - weights @ paths).max() < 0.01


def test_the_gradient_goes_through_every_pass():
    def value(p):
        return growth(p, log_logistic(-7.8, TIMES), dsx.ODEFilter()).log_likelihood

    close(jax.grad(value)(jnp.array([-5.0, 1.5])), differences(value, [-5.0, 1.5]), 1e-3)


def test_the_count_of_an_exponential_is_log_normal():
    """A Gaussian with this count's moments would have a sixth of its mass below zero."""
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: jnp.array([-0.5, jnp.exp(x[0])]))
    start = dsx.FactoredNormal(np.array([3.0, 0.0]), np.diag([1.0, 0.0]))
    model = dsx.DynamicalModel(start, evolution, lambda x, u, t: dist.Poisson(x[1]), t0=0.0, accumulators=[1])
    times, y = np.arange(1.0, 5), np.array([2, 0, 1, 0])
    expected, _ = over_starts(stats.poisson.logpmf(y, 2 * np.expm1(0.5) * np.exp(3 + STARTS[:, None] - times / 2)))
    with dsx.ODEFilter():
        assert abs(dsx.condition(model, obs_times=times, obs_values=y).log_likelihood - expected) < 0.05
