"""Draw paths and observations from the model itself."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.algorithms.series import Series, Step
from dynx.algorithms.system import System

Path = tuple[Array, Array]  # the states, and the regimes (zero if the model has none)


def simulate_path(system: System, series: Series, key: Array, given: tuple[Array, Array | None] | None = None) -> Path:
    """A path through all rows. It follows `given`, a posterior draw, as far as there are data.

    Past the data it runs the model's true dynamics, not the filter's approximation of them.
    """
    keys, numbers = jax.random.split(key, series.length + 2), jnp.arange(series.length)
    regimes = system.regimes
    if given is None:
        first = jax.random.categorical(keys[-1], jnp.log(regimes.initial_probs)) if regimes else 0
        given = (
            jnp.tile(system.draw_initial(keys[-2], series.at(0)), (series.length, 1)),
            jnp.full(series.length, first),
        )
        follows = numbers == 0
    else:
        follows = numbers <= jnp.where(series.rows.seen.any(1), numbers, 0).max()
    known = (given[0], jnp.zeros_like(numbers) if given[1] is None else given[1].astype(int))

    def row(state: Path, step: Step, key: Array, follow: Array, known: Path) -> tuple[Path, Path]:
        def move() -> Path:
            keys = jax.random.split(key)
            regime = (
                jax.random.categorical(keys[0], jnp.log(regimes.matrix[state[1]])).astype(int) if regimes else state[1]
            )
            return system.transition.draw(keys[1], state[0], step.in_regime(regime).move), regime

        return (
            lax.cond(
                step.moves & ~follow, move, lambda: jax.tree.map(lambda a, b: jnp.where(follow, a, b), known, state)
            ),
        ) * 2

    return series.scan(row, (known[0][0], known[1][0]), keys[:-2], follows, known)[1]


def simulate_observations(system: System, series: Series, key: Array, path: Path, rows: Array) -> Any:
    """Observations of `path` at these rows, each with noise of its own."""

    def one(key: Array, row: Array) -> Array:
        return system.observation.draw(key, path[0][row], series.at(row).in_regime(path[1][row]).here)

    return jax.vmap(one)(jax.random.split(key, len(rows)), rows)
