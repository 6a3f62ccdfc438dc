"""Influenza in an English boarding school, 1978: one declaration, fitted exactly and by an approximation.

    python examples/flu.py [CSV]

Data: British Medical Journal (1978), by way of the R package outbreaks. The CSV has the columns date and in_bed.

One of 763 boys is infected on the day before the first count. The boys in bed are taken to be the infectious ones,
with negative binomial noise. The priors are those of Stan's case study (Grinsztajn and others).
"""

import sys

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, init_to_median

import dynx as dsx

URL = (
    "https://raw.githubusercontent.com/elizavetasemenova/prob-epi/dc7c515aabb075bc6b399d1121295afc6b735b5f"
    "/data/influenza_england_1978_school.csv"
)
SOURCE = next((argument for argument in sys.argv[1:] if argument != "--quick"), URL)
DRAWS = 30 if "--quick" in sys.argv else 2000
BOYS = 763

table = pd.read_csv(SOURCE, sep=None, engine="python", encoding="utf-8-sig").dropna(how="all")
table = table.rename(columns=lambda name: name.strip().lower())
if absent := {"date", "in_bed"} - set(table):
    sys.exit(f"{SOURCE} lacks the columns {sorted(absent)}. Put the header on its first line.")
if table.empty:
    sys.exit(f"{SOURCE} has no rows. Put a date and a count on each line below the header.")
dates = pd.to_datetime(table["date"].astype(str).str.strip(), format="ISO8601", errors="coerce")
if dates.isna().any():
    sys.exit(f"{SOURCE} has the date '{table['date'][dates.isna()].iloc[0]}'. Write dates as 1978-01-22.")
in_bed = table.set_index(dates)["in_bed"].sort_index()


def model():
    beta = numpyro.sample("beta", dist.TruncatedNormal(2, 1, low=0))
    gamma = numpyro.sample("gamma", dist.TruncatedNormal(0.4, 0.5, low=0))
    overdispersion = numpyro.sample("overdispersion", dist.Exponential(5))
    numpyro.deterministic("R0", beta / gamma)
    dynamics = dsx.DynamicalModel(
        initial_condition=[BOYS - 1, 1, 0],
        state_evolution=dsx.ReactionStateEvolution(
            changes=[[-1, 1, 0], [0, -1, 1]],
            rates=lambda x, u, t: [beta * x[0] * x[1] / BOYS, gamma * x[1]],
            names=["infection", "recovery"],
        ),
        observation_model=lambda x, u, t: dist.NegativeBinomial2(x[1] + 1e-6, 1 / overdispersion),
        t0=in_bed.index[0] - pd.Timedelta(days=1),
        state_names=["susceptible", "infectious", "recovered"],
    )
    dsx.sample("flu", dynamics, obs_values=in_bed)


exact = dsx.Filter(dsx.PFConfig())(model)
mcmc = MCMC(dsx.PMMH(exact), num_warmup=DRAWS, num_samples=4 * DRAWS)
mcmc.run(jax.random.key(0))
fits = {"jump process, by PMMH": dsx.to_arviz(mcmc, exact)}

approximate = dsx.Filter()(model)
mcmc = MCMC(NUTS(approximate, init_strategy=init_to_median), num_warmup=DRAWS // 2, num_samples=DRAWS)
mcmc.run(jax.random.key(1))
# By default `to_arviz` would correct these draws toward the jump process. They are left as they are, to compare.
fits["linear noise approximation, by NUTS"] = dsx.to_arviz(mcmc, approximate, correct=False)

figure, axes = plt.subplot_mosaic(
    [["fit", "fit", "fit"], ["beta", "gamma", "R0"]], figsize=(9, 6), layout="constrained"
)
for number, (label, idata) in enumerate(fits.items()):
    print(f"{label}\n{az.summary(idata, round_to=3)}")
    dsx.plot.states(idata, ax=axes["fit"], names="infectious", label=label, data=number == 1)
    for name, unit in {"beta": "infection rate, per day", "gamma": "recovery rate, per day", "R0": "R₀"}.items():
        axes[name].hist(np.ravel(idata.posterior[name]), 30, density=True, alpha=0.5)
        axes[name].set(xlabel=unit, yticks=[])
axes["fit"].set(title="Influenza in a boarding school, 1978", ylabel="boys in bed")
figure.savefig("flu.png")
print("Saved flu.png")
