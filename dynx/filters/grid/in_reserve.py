"""The grid that a Gaussian filter gives way to. Most series never need it, so it is compiled only when one does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dynx.aliases import Tree
from dynx.filters.grid import motion
from dynx.filters.grid.config import GridConfig, Grids
from dynx.filters.grid.masses import Masses
from dynx.filters.grid.smoother import GridPosterior
from dynx.filters.posterior import Joint, Mixture
from dynx.gaussian.algebra import Gaussian
from dynx.models.distributions import log_prob_terms
from dynx.models.sensor_laws import joined
from dynx.native.call import takes_all
from dynx.native.deferred import deferred
from dynx.runtime.double_call import own_settings
from dynx.runtime.whole_gradient import value_and_gradient, with_whole_gradient
from dynx.staging.leaves import partition
from dynx.system.series import Series
from dynx.system.system import System


@dataclass(frozen=True)
class _Traced(Generic[Tree]):
    """`function`, with these settings after its arrays, under dynx's own JAX settings."""

    function: Callable[..., Tree]
    settings: tuple[object, ...]

    def __call__(self, *args: object) -> Tree:
        with own_settings():
            return self.function(*args, *self.settings)


def _later(function: Callable[..., Tree], like: Tree, *args: object, settings: tuple[object, ...] = ()) -> Tree:
    return deferred(_Traced(function, settings), like, *args)


def _real(*shape: int) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.float64)  # type: ignore[return-value]


def in_reserve(system: System, series: Series) -> GridConfig:
    """The default grid; deferred if the back end takes all of the model's functions, as a grid uses them."""

    def total(x: Array) -> Array:
        step = series.at(0)
        start = log_prob_terms(joined(system.initial_laws(step)), x)
        sensors = system.observation.log_prob(step.y, x, step.here, step.seen)
        return start.sum() + sensors + sum(map(jnp.sum, motion.at_a_point(system.transition, x, step.move)))

    def probe(x: Array) -> tuple[object, Array]:
        return jax.value_and_grad(total)(x), jax.random.uniform(series.key)

    return _Deferred() if takes_all(jax.make_jaxpr(probe)(_real(system.size))) else GridConfig()


class _Deferred(GridConfig):
    """Each pass over a series is `GridConfig`'s, and only the shapes of its results are given here."""

    def _masses(self, system: System, *rows: int) -> list[Masses]:
        shapes = [(*rows, *[own.points] * system.size) for own in self.resolutions(system)]
        return [Masses(_real(*shape, system.size), _real(*shape)) for shape in shapes]

    def _grids(self, system: System) -> Grids:
        fine, rough = self._masses(system)
        return Grids(fine, rough, _real(), _real())

    def _mixtures(self, system: System, series: Series) -> Mixture:
        count = self.resolutions(system)[0].points ** system.size
        return Mixture(_real(series.length, count), _real(series.length, count, system.size))

    def holding(self, system: System, law: Gaussian) -> Grids:
        return _later(GridConfig.holding, self._grids(system), GridConfig(), system, law)

    def last_state(self, system: System, series: Series) -> Grids:
        return _later(GridConfig.last_state, self._grids(system), GridConfig(), system, series)

    def log_likelihoods(self, system: System, series: Series) -> Array:
        return _later(GridConfig.log_likelihoods, _real(series.length), GridConfig(), system, series)

    def log_likelihood(self, system: System, series: Series) -> Array:
        return with_whole_gradient(_later_value, _later_both, (system, series))

    def filtered(self, system: System, series: Series, before_update: bool = False) -> Mixture:
        like = self._mixtures(system, series)
        return _later(GridConfig.filtered, like, GridConfig(), system, series, settings=(before_update,))

    def smooth(self, system: System, series: Series) -> "_DeferredPosterior":  # type: ignore[override]
        like = self._masses(system, series.length)[0], _real(series.length)
        filtered, paces = _later(GridConfig.forward_pass, like, GridConfig(), system, series)
        posterior = GridPosterior(system, series, filtered, paces, self.resolutions(system)[0])
        return _DeferredPosterior(posterior, self._mixtures(system, series))


class _DeferredPosterior(NamedTuple):
    posterior: GridPosterior
    mixtures: Mixture

    def marginals(self) -> Mixture:
        return _later(GridPosterior.marginals, self.mixtures, self.posterior)

    def draw(self, key: Array) -> tuple[Array, None]:
        rows, _, size = self.mixtures.means.shape
        return _later(GridPosterior.draw, (_real(rows, size), None), self.posterior, key)

    def joint(self, i: Array, j: Array) -> Joint:
        size = 2 * self.mixtures.means.shape[-1]
        return _later(GridPosterior.joint, Joint(_real(size), _real(size, size)), self.posterior, i, j)

    def mode(self) -> Array:
        rows, _, size = self.mixtures.means.shape
        return _later(GridPosterior.mode, _real(rows, size), self.posterior)


def _value(given: tuple[System, Series]) -> Array:
    return GridConfig().log_likelihood(*given)


def _value_and_gradient(given: tuple[System, Series], chosen: tuple[bool, ...]) -> tuple[Array, list[Array]]:
    return value_and_gradient(_value, given, chosen)


def _later_value(given: tuple[System, Series]) -> Array:
    return _later(_value, _real(), given)


def _later_both(given: tuple[System, Series], chosen: tuple[bool, ...]) -> tuple[Array, list[Array]]:
    """The gradient comes from the same call as the value, so that it too is deferred."""
    return _later(_value_and_gradient, (_real(), partition(given, chosen)[0]), given, settings=(chosen,))
