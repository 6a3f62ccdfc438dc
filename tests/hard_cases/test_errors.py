"""Bad input gets a short error that names the cause and the cure; traced, it gives -inf."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import dynx as dsx
from tests.helpers import ar1_model, ode_model, run

Y, ONE, TWO = np.array([1.0, 2, 0, 1]), dsx.LTI_discrete(0.9, 1, 1, 1), dsx.LTI_discrete(0.9, 1, [[1], [1]], 1)
COUNTS, OU = ar1_model(lambda x, u, t: dist.Poisson(jnp.exp(x))), dsx.LTI_continuous(-1, 1, 1, 1)
VOLATILITY, CHAIN = (
    ar1_model(lambda x, u, t: dist.Normal(0.0, jnp.exp(x))),
    dsx.HMM(np.eye(2), dist.Normal(jnp.arange(2.0)), [0.5, 0.5]),
)
DECAY = ode_model(np.ones(1), lambda x, u, t: -x)


def sde(drift, diffusion=None, **options):
    evolution = dsx.ContinuousTimeStateEvolution(drift, diffusion, **options)
    return run(dsx.DynamicalModel(np.ones(2), evolution, lambda x, u, t: dist.Normal(x[0])), Y)


ERRORS = [
    ("no handler.*Filter", lambda: dsx.condition(ONE, obs_times=range(4), obs_values=Y)),
    ("no handler.*ArviZ", lambda: dsx.sample("f", ONE, obs_times=range(4), obs_values=Y)),
    ("wrong order.*with Filter", lambda: run(OU, Y, dsx.Discretizer(), dsx.Filter())),
    ("wrong order", lambda: run(OU, Y, dsx.Filter(), dsx.Simulator())),
    ("Keep one", lambda: run(ONE, Y, dsx.Filter(), dsx.Smoother())),
    ("Remove the Discretizer", lambda: run(DECAY, Y, dsx.ODEFilter(), dsx.Discretizer())),
    (r"Filter\(\)\(model\)", lambda: dsx.Filter(lambda: None)),
    (r"Filter\(EKFConfig\(\)\)", lambda: dsx.Filter(dsx.EKFConfig)),
    ("KFConfig.*QuadratureConfig", lambda: run(COUNTS, Y, dsx.KFConfig())),
    ("mean does not depend.*QuadratureConfig", lambda: run(VOLATILITY, Y, dsx.EKFConfig())),
    ("UKFConfig.*QuadratureConfig", lambda: run(VOLATILITY, Y, dsx.UKFConfig())),
    ("EnKFConfig.*PFConfig", lambda: run(COUNTS, Y, dsx.EnKFConfig())),
    ("categorical.*HMMConfig", lambda: run(CHAIN, Y, dsx.EKFConfig())),
    ("HMMConfig.*KFConfig", lambda: run(ONE, Y, dsx.HMMConfig())),
    ("SwitchingConfig needs.*regimes", lambda: run(ONE, Y, dsx.SwitchingConfig())),
    ("Diffuse.*KFConfig", lambda: run(dsx.structural({"level": dsx.Level(1.0)}, 1.0), Y, dsx.PFConfig())),
    (r"discrete. Use Filter", lambda: run(ONE, Y, dsx.ODEFilter())),
    (r"diffusion_coefficient. Use Filter", lambda: run(OU, Y, dsx.ODEFilter())),
    (
        "exact_linear needs",
        lambda: run(ode_model(np.ones(1), lambda x, u, t: -(x**3)), Y, dsx.Filter(), dsx.Discretizer(dsx.exact_linear)),
    ),
    ("transposed", lambda: run(TWO, np.ones((2, 4)), times=range(4))),
    ("transposed", lambda: run(ONE, np.ones((1, 4)), times=range(4))),
    (r"should be \(4, 2\)", lambda: run(TWO, np.ones((4, 3)))),
    (r"should be \(4, 2\)", lambda: run(TWO, Y)),
    (r"should be \(4, 1\)", lambda: run(ONE, np.ones((4, 4)))),
    ("obs_times has length 3", lambda: run(ONE, Y, times=range(3))),
    ("obs_times is missing", lambda: dsx.Filter()(dsx.condition)(ONE, obs_values=Y)),
    ("sorted, but row 2", lambda: run(ONE, Y, times=[0, 2, 1, 3])),
    ("finite, but row 1", lambda: run(ONE, Y, times=[0, np.nan, 2, 3])),
    ("finite, but row 3", lambda: run(ONE, Y, times=[0, 1, 2, np.inf])),
    ("unevenly.*dt.*0, 1, 2", lambda: run(ONE, Y, times=[0, 1, 3, 4])),
    ("whole number of steps", lambda: run(ONE, Y, predict_times=[4.5])),
    ("t0 cannot be later", lambda: run(dsx.LTI_discrete(1, 1, 1, 1, t0=2), Y)),
    ("row 2, is inf", lambda: run(ONE, [1, 2, np.inf, 0])),
    ("row 1, is -1.*Poisson", lambda: run(COUNTS, [1, -1, 0])),
    ("row 2, is 2.5.*Poisson", lambda: run(COUNTS, [1, 1, 2.5])),
    ("outside the support of Binomial", lambda: run(ar1_model(lambda x, u, t: dist.Binomial(3, logits=x)), [1, 5])),
    ("column 'y', row 1.*'n/a'", lambda: run(ONE, pd.DataFrame({"y": [1, "n/a", 3]}))),
    (r"drift.*\(2,\), got \(\)", lambda: sde(lambda x, u, t: -x[0])),
    (r"drift.*\(2,\), got \(1,\)", lambda: sde(lambda x, u, t: -x[:1])),
    (r"diffusion_coefficient must have shape \(2,", lambda: sde(lambda x, u, t: -x, lambda x, u, t: jnp.ones((1, 2)))),
    (r"diffusion_coefficient must have shape \(2,", lambda: sde(lambda x, u, t: -x, lambda x, u, t: x)),
    (r"diffusion_coefficient must have shape \(2,", lambda: sde(lambda x, u, t: -x, np.ones(1))),
    ("difusion", lambda: sde(lambda x, u, t: -x, difusion=1.0)),
    ("obs_value", lambda: dsx.condition(ONE, obs_value=Y)),
    ("drift.*beta", lambda: sde(lambda x, u, t: -x, latent_forces={"beta": dsx.Matern(0.5, 1, 1)})),
    ("nu must be", lambda: dsx.Matern(2, 1, 1)),
    ("must return a NumPyro distribution", lambda: run(ar1_model(lambda x, u, t: x), Y)),
    ("Q has a negative", lambda: dsx.LTI_discrete(1, -1, 1, 1)),
    ("R must be symmetric", lambda: dsx.LTI_discrete(1, 1, [[1], [1]], [[1, 2], [2, 1]])),
    ("observation_model has a negative", lambda: run(ar1_model(lambda x, u, t: dist.Normal(x, -1.0)), Y)),
    ("state_evolution has a negative", lambda: run(ar1_model(lambda x, u, t: dist.Normal(x), q=-1.0), Y)),
    ("not stable", lambda: run(dsx.LTI_discrete(1.1, 1, 1, 1, initial_condition=dsx.Stationary()), Y)),
    ("no controls. Pass ctrl_values", lambda: run(dsx.LTI_discrete(1, 1, 1, 1, B=1), Y)),
    ("ctrl_times start at 1", lambda: run(ONE, Y, ctrl_times=[1], ctrl_values=[1.0])),
    ("controls cannot be missing", lambda: run(ONE, Y, ctrl_values=[1, np.nan, 1, 1])),
    (r"10\^8", lambda: run(OU, Y, dsx.Filter(), dsx.Discretizer(max_step=1e-9))),
    (r"10\^8", lambda: run(OU, Y, dsx.Filter(), dsx.Discretizer(substeps=10**9))),
    (r"10\^8", lambda: run(dsx.LTI_discrete(1, 1, 1, 1, dt=1e-9), Y)),
    (r"10\^8", lambda: run(DECAY, Y, dsx.ODEFilter(step_size=1e-9))),
    (r"10\^9", lambda: run(ONE, Y).sample(jax.random.key(0), 10**9)),
    ("Use Smoother", lambda: run(ONE, Y, dsx.Filter()).map_path),
]


@pytest.mark.parametrize(
    ("message", "action"), ERRORS, ids=[f"{i}-{message[:20]}" for i, (message, _) in enumerate(ERRORS)]
)
def test_error(message, action):
    with pytest.raises((ValueError, TypeError), match=f"(?s){message}") as error:
        action()
    assert len(str(error.value)) < 330


TRACED = {
    "variance": (lambda v: run(dsx.LTI_discrete(1, v, 1, 5), Y), 1.0, -0.1),
    "variance, long series": (lambda v: run(dsx.LTI_discrete(1, v, 1, 5), np.tile([1, np.nan], 500)), 1.0, -1e-6),
    "scale": (lambda v: run(ar1_model(lambda x, u, t: dist.Normal(x, v)), Y), 1.0, -1.0),
    "scale, particles": (
        lambda v: run(ar1_model(lambda x, u, t: dist.StudentT(3, x, v)), Y, dsx.PFConfig(20)),
        1.0,
        -1.0,
    ),
    "scale, ensemble": (lambda v: run(ar1_model(lambda x, u, t: dist.Normal(x, v)), Y, dsx.EnKFConfig(20)), 1.0, -1.0),
    "count": (lambda v: run(COUNTS, v * Y), 1.0, 2.5),
    "force": (lambda v: run(dsx.structural({"f": dsx.Matern(0.5, 1.0, v)}, 1.0), Y), 1.0, -1.0),
    "chances": (
        lambda v: run(dsx.HMM(jnp.array([[v, 1 - v], [0.5, 0.5]]), dist.Normal(jnp.arange(2.0)), [0.5, 0.5]), Y),
        0.5,
        1.5,
    ),
    "stationary": (lambda v: run(dsx.LTI_discrete(v, 1, 1, 1, initial_condition=dsx.Stationary()), Y), 0.5, 1.0),
    "blow-up": (
        lambda v: run(ode_model(np.ones(1), lambda x, u, t: v * x**2), Y, dsx.Filter(), dsx.Discretizer(substeps=9)),
        -1.0,
        9.0,
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_fault_gives_minus_infinity(name):
    action, good, bad = TRACED[name]
    compiled = jax.jit(lambda value: action(value).log_likelihood)
    assert np.isfinite(compiled(good))
    assert compiled(bad) == -np.inf
