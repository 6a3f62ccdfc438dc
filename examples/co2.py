"""CO2 at Mauna Loa: trend and season, and a forecast of two held-out years. Data: Keeling and Whorf (2004)."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import statsmodels.api as sm

import dynx as dsx

WEEKS_A_YEAR = 365.25 / 7
co2 = sm.datasets.co2.load_pandas().data["co2"].loc["1980" if "--quick" in sys.argv else None :]
past, held_out = co2.iloc[:-104], co2.iloc[-104:]


@dsx.Smoother(record=False)
def model(predict_times=None):
    noise, level, slope, season = numpyro.sample("scales", dist.LogNormal(np.log([0.3, 0.1, 1e-4, 1e-3]), 2.0))
    parts = {"trend": dsx.Trend(level, slope), "season": dsx.Seasonal(WEEKS_A_YEAR, season, harmonics=3)}
    return dsx.sample("co2", dsx.structural(parts, noise), obs_values=past, predict_times=predict_times)


estimate = dsx.fit(model, init_values={"scales": np.array([0.3, 0.1, 1e-4, 1e-3])})
print(estimate.to_frame())
result = numpyro.handlers.substitute(model, estimate.params)(held_out.index)
forecast = result.predicted_observations
print(
    f"Held out: CRPS {dsx.crps(forecast, held_out).mean():.3f} ppm, log score "
    f"{dsx.log_score(forecast, held_out).mean():.3f}"
)

# statsmodels' exact diffuse start loses accuracy on such slow harmonics, so it gets a wide one here.
season = [{"period": WEEKS_A_YEAR, "harmonics": 3}]
same = sm.tsa.UnobservedComponents(past - past.dropna().iloc[0], "lltrend", freq_seasonal=season, loglikelihood_burn=0)
same.ssm.initialize_approximate_diffuse(1e6)
theirs = same.loglike(estimate.params["scales"] ** 2) + same.k_states / 2 * np.log(1e6)
print(f"Log-likelihood {estimate.log_likelihood:.4f}; statsmodels {theirs:.4f}")

figure = plt.figure(figsize=(10, 8), layout="constrained")
axes = figure.subplot_mosaic("ffff;ttss;rrab", height_ratios=[1.6, 1, 1])
dsx.plot.forecast(result, ax=axes["f"]).plot(held_out, "x", color="C3", markersize=3, label="held out")
axes["f"].set(xlim=(co2.index[-420], co2.index[-1]), ylim=(354, 377), ylabel="CO2, ppm", title="Mauna Loa")
axes["f"].legend(frameon=False, ncols=4)
dsx.plot.forces(result, ax=[axes["t"], axes["s"]], names=["trend", "season"])
dsx.plot.residuals(result, ax=[axes["r"], axes["a"], axes["b"]])
figure.savefig("co2.png")
