"""The textbook extended Kalman filter and smoother, in covariance form, with numerical Jacobians."""

import numpy as np
import scipy.integrate
from scipy.stats import multivariate_normal


def jacobian(function, x):
    return np.column_stack([np.imag(function(x + 1e-30j * e)) / 1e-30 for e in np.eye(len(x))])


def discrete_step(function, Q):
    return lambda mean, t0, t1: (function(mean), jacobian(function, mean), Q)


def continuous_step(drift, W):
    """The mean, transition matrix and added covariance over a gap, from the moment equations."""

    step = spread_step(lambda mean, _: drift(mean), W)
    return lambda mean, t0, t1: step(mean, t0, t1, 0 * W)


def spread_step(drift, W):
    """`continuous_step` for a `drift(mean, cov)` that reads the state's covariance. Its slope is that at no spread."""

    def step(mean, t0, t1, start_cov):
        def rates(t, flat):
            mean, slope, cov = np.split(flat.reshape(-1, len(W)), [1, 1 + len(W)])
            whole = slope @ start_cov @ slope.T + cov
            J = jacobian(lambda x: drift(x, 0 * whole), mean[0])
            return np.vstack([drift(mean[0], whole), J @ slope, J @ cov + cov @ J.T + W]).ravel()

        start = np.vstack([mean, np.eye(len(W)), 0 * W]).ravel()
        end = scipy.integrate.solve_ivp(rates, (t0, t1), start, "DOP853", rtol=1e-11, atol=1e-13).y[:, -1]
        mean, slope, cov = np.split(end.reshape(-1, len(W)), [1, 1 + len(W)])
        return mean[0], slope, cov

    return step


def extended_smoother(mean, cov, step, h, R, times, y, *, reads_cov=False):
    """The log-likelihood, and the smoothed means and covariances."""
    total, filtered, predicted = 0.0, [], []
    for k, row in enumerate(y):
        if k:
            mean, slope, noise = step(mean, times[k - 1], times[k], *[cov] * reads_cov)
            cov = slope @ cov @ slope.T + noise
            predicted.append((mean, cov, slope))
        H = jacobian(h, mean)
        S = H @ cov @ H.T + R
        total += multivariate_normal.logpdf(row, h(mean), S)
        K = np.linalg.solve(S, H @ cov).T
        mean, cov = mean + K @ (row - h(mean)), cov - K @ S @ K.T
        cov = (cov + cov.T) / 2
        filtered.append((mean, cov))
    smoothed = [filtered[-1]]
    for (mean, cov), (next_mean, next_cov, slope) in zip(filtered[-2::-1], predicted[::-1], strict=True):
        G = np.linalg.solve(next_cov, slope @ cov).T
        smoothed.append((mean + G @ (smoothed[-1][0] - next_mean), cov + G @ (smoothed[-1][1] - next_cov) @ G.T))
    return total, *(np.array(part) for part in zip(*smoothed[::-1], strict=True))
