"""Score a forecast against what then happened: the continuous ranked probability, energy and log scores.

See Gneiting and Raftery (2007), "Strictly proper scoring rules, prediction, and estimation".
"""

import numpy as np

from dynx.aliases import Numbers, Table
from dynx.data.tables import read_record
from dynx.results.estimates import Estimates

# Stands in for a standard deviation of zero, where the score is the absolute error.
_LEAST_STD = 1e-150
# This many draws are held against all the others at once, which bounds the memory.
_PAIRED_DRAWS = 256


def _outcomes(values: Table, shape: tuple[int, ...], names: tuple[str, ...] = ()) -> np.ndarray:
    """The outcomes in this shape. Columns that have the sensors' `names` may come in any order."""
    record = read_record("obs", None, values)
    is_named = len(names) > 1 and set(names) & set(record.columns or ())
    outcomes = np.asarray((record.with_columns("outcomes", names) if is_named else record).values)
    if outcomes.shape != shape and (*outcomes.shape, 1) != shape:
        raise ValueError(
            f"The outcomes have shape {outcomes.shape} but the forecast has {shape}. Give one for each time and sensor."
        )
    return outcomes.reshape(shape)


def crps(forecast: Estimates | Numbers, outcomes: Table) -> np.ndarray:
    """The continuous ranked probability score of each outcome, in its units; lower is better.

    Args:
        forecast: Draws, `(n, T, m)`, or `result.predicted_observations`, taken as Gaussian.
        outcomes: What happened, `(T, m)`, or `(T,)` for one sensor.

    Returns:
        A score for each time and sensor, `(T, m)`.

    Examples:
        >>> dsx.crps(np.array([[0.0], [2.0]]), [3.0]).tolist()
        [1.5]
    """
    if isinstance(forecast, Estimates):
        import scipy.stats

        error = _outcomes(outcomes, forecast.mean.shape, forecast.names) - np.asarray(forecast.mean)
        std = np.asarray(forecast.std, float)
        z = error / np.maximum(std, _LEAST_STD)
        normal = scipy.stats.norm
        return error * (2 * normal.cdf(z) - 1) + std * (2 * normal.pdf(z) - np.pi**-0.5)
    # E|X - y| - E|X - X'| / 2. The second term is a weighted sum of the sorted draws.
    draws = np.sort(np.asarray(forecast, float), axis=0)
    weights = (2 * np.arange(len(draws)) + 1 - len(draws)) / len(draws) ** 2
    return abs(draws - _outcomes(outcomes, draws.shape[1:])).mean(0) - np.tensordot(weights, draws, 1)


def energy_score(draws: Numbers, outcomes: Table, *, over_time: bool = False) -> np.ndarray:
    """The energy score of joint draws, E‖X - y‖ - E‖X - X'‖ / 2; lower is better. For one value it is `crps`.

    The distances are Euclidean, so put the sensors in like units first.

    Args:
        draws: `(n, T, m)`, or `(n, T)` for one sensor, such as a simulation's `observations`.
        outcomes: What happened, `(T, m)`, or `(T,)` for one sensor. Missing entries are left out.
        over_time: Whether to score the whole path at once, and not each time's sensors.

    Returns:
        A score for each time, `(T,)`, or one for the path; NaN where every entry is missing.

    Examples:
        >>> dsx.energy_score([[[0.0, 0.0]], [[3.0, 4.0]]], [[3.0, 4.0]]).tolist()
        [1.25]
    """
    from scipy.spatial.distance import cdist

    if isinstance(draws, Estimates):
        raise TypeError("energy_score takes joint draws, such as a Simulator's observations. For this, use log_score.")
    values = np.asarray(draws, float)
    if values.ndim not in (2, 3) or not values.size:
        raise ValueError(f"The draws must have shape (n, T, m) or (n, T), got {values.shape}. Score each series apart.")
    truth = _outcomes(outcomes, values.shape[1:]).reshape(1 if over_time else values.shape[1], -1)

    def score(points: np.ndarray, outcome: np.ndarray) -> float:
        if not (seen := ~np.isnan(outcome)).any():
            return np.nan
        errors = points[:, seen] - outcome[seen]
        apart = sum(cdist(errors[i : i + _PAIRED_DRAWS], errors).sum() for i in range(0, len(errors), _PAIRED_DRAWS))
        return np.linalg.norm(errors, axis=1).mean() - apart / len(errors) ** 2 / 2

    scores = np.array(list(map(score, values.reshape(-1, *truth.shape).swapaxes(0, 1), truth)))
    return scores.reshape(()) if over_time else scores


def log_score(forecast: Estimates, outcomes: Table) -> np.ndarray:
    """The log density of each time's outcomes under a Gaussian forecast; higher is better.

    For data that are not Gaussian, use `result.step_log_likelihood`.

    Args:
        forecast: Means and covariances, such as `result.predicted_observations`.
        outcomes: What happened, `(T, m)`, or `(T,)` for one sensor. Missing entries are left out.

    Returns:
        A score for each time, `(T,)`; NaN where every entry is missing.

    Examples:
        >>> noise = dsx.LTI_discrete(0, 0.5, 1, 0.5)
        >>> with dsx.Filter():
        ...     result = dsx.condition(noise, obs_times=[0, 1], obs_values=[1, 2], predict_times=[2])
        >>> dsx.log_score(result.predicted_observations, [0.0]).round(3).tolist()
        [-0.919]
    """
    if not isinstance(forecast, Estimates):
        raise TypeError(
            "log_score takes a forecast with a density, such as result.predicted_observations. For draws, use crps."
        )
    error = _outcomes(outcomes, forecast.mean.shape, forecast.names) - np.asarray(forecast.mean)
    seen = ~np.isnan(error)
    error = np.nan_to_num(error)
    # A missing entry gets no error and a variance of 1 / 2π, so that its density is one.
    cov = np.where(
        seen[..., None] & seen[..., None, :], np.asarray(forecast.cov, float), np.eye(error.shape[-1]) / (2 * np.pi)
    )
    distance = (error * np.linalg.solve(cov, error[..., None])[..., 0]).sum(-1)
    return np.where(seen.any(-1), -(distance + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2, np.nan)
