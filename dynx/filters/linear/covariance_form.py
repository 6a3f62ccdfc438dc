"""A linear model's log-likelihood and gradient from plain covariances, and whether rounding spared them.

With no factors to keep, a step is a few matrix products. The backward pass is the disturbance smoother
of Durbin and Koopman (2012), Time Series Analysis by State Space Methods. Its r and N give the
log-likelihood's slope in each mean and covariance on the way, and so also how far the rounding of those
can have moved it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.filters.gaussian import sensor_blocks
from dynx.filters.gaussian.filter import GaussianFilter
from dynx.gaussian.algebra import LOG_2PI
from dynx.gaussian.factors import diagonal, invert, symmetrize
from dynx.runtime.loops import or_else, take
from dynx.runtime.whole_gradient import with_whole_gradient
from dynx.staging.leaves import partition
from dynx.staging.staged import stage
from dynx.system.series import Series, Step
from dynx.system.system import System

# In units of the machine's precision: an error of about 1e-8 in the log-likelihood.
_MOST_ROUNDING = 1e8
# Rows times states and sensors: a series with fewer does not repay compiling a second filter.
_FEWEST_NUMBERS = 1500
# The backward pass keeps each row's matrices. As doubles this many take 64 MiB.
_STORED_NUMBERS = 2**23


class Affine(NamedTuple):
    """N(slope @ x + offset, cov). A field with one more axis has a value for each row."""

    slope: Array
    offset: Array
    cov: Array


class LinearRows(NamedTuple):
    """A series: each row moves the state if `moves`, then reads the entries of `y` that are `seen`."""

    move: Affine
    sensors: Affine
    y: Array
    seen: Array
    moves: Array


# How many axes each field has in one row.
_ROW_AXES = LinearRows(Affine(2, 1, 2), Affine(2, 1, 2), 1, 1, 0)  # type: ignore[arg-type]


class _Kept(NamedTuple):
    """What the backward pass needs of a row. The three after `whitener` are whitened by it."""

    earlier_mean: Array
    moved_cov: Array  # the slope times the earlier covariance
    mean: Array
    cov: Array
    whitener: Array
    slope: Array
    cross: Array
    innovation: Array
    state_sizes: Array  # of the terms that were summed into the state's variances
    data_sizes: Array  # and into the data's


class _Adjoint(NamedTuple):
    """What the backward pass carries from the later rows."""

    r: Array  # the log-likelihood's slope in the mean
    n: Array  # with r, its slope in the covariance: (r rᵀ - N) / 2
    sums: list[Array]  # its slopes in the matrices that all rows share
    rounding: Array  # how far rounding can have moved it, in units of the machine's precision


# The arguments of `plain_log_likelihood`, or its slopes in them.
_Arguments = tuple[Array, Array, LinearRows]


def _split(rows: LinearRows) -> tuple[list[bool], list[Array], Callable[[list[Array]], LinearRows]]:
    """Which leaves differ by row, those leaves, and the function that makes a row from its part of them."""
    varies = jax.tree.leaves(jax.tree.map(lambda leaf, axes: leaf.ndim > axes, rows, _ROW_AXES))
    return varies, *partition(rows, varies)


def _forward(mean: Array, cov: Array, rows: LinearRows) -> tuple[Array, _Kept]:
    _, stacked, one_row = _split(rows)

    def step(state: tuple[Array, Array], leaves: list[Array]) -> tuple[tuple[Array, Array], tuple[Array, _Kept]]:
        earlier_mean, earlier_cov = state
        move, sensors, y, seen, moves = one_row(leaves)
        moved_cov = move.slope @ earlier_cov
        mean = jnp.where(moves, move.slope @ earlier_mean + move.offset, earlier_mean)
        # Without this, the rounding's antisymmetric part would grow with unstable dynamics.
        cov = jnp.where(moves, symmetrize(moved_cov @ move.slope.T + move.cov), earlier_cov)
        size = diagonal(cov) + move.slope**2 @ diagonal(earlier_cov)

        cross = sensors.slope @ cov
        spread = jnp.where(seen[:, None] & seen, cross @ sensors.slope.T + sensors.cov, np.eye(len(y)))
        root = lax.linalg.cholesky(spread, symmetrize_input=False)
        whitener = invert(root)[0] * seen
        cross = whitener @ cross
        innovation = whitener @ (y - sensors.offset - sensors.slope @ mean)
        mean = mean + innovation @ cross
        cov = cov - cross.T @ cross
        data_sizes = diagonal(spread) + sensors.slope**2 @ size
        kept = _Kept(
            earlier_mean=earlier_mean,
            moved_cov=moved_cov,
            mean=mean,
            cov=cov,
            whitener=whitener,
            slope=whitener @ sensors.slope,
            cross=cross,
            innovation=innovation,
            state_sizes=size,
            data_sizes=data_sizes,
        )
        return (mean, cov), (diagonal(root), kept)

    pivots, kept = lax.scan(step, (mean, cov), stacked)[1]
    return -((kept.innovation**2).sum() + rows.seen.sum() * LOG_2PI) / 2 - jnp.log(pivots).sum(), kept


def _backward(rows: LinearRows, kept: _Kept) -> tuple[Array, _Arguments]:
    """How far rounding can have moved the log-likelihood, and its gradient. `by_x` is its slope in x."""
    varies, stacked, one_row = _split(rows)
    shared = [not flag for flag in varies]

    def step(later: _Adjoint, given: tuple[list[Array], _Kept]) -> tuple[_Adjoint, list[Array]]:
        later_r, later_n, sums, rounding = later
        leaves, kept = given
        row = one_row(leaves)

        # Back through the update.
        error = kept.innovation - kept.cross @ later_r
        cross_n = kept.cross @ later_n
        information = np.eye(len(error)) + cross_n @ kept.cross.T
        r = later_r + error @ kept.slope
        n = symmetrize(later_n + kept.slope.T @ (information @ kept.slope - 2 * cross_n))
        pull = error @ kept.whitener
        precision = kept.whitener.T @ information @ kept.whitener
        rounding += (abs(diagonal(n)) + abs(diagonal(later_n))) @ kept.state_sizes
        rounding += abs(diagonal(precision)) @ kept.data_sizes

        by_slope = jnp.outer(error, kept.mean + kept.cov @ later_r) - kept.cross + cross_n @ kept.cov
        by_sensors = Affine(kept.whitener.T @ by_slope, pull, (jnp.outer(pull, pull) - precision) / 2)

        # Back through the move.
        by_mean = jnp.where(row.moves, r, 0.0)
        by_cov = jnp.where(row.moves, jnp.outer(r, r) - n, 0.0)
        by_move = Affine(jnp.outer(by_mean, kept.earlier_mean) + by_cov @ kept.moved_cov, by_mean, by_cov / 2)
        gradient = row._replace(move=by_move, sensors=by_sensors, y=-pull)
        r = jnp.where(row.moves, r @ row.move.slope, r)
        n = jnp.where(row.moves, row.move.slope.T @ (n @ row.move.slope), n)
        sums = list(map(jnp.add, sums, partition(gradient, shared)[0]))
        return _Adjoint(r, n, sums, rounding), partition(gradient, varies)[0]

    zeros = jax.tree.map(jnp.zeros_like, (kept.mean[0], kept.cov[0], partition(rows, shared)[0], 0.0))
    (r, n, sums, rounding), by_row = lax.scan(step, _Adjoint(*zeros), (stacked, kept), reverse=True)
    by_rows = partition(one_row(by_row), shared)[1](sums)
    return rounding, (r, (jnp.outer(r, r) - n) / 2, by_rows)


def _value_and_gradient(given: _Arguments, chosen: tuple[bool, ...]) -> tuple[Array, list[Array]]:
    mean, cov, rows = given
    value, kept = _forward(mean, cov, rows)
    rounding, gradient = _backward(rows, kept)
    value = jnp.where(rounding < _MOST_ROUNDING, value, jnp.nan)
    return value, [jnp.where(jnp.isfinite(value), slope, 0.0) for slope in partition(gradient, chosen)[0]]


def _value(given: _Arguments) -> Array:
    return _value_and_gradient(given, ())[0]


def plain_log_likelihood(mean: Array, cov: Array, rows: LinearRows) -> Array:
    """log p(y) from the start N(mean, cov). NaN, with a zero gradient, if it needs square-root factors."""
    return with_whole_gradient(_value, _value_and_gradient, (mean, cov, rows))


def applies(system: System, series: Series) -> bool:
    """Whether the series is long enough to repay compiling a second filter, and its covariances fit in memory."""
    size = system.size + system.observation.size
    if sensor_blocks.applies(system):
        return False
    return system.transition.is_closed_form and _FEWEST_NUMBERS <= series.length * size <= _STORED_NUMBERS / size


def _linear_rows(system: System, series: Series) -> LinearRows:
    """The model's matrices, held once where they are the same in every row."""

    def parts(step: Step) -> list[Affine]:
        return [Affine(slope, law.mean, law.cov) for slope, law in system.linear_parts(step)]

    varies = jax.tree.leaves(stage(lambda row: parts(series.fill(row)), take(series.rows, 0)).degree(0))
    by_row = series.map(lambda step: partition(parts(step), varies)[0])
    move, sensors = partition(parts(series.at(0)), varies)[1](by_row)
    return LinearRows(move, sensors, series.rows.y, series.rows.seen, series.rows.moves)


class CovarianceFilter(GaussianFilter):
    """The Kalman filter on plain covariances, which gives way to square-root factors where it is not accurate."""

    def log_likelihood(self, system: System, series: Series) -> Array:
        start = self.start(system, series)
        quick = plain_log_likelihood(start.mean, start.cov, _linear_rows(system, series))
        return or_else(quick, functools.partial(super().log_likelihood, system, series))
