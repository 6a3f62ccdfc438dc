import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import special, stats

import dynx as dsx
from tests.helpers import KEY, ar1_model, close, differences, disguised, run
from tests.oracles.dense import dense, kalman
from tests.oracles.grids import grid_filter

Y = np.array([0.3, 1.2, np.nan, 1.9, 0.4, -0.6, -0.2, 0.9])


@pytest.mark.parametrize("config", [dsx.PFConfig(20_000), dsx.EnKFConfig(20_000)], ids=["PF", "EnKF"])
def test_convergence_to_the_dense_answer(config):
    def build(p):
        return ar1_model(lambda x, u, t: dist.Normal(disguised(x), p[2]), p[0], p[1])

    def oracle(p):
        return dense(0, 1, (p[0], 0, p[1] ** 2), (1, 0, p[2] ** 2), Y)

    p = np.array([0.8, 0.6, 0.5])
    # Each series of a panel has noise of its own, so these are sixteen independent estimates.
    replicates = jax.value_and_grad(lambda p: run(dsx.batched(build, p=p), Y, config).log_likelihood.mean())
    value, gradients = replicates(np.tile(p, (16, 1)))
    assert abs(value - oracle(p).log_likelihood) < 0.02
    close(gradients.sum(0), differences(lambda p: oracle(p).log_likelihood, p), 0.1)
    result = run(build(p), Y, config)
    close(result.smoothed.mean, oracle(p).mean, 0.03)
    close(result.joint(1, 3).cross_cov, oracle(p).cov[1, :, 3], 0.01)


def test_particles_with_missing_counts_and_a_transition_that_can_only_be_sampled():
    class OnlyDraws(dist.Distribution):
        def __init__(self, centre):
            self.centre = centre
            super().__init__(jnp.shape(centre))

        def sample(self, key, sample_shape=()):
            return self.centre + 0.3 * jax.random.normal(key, self.shape())

    dynamics = dsx.DynamicalModel(
        dist.Normal(), lambda x, u, t, t_next: OnlyDraws(0.9 * x), lambda x, u, t: dist.Poisson(jnp.exp(x))
    )
    result = run(dynamics, [2, 0, np.nan], dsx.PFConfig(20_000))
    total, means = grid_filter(0.9, 0.3, lambda y, x: stats.poisson.logpmf(y, np.exp(x)), [2, 0, np.nan])
    assert abs(result.log_likelihood - total) < 0.03
    close(result.smoothed.mean[1:, 0], means[1:], 0.03)
    with pytest.raises(ValueError, match="PFConfig"):
        run(dynamics, [2, 0, np.nan])


def test_particles_need_no_jacobian_of_the_transition():
    reverse_only = jax.custom_vjp(jnp.sin)
    reverse_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))

    def log_likelihood(mean):
        move = lambda x, u, t, t_next: dist.Normal(mean(x), 0.5)  # noqa: E731
        dynamics = dsx.DynamicalModel(dist.Normal(), move, lambda x, u, t: dist.Normal(x))
        return run(dynamics, Y, dsx.PFConfig(50)).log_likelihood

    close(log_likelihood(reverse_only), log_likelihood(jnp.sin))


def test_pmmh_is_exact_with_few_particles():
    y = 2 * np.nan_to_num(Y)

    @dsx.Filter(dsx.PFConfig(12))
    def model():
        dynamics = ar1_model(
            lambda x, u, t: dist.Normal(disguised(x), 1.0), q=numpyro.sample("q", dist.LogNormal(0.0, 0.5))
        )
        dsx.sample("y", dynamics, obs_times=np.arange(8), obs_values=y)

    mcmc = MCMC(dsx.PMMH(model, adapt_particles=False), num_warmup=1000, num_samples=30_000, progress_bar=False)
    mcmc.run(KEY)
    logs = np.linspace(-2.5, 2.5, 300)
    weights = special.softmax(
        [kalman(0, 1, (0.9, 0, np.exp(2 * s)), (1, 0, 1), y)[0] + stats.norm.logpdf(s, 0, 0.5) for s in logs]
    )
    draws = np.log(mcmc.get_samples()["q"])
    close([draws.mean(), draws.std()], [weights @ logs, np.sqrt(weights @ logs**2 - (weights @ logs) ** 2)], 0.03)


def test_a_localized_ensemble_tracks_lorenz_96():
    def step(x, u, t, t_next):
        def rate(x):
            return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8

        return dist.Normal(x + 0.05 * rate(x + 0.025 * rate(x + 0.05 / 3 * rate(x))), 0.05)

    dynamics = dsx.DynamicalModel(dist.Normal(jnp.full(40, 2.0), 3.0), step, lambda x, u, t: dist.Normal(x, 1.0))
    truth = dsx.simulate(dynamics, rng_key=KEY, predict_times=np.arange(300))
    result = run(dynamics, truth.observations[0], dsx.EnKFConfig(20, inflation=1.05, localization=4.0))
    filtered, smoothed = (
        np.sqrt(np.mean((each.mean - truth.states[0])[100:] ** 2)) for each in (result.filtered, result.smoothed)
    )
    assert max(filtered, smoothed) < 0.5


def test_an_ensemble_smaller_than_the_state():
    dynamics = dsx.LTI_discrete(0.9 * np.eye(6), 0.1, np.eye(6), 1.0)
    result = run(dynamics, np.tile(Y[:, None], 6), dsx.EnKFConfig(4), predict_times=[12])
    assert all(np.isfinite(part).all() for part in (result.log_likelihood, result.predicted.mean, result.predicted.std))


class GridFilter(dsx.FilterConfig):
    """A filter from outside the package, by the documented protocol."""

    points: int = 301

    def grid(self):
        return jnp.linspace(-7, 7, self.points)[:, None]

    def init(self, system, step):
        return jax.nn.softmax(jax.vmap(system.initial_laws(step)[0].log_prob)(self.grid()))

    def predict(self, system, state, step):
        moves = jax.vmap(lambda x: jax.vmap(lambda to: system.transition.log_prob(to, x, step.move))(self.grid()))
        return state @ jax.nn.softmax(moves(self.grid()))

    def update(self, system, state, step):
        joint = state * jnp.exp(
            jax.vmap(lambda x: system.observation.log_prob(step.y, x, step.here, step.seen))(self.grid())
        )
        return joint / joint.sum(), jnp.log(joint.sum())

    def marginal(self, system, state):
        return dsx.Mixture(state, self.grid())


def test_a_users_own_filter():
    ours, exact = (
        run(dsx.LTI_discrete(0.8, 0.5, 1, 1), Y, dsx.Filter(c), predict_times=[10]) for c in (GridFilter(), None)
    )
    assert ours.method == "GridFilter"
    close(ours.log_likelihood, exact.log_likelihood, 1e-6)
    close(ours.predicted_observations.std, exact.predicted_observations.std, 1e-6)
