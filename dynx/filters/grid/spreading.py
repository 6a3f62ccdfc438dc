"""One step of point masses: each spreads into its own law, and their sum is read on a new grid.

A law that is narrower than the distance to its neighbours' would leave the sum in spikes. So it is blurred until
it meets them, and the density is extrapolated back to none from two amounts of it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from dynx.aliases import Real
from dynx.filters.grid.domain import Domain, Domains, bounds, entry_support
from dynx.filters.grid.masses import Masses, at_each, floored, product
from dynx.filters.grid.placement import LOG_ZERO, Axes, first_guess, search
from dynx.gaussian.algebra import LOG_2PI
from dynx.gaussian.factors import diagonal, safe_sqrt
from dynx.models.distributions import log_prob_terms
from dynx.models.factored_normal import DiagonalNormal, FactoredNormal
from dynx.models.moments import has_moments, moments
from dynx.models.sensor_laws import joined
from dynx.models.supports import has_valid_parameters
from dynx.runtime.loops import anywhere, take
from dynx.runtime.node import Node
from dynx.staging.staged import Staged, stage
from dynx.system.series import Step
from dynx.system.system import System

# Gaussians that are this many of their spacings wide add up to a constant within 0.05%.
_LEAST_WIDTH = 0.65
# Twice the blur may raise a log density by this much before it is undone in logs, and counts up to the second.
_LINEAR_EXCESS = 0.4
_MOST_EXCESS = 2.0
# Limits on what restoring an entry's law may change in a log mass, and restoring the mean in the next point's.
_MOST_RESCALING = 1.0
_MOST_TILT = 0.01
# Keeps the tilt finite where two entries move as one.
_RIDGE = 1e-3
# The first trial's points are even within this many mean deviations of the centre.
_EVEN_REACH = 4.0
# Laws that lie and reach within this share of their place are one point, but for rounding.
_ROUNDING = 1e-13
# Past a bound, the density is read this share of a ramp inside it.
_INSIDE = 1e-6
# A sum of scaled densities below this has underflowed.
_TINY = 1e-290


class Resolution(NamedTuple):
    """A grid's points along an axis, how far down it follows a log density, and its SDE steps in time constants."""

    points: int
    depth: float
    step: Real

    def at_pace(self, pace: Array) -> "Resolution":
        """The same with steps that are this share as long."""
        return self._replace(step=self.step * pace)


class Data(NamedTuple):
    """What a new grid must resolve besides the state's law: a log density of states `(N, d)`, and its data."""

    log_density: Callable[[Array], Array]
    values: Array

    @classmethod
    def of(cls, system: System, step: Step) -> "Data":
        """A row's observations."""

        def log_density(x: Array) -> Array:
            return system.observation.log_prob(step.y, x, step.here, step.seen)

        def at_all(states: Array) -> Array:
            return jnp.where(step.seen.any(), floored(at_each(log_density, states)), 0.0)

        return cls(at_all, jnp.where(step.seen, step.y, jnp.nan))


class Spread(Node):
    """A weighted sum of N laws, in the coordinates of their domain.

    Attributes:
        log_masses: `(N,)`.
        centres, widths: `(N, d)`, about the mean and the standard deviation of each law.
        blur: `(N, d)`, the variance that each lacks to meet its neighbours.
    """

    log_masses: Array
    centres: Array
    widths: Array
    blur: Array
    domain: Domain

    def blurred(self, nodes: Array, blur: Array) -> Array:
        """The log density on the product of `nodes`, `(d, n)`, with this variance added to each law."""
        raise NotImplementedError

    @property
    def is_free(self) -> Array:
        """Which entries of the state have any spread."""
        centres, widths = lax.stop_gradient((self.centres, self.widths))
        return (jnp.ptp(centres, axis=0) + widths.max(0) > _ROUNDING * abs(centres[0])) | self.domain.is_integer

    def axes(self, data: Data, resolution: Resolution) -> Axes:
        """Points that resolve this law times the data's density."""
        spread, domain = lax.stop_gradient((self, self.domain))
        log_density = lax.stop_gradient(stage(data.log_density, jnp.zeros((resolution.points**self.size, self.size))))

        def log_posterior(nodes: Array) -> Array:
            prior = spread.blurred(nodes, spread.blur)
            return floored(
                prior + log_density(domain.state(product(nodes)).reshape(-1, self.size)).reshape(prior.shape)
            )

        # Sensors often read a state as it is, and a narrow peak then lies at the datum.
        hints = domain.coordinates(jnp.tile(lax.stop_gradient(data.values[: self.size, None]), self.size)).T
        guess = spread._first_guess(resolution)
        return search(log_posterior, guess, hints, spread.is_free, resolution.depth, domain.is_integer)

    @property
    def size(self) -> int:
        """The number of states."""
        return self.centres.shape[1]

    def _first_guess(self, resolution: Resolution) -> Array:
        room = (resolution.depth + self.log_masses - self.log_masses.max())[:, None]
        widths = jnp.sqrt(self.widths**2 + self.blur)
        reach = jnp.where(room > 0, jnp.sqrt(2 * abs(room)) * widths + self.domain.is_integer, -jnp.inf)
        weights = jax.nn.softmax(self.log_masses)
        centre = weights @ self.centres
        scale = jnp.where(self.is_free, weights @ (abs(self.centres - centre) + widths) + self.domain.is_integer, 1.0)
        low, high = (self.centres - reach).min(0), (self.centres + reach).max(0)
        return first_guess(low, high, centre, _EVEN_REACH * scale, resolution.points, self.domain.is_integer)

    def log_density(self, nodes: Array) -> Array:
        """The log density on the product of `nodes`, with the blur undone."""
        if self.domain.is_integer or len(self.log_masses) == 1:
            return self.blurred(nodes, self.blur)
        once, twice = lax.map(lambda amount: self.blurred(nodes, amount * self.blur), jnp.array([1.0, 2.0]))
        # 2 once - twice keeps the mass and the moments. Far out it would turn negative, so there the logs take over.
        excess = jnp.minimum(twice - once, _MOST_EXCESS)
        return (
            once + jnp.log(2 - jnp.exp(jnp.minimum(excess, _LINEAR_EXCESS))) - jnp.maximum(excess - _LINEAR_EXCESS, 0.0)
        )

    def on(self, axes: Axes) -> Masses:
        """The mass in each cell of these axes."""
        is_free = self.is_free[:, None]
        nodes = jnp.where(is_free, axes.nodes, self.centres[0][:, None])
        cells = jnp.where(is_free, axes.cells, 1 / axes.cells.shape[1])
        log_masses = floored(self.log_density(nodes) + product(jnp.log(cells)).sum(-1))
        return Masses(self.domain.state(product(nodes)), log_masses)

    def restored(self, masses: Masses, axes: Axes) -> Masses:
        """`on(axes)` for axes that cover the whole law, with what is known of it put back, so errors do not add up."""
        lost = jax.nn.logsumexp(self.log_masses) - jax.nn.logsumexp(masses.log_masses)
        return masses._replace(log_masses=masses.log_masses + lost)


class _Gaussians(Spread):
    """`covariances`, `(N,)`, are between two entries; `widths` are then each one's given the other."""

    variances: Array
    covariances: Array | None

    def blurred(self, nodes: Array, blur: Array) -> Array:
        is_free = self.is_free
        stds = jnp.sqrt(jnp.where(is_free, jnp.maximum(self.variances + blur, _TINY), 1.0))
        scores = jnp.where(is_free[:, None], (nodes - self.centres[..., None]) / stds[..., None], 0.0)
        log_masses = self.log_masses - jnp.log(stds).sum(1) - is_free.sum() * LOG_2PI / 2
        if self.covariances is None:
            return _sum_of_products(log_masses, -(scores**2) / 2)
        correlations = self.covariances / stds.prod(1)

        def correlated() -> Array:
            rho = correlations[:, None, None]
            first, second = scores[:, 0, :, None], scores[:, 1, None, :]
            squares = first**2 + (second - rho * first) ** 2 / (1 - rho**2)
            return jax.nn.logsumexp(floored(log_masses[:, None, None] - (squares + jnp.log1p(-(rho**2))) / 2), 0)

        def uncorrelated() -> Array:
            return _sum_of_products(log_masses, -(scores**2) / 2, correlations[:, None] * scores[:, 0], scores[:, 1])

        return lax.cond(anywhere((correlations != 0).any()), jax.checkpoint(correlated), jax.checkpoint(uncorrelated))

    def _entry(self, k: int) -> "_Gaussians":
        centres, widths, blur, variances = (
            x[:, k, None] for x in (self.centres, self.widths, self.blur, self.variances)
        )
        return _Gaussians(self.log_masses, centres, widths, blur, self.domain, variances, None)

    def restored(self, masses: Masses, axes: Axes) -> Masses:
        """A state with no noise of its own gives the joint law sharp edges, across which a blur cannot be undone.

        Each entry's own law is smoother, and the mean is known exactly. So the masses are made to agree with those.
        """
        if self.size == 1:
            return super().restored(masses, axes)
        logs = masses.log_masses
        for k in range(self.size):
            own = self._entry(k).on(take(axes, slice(k, k + 1))).log_masses
            lacking = jnp.clip(own - jax.nn.logsumexp(logs, 1 - k), -_MOST_RESCALING, _MOST_RESCALING)
            logs += jnp.expand_dims(lacking, 1 - k)
        mean = jax.nn.softmax(self.log_masses) @ self.centres
        return super().restored(_tilted(masses._replace(log_masses=logs), mean, self.is_free), axes)


def _tilted(masses: Masses, mean: Array, is_free: Array) -> Masses:
    """The masses with this mean. The tilt is linear in the points' numbers, so a heavy tail does not take it all."""
    shape = masses.log_masses.shape
    weights = jax.nn.softmax(masses.log_masses.reshape(-1))
    numbers = np.indices(shape).reshape(len(shape), -1).T
    numbers = numbers - weights @ numbers
    offsets = jnp.where(is_free, masses.states - mean, numbers)
    slopes = (weights * offsets.T) @ numbers
    tilt = jnp.linalg.solve(slopes + _RIDGE * jnp.diag(diagonal(slopes) + _TINY), -weights @ offsets)
    return masses._replace(
        log_masses=masses.log_masses + (numbers @ jnp.clip(tilt, -_MOST_TILT, _MOST_TILT)).reshape(shape)
    )


class _Laws(Spread):
    """The law `law(x)` at each of the `sources`. It is blurred by stretching it about its centre.

    Attributes:
        ramps: `(N, d)` for each bound, how far it moves from one source to the next. The density fades over that
            distance, since a sum of sharp edges has no derivative in their places.
    """

    law: Staged
    sources: Array
    ramps: tuple[Array | None, ...]

    def blurred(self, nodes: Array, blur: Array) -> Array:
        domain = self.domain
        is_joint = self.size > 1 and bool(self.law.abstract.event_shape)
        targets = product(nodes).reshape(-1, self.size) if is_joint else nodes.T
        stretches = jnp.sqrt(1 + blur / jnp.maximum(self.widths**2, _TINY))

        def terms(x: Array, centre: Array, stretch: Array, *ramps: Array) -> Array:
            law = self.law(x)
            z = targets if domain.is_integer else centre + (targets - centre) / stretch
            values, others = domain.state(z), domain.log_slope(z) - jnp.log(stretch)
            for side, bound, ramp in zip((1, -1), bounds(law), ramps, strict=True):
                if bound is not None:
                    inside = side * (values - bound)
                    share = jnp.where(ramp > 0, 0.5 + inside / jnp.where(ramp > 0, ramp, 1.0), 1.0)
                    others += jnp.where(share > 0, jnp.log(jnp.clip(share, _TINY, 1.0)), LOG_ZERO)
                    values = jnp.where((ramp > 0) & (inside <= 0), bound + side * ramp * _INSIDE, values)
            own = jax.vmap(functools.partial(log_prob_terms, law))(values)
            return floored(own + (others.sum(1, keepdims=True) if is_joint else others)).T

        ramps = (jnp.zeros_like(self.centres) if ramp is None else ramp for ramp in self.ramps)
        logs = at_each(terms, self.sources, self.centres, stretches, *ramps)
        return _sum_of_products(self.log_masses, logs).reshape(nodes.shape[1:] * self.size)


class _Pair(Spread):
    """One law of two independent entries, from different families."""

    parts: tuple[Spread, Spread]

    def blurred(self, nodes: Array, blur: Array) -> Array:
        first, second = self.parts
        return first.log_density(nodes[:1])[:, None] + second.log_density(nodes[1:])


def _sum_of_products(log_masses: Array, logs: Array, *slopes: Array) -> Array:
    """log Σ mass · Π exp(logs), for one or two axes of `logs`, `(N, d, n)`. With two it is a product of matrices.

    With `slopes`, each term is times one plus their product. That is zero, but gives a correlation its derivative.
    """
    size = logs.shape[1]
    logs = floored(logs + log_masses[:, None, None] / size)
    tops = lax.stop_gradient(logs.max(0))
    scaled = jnp.exp(logs - tops)
    if size == 1:
        return jnp.log(scaled[:, 0].sum(0)) + tops[0]
    total = scaled[:, 0].T @ scaled[:, 1]
    if slopes:
        total += _only_slope(scaled[:, 0] * slopes[0], lax.stop_gradient(scaled[:, 1] * slopes[1]))
    return jnp.where(total > _TINY, jnp.log(jnp.maximum(total, _TINY)) + tops[0][:, None] + tops[1], LOG_ZERO)


@jax.custom_jvp
def _only_slope(zeros: Array, other: Array) -> Array:
    """`zeros.T @ other`, which takes no work but for its derivative."""
    return jnp.zeros((zeros.shape[1], other.shape[1]))


_only_slope.defjvps(lambda tangent, _, zeros, other: tangent.T @ other, None)


def _usable(masses: Masses, is_valid: Array, *rows: Array) -> tuple[Array, ...]:
    """The log masses, and these rows, without the sources at which the model is undefined."""
    log_masses = jnp.where(is_valid, masses.log_masses.reshape(-1), LOG_ZERO)
    best = log_masses.argmax()
    return log_masses, *(
        jnp.where(is_valid.reshape(-1, *[1] * (x.ndim - 1)), x, lax.stop_gradient(x[best])) for x in rows
    )


def _spacings(masses: Masses, places: Array) -> Array:
    """How far each of `places`, `(N, d)`, is from those of the neighbouring sources. NaN marks a place with none."""
    shape = masses.log_masses.shape
    places = places.reshape(*shape, -1)
    squares = jnp.zeros_like(places)
    for axis in (axis for axis, count in enumerate(shape) if count > 1):
        steps = jnp.nan_to_num(jnp.diff(places, axis=axis)) ** 2
        before, after = (
            jnp.pad(steps, [ends if k == axis else (0, 0) for k in range(places.ndim)], mode="edge")
            for ends in ((1, 0), (0, 1))
        )
        squares += (before + after) / 2
    return lax.stop_gradient(jnp.sqrt(squares)).reshape(-1, places.shape[-1])


def _blur(masses: Masses, is_valid: Array, centres: Array, widths: Array) -> Array:
    spacings = _spacings(masses, lax.stop_gradient(jnp.where(is_valid[:, None], centres, jnp.nan)))
    return jnp.maximum((_LEAST_WIDTH * spacings) ** 2 - widths**2, 0.0)


def gaussians(masses: Masses, means: Array, covs: Array) -> Spread:
    """Each mass spread into a Gaussian. `covs` is `(N, d, d)`, or `(N, d)` if the entries are independent."""
    is_valid = jnp.isfinite(means).all(1) & jnp.isfinite(covs).reshape(len(covs), -1).all(1)
    log_masses, means, covs = _usable(masses, is_valid, means, covs)
    variances = covs if covs.ndim == 2 else jnp.diagonal(covs, axis1=1, axis2=2)
    covariances = covs[:, 0, 1] if covs.shape[1:] == (2, 2) else None
    own = variances
    if covariances is not None:
        others = variances[:, ::-1]
        own = variances - covariances[:, None] ** 2 / jnp.where(others > 0, others, 1.0)
    widths = safe_sqrt(jnp.maximum(own, 0.0))
    blur = _blur(masses, is_valid, means, widths)
    return _Gaussians(log_masses, means, widths, blur, Domain(), variances, covariances)


def laws(masses: Masses, law: Callable[[Array], dist.Distribution]) -> Spread:
    """Each mass spread into the law that `law` gives at its point."""
    staged = stage(law, masses.states[0])
    if isinstance(staged.abstract, FactoredNormal):

        def parameters(x: Array) -> tuple[Array, Array]:
            own = staged(x)
            return own.loc, own.variance if isinstance(own, DiagonalNormal) else own.covariance_matrix

        return gaussians(masses, *at_each(parameters, masses.states))

    is_valid, middles, stds = lax.stop_gradient(
        jax.vmap(lambda x: _bulk(lax.stop_gradient(staged)(x)))(lax.stop_gradient(masses.states))
    )
    log_masses, sources, middles, stds = _usable(masses, is_valid, masses.states, middles, stds)
    low, high = at_each(lambda x: bounds(staged(x)), sources)
    ramps = tuple(
        None if x is None else _spacings(masses, lax.stop_gradient(jnp.where(is_valid[:, None], x, jnp.nan)))
        for x in (low, high)
    )
    is_integer = entry_support(jax.eval_shape(staged, sources[0])).is_discrete
    domain = Domain(None if low is None else low.min(0), None if high is None else high.max(0), is_integer)
    fixed = lax.stop_gradient(domain)
    centres = fixed.coordinates(middles)
    widths = stds * jnp.exp(-fixed.log_slope(centres))
    is_valid &= jnp.isfinite(centres + widths).all(1)
    log_masses, centres, widths = _usable(masses, is_valid, centres, widths)
    if low is not None or high is not None:
        # A skewed law's deviation is far more than that of its log. This is the relation for a log-normal.
        widths = jnp.sqrt(jnp.log1p(widths**2))
    blur = jnp.zeros_like(widths) if is_integer else _blur(masses, is_valid, centres, widths)
    return _Laws(log_masses, centres, widths, blur, domain, staged, sources, ramps)


def independent(parts: Sequence[dist.Distribution]) -> Spread:
    """The law of a state whose consecutive parts have these laws."""
    source = Masses(jnp.zeros((1, 1)), jnp.zeros(1))
    if len(parts) == 1 or all(isinstance(part, FactoredNormal) for part in parts):
        return laws(source, lambda _: joined(parts))
    first, second = (independent([part]) for part in parts)
    centres, widths = jnp.hstack([first.centres, second.centres]), jnp.hstack([first.widths, second.widths])
    return _Pair(
        source.log_masses,
        centres,
        widths,
        jnp.zeros_like(widths),
        Domains(parts=(first.domain, second.domain)),
        (first, second),
    )


def _bulk(law: dist.Distribution) -> tuple[Array, Array, Array]:
    """Whether a law is valid, and about where and how widely each entry lies, even if it has no moments."""
    middle, std = (jnp.broadcast_to(jnp.asarray(x, float), law.shape()).reshape(-1) for x in _middle_and_width(law))
    return has_valid_parameters(law) & jnp.isfinite(middle + std).all(), middle, std


def _middle_and_width(law: dist.Distribution) -> tuple[Array, Array]:
    if isinstance(law, dist.ExpandedDistribution | dist.Independent):
        return _middle_and_width(law.base_dist)
    if isinstance(law, dist.StudentT | dist.Cauchy):
        return law.loc, law.scale
    if isinstance(law, dist.MultivariateStudentT):
        return law.loc, jnp.linalg.norm(law.scale_tril, axis=-1)
    if has_moments(law):
        gaussian = moments(law)
        return gaussian.mean.reshape(law.shape()), jnp.sqrt(jnp.diagonal(gaussian.cov)).reshape(law.shape())
    try:
        low, middle, high = (law.icdf(np.array(level)) for level in (0.25, 0.5, 0.75))
    except (NotImplementedError, ImportError):
        raise ValueError(
            f"GridConfig cannot tell where a {type(law).__name__} lies: it has no moments and no icdf. Use PFConfig()."
        ) from None
    return middle, (high - low) / 2
