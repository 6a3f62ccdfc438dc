"""Choose and check the methods that hold an explicit path, and give a sampled one its noise."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from dynx.checks import is_traced
from dynx.data.arrays import on_device
from dynx.data.events import Events
from dynx.data.stepping import Stepping
from dynx.effects.plates import Plates
from dynx.effects.site_times import SiteTimes
from dynx.effects.stack import Site
from dynx.engine.problem import PathNoise, Problem
from dynx.filters.paths.known import KnownPath
from dynx.filters.paths.observed import ObservedPath, can_score
from dynx.filters.paths.sampled import SampledPath
from dynx.filters.protocol import FilterConfig
from dynx.models.charts import can_pin
from dynx.models.dynamical import DynamicalModel
from dynx.models.factored_normal import PointMass
from dynx.models.placement import is_continuous
from dynx.models.side_by_side import stretches
from dynx.results.description import Description
from dynx.system.driven import NoiseLayout, jump_law, step_laws
from dynx.system.simulated import Simulated
from dynx.system.system import System

# From the shape of a path's noise to its value.
NoiseSource = Callable[[tuple[int, ...]], Array]

_DISCRETIZE = "Put a Discretizer inside the handler, with max_step short against the dynamics"


def path_config(config: FilterConfig | None, model: DynamicalModel, system: System) -> FilterConfig | None:
    """The config to go on with: the handler's own, or the default for a state that is seen exactly."""
    if isinstance(config, SampledPath):
        equation = model.continuous_evolution
        return config.replace(is_ode=bool(equation and equation.diffusion_coefficient is None and not equation.forces))
    # The Kalman and the hidden Markov filter are exact too, and take missing entries.
    is_exact_anyway = system.is_linear or system.categories
    if config is not None or not system.observation.is_exact or is_exact_anyway:
        return config
    if system.regimes:
        raise ValueError("DiracDeltaObservation takes regimes only in a linear Gaussian model. Give the sensors noise.")
    if system.size > system.state_dim:
        raise ValueError("DiracDeltaObservation does not show the latent forces. Use LatentPath(), which samples them.")
    if not can_score(system):
        raise ValueError(_no_density(system))
    return ObservedPath()


def starting_with_data(times: SiteTimes) -> SiteTimes:
    """A prediction before the data would move the default start, and so change what a path's noise means."""
    first = times.obs[..., 0]
    if not is_traced(first, times.t0) and (times.t0 < first).any():
        raise ValueError(
            "predict_times begins before the data. Give the model a t0 at or before it, and sample with that."
        )
    return times._replace(t0=first)


def moves_if_traced(site: Site, t0: object, times: SiteTimes, stepping: Stepping, events: Events | None) -> int:
    """The most moves that the data's times can make, if any of them is a JAX array; else 0.

    NumPyro runs a model both eagerly and traced, and the noise must have one shape in both.
    """
    given = jax.tree.leaves([site.obs_times, site.ctrl_times, site.event_times, site.doses, t0, stepping.dt])
    if not any(isinstance(leaf, jax.Array) for leaf in given) and not is_traced(times.obs, times.ctrl):
        return 0
    gaps = times.obs.shape[-1] - (t0 is None)
    if stepping.on_grid:
        return gaps
    gaps += 0 if site.ctrl_times is None or times.ctrl is None else times.ctrl.shape[-1]
    return (gaps + (0 if events is None else events.times.shape[-2])) * (stepping.substeps or 1)


def _no_density(system: System) -> str:
    motion = system.transition.motion
    if isinstance(motion, Simulated):
        cure = "Return the next state's distribution from state_evolution"
    elif system.transition.has_random_jumps:
        cure = "Use LatentPath(), which samples the jumps"
    else:
        cure = "Give its distribution a `log_prob`" if motion.is_closed_form else _DISCRETIZE
    return f"DiracDeltaObservation needs the density of a step, and this model's has none in closed form. {cure}."


def with_path(description: Description, noise_source: NoiseSource) -> Description:
    """The description of a site whose data are now known, ready to run. Any other method's stays as it is."""
    problem, forecast = description.problem, description.forecast
    config = problem.config
    if not isinstance(config, KnownPath):
        return description
    system: System = problem.family.abstract
    is_whole = _is_whole(problem) if can_score(system) else False
    path = None
    if isinstance(config, SampledPath) and not is_whole:
        config, path = _with_noise(config, problem, noise_source)
    elif is_whole is False:
        raise ValueError(
            "DiracDeltaObservation lacks some states: obs_values has missing entries, or there are steps between its "
            "rows or before the first. Use LatentPath(), which samples real states, or give the sensors noise."
        )
    else:
        config = ObservedPath()
    config = config.replace(has_data=True)
    problem = problem.replace(config=config, per_series=problem.per_series._replace(path=path))
    if forecast is None:
        return description.replace(problem=problem)

    between = _predicts_between(problem, forecast)
    if isinstance(config, SampledPath) and system.transition.is_linear:
        config = config.replace(bridges=between is not False)
    elif between:
        raise ValueError(
            "predict_times has a time among the data at which the path has no state. "
            "Add it to obs_times with NaN for its values, under LatentPath(), and sample again."
        )
    path = path and path._replace(timeline=problem.per_series.timeline)
    forecast = forecast.replace(
        config=config.replace(forecasts=True), per_series=forecast.per_series._replace(path=path)
    )
    return description.replace(problem=problem, forecast=forecast)


def _series_times(problem: Problem, *arrays: np.ndarray) -> list[list[np.ndarray]]:
    """Each series' row times, and its part of each of `arrays`, which start with the batch axes."""
    shape = problem.batch_shape
    whole = [np.broadcast_to(x, shape + x.shape[len(shape) :]) for x in (problem.per_series.timeline.times, *arrays)]
    return [[x[index] for x in whole] for index in np.ndindex(shape)]


def _is_whole(problem: Problem) -> bool | None:
    """Whether the data show every state that is not known anyway; `None` if that cannot be told while tracing."""
    data = problem.per_series
    timeline = data.timeline
    if problem.complete and timeline.direct:
        return True
    if any(map(on_device, (data.values, timeline.times, timeline.observed))):
        return None
    starts_known = data.previous is not None or isinstance(problem.family.abstract.initial.abstract[0], PointMass)
    has_values = ~np.isnan(np.asarray(data.values)).any(-1)
    for times, observed, is_seen in _series_times(problem, np.asarray(timeline.observed), has_values):
        needed = np.flatnonzero(np.r_[not starts_known, np.diff(times) > 0])
        if not np.isin(needed, observed[is_seen]).all():
            return False
    return True


def _predicts_between(problem: Problem, forecast: Problem) -> bool | None:
    """Whether the predictions add a row before the data's last; `None` if the times are traced."""
    others = forecast.per_series.timeline.times
    if on_device(others) or on_device(problem.per_series.timeline.times):
        return None
    pairs = _series_times(problem, np.asarray(others))
    return any(not np.isin(times[times < own[-1]], own).all() for own, times in pairs)


def _with_noise(config: SampledPath, problem: Problem, source: NoiseSource) -> tuple[SampledPath, PathNoise]:
    system: System = problem.family.abstract
    data = problem.per_series
    _refuse_unless_driven(system, is_ode=config.is_ode)
    moves = max(config.least_moves, 0 if on_device(data.timeline.times) else data.timeline.times.shape[-1] - 1)
    events = 0 if data.events is None else data.events.times.shape[-2]
    with jax.enable_x64(True):
        layout = NoiseLayout.of(system, moves, events, has_start=data.previous is None, is_ode=config.is_ode)
    if data.events is not None and data.events.cycles is not None and any((*layout.step, layout.event)):
        raise ValueError("LatentPath cannot sample the endless past of a dose with SS. Write the doses out with ADDL.")
    shape = (*Plates.active().without_enumeration(problem.batch_shape), layout.size)
    noise = source(shape) if layout.size else np.zeros(shape)
    return config.replace(layout=layout), PathNoise(noise[(None,) * (len(problem.batch_shape) + 1 - noise.ndim)])


def _refuse_unless_driven(system: System, *, is_ode: bool) -> None:
    """Refuse a model whose path is no smooth function of normal noise, or whose data such a path cannot meet."""
    transition = system.transition
    laws = step_laws(transition)
    if not (laws or is_ode or transition.motion.is_linear):
        raise ValueError(
            "LatentPath needs the law of each step, which a nonlinear equation with noise or latent forces does not "
            "have in closed form. Put a Discretizer inside it, as in Discretizer(local_linearization, max_step=...), "
            "with steps that are short against the dynamics."
        )
    jump = jump_law(transition)
    for law in (*system.initial.abstract, *laws, *([] if jump is None else [jump])):
        if not is_continuous(law):
            raise ValueError(
                f"LatentPath moves the path by gradients, and {type(law).__name__} has integer values, atoms or no "
                "density. Use Filter(), or Filter(PFConfig()) with PMMH."
            )
    if not system.observation.is_exact:
        if any(isinstance(law, PointMass) for _, law in stretches(system.observation.function.abstract)):
            raise ValueError("A sampled path never meets a sensor with no noise. Use DiracDeltaObservation().")
    elif isinstance(transition.motion, Simulated) and isinstance(laws[-1], PointMass):
        raise ValueError(_no_density(system))
    elif tied := [law for law in (system.initial.abstract[0], *laws[-1:]) if not can_pin(law)]:
        raise ValueError(
            f"LatentPath cannot fill in exact values of {type(tied[0]).__name__}, whose entries constrain each other. "
            "Give the sensors noise."
        )
