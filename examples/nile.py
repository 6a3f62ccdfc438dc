"""Does the Nile's level wander, or return? Two models compared, and a forecast. Data: Cobb (1978)."""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import statsmodels.api as sm
from numpyro.infer import MCMC, NUTS

import dynx as dsx

DRAWS, FUTURE = 200 if "--quick" in sys.argv else 1000, np.arange(1971, 1991)
flow = sm.datasets.nile.load_pandas().data.set_index("year")["volume"]


@dsx.Filter()
def model(flow, wanders, predict_times=None):
    noise, scale = (numpyro.sample(name, dist.HalfNormal(200.0)) for name in ("noise", "scale"))
    if wanders:
        level = dsx.Level(scale)
    else:
        level = dsx.Matern(
            0.5,
            numpyro.sample("years", dist.LogNormal(2.0, 1.0)),
            scale,
            mean=numpyro.sample("mean", dist.Normal(900, 200)),
        )
    return dsx.sample("nile", dsx.structural({"level": level}, noise), obs_values=flow, predict_times=predict_times)


fits, scores = {}, {}
for name, wanders in [("wanders", True), ("returns", False)]:
    mcmc = MCMC(NUTS(model), num_warmup=DRAWS, num_samples=DRAWS)

    def refit(years, mcmc=mcmc, wanders=wanders):
        mcmc.run(jax.random.key(0), flow.where(np.arange(len(flow)) < years), wanders)
        return dsx.to_arviz(mcmc, model, flow, wanders, FUTURE)

    fits[name] = refit(len(flow))
    scores[name] = dsx.leave_future_out(fits[name], start=90 if "--quick" in sys.argv else 50, refit=refit)
print(dsx.compare(scores).round(2))

# At fixed variances the forecast has a closed form: the last level, with a variance that grows each year.
result = numpyro.handlers.substitute(model, {"noise": 15099**0.5, "scale": 1469.1**0.5})(flow, True, FUTURE)
forecast, last = result.predicted_observations, result.filtered
np.testing.assert_allclose(forecast.mean, last.mean[-1, 0], rtol=1e-6)
np.testing.assert_allclose(forecast.std[:, 0] ** 2, last.cov[-1, 0, 0] + 1469.1 * (FUTURE - 1970) + 15099, rtol=1e-6)

axes = plt.subplots(2, sharex=True, sharey=True, figsize=(9, 6), layout="constrained")[1]
for ax, (name, idata) in zip(axes, fits.items(), strict=True):
    dsx.plot.forecast(idata, ax=ax).set(title=f"The level {name}", xlabel="")
plt.savefig("nile.png")
