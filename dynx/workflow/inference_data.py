"""Posterior draws as an ArviZ object, with the states drawn jointly with the parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from numpyro.infer import HMC, MCMC

from dynx.aliases import AnyArray
from dynx.effects.plates import PATH_NOISE
from dynx.inference.pmmh import PMMH
from dynx.results.estimates import Timed
from dynx.results.result import Result, raw_key
from dynx.workflow.approximation import FEWEST_DRAWS, Check, Checker, sites_to_check
from dynx.workflow.names import named_leaves, stored_name
from dynx.workflow.population import SampledPopulation
from dynx.workflow.posterior_draws import (
    BoundModel,
    Outcome,
    Replay,
    Trace,
    is_factor,
    is_latent,
    other_observed,
    series_results,
)
from dynx.workflow.progress import progress
from dynx.workflow.whole_model import Message, as_arrays

if TYPE_CHECKING:
    import xarray as xr

_ARVIZ_NAMES = {"num_steps": "n_steps", "accept_prob": "acceptance_rate", "adapt_state.step_size": "step_size"}
_SAMPLE = ["chain", "draw"]
# A fresh filter's paths are biased by about 1 / N, so it gets back this many times the particles that tuning left.
_MORE_IF_FRESH = 4


def read_draws(source: MCMC | Mapping[str, object]) -> tuple[dict[str, Array], tuple[int, ...]]:
    """The draws along one axis, and the numbers of chains and of draws in each."""
    is_run = isinstance(source, MCMC)
    draws = as_arrays(source.get_samples(group_by_chain=True) if isinstance(source, MCMC) else source)
    leading_axes = 2 if is_run else 1
    shapes = {name: leaf.shape[:leading_axes] for name, leaf in named_leaves(draws).items()}
    if len(set(shapes.values())) != 1 or not all(shape and min(shape) for shape in shapes.values()):
        raise ValueError(
            f"The draws need a first axis of one length for all parameters, but have {shapes}. "
            "For a single estimate, add that axis to each."
        )
    shape = next(iter(shapes.values()))
    flat = jax.tree.map(lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :]), draws)
    return flat, shape if is_run else (1, *shape)


def _sample_stats(source: MCMC | Mapping[str, object]) -> dict[str, np.ndarray]:
    fields = source.get_extra_fields(group_by_chain=True) if isinstance(source, MCMC) else {}
    stats = {
        _ARVIZ_NAMES.get(name, name): np.asarray(value)
        for name, value in fields.items()
        if getattr(value, "ndim", 0) == 2
    }
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    if "n_steps" in stats:
        stats["tree_depth"] = np.log2(np.maximum(stats["n_steps"], 1)).astype(int) + 1
    if isinstance(kernel := getattr(source, "sampler", None), PMMH) and kernel.n_particles and "lp" in stats:
        stats["n_particles"] = np.full(stats["lp"].shape, max(kernel.n_particles.values()))
    return stats


def _replay(source: MCMC | Mapping[str, object], trace: Trace, keys: Array) -> Replay | None:
    """The filters that `PMMH` accepted, if it made the draws."""
    sampler = getattr(source, "sampler", None)
    kernels = [
        block for block, _ in getattr(sampler, "blocks", [(sampler, None)]) if getattr(block, "n_particles", None)
    ]
    if not (kernels and isinstance(source, MCMC)):
        return None
    factor = max(kernel.particle_factor for kernel in kernels)
    noise = source.get_extra_fields().get("noise")
    adds_rows = any(
        not np.array_equal(own.forecast.per_series.timeline.observed, own.problem.per_series.timeline.observed)
        for own in series_results(trace).values()
        if own.forecast is not None
    )
    # `Gibbs` keeps no noise, and rows for predictions among the data change it. The filters are then fresh ones.
    if noise is None or adds_rows:
        factor = max(factor, min(_MORE_IF_FRESH * factor, 1.0))
    return Replay(np.asarray(jax.vmap(raw_key)(keys) if noise is None else noise), factor)


def to_arviz(
    mcmc_or_draws: MCMC | Mapping[str, object],
    model: Callable[..., object],
    *args: object,
    correct: bool = True,
    rng_key: Array | None = None,
    progress_bar: bool = True,
    **kwargs: object,
) -> "xr.DataTree":
    """An ArviZ object, from an `MCMC` run or a dict of draws and the model with its arguments.

    | Group | Holds, for a site `f` |
    |---|---|
    | `posterior`, `sample_stats` | The parameters alone, and the sampler's diagnostics |
    | `states` | `f_states`, and `f_{name}` for each force and component: one path for each draw |
    | `observed_data`, `posterior_predictive` | `f`: the data, and new observations of each path |
    | `constant_data` | `f_censored`: the flags, if any were given |
    | `log_likelihood` | `f`: the one-step-ahead term of each time that has data |
    | `predictions` | At `predict_times`, on the same paths: `f_observations` and all that `states` has |
    | `approximation` | If a method was checked: the `verdict`, `error`, `error_mcse` and `pareto_k` |

    Other observed sites are in `observed_data`, `posterior_predictive` and `log_likelihood` too. No plate
    is subsampled. After `PMMH` each path comes from the particles that were accepted with its draw.

    Where a site's method is approximate, its likelihood is held against a particle filter's unbiased estimate.
    If the difference varies enough over the draws to matter, they are resampled by it, and the paths come from
    that particle filter.

    Args:
        mcmc_or_draws: An `MCMC` that has run, or each parameter's draws along a first axis.
        model: The NumPyro model, under its handlers.
        *args: The model's arguments, as for `mcmc.run`.
        correct: Whether to check approximate methods, and correct the draws where that is needed.
        rng_key: The key for the check, the paths and the new observations; a fixed one by default.
        progress_bar: Whether a call that takes more than a few seconds shows its progress.
        **kwargs: The model's keyword arguments.

    Returns:
        An xarray `DataTree`, or an `InferenceData` under ArviZ 0.x. What is drawn starts with the axes
            `(chain, draw)`, so the states of one series are `(chain, draw, T, d)`.

    Raises:
        ValueError: If an approximate method is too far off for its draws to be corrected.

    Examples:
        >>> @dsx.Filter()
        ... def model(y):
        ...     dynamics = dsx.LTI_discrete(1, 1, 1, numpyro.sample("R", dist.HalfNormal(1.0)))
        ...     dsx.sample("f", dynamics, obs_times=range(3), obs_values=y)
        >>> dsx.to_arviz({"R": np.array([0.5, 1.0])}, model, [1.0, 2.0, 0.0]).states.f_states.shape
        (1, 2, 3, 1)
    """
    import arviz as az
    import xarray as xr

    draws, shape = read_draws(mcmc_or_draws)
    key = jax.random.key(0) if rng_key is None else rng_key
    bound = BoundModel(model, args, kwargs)
    with progress("to_arviz", "draws", math.prod(shape), show=progress_bar) as bar:
        trace = bound.trace(jax.tree.map(lambda leaf: leaf[0], draws), key)
        if not series_results(trace):
            raise ValueError(
                "The model has no dsx.sample site with data. Pass to_arviz the same arguments as mcmc.run."
            )
        draws = bound.complete(draws, trace, key)
        keys = jax.random.split(key, math.prod(shape))
        outcomes = bound.outcomes(draws, keys, {}, bar, _replay(mcmc_or_draws, trace, keys))
        # A particle filter's draws are exact unless a sampler followed the gradient of one fixed estimate.
        is_hmc = isinstance(getattr(mcmc_or_draws, "sampler", None), HMC)
        sites = sites_to_check(trace, particles_are_exact=not is_hmc) if correct and _is_posterior(draws) else {}
        # A split of `key` does not reach this number.
        check_key, offset_key = jax.random.split(jax.random.fold_in(key, 2**31))
        check = None
        rows = np.arange(len(keys))
        if sites:
            check = Checker(SampledPopulation(bound, draws, outcomes, sites, key), sites, check_key, bar).run()
            if check and check.verdict == "corrected":
                chosen = check.weights.resample(check.rows, len(rows), float(jax.random.uniform(offset_key)))
                rows = check.rows[chosen]
                bar.reset()
                smoothers = {name: check.reference.replace(replaced=own.problem.config) for name, own in sites.items()}
                outcomes = bound.outcomes(
                    as_arrays(jax.tree.map(lambda leaf: leaf[chosen], check.draws)), keys, smoothers, bar
                )

    groups = _groups(trace, jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), outcomes))
    stats = {name: values.reshape(-1)[rows].reshape(shape) for name, values in _sample_stats(mcmc_or_draws).items()}
    groups["approximation"] = [] if check is None else _approximation(check, rows.reshape(shape))
    groups["sample_stats"] = [xr.DataArray(values, dims=_SAMPLE, name=name) for name, values in stats.items()]
    datasets = {
        group: xr.merge(variables, compat="override", join="exact") for group, variables in groups.items() if variables
    }
    coords = dict(zip(_SAMPLE, map(np.arange, shape), strict=True))
    tree = xr.DataTree.from_dict(
        {group: d.assign_coords(coords) if "draw" in d.dims else d for group, d in datasets.items()}
    )
    # Python 3.11 gets ArviZ 0.x, which has a container of its own.
    return tree if az.__version__ >= "1" else az.from_datatree(tree)


def _is_posterior(draws: dict[str, Array]) -> bool:
    """Whether there are enough different draws for an error to vary over."""
    columns = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(draws)]
    return bool(columns) and len(np.unique(np.hstack(columns), axis=0)) >= FEWEST_DRAWS


def _approximation(check: Check, sources: np.ndarray) -> list["xr.DataArray"]:
    """Draws are numbered through all chains, as they were before any resampling."""
    import xarray as xr

    each = {"checked_draw": check.rows, "error": check.errors, "error_mcse": check.mcse}
    whole = {
        "verdict": check.verdict,
        "error_sd": check.spread.std,
        "noise_sd": check.spread.noise,
        "pareto_k": check.weights.pareto_k,
        "ess": check.weights.effective,
    }
    return [
        *(xr.DataArray(values, dims="check", name=name) for name, values in each.items()),
        *(xr.DataArray(value, name=name) for name, value in whole.items()),
        xr.DataArray(sources, dims=_SAMPLE, name="source_draw"),
    ]


def _groups(trace: Trace, outcomes: Outcome) -> dict[str, list["xr.DataArray"]]:
    """The variables of each group. Those that are drawn start with the chain and the draw."""
    results = series_results(trace)
    labels = {
        frame.name: results[name].state_labels.series for name in results for frame in trace[name]["cond_indep_stack"]
    }
    groups: dict[str, list[xr.DataArray]] = defaultdict(list)
    for name, site in trace.items():
        # A sampled path is in `states`, so its noise would only bury the parameters.
        if name in outcomes.parameters and not site.get("infer", {}).get(PATH_NOISE):
            event_rank = site["fn"].event_dim if is_latent(site) else 0
            for label, values in named_leaves({name: outcomes.parameters[name]}).items():
                groups["posterior"].append(_in_plates(label, values, site, event_rank, labels))
    groups["sample_stats"] = []
    for name, result in results.items():
        variables = _site_variables(stored_name(name), result, outcomes.terms[name], outcomes.paths[name])
        for group, own in variables.items():
            groups[group] += own
    for name, site in other_observed(trace).items():
        terms = outcomes.terms[name]
        event_shape = site["fn"].event_shape
        groups["log_likelihood"].append(_in_plates(name, terms, site, 0, labels))
        if not is_factor(site):
            values = np.broadcast_to(site["value"], (1, 1, *terms.shape[2:], *event_shape))
            groups["observed_data"].append(_in_plates(name, values, site, len(event_shape), labels)[0, 0])
        if name in outcomes.replicates:
            values = outcomes.replicates[name]
            groups["posterior_predictive"].append(_in_plates(name, values, site, len(event_shape), labels))
    return groups


def _in_plates(
    name: str,
    values: Array | np.ndarray,
    site: Message,
    event_rank: int,
    labels: Mapping[str, tuple[Hashable, ...] | None],
) -> "xr.DataArray":
    """An ordinary site's draws, with a dimension named for each of its plates."""
    import xarray as xr

    name = stored_name(name)
    coords = {}
    dims = [f"{name}_dim_{i}" for i in range(values.ndim - 2)]
    for frame in site["cond_indep_stack"]:
        axis = len(dims) - event_rank + frame.dim
        if axis >= 0 and values.shape[2 + axis] == frame.size:
            dims[axis] = stored_name(frame.name)
            series = labels.get(frame.name) or ()
            coords[dims[axis]] = list(series) if len(series) == frame.size else np.arange(frame.size)
    return xr.DataArray(values, coords, _SAMPLE + dims, name)


def _site_variables(
    name: str, result: Result, terms: Array, paths: list[dict[str, Array]]
) -> dict[str, list["xr.DataArray"]]:
    import xarray as xr

    steps = result.problem.mapped_shape
    batch = steps + result.problem.batch_shape
    last_axes = {
        "states": (f"{name}_state", result.state_labels.names),
        "observations": (f"{name}_sensor", result.sensor_labels.names),
    }

    def variable(
        kind: str, values: AnyArray, times: AnyArray, label: str, leading: list[str] = _SAMPLE
    ) -> "xr.DataArray":
        if steps:  # NumPyro's `scan` has put its axis in front of times that the plates may share
            times = np.expand_dims(times, tuple(range(len(steps), len(steps) + len(batch) + 1 - times.ndim)))
        dims, coords = Timed(times, result.state_labels).time_coordinates(batch, prefix=f"{name}_")
        if kind in last_axes:
            dim, names = last_axes[kind]
            if kind == "observations" and values.shape[-1] == 1:  # a lone sensor keeps its name, and has no axis
                values = values[..., 0]
                coords = coords | {dim: names[0]}
            else:
                dims = [*dims, dim]
                coords = coords | {dim: list(names)}
        return xr.DataArray(values, coords, leading + dims, label)

    observed = np.broadcast_to(result.observed, (*batch, *result.observed.shape[-2:]))
    likelihood = variable("", terms, result.obs_times, name)
    seen = ~np.isnan(observed).all(-1)
    # A time with no data has no term. A panel cannot drop single cells, so it marks them as NaN.
    likelihood = likelihood.where(np.broadcast_to(seen, terms.shape)) if batch else likelihood[:, :, seen]
    if result.problem.per_series.path is not None:
        likelihood.attrs["given"] = "path"
    ahead = result.predict_times
    flags = [] if result.censored is None else [np.broadcast_to(result.censored, observed.shape)]
    return {
        "constant_data": [variable("observations", own, result.obs_times, f"{name}_censored", []) for own in flags],
        "observed_data": [variable("observations", observed, result.obs_times, name, [])],
        "posterior_predictive": [variable("observations", paths[0]["observations"], result.obs_times, name)],
        "log_likelihood": [likelihood],
        "states": [variable(k, v, result.obs_times, f"{name}_{k}") for k, v in paths[0].items() if k != "observations"],
        "predictions": [] if ahead is None else [variable(k, v, ahead, f"{name}_{k}") for k, v in paths[1].items()],
    }
