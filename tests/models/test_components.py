import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import dynx as dsx
from tests.helpers import close, ode_model, run

RNG = np.random.default_rng(0)
TIMES, Y = np.sort(RNG.uniform(0, 10, 15)), RNG.normal(size=15)
APART, EARLIER = abs(TIMES - TIMES[:, None]), np.minimum.outer(TIMES, TIMES) - TIMES[0]
R3, R5, WEIGHTS = (
    3**0.5 * APART / 2,
    5**0.5 * APART / 2,
    np.exp(-np.array([0.5, 2])) / np.exp(-np.array([0.5, 2])).sum(),
)
PERIODIC = WEIGHTS[0] * np.cos(2 * np.pi * APART / 3) + WEIGHTS[1] * np.cos(4 * np.pi * APART / 3)
PRIORS = {
    "Matérn 1/2": (dsx.Matern(0.5, 2.0, 1.5), 2.25 * np.exp(-APART / 2)),
    "Matérn 3/2": (dsx.Matern(1.5, 2.0, 1.5), 2.25 * (1 + R3) * np.exp(-R3)),
    "Matérn 5/2": (dsx.Matern(2.5, 2.0, 1.5), 2.25 * (1 + R5 + R5**2 / 3) * np.exp(-R5)),
    "sum": (
        dsx.IntegratedWiener(1, 0.5) + dsx.Periodic(3.0, 1.0, harmonics=2, decay=4.0),
        0.25 * (EARLIER**3 / 3 + APART * EARLIER**2 / 2) + PERIODIC * np.exp(-APART / 4),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_is_the_dense_gaussian_process(name):
    prior, kernel = PRIORS[name]
    result, total = run(dsx.structural({"f": prior}, noise_scale=0.3), Y, times=TIMES), kernel + 0.09 * np.eye(15)
    close(result.log_likelihood, stats.multivariate_normal.logpdf(Y, cov=total))
    close(result.components["f"].mean, kernel @ np.linalg.solve(total, Y))
    close(result.components["f"].std ** 2, np.diag(kernel - kernel @ np.linalg.solve(total, kernel)))


def test_the_solver_follows_sums_of_priors_and_several_forces():
    forces = {
        "a": dsx.IntegratedWiener(1, 0.2, mean=1.0) + dsx.Periodic(3.0, 1.0, harmonics=1),
        "b": dsx.Matern(0.5, 1.0, 1.0, link=lambda b: -2 * b),
    }
    dynamics = ode_model(np.zeros(1), lambda x, u, t, a, b: a + b - x, latent_forces=forces)
    solved, exact = (run(dynamics, Y, handler, times=TIMES) for handler in (dsx.ODEFilter(3), dsx.Filter()))
    assert abs(solved.log_likelihood - exact.log_likelihood) < 0.01
    close(
        exact.forces["b"].quantile([0.5, 0.9]),
        exact.forces["b"].mean + np.outer([0, stats.norm.ppf(0.9)], exact.forces["b"].std),
    )


def test_components_match_statsmodels():
    x, y = RNG.normal(size=40), RNG.normal(size=40).cumsum()
    y[7] = np.nan
    oracle = sm.tsa.UnobservedComponents(
        y,
        "lltrend",
        seasonal=3,
        freq_seasonal=[{"period": 7.5, "harmonics": 1}],
        autoregressive=2,
        exog=x,
        mle_regression=False,
        use_exact_diffuse=True,
    ).smooth([0.25, 0.04, 0.01, 0.09, 0.01, 0.16, 0.5, -0.2])
    parts = {
        "ar": dsx.Autoregression([0.5, -0.2], 0.4),
        "trend": dsx.Trend(0.2, 0.1),
        "seasons": dsx.Seasonal(3, 0.3),
        "wave": dsx.Seasonal(7.5, 0.1, harmonics=1),
        "x": dsx.Regression(),
    }
    result = run(dsx.structural(parts, noise_scale=0.5), y, ctrl_values=x)
    close(result.log_likelihood, oracle.llf_obs.sum(), 1e-7)
    expected = {
        "ar": oracle.autoregressive,
        "trend": oracle.level,
        "seasons": oracle.seasonal,
        "wave": oracle.freq_seasonal[0],
    }
    for name, share in expected.items():
        close(result.components[name].mean, share["smoothed"], 1e-6)
    close(result.components["x"].mean, oracle.regression_coefficients["smoothed"][0] * x, 1e-6)


def test_a_cycle_and_a_process_in_steps_with_a_gap():
    times = np.array([0, 1, 2, 6, 7])
    apart = abs(times - times[:, None])
    kernel = 0.25 / 0.36 * 0.8**apart * np.cos(2 * np.pi * apart / 5) + np.exp(-apart / 2) + 0.09 * np.eye(5)
    dynamics = dsx.structural({"cycle": dsx.Cycle(5, 0.5, 0.8), "f": dsx.Matern(0.5, 2.0, 1.0, mean=3.0)}, 0.3, dt=1)
    close(
        run(dynamics, Y[:5], times=times).log_likelihood, stats.multivariate_normal.logpdf(Y[:5], np.full(5, 3), kernel)
    )


def test_models_and_handlers_print_briefly():
    for value in (
        dsx.LTI_discrete(np.eye(9), 1, np.eye(9), 1),
        dsx.LTI_continuous(-1, 1, 1, 1),
        dsx.Filter(dsx.PFConfig()),
    ):
        assert len(repr(value)) < 300
        assert "0x" not in repr(value)
