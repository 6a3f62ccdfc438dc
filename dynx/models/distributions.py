"""How dynx reads NumPyro's distributions: their standard form, their draws and their densities."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from dynx.aliases import Numbers, Tree
from dynx.checks import as_array, batch_hint, check_entries, holds_arrays, is_traced, nonnegative
from dynx.gaussian.algebra import LOG_2PI, Conditional, Gaussian, log_density
from dynx.gaussian.factors import checked
from dynx.models.count_draws import binomial, multinomial, poisson, standard_gamma
from dynx.models.counts import negative_binomial_log_prob
from dynx.models.factored_normal import DiagonalNormal, FactoredNormal, PointMass
from dynx.models.moments import CATEGORICAL, SAME_DRAWS, base_of, moments
from dynx.models.side_by_side import SideBySide, stretches
from dynx.models.supports import has_valid_parameters, in_support, valid_entries
from dynx.models.tails import has_tails, log_tail
from dynx.runtime.split_mix import fold_in
from dynx.staging.staged import stage
from dynx.staging.undefined import differentiable_if, skipping_undefined

# A sensor with no noise must match to this relative error, which allows for data in single precision.
_EXACT_MATCH = 1e-6


def state_law(name: str, law: dist.Distribution) -> dist.Distribution:
    """A start or a step without masks and censoring, which concern data and leave the draws as they are."""
    if isinstance(law, dist.IntervalCensoredDistribution):
        raise ValueError(f"{name} cannot be an IntervalCensoredDistribution, a law of data. Use its base_dist.")
    if isinstance(law, dist.Independent):
        return state_law(name, law.base_dist).to_event(law.reinterpreted_batch_ndims)
    return state_law(name, base_of(law)).expand(law.batch_shape) if isinstance(law, SAME_DRAWS) else law


def standardize(name: str, law: dist.Distribution) -> dist.Distribution:
    """`law` without wrappers; any Gaussian or point mass becomes a double-precision `FactoredNormal`."""
    _check_law(name, law)
    if isinstance(law, SideBySide):
        return law
    shape = law.shape()
    while isinstance(law, dist.Independent):
        law = law.base_dist
    base = law.base_dist if isinstance(law, dist.ExpandedDistribution) else law

    def vector(value: Numbers) -> Array:
        return jnp.broadcast_to(jnp.asarray(as_array(value), float), shape or (1,))

    if _is_plain(base, dist.Normal):
        return DiagonalNormal(vector(base.loc), nonnegative(vector(base.scale)))
    if _is_plain(base, dist.Delta):
        if is_traced(base.log_density) or np.any(base.log_density):
            raise ValueError(f"{name} is a Delta with a log_density, which dynx would drop. Use numpyro.factor for it.")
        return PointMass.of(Gaussian.point(vector(base.v)))
    if _is_plain(base, dist.MultivariateNormal) and "covariance_matrix" not in vars(base):
        return FactoredNormal(vector(base.loc), factor=jnp.asarray(base.scale_tril, float))
    if _is_plain(base, dist.MultivariateNormal) or _is_plain(base, dist.LowRankMultivariateNormal):
        base = FactoredNormal(base.loc, base.covariance_matrix)
    if isinstance(base, DiagonalNormal):
        return base
    if isinstance(base, FactoredNormal):
        cov = jnp.asarray(base.covariance_matrix, float)
        spread = checked(cov) if base._factor is None else (cov, jnp.asarray(base._factor, float))
        return FactoredNormal(vector(base.loc), *spread)
    return in_double(law)


def in_double(law: dist.Distribution) -> dist.Distribution:
    """`law` as a pytree that can be staged, with its real parameters in double precision."""
    return jax.tree.map(lambda x: jnp.asarray(x, float if jnp.result_type(x).kind == "f" else None), _whole(law))


def _check_law(name: str, law: object) -> None:
    if not isinstance(law, dist.Distribution):
        raise TypeError(
            f"{name} must return a NumPyro distribution, such as dist.Normal(x, 0.1); got {type(law).__name__}."
        )
    kind = type(law).__name__
    shape = law.shape()
    if isinstance(law, dist.ImproperUniform | dist.Unit):
        raise ValueError(f"{name} must be a proper law, and {kind} is not. For a flat start, use Diffuse(dim).")
    # One censored sensor of a state `(1,)` has a batch axis besides its two bounds.
    if len(shape) > 1 and not (isinstance(law, dist.IntervalCensoredDistribution) and shape == (1, 2)):
        hint = batch_hint(bool(law.batch_shape))
        raise ValueError(f"{name} must be over a scalar or a vector, got a {kind} of shape {shape}.{hint}")
    check_entries(name, size_of(law))


def _is_plain(law: dist.Distribution, kind: type[dist.Distribution]) -> bool:
    """Whether `law` is of this kind, and not of a subclass that draws or scores in its own way."""
    return isinstance(law, kind) and type(law).log_prob is kind.log_prob and type(law).sample is kind.sample


def _whole(law: object) -> object:
    """`law` as a pytree that holds all its arrays as leaves, and so do the laws inside it.

    A user's own class need not declare its fields, which NumPyro would then lose. A multinomial declares
    its total as a setting, which a traced one cannot be.
    """
    if isinstance(law, list):
        return list(map(_whole, law))
    if not isinstance(law, dist.Distribution):
        return law
    fields = {name: _whole(value) for name, value in vars(law).items()}
    settings = law.gather_pytree_aux_fields()
    lost = set() if type(law).__module__.startswith("numpyro") else set(fields) - set(settings)
    lost -= set(law.gather_pytree_data_fields())
    arrays = {name for name in lost if holds_arrays(fields[name])}
    arrays |= {name for name in set(settings) - set(law.gather_pytree_data_fields()) if is_traced(fields.get(name))}
    if arrays or lost:
        whole = object.__new__(_with_fields(law.__class__, tuple(sorted(arrays)), tuple(sorted(lost - arrays))))
    else:
        whole = object.__new__(law.__class__)
    vars(whole).update(fields)
    return whole


@functools.cache
def _with_fields(
    cls: type[dist.Distribution], arrays: tuple[str, ...], settings: tuple[str, ...]
) -> type[dist.Distribution]:
    """A subclass that declares these further fields to NumPyro's pytree machinery."""
    kept = tuple(name for name in (*cls.gather_pytree_aux_fields(), *settings) if name not in arrays)
    members = {"pytree_data_fields": arrays, "gather_pytree_aux_fields": classmethod(lambda _: kept)}
    metaclass: type = type(cls)
    return metaclass(cls.__name__, (cls,), members)


def size_of(law: dist.Distribution) -> int:
    """The number of entries in a draw."""
    return int(np.prod(law.shape()))


def category_count(law: object) -> int:
    """The number of values of a law over one category; 0 for any other."""
    if isinstance(law, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2 if law.shape() == () else 0
    if not isinstance(law, CATEGORICAL) or size_of(law) > 1:
        return 0
    return (law.logits if isinstance(law, dist.CategoricalLogits) else law.probs).shape[-1]


def draw(law: dist.Distribution, key: Array) -> Array:
    """One draw as a real vector; NaN if the parameters are not valid."""
    if isinstance(law, SideBySide):
        return jnp.concatenate(list(map(draw, law.parts, jax.random.split(key, len(law.parts)))))
    value = jnp.asarray(_sample(law, key), float).reshape(-1)
    return value if isinstance(law, FactoredNormal) else jnp.where(has_valid_parameters(law), value, jnp.nan)


def _sample(law: dist.Distribution, key: Array) -> Array:
    if isinstance(law, dist.MaskedDistribution):
        return _sample(law.base_dist, key)
    if isinstance(law, dist.IntervalCensoredDistribution):
        return jnp.repeat(law.sample(key), 2)  # NumPyro draws the value itself, which is both of its bounds
    if (value := _own_sample(law, key, law.shape())) is not None:
        return value
    try:
        return law.sample(key)
    except NotImplementedError:
        raise ValueError(f"This needs draws of {type(law).__name__}, which has none. Give it a `sample`.") from None


def _own_sample(law: dist.Distribution, key: Array, shape: tuple[int, ...]) -> Array | None:
    """Draws of this shape, if the law is one of those for which dynx has a faster way than NumPyro."""

    def each(parameter: Numbers) -> Array:
        return jnp.broadcast_to(jnp.asarray(parameter, float), shape)

    method = type(law).sample
    if method in (dist.ExpandedDistribution.sample, dist.Independent.sample):
        return _own_sample(law.base_dist, key, shape)
    if method is dist.Poisson.sample:
        return poisson(key, each(law.rate))
    if method is dist.Gamma.sample:
        return standard_gamma(key, each(law.concentration)) / law.rate
    if method is dist.GammaPoisson.sample:
        return poisson(fold_in(key, 1), standard_gamma(fold_in(key, 0), each(law.concentration)) / law.rate)
    if method in (dist.BinomialProbs.sample, dist.BinomialLogits.sample):
        return binomial(key, law.total_count, each(law.probs))
    if method in (dist.MultinomialProbs.sample, dist.MultinomialLogits.sample):
        return multinomial(key, law.total_count, each(law.probs))
    if method is dist.DirichletMultinomial.sample and is_traced(law.total_count):
        # NumPyro draws the trials one by one, so it must know how many there are.
        return multinomial(fold_in(key, 1), law.total_count, jax.random.dirichlet(key, each(law.concentration)))
    return None


def log_prob_terms(law: dist.Distribution, value: Array, seen: Array | None = None) -> Array:
    """The log density of the entries in `seen`, by default all: a term for each if they are independent, else one.

    Invalid parameters give NaN, and values outside the support `-inf`. The parameters of the other entries
    may be anything: their terms and their gradients are zero.
    """
    if isinstance(law, SideBySide):
        own_terms = [log_prob_terms(part, value[at], None if seen is None else seen[at]) for at, part in stretches(law)]
        return jnp.concatenate(own_terms)
    is_complete = seen is None
    seen = jnp.ones(value.shape, bool) if seen is None else seen
    if isinstance(law, DiagonalNormal):
        std = law.scale
        error = jnp.where(seen, value - law.loc, 0.0)
        exact = jnp.where(abs(error) <= _EXACT_MATCH * abs(value), 0.0, -jnp.inf)
        safe = jnp.where(seen & (std != 0), std, 1.0)
        return jnp.where(seen & (std != 0), -0.5 * ((error / safe) ** 2 + LOG_2PI) - jnp.log(safe), exact)
    if isinstance(law, FactoredNormal):
        visible = Conditional(jnp.zeros((len(value), 1)), moments(law)).masked(seen).at_centre
        return log_density(visible, jnp.where(seen, value, 0.0))[None]
    return _terms(_log_prob, law, value.reshape(law.shape()), seen.reshape(law.shape()), is_complete)


def log_tail_terms(law: dist.Distribution, limit: Array, sides: Array, seen: Array | None = None) -> Array:
    """`log_prob_terms` for limits: the log chance of lying below each if its side is 1, or above it if -1.

    Any other side gives NaN, and so does a law whose tails are not known.
    """
    if isinstance(law, SideBySide):
        own_terms = [
            log_tail_terms(part, limit[at], sides[at], None if seen is None else seen[at])
            for at, part in stretches(law)
        ]
        return jnp.concatenate(own_terms)
    is_complete = seen is None
    seen = jnp.ones(limit.shape, bool) if seen is None else seen
    if not has_tails(law):
        return jnp.where(seen, jnp.nan, 0.0)

    def score(law: dist.Distribution, data: tuple[Array, Array], _: Array) -> Array:
        limit, sides = data
        return jnp.where(abs(sides) == 1, log_tail(law, limit, sides > 0), jnp.nan)

    shape = law.shape()
    return _terms(score, law, (limit.reshape(shape), sides.reshape(shape)), seen.reshape(shape), is_complete)


def _terms(
    score: Callable[[dist.Distribution, Tree, Array], Array],
    law: dist.Distribution,
    value: Tree,
    seen: Array,
    is_complete: bool,
) -> Array:
    """`score(law, value, wanted)` where it is `seen`, with no NaN from the rest in the value or the gradient."""
    is_diagonal = isinstance(law, DiagonalNormal)
    # A term counts if any of its entries is seen. A joint law has a density only if they all are.
    counts, is_whole = (seen.any(-1), seen.all(-1)) if law.event_shape and not is_diagonal else (seen, seen)
    is_masked = isinstance(law, dist.MaskedDistribution)
    while isinstance(law, dist.MaskedDistribution):
        counts = counts & law._mask
        law = law.base_dist
    usable = (~jnp.isnan(law.scale) if is_diagonal else valid_entries(law)) & is_whole & counts
    if is_complete and not is_masked:
        terms = score(law, value, counts)
    elif counts.size == 1:
        terms = score(differentiable_if(usable.all(), law), value, usable)
    else:
        # Sensors may share a parameter, so the gradient is cut where one of them meets it, and not at the law.
        interpreter = functools.partial(skipping_undefined, usable.all())
        terms = stage(score, law, value, usable)(law, value, usable, apply=interpreter)
    return jnp.where(counts, jnp.where(usable, terms, jnp.nan), 0.0).reshape(-1)


def _log_prob(law: dist.Distribution, value: Array, wanted: Array) -> Array:
    """`-inf` outside the support, which NumPyro checks only when it validates; anything outside `wanted`."""
    if isinstance(law, dist.MixtureGeneral):
        parts = jnp.broadcast_arrays(*(_log_prob(part, value, wanted) for part in law.component_distributions))
        return jax.nn.logsumexp(jnp.stack(parts, -1) + jax.nn.log_softmax(law.mixing_distribution.logits), axis=-1)
    possible = in_support(law, value) & wanted
    if law.support is not None:
        feasible = lax.stop_gradient(law.support.feasible_like(value))
        value = jnp.where(possible[..., None] if law.event_shape else possible, value, feasible)
        value = value.astype(int) if law.support.is_discrete else value
    try:
        is_negative_binomial = type(law).log_prob is dist.GammaPoisson.log_prob
        log_prob = negative_binomial_log_prob(law, value) if is_negative_binomial else law.log_prob(value)
        return jnp.where(possible, log_prob, -jnp.inf)
    except NotImplementedError:
        raise ValueError(
            f"This needs the density of {type(law).__name__}, which has none. Give it a `log_prob`."
        ) from None
