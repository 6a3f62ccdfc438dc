"""The update for data that are not Gaussian: match the posterior's moments by quadrature.

The likelihood usually depends on the state through one or two directions, so the nodes cover only
those. They are moved onto the posterior first, since data may be far sharper than the prediction.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from dynx.algorithms.kernels import STATE, Kernel
from dynx.algorithms.posterior import Mixture
from dynx.algorithms.series import Inputs, Step
from dynx.gaussian.algebra import LOG_2PI, Conditional, Gaussian, gain
from dynx.gaussian.factors import diagonal, invert, psd_factor
from dynx.gaussian.linearization import Taylor, Unscented
from dynx.models.distributions import DiagonalNormal, log_prob_terms, moments
from dynx.tracing.staging import stage

_NODES = {1: 48, 2: 16, 3: 8, 4: 6, 5: 4}
_MOST_ADAPTATIONS = 40


def joint_directions(kernel: Kernel, size: int) -> int:
    """Through how many directions of the state all sensors together depend on it."""
    return max(min(sum(part.size for part in kernel.function.linear_predictors(STATE).abstract), size), 1)


def _sensor_parameters(kernel: Kernel, law: Any) -> list[Any] | None:
    """The parameters that depend on the state, if the sensors are independent and each has its own."""
    degree = kernel.function.degree(STATE)
    if isinstance(law, DiagonalNormal):
        return [law.loc] * bool(degree.loc) + [law.covariance_matrix] * bool(degree.covariance_matrix)
    parameters = [p for p, d in zip(jax.tree.leaves(law), jax.tree.leaves(degree), strict=True) if d]
    is_separable = not law.event_shape and all(p.shape in ((), (1,), law.batch_shape) for p in parameters)
    return parameters if is_separable else None


def _goes_by_sensor(kernel: Kernel, size: int) -> bool:
    return joint_directions(kernel, size) > 2 and _sensor_parameters(kernel, kernel.function.abstract) is not None


def check(kernel: Kernel, size: int) -> None:
    """Refuse an observation model with too many directions to cover."""
    if not _goes_by_sensor(kernel, size) and joint_directions(kernel, size) > max(_NODES):
        raise ValueError(
            f"The observation model depends on {joint_directions(kernel, size)} directions of the state at once, "
            f"and quadrature covers {max(_NODES)}. Use PFConfig(), or UKFConfig() for a Gaussian one."
        )


def _directions(kernel: Kernel, size: int, x: Array, inputs: Inputs) -> Array:
    predictors = kernel.function.linear_predictors(STATE)
    if not 0 < sum(part.size for part in predictors.abstract) < size:
        return jnp.eye(size)[: joint_directions(kernel, size)]
    return jax.jacfwd(lambda x: jnp.concatenate([p.reshape(-1) for p in predictors(x, *inputs)]))(jnp.zeros_like(x))


def update(kernel: Kernel, size: int, belief: Gaussian, step: Step, nodes: int | None) -> tuple[Gaussian, Array]:
    """The Gaussian with the posterior's moments, and the log density of the data."""

    def terms(x: Array) -> Array:
        return log_prob_terms(kernel.law(x[:size], step.here), step.y, step.seen)

    if not _goes_by_sensor(kernel, size):
        slope = _directions(kernel, size, belief.mean[:size], step.here)
        return _reweight(belief, slope, lambda x: terms(x).sum(), step.seen.any(), nodes)

    def sensor(belief: Gaussian, i: Array) -> tuple[Gaussian, Array]:
        def parameters(x: Array) -> Array:
            values = _sensor_parameters(kernel, kernel.law(x, step.here)) or []
            return jnp.stack([jnp.broadcast_to(diagonal(p) if p.ndim == 2 else p, kernel.size)[i] for p in values])

        return _reweight(belief, jax.jacfwd(parameters)(belief.mean[:size]), lambda x: terms(x)[i], step.seen[i], nodes)

    belief, log_densities = lax.scan(sensor, belief.squared(), jnp.arange(kernel.size))
    return belief, log_densities.sum()


def _split(belief: Gaussian, slope: Array) -> tuple[Array, Gaussian]:
    """x = loading @ N(0, I) + rest, where the standard normal carries all that `slope @ x` does."""
    slope = jnp.pad(slope, [(0, 0), (0, len(belief.mean) - slope.shape[1])])
    given = gain(belief._replace(rounding=None), Conditional(slope, Gaussian.point(jnp.zeros(len(slope)))))
    return given.matrix @ invert(given.whitener)[0], Gaussian(belief.mean, given.cov, given.factor)


def _reweight(
    belief: Gaussian, slope: Array, log_likelihood: Callable[[Array], Array], seen: Array, count: int | None
) -> tuple[Gaussian, Array]:
    loading, rest = _split(belief, slope)
    size = len(slope)

    def at(nodes: Array) -> Array:
        return jax.vmap(log_likelihood)(belief.mean + nodes @ loading.T)

    count = count or _NODES[size]
    nodes, log_weights = _adapt(lax.stop_gradient(stage(at, jnp.zeros((count**size, size)))), size, count)
    terms = log_weights + at(nodes)
    total = logsumexp(terms)
    mean, cov = Mixture(jnp.exp(terms - total), nodes).moments()
    mean, cov = jnp.where(seen, mean, 0.0), jnp.where(seen, cov, jnp.eye(size))
    factor = jnp.hstack([loading @ psd_factor(lax.stop_gradient(cov)), rest.factor])
    posterior = Gaussian(rest.mean + loading @ mean, rest.cov + loading @ cov @ loading.T, factor)
    return posterior.tracked(), jnp.where(seen, total, 0.0)


@functools.cache
def hermite_grid(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights and nodes of the product Gauss–Hermite rule for N(0, I)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    index = np.array(list(itertools.product(range(count), repeat=size)))
    return (weights / weights.sum())[index].prod(1), nodes[index]


def _grid(centre: Array, scale: Array, radius: Array, count: int) -> tuple[Array, Array]:
    """Nodes about `centre`, and the log of the volume that each stands for."""
    if len(centre) > 1:
        weights, unit = hermite_grid(len(centre), count)
        log_volumes = np.log(weights) + ((unit**2).sum(1) + len(centre) * LOG_2PI) / 2
        return centre + unit @ scale.T, log_volumes + jnp.log(diagonal(scale)).sum()
    # In one direction the trapezoid rule under sinh resolves a sharp peak and still covers heavy tails.
    reach = jnp.arcsinh(jnp.minimum(radius, abs(centre[0]) + 8) / scale[0, 0])
    growth = jnp.exp(np.linspace(-1, 1, count) * reach)
    volumes = scale[0, 0] * (growth + 1 / growth) * reach / (count - 1)
    return centre + scale * (growth - 1 / growth)[:, None] / 2, jnp.log(volumes)


def _adapt(log_likelihood: Callable[[Array], Array], size: int, count: int) -> tuple[Array, Array]:
    """Nodes and log weights for the prior N(0, I), placed where the posterior has its mass."""
    # Squaring the density finds the core of a peak with heavy tails.
    power, shift, stretch = (2, 1.5, 2.0) if size == 1 else (1, 0.5, 1.25)

    def refine(carry: Any) -> Any:
        centre, scale, radius, attempts = carry[:4]
        nodes, log_volumes = _grid(centre, scale, radius, count)
        log_prior = -((nodes**2).sum(1) + size * LOG_2PI) / 2
        log_density = log_prior + log_likelihood(nodes)
        usable = jnp.isfinite(log_density)
        weights = jax.nn.softmax(jnp.where(usable, power * log_density + log_volumes, -1e300))
        mean, cov = Mixture(weights, nodes).moments()
        inverse = invert(scale)[0]
        moved = jnp.linalg.norm(inverse @ (mean - centre))
        # A peak that falls between two nodes is somewhere within their spacing.
        blur = 0.3 * jnp.exp(weights @ log_volumes) * jnp.eye(1) if size == 1 else (0.15 + 0.2 * moved) * scale
        new_scale = jnp.linalg.cholesky(power * cov + blur @ blur.T)
        ratio = diagonal(inverse @ new_scale)
        settled = ((moved < shift) & (ratio < stretch).all() & (ratio > 1 / stretch).all()) | ~usable.any()
        # Nodes are not spent beyond the last one that has any mass.
        mass = jnp.where(usable, log_density + log_volumes, -jnp.inf)
        extent = abs(nodes[:, 0] - mean[0]) + 2 * jnp.exp(log_volumes)
        radius = jnp.maximum(jnp.where(mass > mass.max() - 25, extent, 0.0).max(), 10 * new_scale[0, 0])
        radius = jnp.where(jnp.maximum(mass[0], mass[-1]) > mass.max() - 25, jnp.inf, radius)
        settled &= (size > 1) | (abs(nodes - mean).max() < 10 * radius) | ~usable.any()
        # Nodes where the law is not defined get no weight, and a position where it is, for the gradient.
        safe = jnp.where(usable[:, None], nodes, nodes[jnp.argmax(weights)])
        log_weights = jnp.where(usable | ~usable.any(), log_prior + log_volumes, -jnp.inf)
        return mean, new_scale, radius, jnp.where(settled, _MOST_ADAPTATIONS, attempts + 1), safe, log_weights

    start = (jnp.zeros(size), jnp.eye(size), jnp.inf, 0, jnp.zeros((count**size, size)), jnp.zeros(count**size))
    return lax.while_loop(lambda carry: carry[3] < _MOST_ADAPTATIONS, refine, start)[4:]


def newton_observation(kernel: Kernel, mean: Array, centre: Array, step: Step) -> tuple[Conditional, Array]:
    """A Gaussian observation, about `mean`, with the data's gradient and curvature at `centre`."""

    def log_likelihood(x: Array) -> Array:
        return kernel.log_prob(step.y, x, step.here, step.seen)

    gradient = jax.grad(log_likelihood)(centre)
    # The outer product keeps the gradient within the curvature's range; it does not move the mode.
    curvature, axes = jnp.linalg.eigh(-jax.hessian(log_likelihood)(centre))
    rows = jnp.vstack([jnp.sqrt(abs(curvature))[:, None] * axes.T, 0.1 * gradient])
    noise = Gaussian.from_factor(rows @ (mean - centre), jnp.eye(len(rows)))
    return Conditional(rows, noise), jnp.linalg.pinv(rows.T) @ gradient


def observation_moments(kernel: Kernel, mean: Array, cov: Array | None, inputs: Inputs) -> tuple[Array, Array]:
    """The mean and covariance of the observation when the state is N(mean, cov), or is `mean`."""
    if cov is None:
        return moments(kernel.law(mean, inputs))[:2]
    if kernel.is_linear:
        slope, noise = kernel.linearize(Taylor(), Gaussian.point(mean), inputs)
        return noise.mean, slope @ cov @ slope.T + noise.cov
    if (size := joint_directions(kernel, len(mean))) <= 3:
        loading, _ = _split(Gaussian(mean, cov, psd_factor(cov)), _directions(kernel, len(mean), mean, inputs))
        weights, unit = map(jnp.asarray, hermite_grid(size, min(_NODES[size], 20)))
        points = mean + unit @ loading.T
    else:
        weights, points = Unscented().points(mean, cov)
    laws = jax.vmap(lambda x: moments(kernel.law(x, inputs)))(points)
    usable = ~jnp.isnan(laws.mean).any(1) & ~jnp.isnan(laws.cov).any((1, 2))
    weights = weights * usable
    return Mixture(
        weights / weights.sum(), jnp.nan_to_num(laws.mean), jnp.nan_to_num(laws.cov, posinf=jnp.inf)
    ).moments()
