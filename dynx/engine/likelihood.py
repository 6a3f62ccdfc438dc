"""A problem's log-likelihood, and its derivative rule."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from dynx.engine.batching import map_series
from dynx.engine.context import no_handlers
from dynx.engine.problem import Problem
from dynx.runtime.double_call import detached
from dynx.runtime.forward_mode import reverse_mode
from dynx.runtime.precision import Precision
from dynx.runtime.whole_gradient import value_and_gradient
from dynx.staging.leaves import is_perturbed, partition


def _raw_log_likelihood(problem: Problem) -> Array:
    run = problem.open()
    return jnp.where(run.valid, run.config.log_likelihood(run.system, run.series), jnp.nan)


def _value(problem: Problem) -> Array:
    value = map_series(problem, _raw_log_likelihood)
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)


@dataclass(frozen=True)
class _ValueAndGradient:
    """Each series' log-likelihood, and its gradient in the leaves that `chosen` flags."""

    chosen: tuple[bool, ...]

    def __call__(self, problem: Problem) -> tuple[Array, list[Array]]:
        def one(problem: Problem) -> tuple[Array, list[Array]]:
            value, gradient = value_and_gradient(_raw_log_likelihood, problem, self.chosen)
            return jnp.where(jnp.isfinite(value), value, -jnp.inf), gradient

        with reverse_mode():
            return map_series(problem, one)


def log_likelihood(problem: Problem) -> Array:
    """Each series' log-likelihood; `-inf`, with a zero gradient, for anything that went wrong."""
    precision = Precision.of_caller()
    with no_handlers(), jax.enable_x64(True):
        return _log_likelihood(precision, detached(problem))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_likelihood(precision: Precision, problem: Problem) -> Array:
    return precision.run(_value, problem)


def _log_likelihood_jvp(precision: Precision, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Array, Array]:
    # The gradient is taken whole inside one compiled call, series by series. So the backward pass is in
    # double precision too, a panel never stores more than one series' steps, and forward mode works.
    (problem,) = primals
    leaves = jax.tree.leaves(tangents)
    chosen = tuple(map(is_perturbed, leaves))
    with no_handlers():
        value, gradient = precision.run(_ValueAndGradient(chosen), problem)
    perturbed, _ = partition(leaves, chosen)
    terms = [g * leaf.astype(g.dtype) for g, leaf in zip(gradient, perturbed, strict=True)]
    return value, sum((term.reshape(*value.shape, -1).sum(-1) for term in terms), jnp.zeros_like(value))


_log_likelihood.defjvp(_log_likelihood_jvp, symbolic_zeros=True)
