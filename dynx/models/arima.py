"""Seasonal ARIMA and vector ARMA models as parts of a structural model.

The state is the present value and its forecasts: Akaike (1974), "Markovian representation of stochastic processes and
its application to the analysis of autoregressive moving average processes". With k differences the first k are those of
the series, which start diffuse, and the rest are those of its differences, which are stationary. So the differences
share states with the moving average, and the airline model has 14 in the place of 27.
"""

from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from dynx.aliases import AnyArray, Control, Numbers, Real
from dynx.checks import as_array, as_covariance, as_vector, batch_hint, check_count, nonnegative
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import checked
from dynx.models.components import Component
from dynx.models.lag_coefficients import check_stationary


def _product(plain: AnyArray, seasonal: AnyArray, period: int) -> Array:
    """The c of 1 + Σ cⱼ Bʲ = (1 + Σ plainⱼ Bʲ)(1 + Σ seasonalⱼ B^(j period)), where B is the lag."""
    first = jnp.concatenate([jnp.ones(1), jnp.asarray(plain, float)])
    reach = len(seasonal) * period
    terms = [c * jnp.pad(first, (j * period, reach - j * period)) for j, c in enumerate([1.0, *seasonal])]
    return jnp.stack(terms).sum(0)[1:]


def _divided(weights: Array, ar: AnyArray) -> Array:
    """The first r terms `(r, m, m)` of (I - Σ arⱼ Bʲ)⁻¹ Σ weightsⱼ Bʲ."""
    count, width, _ = weights.shape
    if not len(ar):
        return weights
    shifts = np.stack([np.eye(count, k=-lag) for lag in range(1, len(ar) + 1)])
    operator = jnp.eye(count * width) - jnp.einsum("jst,jab->satb", shifts, ar).reshape(count * width, -1)
    return solve_triangular(operator, weights.reshape(-1, width), lower=True).reshape(weights.shape)


def _count(ar: int, ma: int, differences: int = 0) -> int:
    """The number of forecasts in the state, the present value included."""
    return max(differences + ar, ma + 1)


def _arma(ar: Array, ma: Array, count: int) -> tuple[Array, Array]:
    """The slope of a state of `count` forecasts, and what a unit shock adds to each, `(count, m, m)`."""
    width = ar.shape[-1]
    # Each forecast moves up one place, and the autoregression gives the last.
    last = jnp.pad(ar[::-1], [(count - len(ar), 0), (0, 0), (0, 0)]).swapaxes(0, 1).reshape(width, -1)
    slope = jnp.vstack([jnp.eye((count - 1) * width, count * width, k=width), last])
    weights = jnp.concatenate([jnp.eye(width)[None], ma, jnp.zeros((count - 1 - len(ma), width, width))])
    return slope, _divided(weights, ar)


@dataclass(frozen=True, eq=False)
class ARIMA(Component):
    """A seasonal ARIMA process: φ(B) Φ(Bˢ) ((1 - B)ᵈ (1 - Bˢ)ᴰ y - mean) = θ(B) Θ(Bˢ) ε, for the lag B.

    The signs are statsmodels': φ(B) = 1 - ar[0] B - … and θ(B) = 1 + ma[0] B + …. The orders are the lengths of the
    coefficients. The differences start diffuse. For regressors, put a `Regression` beside it.

    Args:
        ar: `(p,)`, the latest lag first; stationary, as `StationaryCoefficients` draws them.
        ma: `(q,)`. `InvertibleCoefficients` keeps them identified.
        scale: The standard deviation of each innovation ε.
        differences: d.
        mean: The mean of the differenced series. With one difference it is the drift in a step.
        period: s, the number of steps in a season's repeat.
        seasonal_ar: `(P,)`, stationary.
        seasonal_ma: `(Q,)`.
        seasonal_differences: D.

    Examples:
        >>> airline = dsx.ARIMA(
        ...     ma=[-0.4], scale=0.037, differences=1, period=12, seasonal_ma=[-0.56], seasonal_differences=1
        ... )
        >>> dsx.structural({"passengers": airline}).state_dim
        14
    """

    _: KW_ONLY
    ar: Numbers = ()
    ma: Numbers = ()
    scale: Real
    differences: int = 0
    mean: Real = 0.0
    period: int | None = None
    seasonal_ar: Numbers = ()
    seasonal_ma: Numbers = ()
    seasonal_differences: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        as_vector("ARIMA's mean", self.mean, 1)
        for name in ("differences", "seasonal_differences"):
            check_count(f"ARIMA's {name}", getattr(self, name), least=0)
        for name in ("ar", "ma", "seasonal_ar", "seasonal_ma"):
            if (shape := self._lags(name).shape)[1:]:
                raise ValueError(f"ARIMA's {name} must be a vector, got shape {shape}.{batch_hint(True)}")
        if self.seasonal_differences or self._lags("seasonal_ar").size or self._lags("seasonal_ma").size:
            check_count("With seasonal terms, ARIMA's period", self.period, least=2)
        check_stationary("ARIMA's ar", self.ar, "For a unit root, raise differences.")
        check_stationary("ARIMA's seasonal_ar", self.seasonal_ar, "For a unit root, raise seasonal_differences.")

    def _lags(self, name: str) -> AnyArray:
        lags = as_array(getattr(self, name))
        return lags if lags.ndim else lags[None]

    @property
    def _period(self) -> int:
        return int(self.period or 0)

    @property
    def differenced(self) -> int:
        return self.differences + self._period * self.seasonal_differences

    @property
    def size(self) -> int:
        ar, ma = (len(self._lags(name)) + self._period * len(self._lags(f"seasonal_{name}")) for name in ("ar", "ma"))
        return _count(ar, ma, self.differenced)

    @property
    def diffuse(self) -> np.ndarray:
        return np.arange(self.size) < self.differenced

    def step(self, dt: Real) -> Conditional:
        ar = -_product(-self._lags("ar"), -self._lags("seasonal_ar"), self._period)
        ma = _product(self._lags("ma"), self._lags("seasonal_ma"), self._period)
        slope, weights = _arma(ar[:, None, None], ma[:, None, None], self.size)
        offset = jnp.zeros(self.size)
        if k := self.differenced:
            # The series' last forecast undoes the differences: y is Σ undoⱼ Bʲ y, plus its difference.
            polynomial = np.polynomial.Polynomial([1, -1])
            seasonal = polynomial(np.polynomial.Polynomial.basis(self._period))
            undo = -(polynomial**self.differences * seasonal**self.seasonal_differences).coef[1:]
            is_last = np.arange(self.size) == k - 1
            slope += np.outer(is_last, np.pad(undo[::-1], (0, self.size - k)))
            offset += is_last * self.mean
            weights = jnp.concatenate([_divided(weights[:k], undo[:, None, None]), weights[k:]])
        return Conditional(slope, Gaussian.from_factor(offset, nonnegative(self.scale) * weights[:, 0]))

    def share(self, x: Array, u: Control) -> Array:
        return x[0] if self.differenced else x[0] + self.mean


@dataclass(frozen=True, eq=False)
class VectorAutoregression(Component):
    """A stationary VAR(p) of m series: z = Σ coefficientsⱼ Bʲ z + ε for z = y - mean and the lag B.

    Args:
        coefficients: `(p, m, m)`, the latest lag first, or `(m, m)` for one lag. Row i is the equation of series i.
            `StationaryCoefficients(p, m)` draws them.
        cov: The covariance of the innovations ε, `(m, m)`. A scalar or a vector gives the diagonal.
        mean: One number, or `(m,)`.
        ma: `(q, m, m)`, which adds Σ maⱼ Bʲ ε for a VARMA(p, q).
        standardized: Whether `coefficients` and `ma` are those of L⁻¹ z, for the Cholesky factor L of `cov`. Those of z
            are then `L @ coefficients @ inv(L)`. A prior on them is free of the series' units, and NUTS mixes faster.

    Examples:
        >>> pair = dsx.VectorAutoregression([[0.5, 0.1], [0.3, 0.4]], cov=[[1.0, 0.2], [0.2, 0.5]])
        >>> dsx.structural({"economy": pair}).observation_dim
        2
    """

    coefficients: Numbers
    cov: Numbers = 1.0
    mean: Numbers = 0.0
    ma: Numbers = ()
    standardized: bool = False
    is_stationary = True

    def __post_init__(self) -> None:
        for name in ("coefficients", "ma"):
            shape = as_array(getattr(self, name)).shape
            if (name, shape) != ("ma", (0,)) and (len(shape) not in (2, 3) or shape[-2:] != (self.width,) * 2):
                raise ValueError(
                    f"VectorAutoregression's {name} must have shape (lags, m, m) for m series, got {shape}."
                    f"{batch_hint(len(shape) > 3)}"
                )
        as_covariance("VectorAutoregression's cov", self.cov, self.width)
        if as_array(self.mean).ndim:
            as_vector("VectorAutoregression's mean", self.mean, self.width)
        cure = "Difference the data, or put their trends in another part."
        check_stationary("VectorAutoregression's coefficients", self.coefficients, cure, self.width)

    def _lags(self, given: Numbers) -> AnyArray:
        return as_array(given).reshape(-1, self.width, self.width)

    @property
    def width(self) -> int:
        return (1, *as_array(self.coefficients).shape)[-1]

    @property
    def size(self) -> int:
        return self.width * _count(len(self._lags(self.coefficients)), len(self._lags(self.ma)))

    def step(self, dt: Real) -> Conditional:
        ar, ma = (jnp.asarray(self._lags(given), float) for given in (self.coefficients, self.ma))
        cov, root = checked(jnp.asarray(as_covariance("cov", self.cov, self.width), float))
        if self.standardized:
            change = jnp.linalg.cholesky(cov)
            inverse = solve_triangular(change, jnp.eye(self.width), lower=True)
            ar, ma = (change @ lags @ inverse for lags in (ar, ma))
        slope, weights = _arma(ar, ma, self.size // self.width)
        weights = weights.reshape(self.size, self.width)
        return Conditional(slope, Gaussian(jnp.zeros(self.size), weights @ cov @ weights.T, weights @ root))

    def share(self, x: Array, u: Control) -> Array:
        return x[: self.width] + as_array(self.mean)
