"""Settings for all tests, doctests included."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import dynx as dsx

# Set in the environment, so that the examples' processes get them too. Tests are bound by compiling.
SETTINGS = {
    "jax_compilation_cache_dir": str(Path.home() / ".cache" / "dynx-tests"),
    "jax_persistent_cache_min_compile_time_secs": 0.2,
}
for name, value in SETTINGS.items():
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)
os.environ["MPLBACKEND"] = "Agg"
# Each core already has a test of its own, so more threads only add work.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
# Tracing makes millions of objects, and JAX's caches keep so many that a full collection takes seconds.
gc.set_threshold(50_000, 20, 100)


def pytest_sessionfinish():
    gc.freeze()  # pytest ends with several full collections


@pytest.fixture(scope="session")
def example_posteriors():
    """Small ArviZ objects for the docstrings that need one."""

    @dsx.Filter()
    def model(y):
        dynamics = dsx.structural({"level": dsx.Matern(0.5, 5.0, 1.0)}, numpyro.sample("noise", dist.HalfNormal(1.0)))
        dsx.sample("f", dynamics, obs_times=np.arange(20), obs_values=y)

    rng = np.random.default_rng(0)
    draws, y = {"noise": rng.normal(1, 0.02, 200)}, rng.normal(size=(3, 20, 1))
    return {"idata": dsx.to_arviz(draws, model, y[0]), "panel_idata": dsx.to_arviz(draws, model, y)}


@pytest.fixture(autouse=True)
def doctest_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(dsx=dsx, jax=jax, jnp=jnp, np=np, numpyro=numpyro, dist=dist)
        if any("idata" in example.source for example in request.node.dtest.examples):
            doctest_namespace.update(request.getfixturevalue("example_posteriors"))
