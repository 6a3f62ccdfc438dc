"""The point-mass filter: the state's law as masses on a grid that is placed anew in each row.

A rougher grid runs beside it, with fewer points, shorter tails and longer steps. Where their likelihoods part, the
filter gives NaN and not a number.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dynx.checks import check_count, check_storage
from dynx.filters.discrete.chain import log_normalize
from dynx.filters.grid import motion, spreading
from dynx.filters.grid.domain import fills_a_box
from dynx.filters.grid.masses import Masses, floored
from dynx.filters.grid.placement import LOG_ZERO
from dynx.filters.grid.smoother import GridPosterior
from dynx.filters.grid.spreading import Data, Resolution
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig, refuse_special_states
from dynx.gaussian.algebra import Gaussian
from dynx.models.factored_normal import FactoredNormal, PointMass
from dynx.system.kernel import Kernel
from dynx.system.series import Series, Step
from dynx.system.system import System
from dynx.system.transitions.equations import field_of, has_sudden_times

MOST_STATES = 2
# By the number of states: the points along an axis, and how far below its highest a log density is followed.
_POINTS = {1: 128, 2: 40}
_DEPTH = {1: 40.0, 2: 20.0}
# An SDE's step, in time constants. Both it and the depth are for the default points, and improve with more.
_STEP = {1: 0.13, 2: 0.2}
# Fewer points than this cannot follow even one peak into both tails.
_FEWEST_POINTS = 16
# The rough grid has this share of the points and of the depth, and steps that are this many times as long.
_ROUGH = 0.75
_ROUGH_STEP = 1.5
# Their log-likelihoods may differ by this much, and by this much more for each row with data. Errors fall at least
# as the square of the spacing, so the fine grid's is then about as large at most.
_TOLERANCE = 0.1
_TOLERANCE_PER_ROW = 0.006
_SLOWEST_PACE = 0.2


class Grids(NamedTuple):
    """The filter's masses and those that check them, with how far their log-likelihoods have parted, and may."""

    fine: Masses
    rough: Masses
    difference: Array
    allowed: Array

    @property
    def pace(self) -> Array:
        """The share of their usual length that an SDE's next steps have. It falls as the difference grows."""
        return jnp.maximum(1 - jnp.nan_to_num(abs(self.difference)) / self.allowed, _SLOWEST_PACE)


def obstacle(system: System) -> str | None:
    """What keeps a grid from serving a model, if anything does."""
    transition = system.transition
    step = transition.motion
    if system.size > MOST_STATES:
        return f"more than two states{', counting those of its forces' if system.forces else ''}"
    if transition.has_random_jumps:
        return "a random jump"
    if any(isinstance(part.function.abstract, PointMass) for part in system.observation.parts):
        return "a sensor that has no noise"
    if not all(map(fills_a_box, system.initial.abstract)):
        return "a start whose entries are bound together"
    if has_sudden_times(step):
        return "triggers, or switches in time"
    if field := field_of(step):
        return "algebraic equations" if field.consistent else None
    if not (isinstance(step, Kernel) and step.has_density):
        return "a step that has no density"
    return None if fills_a_box(step.function.abstract) else "a step whose entries are bound together"


class GridConfig(FilterConfig[Grids]):
    """A point-mass filter and smoother for one or two states: real, positive, bounded or whole numbers.

    It takes any start, step and sensors that have densities, and SDEs. It places its own points in each row, and
    checks its likelihood against a rougher grid's. If they differ, it raises an error, or gives `-inf` under `jit`.

    Args:
        n_points: The number of points along each state, at least 16. By default it is 128 for one state and 40
            for two. More also reach further into the tails, and take shorter steps of an SDE.

    Examples:
        >>> model = dsx.DynamicalModel(
        ...     dist.Poisson(20.0),
        ...     lambda x, u, t, t_next: dist.Poisson(4 + 0.8 * x),
        ...     lambda x, u, t: dist.Binomial(x, 0.7),
        ... )
        >>> with dsx.Filter(dsx.GridConfig()):
        ...     result = dsx.condition(model, obs_times=[0, 1], obs_values=[12, 17])
        >>> result.method, round(float(result.log_likelihood), 2)
        ('GridConfig', -5.27)
    """

    n_points: int | None = None

    def __post_init__(self) -> None:
        if self.n_points is not None:
            check_count("n_points", self.n_points, least=_FEWEST_POINTS)

    def prepare(self, system: System) -> FilterConfig:
        refuse_special_states(self, system)
        if cause := obstacle(system):
            raise ValueError(
                f"GridConfig cannot serve a model with {cause}. Use LatentPath(), or PFConfig() with PMMH."
            )
        count = self.resolutions(system)[0].points
        check_storage(f"n_points={count:,}", count ** (2 * system.size))
        return self

    def resolutions(self, system: System) -> tuple[Resolution, Resolution]:
        """The fine grid's and the rough one's."""
        usual = _POINTS[system.size]
        count = int(self.n_points or usual)
        fine = Resolution(count, _DEPTH[system.size] * (count / usual) ** 0.5, _STEP[system.size] * usual / count)
        return fine, Resolution(round(_ROUGH * count), _ROUGH * fine.depth, fine.step * _ROUGH_STEP)

    def init(self, system: System, step: Step) -> Grids:
        """Like `predict`, it lays the points where the row's data will leave the state."""

        def start(system: System, step: Step, resolution: Resolution) -> Masses:
            spread = spreading.independent(system.initial_laws(step))
            return spread.on(spread.axes(Data.of(system, step), resolution))

        fine, rough = self.resolutions(system)
        checking = start(*lax.stop_gradient((system, step)), rough)
        return Grids(start(system, step, fine), checking, jnp.zeros(()), jnp.asarray(_TOLERANCE))

    def start(self, system: System, series: Series) -> Grids:
        state = super().start(system, series)
        return state._replace(allowed=state.allowed + _TOLERANCE_PER_ROW * series.rows.seen.any(1).sum())

    def holding(self, system: System, law: Gaussian) -> Grids:
        """The state that stands for a Gaussian filter's."""
        spread = spreading.independent([FactoredNormal.of(law)])
        nothing = Data(lambda states: jnp.zeros(len(states)), jnp.zeros(0))
        fine, rough = (spread.on(spread.axes(nothing, resolution)) for resolution in self.resolutions(system))
        return Grids(fine, rough, jnp.zeros(()), jnp.asarray(_TOLERANCE))

    def predict(self, system: System, state: Grids, step: Step) -> Grids:
        """The masses are the prediction's, but only where the row's data will leave any."""

        def moved(system: System, masses: Masses, step: Step, resolution: Resolution) -> Masses:
            return lax.cond(
                step.takes_time,
                lambda: motion.moved(system.transition, masses, step.move, Data.of(system, step), resolution),
                lambda: motion.jumped(system.transition, masses, step.move),
            )

        fine, rough = (resolution.at_pace(lax.stop_gradient(state.pace)) for resolution in self.resolutions(system))
        checking = moved(*lax.stop_gradient((system, state.rough, step)), rough)
        return state._replace(fine=moved(system, state.fine, step, fine), rough=checking)

    def update(self, system: System, state: Grids, step: Step) -> tuple[Grids, Array]:
        def weighed(system: System, masses: Masses, step: Step) -> tuple[Masses, Array]:
            log_densities = Data.of(system, step).log_density(masses.states)
            log_masses, total = log_normalize(masses.log_masses.reshape(-1) + log_densities)
            total = jnp.where(total > LOG_ZERO / 2, total, jnp.nan)
            return masses._replace(log_masses=floored(log_masses).reshape(masses.log_masses.shape)), total

        fine, log_density = weighed(system, state.fine, step)
        rough, checking = weighed(*lax.stop_gradient((system, state.rough, step)))
        difference = state.difference + lax.stop_gradient(log_density - checking)
        difference = jnp.where(abs(difference) <= state.allowed, difference, jnp.nan)
        log_density = jnp.where(step.seen.any(), log_density, 0.0)
        return Grids(fine, rough, difference, state.allowed), jnp.where(jnp.isnan(difference), jnp.nan, log_density)

    def marginal(self, system: System, state: Grids) -> Mixture:
        return _checked(state).mixture()

    def filtered(self, system: System, series: Series, before_update: bool = False) -> Mixture:
        if not before_update:
            return super().filtered(system, series)

        # A prediction needs points of its own, placed with no regard to the data.
        def blind(step: Step) -> Step:
            return step._replace(seen=jnp.zeros(step.y.shape, bool))

        def row(states: tuple[Grids, Grids], step: Step) -> tuple[tuple[Grids, Grids], Mixture]:
            predicted = self.row(system, states[1], blind(step), lambda *_: None)[0]
            updated = self.row(system, states[0], step, lambda *_: None)[0]
            return (updated, updated), self.marginal(system, predicted)

        unplaced = self.init(system, blind(series.at(0))) if series.previous is None else series.previous
        return series.scan(row, (self.start(system, series), unplaced))[1]

    def forward_pass(self, system: System, series: Series) -> tuple[Masses, Array]:
        """Each row's filtered masses, and the pace that the next row's steps had."""
        return self.run(system, series, lambda predicted, updated, _: (_checked(updated), updated.pace))[1]

    def smooth(self, system: System, series: Series) -> GridPosterior:
        return GridPosterior(system, series, *self.forward_pass(system, series), self.resolutions(system)[0])

    def most_probable_path(self, system: System, series: Series) -> Array:
        if not system.transition.has_density:
            raise ValueError("GridConfig gives a most probable path only if each move is one step. Use result.sample.")
        return self.smooth(system, series).mode()

    def explain_failure(self, system: System, when: str) -> str:
        count = self.resolutions(system)[0].points
        return (
            f"A grid of {count} points a state cannot resolve this model{when}: the state's law is too narrow or too "
            f"rough for it, or the data lie too far out in its tails. Use GridConfig(n_points={2 * count}), "
            "LatentPath(), or PFConfig() with PMMH."
        )


def _checked(state: Grids) -> Masses:
    return state.fine._replace(log_masses=jnp.where(jnp.isnan(state.difference), jnp.nan, state.fine.log_masses))
