"""A Gaussian that may be singular, and how dynx reads NumPyro's distributions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from dynx.gaussian.algebra import LOG_2PI, Conditional, Gaussian, log_density
from dynx.gaussian.factors import checked, diagonal
from dynx.models.checks import as_array, batch_hint, nonnegative
from dynx.tracing.node import holds_arrays


class FactoredNormal(dist.Distribution):
    """A multivariate normal whose covariance may be singular or zero.

    Give `loc` `(..., d)` and either `covariance_matrix` `(..., d, d)` or a `factor` `(..., d, k)`
    with covariance `factor @ factor.T`. A singular law's density is taken on its own subspace.

    Examples:
        >>> dsx.FactoredNormal(jnp.zeros(2), factor=jnp.eye(2, 1)).variance.tolist()
        [1.0, 0.0]
    """

    support = constraints.real_vector
    pytree_data_fields = ("loc", "covariance_matrix", "_factor")
    reparametrized_params = ["loc", "covariance_matrix"]  # noqa: RUF012

    def __init__(self, loc: Any, covariance_matrix: Any = None, factor: Any = None) -> None:
        if covariance_matrix is None and factor is None:
            raise TypeError("FactoredNormal needs a covariance_matrix or a factor.")
        self.loc = as_array(loc) if np.ndim(loc) else as_array(loc)[None]
        self.covariance_matrix = factor @ factor.mT if covariance_matrix is None else as_array(covariance_matrix)
        size, shape = self.loc.shape[-1], self.covariance_matrix.shape
        if shape[-2:] != (size, size):
            raise ValueError(f"A mean of {size} entries needs a covariance of shape ({size}, {size}), got {shape}.")
        self._factor = factor
        super().__init__(jnp.broadcast_shapes(self.loc.shape[:-1], shape[:-2]), (size,))

    @classmethod
    def of(cls, law: Gaussian) -> "FactoredNormal":
        """The distribution of `law`."""
        return cls(*law[:3])

    @property
    def factor(self) -> Array:
        """A matrix F, `(..., d, k)`, with `F @ F.T` the covariance."""
        if self._factor is not None:
            return self._factor
        return jnp.vectorize(checked, signature="(d,d)->(d,d),(d,d)")(jnp.asarray(self.covariance_matrix, float))[1]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draws of shape `sample_shape + batch_shape + (d,)`."""
        factor = self.factor
        noise = jax.random.normal(key, (*sample_shape, *self.batch_shape, factor.shape[-1]))
        return self.loc + jnp.einsum("...dk,...k->...d", factor, noise)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """The log density."""
        density = jnp.vectorize(lambda *a: log_density(Gaussian(*a[:3]), a[3]), signature="(d),(d,d),(d,k),(d)->()")
        return density(self.loc, self.covariance_matrix, self.factor, jnp.asarray(value, float))

    @property
    def mean(self) -> Array:
        """The mean, `(..., d)`."""
        return jnp.broadcast_to(self.loc, self.shape())

    @property
    def variance(self) -> Array:
        """Each entry's variance, `(..., d)`."""
        return jnp.broadcast_to(jnp.diagonal(self.covariance_matrix, axis1=-2, axis2=-1), self.shape())


class DiagonalNormal(FactoredNormal):
    """A `FactoredNormal` whose entries are known to be independent."""


def standardize(name: str, law: Any) -> dist.Distribution:
    """`law` without wrappers; any Gaussian or point mass becomes a double-precision `FactoredNormal`."""
    if not isinstance(law, dist.Distribution):
        raise TypeError(
            f"{name} must return a NumPyro distribution, such as dist.Normal(x, 0.1); got {type(law).__name__}."
        )
    shape = law.shape()
    if len(shape) > 1:
        raise ValueError(f"{name} must be over a scalar or a vector, got shape {shape}.{batch_hint(True)}")
    while isinstance(law, dist.Independent):
        law = law.base_dist
    base = law.base_dist if isinstance(law, dist.ExpandedDistribution) else law

    def vector(value: Any) -> Array:
        return jnp.broadcast_to(jnp.asarray(as_array(value), float), shape or (1,))

    if isinstance(base, dist.Normal):
        std = nonnegative(vector(base.scale))
        return DiagonalNormal(vector(base.loc), np.eye(len(std)) * std**2, np.eye(len(std)) * std)
    if isinstance(base, dist.Delta):
        return FactoredNormal.of(Gaussian.point(vector(base.v)))
    if isinstance(base, dist.MultivariateNormal) and "covariance_matrix" not in vars(base):
        return FactoredNormal(vector(base.loc), factor=jnp.asarray(base.scale_tril, float))
    if isinstance(base, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        base = FactoredNormal(base.loc, base.covariance_matrix)
    if isinstance(base, FactoredNormal):
        cov = jnp.asarray(base.covariance_matrix, float)
        spread = checked(cov) if base._factor is None else (cov, jnp.asarray(base._factor, float))
        return FactoredNormal(vector(base.loc), *spread)
    return jax.tree.map(lambda x: jnp.asarray(x, float if jnp.result_type(x).kind == "f" else None), _whole(law))


def _whole(law: dist.Distribution) -> dist.Distribution:
    """A user's own class need not declare its fields, which NumPyro would then lose in a pytree."""
    if type(law).__module__.startswith("numpyro"):
        return law
    lost = sorted(set(vars(law)) - {*law.gather_pytree_data_fields(), *law.gather_pytree_aux_fields()})
    arrays = tuple(name for name in lost if holds_arrays(vars(law)[name]))
    whole: dist.Distribution = object.__new__(
        _with_fields(law.__class__, arrays, tuple(n for n in lost if n not in arrays))
    )
    vars(whole).update(vars(law))
    return whole


@functools.cache
def _with_fields(cls: Any, arrays: tuple[str, ...], settings: tuple[str, ...]) -> Any:
    return type(cls)(cls.__name__, (cls,), {"pytree_data_fields": arrays, "pytree_aux_fields": settings})


def size_of(law: dist.Distribution) -> int:
    """The number of entries in a draw."""
    return int(np.prod(law.shape()))


def has_valid_parameters(law: dist.Distribution) -> Array:
    """Whether every parameter meets its constraint."""
    if isinstance(law, FactoredNormal):
        return ~jnp.isnan(law.factor).any()
    rules = {name: law.arg_constraints[name] for name in law.get_args()}
    checks = [
        jnp.all(_closed(rule)(getattr(law, name))) for name, rule in rules.items() if not constraints.is_dependent(rule)
    ]
    return jnp.all(jnp.array(checks, bool))


def _closed(rule: constraints.Constraint) -> Any:
    # A rate that is exactly zero is a valid limit, and single-precision probabilities miss one by 1e-7.
    if rule is constraints.simplex:
        return lambda p: (p >= 0).all(-1) & (abs(p.sum(-1) - 1) < 1e-4)
    return constraints.nonnegative if rule is constraints.positive else rule


def moments(law: dist.Distribution) -> Gaussian:
    """The Gaussian with the mean and covariance of a standardized distribution."""
    if isinstance(law, FactoredNormal):
        return Gaussian(law.loc, law.covariance_matrix, law.factor)
    if isinstance(law, dist.CategoricalProbs | dist.CategoricalLogits):
        values = jnp.arange(law.probs.shape[-1])
        mean = law.probs @ values
        variance = law.probs @ values**2 - mean**2
    else:
        mean, variance = law.mean, law.variance
    mean, variance = (jnp.broadcast_to(jnp.asarray(x, float), size_of(law)) for x in (mean, variance))
    mean = jnp.where(has_valid_parameters(law), mean, jnp.nan)
    if isinstance(law, dist.MultivariateStudentT):
        return Gaussian.from_factor(mean, law.scale_tril * jnp.sqrt(law.df / (law.df - 2)))
    return Gaussian(mean, jnp.diag(variance), jnp.diag(jnp.sqrt(variance)))


def draw(law: dist.Distribution, key: Array) -> Array:
    """One draw as a real vector; NaN if the parameters are not valid."""
    value = jnp.asarray(law.sample(key), float).reshape(-1)
    return value if isinstance(law, FactoredNormal) else jnp.where(has_valid_parameters(law), value, jnp.nan)


def log_prob_terms(law: dist.Distribution, value: Array, seen: Array) -> Array:
    """The log density of the entries in `seen`: a term for each if they are independent, else one.

    Invalid parameters give NaN, and values outside the support `-inf`.
    """
    if isinstance(law, DiagonalNormal):
        std, error = diagonal(law.factor), jnp.where(seen, value - law.loc, 0.0)
        exact = jnp.where(abs(error) <= 1e-6 * abs(value), 0.0, -jnp.inf)
        safe = jnp.where(seen & (std != 0), std, 1.0)
        return jnp.where(seen & (std != 0), -0.5 * ((error / safe) ** 2 + LOG_2PI) - jnp.log(safe), exact)
    if isinstance(law, FactoredNormal):
        visible = Conditional(jnp.zeros((len(value), 1)), moments(law)).masked(seen).at_centre
        return log_density(visible, jnp.where(seen, value, 0.0))[None]
    value, seen = value.reshape(law.shape()), seen.reshape(law.shape())
    whole = seen.all() if law.event_shape else seen
    possible = law.support(value) & whole
    filled = jnp.where(possible, value, jax.lax.stop_gradient(law.support.feasible_like(value)))
    terms = law.log_prob(filled.astype(int) if law.support.is_discrete else filled)
    terms = jnp.where(has_valid_parameters(law) & whole, jnp.where(possible, terms, -jnp.inf), jnp.nan)
    return jnp.where(seen.any() if law.event_shape else seen, terms, 0.0).reshape(-1)
