"""What the later data add: the Nile's level with twenty years missing. Data: Cobb (1978), from statsmodels."""

import matplotlib.pyplot as plt
import statsmodels.api as sm

import dynx as dsx

flow = sm.datasets.nile.load_pandas().data.set_index("year")["volume"]
flow.loc[1921:1940] = None
dynamics = dsx.LTI_discrete(A=1, Q=1469.1, H=1, R=15099, initial_condition=dsx.Diffuse(1), state_names=["level"])
with dsx.Smoother():
    result = dsx.condition(dynamics, obs_values=flow)
print(result)

ax = plt.subplots(figsize=(9, 4), layout="constrained")[1]
dsx.plot.states(result.filtered, ax=ax, label="filtered: data up to each year")
dsx.plot.states(result.smoothed, ax=ax, label="smoothed: all data")
ax.plot(flow, "k.", markersize=4)
ax.set(title="The Nile at Aswan", xlabel="year", ylabel="flow, 10⁸ m³")
plt.savefig("filter_and_smoother.png")
