"""The site among NumPyro's handlers and inference methods."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy import special, stats

import dynx as dsx
from dynx.discretizers import Discretizer, euler_maruyama
from dynx.inference.filters import EKFConfig, Filter
from dynx.models import ContinuousTimeStateEvolution, DynamicalModel
from tests.helpers import KEY, close
from tests.oracles.dense import kalman

TIMES = 0.2 * np.arange(15)
VALUES = np.outer(np.exp(-TIMES), [1, 2]) + 0.1 * np.random.default_rng(0).normal(size=(15, 2))


def model(obs_times=None, obs_values=None, **more):
    rate = numpyro.sample("rate", dist.LogNormal(0.0, 1.0))
    dynamics = DynamicalModel(
        control_dim=0,
        initial_condition=dist.MultivariateNormal(jnp.zeros(2), jnp.eye(2)),
        state_evolution=ContinuousTimeStateEvolution(
            drift=lambda x, u, t: -rate * x, diffusion_coefficient=lambda x, u, t: jnp.eye(2, 1)
        ),
        observation_model=lambda x, u, t: dist.MultivariateNormal(x, 0.1**2 * jnp.eye(2)),
    )
    return dsx.sample("f", dynamics, obs_times=obs_times, obs_values=obs_values, **more)


def conditioned():
    with Filter(filter_config=EKFConfig()), Discretizer(discretize=euler_maruyama):
        return model(obs_times=TIMES, obs_values=VALUES)


def oracle(rate):
    move = ((1 - 0.2 * rate) * np.eye(2), 0, np.diag([0.2, 0]))
    return kalman(np.zeros(2), np.eye(2), move, (np.eye(2), 0, 0.01 * np.eye(2)), VALUES)[0]


def posterior_mean_and_sd():
    logs = np.linspace(-1, 1, 200)
    weights = special.softmax([oracle(np.exp(s)) + stats.norm.logpdf(s) for s in logs])
    mean = weights @ np.exp(logs)
    return mean, np.sqrt(weights @ (np.exp(logs) - mean) ** 2)


def density(model, *args, name="rate"):
    return log_density(model, args, {}, {name: 1.0})[0] - stats.lognorm.logpdf(1, 1)


@pytest.mark.parametrize("x64", [False])
@pytest.mark.parametrize("chains", [{}, {"num_chains": 2, "chain_method": "vectorized"}], ids=["one", "vectorized"])
def test_the_first_program(x64, chains):
    close(density(conditioned), oracle(1.0), 1e-6)
    mcmc = MCMC(NUTS(conditioned), num_warmup=500, num_samples=500, progress_bar=False, **chains)
    mcmc.run(KEY)
    mean, sd = posterior_mean_and_sd()
    assert list(mcmc.get_samples()) == ["rate"]
    assert abs(mcmc.get_samples()["rate"].mean() - mean) < 0.25 * sd


@pytest.mark.parametrize("x64", [False])
def test_handlers_around_svi_reach_the_autoguide(x64):
    guide = AutoNormal(model)
    with Filter(), Discretizer():
        fitted = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(4)).run(
            KEY, 1500, TIMES, VALUES, progress_bar=False
        )
    mean, sd = posterior_mean_and_sd()
    assert abs(guide.median(fitted.params)["rate"] - mean) < 0.5 * sd


def test_compiled_code_is_not_reused_under_another_handler():
    compiled = jax.jit(lambda: density(model, TIMES, VALUES))
    mcmc, values, means = MCMC(NUTS(model), num_warmup=150, num_samples=150, progress_bar=False), [], []
    for scheme in (euler_maruyama, dsx.exact_linear):
        with Filter(), Discretizer(scheme):
            values.append(compiled())
            mcmc.run(KEY, TIMES, VALUES)
        means.append(mcmc.get_samples()["rate"].mean())
    close(values, [oracle(1.0), density(Filter()(model), TIMES, VALUES)])
    assert means[1] - means[0] > 0.05


def test_numpyros_handlers():
    close(density(handlers.scope(conditioned, "a"), name="a/rate"), oracle(1.0))
    close(density(handlers.block(conditioned, hide=["f"])), 0)
    prior = stats.lognorm.logpdf(1, 1)
    close(density(handlers.scale(conditioned, 2.0)), 2 * oracle(1.0) + prior)
    close(density(handlers.mask(conditioned, False)), -prior)
    close(density(handlers.condition(Filter()(Discretizer()(model)), {"f": VALUES}), TIMES), oracle(1.0))
    drawn = handlers.trace(handlers.seed(handlers.uncondition(conditioned), 0)).get_trace()["f"]["value"]
    assert drawn.shape == VALUES.shape
    assert not np.allclose(drawn, VALUES)


def test_several_sites_with_their_own_handlers():
    def both():
        for name, handler in [("a", Filter(record=True)), ("b", dsx.Smoother())]:
            with handlers.scope(prefix=name), handler:
                model(TIMES, VALUES)

    trace = handlers.trace(handlers.seed(dsx.Simulator()(both), 0)).get_trace()
    suffixes = {"a": "filtered", "b": "smoothed"}
    assert set(trace) == {
        f"{name}/{site}"
        for name, kind in suffixes.items()
        for site in ("rate", "f", "f_states", "f_observations", f"f_{kind}_states_mean", f"f_{kind}_states_std")
    }


def test_prior_and_posterior_predictive():
    rates, later = {"rate": np.ones(3000)}, np.array([0.5, 3.0, 4.0])
    prior = Predictive(dsx.Simulator()(model), rates)(KEY, TIMES)
    close(prior["f"][:, -1].var(0), [0.5 + 0.5 * np.exp(-5.6) + 0.01, np.exp(-5.6) + 0.01], 0.04)
    close((prior["f"] - prior["f_states"][:, 0]).std(), 0.1, 0.005)

    paths = Predictive(dsx.Simulator()(Filter()(model)), rates)(KEY, TIMES, VALUES, predict_times=later)["f_states"][
        :, 0
    ]
    exact = handlers.substitute(dsx.Smoother()(model), {"rate": 1.0})(TIMES, VALUES, predict_times=later).predicted
    close(paths.mean(0), exact.mean, 0.04)
    close(paths.std(0), exact.std, 0.03)
    close(np.cov(paths[:, 1:, 0].T)[0, 1], np.exp(-1) * exact.cov[1, 0, 0], 0.02)


def test_results_pass_through_jit_and_vmap(x64):
    def result(rate):
        return handlers.substitute(dsx.Smoother(record=False)(model), {"rate": rate})(TIMES + 1.7e9, VALUES)

    many, one = jax.jit(jax.vmap(result))(jnp.array([0.5, 1.0])), result(1.0)
    close(many.smoothed.mean[1], one.smoothed.mean, 1e-6)
    assert "KFConfig" in repr(one)


@pytest.mark.parametrize("x64", [False])
def test_numpy_arrays_that_are_also_used_in_single_precision(x64):
    A = np.array([[0.9, 0.1], [0, 0.8]])

    def total(scale):
        dynamics = DynamicalModel(
            np.zeros(2), lambda x, u, t, t_next: dist.Normal(A @ x + A[0], scale), lambda x, u, t: dist.Normal(x)
        )
        outside = (A * scale).sum() + (VALUES * scale).sum()
        return (
            Filter()(dsx.condition)(dynamics, obs_times=TIMES, obs_values=VALUES).log_likelihood
            + outside
            - (A * scale).sum()
        )

    expected = (
        kalman(np.zeros(2), np.zeros((2, 2)), (A, A[0], np.eye(2)), (np.eye(2), 0, np.eye(2)), VALUES)[0] + VALUES.sum()
    )
    close([jax.jit(total)(1.0), total(jnp.ones(()))], [expected] * 2, 1e-6)
