"""`sample`, `condition` and `simulate`. This is the one place that emits NumPyro sites."""

from __future__ import annotations

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from dynx.aliases import DoseTable, Table, Times
from dynx.effects.assembly import assemble
from dynx.effects.paths import with_path
from dynx.effects.plates import PATH_NOISE, Plates, active_handlers, in_numpyro_model, is_seeded, records_sites
from dynx.effects.series_law import Drawing, SeriesDistribution, checked_likelihood
from dynx.effects.stack import Group, Site, apply_handlers
from dynx.engine.diagnosis import raise_if_undrawn
from dynx.filters.paths.known import KnownPath
from dynx.models.dynamical import BatchedModel, DynamicalModel
from dynx.results.estimates import Simulation
from dynx.results.result import Result, draw_simulations


def sample(
    name: str,
    dynamics: DynamicalModel | BatchedModel,
    *,
    obs_times: Times | None = None,
    obs_values: Table | None = None,
    ctrl_times: Times | None = None,
    ctrl_values: Table | None = None,
    ctrl_interpolation: str = "hold",
    event_times: Times | None = None,
    event_values: Table | None = None,
    doses: DoseTable | None = None,
    predict_times: Times | None = None,
    group: Group | None = None,
    previous: Result | None = None,
    censored: Table | str | None = None,
) -> Result:
    """A dynamical system as one NumPyro site.

    With data, the site is observed and its log density is the marginal likelihood. Without, it draws
    the series, so that `Predictive` works on the same model.

    Args:
        name: The site's name.
        dynamics: A `DynamicalModel`, or `batched(...)`.
        obs_times: `(T,)` numbers or dates, a column's name, or a list with each series' times. A
            table's index by default.
        obs_values: `(T, m)`, `(T,)`, a table, or a list of those. NaN marks a missing entry.
        ctrl_times: `(C,)`, the time of each control. `obs_times` by default.
        ctrl_values: `(C, c)`, `(C,)`, a table, or a list of those.
        ctrl_interpolation: `"hold"` keeps each control until the next; `"linear"` runs straight to it.
        event_times: `(E,)`, when the state jumps. An observation at such a time sees the state before it.
        event_values: `(E, e)`, `(E,)`, a table, or a list of those: the `e` of the model's `jump(x, e, t)`.
        doses: A table with NONMEM's `TIME` and `AMT`, and any of `ID`, `CMT`, `RATE`, `II`, `ADDL` and `SS`.
        predict_times: `(P,)` times before, between or after the data, for `predicted` and `Simulator`.
        group: The column of a long table that says which series each row is of.
        previous: An earlier result to go on from. The likelihood is then that of the new data given the old.
        censored: Shaped like `obs_values`, or the name of one of its columns. 1 or `True`: the truth lies below the
            value given; -1: above; 0 or missing: not censored. For counts the value itself is left out.

    Returns:
        A `Result`, whose fields are computed when they are read. The site's own value is the series: the data as
        `(T, m)` or `(T,)`, with any plates' axes first.

    Examples:
        >>> @dsx.Filter()
        ... def model(values=None):
        ...     noise = numpyro.sample("noise", dist.HalfNormal(1.0))
        ...     dynamics = dsx.LTI_discrete(A=1.0, Q=1.0, H=1.0, R=noise**2)
        ...     return dsx.sample("y", dynamics, obs_times=[0, 1], obs_values=values)
        >>> result = numpyro.handlers.condition(model, {"noise": 1.0})([1.0, 2.0])
        >>> round(float(result.log_likelihood), 3)
        -3.343
        >>> numpyro.infer.Predictive(model, num_samples=3)(jax.random.key(0))["y"].shape
        (3, 2, 1)
    """
    if not isinstance(name, str):
        raise TypeError(
            'dsx.sample takes the name first: dsx.sample("f", dynamics, ...). For no site, use dsx.condition.'
        )
    site = apply_handlers(
        Site(
            dynamics,
            obs_times=obs_times,
            obs_values=obs_values,
            ctrl_times=ctrl_times,
            ctrl_values=ctrl_values,
            ctrl_interpolation=ctrl_interpolation,
            event_times=event_times,
            event_values=event_values,
            doses=doses,
            predict_times=predict_times,
            group=group,
            previous=previous,
            censored=censored,
        )
    )
    description, data = assemble(site)
    Plates.active().refuse_weights_along_time(description.problem.batch_shape)
    path_noise = functools.partial(_sample_noise, f"{name}_noise")
    likelihood = None
    if obs_values is not None:
        description = with_path(description, path_noise)
        likelihood = checked_likelihood(description)
    if obs_values is None and not in_numpyro_model():
        raise ValueError(
            "With no obs_values the series is drawn, which needs a key. "
            "Use Predictive, numpyro.handlers.seed or dsx.simulate."
        )
    law = SeriesDistribution(description, data, Drawing.of(site))
    dims = [f"{name}_time", f"{name}_sensor"][: law.event_dim]
    value = numpyro.sample(name, law, obs=None if obs_values is None else data, infer={"event_dims": dims})

    if law.drawn is not None and value is law.drawn.value:
        result = law.finish(likelihood, law.drawn.simulation)
    else:
        if value is not data:  # NumPyro's `condition` or `substitute` gave the data
            law.observe(value)
            law.description = with_path(law.description, path_noise)
            likelihood = checked_likelihood(law.description)
        # NUTS runs the model with no key, and needs no draws.
        simulates = site.n_simulations and is_seeded()
        simulation = law.drawing.simulate(law.description, numpyro.prng_key()) if simulates else None
        result = law.finish(likelihood, simulation)
        _record_estimates(name, site, result)
    _record_simulation(name, site, result.simulation)
    return result


def _sample_noise(name: str, shape: tuple[int, ...]) -> Array:
    """The latent site that a sampled path is a function of."""
    if any(jnp.ndim(handler.mask) for handler in active_handlers(numpyro.handlers.mask)):
        raise ValueError("handlers.mask would take away a sampled path's prior. Set those series' obs_values to NaN.")
    try:
        noise = numpyro.sample(name, dist.Normal().expand(shape).to_event(1), infer={PATH_NOISE: True})
    except (AssertionError, ValueError) as error:  # NumPyro's, when it has neither a value nor a key
        if is_seeded():
            raise
        raise ValueError(
            f"{name} has no value. Run the model under NUTS, SVI or numpyro.handlers.seed. If it is, and exact data "
            "are complete but traced, use Filter() or jit_model_args=False."
        ) from error
    if jnp.shape(noise) != shape:
        raise ValueError(
            f"{name} has shape {jnp.shape(noise)}, and this path needs {shape}. Pass the times that it was sampled "
            "with, as NumPy arrays."
        )
    return noise


def _refuse_noise(shape: tuple[int, ...]) -> Array:
    raise ValueError("LatentPath samples the path at a NumPyro site, and dsx.condition has none. Use dsx.sample.")


def _record_simulation(name: str, site: Site, simulation: Simulation | None) -> None:
    if site.n_simulations and simulation and records_sites():
        drawn = {"states": simulation.states, "observations": simulation.observations}
        for suffix, draws in (drawn | simulation.forces | simulation.components).items():
            numpyro.deterministic(f"{name}_{suffix}", draws)


def _record_estimates(name: str, site: Site, result: Result) -> None:
    if not (site.inference and site.inference.record and records_sites()):
        return
    if isinstance(site.inference.config, KnownPath) and result.smoothed:
        numpyro.deterministic(f"{name}_path", result.smoothed.mean)
        for label, signal in (result.forces | result.components).items():
            numpyro.deterministic(f"{name}_{label}_path", signal.mean)
        return
    states = {"smoothed_states": result.smoothed} if result.is_smoother else {"filtered_states": result.filtered}
    for label, estimates in (states | result.forces | result.components).items():
        for stat in ("mean", "std", "probs"):
            if (value := getattr(estimates, stat, None)) is not None:
                numpyro.deterministic(f"{name}_{label}_{stat}", value)


def condition(
    dynamics: DynamicalModel | BatchedModel,
    *,
    obs_times: Times | None = None,
    obs_values: Table | None = None,
    ctrl_times: Times | None = None,
    ctrl_values: Table | None = None,
    ctrl_interpolation: str = "hold",
    event_times: Times | None = None,
    event_values: Table | None = None,
    doses: DoseTable | None = None,
    predict_times: Times | None = None,
    group: Group | None = None,
    previous: Result | None = None,
    censored: Table | str | None = None,
    rng_key: Array | None = None,
) -> Result:
    """`sample` with no NumPyro site: plain JAX, fit for `jit`, `grad` and `vmap`.

    Args:
        dynamics: A `DynamicalModel`, or `batched(...)`.
        obs_times: `(T,)` numbers or dates, a column's name, or a list with each series' times. A
            table's index by default.
        obs_values: `(T, m)`, `(T,)`, a table, or a list of those. NaN marks a missing entry.
        ctrl_times: `(C,)`, the time of each control. `obs_times` by default.
        ctrl_values: `(C, c)`, `(C,)`, a table, or a list of those.
        ctrl_interpolation: `"hold"` keeps each control until the next; `"linear"` runs straight to it.
        event_times: `(E,)`, when the state jumps. An observation at such a time sees the state before it.
        event_values: `(E, e)`, `(E,)`, a table, or a list of those: the `e` of the model's `jump(x, e, t)`.
        doses: A table with NONMEM's `TIME` and `AMT`, and any of `ID`, `CMT`, `RATE`, `II`, `ADDL` and `SS`.
        predict_times: `(P,)` times before, between or after the data, for `predicted` and `Simulator`.
        group: The column of a long table that says which series each row is of.
        previous: An earlier result to go on from. The likelihood is then that of the new data given the old.
        censored: Shaped like `obs_values`, or the name of one of its columns. 1 or `True`: the truth lies below the
            value given; -1: above; 0 or missing: not censored. For counts the value itself is left out.
        rng_key: A JAX random key, which a `Simulator` needs.

    Returns:
        A `Result`, with the log-likelihood of each series. Its other fields, such as `filtered.mean` `(T, d)`, are
        computed when they are read.

    Examples:
        >>> with dsx.Filter():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> round(float(result.log_likelihood), 3)
        -3.343
        >>> print(np.asarray(result.filtered.mean)[:, 0].round(3))
        [0.5 1.4]
    """
    site = apply_handlers(
        Site(
            dynamics,
            obs_times=obs_times,
            obs_values=obs_values,
            ctrl_times=ctrl_times,
            ctrl_values=ctrl_values,
            ctrl_interpolation=ctrl_interpolation,
            event_times=event_times,
            event_values=event_values,
            doses=doses,
            predict_times=predict_times,
            group=group,
            previous=previous,
            censored=censored,
        )
    )
    description = assemble(site).description
    if obs_values is not None:
        description = with_path(description, _refuse_noise)
    # Only a `Simulator` on its own, with no data, does without the likelihood.
    is_scored = site.inference is not None or obs_values is not None or not site.n_simulations
    likelihood = checked_likelihood(description) if is_scored else None
    simulation = None
    if site.n_simulations:
        if rng_key is None and not is_seeded():
            raise ValueError("Simulator needs a key. Pass rng_key=jax.random.key(0) to dsx.condition.")
        key = numpyro.prng_key() if rng_key is None else rng_key
        simulation = Drawing.of(site).simulate(description, key)
    return Result.of(description, has_data=is_scored, likelihood=likelihood, simulation=simulation)


def simulate(
    dynamics: DynamicalModel | BatchedModel,
    *,
    rng_key: Array,
    predict_times: Times,
    n_simulations: int = 1,
    ctrl_times: Times | None = None,
    ctrl_values: Table | None = None,
    ctrl_interpolation: str = "hold",
    event_times: Times | None = None,
    event_values: Table | None = None,
    doses: DoseTable | None = None,
) -> Simulation:
    """Draw states and observations from the model alone.

    A continuous model is integrated accurately, or by the `Discretizer` if one is active.

    Args:
        dynamics: A `DynamicalModel`, or `batched(...)`.
        rng_key: A JAX random key.
        predict_times: `(T,)` numbers or dates at which to draw, or a list with each series' times.
        n_simulations: The number of independent paths.
        ctrl_times: `(C,)`, the time of each control. `predict_times` by default.
        ctrl_values: `(C, c)`, `(C,)`, a table, or a list of those.
        ctrl_interpolation: `"hold"` keeps each control until the next; `"linear"` runs straight to it.
        event_times: `(E,)`, when the state jumps. An observation at such a time sees the state before it.
        event_values: `(E, e)`, `(E,)`, a table, or a list of those: the `e` of the model's `jump(x, e, t)`.
        doses: A table with NONMEM's `TIME` and `AMT`, and any of `ID`, `CMT`, `RATE`, `II`, `ADDL` and `SS`.

    Returns:
        A `Simulation`, with `states` `(n_simulations, T, d)` and `observations` `(n_simulations, T, m)`. A panel's
        axes come first.

    Examples:
        >>> dynamics = dsx.LTI_discrete(1, 1, 1, 1)
        >>> dsx.simulate(dynamics, rng_key=jax.random.key(0), predict_times=[0, 1], n_simulations=3)
        Simulation(states=(3, 2, 1), observations=(3, 2, 1))
    """
    site = apply_handlers(
        Site(
            dynamics,
            ctrl_times=ctrl_times,
            ctrl_values=ctrl_values,
            ctrl_interpolation=ctrl_interpolation,
            event_times=event_times,
            event_values=event_values,
            doses=doses,
            predict_times=predict_times,
        )
    )
    if predict_times is None:
        raise ValueError("predict_times is missing. Pass the times at which to draw.")
    description = assemble(replace(site, inference=None, n_simulations=n_simulations)).description
    (simulation,) = draw_simulations(description, rng_key, n_simulations, times=("predicted",), posterior=False)
    if not in_numpyro_model():
        raise_if_undrawn(description.forecast or description.problem, simulation.states)
    return simulation
