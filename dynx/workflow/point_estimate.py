"""Maximum-likelihood and MAP estimates of any NumPyro model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dynx.checks import check_count
from dynx.results.result import raw_key
from dynx.workflow.approximation import sites_to_check
from dynx.workflow.checked_optimum import Densities, checked_optimum
from dynx.workflow.names import named_entries
from dynx.workflow.noisy_optimizer import NoisyMaximum
from dynx.workflow.objective import Objective
from dynx.workflow.optimizer import Minimum, central_differences, lowest_minimum
from dynx.workflow.particle_fit import ParticleSearch
from dynx.workflow.profile_path import along_ridge
from dynx.workflow.progress import progress
from dynx.workflow.whole_model import IndexableArray, as_arrays

if TYPE_CHECKING:
    import pandas as pd

# The step for differences of the map to the constrained parameters, which is smooth and in double precision.
_CONSTRAINT_STEP = 1e-6
# A parameter's slope along an axis counts if it is this share of its largest; less is taken as numerical error.
_LEAST_SLOPE_SHARE = 1e-4
# The same where the axes are fitted to noisy estimates. A flat one is then as long as the priors are wide.
_LEAST_NOISY_SHARE = 0.5
# Under particles: the default number of starts, and the Monte Carlo errors that are aimed for, of the estimates in
# standard errors and of the log-likelihood.
_PARTICLE_STARTS = 8
_POINT_TOLERANCE = 0.07
_HEIGHT_TOLERANCE = 0.05


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns. `to_frame()` makes a table of it.

    Attributes:
        params: The estimate of each parameter, by name, in the shape of its site. One that is a dict or a
            module's layers keeps its structure.
        standard_errors: Their standard errors, in the same shapes.
        log_likelihood: The log-likelihood at the estimate.
        approximation: What the check of an approximate method found: `"passed"`, `"corrected"` or
            `"inconclusive"`. `None` if nothing was checked.
        mcse: Under a particle filter, each estimate's Monte Carlo standard error: how much it would vary with
            `rng_key`. Else `None`.
        log_likelihood_mcse: The same of `log_likelihood`, or 0.
        n_particles: The number of particles that the search ended with, by site; or `None`.
        _spread: The Gaussian about the estimate, over all of `params` as one vector, which `errors_of` reads.

    Examples:
        >>> estimate = dsx.FitResult({"level": np.array(3.0)}, {"level": np.array(0.5)}, log_likelihood=-10.7)
        >>> estimate.to_frame().loc["level"].to_dict()
        {'estimate': 3.0, 'standard_error': 0.5}
    """

    # Each value is an array, or whatever pytree of arrays the model gave that site.
    params: dict[str, Any]
    standard_errors: dict[str, Any]
    log_likelihood: float
    approximation: str | None = None
    mcse: dict[str, Any] | None = None
    log_likelihood_mcse: float = 0.0
    n_particles: dict[str, int] | None = None
    _spread: Minimum | None = field(default=None, repr=False, compare=False)

    def errors_of(self, function: Callable[[dict[str, Any]], Array]) -> np.ndarray:
        """The standard errors of `function(params)`, an array that JAX can differentiate, by the delta method."""
        if self._spread is None:
            raise ValueError("This estimate holds no curvature. Use one that dsx.fit returned.")
        with jax.enable_x64(True):
            point, unravel = ravel_pytree(as_arrays(self.params))

            def slope(axis: Array) -> Array:
                return jax.jvp(lambda flat: function(unravel(flat)), (point,), (axis,))[1]

            slopes = np.asarray(jax.lax.map(slope, self._spread.axes.T))
        return _standard_errors(np.moveaxis(slopes, 0, -1), self._spread.stds, is_noisy=self.mcse is not None)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each number."""
        import pandas as pd

        columns = {"estimate": self.params, "standard_error": self.standard_errors, "mcse": self.mcse}
        return pd.DataFrame({label: named_entries(own) for label, own in columns.items() if own is not None})


class Optimum(NamedTuple):
    """A maximum in unconstrained coordinates.

    Attributes:
        verdict, error: Of the check of approximate methods, and what its correction takes from the log density.
        particles, noisy: If particles estimate the likelihood, the search and what it found.
    """

    minimum: Minimum
    verdict: str | None = None
    error: float = 0.0
    particles: ParticleSearch | None = None
    noisy: NoisyMaximum | None = None


def fit(
    model: Callable[..., object],
    *args: object,
    method: str = "map",
    init_values: Mapping[str, object] | None = None,
    n_starts: int | None = None,
    correct: bool = True,
    rng_key: Array | None = None,
    progress_bar: bool = True,
    **kwargs: object,
) -> FitResult:
    """Find a local maximum over the model's `numpyro.sample` and `numpyro.param` sites.

    No plate is subsampled. Where a site's method is approximate, its likelihood is held against a particle filter's
    unbiased estimate around the maximum. If the difference varies enough to matter, the estimates, their standard
    errors and the log-likelihood are corrected for it.

    Under `PFConfig` the search is iterated filtering (IF2) from several starts. Newton steps on many estimates finish
    it, with more particles if the likelihood is too noisy, and give the Monte Carlo errors too.

    Args:
        model: A NumPyro model, under its handlers.
        *args: The model's arguments.
        method: `"map"` finds the mode of the posterior density. `"mle"` leaves the priors out and keeps only
            their supports.
        init_values: Where the search starts, by site; the priors' medians by default.
        n_starts: The number of searches, of which the best is returned: 8 under `PFConfig`, else 1. All but the first
            start at random, about as far from it as the priors are wide.
        correct: Whether to check approximate methods, and correct the estimates where that is needed.
        rng_key: The key for the starts and the particles; a fixed one by default.
        progress_bar: Whether a call that takes more than a few seconds shows its progress.
        **kwargs: The model's keyword arguments.

    Returns:
        The estimates, with standard errors from the curvature there. One that it does not bound is infinite.

    Raises:
        ValueError: If an approximate method is too far off for its maximum to be corrected.

    Examples:
        >>> @dsx.Filter()
        ... def model(y):
        ...     level = numpyro.param("level", 0.0)
        ...     dynamics = dsx.LTI_discrete(1, 0, 1, 1, initial_mean=level, initial_cov=0)
        ...     dsx.sample("y", dynamics, obs_times=range(4), obs_values=y)
        >>> estimate = dsx.fit(model, [1.0, 2.0, 3.0, 6.0])
        >>> float(estimate.params["level"].round(6)), float(estimate.standard_errors["level"].round(6))
        (3.0, 0.5)
    """
    with jax.enable_x64(True), progress("fit", "evaluations", show=progress_bar) as bar:
        objective = Objective(lambda: model(*args, **kwargs), method, init_values, bar)
        return _summary(objective, find_optimum(objective, n_starts, rng_key, correct=correct))


def _summary(objective: Objective, optimum: Optimum) -> FitResult:
    """The optimum in the model's own parameters."""
    point = optimum.minimum.point
    params = objective.params_at(point)
    flat_params, unravel = ravel_pytree(params)
    steps = np.full(len(point), _CONSTRAINT_STEP)
    jacobian = central_differences(lambda flat: np.asarray(ravel_pytree(objective.params_at(flat))[0]), point, steps)
    spread = Minimum(np.asarray(flat_params), jacobian @ optimum.minimum.axes, optimum.minimum.stds)
    errors = _standard_errors(spread.axes, spread.stds, is_noisy=optimum.noisy is not None)

    def by_site(flat: np.ndarray) -> dict[str, Any]:
        return jax.device_get(unravel(jnp.asarray(flat, flat_params.dtype)))

    params = jax.tree.map(
        lambda leaf: np.array(leaf).view(IndexableArray) if leaf.ndim else leaf, jax.device_get(params)
    )
    if optimum.particles is None or optimum.noisy is None:
        log_likelihood = float(objective.point_at(point).log_likelihood)
        return FitResult(params, by_site(errors), log_likelihood - optimum.error, optimum.verdict, _spread=spread)
    height = optimum.particles.height(point, _HEIGHT_TOLERANCE)
    log_prior = float(objective.total(objective.priors_at(point).terms))
    return FitResult(
        params,
        by_site(errors),
        height.value - log_prior - optimum.error,
        optimum.verdict,
        mcse=by_site(np.where(np.isinf(errors), np.inf, np.linalg.norm(jacobian @ optimum.noisy.noise, axis=1))),
        log_likelihood_mcse=height.mcse,
        n_particles=optimum.particles.n_particles,
        _spread=spread,
    )


def find_optimum(objective: Objective, n_starts: int | None, rng_key: Array | None, *, correct: bool) -> Optimum:
    """The highest maximum that the starts lead to, checked if a method is approximate."""
    if n_starts is None:
        n_starts = _PARTICLE_STARTS if objective.particle_sites else 1
    check_count("n_starts", n_starts)
    random = np.random.default_rng(0 if rng_key is None else np.asarray(raw_key(rng_key)))
    starts = objective.start[None]
    if n_starts > 1:
        offsets = objective.spreads * random.standard_normal((n_starts - 1, len(objective.start)))
        starts = np.vstack([starts, starts + offsets])

    if objective.particle_sites:
        search = ParticleSearch(objective, random)
        noisy = search.maximize(starts, _POINT_TOLERANCE)
        if noisy.ridge is not None:
            noisy = along_ridge(objective, search, noisy, _POINT_TOLERANCE)
        optimum = Optimum(Minimum(noisy.point, noisy.axes, noisy.stds), particles=search, noisy=noisy)
    else:
        optimum = Optimum(lowest_minimum(objective.loss, starts))
    # The particles' own noise has been averaged out.
    if correct and (sites := sites_to_check(objective.trace, particles_are_exact=True)):

        def densities(flat: np.ndarray) -> Densities:
            terms = objective.point_at(flat).terms
            return Densities(sum(float(terms[name]) for name in sites), float(objective.total(terms)))

        verdict, minimum, error = checked_optimum(optimum.minimum, objective.trace_at, sites, densities, objective.bar)
        return optimum._replace(minimum=minimum, verdict=verdict, error=error)
    return optimum


def _standard_errors(slopes: np.ndarray, stds: np.ndarray, *, is_noisy: bool) -> np.ndarray:
    """Those of entries with these slopes along independent axes; infinite for one that moves along a flat axis."""
    moves = abs(slopes) > (_LEAST_NOISY_SHARE if is_noisy else _LEAST_SLOPE_SHARE) * abs(slopes).max(-1, keepdims=True)
    unbounded = moves[..., np.isinf(stds)].any(-1)
    return np.where(unbounded, np.inf, np.linalg.norm(slopes * np.nan_to_num(stds, posinf=0.0), axis=-1))
