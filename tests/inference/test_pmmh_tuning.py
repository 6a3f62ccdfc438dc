"""`PMMH` chooses its particles, and `to_arviz` draws paths from those that it accepted."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from numpyro.infer.gibbs import Gibbs
from scipy import stats

import dynx as dsx
from tests.helpers import KEY, close, disguised

Y = np.array([3.0, 2.0, -1.5])


def model(predict_times=None):
    """Sharp sensors that look nonlinear, so that few blind particles are far from the states."""
    level, shift = numpyro.sample("level", dist.Normal()), numpyro.sample("shift", dist.Normal())
    dynamics = dsx.DynamicalModel(
        dist.Normal(level, 1.0),
        lambda x, u, t, t_next: dist.Normal(0.5 * x, 1.0),
        lambda x, u, t: dist.Normal(disguised(x) + shift, 0.8),
    )
    dsx.sample("f", dynamics, obs_times=np.arange(3), obs_values=Y, predict_times=predict_times)


def posterior():
    """The means and standard deviations of the level, the shift and the three states."""
    loading = np.eye(5)
    loading[2] += loading[0]
    loading[3] += 0.5 * loading[2]
    loading[4] += 0.5 * loading[3]
    prior, sensors = loading @ loading.T, np.hstack([np.zeros((3, 1)), np.ones((3, 1)), np.eye(3)])
    gain = prior @ sensors.T @ np.linalg.inv(sensors @ prior @ sensors.T + 0.64 * np.eye(3))
    return gain @ Y, np.sqrt(np.diag(prior - gain @ sensors @ prior))


def check_parameters(mcmc):
    draws = np.column_stack([mcmc.get_samples()[name] for name in ("level", "shift")])
    close([draws.mean(0), draws.std(0)], np.array(posterior())[:, :2], 0.06)


def test_spare_particles_are_dropped_even_while_the_chain_is_traced():
    kernel = dsx.PMMH(dsx.Filter(dsx.PFConfig(800))(model))
    jax.eval_shape(lambda key: kernel.init(key, 400, None, (), {}), KEY)
    assert kernel.n_particles == {"f": 100}


def test_particles_are_added_for_all_chains():
    kernel = dsx.PMMH(dsx.Filter(dsx.PFConfig(2))(model))
    mcmc = MCMC(kernel, num_warmup=600, num_samples=8000, num_chains=2, chain_method="vectorized", progress_bar=False)
    mcmc.run(KEY)
    assert 8 <= kernel.n_particles["f"] <= 100 and kernel.log_likelihood_sd < 1.5
    check_parameters(mcmc)
    widths = np.sqrt(np.diagonal(mcmc.last_state.proposal_cov, axis1=1, axis2=2)) / posterior()[1][:2]
    assert ((widths > 0.8) & (widths < 2.7)).all()


def test_two_tuned_blocks_of_gibbs_are_exact():
    handled = dsx.Filter(dsx.PFConfig(2))(model)
    kernel = Gibbs([(dsx.PMMH(handled), ["level"]), (dsx.PMMH(handled), ["shift"])])
    mcmc = MCMC(kernel, num_warmup=600, num_samples=16_000, progress_bar=False)
    mcmc.run(KEY)
    assert all(block.n_particles["f"] > 2 for block, _ in kernel.blocks)
    check_parameters(mcmc)


@pytest.mark.parametrize("x64", [False])
def test_paths_are_exact_with_few_particles(x64):
    """With fresh filters of this size, the states' means would be off by 0.4."""
    handled = dsx.Filter(dsx.PFConfig(6))(model)
    mcmc = MCMC(
        dsx.PMMH(handled, adapt_particles=False), num_warmup=1000, num_samples=100_000, thinning=5, progress_bar=False
    )
    mcmc.run(KEY)
    idata = dsx.to_arviz(mcmc, handled, [4])
    states = idata.states.f_states.values[0, :, :, 0]
    np.testing.assert_allclose([states.mean(0), states.std(0)], np.array(posterior())[:, 2:], atol=0.1)
    # The terms are those of the very filters that were accepted.
    priors = sum(stats.norm.logpdf(draws) for draws in mcmc.get_samples().values())
    close(idata.log_likelihood.f.values[0].sum(1) + priors, idata.sample_stats.lp[0], 1e-5)
    assert (idata.sample_stats.n_particles == 6).all()


def test_the_proposal_is_learned_after_a_long_way():
    scales = np.array([0.001, 0.003, 0.01, 0.001])

    def narrow():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(0.0, 10.0).expand([4])), scales), obs=20.0)

    mcmc = MCMC(dsx.PMMH(narrow), num_warmup=1500, num_samples=1, progress_bar=False)
    mcmc.run(KEY)
    widths = np.sqrt(np.diag(mcmc.last_state.proposal_cov)) / scales
    assert ((widths > 0.6) & (widths < 2.5)).all()
