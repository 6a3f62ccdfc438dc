"""Speed depends on how XLA compiles the loops. These tests see a fall off that cliff without timing."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import dynx as dsx
from tests.helpers import ar1_model, lorenz, ode_model, run


def linear(p, y, size=4):
    A, H = 0.5 * np.eye(size) + 0.1 * np.eye(size, k=1), np.eye(2, size)
    dynamics = dsx.DynamicalModel(
        dist.MultivariateNormal(jnp.zeros(size), jnp.eye(size)),
        lambda x, u, t, t_next: dist.MultivariateNormal(p[0] * A @ x, p[1] * jnp.eye(size)),
        lambda x, u, t: dist.MultivariateNormal(H @ x, p[2] * jnp.eye(2)),
    )
    return run(dynamics, y, dsx.Filter(), times=np.arange(len(y))).log_likelihood


def complete(p, y):
    """Traced data might have gaps; these are known to have none."""
    return linear(p, np.zeros(y.shape))


def euler(p, y):
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: lorenz(x, p[0]), p[1])
    dynamics = dsx.DynamicalModel(dist.Normal(jnp.ones(3)), evolution, lambda x, u, t: dist.Normal(x[:2], p[2]))
    return run(
        dynamics, y, dsx.Filter(dsx.EKFConfig()), dsx.Discretizer(), times=0.01 * np.arange(len(y))
    ).log_likelihood


def ode(p, y):
    return run(ode_model(p[1:], lambda x, u, t: p[0] * x * (1 - x[::-1])), y, dsx.ODEFilter()).log_likelihood


def counts(p, y):
    return run(ar1_model(lambda x, u, t: dist.NegativeBinomial2(jnp.exp(x), p[0])), y[:, 0]).log_likelihood


def computations(text):
    return {match[1]: match[2] for match in re.finditer(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)}


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.__version_info__ < (0, 12),
    reason="older and other back ends have other rules",
)
@pytest.mark.parametrize("function", [linear, complete, euler, ode, counts])
def test_the_loops_over_time_are_native(function):
    text = jax.jit(jax.value_and_grad(function)).lower(jnp.ones(3), np.zeros((5000, 2))).compile().as_text()
    bodies = computations(text)
    for name in re.findall(r"body=%([\w.\-]+)", text):
        assert not re.search(r"custom-call\(|kind=kCustom| dot\(", bodies[name]), "a loop calls a library"
        if "dynamic-update-slice" in bodies[name] and not re.search(r" (call|while)\(", bodies[name]):
            assert "[5000" not in bodies[name], "an innermost loop touches arrays as long as the series"
    assert "xla_cpu_small_call" in text


@pytest.mark.parametrize("missing", [False, True])
def test_a_million_steps_need_under_a_gigabyte(missing):
    y = np.where(np.arange(2_000_000).reshape(-1, 2) == 5 * missing - 1, np.nan, 0.0)
    compiled = jax.jit(jax.value_and_grad(lambda p: linear(p, y))).lower(jnp.ones(3)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e8


def test_importing_dynx_leaves_the_slow_libraries_for_later():
    check = (
        "import sys, dynx; "
        "print([m for m in ('pandas', 'matplotlib', 'arviz', 'diffrax', 'xarray', 'narwhals') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"
