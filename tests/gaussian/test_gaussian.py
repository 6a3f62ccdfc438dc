import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import dynx as dsx
from dynx.gaussian.factors import checked, psd_factor, triangularize
from dynx.gaussian.linear_sde import invariant_step, linear_step
from dynx.gaussian.noise import standard_normal
from dynx.runtime.split_mix import word
from tests.helpers import KEY, close, differences
from tests.oracles.dense import discretize


@pytest.mark.parametrize("size", [4, 14, 40])
def test_factors_of_singular_and_badly_scaled_matrices(size):
    rng, factorize = np.random.default_rng(size), jax.jit(triangularize)
    for rank in (0, 1, size // 2, size):
        units = 10.0 ** rng.integers(-8, 9, size)
        rows = rng.normal(size=(size, rank)) @ rng.normal(size=(rank, size + 3))
        lower = factorize(units[:, None] * rows)
        assert (np.triu(lower, 1) == 0).all()
        for factor in (lower, psd_factor(np.outer(units, units) * (rows @ rows.T))):
            close((factor / units[:, None]) @ (factor / units[:, None]).T, rows @ rows.T, 1e-11)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_a_factor_and_its_gradient_where_any_one_entry_has_no_variance(size):
    rows = np.random.default_rng(size).normal(size=(size, size))

    @jax.jit
    @jax.jacfwd
    def change(scale, kept):
        factor = psd_factor(scale * kept @ kept.T)
        return factor @ factor.T

    for known in range(size):
        kept = rows * (np.arange(size) != known)[:, None]
        close(change(1.0, kept), kept @ kept.T)


@pytest.mark.parametrize("cov", [[[1, 0], [0, -1e-9]], [[1, 2], [2, 1]], [[1, 0], [0.5, 1]], [[0, 1], [1, 1]]])
def test_what_is_not_a_covariance_has_no_factor(cov):
    assert np.isnan(checked(np.array(cov, float))).all()


@pytest.mark.parametrize("F", [[[-0.3, 2], [-1, -0.1]], [[0, 1], [0, 0]], [[-1e3, 1e5], [0, -0.01]], [[0, 0], [0, 0]]])
def test_linear_steps_match_van_loan(F):
    F, W = np.array(F, float), np.diag([0.0, 2.0])
    for dt in (1e-6, 0.3, 7.0, 120.0):
        A, b, Q = discretize(F, W, dt, np.ones(2))
        for step in (linear_step(F * dt, np.eye(2) * dt, W * dt), invariant_step(F, np.eye(2), W, dt)):
            close(step.slope, A, 1e-7)
            close(step.shift.sum(1), b, 1e-7)
            np.testing.assert_allclose(step.cov, Q, rtol=1e-6, atol=1e-9 * np.sqrt(Q[0, 0] * Q[1, 1]))


@pytest.mark.parametrize("rate", [0.0, -1e-9, -0.09, 0.11, -3.0, -1e4])
def test_the_step_of_one_state_and_its_gradient(rate):
    def ours(rate):
        step = invariant_step(jnp.full((1, 1), rate), jnp.ones(1), 2 * jnp.eye(1), 1.0)
        return jnp.array([step.slope[0, 0], step.shift[0], step.cov[0, 0]])

    def oracle(rate):
        return np.concatenate([part.ravel() for part in discretize(rate, 2, 1.0, 1.0)])

    close(ours(rate), oracle(rate), 1e-12)
    close(jax.jacrev(ours)(rate), differences(oracle, [rate])[0], 1e-9)


def test_a_singular_normal_has_scipys_density_on_its_subspace():
    law = dsx.FactoredNormal(jnp.array([1.0, 2.0]), factor=2 * jnp.eye(2, 1))
    close(law.log_prob(jnp.array([0.0, 2.0])), scipy.stats.norm.logpdf(0, 1, 2))
    assert law.log_prob(jnp.array([0.0, 2.1])) == -np.inf
    close(law.sample(KEY, (20_000,)).std(0), [2, 0], 0.02)


def test_split_mix_gives_its_published_words():
    words = word(np.uint64(1234567), np.arange(3))
    assert words.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_the_noise_is_normal_and_independent():
    draws = np.array(jax.vmap(lambda key: standard_normal(key, (2, 50_001)))(jax.random.split(KEY)), float)
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    # Between keys, between the two halves of a pair, and between neighbours; in value and in size.
    rows = np.vstack([draws.reshape(4, -1), np.roll(draws[0], 1, axis=1)])
    for values in (rows, rows**2):
        close(np.corrcoef(values), np.eye(6), 0.015)
