"""A Gaussian filter that tests whether one Gaussian is enough for a series, and else gives way to a grid."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Tree
from dynx.filters.gaussian.filter import GaussianFilter
from dynx.filters.gaussian.misfit import is_oscillator, misfit
from dynx.filters.grid.config import GridConfig, Grids
from dynx.filters.grid.in_reserve import in_reserve
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig, Keep, Kept
from dynx.gaussian.algebra import Gaussian
from dynx.runtime.finite_gradient import without_nan_gradient
from dynx.runtime.loops import anywhere, or_else
from dynx.runtime.whole_gradient import value_and_gradient, with_whole_gradient
from dynx.system.series import Series, Step
from dynx.system.system import System

# The misfit that a series may have, and this much more for each row. An error of the log-likelihood has about twice
# the misfit for its variance, so this keeps it well within one for each hundred rows.
_MOST_MISFIT = 0.01
_MOST_MISFIT_PER_ROW = 5e-4
# Of 30 random oscillators, those with up to 1.2 for each row were right, and one with 6.6 was not.
_GROSS_MISFIT_PER_ROW = 3.0
# That is read in about this many rows, which keeps its cost out of sight.
_SAMPLED_ROWS = 32


class Ends(NamedTuple):
    """The last state in the form that each filter goes on from, and whether the Gaussian one may."""

    gaussian: Gaussian
    grids: Grids
    is_enough: Array


def state_for(config: FilterConfig | None, previous: object) -> object:
    """What `config` goes on from, if the filter that ended an earlier result had two states."""
    if not isinstance(previous, Ends) or isinstance(config, GivingWay):
        return previous
    return previous.grids if isinstance(config, GridConfig) else previous.gaussian


class GivingWay(FilterConfig[Gaussian]):
    """Row by row it is `gaussian`. The likelihood and `either` are a grid's for any series that it does not fit."""

    gaussian: GaussianFilter

    @property
    def may_give_way(self) -> bool:
        return True

    def prepare(self, system: System) -> FilterConfig:
        self.gaussian.prepare(system)
        return self

    def start(self, system: System, series: Series) -> Gaussian:
        return self.gaussian.start(system, self._for_gaussian(series))

    def row(self, system: System, state: Gaussian, step: Step, keep: Keep[Gaussian, Kept]) -> tuple[Gaussian, Kept]:
        return self.gaussian.row(system, state, step, keep)

    def marginal(self, system: System, state: Gaussian) -> Mixture:
        return self.gaussian.marginal(system, state)

    def _tested(self, system: System, series: Series) -> tuple[Gaussian, Array, Array]:
        """The last Gaussian, each row's log density, and whether to trust them."""

        def row(state: Gaussian, step: Step, weight: Array | None) -> tuple[Gaussian, tuple[Array, Array]]:
            updated, (predicted, term) = self.row(system, state, step, lambda predicted, _, term: (predicted, term))
            own = functools.partial(misfit, *lax.stop_gradient((system, step, state, predicted, updated, term)))
            return updated, (term, own() if weight is None else weight * lax.cond(weight > 0, own, lambda: 0.0))

        weights = _sampled_rows(series) if is_oscillator(system) else None
        last, kept = series.scan(row, self.start(system, series), weights)
        terms, misfits = kept
        per_row = _GROSS_MISFIT_PER_ROW if is_oscillator(system) else _MOST_MISFIT_PER_ROW
        is_enough = (misfits.sum() <= _MOST_MISFIT + per_row * series.length) & jnp.isfinite(terms).all()
        return last, terms, is_enough & (series.previous.is_enough if isinstance(series.previous, Ends) else True)

    def gives_way(self, system: System, series: Series) -> Array:
        """Whether the grid serves this series."""
        return ~self._tested(*lax.stop_gradient((system, series)))[2]

    def _for_gaussian(self, series: Series) -> Series:
        return series.replace(previous=state_for(self.gaussian, series.previous))

    def either(self, system: System, series: Series, work: Callable[[FilterConfig, Series], Tree]) -> Tree:
        grid = in_reserve(system, series)
        by_grid = jax.checkpoint(lambda: work(grid, _for_grid(grid, system, series)))
        needs_grid = anywhere(self.gives_way(system, series))
        return lax.cond(needs_grid, by_grid, lambda: work(self.gaussian, self._for_gaussian(series)))

    def _terms_if_enough(self, system: System, series: Series) -> Array:
        # Gaussians that went wrong may have a NaN gradient even where their result is not used.
        _, terms, is_enough = self._tested(*without_nan_gradient((system, series)))
        return jnp.where(is_enough, terms, jnp.nan)

    def log_likelihoods(self, system: System, series: Series) -> Array:
        grid = in_reserve(system, series)
        return or_else(
            self._terms_if_enough(system, series), lambda: grid.log_likelihoods(system, _for_grid(grid, system, series))
        )

    def log_likelihood(self, system: System, series: Series) -> Array:
        # With the branch between them, the forward and backward passes would be two calls with a tape to hand over.
        both = functools.partial(value_and_gradient, _total_if_enough)
        total = with_whole_gradient(_total_if_enough, both, (self, system, series))
        grid = in_reserve(system, series)

        def by_grid() -> Array:
            return grid.log_likelihood(system, _for_grid(grid, system, series))

        # A deferred grid keeps nothing but its gradient, so it needs no checkpoint.
        careful = jax.checkpoint(by_grid) if type(grid) is GridConfig else by_grid
        return lax.cond(anywhere(jnp.isnan(total)), careful, lambda: total)

    def most_probable_path(self, system: System, series: Series) -> Array:
        if not system.transition.has_density:
            return self.gaussian.most_probable_path(system, self._for_gaussian(series))
        return self.either(system, series, lambda own, series: own.most_probable_path(system, series))

    def last_state(self, system: System, series: Series) -> Ends:  # type: ignore[override]
        last, _, is_enough = self._tested(system, series)
        grid = in_reserve(system, series)
        grids = lax.cond(
            is_enough,
            lambda: grid.holding(system, last),
            lambda: grid.last_state(system, _for_grid(grid, system, series)),
        )
        return Ends(last, grids, is_enough)

    def explain_failure(self, system: System, when: str) -> str:
        return f"One Gaussian is not enough for these data. {GridConfig().explain_failure(system, when)}"


def _total_if_enough(given: tuple[GivingWay, System, Series]) -> Array:
    _, terms, is_enough = GivingWay._tested(*given)
    return jnp.where(is_enough, terms.sum(), jnp.nan)


def _sampled_rows(series: Series) -> Array:
    """How many rows each one's misfit stands for. A gross misfit shows in a sample, unless it is a long gap's."""
    stride = max(series.length // _SAMPLED_ROWS, 1)
    gaps = lax.stop_gradient(jnp.where(series.rows.moves, series.rows.move.dt, 0.0))
    is_long = gaps * series.rows.moves.sum() > 2 * gaps.sum()
    return jnp.where(is_long, 1.0, stride * (jnp.arange(series.length) % stride == stride - 1))


def _for_grid(grid: GridConfig, system: System, series: Series) -> Series:
    previous = series.previous
    return series.replace(
        previous=grid.holding(system, previous) if isinstance(previous, Gaussian) else state_for(grid, previous)
    )
