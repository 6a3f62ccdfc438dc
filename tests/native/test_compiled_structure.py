"""Speed depends on the loops being compiled whole. These tests see when one is not, without timing."""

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


def nine_states(p, y):
    dynamics = ode_model(jnp.ones(9), lambda x, u, t: p[0] * x * (1 - x[::-1]), lambda x, u, t: dist.Normal(x[:2]))
    return run(dynamics, y[:4], dsx.ODEFilter()).log_likelihood


def counts(p, y):
    return run(ar1_model(lambda x, u, t: dist.NegativeBinomial2(jnp.exp(x), p[0])), y[:, 0]).log_likelihood


def sde(p, y):
    dynamics = ode_model(dist.Normal(jnp.ones(2)), lambda x, u, t: p[0] * jnp.sin(x[::-1]), diffusion_coefficient=p[1])
    return run(dynamics, y, dsx.Filter()).log_likelihood


def gaps(p, y):
    dynamics = dsx.LTI_continuous(jnp.array([[-p[0], 0], [p[0], -p[1]]]), np.eye(2), np.eye(2), p[2] * jnp.eye(2))
    return run(dynamics, y[:4], dsx.Filter(), times=[0, 0.25, 2, 24]).log_likelihood


def force(p, y):
    rate = dsx.Matern(1.5, p[0], p[1], link=jnp.exp)
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t, f: f - jnp.exp(x), latent_forces={"f": rate})
    dynamics = dsx.DynamicalModel(dist.Normal(), evolution, lambda x, u, t: dist.NegativeBinomial2(jnp.exp(x), p[2]))
    return run(dynamics, np.ones(len(y)), dsx.ODEFilter()).log_likelihood


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices have no back end of dynx's own")
@pytest.mark.parametrize("function", [linear, complete, euler, ode, nine_states, counts, sde, force, gaps])
@pytest.mark.parametrize("per_device", [False, True], ids=["alone", "as a parallel chain"])
def test_the_whole_gradient_is_one_native_call(function, per_device):
    gradient, args = jax.value_and_grad(function), (jnp.ones(3), np.zeros((5000, 2)))
    lowered = jax.pmap(gradient).lower(*(x[None] for x in args)) if per_device else jax.jit(gradient).lower(*args)
    text = lowered.as_text()
    # An SDE of two states holds the grid in reserve: one call before that branch, one in it, and one after.
    assert len(re.findall(r"custom_call @dynx_", text)) == (3 if function is sde else 1)
    assert "stablehlo.while" not in text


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
