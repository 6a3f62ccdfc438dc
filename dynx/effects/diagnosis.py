"""When a log-likelihood that is not traced comes out as `-inf`, find the cause and say it."""

import jax
import jax.numpy as jnp
import numpy as np

from dynx.algorithms.kernels import STATE, Kernel
from dynx.effects.problem import Problem, Run
from dynx.effects.result import Result
from dynx.effects.stack import no_handlers
from dynx.models.distributions import has_valid_parameters
from dynx.tracing.node import is_traced

_INVALID = (
    "has a negative variance or scale, or another parameter that is NaN or out of range{}. "
    "Check the values that build it."
)


def raise_if_faulty(result: Result, *, parameters_are_drawn: bool) -> None:
    """Raise for a model that is wrong as written.

    Inside a NumPyro model a failed solve or an unstable start stays `-inf`, since other parameter
    values may do better, and NUTS looks for them.
    """
    if is_traced(result.log_likelihood, result.problem) or not result.log_likelihood.is_fully_addressable:
        return
    failed = np.argwhere(np.isinf(np.asarray(result.log_likelihood)).reshape(-1))
    if len(failed):
        index = np.unravel_index(failed[0, 0], result.problem.batch_shape)
        with no_handlers(), jax.enable_x64(True):
            run = _one_series(result.problem, index).open()
            if message := _invalid_law(run) or (not parameters_are_drawn and _failed_run(run)):
                raise ValueError(message)


def _one_series(problem: Problem, index: tuple[np.intp, ...]) -> Problem:
    own = jax.tree.map(
        lambda leaf: leaf[tuple(min(i, n - 1) for i, n in zip(index, leaf.shape, strict=False))], problem.own
    )
    return problem.replace(own=own, batch_shape=())


def _invalid_law(run: Run) -> str | None:
    system, step = run.system, run.series.at(0)
    laws = system.initial_laws(step)
    if not all(has_valid_parameters(law) or jnp.isnan(law.mean).any() for law in laws):
        return "initial_condition " + _INVALID.format("")
    if not run.valid:
        return (
            "The initial state is inconsistent: it does not meet the algebraic equations or the invariants. "
            "Start from one that does."
        )
    x = system.draw_initial(step.key, step)
    for name, kernel, inputs in (
        ("observation_model", system.observation, step.here),
        ("state_evolution", system.transition, step.move),
    ):
        if (
            isinstance(kernel, Kernel)
            and (kernel.is_additive or not kernel.function.uses(STATE))
            and not has_valid_parameters(kernel.law(x, inputs))
        ):
            return f"{name} " + _INVALID.format("")
    return None


def _failed_run(run: Run) -> str | None:
    config, system, series = run[:3]
    if any(jnp.isnan(leaf).any() for leaf in jax.tree.leaves(system.initial_laws(series.at(0)))):
        return (
            "The initial condition is NaN. If it is Stationary(), the model is not stable: "
            "use Diffuse(dim) or a distribution."
        )
    terms, mixtures = jax.jit(lambda: (config.log_likelihoods(system, series), config.filtered(system, series)))()
    means = jnp.einsum("tk,tkd->td", mixtures.weights, mixtures.means)
    row = int(jnp.argmax(~jnp.isfinite(terms) | ~jnp.isfinite(means).all(1)))
    step = series.at(row)
    before = means[row - 1] if row else system.draw_initial(step.key, step)
    after = (
        system.transition.draw(step.key, before, step.move)
        if step.moves and isinstance(system.transition, Kernel)
        else before
    )
    if step.moves and not isinstance(system.transition, Kernel):
        after = system.transition.law(before, step.move).mean
        if not jnp.isfinite(after).all():
            return system.transition.explain_failure(before, step.move)
    if not abs(after).max() < 1e100:
        return None
    law, when = system.observation.law(after, step.here), f" at t = {float(step.here.t):g}"
    if not has_valid_parameters(law):
        return "observation_model " + _INVALID.format(when)
    if not law.event_shape and (step.seen & ~law.support(step.y)).any():
        return (
            f"obs_values{when} is {step.y}, outside the support of {type(law).__name__}. Correct it, or mark it as NaN."
        )
    return None
