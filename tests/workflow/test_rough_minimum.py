"""A minimum is found, in few calls, where the value and the gradient have small jumps, as a grid's do."""

import numpy as np
import pytest

from dynx.workflow.optimizer import minimize


@pytest.mark.parametrize("seed", range(20))
def test_jumps_spoil_neither_the_minimum_nor_its_spread(seed):
    rng, calls = np.random.default_rng(seed), []
    stds = np.array([0.05, 0.3, 2.0])[: 1 + seed % 3]
    waves = 1e6 * rng.normal(size=(1 + len(stds), len(stds)))

    def objective(x):
        calls.append(x)
        z, noise = x / stds, 0.003 * np.sin(waves @ x)
        return (z**2 / 2 + z**4 / 100).sum() + noise[0], (z + z**3 / 25 + noise[1:]) / stds

    found = minimize(objective, 5 * stds * rng.normal(size=len(stds)))
    assert (abs(found.point) < 0.1 * stds).all()
    np.testing.assert_allclose(np.linalg.norm(found.axes * found.stds, axis=1), stds, rtol=0.05)
    assert len(calls) < 40 * len(stds)
