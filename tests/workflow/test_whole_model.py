"""`fit` and `to_arviz` see a model as NumPyro's own tools do."""

import time

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.example_libraries import stax
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import log_likelihood
from numpyro.infer.util import log_density
from scipy import stats

import dynx as dsx
from dynx.workflow import progress
from tests.helpers import close

Y = np.random.default_rng(0).normal(size=(4, 3, 1)) + np.arange(4)[:, None, None]
KEPT = np.array([True, False, True, True])


def around(level):
    """The data are independent N(level, 1)."""
    return dsx.LTI_discrete(1, 0, 1, 1, initial_mean=level, initial_cov=0)


@dsx.Smoother()
def panel(subsample_size=None):
    level = numpyro.sample("level", dist.Normal())
    with numpyro.plate("unit", 4, subsample_size) as units, handlers.mask(mask=jnp.array(KEPT)[units]):
        with handlers.scale(scale=2.0):
            dsx.sample("f", around(level), obs_times=range(3), obs_values=Y)
        numpyro.sample("extra", dist.Normal(level), obs=jnp.arange(4.0)[units])


def test_fit_uses_all_the_data_with_masks_and_scales():
    estimate, precision = dsx.fit(panel, 2), 1 + 2 * 9 + 3
    close(estimate.params["level"], (2 * Y[KEPT].sum() + np.arange(4)[KEPT].sum()) / precision, 1e-6)
    close(estimate.standard_errors["level"], precision**-0.5, 1e-6)
    with pytest.raises(ValueError, match=r"init_values names \['levle'\]"):
        dsx.fit(panel, init_values={"levle": 0.0})


def test_to_arviz_with_a_scope_a_subsample_a_mask_and_another_site(tmp_path):
    levels = np.linspace(0, 1, 101)
    idata = dsx.to_arviz({"a/level": levels}, handlers.scope(panel, "a"), 2)
    idata.to_netcdf(str(tmp_path / "run.nc"))
    assert list(idata["posterior"].data_vars) == ["a.level"]
    terms = stats.norm.logpdf(Y[..., 0], levels[:, None, None]) * KEPT[:, None]
    close(idata["log_likelihood"]["a.f"][0], terms)
    close(idata["log_likelihood"]["a.extra"][0], stats.norm.logpdf(np.arange(4), levels[:, None]) * KEPT)
    close(log_likelihood(panel, {"level": levels[:1]})["f"], terms[:1].sum(-1))
    close(idata["observed_data"]["a.f"], Y[..., 0])
    close(idata["observed_data"]["a.extra"], np.arange(4))
    close((idata["posterior_predictive"]["a.extra"][0] - levels[:, None]).std(), 1, 0.15)
    assert dsx.one_step_ahead(idata).elpd == dsx.one_step_ahead(idata, site="a/f").elpd
    close(dsx.plot.forecast(idata, series=2).lines[-1].get_ydata(), Y[2, :, 0])
    plt.close("all")


def test_a_mask_along_time_is_refused():
    with pytest.raises(ValueError, match=r"whole series.*NaN"), dsx.Filter(), handlers.mask(mask=KEPT[:3]):
        dsx.sample("f", around(0.0), obs_times=range(3), obs_values=Y[0])


@pytest.mark.parametrize("x64", [False])
def test_nested_parameters_and_one_that_the_state_indexes(x64):
    y = np.array([1.0, 5, 3, 7])

    @dsx.Filter()
    def model():
        nested = numpyro.param("p", {"means": jnp.zeros(2)})
        layer = numpyro.module("net", stax.Dense(1), (1,))
        numpyro.sample("line", dist.Normal(layer(jnp.array([[0.0], [1.0]]))[:, 0]), obs=jnp.array([1.0, 3.0]))
        alternating = dsx.DynamicalModel(
            dist.Categorical(jnp.array([1.0, 0.0])),
            lambda x, u, t, t_next: dist.Categorical(jnp.eye(2)[1 - x]),
            lambda x, u, t: dist.Normal(nested["means"][x]),
        )
        return dsx.sample("f", alternating, obs_times=range(4), obs_values=y)

    estimate = dsx.fit(model)
    close(estimate.to_frame().loc[["p.means[1]", "net$params.0[0, 0]"]], [[6, 0.5**0.5], [2, 2**0.5]], 1e-5)
    close(log_density(model, (), {}, estimate.params)[0], estimate.log_likelihood, 1e-6)
    idata = dsx.to_arviz(jax.tree.map(lambda leaf: np.asarray(leaf)[None], estimate.params), model)
    close(idata["log_likelihood"]["f"][0, 0], stats.norm.logpdf(y, [2, 6, 2, 6]), 1e-5)


@pytest.mark.parametrize("x64", [False])
def test_a_site_inside_numpyros_scan(x64):
    @dsx.Filter()
    def model():
        level = numpyro.sample("level", dist.Normal())

        def step(shift, y):
            dsx.sample("f", around(level + shift), obs_times=range(3), obs_values=y)
            return shift + 1, None

        scan(step, 0.0, jnp.asarray(Y))

    errors = Y[..., 0] - np.arange(4)[:, None] - 0.5
    value, slope = jax.value_and_grad(lambda level: log_density(model, (), {}, {"level": level})[0])(0.5)
    close([value, slope], [stats.norm.logpdf([*errors.flat, 0.5]).sum(), errors.sum() - 0.5], 1e-5)
    idata = dsx.to_arviz({"level": [0.5]}, model)
    close(idata["log_likelihood"]["f"][0, 0], stats.norm.logpdf(errors), 1e-5)
    noise = (idata["posterior_predictive"]["f"][0, 0] - idata["states"]["f_states"][0, 0, ..., 0]).values
    assert np.ptp(noise, axis=0).min() > 0.01, "each step draws noise of its own"


def test_a_file_saved_by_the_first_version(data_file):
    idata = az.from_netcdf(str(data_file("saved_by_fadf15d.nc")))
    close(idata["posterior"]["scale"].mean(), 0.514839, 1e-6)
    assert round(dsx.one_step_ahead(idata).elpd, 2) == -3.90
    for plot in (dsx.plot.states, dsx.plot.forces, dsx.plot.forecast):
        assert all(np.isfinite(ax.lines[0].get_ydata()).all() and ax.collections for ax in np.ravel(plot(idata)))
    plt.close("all")


def test_only_a_long_call_shows_progress(capsys, monkeypatch):
    def model():
        time.sleep(0.1)
        numpyro.sample("y", dist.Normal(numpyro.param("level", 0.0)), obs=1.0)

    for seconds, show, is_shown in [(1e6, True, False), (0.01, False, False), (0.01, True, True)]:
        monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
        dsx.fit(model, progress_bar=show)
        assert ("evaluations" in capsys.readouterr().err) == is_shown
