"""Square-root factors of covariances that may be singular.

A direction with no variance gets a column of exact zeros, a "dead" pivot. Nothing adds jitter.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

# A result below this share of the terms that made it is rounding error: some fifty units in the last place.
ROUNDING = 1e-14
# Up to these sizes, the loops of `triangularize` and of `psd_factor` are unrolled.
_UNROLLED_ROWS = 10
_UNROLLED_PIVOTS = 4
# A squared pivot that keeps this share of its row's variance has lost at most six digits to Cholesky.
_WELL_CONDITIONED = 1e-6
# `psd_factor` takes the first pivot with at least this share of the best one's remaining variance.
_SAFE_PIVOT = 0.01
# In correlations, how far a covariance may be from positive semidefinite, and from symmetric.
_MOST_INDEFINITENESS = 1e-4
_MOST_ASYMMETRY = 1e-2


def symmetrize(matrix: Array) -> Array:
    """The symmetric part."""
    return (matrix + matrix.mT) / 2


def diagonal(matrix: Array) -> Array:
    """`jnp.diag` of a square matrix, in a form that XLA fuses and that transposes with no scatter."""
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0.0).sum(-1)


def safe_sqrt(x: Array) -> Array:
    """A square root with value and slope zero at and below zero."""
    return jnp.where(x <= 0, 0.0, jnp.sqrt(jnp.where(x <= 0, 1.0, x)))


def triangularize(rows: Array, scale: Array | None = None, exact: int = 0) -> Array:
    """A lower-triangular L with `L @ L.T == rows @ rows.T`, for use under `stop_gradient`.

    What is left of a row below rounding error counts as zero. `scale` is the squared size of the
    terms that were summed into each row; it defaults to the row's own. The first `exact` rows also
    inherit the error of those that are taken out of them, since their rank has to be right.
    """
    floor = ROUNDING**2 * ((rows**2).sum(1) if scale is None else scale)
    if len(rows) <= _UNROLLED_ROWS:
        return gram_schmidt(rows, floor, exact, unroll=True)
    return cholesky_first(rows, _WELL_CONDITIONED, floor, lambda: gram_schmidt(rows, floor, exact, unroll=False))


def cholesky_first(rows: Array, least_share: float, floor: Array | float, careful: Callable[[], Array]) -> Array:
    """The triangular factor of `rows @ rows.T` by Cholesky, which is several times faster than orthogonalizing.

    It squares the condition number, so `careful()` takes over unless each squared pivot is above `floor` and
    above `least_share` of its row's variance.
    """
    gram = rows @ rows.T
    variance = diagonal(gram)
    empty = jnp.diag(variance == 0)
    factor = lax.linalg.cholesky(gram + empty, symmetrize_input=False)
    accurate = jnp.all(diagonal(factor) ** 2 > jnp.maximum(least_share * variance, floor))
    return lax.cond(accurate, lambda: factor - empty, careful)


def gram_schmidt(rows: Array, floor: Array, exact: int = 0, *, unroll: bool) -> Array:
    """`triangularize` by modified Gram–Schmidt. Squared lengths up to `floor` count as zero."""
    factor = (_gram_schmidt_unrolled if unroll else _gram_schmidt_looped)(rows, floor, exact)
    return jnp.where((factor**2 <= floor[:, None]) & (floor[:, None] < jnp.inf), 0.0, factor)


def _gram_schmidt_unrolled(rows: Array, floor: Array, exact: int) -> Array:
    # With the vectors as columns, the sums run down the vector lanes and not across them.
    vectors = rows.T
    floors = list(floor)
    columns = []
    inverses = []
    for i in range(len(rows)):
        products = (vectors * vectors[:, :1]).sum(0)
        inverses.append(jnp.where(products[0] <= floors[i], 0.0, 1 / products[0]))
        columns.append(lax.pad(products, 0.0, [(i, 0, 0)]))
        shares = products[1:] * inverses[i]
        vectors = vectors[:, 1:] - shares * vectors[:, :1]
        for j in range(i + 1, exact):
            floors[j] += shares[j - i - 1] ** 2 * floors[i]
    return jnp.stack(columns, axis=1) * jnp.sqrt(jnp.stack(inverses))


def _gram_schmidt_looped(rows: Array, floor: Array, exact: int) -> Array:
    def eliminate(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        rows, floor = state
        place = jnp.arange(len(rows))
        products = jnp.where(place >= i, rows @ rows[i], 0.0)
        inverse = jnp.where(products[i] <= floor[i], 0.0, 1 / products[i])
        shares = products * inverse
        pivot = rows[i]
        floor += jnp.where(place < exact, shares**2 * floor[i], 0.0) if exact > 1 else 0.0
        return (rows - jnp.outer(shares, pivot), floor), products * jnp.sqrt(inverse)

    return lax.scan(eliminate, (rows, floor), jnp.arange(len(rows), dtype=jnp.uint32))[1].T


def invert(factor: Array) -> tuple[Array, Array]:
    """The inverse of a triangular factor with its dead pivots set to one, and which are alive."""
    alive = diagonal(factor) != 0
    identity = np.eye(len(factor))
    return solve_triangular(factor + identity * ~alive, identity, lower=True), alive


def lower_half(matrix: Array) -> Array:
    """The lower-triangular X with `X + X.T == matrix`."""
    return matrix * (np.tri(len(matrix)) - np.eye(len(matrix)) / 2)


def _factor_tangent(factor: Array, alive: Array, whitened_change: Array) -> Array:
    # dL = L Φ(L⁻¹ dP L⁻ᵀ), where Φ is `lower_half`.
    return (factor + jnp.diag(~alive)) @ (lower_half(whitened_change) * alive)


@jax.custom_jvp
def attach_derivative(factor: Array, cov: Array) -> Array:
    """`factor`, the Cholesky factor of `cov`, with the derivative that `cov` implies."""
    return factor


@attach_derivative.defjvp
def _attach_derivative_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    factor = attach_derivative(*primals)
    inverse, alive = invert(factor)
    return factor, _factor_tangent(factor, alive, inverse @ symmetrize(tangents[1]) @ inverse.T)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def compress(rows: Array, resolution: float = ROUNDING) -> Array:
    """`triangularize`, differentiable in the rows wherever their rank is constant."""
    return triangularize(rows, (resolution / ROUNDING) ** 2 * (rows**2).sum(1))


@compress.defjvp
def _compress_jvp(resolution: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = compress(*primals, resolution)
    inverse, alive = invert(factor)
    change = (inverse @ tangents[0]) @ (inverse @ primals[0]).T
    return factor, _factor_tangent(factor, alive, change + change.T)


@jax.jit
def psd_factor(cov: Array) -> Array:
    """A square F with `F @ F.T == cov`, by pivoted Cholesky. Rounding below zero counts as zero."""
    if len(cov) == 1:
        return safe_sqrt(cov)
    cov = symmetrize(cov)
    variance = diagonal(cov)
    inverse_variance = lax.stop_gradient(jnp.where(variance > 0, 1 / variance, 0.0))[1:]

    def scaled(column: Array, pivot: Array, is_dead: Array) -> Array:
        return column * jnp.where(is_dead, 0.0, lax.rsqrt(jnp.where(is_dead, 1.0, pivot)))

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        share = diagonal(rest) * inverse_variance
        # The natural order is kept where it is safe, so that draws are smooth in the parameters.
        pick = jnp.arange(len(rest)) == jnp.argmax(share >= _SAFE_PIVOT * share.max()) if len(rest) > 1 else True
        column = (rest * pick).sum(1)
        column = scaled(column, (column * pick).sum(), share.max() <= ROUNDING)
        return rest - jnp.outer(column, column), column

    # The first entry is always a safe pivot. With no search for it, the compiler sees the zeros in its row.
    first = scaled(cov[0], variance[0], variance[0] <= 0)
    rest = (cov - jnp.outer(first, first))[1:, 1:]
    others = lax.scan(eliminate, rest, length=len(rest), unroll=len(cov) <= _UNROLLED_PIVOTS)[1]
    return jnp.vstack([first, jnp.pad(others, [(0, 0), (1, 0)])]).T


@jax.jit
def checked(cov: Array) -> tuple[Array, Array]:
    """`cov` and its `psd_factor`; both NaN if it is not a covariance even allowing for single precision."""
    factor = psd_factor(cov)
    std = jnp.sqrt(diagonal(lax.stop_gradient(cov)))
    scale = jnp.outer(std, std)
    is_semidefinite = abs(factor @ factor.T - symmetrize(cov)) <= _MOST_INDEFINITENESS * scale
    valid = is_semidefinite & (abs(cov - cov.T) <= _MOST_ASYMMETRY * scale)
    return jnp.where(valid.all(), cov, jnp.nan), jnp.where(valid.all(), factor, jnp.nan)
