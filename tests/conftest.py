import os
from pathlib import Path

import hypothesis
import jax
import pandas as pd
import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("long", hypothesis.settings.get_profile("quick"), max_examples=500)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def double_precision(request):
    """Tests run with the flag on, so that tolerances can be tight, unless they take `x64`."""
    jax.config.update("jax_enable_x64", request.getfixturevalue("x64") if "x64" in request.fixturenames else True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=[True, False], ids=["x64", "x32"])
def x64(request):
    return request.param


@pytest.fixture(scope="session")
def data_file():
    def path(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"The reference data are not in the repository, and ../shared/data/{name} is absent.")
        return SHARED_DATA / name

    return path


@pytest.fixture(scope="session")
def table(data_file):
    return lambda name, **options: pd.read_csv(data_file(name), **options)
