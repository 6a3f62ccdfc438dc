"""Values and gradients on stiff equations. Parameters are the logarithms of the rates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import dynx as dsx
from benchmarks import boehm
from tests.helpers import KEY, close, differences, ode_model, run
from tests.inference.test_solve_ivp import hires
from tests.oracles.sensitivities import sensitivities


def binding(x, p):
    make, on, off, release = 10**p
    rate = on * x[0] * x[1] - off * x[2]
    return jnp.array([make - 0.03 * x[0] - rate + release * x[2], -rate, rate - release * x[2]])


def enzyme(x, p):
    on, off, turnover = 10**p
    rate = on * x[0] * x[1] - off * x[2]
    return jnp.array([-rate, turnover * x[2] - rate, rate - turnover * x[2]])


def equilibrium(x, p):
    return (10 ** p[0] * x[0] * x[1] - 10 ** p[1] * x[2]) * jnp.array([-1, -1, 1])


def robertson(x, p):
    first, third = 10 ** p[1] * x[1] * x[2] - 10 ** p[0] * x[0], 10 ** p[2] * x[1] ** 2
    return jnp.array([first, -first - third, third])


def van_der_pol(x, p):
    return jnp.array([x[1], 10 ** p[0] * (1 - x[0] ** 2) * x[1] - 10 ** p[1] * x[0]])


PROBLEMS = {
    "binding": (binding, [0, 1, 0], [1e5, 0.01, 1e7, 0.4], [60, 120, 300, 600, 1800, 3600]),
    "enzyme": (enzyme, [5, 1, 0], [1e6, 2e6, 0.5], [1, 2, 5, 10]),
    # The state never moves, and its gradient does, within the first step.
    "equilibrium": (equilibrium, [1, 2, 2], [1e3, 1e3], [0.005, 0.02, 10]),
    "robertson": (robertson, [1, 0, 0], [0.04, 1e4, 3e7], [0.4, 40, 4e3, 4e5]),
    "van der pol": (van_der_pol, [2, 0], [1000, 1], [300, 700, 1000, 2000]),
    "hires": (lambda x, p: hires(0, x * 10 ** p[0]) * 10 ** p[1], [1] + [0] * 6 + [0.0057], [1, 1], [1, 20, 200, 320]),
}


class Case:
    """A problem with noisy data, and their true log-likelihood and its gradient."""

    def __init__(self, name):
        self.drift, start, rates, times = PROBLEMS[name]
        self.start, self.p, self.times = np.array(start, float), np.log10(rates), np.array(times, float)
        self.solve = sensitivities(self.drift, len(start))
        self.path, _, slopes = self.solve(self.start, self.p, self.times)
        self.noise = 0.02 * abs(self.path).max(0)
        self.y = self.path + self.noise * np.random.default_rng(0).normal(size=self.path.shape)
        self.value = stats.norm.logpdf(self.y, self.path, self.noise).sum()
        self.gradient = np.einsum("td,tdp->p", (self.y - self.path) / self.noise**2, slopes)

    def filtered(self, p, handler, drift=None, **options):
        def sensor(x, u, t):
            return dist.Normal(x, self.noise)

        dynamics = ode_model(self.start, lambda x, u, t: (drift or self.drift)(x, p), sensor, t0=0, **options)
        return run(dynamics, self.y, handler, times=self.times).log_likelihood

    def solution(self, p, drift=None, **options):
        span = (0, self.times[-1])
        return dsx.solve_ivp(lambda t, x: (drift or self.drift)(x, p), span, self.start, t_eval=self.times, **options)

    def scored(self, path):
        return dist.Normal(path, self.noise).log_prob(self.y).sum()

    def check(self, result, tolerance):
        assert abs(result[0] - self.value) < tolerance
        close(result[1], self.gradient, tolerance)


case_of = functools.cache(Case)


@pytest.mark.parametrize("name", ["equilibrium", "robertson", "van der pol", "hires"])
def test_the_filters_gradient_converges_with_rtol(name):
    case = case_of(name)
    ours = jax.jit(jax.value_and_grad(lambda p, rtol: case.filtered(p, dsx.ODEFilter(rtol=rtol))))
    case.check(ours(case.p, dsx.ODEFilter().rtol), 1e-3)
    case.check(ours(case.p, 1e-7), 1e-5)


@pytest.mark.parametrize("name", ["binding", "equilibrium"])
def test_the_solvers_gradient_is_right_by_default(name):
    case = case_of(name)
    case.check(jax.jit(jax.value_and_grad(lambda p: case.scored(case.solution(p).mean)))(case.p), 3e-5)


def test_a_replay_that_rounding_leads_to_other_steps():
    case = case_of("hires")
    ours = jax.jit(jax.value_and_grad(lambda p, rtol: case.scored(case.solution(p, rtol=rtol).mean)))
    for rtol in (1e-7, 1e-8):
        case.check(ours(case.p, rtol), 1e-6)


def test_binding_eagerly_and_under_vmap(x64):
    times, y = np.array([0, 60, 120, 300, 600, 1800, 3600.0]), np.array([1.01, 0.97, 0.9, 0.71, 0.48, 0.11, 0.02])

    def ours(p):
        dynamics = ode_model(
            np.array([0.0, 1, 0]), lambda x, u, t: binding(x, p), lambda x, u, t: dist.Normal(x[1], 0.01)
        )
        return run(dynamics, y, dsx.ODEFilter(), times=times).log_likelihood

    p = jnp.log10(jnp.array([[1e5, 0.01, 1e7, 0.4], [1e-3, 1e-3, 1e-3, 1e-3]]))
    gradients = jax.vmap(jax.grad(ours))(p)
    np.testing.assert_array_equal(np.round(gradients[0]), [-281, -281, 281, -279])
    # The second member is not stiff.
    close(gradients[1], jax.grad(ours)(p[1]), 1e-5)


def test_a_dae_and_an_invariant():
    case = case_of("robertson")

    def constrained(x, p):
        return robertson(x, p).at[2].set(x.sum() - 1)

    dae = {"drift": constrained, "mass_matrix": np.diag([1.0, 1, 0])}
    for ours in (
        lambda p: case.filtered(p, dsx.ODEFilter(), **dae),
        lambda p: case.scored(case.solution(p, **dae).mean),
        lambda p: case.filtered(p, dsx.ODEFilter(), invariants=lambda x, u, t: x.sum() - 1),
    ):
        case.check(jax.jit(jax.value_and_grad(ours))(case.p), 1e-4)


def test_a_second_order_equation_with_a_mass():
    case = case_of("van der pol")

    def ours(p):
        def force(t, x, v):
            return 1e-3 * van_der_pol(jnp.append(x, v), p)[1:]

        solution = dsx.solve_ivp(force, (0, 2000), [2.0], v0=[0.0], t_eval=case.times, mass_matrix=[[1e-3]])
        return case.scored(solution.mean)

    case.check(jax.jit(jax.value_and_grad(ours))(case.p), 1e-4)


def test_the_band_and_the_draws_cover_the_error():
    case = case_of("van der pol")
    solution = case.solution(case.p, rtol=1e-4)
    assert (abs(solution.mean - case.path) < 3 * solution.std).all()
    assert np.median(solution.std / abs(solution.mean - case.path)) < 100
    close(solution.sample(KEY, 2000).std(0)[-1] / solution.std[-1], [1, 1], 0.1)


@pytest.mark.parametrize("forced", [False, True], ids=["alone", "beside a force"])
def test_an_uncertain_start_has_the_extended_kalman_filters_likelihood(forced, monkeypatch):
    monkeypatch.setattr("dynx.filters.gaussian.relinearizing._MOST_PASSES", 1)  # as the EKF takes
    case, start, std = case_of("enzyme"), np.array([5, 1, 0.1]), np.array([0.5, 0.2, 0.02])

    def exact(p):
        mean, cov, total = start, np.diag(std**2), 0.0
        for gap, value in zip(np.diff(case.times, prepend=0), case.y[:, 2], strict=True):
            (mean,), (slope,), _ = case.solve(mean, p, [gap])
            cov = slope @ cov @ slope.T
            variance = cov[2, 2] + 0.01**2
            total += stats.norm.logpdf(value, mean[2], variance**0.5)
            mean, cov = mean + cov[2] * (value - mean[2]) / variance, cov - np.outer(cov[2], cov[2]) / variance
        return total

    def ours(p):
        dynamics = ode_model(
            dist.Normal(start, std),
            lambda x, u, t, push=0.0: enzyme(x, p).at[0].add(push),
            lambda x, u, t: dist.Normal(x[2], 0.01),
            t0=0,
            latent_forces={"push": dsx.Matern(1.5, 10.0, 1e-6)} if forced else None,
        )
        return run(dynamics, case.y[:, 2], dsx.ODEFilter(), times=case.times).log_likelihood

    value, gradient = jax.jit(jax.value_and_grad(ours))(case.p)
    tolerance = 1e-2 if forced else 1e-4
    assert abs(value - exact(case.p)) < tolerance
    direction = np.array([1, -0.5, 0.7])
    close(gradient @ direction, differences(lambda s: exact(case.p + s * direction), [0], 1e-4)[0], tolerance)


def test_second_derivatives():
    def ours(rate):
        return dsx.solve_ivp(lambda t, y: 1e6 * (rate**2 - y**3), (0, 1), [1.0], t_eval=[1.0], order=3).mean[0, 0]

    close(jax.jit(jax.hessian(ours))(2.0), -2 / 9 * 2 ** (-4 / 3), 1e-6)


def test_the_default_filter_is_right_or_says_that_the_equation_is_stiff():
    mild, hard = case_of("equilibrium"), case_of("binding")
    mild.check(jax.value_and_grad(mild.filtered)(mild.p, dsx.Filter()), 1e-6)
    with pytest.raises(ValueError, match=r"stiff ODE, use ODEFilter\(\)"):
        hard.filtered(hard.p, dsx.Filter())


def test_boehms_model_of_stat5(table):
    data = table("boehm_stat5.csv", index_col="time")
    p = np.log10(boehm.RATES)

    def true_score(path):
        return dist.Normal(jax.vmap(boehm.observed)(path), boehm.NOISE).log_prob(data.to_numpy()).sum()

    solve = sensitivities(lambda x, p: jnp.append(boehm.drift(x[:-1], x[-1], p), 1.0), 9)
    path, _, slopes = solve(np.append(boehm.START, 0), p, data.index.to_numpy())
    expected = np.einsum("td,tdp->p", jax.grad(true_score)(path[:, :-1]), slopes[:, :-1])

    def ours(p):
        return run(boehm.dynamics(p), data.to_numpy(), dsx.ODEFilter(), times=data.index.to_numpy()).log_likelihood

    value, gradient = jax.jit(jax.value_and_grad(ours))(p)
    assert abs(value + 138.221997) < 1e-4
    np.testing.assert_allclose(gradient, expected, rtol=1e-3)
