import numpy as np
import pytest

import dynx as dsx
from tests.helpers import close

RNG = np.random.default_rng(0)


def test_one_sensor_gives_crps_and_missing_entries_are_left_out():
    draws, outcomes = RNG.normal(size=(300, 3, 2)), np.array([[0.5, np.nan], [np.nan, -2], [np.nan, np.nan]])
    each = dsx.crps(draws, outcomes)
    close(dsx.energy_score(draws, outcomes), [each[0, 0], each[1, 1], np.nan], allow_nan=True)
    close(dsx.energy_score(draws[:, :1, 0], [0.5]), each[:1, 0])


def test_a_standard_normal_path_has_its_closed_form():
    # E‖X‖ is √(π / 2) in two dimensions, and X - X' is √2 times as wide.
    score = dsx.energy_score(RNG.normal(size=(3000, 2)), [0, 0], over_time=True)
    close(score, np.sqrt(np.pi / 2) * (1 - 0.5**0.5), 0.015)


def test_the_true_correlation_scores_best():
    def draws(correlation, shape):
        return RNG.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], shape)

    outcomes = draws(0.9, 300)
    right, wrong = (dsx.energy_score(draws(own, (100, 300)), outcomes).mean() for own in (0.9, -0.9))
    assert right < wrong - 0.05


def test_outcomes_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="The outcomes have shape"):
        dsx.energy_score(np.zeros((5, 3, 2)), np.zeros((2, 3)))
