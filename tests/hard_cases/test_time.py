"""Gaps, forecasts, controls and clocks."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import norm

import dynx as dsx
from tests.helpers import KEY, close, disguised, run
from tests.oracles.dense import dense, discretize

Y = np.random.default_rng(0).normal(size=8)
METHODS = [(dsx.KFConfig(), 1e-8), (dsx.EKFConfig(), 1e-8), (dsx.UKFConfig(), 1e-8), (dsx.QuadratureConfig(), 1e-6)]
METHODS += [(dsx.PFConfig(20_000), 0.04), (dsx.EnKFConfig(20_000), 0.04)]


@pytest.mark.parametrize(("config", "tolerance"), METHODS, ids=[type(config).__name__ for config, _ in METHODS])
def test_time_controls_gaps_repeats_and_forecasts_in_every_method(config, tolerance):
    hide = (lambda x: x) if isinstance(config, dsx.KFConfig) else disguised
    dynamics = dsx.DynamicalModel(
        dist.Normal(1.0, 1.0),
        lambda x, u, t, t_next: dist.Normal(hide((0.5 + 0.05 * t) * x) + jnp.sin(t) + u, 0.7),
        lambda x, u, t: dist.Normal(hide(x) + 2 * u + jnp.cos(t), 0.8),
        t0=-1,
        dt=1,
    )
    times, y, u = (
        [0, 1, 1, 4, 5],
        np.array([0.4, 3.0, 2.5, np.nan, -1.0]),
        {-1: 0, 0: 0, 1: 1, 2: 0, 3: 0, 4: 0, 5: 0, 6: 10, 7: 10, 8: -10},
    )
    result = run(
        dynamics,
        y,
        config,
        times=times,
        ctrl_times=[-3, 1, 2, 6, 8],
        ctrl_values=[0, 1, 0, 10, -10],
        predict_times=[-1, 3, 8],
    )

    rows = [-1, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8]
    moves = [
        (0.5 + 0.05 * t, np.sin(t) + u[t], 0.49) if later > t else (1, 0, 0) for t, later in itertools.pairwise(rows)
    ]
    observed, predicted, everything = [1, 2, 3, 6, 7], [0, 5, 10], np.full(len(rows), np.nan)
    everything[observed] = y
    answer = dense(1, 1, moves, [(1, 2 * u[t] + np.cos(t), 0.64) for t in rows], everything)
    close(result.log_likelihood, answer.log_likelihood, tolerance)
    close(result.predicted.mean, answer.mean[predicted], tolerance)
    close(result.predicted.cov, answer.covs[predicted], tolerance)
    close(result.predicted_observations.mean[-1], answer.mean[-1] - 20 + np.cos(8), tolerance)


def test_a_forecast_starts_one_step_after_the_data():
    counter = dsx.LTI_discrete(1, 0, 1, 1, b=1, initial_mean=0, initial_cov=0)
    result = run(counter, np.arange(5.0), dsx.Simulator(), dsx.Filter(), predict_times=[5, 6, 7], rng_key=KEY)
    close(result.predicted.mean[:, 0], [5, 6, 7])
    close(result.states[0, :, 0], [5, 6, 7])


@pytest.mark.parametrize("walk", [dsx.LTI_discrete(1, 0.25, 1, 1), dsx.LTI_continuous(0, 0.5, 1, 1)])
def test_variance_grows_over_a_forecast_gap(walk):
    result = run(walk, Y, dsx.Filter(), predict_times=[17])
    close(result.predicted.cov[0] - result.filtered.cov[-1], [[2.5]])


def test_dropped_rows_are_missing_rows(table):
    nile = table("nile.csv", index_col="year").astype(float)
    dynamics, gap = (
        dsx.LTI_discrete(1, 1469.1, 1, 15099, initial_cov=1e7, dt=1),
        (nile.index > 1900) & (nile.index <= 1920),
    )
    close(*(run(dynamics, y, times=y.index).log_likelihood for y in (nile[~gap], nile.mask(gap[:, None]))))


def test_the_simulator_and_the_filter_agree_on_control_timing():
    dynamics, u = dsx.LTI_discrete(1, 0, 1, 0, B=1, D=10, initial_cov=0), [0.0, 1, 0]
    drawn = dsx.simulate(dynamics, rng_key=KEY, predict_times=[0, 1, 2], ctrl_values=u)
    close(drawn.observations[0, :, 0], [0, 10, 1])
    assert run(dynamics, [0.0, 10, 1], ctrl_values=u).log_likelihood == 0
    assert run(dynamics, [0.0, 10, 0], ctrl_values=u).log_likelihood == -np.inf


def test_control_times_that_differ_by_rounding_still_count():
    dynamics, times = dsx.LTI_discrete(0, 0, 1, 1, D=1, initial_cov=0), 0.1 * np.arange(8)
    result = run(dynamics, Y, times=times, ctrl_times=times.astype(np.float32), ctrl_values=Y)
    close(result.log_likelihood, 8 * norm.logpdf(0))


@pytest.mark.parametrize("drift", [lambda x: -x, lambda x: -disguised(x)], ids=["exact", "moment equations"])
def test_long_gaps_and_clock_times(drift):
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: drift(x), 1.0)
    dynamics = dsx.DynamicalModel(dist.Normal(0.0, 1.0), evolution, lambda x, u, t: dist.Normal(x, 0.3))
    gaps = np.array([0.125, 0.5, 0, 3, 20, 120, 0.5])
    answer = dense(0, 1, [discretize(-1, 1, gap) for gap in gaps], (1, 0, 0.09), Y)
    for start in (0, 1.7e9):
        close(
            run(dynamics, Y, dsx.Filter(), times=start + np.append(0, gaps.cumsum())).log_likelihood,
            answer.log_likelihood,
            1e-7,
        )


def test_clock_times_with_the_flag_on_and_off(x64):
    values = [
        run(dsx.LTI_continuous(-1, 1, 1, 0.1), Y, times=start + 0.5 * np.arange(8)).log_likelihood
        for start in (0, 1.7e9)
    ]
    close(*values, 1e-7)


def test_one_row_and_scalars():
    close(run(dsx.LTI_discrete(1, 1, np.ones((3, 1)), 1.0), [[4.0, np.nan, np.nan]]).smoothed.mean, [[2]])
    vector = dsx.DynamicalModel(
        dist.MultivariateNormal(jnp.zeros(1), jnp.eye(1)),
        lambda x, u, t, t_next: dist.MultivariateNormal(0.9 * x, jnp.eye(1)),
        lambda x, u, t: dist.MultivariateNormal(x, jnp.eye(1)),
    )
    scalar = dsx.DynamicalModel(
        dist.Normal(), lambda x, u, t, t_next: dist.Normal(0.9 * x[0]), lambda x, u, t: dist.Normal(x[0])
    )
    expected = dense(0, 1, (0.9, 0, 1), (1, 0, 1), Y).log_likelihood
    close([run(vector, Y[:, None]).log_likelihood, run(scalar, Y).log_likelihood], [expected] * 2)


def test_traced_times_and_data():
    dynamics = dsx.LTI_discrete(0.9, 1, 1, 1, dt=1)
    traced = jax.jit(lambda times, y: run(dynamics, y, times=times).log_likelihood)
    close(traced(np.arange(8.0), Y), run(dynamics, Y).log_likelihood)
    for times, y in [
        (np.arange(8.0)[::-1], Y),
        (np.arange(8.0) * np.nan, Y),
        (1.5 * np.arange(8.0), Y),
        (np.arange(8.0), Y / 0.0),
    ]:
        assert traced(times, y) == -np.inf


@pytest.mark.parametrize(
    "dynamics",
    [
        dsx.DynamicalModel(
            dist.Normal(), lambda x, u, t, t1: dist.Normal(jnp.sin(x + t) + u), lambda x, u, t: dist.Normal(x + u), dt=1
        ),
        dsx.HMM([[0.8, 0.2], [0.3, 0.7]], dist.Normal(jnp.arange(2.0)), dt=1, t0=-2),
    ],
    ids=["UKF", "HMM"],
)
def test_traced_gaps_take_several_steps(dynamics):
    def ours(times, later):
        result = run(
            dynamics, Y[:4], times=times, predict_times=later, ctrl_times=[-2, 2.5, 7], ctrl_values=[1.0, -1, 2]
        )
        return result.log_likelihood, result.predicted.mean, result.predicted.cov

    times = np.array([0.0, 1, 5, 7]), np.array([3.0, 12])
    for traced, known in zip(jax.jit(ours)(*times), ours(*times), strict=True):
        close(traced, known)


@pytest.mark.parametrize(
    "handler", [dsx.Smoother(), dsx.Filter(dsx.PFConfig(10)), dsx.Filter(dsx.KFConfig(parallel=True))]
)
def test_the_trace_does_not_grow_with_the_series(handler):
    def size(length):
        y = np.where(np.arange(length) == 3, np.nan, 0.0)
        return str(jax.make_jaxpr(lambda a: run(dsx.LTI_discrete(a, 1, 1, 1), y, handler).log_likelihood)(0.9)).count(
            " = "
        )

    assert size(100_000) <= 1.05 * size(10_000)
