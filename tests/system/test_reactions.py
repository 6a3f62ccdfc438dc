"""One declaration of reactions, run in four ways, against the master equation and closed forms."""

import contextlib
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis.extra.numpy import arrays
from scipy import integrate, stats

import dynx as dsx
from dynx.system.reactions.steps import turns
from tests.helpers import KEY, close, differences, run, unoptimized  # noqa: F401
from tests.oracles.reactions import linear_noise_log_likelihood, master_log_likelihood

SIR = np.array([[-1, 1], [0, -1]])
PATHS = 4000


def sir_rates(x, beta, gamma, population):
    return [beta * x[0] * x[1] / population, gamma * x[1]]


def model(start, changes, rates, sensor=lambda x, u, t: dist.Normal(x[-1], 1.0), accumulators=None, **options):
    reactions = dsx.ReactionStateEvolution(changes, rates, **options)
    return dsx.DynamicalModel(start, reactions, sensor, t0=0, accumulators=accumulators)


def steps(length):
    return dsx.Discretizer(dsx.euler_multinomial, max_step=length)


def drawn(dynamics, handler=None, times=(1.0,), count=PATHS, **data):
    with handler or contextlib.nullcontext():
        return np.asarray(dsx.simulate(dynamics, rng_key=KEY, predict_times=times, n_simulations=count, **data).states)


def has_moments(draws, mean, variance):
    """To within four standard errors."""
    for values, expected in ((draws, mean), ((draws - mean) ** 2, variance)):
        assert (abs(values.mean(0) - expected) <= 4 * values.std(0) / len(draws) ** 0.5).all(), values.mean(0)


@pytest.mark.parametrize("x64", [False])
def test_consett_measles(table, x64):
    cases = table("measles_consett_1948.csv", index_col="week")["cases"]
    beta, rho, population = 3.788053, 0.0578516, 38_000
    dynamics = dsx.DynamicalModel(
        initial_condition=[22_362, 1, 0],
        state_evolution=dsx.ReactionStateEvolution(
            changes=[[-1, 1, 0], [0, -1, 1]],
            rates=lambda x, u, t: [beta * x[0] * x[1] / population, 2 * x[1]],
        ),
        observation_model=lambda x, u, t: dist.NegativeBinomial2(rho * x[2], 10),
        t0=0,
        accumulators=[2],
    )
    with dsx.Filter(dsx.PFConfig(20_000)), dsx.Discretizer(dsx.euler_multinomial, max_step=1 / 7):
        result = dsx.condition(dynamics, obs_values=cases)
    assert abs(result.log_likelihood + 104.36) < 0.3


@pytest.mark.parametrize(
    ("handlers", "tolerance"),
    [([dsx.Filter(dsx.PFConfig(20_000))], 0.04), ([dsx.Filter(dsx.PFConfig(10_000)), steps(0.04)], 0.12)],
    ids=["events", "steps"],
)
def test_a_population_of_30_has_the_master_equations_likelihood_and_gradient(handlers, tolerance):
    # Some particles die out, where the sensor's mean is zero.
    y, parameters = np.array([3.0, 5, 6, 3]), np.array([1.2, 0.4, 0.7])
    states = np.array([(s, i) for s in range(28) for i in range(31 - s)])

    def exact(p):
        chances = stats.poisson.pmf(y[:, None], p[2] * states[:, 1])
        return master_log_likelihood(states, SIR, lambda x: sir_rates(x, *p[:2], 30), [27, 3], chances)

    def estimate(p):
        rates, sensor = lambda x, u, t: sir_rates(x, *p[:2], 30), lambda x, u, t: dist.Poisson(p[2] * x[1])
        return run(model([27, 3], SIR, rates, sensor), y, *handlers, times=np.arange(1, 5)).log_likelihood

    value, gradient = jax.value_and_grad(estimate)(parameters)
    assert abs(value - exact(parameters)) < tolerance
    close(gradient, differences(exact, parameters), tolerance)


def test_the_default_filter_is_the_linear_noise_approximation():
    y, parameters = np.array([70.0, 160, 230, 290]), np.array([1.4, 0.4])

    def exact(p):
        return linear_noise_log_likelihood(SIR, lambda x: np.array(sir_rates(x, *p, 1000)), [970, 30], y, 1, 1.0)

    def filtered(p):
        dynamics = model([970, 30], SIR, lambda x, u, t: sir_rates(x, *p, 1000))
        return run(dynamics, y, dsx.Filter(), times=np.arange(1, 5)).log_likelihood

    value, gradient = jax.value_and_grad(filtered)(parameters)
    close(value, exact(parameters), 1e-5)
    close(gradient, differences(exact, parameters), 1e-4)


def test_the_four_ways_converge_as_the_population_grows():
    def disagreement(population):
        dynamics = model(
            np.array([9, 1]) * (population // 10),
            SIR,
            lambda x, u, t: sir_rates(x, 1.5, 0.5, population),
            lambda x, u, t: dist.Normal(x[1] / population, 0.03),
        )
        particles = dsx.Filter(dsx.PFConfig(1000))
        ways = [dsx.ODEFilter()], [dsx.Filter()], [particles], [particles, steps(0.004)]
        return np.ptp([run(dynamics, [0.2, 0.33], *way, times=[1, 2]).log_likelihood for way in ways])

    small, middle, large = map(disagreement, (30, 1000, 30_000))
    assert small > 1 > middle > 0.05 > large


def test_forecasts_of_the_approximation_are_counts_at_any_size():
    """Few are followed event by event, and millions by leaps. Deaths alone leave a binomial count."""
    sizes, survival = np.array([3, 10**7]), np.exp(-1.5)

    def deaths(size):
        return model(size, [[-1]], lambda x, u, t: 1.5 * x, lambda x, u, t: dist.Binomial(x, 0.5))

    data = {"times": [0], "predict_times": [1.0], "rng_key": KEY}
    result = run(dsx.batched(deaths, size=sizes), [np.nan], dsx.Simulator(PATHS), dsx.Filter(), **data)
    counts = np.asarray(result.states).reshape(2, PATHS).T
    assert (counts == counts.round()).all()
    has_moments(counts, sizes * survival, sizes * survival * (1 - survival))


@pytest.mark.parametrize(
    ("sensor", "chances"),
    [
        (lambda x, u, t: dist.Binomial(x, 0.6), lambda y, x: stats.binom.pmf(y, x, 0.6)),
        (lambda x, u, t: dist.Poisson(0.6 * x), lambda y, x: stats.poisson.pmf(y, 0.6 * x)),
    ],
    ids=["binomial", "poisson"],
)
def test_the_approximation_follows_counts_down_to_zero(sensor, chances):
    y, states = np.array([22.0, 9, 3, 1, *[0] * 12]), np.arange(101)[:, None]
    exact = master_log_likelihood(states, [[-1]], lambda x: x, [100], chances(y[:, None], states[:, 0]))
    result = run(model([100], [[-1]], lambda x, u, t: x, sensor), y, dsx.Filter(), times=np.arange(1, 17))
    assert abs(result.log_likelihood - exact) < 0.5


def test_rates_that_vary_in_time_with_a_control_an_event_and_an_accumulator():
    def rates(x, u, t):
        pulse = jnp.where((t > 3.3) & (t < 3.31), 500.0, 0.0)
        return [3 + 3 * jnp.sin(2 * np.pi * t), pulse, u[0]]

    data = {"ctrl_times": [0, 60], "ctrl_values": [0.0, 1.2], "ctrl_interpolation": "linear"}
    data |= {"event_times": [30.0], "event_values": [[0, 2, 0]]}
    counts = drawn(model([0, 0, 0], np.eye(3), rates, accumulators=[2]), times=[12.0, 60.0], count=1000, **data)
    assert counts.dtype.kind == "i"
    means = np.array([[36, 5, 1.44], [180, 5, 34.56]])
    has_moments(counts - np.array([[0, 0, 0], [0, 2, 0]]), means, means)


def test_the_time_of_a_switch_has_a_gradient():
    def exact(p):
        counts = np.arange(99)
        return np.log(stats.poisson.pmf(counts, p[1] * p[0] + 2 - p[0]) @ stats.norm.pdf(9, counts))

    def estimate(p):
        dynamics = model([0], [[1]], lambda x, u, t: [jnp.where(t < p[0], p[1], 1.0)])
        return run(dynamics, [9.0], dsx.Filter(dsx.PFConfig(10_000)), times=[2.0]).log_likelihood

    close(jax.grad(estimate)(np.array([0.7, 6.0])), differences(exact, [0.7, 6.0]), 0.05)


@pytest.mark.parametrize("handler", [None, steps(0.05)], ids=["events", "steps"])
def test_a_latent_force_makes_a_cox_process(handler):
    force = dsx.Matern(0.5, 1.0, 0.5, mean=2.0, link=jnp.exp)
    dynamics = model([0], [[1]], lambda x, u, t, rate: [rate], latent_forces={"rate": force})
    mean = np.exp(2 + 0.5**2 / 2)
    excess = integrate.quad(lambda lag: 2 * (1 - lag) * np.expm1(0.5**2 * np.exp(-lag)), 0, 1)[0]
    has_moments(drawn(dynamics, handler), mean, mean + mean**2 * excess)


def test_gamma_noise_on_a_rate():
    """Each of 200 survives with the chance exp(-0.8 Γ), for one gamma variable Γ. Arrivals are negative binomial."""
    rates, noise = lambda x, u, t: [0.8 * x[0], 5.0], {"death": 0.4, "arrival": 0.5}
    dynamics = model([200, 0], [[-1, 0], [0, 1]], rates, names=list(noise), rate_noise=noise)
    one, both = (1 + 0.4**2 * np.array([0.8, 1.6])) ** -(0.4**-2)
    mean = np.array([200 * one, 5])
    variance = np.array([200 * one + 200 * 199 * both - mean[0] ** 2, 5 + 25 * 0.5**2])
    for handler in (None, steps(0.25)):
        has_moments(drawn(dynamics, handler), mean, variance)
    approximate = run(dynamics, [np.nan], dsx.Filter(), times=[1.0]).filtered
    close(approximate.mean[0], mean, 1e-6)
    np.testing.assert_allclose(approximate.std[0] ** 2, variance, rtol=0.05)


def test_in_one_long_step_rivals_share_a_multinomial_draw_and_pairs_take_what_is_left():
    changes = [[-1, 1, 0, 0, 0], [-2, 0, 0, 1, 0], [-1, 0, 1, 0, 0], [0, 0, 0, 0, 1]]
    dynamics = model([50, 0, 0, 0, 0], changes, lambda x, u, t: [x[0], 50 * x[0] * (x[0] - 1), 0.5 * x[0], 7.0])
    counts = drawn(dynamics, steps(1.0))[:, 0]
    chances = np.array([2, 1]) / 3 * -np.expm1(-1.5)
    has_moments(counts[:, [1, 2, 4]], np.r_[50 * chances, 7], np.r_[50 * chances * (1 - chances), 7])
    assert set(counts[:, 0]) == {0, 1}
    assert (counts @ [1, 1, 1, 2, 0] == 50).all()


def faulty(loss=lambda x: 0.3 * x[0], gain=lambda x: 0.5, start=(5, 0)):
    reactions = dsx.ReactionStateEvolution(
        [[-1, 1], [1, 0]], lambda x, u, t: [loss(x), gain(x)], names=["loss", "gain"]
    )
    return dsx.DynamicalModel(start, reactions, lambda x, u, t: dist.Normal(x[0], 1.0), t0=0, state_names=["A", "B"])


@pytest.mark.parametrize(
    ("dynamics", "handler", "message"),
    [
        (faulty(gain=lambda x: np.nan), steps(1.0), "rate of reaction 'gain' is nan"),
        (faulty(loss=lambda x: 2.0), None, "reaction 'loss' takes state 'A' below zero"),
        (faulty(start=(5, 0.5)), None, "state 'B' is 0.5 at the start"),
        (faulty(start=dist.Normal(np.ones(2))), steps(0.1), "whole numbers, and the initial_condition Normal"),
    ],
)
def test_a_simulation_names_the_fault_though_few_paths_have_it(dynamics, handler, message):
    with pytest.raises(ValueError, match=message):
        drawn(dynamics, handler, count=100)


def test_a_process_that_explodes_ends_with_the_cure():
    with pytest.raises(ValueError, match=r"more than 10,000,000 events between t = 0 and 1.*euler_multinomial"):
        drawn(model([50], [[1]], lambda x, u, t: x**2), count=1)


@hypothesis.given(arrays(int, (5, 3), elements=st.integers(-2, 2)))
def test_reactions_that_fire_in_one_turn_share_no_source(changes):
    stoichiometry = dsx.ReactionStateEvolution(changes, lambda x, u, t: x).stoichiometry
    groups = turns(stoichiometry)
    assert sorted(itertools.chain(*groups)) == np.flatnonzero((changes < 0).any(1)).tolist()
    assert all((changes[group] < 0).sum(0).max() == 1 for group in groups)


@pytest.mark.parametrize(
    ("dynamics", "handlers", "message"),
    [
        (faulty(gain=lambda x: 3.5 - x[1]), [dsx.Filter(dsx.PFConfig())], "rate of reaction 'gain' is -0.5"),
        (faulty(loss=lambda x: -x[0]), [dsx.Filter()], "rate of reaction 'loss' is -5"),
        (faulty(), [dsx.Filter(), steps(0.1)], r"needs Filter\(PFConfig\(\)\)"),
    ],
)
def test_a_filter_names_the_fault_and_drops_no_particle_for_it(dynamics, handlers, message):
    with pytest.raises(ValueError, match=message):
        run(dynamics, [5.0], *handlers, times=[1.0])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ([1, -1], {}, "a row for each reaction"),
        ([[1], [-0.5]], {"names": ["birth", "death"]}, "whole numbers, and reaction 'death'"),
        ([[1], [-1]], {"names": ["birth"]}, "a different name for each of the 2"),
        ([[1], [-1]], {"rate_noise": {"death": 0.1}}, "'death', which is no reaction"),
        ([[1], [-1]], {"rate_noise": {1: -0.1}}, "rate_noise of reaction 1 must be zero or positive"),
        ([[1, 0], [-1, 0]], {}, "changes has 2 columns, but the state has 1"),
        ([[1]], {}, r"rates must have shape \(1,\)"),
    ],
)
def test_a_wrong_declaration_is_refused(changes, options, message):
    with pytest.raises(ValueError, match=message):
        drawn(model([1], changes, lambda x, u, t: [1.0, x[0]], **options))
