"""When a log-likelihood that is not traced comes out as `-inf`, or a simulation as NaN, find the cause and say it."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from dynx.checks import is_traced
from dynx.data.timeline import MOST_ROWS
from dynx.engine.context import no_handlers
from dynx.engine.problem import Problem, Run
from dynx.engine.query_call import query
from dynx.filters.particle import PFConfig
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig
from dynx.models.factored_normal import FactoredNormal
from dynx.models.supports import has_valid_parameters, may_give
from dynx.runtime.double_call import own_settings
from dynx.system.series import Series, Step
from dynx.system.simulation import simulate_path
from dynx.system.system import System

# A state beyond this has blown up, and the observation model is not to blame for what it makes of it.
_BLOWN_UP = 1e100

_INVALID = (
    "has a negative variance or scale, or another parameter that is NaN or out of range{}. "
    "Check the values that build it."
)
_NO_START = (
    "The initial condition is NaN. If it is Stationary(), the model is not stable; if SteadyState, the drift never "
    "comes to rest from its start. Use Diffuse(dim), a distribution or an array."
)
_NOTHING_COUNTED = (
    "The first data cannot come from the start, at which the accumulators have counted nothing yet. "
    "Give the model a t0 that is one period before the first report."
)
_INCONSISTENT = (
    "The initial state is inconsistent: it does not meet the algebraic equations or the invariants. "
    "Start from one that does."
)


def is_in_doubt(problem: Problem) -> bool:
    """Whether `raise_if_faulty` might blame the model's laws. It compiles no filter to find out."""
    if is_traced(problem):
        return False
    doubts = query(problem, _any_doubt)
    return not is_traced(doubts) and doubts.is_fully_addressable and bool(np.any(np.asarray(doubts)))


def raise_if_faulty(problem: Problem, log_likelihood: Array, *, parameters_are_drawn: bool) -> None:
    """Raise for a model that is wrong as written.

    Inside a NumPyro model a failed solve or an unstable start stays `-inf`, since other parameter
    values may do better, and NUTS looks for them.
    """
    if is_traced(log_likelihood, problem) or not log_likelihood.is_fully_addressable:
        return
    failed = np.isinf(np.asarray(log_likelihood))
    _raise_for_first(problem, failed, lambda run: None if parameters_are_drawn else _failed_run(run))


def raise_if_undrawn(problem: Problem, states: Array) -> None:
    """Raise if simulated `states`, `(..., paths, P, d)`, are NaN for a cause that can be told."""
    if is_traced(states, problem) or not states.is_fully_addressable:
        return
    is_real = np.asarray(problem.per_series.timeline.predicted) < MOST_ROWS
    _raise_for_first(problem, (np.isnan(np.asarray(states)).any((-3, -1)) & is_real).any(-1), _failed_path)


def _raise_for_first(problem: Problem, failed: np.ndarray, explain: Callable[[Run], str | None]) -> None:
    """Blame the laws of the first series that `failed`, or else whatever `explain` finds in it."""
    if failed.any():
        with no_handlers(), own_settings():
            run = _one_series(problem, np.unravel_index(failed.argmax(), problem.batch_shape)).open()
            if message := next((message for message, holds in _faults(run) if holds), None) or explain(run):
                raise ValueError(message)


def _one_series(problem: Problem, index: tuple[np.intp, ...]) -> Problem:
    # An axis of size one is shared by all series.
    per_series = jax.tree.map(
        lambda leaf: leaf[tuple(min(i, n - 1) for i, n in zip(index, leaf.shape, strict=False))], problem.per_series
    )
    return problem.replace(per_series=per_series, batch_shape=())


def _any_doubt(run: Run) -> Array:
    return jnp.stack([holds for _, holds in _faults(run)]).any()


def _faults(run: Run) -> Iterator[tuple[str, Array]]:
    """Each way in which the laws can be wrong at the first row, and whether they are."""
    system = run.system
    step = run.series.at(0)
    for law in system.initial_laws(step):
        # Stationary() has a NaN mean where the parameters are unstable, and other values may do better.
        is_unstable = isinstance(law, FactoredNormal) and jnp.isnan(law.mean).any()
        yield "initial_condition " + _INVALID.format(""), ~(has_valid_parameters(law) | is_unstable)
    yield _INCONSISTENT, ~run.valid
    # A law whose spread depends on the state may be invalid at this draw, and fine where the data put the state.
    for name, part, inputs in (
        ("observation_model", system.observation, step.here),
        ("state_evolution", system.transition, step.move),
    ):
        if part.is_additive or not part.reads_state:
            yield (
                f"{name} " + _INVALID.format(""),
                ~has_valid_parameters(part.law(system.draw_initial(step.key, step), inputs)),
            )


def _has_no_start(run: Run) -> bool:
    return any(jnp.isnan(leaf).any() for leaf in jax.tree.leaves(run.system.initial_laws(run.series.at(0))))


def _failed_path(run: Run) -> str | None:
    """Why a path that is drawn from the model ends in NaN, if it does and that can be told."""
    if _has_no_start(run):
        return _NO_START
    states = jax.jit(simulate_path)(run.system, run.series, run.series.key).state
    row = int(jnp.isnan(states).any(1).argmax())
    return run.system.transition.explain_failure(states[row - 1], run.series.at(row).move) if row else None


def _mean(mixture: Mixture) -> Array:
    return jnp.einsum("...k,...kd->...d", mixture.weights, mixture.means)


def _failed_run(run: Run) -> str | None:
    """The cause of the first row that is not finite, if it can be told."""
    config = run.config
    system = run.system
    series = run.series
    if _has_no_start(run):
        return _NO_START

    def filtered_means(config: FilterConfig, series: Series) -> Array:
        if isinstance(config, PFConfig):
            # All rows' particles might not fit in memory.
            return config.run(system, series, lambda _, cloud, __: _mean(config.marginal(system, cloud)))[1]
        return _mean(config.filtered(system, series))

    terms, means = jax.jit(
        lambda: (config.log_likelihoods(system, series), config.either(system, series, filtered_means))
    )()
    if isinstance(config, PFConfig) and jnp.isfinite(terms).all():
        return None  # the guided filter failed, and these are the blind one's terms
    row = int(jnp.argmax(~jnp.isfinite(terms) | ~jnp.isfinite(means).all(1)))
    step = series.at(row)
    if not row and run.reports is not None and series.previous is None and step.seen.any():
        return _NOTHING_COUNTED
    before = means[row - 1] if row else system.draw_initial(step.key, step)
    transition = system.transition
    if step.moves and (failure := transition.explain_failure(before, step.move)):
        return failure
    when = f" at t = {float(step.here.t):g}"
    if cause := config.explain_failure(system, when):
        # The method has tried many states, so what the sensors make of one says little of the data.
        return _fault_at(system, system.draw_initial(step.key, step), step, when, in_support=may_give) or cause
    after = before
    if step.moves:
        is_solved = transition.has_moments and not transition.is_closed_form
        after = transition.law(before, step.move).mean if is_solved else transition.draw(step.key, before, step.move)
    if not abs(after).max() < _BLOWN_UP:
        return None
    return _fault_at(system, after, step, when, in_support=lambda law, y: law.support(y))


def _fault_at(
    system: System, x: Array, step: Step, when: str, in_support: Callable[[dist.Distribution, Array], Array]
) -> str | None:
    """What is wrong with the sensors' law at the state `x`, or with the row's data under it."""
    law = system.observation.law(x, step.here)
    if not has_valid_parameters(law):
        return "observation_model " + _INVALID.format(when)
    if not law.event_shape and (step.seen & ~in_support(law, step.y)).any():
        return (
            f"obs_values{when} is {step.y}, outside the support of {type(law).__name__}. Correct it, or mark it as NaN."
        )
    return None
