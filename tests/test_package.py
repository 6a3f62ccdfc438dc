"""A latent-force fit in a new environment outside the checkout: from a wheel on 3.11, and from git on 3.13."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FIT = """
import importlib.resources, importlib.util
import numpy as np, numpyro, numpyro.distributions as dist, dynx as dsx

@dsx.ODEFilter()
def model():
    force = dsx.Matern(0.5, 2.0, numpyro.sample("scale", dist.LogNormal()))
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t, push: push - x, latent_forces={"push": force})
    dynamics = dsx.DynamicalModel(np.zeros(1), evolution, lambda x, u, t: dist.Normal(x, 0.1))
    dsx.sample("y", dynamics, obs_times=np.arange(12), obs_values=np.sin(np.arange(12) / 2))

assert 0.3 < dsx.fit(model).params["scale"] < 1.5
assert "site-packages" in dsx.__file__ and importlib.resources.files("dynx").joinpath("py.typed").is_file()
assert not any(map(importlib.util.find_spec, ["pytest", "mkdocs", "dynamax", "statsmodels", "polars"]))
"""


@pytest.mark.parametrize(
    ("version", "source"), [("3.11", "wheel"), pytest.param("3.13", "git", marks=pytest.mark.long)]
)
def test_a_plain_install_works(version, source, tmp_path):
    environment = os.environ | {"PYENV_VERSION": version}

    def call(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-3000:]

    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], env=environment, capture_output=True, check=False).returncode:
        pytest.skip(f"python{version} is not on the PATH.")
    call(python, "-m", "venv", "env")
    python, target = tmp_path / "env" / "bin" / "python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", ROOT)
        (target,) = tmp_path.glob("dynx-*.whl")
    call(python, "-m", "pip", "install", "--no-compile", target)
    call(python, "-c", FIT)
