"""The update for data that are not Gaussian: match the posterior's moments by quadrature.

The likelihood usually depends on the state through one direction, or each independent sensor's does, so the
nodes cover only that. Such sensors are taken in turn. For Gaussian filtering by moment matching, see
Särkkä (2013), Bayesian Filtering and Smoothing; for the nodes, see `nodes.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from dynx.checks import check_storage
from dynx.filters.gaussian.nodes import NODES, hermite_grid, posterior_moments
from dynx.filters.posterior import Mixture
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.directions import refactored, split
from dynx.gaussian.factors import diagonal, psd_factor
from dynx.gaussian.linearization import Taylor, Unscented
from dynx.models.distributions import log_prob_terms, log_tail_terms
from dynx.models.factored_normal import DiagonalNormal
from dynx.models.moments import moments
from dynx.models.tails import has_tails
from dynx.runtime.loops import anywhere
from dynx.staging.bottleneck import bottleneck
from dynx.staging.entries import entries
from dynx.staging.meetings import meetings
from dynx.staging.staged import Staged, stage
from dynx.system.kernel import STATE, Kernel
from dynx.system.series import Inputs, Step, is_complete
from dynx.system.system import System

# Families with light tails, whose likelihood has one peak in their parameters.
_ONE_PEAK = (
    *(DiagonalNormal, dist.LogNormal, dist.Gamma, dist.Exponential, dist.Weibull, dist.Beta),
    *(dist.Poisson, dist.GammaPoisson, dist.GeometricProbs, dist.GeometricLogits, dist.BetaBinomial),
    *(dist.BinomialProbs, dist.BinomialLogits, dist.BernoulliProbs, dist.BernoulliLogits),
)
# A sensor that reads more directions than this is followed along the tangents of its parameters instead.
_MOST_EXACT_DIRECTIONS = 2
# Up to this many sensors get code of their own, which knows the zeros of their directions.
_MOST_UNROLLED_SENSORS = 2
# With more sensors than this, the gradient takes a row's updates again instead of storing them.
_MOST_STORED_SENSORS = 32
# If one standard deviation moves the log density by less than this, the spread counts by under 10⁻⁵.
_NEGLIGIBLE_CHANGE = 3e-3
# A Newton step's curvature gains the outer product of this part of the gradient.
_GRADIENT_SHARE = 0.1
# Predicted observations use a Gauss–Hermite grid in up to this many directions, and sigma points in more.
_MOST_GRID_DIRECTIONS = 3
# That grid has at most this many nodes in a direction.
_MOST_PREDICTION_NODES = 20


class _Reading(NamedTuple):
    """At one state: the data's log density, and the law's parameters if its family has one peak."""

    log_density: Array
    parameters: list[Array] | None


def joint_directions(kernel: Kernel, size: int) -> int:
    """Through how many directions of the state all sensors together depend on it."""
    return _count_directions(kernel.function.linear_predictors(STATE), size)


def _count_directions(predictors: Staged, size: int) -> int:
    return max(min(sum(part.size for part in predictors.abstract), size), 1)


def _goes_by_sensor(kernel: Kernel, size: int) -> bool:
    law = kernel.function.abstract
    is_independent = kernel.is_diagonal or not law.event_shape
    return is_independent and joint_directions(kernel, size) > 1


def check(system: System, nodes: int | None) -> None:
    """Refuse an observation model with too many directions to cover, or more `nodes` than memory holds."""
    kernel = system.observation
    size = system.size
    count = 1 if _goes_by_sensor(kernel, size) else joint_directions(kernel, size)
    _check_grid(count, nodes, size + kernel.size)


def _check_grid(count: int, nodes: int | None, numbers_a_node: int) -> None:
    if count > max(NODES):
        raise ValueError(
            f"The observation model depends on {count} directions of the state at once, "
            f"and quadrature covers {max(NODES)}. Use PFConfig(), or UKFConfig() for a Gaussian one."
        )
    if nodes:
        # Finding the nodes takes a square matrix of them.
        check_storage(f"n_nodes={nodes:,}", max(int(nodes) ** 2, int(nodes) ** count * numbers_a_node))


def _slope(function: Callable[[Array], list[Array]], x: Array) -> Array:
    return jax.jacfwd(lambda x: jnp.concatenate([part.reshape(-1) for part in function(x)]))(x)


def read_directions(function: Staged, size: int, *others: object) -> Array:
    """As rows, the directions of the state on which `function(x, *others)` depends."""
    predictors = function.linear_predictors(STATE)
    if not 0 < sum(part.size for part in predictors.abstract) < size:
        return jnp.eye(size)[: _count_directions(predictors, size)]
    return _slope(lambda x: predictors(x, *others), jnp.zeros(size))


def _directions(kernel: Kernel, size: int, inputs: Inputs) -> Array:
    """Those on which all sensors together depend."""
    return read_directions(kernel.function, size, *inputs._replace(censored=None))


def _parameters(kernel: Kernel, law: dist.Distribution) -> list[Array] | None:
    """Those that depend on the state, with an entry for each sensor, if the law's family has one peak."""
    base = law.base_dist if isinstance(law, dist.ExpandedDistribution) else law
    if not any(isinstance(base, kind) and type(base).log_prob is kind.log_prob for kind in _ONE_PEAK):
        return None
    leaves = zip(jax.tree.leaves(law), jax.tree.leaves(kernel.function.degree(STATE)), strict=True)
    # A beta law holds its two parameters once more, stacked.
    own = [x for x, degree in leaves if degree and x.shape in ((), (1,), (kernel.size,))]
    return [jnp.broadcast_to(x, kernel.size) for x in own] or None


def _terms(law: dist.Distribution, y: Array, seen: Array | None, step: Step) -> Array:
    """The log-likelihood's terms. A group's data are all values or all limits; see `sensor_groups.py`."""
    if (sides := step.here.censored) is None:
        return log_prob_terms(law, y, seen)
    return log_tail_terms(law, y, sides, seen)


def update(system: System, belief: Gaussian, step: Step, nodes: int | None) -> tuple[Gaussian, Array]:
    """The Gaussian with the posterior's moments, and the log density of the data.

    A deterministic system's state has no spread, or only a solver's, and seldom needs any nodes.
    """
    kernel = system.observation
    size = system.size
    is_deterministic = system.is_deterministic
    if kernel.is_censored and not has_tails(kernel.function.abstract):
        # Only traced flags can get here with a limit; any others have been refused.
        return refactored(belief), jnp.where(step.seen.any(), jnp.nan, 0.0)
    # Rows with no data are skipped, so a lone sensor is seen whenever it is read.
    seen = None if kernel.size == 1 or is_complete(step.seen) else step.seen

    def read(x: Array, y: Array) -> _Reading:
        law = kernel.where_seen(seen).law(x[:size], step.here)
        return _Reading(_terms(law, y, seen, step).sum(), None if is_deterministic else _parameters(kernel, law))

    def integrate() -> tuple[Gaussian, Array]:
        if _goes_by_sensor(kernel, size):
            return _in_turn(kernel, size, belief, step, nodes, is_deterministic)
        return _reweight(
            belief, _directions(kernel, size, step.here), read, step, nodes, _may_be_sharp(kernel, is_deterministic)
        )

    def at_the_mean() -> tuple[Gaussian, Array]:
        density = stage(lambda x: read(x, step.y).log_density, belief.mean[:size]).hoisted()
        probes = belief.mean[:size] + np.eye(size + 1, size, k=-1) * jnp.sqrt(diagonal(belief.cov)[:size])
        values = jax.vmap(lax.stop_gradient(density))(lax.stop_gradient(probes))
        matters = ~(abs(values - values[0]).sum() < _NEGLIGIBLE_CHANGE) & (probes != probes[0]).any()
        rarely = jax.checkpoint(integrate, prevent_cse=False)
        return lax.cond(anywhere(matters), rarely, lambda: (belief, density(belief.mean[:size])))

    belief = belief._replace(rounding=None)
    posterior, log_density = _if_seen(step, step.seen.any(), belief, at_the_mean if is_deterministic else integrate)
    return refactored(posterior), log_density


def _if_seen(
    step: Step, seen: Array, belief: Gaussian, update: Callable[[], tuple[Gaussian, Array]]
) -> tuple[Gaussian, Array]:
    """A law is never evaluated where there are no data."""
    return update() if is_complete(step.seen) else lax.cond(seen, update, lambda: (belief, jnp.zeros(())))


def _in_turn(
    kernel: Kernel, size: int, belief: Gaussian, step: Step, nodes: int | None, is_rare: bool
) -> tuple[Gaussian, Array]:
    """The update by one independent sensor after another, each along its own directions."""

    def read_all(x: Array, y: Array) -> _Reading:
        law = kernel.where_seen(None).law(x, step.here)
        return _Reading(_terms(law, y, None, step), None if is_rare else _parameters(kernel, law))

    def all_sensors(belief: Gaussian) -> tuple[Gaussian, Array]:
        one, tables = entries(stage(read_all, belief.mean[:size], step.y).hoisted())

        def sensor(belief: Gaussian, row: tuple[Array, Array, list[Array]]) -> tuple[Gaussian, Array]:
            i, seen, rows = row

            def update() -> tuple[Gaussian, Array]:
                read = stage(lambda x, y: one(i, rows, x, y), belief.mean[:size], step.y)
                slope = _own_directions(read, belief.mean[:size], step.y)
                _check_grid(len(slope), nodes, size)
                return _reweight(
                    belief, slope, lambda x, y: read(x[:size], y), step, nodes, _may_be_sharp(kernel, is_rare)
                )

            return _if_seen(step, seen, belief, update)

        rows = (jnp.arange(kernel.size), step.seen, tables)
        belief, log_densities = lax.scan(sensor, belief, rows, unroll=kernel.size <= _MOST_UNROLLED_SENSORS)
        return belief, log_densities.sum()

    stores = kernel.size <= _MOST_STORED_SENSORS
    return (all_sensors if stores else jax.checkpoint(all_sensors, prevent_cse=False))(belief)


def _own_directions(read: Staged, x: Array, y: Array) -> Array:
    """The directions of the state on which one sensor's `read(x, y)` depends."""
    exact = bottleneck(read, affine=True)
    count = sum(part.size for part in exact.abstract)
    inner = exact if count <= _MOST_EXACT_DIRECTIONS else bottleneck(read, affine=False)
    if not count:
        return jnp.zeros((1, len(x)))
    slope = _slope(lambda x: inner(x, y), x)
    return slope if len(slope) < len(x) else jnp.eye(len(x))


def _may_be_sharp(kernel: Kernel, is_deterministic: bool) -> bool:
    """Whether to look for landmarks. Counts have none, and a solver's spread is narrower than any sensor."""
    support = kernel.function.abstract.support
    return not is_deterministic and not (support is not None and support.is_discrete)


def _reweight(
    belief: Gaussian,
    slope: Array,
    read: Callable[[Array, Array], _Reading],
    step: Step,
    count: int | None,
    may_be_sharp: bool,
) -> tuple[Gaussian, Array]:
    """The update by a likelihood that depends on the state only through `slope @ x`."""
    parts = split(belief, jnp.pad(slope, [(0, 0), (0, len(belief.mean) - slope.shape[1])]))
    origin = jnp.zeros(len(slope))
    bend = step.bend or (lambda x: x)
    with_data = stage(lambda z, y: read(bend(belief.mean + parts.loading @ z), y), origin, step.y)
    along = stage(lambda z: with_data(z, step.y), origin).hoisted()
    parameters = along.part(lambda reading: reading.parameters) if along.abstract.parameters else None
    sharp = meetings(with_data, origin, step.y) if may_be_sharp and len(slope) == 1 else None
    if sharp and parameters and sharp.is_affine and step.here.censored is None:
        sharp = None  # one smooth peak, which the grid climbs to from anywhere
    log_total, mean, cov = posterior_moments(along.part(lambda r: r.log_density), len(slope), count, parameters, sharp)
    return parts.given(mean, cov), log_total


def newton_observation(kernel: Kernel, mean: Array, centre: Array, step: Step) -> tuple[Conditional, Array]:
    """A Gaussian observation, about `mean`, with the data's gradient and curvature at `centre`."""

    def log_likelihood(x: Array) -> Array:
        return kernel.log_prob(step.y, x, step.here, step.seen)

    gradient = jax.grad(log_likelihood)(centre)
    # The outer product keeps the gradient within the curvature's range; it does not move the mode.
    curvature, axes = jnp.linalg.eigh(-jax.hessian(log_likelihood)(centre))
    rows = jnp.vstack([jnp.sqrt(abs(curvature))[:, None] * axes.T, _GRADIENT_SHARE * gradient])
    noise = Gaussian.from_factor(rows @ (mean - centre), jnp.eye(len(rows)))
    return Conditional(rows, noise), jnp.linalg.pinv(rows.T) @ gradient


def observation_moments(kernel: Kernel, mean: Array, cov: Array | None, inputs: Inputs) -> tuple[Array, Array]:
    """The mean and covariance of the observation when the state is N(mean, cov), or is `mean`."""
    if cov is None:
        law = moments(kernel.law(mean, inputs))
        return law.mean, law.cov
    if kernel.is_linear:
        slope, noise = kernel.linearize(Taylor(), Gaussian.point(mean), inputs)
        return noise.mean, slope @ cov @ slope.T + noise.cov
    if (size := joint_directions(kernel, len(mean))) <= _MOST_GRID_DIRECTIONS:
        loading = split(Gaussian(mean, cov, psd_factor(cov)), _directions(kernel, len(mean), inputs)).loading
        weights, unit = map(jnp.asarray, hermite_grid(size, min(NODES[size], _MOST_PREDICTION_NODES)))
        points = mean + unit @ loading.T
    else:
        weights, points = Unscented().points(mean, cov)
    laws = jax.vmap(lambda x: moments(kernel.law(x, inputs)))(points)
    usable = ~jnp.isnan(laws.mean).any(1) & ~jnp.isnan(laws.cov).any((1, 2))
    weights = weights * usable
    return Mixture(
        weights / weights.sum(), jnp.nan_to_num(laws.mean), jnp.nan_to_num(laws.cov, posinf=jnp.inf)
    ).moments()
