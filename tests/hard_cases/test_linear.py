"""Each linear hard case against the dense answer in 80 digits, under every Gaussian filter and smoother."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dynx as dsx
from tests.helpers import KEY, close, linear_model, run
from tests.oracles.dense import dense, exact, precise_kalman

LENGTH, EYE, ZERO = 24, np.eye(2), np.zeros((2, 2))
TREND, AR2, CORRELATED = np.array([[1.0, 1], [0, 1]]), np.array([[0.5, 0.3], [1, 0]]), np.array([[1, 0.6], [0.6, 1]])
DEFAULTS = {
    "m0": np.zeros(2),
    "P0": EYE,
    "A": 0.9 * AR2,
    "b": np.zeros(2),
    "Q": 0.3 * EYE,
    "H": EYE,
    "d": np.zeros(2),
    "R": EYE,
}

# All have two states and two sensors, so that each method compiles once. `seen` picks the data to keep.
CASES = {
    "partly missing rows": {"H": np.array([[1.0, 0], [1, 0]]), "seen": np.arange(2 * LENGTH).reshape(-1, 2) % 3 > 0},
    "offsets and correlated noise": {"d": np.array([3.0, -2]), "R": CORRELATED, "seen": [False, True]},
    "all missing": {"seen": False},
    "wide prior, sharp data": {"A": TREND, "P0": 1e9 * EYE, "R": 1e-6 * EYE, "Q": 1e-2 * EYE, "seen": [True, False]},
    "wide prior, twin sensors": {"A": TREND, "P0": 1e9 * EYE, "R": 1e-6 * EYE, "H": np.array([[1.0, 0], [1, 0]])},
    "large offset": {"A": EYE, "m0": np.full(2, 1e5), "P0": 1e-4 * EYE, "Q": 1e-4 * EYE, "R": 1e-4 * EYE},
    "small units": {"P0": 1e-10 * EYE, "Q": 3e-11 * EYE, "R": 1e-10 * CORRELATED},
    "singular Q": {"A": AR2, "Q": np.diag([1.0, 0]), "seen": [True, False]},
    "singular Q, zero R": {"A": AR2, "Q": np.diag([1.0, 0]), "R": ZERO, "seen": [True, False]},
    "singular Q, zero P0": {"A": AR2, "Q": np.diag([1.0, 0]), "P0": ZERO},
    "zero Q": {"A": TREND, "Q": ZERO},
    "unstable": {"A": 1.2 * np.array([[0.6, 0.8], [-0.8, 0.6]]), "seen": [True, False]},
    "constants": {"H": 0.13 * EYE, "m0": np.full(2, 50.0)},
}
GAUSSIAN = {
    "KF": (dsx.KFConfig(), False),
    "parallel": (dsx.KFConfig(parallel=True), False),
    "EKF": (dsx.EKFConfig(), True),
    "UKF": (dsx.UKFConfig(), True),
    "iterated": (dsx.IteratedEKFConfig(2), True),
    "quadrature": (dsx.QuadratureConfig(), "transition"),
    "switching": (dsx.SwitchingConfig(), False),
}


def parts(case, p):
    """`p` scales Q, R and P0."""
    return (
        case["m0"],
        p[2] * case["P0"],
        (case["A"], case["b"], p[0] * case["Q"]),
        (case["H"], case["d"], p[1] * case["R"]),
    )


def simulated(name, length):
    case, rng = DEFAULTS | CASES[name], np.random.default_rng(1)
    seen, x, y = case.pop("seen", True), case["m0"] + np.minimum(np.diag(case["P0"]), 1) ** 0.5 * rng.normal(size=2), []
    for _ in range(length):
        y.append(case["H"] @ x + case["d"] + rng.multivariate_normal(np.zeros(2), case["R"]))
        x = case["A"] @ x + rng.multivariate_normal(np.zeros(2), case["Q"])
    return case, np.where(np.resize(seen, (length, 2)), y, np.nan)


@functools.cache
def solved(name):
    case, y = simulated(name, LENGTH)
    answer, step = dense(*parts(case, np.ones(3)), y, precise=True), exact(1e-20)[()]
    shifted = [
        dense(*parts(case, exact(np.ones(3)) + step * e), y, precise=True, data_only=True) for e in np.eye(3, dtype=int)
    ]
    return case, y, answer, [float((each.log_likelihood - answer.log_likelihood) / step) for each in shifted]


@functools.cache
def method(config, disguise):
    def evaluate(p, case, y):
        regimes = dsx.MarkovRegimes([[0.9, 0.1], [0.3, 0.7]]) if isinstance(config, dsx.SwitchingConfig) else None
        result = run(linear_model(*parts(case, p), disguise, regimes=regimes), y, config)
        return result.log_likelihood, result

    return jax.jit(jax.value_and_grad(evaluate, has_aux=True))


@pytest.mark.parametrize("name", GAUSSIAN)
def test_gaussian_methods(name):
    for case_name in CASES:
        case, y, answer, gradient = solved(case_name)
        (value, result), slopes = method(*GAUSSIAN[name])(jnp.ones(3), case, y)
        print(case_name)
        close(value, answer.log_likelihood)
        close(slopes, gradient, 1e-4 if "wide" in case_name else 1e-8)
        std = np.sqrt(abs(np.einsum("tii->ti", answer.covs))) + 1e-7 * np.sqrt(abs(answer.covs).max())
        close((result.smoothed.mean - answer.mean) / std, 0 * std, 1e-6)
        close((result.smoothed.cov - answer.covs) / std[:, None] / std[..., None], 0 * answer.covs, 1e-6)
        if name == "KF":
            close(result.smoothed.mean[-1], result.filtered.mean[-1], 1e-12)
            close(result.map_path, result.smoothed.mean, 1e-12)
            close(result.step_log_likelihood.sum(), value, 1e-12)
            draws = (result.sample(KEY, 2000) - answer.mean) / std
            close(draws.mean(0), 0 * std, 0.1)
            close(draws.std(0), np.sqrt(abs(np.einsum("tii->ti", answer.covs))) / std, 0.08)


@pytest.mark.parametrize("config", [dsx.PFConfig(4000), dsx.EnKFConfig(4000)], ids=["PF", "EnKF"])
def test_monte_carlo_methods(config):
    for case_name in CASES:
        case, y, answer, _ = solved(case_name)
        (value, result), slopes = method(config, False)(jnp.ones(3), case, y)
        print(case_name)
        assert abs(value - float(answer.log_likelihood)) < 0.6
        assert np.isfinite(slopes).all()
        std = np.sqrt(abs(np.einsum("tii->ti", answer.covs))) + 1e-6 * np.sqrt(abs(answer.covs).max())
        close((result.smoothed.mean - answer.mean) / std, 0 * std, 0.35)


@pytest.mark.parametrize("sensors", [2, 1], ids=["gappy", "complete"])
def test_the_shortcuts_of_long_series(sensors):
    """Plain covariances serve gappy data, and a settled gain serves complete data."""

    def cut(m0, P0, move, read):
        return m0, P0, move, (read[0][:sensors], read[1][:sensors], read[2][:sensors, :sensors])

    def log_likelihood(p, case, y):
        return run(linear_model(*cut(*parts(case, p))), y, dsx.Filter()).log_likelihood

    for name in CASES:
        case, y = simulated(name, 130 if sensors == 1 else 400)
        y = np.random.default_rng(0).normal(size=y.shape) + 0 * y if name == "unstable" else y
        y = np.nan_to_num(y[:, :1]) if sensors == 1 else np.where(np.arange(400)[:, None] == 77, np.nan, y)
        value, slopes = jax.value_and_grad(log_likelihood)(jnp.ones(3), case, y)
        step, points = exact(1e-20)[()], np.eye(4, 3, -1, dtype=int)
        answer, *shifted = (precise_kalman(*cut(*parts(case, 1 + step * e)), y) for e in points)
        print(name)
        close(value, answer)
        close(slopes, [(each - answer) / step for each in shifted], 1e-4 if "wide" in name else 1e-8)


def test_each_case_eagerly_with_the_flag_on_and_off(x64):
    for name in CASES:
        case, y, answer, gradient = solved(name)

        def log_likelihood(p, case=case, y=y):
            def scaled(cov, factor):
                return lambda *_: factor * jnp.asarray(cov)

            dynamics = dsx.DynamicalModel(
                dsx.FactoredNormal(case["m0"], case["P0"]),
                dsx.GaussianStateEvolution(lambda x, u, t, t_next: case["A"] @ x, scaled(case["Q"], p[0])),
                dsx.GaussianObservation(lambda x, u, t: case["H"] @ x + case["d"], scaled(case["R"], p[1])),
            )
            return run(dynamics, y, dsx.Filter()).log_likelihood

        value, slopes = jax.value_and_grad(log_likelihood)(jnp.ones(2))
        assert value.dtype == (jnp.float64 if x64 else jnp.float32)
        close(value, answer.log_likelihood, 1e-8 if x64 else 2e-7)
        close(slopes, gradient[:2], 1e-6)
    assert jax.config.jax_enable_x64 == x64
