"""Filters by brute force: a fine grid for one real state, and every path for a categorical one."""

import itertools

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm


def grid_filter(a, q, log_density, y, start_std=1.0, points=2001):
    """The log-likelihood and filtered means of x' ~ N(a x, q²) seen through `log_density(y, x)`."""
    grid = np.linspace(-7, 7, points) * max(start_std, q / np.sqrt(1 - a**2))
    move, probs, total, means = (
        norm.pdf(grid, a * grid[:, None], q) * (grid[1] - grid[0]),
        norm.pdf(grid, 0, start_std),
        0.0,
        [],
    )
    probs /= probs.sum()
    for k, value in enumerate(y):
        probs = probs @ move if k else probs
        if not np.isnan(value):
            probs = probs * np.exp(log_density(value, grid))
            total, probs = total + np.log(probs.sum()), probs / probs.sum()
        means.append(probs @ grid)
    return total, np.array(means)


def all_paths(start, matrices, log_emissions):
    """Every path, its posterior probability, and the log-likelihood. `matrices[k]` leads from row k."""
    length, count = log_emissions.shape
    paths, rows = np.array(list(itertools.product(range(count), repeat=length))), np.arange(length)
    with np.errstate(divide="ignore"):
        moves = np.log(np.broadcast_to(matrices, (length - 1, count, count)))[rows[:-1], paths[:, :-1], paths[:, 1:]]
        scores = np.log(start)[paths[:, 0]] + moves.sum(1) + log_emissions[rows, paths].sum(1)
    return paths, np.exp(scores - logsumexp(scores)), logsumexp(scores)


def log_space_forward(start, matrix, log_emissions):
    state = np.log(start) + log_emissions[0]
    for row in log_emissions[1:]:
        state = logsumexp(state[:, None], b=matrix, axis=0) + row
    return logsumexp(state)
