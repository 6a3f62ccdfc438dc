"""Priors that hold only the stationary coefficients of an autoregression, or the invertible ones of a moving average.

Such coefficients correspond one to one with partial autocorrelations, which are free of each other. For numbers see
Jones (1987), "Randomly choosing parameters from the stationarity and invertibility region of autoregressive-moving
average models"; for matrices, Ansley and Kohn (1986), "A note on reparameterizing a vector autoregressive moving
average model to enforce stationarity".
"""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints, transforms
from scipy.special import betaln, multigammaln

from dynx.aliases import AnyArray, Numbers
from dynx.checks import as_array, check_count, numpy_for
from dynx.gaussian.linear_sde import LinearStep, stationary_moments
from dynx.runtime.precision import Precision

# An eigenvalue this close to the unit circle is on it, but for rounding.
_UNIT_ROOT = 1e-12


def _companion(lags: AnyArray) -> AnyArray:
    """The slope of the state (y, B y, B² y, …), from coefficients `(p, m, m)`."""
    order, width, _ = lags.shape
    shift = np.eye((order - 1) * width, order * width)
    return numpy_for(lags).vstack([lags.swapaxes(0, 1).reshape(width, -1), shift])


def check_stationary(name: str, coefficients: Numbers, cure: str, width: int = 1) -> None:
    """Refuse written coefficients that are not stationary. JAX's arrays may be a sampler's, and give `-inf` later."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(coefficients)):
        return
    lags = np.asarray(as_array(coefficients)).reshape(-1, width, width)
    if not np.isfinite(lags).all():
        raise ValueError(f"{name} must be finite, got {coefficients}.")
    if len(lags) and (modulus := abs(np.linalg.eigvals(_companion(lags))).max()) > 1 - _UNIT_ROOT:
        raise ValueError(
            f"With {name} the process is not stationary: it has an eigenvalue of modulus {modulus:.4g}, "
            f"and all must be below one. {cure}"
        )


def _from_correlations(partial: Array) -> Array:
    """Coefficients `(..., p)` from partial autocorrelations, by the Durbin–Levinson recursion."""
    lags = partial[..., :1]
    for k in range(1, partial.shape[-1]):
        new = partial[..., k : k + 1]
        lags = jnp.concatenate([lags - new * lags[..., ::-1], new], -1)
    return lags


def _to_correlations(lags: Array) -> Array:
    """The same recursion, backward."""
    partial = []
    for _ in range(lags.shape[-1]):
        lags, last = lags[..., :-1], lags[..., -1:]
        lags = (lags + last * lags[..., ::-1]) / (1 - last**2)
        partial.append(last)
    return jnp.concatenate(partial[::-1], -1)


def _beta_shapes(order: int) -> tuple[np.ndarray, np.ndarray]:
    """a and b, where the coefficients' Jacobian in the partial autocorrelations r is Π (1 + r)ᵃ⁻¹ (1 - r)ᵇ⁻¹."""
    lag = np.arange(1, order + 1)
    return (lag + 1) // 2, lag // 2 + 1


def _solve(root: Array, matrix: Array) -> Array:
    return solve_triangular(root, matrix, lower=True)


def _from_free_matrices(free: Array) -> Array:
    """Coefficients `(p, m, m)` from any matrices A, by Whittle's recursion from a variance of I.

    With L Lᵀ = I + A Aᵀ, a lag's partial autocorrelation is L⁻¹ A, whose singular values are below one.
    """
    identity = jnp.eye(free.shape[-1])
    # Each direction in time has its coefficients, and the factor of what they leave unexplained.
    forward = backward = free[:0]
    forward_root = backward_root = identity
    for matrix in free:
        shrink = _solve(jnp.linalg.cholesky(identity + matrix @ matrix.T), identity)
        partial = shrink @ matrix
        new_forward = forward_root @ partial @ _solve(backward_root, identity)
        new_backward = backward_root @ partial.T @ _solve(forward_root, identity)
        forward, backward = (
            jnp.concatenate([forward - new_forward @ backward[::-1], new_forward[None]]),
            jnp.concatenate([backward - new_backward @ forward[::-1], new_backward[None]]),
        )
        # For the partial autocorrelation P, these are the factors of I - P Pᵀ and I - Pᵀ P.
        forward_root = forward_root @ shrink
        backward_root = backward_root @ jnp.linalg.cholesky(identity - partial.T @ partial)
    # Change coordinates, so that it is the innovations whose variance is I.
    return _solve(forward_root, identity) @ forward @ forward_root


def _to_free_matrices(lags: Array) -> Array:
    """The inverse of `_from_free_matrices`; NaN for coefficients that are not stationary."""
    order, width, _ = lags.shape
    identity = jnp.eye((order + 1) * width)
    slope = _companion(jnp.concatenate([lags, jnp.zeros_like(lags[:1])]))
    shocks = identity[:, :width] @ identity[:width]
    mean, cov = stationary_moments(LinearStep(jnp.asarray(slope - identity), jnp.zeros(len(identity)), shocks))
    free = []
    for lag in range(1, order + 1):
        # The factor of (the values between, the earliest, the latest) ends in F L⁻¹ A and F L⁻¹, for some F.
        index = np.roll(np.arange((lag + 1) * width), -width)
        latest = jnp.linalg.cholesky(cov[index][:, index])[-width:]
        free.append(_solve(latest[:, -width:], latest[:, -2 * width : -width]))
    return jnp.stack(free) + mean[0]  # the mean is zero, or NaN


def _each_set(function: Callable[[Array], Array], matrices: Array) -> Array:
    return jnp.vectorize(function, signature="(p,m,m)->(p,m,m)")(matrices.astype(float))


def _all_from_free(free: Array) -> Array:
    return _each_set(_from_free_matrices, free)


def _all_to_free(lags: Array) -> Array:
    return _each_set(_to_free_matrices, lags)


class _Region(constraints.Constraint):
    """The coefficients that are stationary once they are multiplied by `sign`.

    The map onto it must not depend on another site: NumPyro's samplers and guides keep the one from their first trace.
    """

    def __init__(self, sign: int, event_dim: int) -> None:
        self.sign = sign
        self._event_dim = event_dim

    @property
    def event_dim(self) -> int:
        return self._event_dim

    def free(self, lags: Array) -> Array:
        """Their unconstrained values; NaN or infinite outside the region."""
        lags = self.sign * jnp.asarray(lags, float)
        if self.event_dim == 1:
            return jnp.arctanh(_to_correlations(lags))
        return Precision.of_caller().run(_all_to_free, lags)  # near a unit root it needs double precision

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(self.free(lax.stop_gradient(value))).all(tuple(range(-self.event_dim, 0)))

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, int]]]:
        return (), ((), {"sign": self.sign, "_event_dim": self.event_dim})


class _OntoRegion(transforms.Transform):
    """From unconstrained values onto a `_Region`."""

    def __init__(self, region: _Region) -> None:
        self.region = region

    @property
    def codomain(self) -> _Region:
        return self.region

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.region.event_dim)

    def __call__(self, free: Array) -> Array:
        if self.region.event_dim == 1:
            return self.region.sign * _from_correlations(jnp.tanh(free))
        return self.region.sign * Precision.of_caller().run(_all_from_free, free)

    def _inverse(self, lags: Array) -> Array:
        # The region is not convex, so the median of some draws, where a search starts, may be outside. Then start at 0.
        is_inside = jnp.expand_dims(self.region(lags), range(-self.region.event_dim, 0))
        return self.region.free(jnp.where(is_inside, lags, 0.0))

    def log_abs_det_jacobian(self, free: Array, lags: Array, intermediates: object = None) -> Array:
        if self.region.event_dim > 1:
            # Volume among matrices is that of their partial autocorrelations, here and in `log_prob`.
            width = jnp.shape(free)[-1]
            return -(width + 0.5) * jnp.linalg.slogdet(jnp.eye(width) + free @ free.mT)[1].sum(-1)
        # 1 ± tanh(x) is 2 sigmoid(± 2x), and the slope of tanh is their product.
        a, b = _beta_shapes(jnp.shape(free)[-1])
        return (a * jax.nn.log_sigmoid(2 * free) + b * jax.nn.log_sigmoid(-2 * free) + (a + b) * np.log(2)).sum(-1)

    def tree_flatten(self) -> tuple[tuple[_Region], tuple[tuple[str], dict[str, object]]]:
        return (self.region,), (("region",), {})


transforms.biject_to.register(_Region, _OntoRegion)


class StationaryCoefficients(dist.Distribution):
    """A prior over the coefficients of a stationary autoregression. NUTS, SVI and `fit` never leave that region.

    Numbers are uniform over the region. For matrices it has no bound, so their partial autocorrelations are uniform, up
    to a rotation, and `log_prob` is the density of those. Either way the prior is flat, and does not move `fit`.

    Args:
        order: The number of lags, p.
        size: The number of series, m, for coefficients `(p, m, m)`, as `VectorAutoregression(..., standardized=True)`
            takes them. Without it they are `(p,)`.

    Examples:
        >>> round(float(jnp.exp(dsx.StationaryCoefficients(2).log_prob(jnp.array([1.2, -0.5])))), 3)
        0.25
        >>> dsx.StationaryCoefficients(2, size=3).event_shape
        (2, 3, 3)
    """

    sign: ClassVar[int] = 1

    def __init__(self, order: int, size: int | None = None) -> None:
        check_count("The coefficients' order", order)
        check_count("The coefficients' size", 1 if size is None else size)
        super().__init__((), (order,) if size is None else (order, size, size), validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> _Region:
        """The region, which also serves `numpyro.param` as a `constraint`."""
        return _Region(self.sign, self.event_dim)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draws of shape `sample_shape + event_shape`."""
        shape = self.shape(sample_shape)
        if self.event_dim == 1:
            return self.sign * _from_correlations(2 * jax.random.beta(key, *_beta_shapes(shape[-1]), shape) - 1)
        # The free values have a matrix t law: Gaussians, over the root of a Wishart with m + 1 degrees of freedom.
        normal, other = jnp.split(jax.random.normal(key, (*shape[:-1], 2 * shape[-1] + 1)), [shape[-1]], -1)
        root = jnp.linalg.qr(other.mT, mode="r")
        return _OntoRegion(self.support)(solve_triangular(root, normal))

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        """The log density; `-inf` outside the region."""
        order, *sides = self.event_shape
        if sides:
            m = sides[0]
            log_volume = order * (m**2 * np.log(np.pi) / 2 + multigammaln((m + 1) / 2, m) - multigammaln(m + 0.5, m))
        else:
            a, b = _beta_shapes(order)
            log_volume = (betaln(a, b) + (a + b - 1) * np.log(2)).sum()
        return jnp.where(self.support(value), -float(log_volume), -jnp.inf)


class InvertibleCoefficients(StationaryCoefficients):
    """A prior over the coefficients of an invertible moving average: minus those of `StationaryCoefficients`.

    Args:
        order: The number of lags, q.
        size: The number of series, m, for coefficients `(q, m, m)`. Without it they are `(q,)`.

    Examples:
        >>> dsx.InvertibleCoefficients(2).support(jnp.array([[1.2, 0.5], [1.2, -0.5]])).tolist()
        [True, False]
    """

    sign = -1
