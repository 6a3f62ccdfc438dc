"""How the observed values of a linear model answer one shock: H Aʰ G at the horizon h, for the shocks' loadings G.

See Lütkepohl (2005), New Introduction to Multiple Time Series Analysis, sections 2.3.2 and 3.7.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import MCMC

from dynx.checks import check_count, check_storage
from dynx.engine.problem import Run
from dynx.engine.query_call import query
from dynx.gaussian.factors import diagonal, invert
from dynx.results.estimates import Timed
from dynx.results.result import Result
from dynx.runtime.loops import take
from dynx.workflow.inference_data import read_draws
from dynx.workflow.point_estimate import FitResult
from dynx.workflow.posterior_draws import BoundModel, Trace, series_results

if TYPE_CHECKING:
    import xarray as xr

# The median, and around it the ends of the 50%, 80% and 95% bands.
LEVELS = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])
# A state has a shock of its own if the earlier states' shocks leave this share of its noise; less is rounding.
_LEAST_SHARE = 1e-7


def _shocked_and_read(run: Run) -> tuple[Array, dict[str, Array]]:
    """Which states have a shock of their own, and which states each component reads."""
    step = run.series.at(1)
    noise = run.system.linear_parts(step)[0].at_centre
    origin = jnp.zeros(run.system.size)
    read = {name: jax.grad(own.value)(origin, step.here) != 0 for name, own in (run.system.components or {}).items()}
    return diagonal(noise.root()) > _LEAST_SHARE * jnp.sqrt(diagonal(noise.cov)), read


def _responses(run: Run, states: tuple[int, ...], steps: int, orthogonal: bool, cumulative: bool) -> Array:
    """`(steps + 1, sensors, shocks)`, for the shocks of these states."""
    move, sensors = run.system.linear_parts(run.series.at(1))
    index = np.array(states)
    impact = move.at_centre.root()[:, index]
    impact = impact if orthogonal else impact @ invert(impact[index])[0]
    responses = lax.scan(lambda x, _: (move.slope @ x, sensors.slope @ x), impact, length=steps + 1)[1]
    return responses.cumsum(0) if cumulative else responses


def _shocks(result: Result) -> dict[int, str]:
    """By the state that it first moves, each shock's name: that of a component that reads the state, or the state's."""
    system = result.problem.family.abstract
    if not (system.on_grid and system.transition.is_linear and system.observation.is_linear) or system.regimes:
        raise ValueError(
            "impulse_response needs a linear Gaussian model that moves in steps and has no regimes. "
            "For another, simulate it with an event and without."
        )
    flags = query(result.problem, _shocked_and_read)
    shocked, read = jax.tree.map(lambda x: np.asarray(x).reshape(-1, system.size).any(0), flags)
    if not shocked.any():
        raise ValueError("The model's states have no noise, so there is no shock to respond to. Give a scale above 0.")
    names: dict[int, str] = {}
    for state in map(int, np.flatnonzero(shocked)):
        unused = (name for name, own in read.items() if own[state] and name not in names.values())
        names[state] = next(unused, result.state_labels.names[state])
    return names


def _site(trace: Trace, site: str | None) -> Result:
    results = series_results(trace)
    if site is None and len(results) == 1:
        return next(iter(results.values()))
    if site not in results:
        cure = "Choose one with site=." if results else "Pass the arguments that it was fitted with."
        raise ValueError(f"The model's dsx.sample sites with data are {list(results)}. {cure}")
    return results[site]


def impulse_response(
    source: MCMC | Mapping[str, object] | FitResult | Result,
    model: Callable[..., object] | None = None,
    *args: object,
    steps: int = 20,
    orthogonal: bool = True,
    cumulative: bool = False,
    site: str | None = None,
    **kwargs: object,
) -> "xr.Dataset":
    """Each sensor's response to each shock of a linear Gaussian model that moves in steps.

    The bands of draws are their quantiles. Those of a `fit` are Gaussian, by the delta method. Where the matrices
    change with time, those of the first step are used.

    Args:
        source: An `MCMC` that has run, each parameter's draws along a first axis, or what `fit` returns. Or a `Result`,
            which needs no model and has no bands.
        model: The NumPyro model, under its handlers.
        *args: The model's arguments, as it was fitted with.
        steps: The last horizon. The shock comes at step 0.
        orthogonal: Whether the shocks are independent and of one standard deviation, by the Cholesky factor in the
            order of the states. If not, each is a unit change in one innovation with the others at zero.
        cumulative: Whether to sum the responses up to each step.
        site: The name of the `dsx.sample` site, if the model has several.
        **kwargs: The model's keyword arguments.

    Returns:
        An xarray `Dataset` with `mean` and `std` over `(step, sensor, shock)`, and `bands`, which has a `quantile` axis
            before those: the median and the ends of the 50%, 80% and 95% bands. A panel's axes come before `step`.

    Examples:
        >>> dynamics = dsx.structural({"gap": dsx.Autoregression([0.5], scale=2.0)})
        >>> with dsx.Filter():
        ...     result = dsx.condition(dynamics, obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> dsx.impulse_response(result, steps=3)["mean"].sel(sensor="y0", shock="gap").values.tolist()
        [2.0, 1.0, 0.5, 0.25]
    """
    import scipy.stats
    import xarray as xr

    check_count("steps", steps, least=0)
    if isinstance(source, Result):
        result = source
    elif model is None or not isinstance(source, MCMC | Mapping | FitResult):
        raise TypeError("impulse_response takes draws or a fit, then the model and its arguments; or a Result alone.")
    else:
        bound = BoundModel(model, args, kwargs)
        key = jax.random.key(0)
        with jax.enable_x64(True):
            given = jax.tree.map(lambda x: x[None], source.params) if isinstance(source, FitResult) else source
            draws, _ = read_draws(given)
            trace = bound.trace(take(draws, 0), key)
            draws = bound.complete(draws, trace, key)
            result = _site(trace, site)
    shocks = _shocks(result)

    def of_result(result: Result) -> Array:
        return query(result.problem, _responses, (), tuple(shocks), steps, orthogonal, cumulative)

    def at(values: dict[str, Array]) -> Array:
        return of_result(_site(bound.trace(values, key), site))

    with jax.enable_x64(True):
        if isinstance(source, Result | FitResult):
            mean = np.asarray(of_result(result))
            std = source.errors_of(at) if isinstance(source, FitResult) else np.zeros_like(mean)
            # The median's 0 times an infinite error is still 0.
            bands = np.stack([mean + z * std if z else mean for z in scipy.stats.norm.ppf(LEVELS)])
        else:
            each_draw = jax.jit(lambda draws: lax.map(at, draws))
            check_storage(f"steps={steps:,} for every draw", jax.eval_shape(each_draw, draws).size)
            values = np.asarray(each_draw(draws))
            mean, std, bands = values.mean(0), values.std(0), np.quantile(values, LEVELS, axis=0)
    coords = {
        **Timed(result.obs_times, result.sensor_labels).series_coordinates(mean.shape[:-3]),
        "step": range(steps + 1),
        "sensor": list(result.sensor_labels.names),
        "shock": list(shocks.values()),
    }
    dims = list(coords)
    data = {"mean": (dims, mean), "std": (dims, std), "bands": (["quantile", *dims], bands)}
    return xr.Dataset(data, coords | {"quantile": LEVELS})
