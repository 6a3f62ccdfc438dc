"""Recessions as a hidden regime in US growth, by expectation maximization. Data: statsmodels' `macrodata`."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import statsmodels.api as sm

import dynx as dsx

gdp = sm.datasets.macrodata.load_pandas().data["realgdp"]
growth = (100 * np.log(gdp).diff()).set_axis(pd.period_range("1959Q1", periods=len(gdp), freq="Q"))

guess = dsx.HMM([[0.75, 0.25], [0.1, 0.9]], dist.Normal(jnp.array([-0.4, 1.0]), 0.75), initial_probs=[0.5, 0.5])
fitted = dsx.em(guess, obs_values=growth, estimate=["transition_matrix", "loc"])
print(
    f"Mean growth {fitted.params['loc'].round(2)}, transitions {fitted.params['transition_matrix'].round(2).tolist()}"
)
with dsx.Smoother():
    result = dsx.condition(fitted.dynamics, obs_values=growth)

top, bottom = plt.subplots(2, sharex=True, figsize=(9, 5), layout="constrained")[1]
top.plot(result.smoothed.dates, growth, color="0.15", linewidth=1)
top.fill_between(
    result.smoothed.dates, 0, 1, result.map_path == 0, step="mid", alpha=0.25, transform=top.get_xaxis_transform()
)
top.set(title="US real GDP, with the low regime on the most probable path shaded", ylabel="growth in the quarter, %")
dsx.plot.states(result, ax=bottom, names="P(0)").set(ylabel="chance of the low regime")
plt.savefig("regimes.png")
