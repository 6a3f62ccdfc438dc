"""A nowcast of COVID-19 in Germany on 1 November 2020, and the cases that a cut in contacts would avert.

    python examples/nowcast.py [CSV]

The CSV has the columns date, confirmed, recovered and deaths, as cumulative counts.
Data: Johns Hopkins University CSSE (Dong, Du and Gardner 2020), CC BY 4.0.

The model is SEIR, with a contact rate whose log is a Matérn process. It assumes that
- people become infectious after 3 days on average, and stay so for 5;
- one infection in three is reported, on average 6 days after it becomes infectious, and less often at weekends;
- a fixed share of infections ends in death, on average 18 days after it becomes infectious.
Cases are counted by the day, and deaths by the week. Both are negative binomial.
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
from numpyro.infer import MCMC, NUTS, init_to_median

import dynx as dsx

numpyro.set_host_device_count(2)  # one core for each chain

POPULATION, REPORTED = 83_783_945, 1 / 3
LATENT, INFECTIOUS, TO_REPORT, TO_DEATH = 3.0, 5.0, 6.0, 18.0  # in days
STATES = ["susceptible", "log exposed", "log infectious", "log unreported", "log at risk", "cases", "deaths"]
CUT = 0.4

totals, is_quick = read_arguments(__doc__, "2020-08-02", "2020-11-01")
totals = totals.asfreq("D")
sundays = totals.index.day_of_week == 6
data = pd.DataFrame({"cases": totals["confirmed"].diff(), "deaths": totals["deaths"][sundays].diff()})[1:]
data = data.where(data >= 0)  # a total that falls is a correction, not a count
today = data.index[-1]
days = pd.date_range(totals.index[0], today + pd.Timedelta(days=14))
future = days[days > today]


def controls(cut):
    """The share of contacts that are kept, and the day of the week."""
    return pd.DataFrame({"kept": np.where(days > today, 1 - cut, 1.0), "weekday": days.day_of_week}, days)


@dsx.ODEFilter()
def model(cut=0.0, predict_times=None):
    scale = numpyro.sample("scale", dist.LogNormal(np.log(0.3), 0.5))
    fatality = numpyro.sample("fatality", dist.LogNormal(np.log(0.003), 1.0))
    dispersion = numpyro.sample("dispersion", dist.LogNormal(np.log(30), 1.0).expand([2]).to_event())
    weekday = 7 * jax.nn.softmax(numpyro.sample("weekday", dist.ZeroSumNormal(0.3, (7,))))

    def drift(x, u, t, contact_rate):
        exposed, infectious, unreported, at_risk = jnp.exp(x[1:5])
        infections, onsets = u[0] * contact_rate * x[0] * infectious, exposed / LATENT
        return jnp.array(
            [
                -infections / POPULATION,
                infections / exposed - 1 / LATENT,
                onsets / infectious - 1 / INFECTIOUS,
                onsets / unreported - 1 / TO_REPORT,
                onsets / at_risk - 1 / TO_DEATH,
                REPORTED * unreported / TO_REPORT,
                fatality * at_risk / TO_DEATH,
            ]
        )

    def sensors(x, u, t):
        return {
            "cases": dist.NegativeBinomial2(weekday[u[1].astype(int)] * x[5], dispersion[0]),
            "deaths": dist.NegativeBinomial2(x[6], dispersion[1]),
        }

    # Each stage starts near what a steady flow of the first week's infections would put in it.
    stages = np.log(data["cases"][:7].mean() / REPORTED * np.array([LATENT, INFECTIOUS, TO_REPORT, TO_DEATH]))
    rate = dsx.Matern(1.5, 30.0, scale, mean=np.log(1.2 / INFECTIOUS), link=jnp.exp)
    dynamics = dsx.DynamicalModel(
        initial_condition=dsx.FactoredNormal(np.r_[0.99, stages, 0, 0], np.diag([0, 0.04, 0.04, 0.04, 0.09, 0, 0])),
        state_evolution=dsx.ContinuousTimeStateEvolution(drift, latent_forces={"contact_rate": rate}),
        observation_model=sensors,
        t0=days[0],
        state_names=STATES,
        accumulators={"cases": "cases", "deaths": "deaths"},
        components={"Rt": lambda x, u, t, contact_rate: u[0] * contact_rate * x[0] * INFECTIOUS},
    )
    dsx.sample("covid", dynamics, obs_values=data, ctrl_values=controls(cut), predict_times=predict_times)


draws = 40 if is_quick else 300
mcmc = MCMC(NUTS(model, init_strategy=init_to_median), num_warmup=draws, num_samples=draws, num_chains=2)
mcmc.run(jax.random.key(0))
# The two scenarios share their draws, so they differ by the cut alone.
idata, with_cut = (dsx.to_arviz(mcmc, model, cut, future) for cut in (0.0, CUT))
print(az.summary(idata))
as_now, fewer = (
    fit["predictions"]["covid_states"].sel(covid_state="cases").sum("covid_time") for fit in (idata, with_cut)
)
for label, values in {"Rt today": idata["states"]["covid_Rt"][..., -1], "Cases averted": as_now - fewer}.items():
    print(label, *np.quantile(values, [0.05, 0.5, 0.95]).round(2), "(5%, 50%, 95%)")

figure, axes = plt.subplots(3, sharex=True, figsize=(9, 8), layout="constrained")
dsx.plot.forecast(idata, ax=axes[0], names="cases").set(title="COVID-19 in Germany", ylabel="cases a day", yscale="log")
weekly = idata["posterior_predictive"]["covid"].sel(covid_sensor="deaths", covid_time=data["deaths"].dropna().index)
low, median, high = weekly.quantile([0.025, 0.5, 0.975], ["chain", "draw"])
axes[1].errorbar(weekly["covid_time"], median, [median - low, high - median], fmt="_", label="fit, 95%")
axes[1].plot(data["deaths"], ".", color="0.15", label="data")
axes[1].set(ylabel="deaths a week", yscale="log")
axes[1].legend(frameon=False, loc="upper left")
for label, fit in {f"contacts cut by {CUT:.0%}": with_cut, "contacts as now": idata}.items():
    dsx.plot.forces(fit, ax=axes[2], names="Rt", label=label)
axes[2].axhline(1, color="0.4", linestyle="--", linewidth=1)
figure.savefig("nowcast.png")
