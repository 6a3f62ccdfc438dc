import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC
from numpyro.infer.gibbs import DiscreteGibbs, Gibbs
from scipy import stats

import dynx as dsx
from tests.helpers import KEY, close


@dsx.Filter(dsx.PFConfig(2))
def model():
    """Two particles, so that the noise matters: with noise of its own, the other block would be far off."""
    scale = numpyro.sample("scale", dist.Uniform(0.5, 1.5))
    shifted = numpyro.sample("shifted", dist.Bernoulli(0.5))
    dynamics = dsx.DynamicalModel(
        dist.Laplace(2.0 * shifted, 1.0), lambda x, u, t, t_next: dist.Normal(x), lambda x, u, t: dist.Cauchy(x, scale)
    )
    dsx.sample("f", dynamics, obs_times=[0], obs_values=[1.8])


def test_pmmh_as_a_block_of_gibbs_is_exact():
    kernel = Gibbs([(dsx.PMMH(model, adapt_particles=False), ["scale"]), (DiscreteGibbs(model), ["shifted"])])
    mcmc = MCMC(kernel, num_warmup=500, num_samples=40_000, progress_bar=False)
    mcmc.run(KEY)
    x, scales = np.linspace(-12, 14, 2601)[:, None, None], np.linspace(0.505, 1.495, 100)[:, None]
    weights = (stats.laplace.pdf(x, [0, 2]) * stats.cauchy.pdf(1.8, x, scales)).sum(0)
    weights /= weights.sum()
    draws = pickle.loads(pickle.dumps(mcmc)).get_samples()
    close([draws["shifted"].mean(), draws["scale"].mean()], [weights[:, 1].sum(), (weights * scales).sum()], 0.015)
