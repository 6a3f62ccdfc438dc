"""The contact rate of COVID-19 in Germany, from an SIRD model, by NUTS and by SVI.

    python examples/covid_contact_rate.py [CSV]

The CSV has the columns date, confirmed, recovered and deaths, as cumulative counts.
Data: Johns Hopkins University CSSE (Dong, Du and Gardner 2020), CC BY 4.0.

As in Schmidt, Krämer and Hennig (2021), people recover at 0.06 and die at 0.002 a day, reported cases
are all cases, and the contact rate is the sigmoid of a Matérn process. The three counts are log-normal
about the states. A fixed death rate fits poorly, which the deaths' noise level takes up.
"""

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from _covid_data import read_arguments
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoMultivariateNormal

import dynx as dsx

numpyro.set_host_device_count(2)  # one core for each chain

POPULATION, RECOVERY, DEATH = 83_783_945, 0.06, 0.002


def drift(x, u, t, contact_rate):
    infected, recovered, dead = jnp.exp(x)
    susceptible_share = 1 - (infected + recovered + dead) / POPULATION
    return jnp.array(
        [contact_rate * susceptible_share - RECOVERY - DEATH, RECOVERY * infected / recovered, DEATH * infected / dead]
    )


@dsx.ODEFilter()
def model(log_counts):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(np.log(50), 0.7))
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 0.5))
    noise = numpyro.sample("noise", dist.LogNormal(np.log(0.1), 1.0).expand([3]).to_event())
    rate = dsx.Matern(1.5, lengthscale, scale, mean=np.log(0.1 / 0.9), link=jax.nn.sigmoid)
    dynamics = dsx.DynamicalModel(
        initial_condition=dist.Normal(log_counts.bfill().iloc[0].to_numpy(), 0.1),
        state_evolution=dsx.ContinuousTimeStateEvolution(drift, latent_forces={"contact_rate": rate}),
        observation_model=lambda x, u, t: dist.Normal(x, noise),
    )
    dsx.sample("covid", dynamics, obs_values=log_counts)


counts, is_quick = read_arguments(__doc__, "2020-03-26", "2021-07-31")
counts = counts.assign(confirmed=counts.eval("confirmed - recovered - deaths")).rename(
    columns={"confirmed": "infected"}
)
log_counts = np.log(counts[counts > 0]).add_prefix("log ")

draws, keys = 100 if is_quick else 1000, jax.random.split(jax.random.key(0), 3)
# A random start can end in a second mode, 100 lower in log density, which trusts the infected count most.
start = init_to_value(values=dsx.fit(model, log_counts, correct=False).params)
guide = AutoMultivariateNormal(model, init_loc_fn=start)
fitted = SVI(model, guide, numpyro.optim.Adam(lambda i: 0.1 / (1 + i / 50)), Trace_ELBO()).run(
    keys[0], 300 + draws, log_counts
)
mcmc = MCMC(NUTS(model, init_strategy=start), num_warmup=draws // 2, num_samples=draws, num_chains=2)
mcmc.run(keys[1], log_counts)

by_svi = guide.sample_posterior(keys[2], fitted.params, sample_shape=(draws,))
# The filter is biased here by about half a standard deviation, and correcting that takes longer than a quick run.
fits = {
    name: dsx.to_arviz(source, model, log_counts, correct=not is_quick)
    for name, source in {"NUTS": mcmc, "SVI": by_svi}.items()
}
figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(9, 6), layout="constrained")
dsx.plot.forecast(fits["NUTS"], ax=top, names="log infected").set(title="COVID-19 in Germany")
monthly = {}
for name, idata in fits.items():
    print(name, az.summary(idata, kind="all" if name == "NUTS" else "stats"), sep="\n")
    dsx.plot.forces(idata, ax=bottom, label=name).set(ylabel="contact rate, per day")
    monthly[name] = idata["states"]["covid_contact_rate"].mean(["chain", "draw"]).to_pandas().resample("MS").mean()
print("Contact rate by month", pd.DataFrame(monthly).round(3), sep="\n")
figure.savefig("covid_contact_rate.png")
