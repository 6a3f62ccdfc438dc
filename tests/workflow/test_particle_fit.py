"""`fit` and `profile` under a particle filter, against the Kalman filter."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import dynx as dsx
from benchmarks.iterated_filtering import LOG_LIKELIHOOD, PUBLISHED, measles
from tests.helpers import unoptimized  # noqa: F401

RANDOM = np.random.default_rng(0)
PANEL = RANDOM.normal(size=(2, 12, 1)) + np.array([3.0, -2.0])[:, None, None]
PANEL[0, 4] = np.nan
DECAY = 6 * 0.8 ** np.arange(12) + RANDOM.normal(size=12)


def dynamics(start, level, noise):
    return dsx.DynamicalModel(
        dist.Normal(start, 0.5),
        lambda x, u, t, t_next: dist.Normal(0.8 * x, 0.4),
        lambda x, u, t: dist.Normal(x + level, noise),
    )


def model():
    """A parameter of the start, one that two sites share, one for each series of a panel, and one of their prior."""
    start, noise = numpyro.sample("start", dist.Normal(0.0, 3.0)), numpyro.sample("noise", dist.LogNormal(1.0, 1.0))
    centre = numpyro.sample("centre", dist.Normal(0.0, 3.0))
    dsx.sample("decay", dynamics(start, 0.0, noise), obs_times=np.arange(12), obs_values=DECAY)
    with numpyro.plate("series", 2):
        levels = numpyro.sample("levels", dist.Normal(centre, 2.0))
        panel = dsx.batched(lambda level: dynamics(0.0, level, noise), level=levels)
        dsx.sample("panel", panel, obs_times=np.arange(12), obs_values=PANEL)


def test_fit_reaches_the_kalman_filters_posterior_mode():
    exact = dsx.fit(dsx.Filter()(model))
    found = dsx.fit(dsx.Filter(dsx.PFConfig(200))(model), n_starts=2, init_values={"levels": [-4.0, 4.0]})
    ours, theirs = found.to_frame(), exact.to_frame()
    assert (abs(ours.estimate - theirs.estimate) < 4 * ours.mcse + 0.01 * theirs.standard_error).all()
    assert (ours.mcse < 0.1 * theirs.standard_error).all()
    np.testing.assert_allclose(ours.standard_error, theirs.standard_error, rtol=0.15)
    assert abs(found.log_likelihood - exact.log_likelihood) < 4 * found.log_likelihood_mcse < 0.3
    assert found.n_particles == {"decay": 200, "panel": 200} and exact.mcse is None


def rounded_model(rounds):
    start, noise = numpyro.sample("start", dist.Normal(0.0, 3.0)), numpyro.sample("noise", dist.LogNormal(1.0, 1.0))
    start = jnp.round(1000 * start) / 1000 if rounds else start
    dsx.sample("decay", dynamics(start, 0.0, noise), obs_times=np.arange(12), obs_values=DECAY)


def test_a_profile_by_particles():
    """It levels off toward zero, and the other parameter has no gradient."""
    exact = dsx.profile(dsx.Filter()(rounded_model), "noise", False)
    found = dsx.profile(dsx.Filter(dsx.PFConfig(200))(rounded_model), "noise", True, n_starts=1)
    width = np.ptp(exact.interval)
    np.testing.assert_allclose([found.estimate, *found.interval], [exact.estimate, *exact.interval], atol=0.04 * width)
    assert found.cutoff > exact.cutoff and found.mcse.all()


def test_measles_in_consett_from_a_far_start(table):
    cases = table("measles_consett_1948.csv").cases.to_numpy()
    handled = dsx.Filter(dsx.PFConfig(500))(measles)
    found = dsx.fit(handled, cases, method="mle", init_values={"beta": 40.0, "rho": 0.6}, n_starts=1)
    assert abs(found.log_likelihood - LOG_LIKELIHOOD) < 0.2
    assert all(abs(found.params[name] - PUBLISHED[name]) < 0.35 * found.standard_errors[name] for name in PUBLISHED)


def test_a_bent_ridge_gets_its_own_standard_error():
    """The data know the sum `a + b²` well, and only its prior knows `b`. A straight line along `b` leaves the ridge."""

    def bent():
        a, b = numpyro.sample("a", dist.Normal(0.0, 10.0)), numpyro.sample("b", dist.Normal(0.0, 1.0))
        dsx.sample(
            "decay",
            dynamics(a + 2 * b**2, 0.0, 0.5),
            obs_times=np.arange(12),
            obs_values=DECAY - DECAY[0] * 0.8 ** np.arange(12),
        )

    exact = dsx.fit(dsx.Filter()(bent)).to_frame().loc["b"]
    found = dsx.fit(dsx.Filter(dsx.PFConfig(200))(bent), n_starts=1).to_frame().loc["b"]
    assert abs(found.estimate - exact.estimate) < 0.25 and abs(found.standard_error / exact.standard_error - 1) < 0.25
