"""One step of the ODE filter: condition the prior's prediction on the equation, then on the invariants.

Covariances are held in blocks: one for EK1, and one for each entry of x for EK0 and the diagonal EK1,
whose steps then cost O(d).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.gaussian.algebra import gain_from_factor
from dynx.gaussian.factors import ROUNDING, compress, gram_schmidt, invert
from dynx.ode.equation import Equation
from dynx.ode.prior import noise_factor, transition

_LEAST_VARIANCE = 1e-36
_MOST_UNROLLED_ROWS, _MOST_LOOPED_ROWS = 16, 24


class Spread(NamedTuple):
    """The solver's uncertainty about the Nordsieck array."""

    cov: Array  # (blocks, n, n)
    factor: Array
    size: Array  # the largest that each entry of x has been: the prior's unit for it
    misfit: Array  # the sum of the squared, whitened residuals
    steps: Array
    errors: Array | None = None  # draws of the error, (blocks, n, draws)
    key: Array | None = None
    earlier: Any = None  # `summary` one step ago, kept for dense output

    def summary(self, equation: Equation, h: Array) -> tuple[Array, Array | None]:
        """The state's covariance in blocks, `(blocks, order, b, order, b)`, and its errors `(d, draws)`."""
        blocks, width = len(self.cov), len(self.size) // len(self.cov)
        used, units = equation.order * width, equation.units(h)
        cov = self.cov[:, :used, :used].reshape(blocks, equation.order, width, equation.order, width)
        errors = self.errors
        if errors is not None:
            errors = errors[:, :used].reshape(blocks, equation.order, width, -1) / units[..., None]
            errors = errors.swapaxes(0, 1).reshape(blocks * used, -1)
        return cov / (units[..., None, None] * units), errors


class Move(NamedTuple):
    """A step to `end`, with the gains if they are already known."""

    end: Array
    length: Array
    last_length: Array
    gains: tuple[Array, ...] | None = None

    def matrix(self, rows: Array) -> Array:
        """The prior's transition matrix for a Nordsieck array like `rows`."""
        return transition(len(rows) - 1, self.length / self.last_length)


class Linearized(NamedTuple):
    """The residual at a prediction, and what it would imply if the previous state were exact."""

    residual: Array
    slope: Array
    size: Array
    noise: Array
    local_variance: Array
    local_error: Array


def _each_block(function: Callable[..., Any], *blocks: Any) -> Any:
    if len(jax.tree.leaves(blocks)[0]) > 1:
        return jax.vmap(function)(*blocks)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], blocks)))


def _to_rows(blocks: Array, rows: int) -> Array:
    return blocks.reshape(len(blocks), rows, -1).swapaxes(0, 1).reshape(rows, -1)


def _apply(gains: Array, residual: Array, rows: Array) -> Array:
    return rows - _to_rows((gains * residual.reshape(len(gains), 1, -1)).sum(-1), len(rows))


def linearize(equation: Equation, method: str, rows: Array, move: Move, size: Array) -> Linearized:
    """Evaluate the equation at the predicted `rows`."""
    residual = equation.residual(rows, move.end, move.length)
    slope = equation.slope(method, rows, move.end, move.length)
    blocks, width = slope.shape[:2]
    slope = slope.reshape(blocks, width, -1)
    # Each entry has its own prior scale, so that the solve does not depend on units.
    size = jnp.maximum(size, abs(rows[0]) + abs(rows[1]) + abs(rows[-1]))
    unit = jnp.maximum(size, jnp.where(size.max() > 0, 1e-14 * size.max(), 1.0))
    noise = jax.vmap(lambda s: jnp.kron(noise_factor(len(rows) - 1), np.eye(width) * s))(unit.reshape(blocks, width))

    def project(slope: Array, noise: Array, residual: Array) -> tuple[Array, Array]:
        seen = slope @ noise
        inverse = invert(compress(seen))[0]
        white = inverse @ residual
        return white, noise @ ((white @ inverse) @ seen)

    white, error = _each_block(project, slope, noise, residual.reshape(blocks, width))
    return Linearized(residual, slope, size, noise, (white**2).mean() + _LEAST_VARIANCE, _to_rows(error, len(rows)))


def _factorize(rows: Array, scale: Array) -> Array:
    """`triangularize` for a prior that is always ill conditioned and a residual of full rank."""
    if len(rows) <= _MOST_LOOPED_ROWS:
        return gram_schmidt(rows, ROUNDING**2 * scale, unroll=len(rows) <= _MOST_UNROLLED_ROWS)
    factor = jnp.linalg.qr(jnp.pad(rows, [(0, 0), (0, max(len(rows) - rows.shape[1], 0))]).T, mode="r").T
    return factor * jnp.where(jnp.diag(factor) < 0, -1.0, 1.0)


def _observe(spread: Spread, slope: Array) -> tuple[Spread, Any]:
    def block(cov: Array, factor: Array, slope: Array) -> Any:
        factor, reads = lax.stop_gradient((factor, slope))
        variance = (factor**2).sum(1)
        joint = _factorize(jnp.vstack([reads @ factor, factor]), jnp.concatenate([reads**2 @ variance, variance]))
        return gain_from_factor(joint, cov, slope, jnp.zeros((len(slope),) * 2))

    update = _each_block(block, spread.cov, spread.factor, slope)
    errors = None if spread.errors is None else spread.errors - update.matrix @ (slope @ spread.errors)
    return spread._replace(cov=update.cov, factor=update.factor, errors=errors), update


def _extrapolate(spread: Spread, matrix: Array, noise: Array) -> Spread:
    def move(x: Array) -> Array:
        return _each_block(lambda x: (matrix @ x.reshape(len(matrix), -1)).reshape(x.shape), x)

    cov = move(move(spread.cov).mT) + noise @ noise.mT
    spread = spread._replace(cov=cov, factor=jnp.concatenate([move(spread.factor), noise], axis=-1))
    if spread.errors is None or spread.key is None:
        return spread
    key, fresh = jax.random.split(spread.key)
    return spread._replace(errors=move(spread.errors) + noise @ jax.random.normal(fresh, spread.errors.shape), key=key)


def correct(
    equation: Equation, rows: Array, spread: Spread, move: Move, local: Linearized, time_varying: bool
) -> tuple[Array, Spread, tuple[Array, ...]]:
    """The corrected rows, their spread, and the gains that were used."""
    if spread.earlier is not None:
        spread = spread._replace(earlier=spread.summary(equation, move.last_length))
    scale = jnp.sqrt(local.local_variance) if time_varying else move.length ** (len(rows) - 0.5)
    spread, update = _observe(_extrapolate(spread, move.matrix(rows), scale * local.noise), local.slope)
    white = (update.whitener * local.residual.reshape(len(local.slope), 1, -1)).sum(-1)
    spread = spread._replace(size=local.size, misfit=spread.misfit + (white**2).mean(), steps=spread.steps + 1)
    rows = _apply(update.matrix, local.residual, rows)
    if equation.invariants is None:
        return rows, spread, (update.matrix,)
    slope = jax.jacfwd(equation.violation)(rows, move.end, move.length)
    spread, second = _observe(spread, slope.reshape(1, len(slope), -1))
    return (
        _apply(second.matrix, equation.violation(rows, move.end, move.length), rows),
        spread,
        (update.matrix, second.matrix),
    )


def correct_with_gains(equation: Equation, rows: Array, move: Move) -> Array:
    """The corrected rows, with the gains taken as given."""
    for gains, information in zip(move.gains or (), (equation.residual, equation.violation), strict=False):
        rows = _apply(gains, information(rows, move.end, move.length), rows)
    return rows
