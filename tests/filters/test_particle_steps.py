"""The particle filter over steps that draw, with several of them between two observations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import dynx as dsx
from dynx.system.scores import only_derivative
from tests.helpers import close, run

TIMES, COUNTS = [3, 4, 4, 9, 10, 14], [4, 3, 5, np.nan, 2, 3]


def population(survival=0.8, sensors=lambda x, u, t: dist.Poisson(0.5 * x + 0.1)):
    def step(x, u, t, t_next):
        return numpyro.sample("alive", dist.Binomial(x, survival)) + numpyro.sample("born", dist.Poisson(1.0))

    return dsx.DynamicalModel([12], step, sensors, t0=0, dt=1)


def log_likelihood(dynamics, count, values=COUNTS, times=TIMES):
    return run(dynamics, np.array(values), dsx.Filter(dsx.PFConfig(count)), times=times).log_likelihood


def by_chances(survival):
    sizes = np.arange(40)
    step = stats.binom.pmf(sizes, sizes[:, None], survival) @ stats.poisson.pmf(sizes - sizes[:, None], 1.0)
    chances = 1.0 * (sizes == 12)
    for gap, count in zip(np.diff(TIMES, prepend=0), COUNTS, strict=True):
        chances = chances @ np.linalg.matrix_power(step, gap)
        chances *= 1.0 if np.isnan(count) else stats.poisson.pmf(count, 0.5 * sizes + 0.1)
    return np.log(chances.sum())


def test_the_likelihood_is_the_same_with_its_gradient_as_without():
    def estimate(survival):
        return log_likelihood(population(survival), 50_001)

    value, slope = jax.value_and_grad(estimate)(0.8)
    close(estimate(0.8), value, 1e-12)
    assert abs(value - by_chances(0.8)) < 0.02
    assert abs(slope - (by_chances(0.8001) - by_chances(0.7999)) / 0.0002) < 0.4


def test_a_score_has_a_second_derivative_for_each_particle():
    def total(scale):
        return jax.vmap(lambda x: only_derivative(x * scale**3))(jnp.arange(3.0)).sum()

    def in_loop(scale):
        return jax.lax.scan(lambda so_far, _: (so_far + jax.jit(total)(scale), None), 0.0, length=2)[0]

    assert (in_loop(2.0), jax.grad(in_loop)(2.0), jax.hessian(in_loop)(2.0)) == (0, 72, 72)


def test_particles_that_turn_nan_between_data_count_as_lost():
    def step(x, u, t, t_next):
        return x + 0 * jnp.sqrt(numpyro.sample("sign", dist.Uniform(-1.0, 9.0)))

    dynamics = dsx.DynamicalModel(dist.Normal(0.0, 1.0), step, lambda x, u, t: dist.Normal(x, 1.0), t0=0, dt=1)
    result = run(dynamics, [0.5], dsx.Filter(dsx.PFConfig(20_000)), times=[3], predict_times=[5])
    assert abs(result.log_likelihood - stats.norm(0, 2**0.5).logpdf(0.5) - 3 * np.log(0.9)) < 0.02
    close(result.predicted.mean, [[0.25]], 0.03)


def test_memory_does_not_grow_with_particles_times_steps():
    def scratch_bytes(count, rows):
        estimate = jax.jit(lambda p: log_likelihood(population(p), count, np.ones(rows), 5 * np.arange(rows)))
        return estimate.lower(0.8).compile().memory_analysis().temp_size_in_bytes

    count = 20_000
    short, long = scratch_bytes(count, 20), scratch_bytes(count, 400)
    assert 8 * count < short < 200 * count
    assert long - short < 200 * 5 * 400


def test_a_filter_that_loses_its_particles_says_when():
    def model():
        dynamics = population(numpyro.sample("survival", dist.Uniform(0.5, 0.9)), sensors)
        return dsx.sample("f", dynamics, obs_times=TIMES, obs_values=values)

    def sensors(x, u, t):
        return dist.Binomial(x, 0.5)

    values = np.array([4, 3, 5, np.nan, 60, 3])
    with pytest.raises(ValueError, match="lost all of its 200 particles at t = 10"):
        log_likelihood(population(sensors=sensors), 200, values)
    # Other values of a sampled parameter may do better.
    with dsx.Filter(dsx.PFConfig(200)):
        assert numpyro.handlers.seed(model, 0)().log_likelihood == -np.inf
