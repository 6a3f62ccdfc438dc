import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.funsor import config_enumerate, enum
from numpyro.contrib.funsor import log_density as enumerated_density
from numpyro.infer import MCMC, NUTS, SVI, Predictive, TraceEnum_ELBO
from numpyro.infer.util import log_density
from scipy import special

import dynx as dsx
from tests.helpers import KEY, close, ode_model, run

RNG = np.random.default_rng(0)
SLOPES, Y = np.array([0.2, 0.5, 0.9]), RNG.normal(size=(3, 3, 3))


def build(a):
    return dsx.DynamicalModel(
        dist.Normal(jnp.zeros(3)), lambda x, u, t, t_next: dist.Normal(a * x), lambda x, u, t: dist.Normal(x)
    )


def one(a, y):
    return run(build(a), y).log_likelihood


@dsx.Filter()
def panel(y, subsample_size=None):
    with numpyro.plate("series", 3, subsample_size=subsample_size):
        return dsx.sample("f", dsx.batched(build, a=SLOPES), obs_times=np.arange(3), obs_values=y)


def test_sizes_that_coincide():
    close(panel(Y).log_likelihood, list(map(one, SLOPES, Y)))
    assert Predictive(panel, num_samples=2)(KEY, None)["f"].shape == (2, 3, 3, 3)


def test_subsampling_picks_data_and_parameters_together():
    subsampled = jax.jit(lambda index: log_density(panel, (Y, 2), {}, {"series": index})[0])
    close(subsampled(jnp.array([2, 0])), 1.5 * (one(SLOPES[2], Y[2]) + one(SLOPES[0], Y[0])))


def test_nested_plates_and_their_gradient():
    y = RNG.normal(size=(2, 3, 3, 3))

    def total(by_group, by_series):
        with dsx.Filter(), numpyro.plate("group", 2, dim=-2), numpyro.plate("series", 3, dim=-1):
            dynamics = dsx.batched(lambda g, s: build(g * s), g=by_group[:, None], s=by_series)
            return dsx.sample("f", dynamics, obs_times=np.arange(3), obs_values=y).log_likelihood.sum()

    def looped(by_group, by_series):
        return sum(one(by_group[i] * by_series[j], y[i, j]) for i, j in np.ndindex(2, 3))

    ours, expected = (jax.value_and_grad(f, (0, 1))(jnp.array([1.0, -1]), jnp.asarray(SLOPES)) for f in (total, looped))
    close(*(np.hstack(jax.tree.leaves(each)) for each in (ours, expected)))


RAGGED = pd.DataFrame({"who": list("bbbaaaab"), "t": [0.5, 1, 3, 0, 0.2, 2, 2.5, 1], "y": RNG.normal(size=8)}).iloc[:-1]


@pytest.mark.parametrize(
    ("handlers", "tolerance"),
    [
        ([dsx.Smoother(), dsx.Discretizer(max_step=0.3)], 1e-8),
        ([dsx.ODEFilter(2, smooth=True)], 1e-8),
        ([dsx.PFConfig(12_000)], 0.06),
    ],
    ids=["Discretizer", "ODEFilter", "PF"],
)
def test_series_of_unequal_length(handlers, tolerance):
    def build(rate):
        return ode_model(
            np.ones(1),
            lambda x, u, t, f: f - rate * x,
            lambda x, u, t: dist.Normal(x),
            latent_forces={"f": dsx.Matern(0.5, 1, 1)},
        )

    parts, rates = [part for _, part in RAGGED.groupby("who")], np.array([0.5, 2.0])
    result = run(dsx.batched(build, rate=rates), RAGGED[::-1], *handlers, times="t", group="who")
    lists = run(
        dsx.batched(build, rate=rates),
        [p["y"].to_numpy() for p in parts],
        *handlers,
        times=[p["t"].to_numpy() for p in parts],
    )
    close(lists.log_likelihood, result.log_likelihood)
    for index, (label, part) in enumerate(zip("ab", parts, strict=True)):
        alone = run(build(rates[index]), part["y"], *([] if tolerance > 1e-3 else handlers), times=part["t"])
        close(result.log_likelihood[index], alone.log_likelihood, tolerance)
        close(result.to_frame().loc[label], alone.to_frame(), tolerance)


def test_forecasts_and_controls_for_each_series():
    table = RAGGED.assign(t=[0, 1, 2, 0, 1, 2, 3])
    dynamics = dsx.LTI_discrete(1, 0, 1, 1, B=1, initial_cov=0)
    controls = pd.DataFrame({"who": ["a", "b", "b"], "t": [0, 0, 2], "u": [1.0, 2, 0]})
    result = run(
        dynamics,
        table,
        dsx.Simulator(4),
        dsx.Filter(),
        times="t",
        group="who",
        ctrl_values=controls,
        predict_times=[5],
        rng_key=KEY,
    )
    close(result.states[..., 0, 0], [[5] * 4, [4] * 4])


def regime_model(y, closed_over=False):
    z = numpyro.sample("z", dist.Categorical(jnp.array([0.2, 0.3, 0.5])), infer={"enumerate": "parallel"})
    a = jnp.asarray(SLOPES)[z] * numpyro.sample("scale", dist.Normal(1.0, 0.01))
    with dsx.Filter():
        dsx.sample("f", build(a) if closed_over else dsx.batched(build, a=a), obs_times=np.arange(3), obs_values=y)


def test_enumeration():
    y, at = 2 * Y[0], {"scale": 1.0}
    terms = np.log([0.2, 0.3, 0.5]) + [one(a, y) for a in SLOPES]
    expected = special.logsumexp(terms) + dist.Normal(1.0, 0.01).log_prob(1.0)
    close(enumerated_density(enum(config_enumerate(regime_model), -1), (y,), {}, at)[0], expected)

    def guide(y):
        numpyro.sample("scale", dist.Delta(1.0))

    svi = SVI(regime_model, guide, numpyro.optim.Adam(0.1), TraceEnum_ELBO(max_plate_nesting=0))
    close(-svi.evaluate(svi.init(KEY, y), y), expected)

    mcmc = MCMC(NUTS(regime_model), num_warmup=100, num_samples=1000, progress_bar=False)
    mcmc.run(KEY, y)
    z = dsx.to_arviz(mcmc, regime_model, y)["posterior"]["z"].values
    close(np.bincount(z.ravel(), minlength=3) / 1000, special.softmax(terms), 0.05)


def test_a_closure_over_a_batch_axis_is_refused():
    with pytest.raises(ValueError, match=r"'z'.*batched"):
        enumerated_density(enum(config_enumerate(regime_model), -1), (Y[0], True), {}, {"scale": 1.0})

    def hidden():
        with dsx.Filter(), numpyro.plate("series", 3):
            dsx.sample("f", build(numpyro.sample("a", dist.Uniform())), obs_times=np.arange(3), obs_values=Y)

    with pytest.raises(ValueError, match=r"'a'.*batched"):
        handlers.trace(handlers.seed(hidden, 0)).get_trace()


def workers(*arguments):
    script = Path(__file__).with_name("sharding_worker.py")
    running = [
        subprocess.Popen(
            [sys.executable, script, *map(str, each)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for each in arguments
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in running]
    finally:
        for process in running:
            process.kill()
    assert [process.returncode for process in running] == [0] * len(running), "\n".join(outputs)


def test_sharding_over_devices_and_parallel_chains():
    workers([])


def test_sharding_over_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workers([port, 0], [port, 1])
