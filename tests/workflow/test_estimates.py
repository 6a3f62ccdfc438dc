import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from scipy import stats

import dynx as dsx
from tests.helpers import KEY, close, differences
from tests.oracles.dense import dense
from tests.oracles.grids import all_paths


@pytest.mark.parametrize("x64", [False])
def test_niles_variances_by_fit_and_by_em(x64):
    nile = sm.datasets.nile.load_pandas().data.set_index("year")

    @dsx.Filter()
    def model():
        variances = numpyro.sample("variances", dist.HalfCauchy(jnp.ones(2)))
        dsx.sample(
            "y", dsx.LTI_discrete(1, variances[1], 1, variances[0], initial_condition=dsx.Diffuse(1)), obs_values=nile
        )

    estimate = dsx.fit(model, method="mle", init_values={"variances": np.array([1e3, 1e3])})
    np.testing.assert_allclose(estimate.params["variances"], [15099, 1469.1], rtol=1e-4)
    oracle = sm.tsa.UnobservedComponents(nile.to_numpy(), "llevel", use_exact_diffuse=True)
    hessian = differences(
        lambda p: differences(lambda p: oracle.loglikeobs(p).sum(), p, 1.0), estimate.params["variances"], 1.0
    )
    np.testing.assert_allclose(
        estimate.standard_errors["variances"], np.diag(np.linalg.inv(-hessian)) ** 0.5, rtol=1e-3
    )

    fitted = dsx.em(dsx.LTI_discrete(1, 1e3, 1, 1e3, initial_condition=dsx.Diffuse(1)), obs_values=nile)
    assert fitted.converged
    assert np.diff(fitted.log_likelihoods).min() > -1e-10
    np.testing.assert_allclose([fitted.params["R"][0, 0], fitted.params["Q"][0, 0]], [15099, 1469.1], rtol=1e-3)


def test_map_is_the_mode_in_the_parameters_own_space():
    def model():
        rate = numpyro.sample("rate", dist.Gamma(3.0, 1.0))
        numpyro.param("unused", 1.0)
        numpyro.sample("count", dist.Poisson(rate), obs=4)

    table = dsx.fit(model).to_frame()
    close(table.loc["rate"], [3, 3 / 6**0.5], 1e-5)
    assert np.isinf(table.loc["unused", "standard_error"])


def test_an_em_step_is_the_textbooks():
    y, A, Q, H, R = (
        np.random.default_rng(0).normal(size=(12, 2)),
        0.5 * np.eye(2),
        np.eye(2),
        np.array([[1, 0.5], [0, 1]]),
        np.eye(2),
    )
    answer = dense([0, 0], np.eye(2), (A, 0, Q), (H, 0, R), y)
    squares = answer.cov + np.einsum("ti,sj->tisj", answer.mean, answer.mean)
    own, cross = np.einsum("titj->tij", squares), np.einsum("titj->ij", squares[1:, :, :-1])
    new_A, new_H = cross @ np.linalg.inv(own[:-1].sum(0)), y.T @ answer.mean @ np.linalg.inv(own.sum(0))
    expected = {
        "A": new_A,
        "Q": (own[1:].sum(0) - new_A @ cross.T) / 11,
        "H": new_H,
        "R": (y.T @ y - new_H @ answer.mean.T @ y) / 12,
    }
    fitted = dsx.em(dsx.LTI_discrete(A, Q, H, R), obs_times=range(12), obs_values=y, estimate="AQHR", max_iterations=1)
    for name, value in expected.items():
        close(fitted.params[name], value)


def test_em_with_missing_entries_never_falls():
    y = dsx.simulate(
        dsx.LTI_discrete(0.8, 1, [[1], [2]], [[1, 0.3], [0.3, 1]]), rng_key=KEY, predict_times=range(60)
    ).observations[0]
    y = np.where(np.random.default_rng(0).random(y.shape) < 0.3, np.nan, y)
    fitted = dsx.em(
        dsx.LTI_discrete(0.1, 1, [[1], [1]], 2.0), obs_times=range(60), obs_values=y, estimate="AQHR", max_iterations=50
    )
    assert (np.diff(fitted.log_likelihoods) > 0).all()


@pytest.mark.parametrize("vector", [False, True])
def test_a_baum_welch_step_against_all_paths(vector):
    y, matrix, means = (
        np.array([0.1, -0.3, np.nan, 2.2, 1.7, 0.2, 2.5]),
        np.array([[0.7, 0.3], [0.4, 0.6]]),
        np.array([0.0, 1.5]),
    )
    paths, weights, _ = all_paths([0.5, 0.5], matrix, np.nan_to_num(stats.norm.logpdf(y[:, None], means, 0.8)))
    states, seen = np.eye(2)[paths], ~np.isnan(y)
    moves, probs = (
        np.einsum("p,pti,ptj->ij", weights, states[:, :-1], states[:, 1:]),
        np.tensordot(weights, states, 1)[seen],
    )
    new_means = y[seen] @ probs / probs.sum(0)
    laws = dist.MultivariateNormal(means[:, None], 0.64 * np.eye(1)) if vector else dist.Normal(means, 0.8)
    fitted = dsx.em(dsx.HMM(matrix, laws, [0.5, 0.5]), obs_times=range(7), obs_values=y, max_iterations=1).params
    close(fitted["transition_matrix"], moves / moves.sum(1, keepdims=True))
    close(fitted["initial_probs"], probs[0])
    close(fitted["loc"].ravel(), new_means)
    close(
        fitted["scale_tril" if vector else "scale"].ravel() ** 2,
        (probs * (y[seen, None] - new_means) ** 2).sum(0) / probs.sum(0),
    )
