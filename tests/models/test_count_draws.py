import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from dynx.models.count_draws import binomial, competing_risks, multinomial, poisson, standard_gamma
from dynx.models.distributions import draw
from dynx.native.call import native
from dynx.runtime.lanes import map_lanes
from dynx.runtime.split_mix import fold_in, seed_of, uniform

COUNT = 200_000
# Of each of some fifty tests of a law.
LEAST_P_VALUE = 1e-4


def drawn(sampler, cases):
    """For each case's parameters, `COUNT` draws along the last axis, as a particle filter makes them."""

    def many(case):
        number, parameters = case
        keys = fold_in(jax.random.key(number), jnp.arange(COUNT))
        return map_lanes(lambda key: sampler(key, *parameters))(keys)

    columns = [np.array(column, float) for column in zip(*cases, strict=True)]
    return np.asarray(
        jax.jit(lambda *args: native(lambda *args: jax.lax.map(many, args), *args))(np.arange(len(cases)), columns)
    )


def assert_uniform(shares):
    assert stats.kstest(shares, "uniform").pvalue > LEAST_P_VALUE
    # The largest distance hardly sees the tails, so they have bins of their own.
    edges = stats.norm.cdf([-np.inf, *np.arange(-3.5, 4, 0.5), np.inf])
    assert stats.chisquare(np.histogram(shares, edges)[0], len(shares) * np.diff(edges)).pvalue > LEAST_P_VALUE


def assert_counts_follow(law, counts):
    """Spread evenly over its own step of the distribution function, a count is uniform."""
    values, places = np.unique(counts, return_inverse=True)
    assert (values == np.floor(values)).all()
    if law.std() > 1e3:
        # Here the normal law is within 1e-4 of the true one, and SciPy's own tails are slow.
        law = stats.norm(law.mean() - 0.5, law.std())
    assert_uniform(np.random.default_rng(0).uniform(*law.cdf([values - 1, values])[:, places]))


def test_poisson_draws_from_tiny_to_huge_rates():
    rates = [1e-4, 0.7, 9, 49.99, 50, 137.5, 1e4, 1e10, 1e15]
    *draws, at_zero, negative, infinite, undefined = drawn(poisson, [[x] for x in [*rates, 0, -1, np.inf, np.nan]])
    for rate, counts in zip(rates, draws, strict=True):
        assert_counts_follow(stats.poisson(rate), counts)
    assert not at_zero.any() and np.isnan([negative, infinite, undefined]).all()


def test_binomial_draws_from_tiny_to_huge_counts():
    small = [(1, 0.3), (2, 0.5), (7, 0.999), (40, 1e-5), (99, 0.5), (22_362, 1e-3), (1e15, 3e-15), (1e9, 1 - 2e-8)]
    cases = [*small, (100, 0.5), (300, 0.8), (1e4, 0.01), (1e15, 6e-14), (1e6, 0.3), (1e10, 0.6), (1e15, 0.5)]
    certain = [(0, 0.3), (0, 1), (9, 0), (9, 1), (1e12, 1)]
    invalid = [(-1, 0.5), (2.5, 0.5), (np.inf, 0.5), (np.nan, 0.5), (3, -0.1), (3, 1.1), (3, np.nan), (0, np.nan)]
    draws = iter(drawn(binomial, cases + certain + invalid))
    for count, chance in cases:
        assert_counts_follow(stats.binom(int(count), chance), next(draws))
    assert all((next(draws) == count * chance).all() for count, chance in certain)
    assert np.isnan(list(draws)).all()


def test_gamma_draws_from_tiny_to_huge_shapes():
    shapes = [0.02, 0.6, 1, 3.3, 1e4]
    *draws, huge, negative, undefined = drawn(standard_gamma, [[x] for x in [*shapes, 1e16, -1, np.nan]])
    for shape, values in zip(shapes, draws, strict=True):
        assert_uniform(stats.gamma(shape).cdf(values))
    assert_uniform(stats.norm(1e16, 1e8).cdf(huge))
    assert np.isnan([negative, undefined]).all()


def test_a_gamma_draw_has_the_derivative_of_its_quantile():
    shapes = np.array([0.3, 2.0, 40.0])
    values, slopes = jax.jit(
        lambda x: jax.jvp(lambda x: draw(dist.Gamma(x, 2.0), jax.random.key(0)), [x], [0 * x + 1])
    )(shapes)
    up, down = (stats.gamma.ppf(stats.gamma.cdf(2 * values, shapes), shapes + step) / 2 for step in (1e-5, -1e-5))
    np.testing.assert_allclose(slopes, (up - down) / 2e-5, 1e-6)


def test_competing_risks_have_the_joint_law_of_a_multinomial():
    hazards = np.array([0.4, 0, 0.9, 0.2])
    chances = -np.expm1(-hazards.sum()) * hazards / hazards.sum()
    cases = [(4, hazards), (1e9, hazards), (5, 0 * hazards), (5, hazards - 0.1), (5, 1e3 * hazards)]
    few, many, none, negative, everyone = drawn(competing_risks, cases)
    outcomes = np.array([(a, 0, b, c) for a, b, c in itertools.product(range(5), repeat=3) if a + b + c <= 4])
    seen = (few.T[:, None] == outcomes).all(-1).sum(0)
    expected = stats.multinomial(4, [*chances, 1 - chances.sum()]).pmf(np.c_[outcomes, 4 - outcomes.sum(1)])
    assert stats.chisquare(seen, COUNT * expected).pvalue > LEAST_P_VALUE
    for ways in ([0], [2], [3], [0, 3]):
        assert_counts_follow(stats.binom(10**9, chances[ways].sum()), many[ways].sum(0))
    assert not none.any() and np.isnan(negative).all() and (everyone.sum(0) == 5).all()
    assert_counts_follow(stats.binom(70, -np.expm1(-0.5)), drawn(competing_risks, [(70, [0.5])])[0, 0])


def test_entries_of_an_array_are_independent_draws_on_xla_too():
    def draws(key):
        laws = [
            dist.Binomial(jnp.array([[12], [900]]), 0.25).expand((2, 20_000)),
            dist.Multinomial(10**9, jnp.array([0.2, 0.8])).expand((20_000,)),
            dist.NegativeBinomialProbs(2.5, 0.96).expand((20_000,)).to_event(1),
        ]
        return [draw(law, key) for law in laws] + [multinomial(key, 3, jnp.zeros(2))]

    binomials, shared_out, overdispersed, nowhere = jax.jit(draws)(jax.random.PRNGKey(1))
    for count, values in zip((12, 900), binomials.reshape(2, -1), strict=True):
        assert_counts_follow(stats.binom(count, 0.25), values)
    assert abs(np.corrcoef(binomials[1:20_000], binomials[:19_999])[0, 1]) < 0.03
    assert_counts_follow(stats.binom(10**9, 0.8), shared_out[1::2])
    assert_counts_follow(stats.nbinom(2.5, 0.04), overdispersed)
    assert np.isnan(nowhere).all()


def test_keys_that_are_folded_from_one_are_independent():
    def first_draws(i, j):
        return uniform(seed_of(fold_in(fold_in(jax.random.key(0), i), j)), 0)

    grid = np.asarray(jax.jit(jnp.vectorize(first_draws))(np.arange(400)[:, None], np.arange(400)))
    assert len(np.unique(grid)) == grid.size
    for a, b in ((grid[::2], grid[1::2]), (grid[:, ::2], grid[:, 1::2])):
        assert stats.chisquare(np.histogram2d(a.ravel(), b.ravel(), 20)[0].ravel()).pvalue > LEAST_P_VALUE
