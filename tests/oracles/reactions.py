"""Reactions by the master equation, and by the linear noise approximation, in NumPy and SciPy."""

import numpy as np
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.linalg import expm


def generator(states, changes, rates):
    """The rate from each of `states` to each other. What leaves them is lost."""
    number = {tuple(x): i for i, x in enumerate(states)}
    matrix = np.zeros((len(states), len(states)))
    for i, x in enumerate(states):
        for change, rate in zip(changes, rates(x), strict=True):
            matrix[i, i] -= rate
            if (j := number.get(tuple(x + change))) is not None:
                matrix[i, j] += rate
    return matrix


def master_log_likelihood(states, changes, rates, start, chances):
    """That of data at the times 1, 2, ..., which each state gives with `chances`, `(T, states)`."""
    step = expm(generator(states, changes, rates))
    probs, total = 1.0 * (states == start).all(1), 0.0
    for row in chances:
        probs = probs @ step * row
        total += np.log(probs.sum())
        probs /= probs.sum()
    return total


def linear_noise_log_likelihood(changes, rates, start, y, sensor, std):
    """That of `y` ~ N(x[sensor], std²) at the times 1, 2, ..., with the approximation restarted at each."""
    changes, size = np.array(changes, float), len(start)

    def moments(t, packed):
        mean, cov = packed[:size], packed[size:].reshape(size, size)
        slope = np.array([np.imag(rates(mean + 1e-20j * e)) @ changes * 1e20 for e in np.eye(size)]).T
        return np.r_[rates(mean) @ changes, (slope @ cov + cov @ slope.T + changes.T * rates(mean) @ changes).ravel()]

    mean, cov, total = np.array(start, float), np.zeros((size, size)), 0.0
    for value in y:
        packed = solve_ivp(moments, (0, 1), np.r_[mean, cov.ravel()], rtol=1e-10, atol=1e-10).y[:, -1]
        mean, cov = packed[:size], packed[size:].reshape(size, size)
        variance = cov[sensor, sensor] + std**2
        total += stats.norm.logpdf(value, mean[sensor], variance**0.5)
        gain = cov[sensor] / variance
        mean, cov = mean + gain * (value - mean[sensor]), cov - variance * np.outer(gain, gain)
    return total
