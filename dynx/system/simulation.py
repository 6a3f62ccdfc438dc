"""Draw paths and observations from the model itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.runtime.loops import select, take
from dynx.system.series import Series, Step
from dynx.system.system import System


class Trajectory(NamedTuple):
    """The state and the regime, at one row or at each. The regime is zero if the model has none."""

    state: Array
    regime: Array


def _up_to_last_datum(series: Series) -> Array:
    numbers = jnp.arange(series.length)
    return numbers <= jnp.where(series.rows.seen.any(1), numbers, 0).max()


def without_forecast(series: Series, length: int | None) -> Series:
    """The first `length` rows, standing still after the last datum.

    A posterior path is drawn backwards. Drawn from this series, it does not depend on what comes after the data.
    """
    series = series.replace(rows=take(series.rows, slice(length)), regular=False)
    return series.with_rows(moves=series.rows.moves & _up_to_last_datum(series))


def draw_start(system: System, series: Series, key: Array) -> Trajectory:
    """The first row of the path with this key."""
    start_key, regime_key, _ = jax.random.split(key, 3)
    regime = jax.random.categorical(regime_key, jnp.log(system.regimes.initial_probs)) if system.regimes else 0
    return Trajectory(system.draw_initial(start_key, series.at(0)), jnp.asarray(regime, int))


def move_keys(series: Series, key: Array) -> Array:
    """A key for each row of the path with this key.

    A move's noise depends only on how many moves came before it, so two scenarios agree until their inputs differ.
    """
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.split(key, 3)[2], jnp.cumsum(series.rows.moves))


def advance(system: System, key: Array, last: Trajectory, step: Step) -> Trajectory:
    """A draw of the row's move."""
    keys = jax.random.split(key)
    regime = last.regime
    if system.regimes:
        drawn = jax.random.categorical(keys[0], jnp.log(system.regimes.matrix[regime])).astype(int)
        regime = jnp.where(step.takes_time, drawn, regime)
    return Trajectory(system.transition.draw(keys[1], last.state, step.in_regime(regime).move), regime)


def simulate_path(
    system: System, series: Series, key: Array, given: tuple[Array, Array | None] | None = None
) -> Trajectory:
    """A path through all rows. It follows `given`, a posterior draw, as far as there are data.

    Past the data it runs the model's true dynamics, not the filter's approximation of them.
    """
    numbers = jnp.arange(series.length)
    if given is None:
        first = draw_start(system, series, key)
        given = jnp.tile(first.state, (series.length, 1)), jnp.full(series.length, first.regime)
        follows = numbers == 0
    else:
        given = take(given, jnp.minimum(numbers, len(given[0]) - 1))  # it may end with the data
        follows = _up_to_last_datum(series)
    given_states, given_regimes = given
    known = Trajectory(given_states, jnp.zeros_like(numbers) if given_regimes is None else given_regimes.astype(int))

    def row(
        last: Trajectory, step: Step, key: Array, follow: Array, known: Trajectory
    ) -> tuple[Trajectory, Trajectory]:
        now = lax.cond(
            step.moves & ~follow, lambda: advance(system, key, last, step), lambda: select(follow, known, last)
        )
        return now, now

    return series.scan(row, Trajectory(known.state[0], known.regime[0]), move_keys(series, key), follows, known)[1]


def draw_observation(system: System, key: Array, number: Array | int, truth: Trajectory, step: Step) -> Array:
    """The observation of this number, in this row."""
    return system.observation.draw(jax.random.fold_in(key, number), truth.state, step.in_regime(truth.regime).here)


def simulate_observations(system: System, series: Series, key: Array, path: tuple[Array, Array], rows: Array) -> Array:
    """Observations of `path` at these rows, each with noise of its own."""

    def one(number: Array, row: Array) -> Array:
        return draw_observation(system, key, number, take(Trajectory(*path), row), series.at(row))

    return jax.vmap(one)(jnp.arange(len(rows)), rows)
