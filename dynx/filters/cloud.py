"""What the particle filter and its smoother share: weighted particles, resampling and random keys."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Real, Tree
from dynx.gaussian.algebra import Gaussian
from dynx.runtime.lanes import map_lanes
from dynx.runtime.split_mix import fold_in
from dynx.system.scores import only_derivative, scored_draw
from dynx.system.series import Step
from dynx.system.system import System

# Each seed has this many of a row's random streams, at least one for each `Purpose`.
_STREAMS_PER_SEED = 8


class Purpose(enum.IntEnum):
    """What a random key is for."""

    START = 0
    RESAMPLE = 1
    MOVE = 2
    PENDING_NOISE = 3
    BACKWARD_PROPOSALS = 4
    PATH_ENDS = 5
    BACKWARD_NOISE = 6


def row_keys(step: Step, seed: int, purpose: Purpose, count: int = 1) -> Array:
    """`count` keys that no other row, seed or purpose has."""
    return jax.random.split(jax.random.fold_in(step.key, _STREAMS_PER_SEED * seed + purpose), count)


def move_key(step: Step, seed: int) -> Array:
    """The key into which each particle folds its number, for the key of its move."""
    return fold_in(step.key, _STREAMS_PER_SEED * seed + Purpose.MOVE)


class Cloud(NamedTuple):
    """Weighted particles, `(d, N)`, each plus the Gaussian noise `pending`, which is drawn once the data are seen."""

    particles: Array
    log_weights: Array
    ancestors: Array
    pending: Gaussian


def systematic_resample(key: Array, log_weights: Array) -> Array:
    """The ancestor of each new particle, in O(N)."""
    count = len(log_weights)
    cumulative = jnp.cumsum(jnp.exp(log_weights))
    offspring_so_far = jnp.floor(count * cumulative / cumulative[-1] + jax.random.uniform(key)).astype(jnp.int32)
    return jnp.minimum(
        jnp.cumsum(jnp.zeros(count, jnp.int32).at[offspring_so_far].add(1, mode="drop")), count - 1
    ).astype(jnp.int32)


def resample_if_uneven(key: Array, values: Tree, log_weights: Array, ess_threshold: Real) -> tuple[Tree, Array, Array]:
    """The particles' `values`, `(..., N)`, their normalized log weights and their ancestors, resampled if need be."""
    count = len(log_weights)
    frozen = lax.stop_gradient(log_weights)

    def resampled() -> tuple[Tree, Array, Array]:
        ancestors = systematic_resample(key, frozen)
        chosen = jax.tree.map(lambda leaf: leaf[..., ancestors], values)
        return chosen, only_derivative(log_weights[ancestors]) - jnp.log(count), ancestors

    # The effective sample size is 1 / Σ w².
    degenerate = jnp.exp(2 * frozen).sum() * ess_threshold * count > 1
    return lax.cond(degenerate, resampled, lambda: (values, log_weights, jnp.arange(count, dtype=jnp.int32)))


def draw_start(system: System, step: Step, seed: int, count: int) -> tuple[Array, Array]:
    """Draws of the first state, `(d, N)`, and their scores."""
    laws = system.initial_laws(step)

    def one(key: Array) -> tuple[Array, Array]:
        parts, scores = zip(*map(scored_draw, laws, jax.random.split(key, len(laws))), strict=True)
        return jnp.concatenate(parts), jnp.stack(scores).sum()

    return map_lanes(one)(row_keys(step, seed, Purpose.START, count).T)


def can_defer(system: System) -> bool:
    """Whether pending noise can go through a transition and an update exactly, with no draw."""
    return system.transition.is_closed_form and system.transition.is_linear and system.observation.is_linear
