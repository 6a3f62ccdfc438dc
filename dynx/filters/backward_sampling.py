"""The particle smoother: paths drawn backwards through the filter's particles, in O(N).

Each path starts from its particle's ancestor and tries others by Metropolis–Hastings.
See Dau and Chopin (2023), "On backward smoothing algorithms".
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.filters.cloud import Cloud, Purpose, can_defer, row_keys, systematic_resample
from dynx.filters.posterior import Paths
from dynx.gaussian.algebra import Gaussian, condition_on
from dynx.system.series import Series, Step, previous_row
from dynx.system.system import System

# How many other particles each path tries in each row.
_PROPOSALS = 16


class _Heads(NamedTuple):
    """Where the paths have got to: their states, `(N, d)`, and the numbers of their particles."""

    states: Array
    chosen: Array


class _Origin(NamedTuple):
    """If each path came from a given particle: the earlier state's law, and the move's log density."""

    law: Gaussian
    log_density: Array


def sample_backward(
    system: System,
    series: Series,
    last: Cloud,
    clouds: Cloud,
    seed: int,
    proposals: int = _PROPOSALS,
    count: int | None = None,
) -> Paths:
    """`count` paths, or as many as particles, given the filter's `clouds` of all rows and the `last` of them."""

    def drawn(laws: Gaussian, key: Array) -> Array:
        if not can_defer(system):
            return laws.mean
        return laws.mean + jax.random.normal(key, laws.mean.shape) @ laws.root().T

    def back(heads: _Heads, step: Step, cloud: Cloud, earlier: Cloud) -> tuple[_Heads, Array]:
        here = heads.states
        chosen = cloud.ancestors[heads.chosen]
        if not system.transition.has_density:
            return _Heads(earlier.particles.T[chosen], chosen), here
        origin = functools.partial(_origin, system, step, earlier, here)
        key = row_keys(step, seed, Purpose.BACKWARD_PROPOSALS)[0]
        chosen = _reconsider(key, proposals, chosen, earlier, origin, step.moves)
        before = drawn(origin(chosen).law, row_keys(step, seed, Purpose.BACKWARD_NOISE)[0])
        return _Heads(jnp.where(step.moves, before, here), chosen), here

    keys = row_keys(series.at(0), seed, Purpose.PATH_ENDS, 2)
    if count is None:
        chosen = systematic_resample(keys[0], last.log_weights)
    else:
        chosen = _by_weight(keys[0], last.log_weights, (count,))
    ends = drawn(last.pending._replace(mean=last.particles.T[chosen]), keys[1])
    _, paths = series.scan(back, _Heads(ends, chosen), clouds, previous_row(clouds), reverse=True)
    return Paths(paths)


def _origin(system: System, step: Step, earlier: Cloud, here: Array, chosen: Array) -> _Origin:
    """The origin of each path in `here`, if it came from its `chosen` particle."""
    transition = system.transition
    pending = earlier.pending._replace(rounding=None)

    def one(x: Array, to: Array) -> tuple[Gaussian, Array]:
        if can_defer(system):
            return condition_on(pending._replace(mean=x), transition.tangent(x, step.move), to)
        return pending._replace(mean=x), transition.log_prob(to, x, step.move)

    # The paths differ in their means alone.
    axes = Gaussian(0, None, None)  # type: ignore[arg-type]
    return _Origin(*jax.vmap(one, out_axes=(axes, 0))(earlier.particles.T[chosen], here))


def _by_weight(key: Array, log_weights: Array, shape: tuple[int, ...]) -> Array:
    """Independent draws of particles' numbers."""
    return jax.random.choice(key, len(log_weights), shape, p=jnp.exp(log_weights)).astype(jnp.int32)


def _reconsider(
    key: Array, proposals: int, chosen: Array, earlier: Cloud, origin: Callable[[Array], _Origin], moves: Array
) -> Array:
    """Metropolis–Hastings steps over which particle each path came from."""

    def propose(carry: tuple[Array, Array], drawn: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        current, current_score = carry
        proposal, coin = drawn
        score = origin(proposal).log_density
        # Proposals are drawn by the filter's weights, which therefore cancel from the ratio.
        accept = moves & (jnp.log(coin) < score - current_score)
        return (jnp.where(accept, proposal, current), jnp.where(accept, score, current_score)), None

    keys = jax.random.split(key)
    shape = (proposals, len(chosen))
    draws = (_by_weight(keys[0], earlier.log_weights, shape), jax.random.uniform(keys[1], shape))
    (chosen, _), _ = lax.scan(propose, (chosen, origin(chosen).log_density), draws)
    return chosen
