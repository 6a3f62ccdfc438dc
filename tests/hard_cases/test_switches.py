"""Drifts that switch in time or in the state, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.integrate
from numpyro.infer import MCMC, NUTS, init_to_value
from scipy import stats

import dynx as dsx
from tests.helpers import KEY, close, differences, ode_model, run

TIMES = np.arange(1.0, 11)
NO_DATA = np.full(10, np.nan)
NOISE = 0.1 * np.random.default_rng(0).normal(size=10)
HANDLERS = {"ODEFilter": dsx.ODEFilter(rtol=1e-6), "Filter": dsx.Filter()}


def lockdown(date):
    return lambda x, u, t: jnp.where(t < date, 0.3, -0.2) * x


def after_lockdown(date):
    return jnp.exp(0.3 * TIMES - 0.5 * jnp.where(date < TIMES, TIMES - date, 0.0))


def crowding(threshold):
    return lambda x, u, t: jnp.where(x < threshold, 0.5, 0.1) * x


def crowded(threshold, start=1.0, t=TIMES):
    crossing = jnp.clip(jnp.log(threshold / start) / 0.5, 0, t)
    return start * jnp.exp(0.1 * t + 0.4 * crossing)


KINDS = {"date": (lockdown, after_lockdown, 4.6), "threshold": (crowding, crowded, 3.0)}


def paths(drift, start, method, times=TIMES):
    """The solution at `times`, `(T, d)`, by one of the four ways to solve."""
    if method == "solve_ivp":
        return dsx.solve_ivp(lambda t, x: drift(x, None, t), (0, times[-1]), start, t_eval=times).mean
    dynamics = ode_model(start, drift, lambda x, u, t: dist.Normal(x[0], 0.1), t0=0)
    if method == "simulate":
        return dsx.simulate(dynamics, rng_key=KEY, predict_times=times).states[0]
    return run(dynamics, np.nan * times, HANDLERS[method], times=times).filtered.mean


@pytest.mark.parametrize(("method", "x64"), [("Filter", True), ("ODEFilter", False)])
@pytest.mark.parametrize("kind", KINDS)
def test_likelihood_and_gradient(kind, method, x64):
    drift, path, truth = KINDS[kind]
    y = np.asarray(path(truth)) + NOISE

    def ours(p):
        return run(ode_model(np.ones(1), drift(p), t0=0), y, HANDLERS[method], times=TIMES).log_likelihood

    def exact(p):
        return dist.Normal(path(p), 0.1).log_prob(y).sum()

    points = jnp.array([1.2, truth + 0.1, 7.9, 200.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(ours)))(points)
    np.testing.assert_allclose(values, jax.vmap(exact)(points), rtol=1e-4)
    np.testing.assert_allclose(slopes, jax.vmap(jax.grad(exact))(points), rtol=1e-4)
    if x64:
        close(ours(truth), exact(truth))
        close(jax.hessian(ours)(truth), jax.hessian(exact)(truth), 1e-6)


@pytest.mark.parametrize("method", ["solve_ivp", "ODEFilter"])
@pytest.mark.long
def test_switches_on_an_observation_or_at_the_start_count_once(method):
    def drift(p):
        # Each is written twice, so two switches meet at every crossing.
        return lambda x, u, t: jnp.array([(t >= p[0]) + 2.0 * (t > p[0]), (x[1] < p[1]) + 0.25 * (x[1] >= p[1])])

    last = jax.jit(jax.value_and_grad(lambda p: paths(drift(p), np.zeros(2), method)[-1].sum()))
    for date, threshold in [(4.0, 2.0), (2.0, 2.0), (3.3, 7.0)]:
        value, slopes = last(jnp.array([date, threshold]))
        close(value, 3 * (10 - date) + 2.5 + 0.75 * threshold)
        close(slopes, [-3, 0.75])
    # At the start the solution has a kink in the date, and each switch gives the slope on one side.
    value, slopes = last(jnp.array([0.0, 1.0]))
    close(value, 33.25)
    close(slopes, [-2, 0.75])


@pytest.mark.parametrize("handler", [dsx.ODEFilter(rtol=1e-7), dsx.Filter()], ids=list(HANDLERS))
def test_an_uncertain_start_is_carried_over_a_threshold(handler):
    y = np.asarray(crowded(3.0)) + NOISE

    def exact(p):
        """The Kalman filter on the closed-form flow."""
        mean, variance, total = p[1], p[2] ** 2, 0.0
        for value in y:
            mean, slope = jax.value_and_grad(crowded, 1)(p[0], mean, 1.0)
            variance *= slope**2
            total += dist.Normal(mean, jnp.sqrt(variance + 0.01)).log_prob(value)
            gain = variance / (variance + 0.01)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        return total

    def ours(p):
        return run(ode_model(dist.Normal(p[1], p[2]), crowding(p[0]), t0=0), y, handler, times=TIMES).log_likelihood

    p = jnp.array([3.1, 1.02, 0.03])
    for actual, expected in zip(jax.value_and_grad(ours)(p), jax.jit(jax.value_and_grad(exact))(p), strict=True):
        close(actual, expected, 1e-5)


@pytest.mark.parametrize("method", ["solve_ivp", *HANDLERS, "simulate"])
def test_no_pulse_is_stepped_over(method):
    times = 24.0 * np.arange(1, 4)

    def drift(b):
        return lambda x, u, t: 200 * jnp.array([(b <= t) & (t < b + 0.5), (t - b) % 24 < 0.5]) - 0.1 * x

    def infused(b):
        return 2000 * (jnp.exp(-0.1 * jnp.maximum(times - b - 0.5, 0)) - jnp.exp(-0.1 * jnp.maximum(times - b, 0)))

    def exact(b):
        return jnp.stack([infused(b), infused(b) + infused(b + 24) + infused(b + 48)], 1)

    def both(function, starts):
        return jax.jit(jax.vmap(lambda b: (function(b), jax.grad(lambda b: function(b).sum())(b))))(starts)

    starts = jnp.array([0.0, 23.5, *np.random.default_rng(0).uniform(0, 23.5, 20)])
    values, slopes = both(lambda b: paths(drift(b), np.zeros(2), method, times), starts)
    expected, expected_slopes = both(exact, starts)
    close(values, expected, 1e-6)
    close(slopes[2:], expected_slopes[2:], 1e-5)


@pytest.mark.parametrize("x64", [False])
def test_an_input_that_starts_from_rest(x64):
    def solve(date):
        return dsx.solve_ivp(lambda t, y: (t >= date) - 0.1 * y, (0, 10), [0.0], t_eval=TIMES).mean[:, 0]

    for date in [0.0, 1e-6, 0.37, 4.0, 7.77, 10.0]:
        close(solve(date), 10 * (1 - np.exp(-0.1 * np.maximum(TIMES - date, 0))), 1e-6)
    close(jax.jacfwd(solve)(3.3), -np.exp(-0.1 * (TIMES - 3.3)) * (TIMES > 3.3), 1e-6)


def tent(t):
    return jnp.maximum(0, 1 - abs(t - 3.3) / 0.01)


# Each is a rate whose integral from 0 to 10 is known.
PULSES = {
    "a table": (lambda t: jnp.array([0, 100.0, 0, 1])[jnp.searchsorted(np.array([2.5, 2.51, 9]), t)], 2.0),
    "kinks": (lambda t: 100 * tent(t) + jnp.interp(t, np.array([6.1, 6.11, 6.13]), np.array([0, 100.0, 0])), 2.5),
    "a square": (lambda t: 1e4 * ((t - 4.321) ** 2 < 1e-8), 2.0),
    "a sine": (lambda t: 1.0 * (jnp.sin(30 * t) > 0.9999), 48 * 2 * np.arccos(0.9999) / 30),
    "stairs": (lambda t: t // 2 + jnp.round(t) - jnp.ceil(t / 4), 20 + 50 - 18),
}


@pytest.mark.parametrize("name", PULSES)
def test_other_ways_to_write_a_pulse(name):
    rate, integral = PULSES[name]
    close(paths(lambda x, u, t: rate(t) + 0 * x, np.zeros(1), "Filter", TIMES[-1:])[0], [integral])


@pytest.mark.parametrize("method", ["solve_ivp", "Filter"])
def test_a_narrow_window_in_the_state(method):
    def drift(x, u, t):
        return jnp.array([x[1], -x[0], x[0] > 0.99999])

    close(paths(drift, np.array([0, 1.0, 0]), method, np.array([20.0]))[0, 2], 6 * np.arccos(0.99999), 1e-4)


@pytest.mark.parametrize("method", ["solve_ivp", "ODEFilter"])
def test_a_threshold_that_only_a_short_wave_in_a_long_gap_passes(method):
    def drift(x, u, t, xp=jnp):
        infections = xp.where(x[1] > 0.1, 0.8, 1.0) * x[0] * x[1]
        return xp.array([-infections, infections - 0.4 * x[1], 1, 100 * xp.maximum(0, 1 - abs(x[2] - 700) / 0.01)])

    start = np.array([1, 1e-7, 0, 0])
    wave = scipy.integrate.solve_ivp(lambda t, x: drift(x, None, t, np), (0, 200), start, rtol=1e-11, atol=1e-18)
    close(paths(drift, start, method, np.array([2000.0]))[0, [0, 3]], [wave.y[0, -1], 1], 1e-5)


def test_entries_that_cross_together_keep_their_own_slopes():
    def last(thresholds):
        return paths(crowding(thresholds), np.ones(3), "Filter")[-1]

    thresholds = jnp.array([3.0, 3.0, 2.0])
    close(jax.jacrev(last)(thresholds), jax.jacrev(lambda c: crowded(c, t=10.0))(thresholds))


def test_a_state_may_rest_on_a_threshold_and_a_mode_be_undefined_past_it():
    def drift(x, u, t, xp=jnp):
        overflow = xp.where(x[2] > 2, xp.sqrt(abs(x[2] - 2) if xp is np else x[2] - 2), 0)
        return xp.array([xp.where(x[0] > 1, 1.0, 0.0), xp.where(x[1] > 0, -0.3, 0.0), 1 - 0.1 * x[2] - overflow])

    weir = scipy.integrate.solve_ivp(lambda t, x: drift(x, None, t, np), (0, 10), np.ones(3), rtol=1e-10, atol=1e-12)
    close(paths(drift, np.ones(3), "ODEFilter")[-1], [1, 0, weir.y[2, -1]], 1e-6)


def test_a_switch_in_a_stiff_equation_and_in_a_dae():
    def fun(t, y):
        return jnp.array([jnp.where(y[1] < 3, 0.5, 0.1) * y[0], 1e7 * (y[0] - y[1])])

    close(dsx.solve_ivp(fun, (0, 10), [1.0, 1.0], t_eval=TIMES, order=3).mean[:, 0], crowded(3.0), 1e-5)

    def constrained(t, y):
        return jnp.array([y[1], y[1] - lockdown(4.6)(y[0], None, t)])

    solution = dsx.solve_ivp(constrained, (0, 10), [1, 0.3], t_eval=TIMES, order=3, mass_matrix=np.diag([1, 0]))
    close(solution.mean[:, 0], after_lockdown(4.6), 1e-5)


@pytest.mark.parametrize("options", [{"rtol": 1e-4}, {"step_size": 0.2}], ids=["adaptive", "fixed"])
def test_own_steps_error_bands_and_draws_backward_over_a_threshold(options):
    solution = dsx.solve_ivp(lambda t, y: crowding(3.0)(y, None, t), (10, 0), crowded(3.0)[-1:], order=3, **options)
    error = abs(solution.mean[1:, 0] - crowded(3.0, t=solution.times[1:]))
    close(solution.times[[0, -1]], [10, 0])
    assert error.max() < 1e-4 and (error < 3 * solution.std[1:, 0]).all() and solution.std[-1, 0] < 100 * error[-1]
    assert "step_size" in options or abs(solution.times - 2 * np.log(3)).min() < 1e-4
    close(solution.sample(KEY, 1000)[:, 1:].std(0) / solution.std[1:], np.ones((len(error), 1)), 0.2)


def test_an_sde_whose_drift_and_diffusion_switch_on_a_date():
    def model(p):
        return ode_model(
            np.ones(1),
            lambda x, u, t: jnp.where(t < p[0], 0.3, -0.2) * x,
            diffusion_coefficient=lambda x, u, t: jnp.where(t < p[1], 0.1, 0.5),
            t0=0,
        )

    def moments(p, t=2.0):
        """At time 2, if the diffusion switches first."""
        growth = jnp.exp(-0.4 * (t - p[0]))
        before = 0.01 * (jnp.exp(0.6 * p[0]) - jnp.exp(0.6 * (p[0] - p[1]))) + 0.25 * jnp.expm1(0.6 * (p[0] - p[1]))
        return jnp.exp(0.3 * p[0]) * jnp.sqrt(growth), before / 0.6 * growth + 0.25 * (1 - growth) / 0.4

    def exact(p):
        mean, variance = moments(p)
        return dist.Normal(mean, jnp.sqrt(variance + 0.01)).log_prob(2.0)

    def mean_square(p):
        return (dsx.simulate(model(p), rng_key=KEY, predict_times=[2.0], n_simulations=20_000).states ** 2).mean()

    p = jnp.array([1.4, 0.6])
    assert run(model(p), [2.0], dsx.Filter(), times=[2.0]).method == "KFConfig"
    ours = jax.value_and_grad(lambda p: run(model(p), [2.0], dsx.Filter(), times=[2.0]).log_likelihood)(p)
    for actual, expected in zip(ours, jax.value_and_grad(exact)(p), strict=True):
        close(actual, expected)
    expected = jax.value_and_grad(lambda p: moments(p)[0] ** 2 + moments(p)[1])(p)
    for actual, wanted in zip(jax.value_and_grad(mean_square)(p), expected, strict=True):
        close(actual, wanted, 0.02)


@pytest.mark.long
def test_a_latent_force_and_a_threshold_against_draws():
    def model(threshold):
        return ode_model(
            np.ones(1),
            lambda x, u, t, push: crowding(threshold)(x, u, t) * (1 + push),
            latent_forces={"push": dsx.Matern(1.5, 2.0, 0.02)},
            t0=0,
        )

    def last(threshold):
        return dsx.simulate(model(threshold), rng_key=KEY, predict_times=[4.0], n_simulations=1000).states[:, 0, 0]

    draws, pull_back = jax.vjp(last, 3.0)
    close(pull_back(jnp.full(1000, 1e-3))[0], jax.grad(crowded)(3.0, t=4.0), 2e-3)
    for handler in HANDLERS.values():
        filtered = run(model(3.0), [np.nan], handler, times=[4.0]).filtered
        close(filtered.mean[0, 0], draws.mean(), 1e-3)
        close(filtered.std[0, 0] / draws.std(), 1, 0.07)


def test_noise_carries_a_state_over_a_switch():
    def model(p):
        drift = lambda x, u, t: -p[0] * jnp.sign(x - p[1])  # noqa: E731
        return ode_model(dist.Laplace(0.0, 0.5), drift, lambda x, u, t: dist.Normal(x, 0.2), diffusion_coefficient=p[2])

    p = jnp.array([1.0, 0.0, 1.0])
    drawn = dsx.simulate(model(p), rng_key=KEY, predict_times=np.arange(30.0), n_simulations=200)
    close(abs(drawn.states).mean(), 0.5, 0.03)  # the start is the stationary law

    y = np.asarray(drawn.observations[0, :, 0])
    grid = np.linspace(-6, 6, 600)
    step = stats.norm.pdf(grid, (grid - np.sign(grid) / 256)[:, None], 1 / 16)
    step = np.linalg.matrix_power(step / step.sum(1, keepdims=True), 256)
    weights, exact = np.exp(-2 * abs(grid)) / np.exp(-2 * abs(grid)).sum(), 0.0
    for value in y:
        weights = weights * stats.norm.pdf(value, grid, 0.2)
        exact, weights = exact + np.log(weights.sum()), weights / weights.sum() @ step

    ours = jax.jit(jax.value_and_grad(lambda p: run(model(p), y, dsx.UKFConfig()).log_likelihood))
    value, gradient = ours(p)
    assert abs(value - exact) < 1.5
    close(gradient, differences(lambda p: ours(p)[0], p, 1e-4), 1e-4)
    assert np.isfinite(ours(jnp.array([1.0, 0.0, 0.05]))[0])  # the mean slides, and the noise still frees it


def test_sliding_and_endless_switching_are_named():
    def sliding(x, u, t):
        return -jnp.sign(x)

    with pytest.raises(ValueError, match=r"t = 1\.5: the state slides"):
        paths(sliding, np.array([1.5]), "solve_ivp")
    with pytest.raises(ValueError, match=r"t = 1\.5: the state slides"):
        float(run(ode_model(np.array([1.5]), sliding, t0=0), NOISE, dsx.Filter(), times=TIMES).log_likelihood)
    traced = jax.jit(lambda start: paths(sliding, start, "solve_ivp"))(jnp.array([1.5]))
    close(traced[:2, 0], [0.5, np.nan], allow_nan=True)
    with pytest.raises(ValueError, match="switched 100,000 times"):
        dsx.solve_ivp(lambda t, x, v: -jnp.sign(x) - v, (0, 100), [1.0], v0=[0.0], t_eval=[100], order=3)
    with pytest.raises(ValueError, match="too fast to follow"):
        paths(lambda x, u, t: jnp.sign(jnp.sin(1 / (1 - t)))[None], np.zeros(1), "solve_ivp")
    with pytest.raises(ValueError, match=r"t = (2|1\.9999\d*):.*blows up"):
        paths(lambda x, u, t: jnp.where(t > 1, x**2, 1.0) + (t > 5), np.zeros(1), "solve_ivp")


@pytest.mark.parametrize("kind", KINDS)
def test_fit_and_nuts_recover_a_switch(kind):
    drift, path, truth = KINDS[kind]
    y = np.asarray(path(truth)) + NOISE

    @dsx.ODEFilter()
    def model():
        at = numpyro.sample("at", dist.Uniform(1.5, 9.5))
        dsx.sample("y", ode_model(np.ones(1), drift(at), t0=0), obs_times=TIMES, obs_values=y)

    grid = np.linspace(truth - 0.5, truth + 0.5, 2001)
    weights = jax.nn.softmax(jax.vmap(lambda p: dist.Normal(path(p), 0.1).log_prob(y).sum())(grid))
    mean = weights @ grid
    std = np.sqrt(weights @ (grid - mean) ** 2)
    assert abs(dsx.fit(model).params["at"] - mean) < 0.1 * std
    sampler = MCMC(
        NUTS(model, init_strategy=init_to_value(values={"at": 7.0})),
        num_warmup=150,
        num_samples=400,
        progress_bar=False,
    )
    sampler.run(KEY)
    draws = sampler.get_samples()["at"]
    assert abs(draws.mean() - mean) < 0.3 * std and 0.8 < draws.std() / std < 1.25


@pytest.mark.long
def test_a_hessian_through_nested_solves():
    def end(stop):
        return dsx.solve_ivp(lambda t, y: -y * (t < stop), (0, 1), [1.0], t_eval=[1.0]).mean[0, 0]

    close(jax.hessian(end)(0.5), np.exp(-0.5), 1e-6)
