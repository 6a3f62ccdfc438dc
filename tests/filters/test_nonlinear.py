import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.optimize
from scipy import special, stats

import dynx as dsx
from tests.helpers import KEY, ar1_model, close, differences, run
from tests.oracles.extended import discrete_step, extended_smoother, spread_step
from tests.oracles.grids import grid_filter

SWING = np.sin(np.arange(12) * 0.6 + 1) + 0.1 * np.random.default_rng(0).normal(size=12)


def swing(x, g=2.0, xp=np):
    return x + 0.4 * xp.array([x[1], -g * xp.sin(x[0]) - 0.8 * x[1]])


def pendulum(g=2.0):
    return dsx.DynamicalModel(
        dist.Normal(jnp.array([1.0, 0.0]), 0.3),
        lambda x, u, t, t_next: dist.Normal(swing(x, g, jnp), 0.2),
        lambda x, u, t: dist.Normal(jnp.sinh(x[0]), 0.2),
    )


def test_the_ekf_and_its_smoother_match_numpy():
    def oracle(g):
        step = discrete_step(lambda x: swing(x, g[0]), 0.04 * np.eye(2))
        return extended_smoother(
            np.array([1.0, 0]), 0.09 * np.eye(2), step, lambda x: np.sinh(x[:1]), 0.04, range(12), SWING
        )

    result = run(pendulum(), SWING, dsx.EKFConfig())
    for actual, expected in zip(
        (result.log_likelihood, result.smoothed.mean, result.smoothed.cov), oracle([2.0]), strict=True
    ):
        close(actual, expected)
    close(
        jax.grad(lambda g: run(pendulum(g), SWING, dsx.EKFConfig()).log_likelihood)(2.0),
        differences(lambda g: oracle(g)[0], [2.0])[0],
    )


def test_the_ukf_matches_the_textbook_transform():
    def transform(function, mean, cov, alpha=0.8, beta=2.0, kappa=1.0):
        spread = alpha**2 * (2 + kappa)
        offsets = np.sqrt(spread) * np.linalg.cholesky(cov).T
        points, weights = mean + np.vstack([0 * mean, offsets, -offsets]), np.append(1 - 2 / spread, [0.5 / spread] * 4)
        images = np.array([function(point) for point in points])
        centred, for_cov = images - weights @ images, weights + np.eye(5)[0] * (1 - alpha**2 + beta)
        return weights @ images, for_cov * centred.T @ centred, for_cov * (points - mean).T @ centred

    def oracle(g):
        mean, cov, total = np.array([1.0, 0]), 0.09 * np.eye(2), 0.0
        for value in SWING:
            expected, S, cross = transform(lambda x: np.sinh(x[:1]), mean, cov)
            total += stats.norm.logpdf(value, expected[0], np.sqrt(S[0, 0] + 0.04))
            K = cross / (S + 0.04)
            mean, cov, _ = transform(lambda x: swing(x, g[0]), mean + K @ (value - expected), cov - K @ cross.T)
            cov = cov + 0.04 * np.eye(2)
        return total

    value, gradient = jax.value_and_grad(
        lambda g: run(pendulum(g), SWING, dsx.UKFConfig(0.8, 2.0, 1.0)).log_likelihood
    )(2.0)
    close([value, gradient], [oracle([2.0]), *differences(oracle, [2.0])])


def test_the_iterated_smoother_finds_the_most_probable_path():
    def residuals(flat):
        x = flat.reshape(-1, 2)
        return np.concatenate(
            [(x[0] - [1, 0]) / 0.3, (x[1:] - swing(x[:-1].T).T).ravel() / 0.2, (SWING - np.sinh(x[:, 0])) / 0.2]
        )

    best = scipy.optimize.least_squares(residuals, np.zeros(24), xtol=1e-14, ftol=1e-14, jac="cs").x.reshape(-1, 2)
    close(run(pendulum(), SWING, dsx.IteratedEKFConfig(20)).smoothed.mean, best, 1e-6)
    close(run(pendulum(), SWING, dsx.EKFConfig()).map_path, best, 1e-6)


OBSERVATIONS = {
    "Poisson": (lambda x: dist.Poisson(jnp.exp(x + 1)), lambda y, x: stats.poisson.logpmf(y, np.exp(x + 1))),
    "large counts": (lambda x: dist.Poisson(jnp.exp(x + 7)), lambda y, x: stats.poisson.logpmf(y, np.exp(x + 7))),
    "Bernoulli": (lambda x: dist.Bernoulli(logits=2 * x), lambda y, x: stats.bernoulli.logpmf(y, special.expit(2 * x))),
    "Student-t": (lambda x: dist.StudentT(3.0, x, 0.3), lambda y, x: stats.t.logpdf(y, 3, x, 0.3)),
    "Laplace": (lambda x: dist.Laplace(x, 0.3), lambda y, x: stats.laplace.logpdf(y, x, 0.3)),
    "volatility": (lambda x: dist.Normal(0.0, jnp.exp(x / 2)), lambda y, x: stats.norm.logpdf(y, 0, np.exp(x / 2))),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_data_that_are_not_gaussian_against_a_grid(name):
    law, log_density = OBSERVATIONS[name]
    rng, x = np.random.default_rng(1), [0.5]
    for _ in range(99):
        x.append(0.9 * x[-1] + 0.3 * rng.normal())
    y = np.array(law(np.array(x)).sample(KEY), float)
    y[10] = np.nan
    compiled = jax.jit(
        jax.value_and_grad(lambda a: run(ar1_model(lambda x, u, t: law(x), a), y, dsx.Filter()).log_likelihood)
    )
    value, gradient = compiled(0.9)
    assert abs(value - grid_filter(0.9, 0.3, log_density, y)[0]) < 0.5
    close(
        gradient, differences(lambda a: compiled(float(a[0]))[0], [0.9], 1e-3)[0], 2e-2 if name == "Laplace" else 1e-3
    )


@pytest.mark.parametrize("config", [dsx.QuadratureConfig(), None], ids=["quadrature", "default"])
def test_data_far_sharper_than_the_prediction_are_found(config):
    dynamics = dsx.DynamicalModel(
        dist.Normal(0.0, 1e3), lambda x, u, t, t_next: dist.Normal(x), lambda x, u, t: dist.Laplace(x, 1e-3)
    )
    result = run(dynamics, [12_000.0], dsx.Filter(config))
    assert abs(result.log_likelihood - stats.norm.logpdf(12_000, 0, 1e3)) < 0.02
    close(result.filtered.std / (2**0.5 * 1e-3), [[1]], 0.05)


@pytest.mark.parametrize("size", [2, 4])
def test_many_count_sensors_equal_their_separate_filters(size):
    y, law = np.random.default_rng(0).poisson(3, (10, size)).astype(float), lambda x, u, t: dist.Poisson(jnp.exp(x))
    y[2, 0] = np.nan
    together = run(
        dsx.DynamicalModel(dist.Normal(jnp.zeros(size)), lambda x, u, t, t_next: dist.Normal(0.9 * x, 0.3), law), y
    )
    apart = [run(ar1_model(law), column) for column in y.T]
    close(together.log_likelihood, sum(each.log_likelihood for each in apart), 1e-4)
    close(together.smoothed.mean, np.hstack([each.smoothed.mean for each in apart]), 2e-3)


def test_the_mode_of_a_path_under_counts():
    y = np.array([2.0, 0, 5, 9, 1])

    def energy(x):
        return x[0] ** 2 / 2 + ((x[1:] - 0.9 * x[:-1]) ** 2).sum() / 0.18 - (y * x - np.exp(x)).sum()

    close(
        run(ar1_model(lambda x, u, t: dist.Poisson(jnp.exp(x))), y).map_path[:, 0],
        scipy.optimize.minimize(energy, 0 * y, tol=1e-10).x,
        1e-5,
    )


def test_exchange_rate_volatility(table):
    y = table("gbp_usd_1981_1985.csv")["return_pct"].to_numpy()
    dynamics = dsx.DynamicalModel(
        dsx.Stationary(),
        lambda x, u, t, t_next: dist.Normal(0.974324 * x, 0.169728),
        lambda x, u, t: dist.Normal(0.0, 0.631817 * jnp.exp(x / 2)),
    )
    assert abs(run(dynamics, y - y.mean(), dsx.Filter()).log_likelihood + 918.6542) < 0.5
    repeats = np.broadcast_to((y - y.mean())[:, None], (12, len(y), 1))
    estimates = run(dynamics, repeats, dsx.Filter(dsx.PFConfig(2000)), times=np.arange(len(y))).log_likelihood
    assert 0 < estimates.std() < 0.7
    assert abs(special.logsumexp(estimates) - np.log(12) + 918.6542) < 3 * estimates.std() / 12**0.5


def test_sir_with_a_moving_contact_rate_against_numpy():
    def sir(x, rate, xp):
        return xp.array([-rate * x[0] * x[1], rate * x[0] * x[1] - 0.2 * x[1]])

    times, root = np.array([0, 1, 2, 4, 7, 8, 12, 15, 21.0]), 3**0.5 / 10
    y = np.log([0.01, 0.014, 0.02, 0.04, 0.09, 0.11, 0.2, 0.19, 0.08])
    force = dsx.Matern(1.5, 10.0, 0.3, mean=np.log(0.5), link=jnp.exp)
    dynamics = dsx.DynamicalModel(
        dist.Normal(jnp.array([0.99, 0.01]), 0.002),
        dsx.ContinuousTimeStateEvolution(lambda x, u, t, rate: sir(x, rate, jnp), latent_forces={"rate": force}),
        lambda x, u, t: dist.Normal(jnp.log(x[1]), 0.1),
    )

    def reference(share):
        """The rate is exp(g + share · Var g): the EKF takes link(E g), and the ODE filter E link(g)."""

        def drift(s, cov):
            rate = 0.5 * np.exp(s[2] + share * cov[2, 2])
            return np.append(sir(s, rate, np), [s[3], -(root**2) * s[2] - 2 * root * s[3]])

        step = spread_step(drift, np.diag([0, 0, 0, 4 * root**3 * 0.09]))
        start = np.array([0.99, 0.01, 0, 0]), np.diag([4e-6, 4e-6, 0.09, 0.09 * root**2])
        return extended_smoother(*start, step, lambda s: np.log(s[1:2]), 0.01, times, y, reads_cov=True)

    for handler, share, tolerance in [(dsx.EKFConfig(), 0.0, 1e-6), (dsx.ODEFilter(smooth=True), 0.5, 1e-3)]:
        value, means, covs = reference(share)
        result = run(dynamics, y, handler, times=times)
        close(result.log_likelihood, value, tolerance)
        close(result.smoothed.mean, means[:, :2], tolerance)
        close(result.forces["rate"].mean, 0.5 * np.exp(means[:, 2] + covs[:, 2, 2] / 2), tolerance)
    close(
        result.forces["rate"].quantile(0.9),
        0.5 * np.exp(means[:, 2] + stats.norm.ppf(0.9) * covs[:, 2, 2] ** 0.5),
        1e-3,
    )


def test_moment_equations_with_noise_that_depends_on_the_state():
    def growth(rate):
        evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: rate * x, lambda x, u, t: 0.4 * x[:, None])
        return dsx.DynamicalModel(np.ones(1), evolution, lambda x, u, t: dist.Normal(x, 0.1), t0=0)

    def exact(rate):
        return stats.norm.logpdf(2.0, np.exp(3 * rate[0]), np.sqrt(np.exp(6 * rate[0]) * np.expm1(0.48) + 0.01))

    value, gradient = jax.value_and_grad(lambda r: run(growth(r), [2.0], dsx.UKFConfig(), times=[3]).log_likelihood)(
        0.1
    )
    close([value, gradient], [exact([0.1]), *differences(exact, [0.1])], 1e-6)
    logs = np.log(dsx.simulate(growth(0.1), rng_key=KEY, predict_times=[3], n_simulations=8000).states)
    close([logs.mean(), logs.std()], [3 * (0.1 - 0.08), 0.4 * 3**0.5], 0.025)
