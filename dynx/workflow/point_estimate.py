"""Maximum-likelihood and MAP estimates of any NumPyro model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_median
from numpyro.infer.util import compute_log_probs

from dynx.aliases import Real
from dynx.effects.plates import PATH_NOISE
from dynx.workflow.approximation import sites_to_check
from dynx.workflow.checked_optimum import Densities, checked_optimum
from dynx.workflow.names import named_leaves
from dynx.workflow.optimizer import Minimum, central_differences, minimize
from dynx.workflow.posterior_draws import Trace
from dynx.workflow.progress import progress
from dynx.workflow.whole_model import IndexableArray, Message, WholeModel, as_arrays

if TYPE_CHECKING:
    import pandas as pd

# The step for differences of the map to the constrained parameters, which is smooth and in double precision.
_CONSTRAINT_STEP = 1e-6
# A parameter's slope along an axis counts if it is this share of its largest; less is taken as numerical error.
_LEAST_SLOPE_SHARE = 1e-4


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
        return _standard_errors(np.moveaxis(slopes, 0, -1), self._spread.stds)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each number."""
        import pandas as pd

        errors = named_leaves(self.standard_errors)
        rows = {
            name + (str(list(index)) if index else ""): (np.asarray(value)[index], errors[name][index])
            for name, value in named_leaves(self.params).items()
            for index in np.ndindex(value.shape)
        }
        return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "standard_error"])


class _Point(NamedTuple):
    """What the search reports beside its objective."""

    log_likelihood: Real
    params: dict[str, Array]
    terms: dict[str, Array]


def _support(site: Message) -> constraints.Constraint:
    return site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint", constraints.real)


def _is_free(site: Message) -> bool:
    return site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])


def _starting_trace(model: Callable[[], object], given: dict[str, Array]) -> Trace:
    """The model's sites, with the parameters at the given values or else at their priors' medians."""

    def start(site: Message) -> Array | None:
        return given[site["name"]] if _is_free(site) and site["name"] in given else init_to_median(site)

    sites = handlers.trace(handlers.substitute(model, substitute_fn=start)).get_trace()
    free = {name: site for name, site in sites.items() if _is_free(site)}
    if not free or any(_support(site).is_discrete for site in free.values()):
        raise ValueError(
            "fit needs real parameters, and no discrete ones. Declare them with numpyro.sample or numpyro.param."
        )
    if any(site.get("infer", {}).get(PATH_NOISE) for site in free.values()):
        raise ValueError("fit needs the path integrated out, and LatentPath samples it. Use NUTS or SVI, or Filter.")
    if unknown := [name for name in given if name not in sites]:
        raise ValueError(f"init_values names {unknown}, but the model's parameters are {list(free)}.")
    return sites


def fit(
    model: Callable[..., object],
    *args: object,
    method: str = "map",
    init_values: Mapping[str, object] | None = None,
    correct: bool = True,
    progress_bar: bool = True,
    **kwargs: object,
) -> FitResult:
    """Find a local maximum over the model's `numpyro.sample` and `numpyro.param` sites.

    No plate is subsampled. Where a site's method is approximate, its likelihood is held against a particle filter's
    unbiased estimate around the maximum. If the difference varies enough to matter, the estimates, their standard
    errors and the log-likelihood are corrected for it.

    Args:
        model: A NumPyro model, under its handlers.
        *args: The model's arguments.
        method: `"map"` finds the mode of the posterior density. `"mle"` leaves the priors out and keeps only
            their supports.
        init_values: Where the search starts, by site; the priors' medians by default.
        correct: Whether to check approximate methods, and correct the estimates where that is needed.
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
    if method not in ("map", "mle"):
        raise ValueError(f'method must be "map" or "mle", got {method!r}.')
    whole = handlers.seed(WholeModel(lambda: model(*args, **kwargs)), 0)
    with jax.enable_x64(True), progress("fit", "gradients", show=progress_bar) as bar:
        trace = _starting_trace(whole, as_arrays(init_values or {}))
        free = {name: site for name, site in trace.items() if _is_free(site)}
        unconstrained = {
            name: jax.tree.map(
                lambda leaf, site=site: biject_to(_support(site)).inv(jnp.asarray(leaf, float)), site["value"]
            )
            for name, site in free.items()
        }
        start, unravel = ravel_pytree(unconstrained)

        def model_at(flat: Array) -> Callable[[], object]:
            values = unravel(flat)

            def constrain(site: Message) -> Array | None:
                return jax.tree.map(biject_to(_support(site)), values[site["name"]]) if _is_free(site) else None

            return handlers.substitute(whole, substitute_fn=constrain)

        def evaluate(flat: Array) -> tuple[Real, _Point]:
            terms, trace = compute_log_probs(model_at(flat), (), {}, {})
            likelihood = sum(term for name, term in terms.items() if name not in free)
            log_density = sum(terms.values()) if method == "map" else likelihood
            return -log_density, _Point(likelihood, {name: trace[name]["value"] for name in free}, terms)

        compiled = jax.jit(jax.value_and_grad(evaluate, has_aux=True))

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            (value, _), gradient = compiled(flat.copy())
            bar.set_postfix_str(f"log density {-float(value):.6g}", refresh=False)
            bar.update()
            return float(value), np.asarray(gradient)

        def point_at(flat: np.ndarray) -> _Point:
            (_, point), _ = compiled(flat)
            return point

        minimum = minimize(objective, np.array(start))
        verdict, error = None, 0.0
        if correct and (sites := sites_to_check(trace, particles_are_exact=False)):

            def densities(flat: np.ndarray) -> Densities:
                (value, point), _ = compiled(flat)
                return Densities(sum(float(point.terms[name]) for name in sites), -float(value))

            verdict, minimum, error = checked_optimum(
                minimum, lambda flat: handlers.trace(model_at(flat)).get_trace(), sites, densities, bar
            )
        best = point_at(minimum.point)
        flat_params, unravel_params = ravel_pytree(best.params)
        steps = np.full(len(minimum.point), _CONSTRAINT_STEP)
        slopes = central_differences(lambda x: np.asarray(ravel_pytree(point_at(x).params)[0]), minimum.point, steps)
        spread = Minimum(np.asarray(flat_params), slopes @ minimum.axes, minimum.stds)
        errors = unravel_params(jnp.asarray(_standard_errors(spread.axes, spread.stds), flat_params.dtype))
    params, errors = jax.device_get((best.params, errors))
    params = jax.tree.map(lambda leaf: np.array(leaf).view(IndexableArray) if leaf.ndim else leaf, params)
    return FitResult(params, errors, float(best.log_likelihood) - error, verdict, spread)


def _standard_errors(slopes: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Those of entries with these slopes along independent axes; infinite for one that moves along a flat axis."""
    moves = abs(slopes) > _LEAST_SLOPE_SHARE * abs(slopes).max(-1, keepdims=True)
    unbounded = moves[..., np.isinf(stds)].any(-1)
    return np.where(unbounded, np.inf, np.linalg.norm(slopes * np.nan_to_num(stds, posinf=0.0), axis=-1))
