"""A path as a function of standard normal noise: the start's, then each move's, then each event's."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import psd_factor
from dynx.gaussian.linearization import Rule
from dynx.models.distributions import size_of
from dynx.models.factored_normal import FactoredNormal, PointMass
from dynx.models.placement import Evidence, Pinned, Reading, noise_width, place
from dynx.runtime.loops import select, take
from dynx.system.evidence import evidence_of
from dynx.system.kernel import Kernel
from dynx.system.series import NUDGE, Inputs, Series, Step
from dynx.system.simulated import Simulated
from dynx.system.system import System
from dynx.system.transition import Transition, Wrapper
from dynx.system.transitions.jumping import Jumping

# A gap below this share of the largest time is a traced event's nudge, and no real move.
_LONGEST_NUDGE = 4 * NUDGE


class NoiseLayout(NamedTuple):
    """How many numbers of noise each part of the start takes, each law of a step and an event; and for how many."""

    start: tuple[int, ...]
    step: tuple[int, ...]
    event: int
    moves: int
    events: int

    @classmethod
    def of(cls, system: System, moves: int, events: int, *, has_start: bool, is_ode: bool) -> "NoiseLayout":
        """Read the system's classes and shapes. A solver's step is Gaussian in the whole state, unless `is_ode`."""
        is_pinned = system.observation.is_exact
        start = [noise_width(law, is_pinned=is_pinned) for law in system.initial.abstract]
        laws = step_laws(system.transition)
        step = [noise_width(law, is_pinned=is_pinned and law is laws[-1]) for law in laws]
        jump = jump_law(system.transition)
        return cls(
            start=tuple(start) if has_start else (),
            step=tuple(step) if laws else (0 if is_ode else system.size,),
            event=0 if jump is None else noise_width(jump),
            moves=moves,
            events=events,
        )

    @property
    def size(self) -> int:
        """The length of one series' noise."""
        return sum(self.start) + self.moves * sum(self.step) + self.events * self.event

    def of_events(self, noise: Array) -> Array:
        """The events' part of `noise`, `(events, event)`."""
        return noise[self.size - self.events * self.event :].reshape(self.events, self.event)


def step_laws(transition: Transition) -> list[dist.Distribution]:
    """The classes and shapes of the laws that a step draws from, the next state's last. A solver has none."""
    motion = transition.motion
    if isinstance(motion, Simulated):
        return motion.function.abstract
    return [motion.function.abstract] if isinstance(motion, Kernel) else []


def jump_law(transition: Transition) -> dist.Distribution | None:
    """The class and shapes of the law after an event, if that is random."""
    if isinstance(transition, Jumping) and transition.jump is not None and transition.has_random_jumps:
        return transition.jump.function.abstract
    return None


def _pieces(noise: Array, widths: Sequence[int]) -> list[Array]:
    return [noise[..., start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(widths)])]


class _DrivenStep(Wrapper):
    """`inner`, whose draw is the one that `noises` stand for. The draw's score is its log weight."""

    noises: list[Array]
    evidence: Evidence

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        return self.inner.linearize(rule, belief, inputs)

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        def pick(number: int, law: dist.Distribution) -> tuple[Array, Array]:
            return place(law, self.noises[number], self.evidence if number == len(self.noises) - 1 else None)

        if isinstance(self.inner, Simulated):
            return self.inner.walk(pick, x, inputs)
        law = self.inner.law(x, inputs)
        if isinstance(self.inner, Kernel):
            return pick(0, law)
        if not len(self.noises[0]):
            return pick(0, PointMass.of(Gaussian.point(law.mean)))
        # A solver's own factor has no derivative.
        return pick(0, FactoredNormal(law.mean, law.covariance_matrix, psd_factor(law.covariance_matrix)))


class _DrivenJump(Wrapper):
    """The same for the law after an event, whose `width` numbers of noise follow the event's values."""

    width: int

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        assert inputs.u is not None
        return place(self.inner.law(x, inputs._replace(u=inputs.u[: -self.width])), inputs.u[-self.width :])


def _start(system: System, step: Step, noises: list[Array]) -> tuple[Array, Array]:
    """The state in the first row, and its log weight. The data lead the first part of it, the user's."""
    laws = system.initial_laws(step)
    evidence = evidence_of(system, step)
    size = size_of(laws[0])
    rest, weight = jnp.zeros(0), jnp.zeros(())
    for law, noise in zip(laws[1:], noises[1:], strict=True):
        part, term = place(law, noise)
        rest, weight = jnp.concatenate([rest, part]), weight + term
    if isinstance(evidence, Pinned):
        evidence = Pinned(evidence.value[:size], evidence.seen[:size])
    elif isinstance(evidence, Reading):
        of_whole = evidence.about

        def about(centre: Array) -> tuple[Array, Array]:
            slope, error = of_whole(jnp.concatenate([centre, rest]))
            return slope[:, :size], error

        evidence = evidence._replace(about=about)
    own, term = place(laws[0], noises[0], evidence)
    return jnp.concatenate([own, rest]), weight + term


class DrivenPath(NamedTuple):
    """For each row: the state, the log weight of its noise, and the log density of its data given the state."""

    states: Array
    weights: Array
    data_terms: Array


def _noise_by_row(series: Series, noise: Array) -> Array:
    """The k-th move takes the k-th row of `noise`, so that it means the same whether or not the times are traced."""
    if series.regular:
        return jnp.pad(noise[: series.length - 1], [(1, 0), (0, 0)])
    rows = series.rows
    is_nudge = (rows.move.dt < _LONGEST_NUDGE * jnp.abs(rows.here.t).max()) & ~rows.seen.any(1)[series.data_rows()]
    return jnp.pad(noise, [(1, 0), (0, 0)])[jnp.cumsum(rows.takes_time & ~is_nudge)]


def driven_path(system: System, series: Series, layout: NoiseLayout, noise: Array) -> DrivenPath:
    """The path that `noise` stands for. In `series`, each event's values must be followed by its noise."""
    *start_noises, rest = _pieces(noise, [*layout.start, layout.moves * sum(layout.step)])
    data_rows = None if series.regular else series.data_rows()
    if series.previous is None:
        start, start_weight = _start(system, series.at(0 if data_rows is None else data_rows[0]), start_noises)
    else:
        start, start_weight = series.previous, jnp.zeros(())
    jumping = system.transition
    if layout.event:
        assert isinstance(jumping, Jumping) and jumping.jump
        jumping = jumping.replace(jump=_DrivenJump(jumping.jump, layout.event))

    def row(x: Array, step: Step, noise: Array, data: Step | None) -> tuple[Array, DrivenPath]:
        evidence = evidence_of(system, step if data is None else series.fill(data))
        transition = jumping.with_motion(lambda motion: _DrivenStep(motion, _pieces(noise, layout.step), evidence))
        moved = transition.scored_draw(step.key, x, transition.inputs_of(step))
        x, weight = select(step.moves, moved, (x, jnp.zeros(())))
        if system.observation.is_exact:
            # Only a row that does not move can differ from its data.
            term = jnp.where((step.seen & (x[: system.state_dim] != step.y)).any(), -jnp.inf, 0.0)
        else:
            term = system.observation.log_prob(step.y, x, step.here, step.seen)
        return x, DrivenPath(x, weight, jnp.where(jnp.isnan(x).any(), jnp.nan, term))

    by_row = _noise_by_row(series, rest.reshape(layout.moves, sum(layout.step)))
    path = series.scan(row, start, by_row, None if data_rows is None else take(series.rows, data_rows))[1]
    weights = path.weights.at[0].add(start_weight)
    return path._replace(weights=weights if data_rows is None else jnp.zeros_like(weights).at[data_rows].add(weights))
