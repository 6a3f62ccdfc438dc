"""A linear Gaussian model as one joint Gaussian of all states and data, in double precision or in 80 digits."""

from dataclasses import dataclass

import gmpy2
import numpy as np
import scipy.linalg

gmpy2.get_context().precision = 270


@dataclass
class Dense:
    log_likelihood: float
    mean: np.ndarray  # (T, d)
    cov: np.ndarray  # (T, d, T, d)

    @property
    def covs(self):
        return np.einsum("titj->tij", self.cov)


def exact(array):
    """The same numbers with 80 digits."""
    return np.vectorize(lambda x: x if isinstance(x, gmpy2.mpfr) else gmpy2.mpfr(float(x)), otypes=[object])(array)


def dense(m0, P0, moves, sensors, y, precise=False, data_only=False):
    """`moves[k]` is (A, b, Q) from row k to k + 1; `sensors[k]` is (H, d, R). A single tuple stands for all."""
    convert = exact if precise else lambda a: np.asarray(a, float)
    y = np.asarray(y, float).reshape(len(y), -1)
    (T, m), d = y.shape, np.size(m0)
    moves = [moves] * (T - 1) if isinstance(moves, tuple) else moves
    sensors = [sensors] * T if isinstance(sensors, tuple) else sensors
    n = T * (d + m)
    mean, cov = convert(np.zeros(n)), convert(np.zeros((n, n)))
    mean[:d], cov[:d, :d] = convert(np.reshape(m0, d)), convert(np.reshape(P0, (d, d)))
    links = [(k * d, (k + 1) * d, d, move) for k, move in enumerate(moves)]
    links += [(k * d, T * d + k * m, m, sensor) for k, sensor in enumerate(sensors)]
    for parent, child, size, (A, b, Q) in links:
        A, b, Q = (
            convert(np.reshape(A, (size, d))),
            convert(np.broadcast_to(b, size)),
            convert(np.reshape(Q, (size, size))),
        )
        old, new = slice(parent, parent + d), slice(child, child + size)
        mean[new], cov[new] = A @ mean[old] + b, A @ cov[old]
        cov[:, new] = cov[new].T
        cov[new, new] = A @ cov[old, old] @ A.T + Q

    if data_only:
        mean, cov, d = mean[T * d :], cov[T * d :, T * d :], 0
    log, total, prior = gmpy2.log if precise else np.log, 0.0, np.diag(cov).copy()
    for i in T * d + np.flatnonzero(~np.isnan(y)):
        variance, error = cov[i, i], convert(y.flat[i - T * d])[()] - mean[i]
        if variance > (1e-60 if precise else 1e-13) * prior[i]:
            total = total - (log(2 * (gmpy2.const_pi() if precise else np.pi) * variance) + error**2 / variance) / 2
            gain = cov[i] / variance
            mean, cov = mean + gain * error, cov - np.outer(gain, cov[i])
    states = slice(T * d)
    return Dense(
        total if precise else float(total),
        mean[states].reshape(T, d).astype(float),
        cov[states, states].reshape(T, d, T, d).astype(float),
    )


def discretize(F, W, dt, b=None):
    """(A, b, Q) of dx = (F x + b) dt + N(0, W dt), by Van Loan's exponential on a short step, doubled."""
    F, W = np.atleast_2d(F).astype(float), np.atleast_2d(W)
    d, doublings = len(F), max(int(np.ceil(np.log2(np.abs(F).sum() * dt + 1))), 0)
    h = dt / 2**doublings
    block = scipy.linalg.expm(h * np.block([[F, W], [np.zeros((d, d)), -F.T]]))
    A, Q = block[:d, :d], block[:d, d:] @ block[:d, :d].T
    shift = scipy.linalg.expm(
        h * np.block([[F, np.reshape(np.zeros(d) if b is None else b, (d, 1))], [np.zeros((1, d + 1))]])
    )[:d, d]
    for _ in range(doublings):
        A, shift, Q = A @ A, A @ shift + shift, A @ Q @ A.T + Q
    return A, shift, Q


def kalman(m0, P0, moves, sensors, y):
    """The textbook Kalman filter's log-likelihood and means, for series too long to be dense."""
    y = np.asarray(y, float).reshape(len(y), -1)
    mean, cov, total, means = np.atleast_1d(m0).astype(float), np.atleast_2d(P0).astype(float), 0.0, []
    for k, row in enumerate(y):
        if k:
            A, b, Q = moves if isinstance(moves, tuple) else moves[k - 1]
            A = np.atleast_2d(A)
            mean, cov = A @ mean + b, A @ cov @ A.T + Q
        H, d, R = sensors if isinstance(sensors, tuple) else sensors[k]
        seen = ~np.isnan(row)
        if seen.any():
            error = (row - np.atleast_2d(H) @ mean - d)[seen]
            H, R = np.atleast_2d(H)[seen], np.atleast_2d(R)[np.ix_(seen, seen)]
            S = H @ cov @ H.T + R
            K = np.linalg.solve(S, H @ cov).T
            total -= (np.linalg.slogdet(2 * np.pi * S)[1] + error @ np.linalg.solve(S, error)) / 2
            keep = np.eye(len(mean)) - K @ H
            mean, cov = mean + K @ error, keep @ cov @ keep.T + K @ R @ K.T
        means.append(mean)
    return total, np.array(means)


def precise_kalman(m0, P0, move, sensors, y):
    """The log-likelihood of a long series in 80 digits, one reading at a time."""
    mean, cov, (A, b, Q), (H, d, R) = exact(m0), exact(P0), map(exact, move), map(exact, sensors)
    size, total = len(mean), 0
    for row in y:
        mean, cov = np.append(mean, H @ mean + d), np.block([[cov, cov @ H.T], [H @ cov, H @ cov @ H.T + R]])
        for i in size + np.flatnonzero(~np.isnan(row)):
            variance, error = cov[i, i], row[i - size] - mean[i]
            total = total - (gmpy2.log(2 * gmpy2.const_pi() * variance) + error**2 / variance) / 2
            mean, cov = mean + cov[i] / variance * error, cov - np.outer(cov[i], cov[i]) / variance
        mean, cov = A @ mean[:size] + b, A @ cov[:size, :size] @ A.T + Q
        cov = (cov + cov.T) / 2
    return total
