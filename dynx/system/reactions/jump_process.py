"""The jump process over a gap, as a transition.

The gap is cut where a rate switches in time. Latent forces are drawn exactly at the ends of short stretches, and run
straight between them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.aliases import Real
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.linear_sde import fastest_rate
from dynx.gaussian.linearization import Rule
from dynx.models.distributions import draw
from dynx.ode.course import Course, Segment
from dynx.ode.held_evolution import with_modes
from dynx.ode.switches import Switches
from dynx.runtime.adaptive import adaptive_loop
from dynx.runtime.loops import select
from dynx.system.reactions.events import Path, Stretch, through_events
from dynx.system.reactions.leaps import through_leaps
from dynx.system.reactions.network import Network, is_count, later_forces
from dynx.system.series import Inputs
from dynx.system.transition import Transition
from dynx.system.transitions.carriers import repeat
from dynx.system.transitions.field import TIME
from dynx.system.transitions.piecewise import span_of

# Rates that depend on t are read in at least this many windows in a gap, and others in that many leaps.
_FEWEST_WINDOWS = 48
_FEWEST_LEAPS = 4
# A force is drawn at least this many times in a gap, and that many in its fastest time constant.
_FEWEST_FORCE_DRAWS = 8
_DRAWS_IN_TIME_CONSTANT = 10
_MOST_FORCE_DRAWS = 100_000
# Where leaps are allowed, they take over at a rate that would give a gap more events than this.
_EVENTS_BEFORE_LEAPING = 500
# To tell why a draw failed, it is made again up to this many times.
_MOST_TRIES = 1000


class _Walk(NamedTuple):
    """A draw so far, which has reached the time `t`. If it has `failed`, it stays where it did."""

    y: Array
    t: Array
    score: Array
    steps: Array
    stretches: Array
    failed: Array


class JumpProcess(Transition):
    """Draws of the counts, joined with the forces' hidden states.

    Attributes:
        switches: Those of the mean equation, if any is in time alone.
        most_events: A draw fails if its gap has more.
        leaps: Whether to leap where events are dense, which is not exact and has no gradient.
        keeps_integers: Whether to report the states as integers.
    """

    network: Network
    switches: Switches | None
    most_events: Array
    leaps: bool = False
    keeps_integers: bool = False

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def has_moments(self) -> bool:
        return False

    @property
    def cuts_gaps(self) -> bool:
        return True

    @property
    def law_name(self) -> str:
        return "a jump process"

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        raise ValueError("There is no mean and covariance for a jump process. Use Filter() with no config.")

    def _stretch(self, walk: _Walk, dt: Real, key: Array, inputs: Inputs) -> _Walk:
        """The walk `dt` later, if the forces may run straight for that long."""
        network = self.network
        x, z = walk.y[: network.size], walk.y[network.size :]
        force_key, event_key = jax.random.split(jax.random.fold_in(key, walk.stretches.astype(jnp.uint32)))
        later = z if network.forces is None else draw(later_forces(network.forces, z, dt), force_key)
        windows = _FEWEST_WINDOWS if network.rates.uses(TIME) else _FEWEST_LEAPS
        widest = lax.stop_gradient(jnp.minimum(inputs.dt / (windows * dt), 1.0))
        fastest = _EVENTS_BEFORE_LEAPING / inputs.dt if self.leaps else None
        stretch = Stretch(network, inputs.u, walk.t, dt, jnp.stack([z, later]), widest, self.most_events, fastest)
        path = lax.stop_gradient(Path(x, jnp.zeros(()), widest, walk.steps, walk.failed))
        path, score = through_events(stretch, path, event_key)
        if self.leaps:
            path = through_leaps(stretch, path, event_key)
        y, _, t = select(
            path.failed > 0, stretch.point(path.x, path.at), (jnp.append(path.x, later), inputs.u, walk.t + dt)
        )
        return select(
            walk.failed > 0, walk, _Walk(y, t, walk.score + score, path.steps, walk.stretches + 1, path.failed)
        )

    def _smooth(self, walk: _Walk, dt: Real, key: Array, inputs: Inputs) -> _Walk:
        """The walk `dt` later, if no rate switches before then."""
        if (forces := self.network.forces) is None:
            return self._stretch(walk, dt, key, inputs)
        density = jnp.fmax(_FEWEST_FORCE_DRAWS / inputs.dt, _DRAWS_IN_TIME_CONSTANT * fastest_rate(forces.drift))
        count = lax.stop_gradient(jnp.clip(jnp.ceil(density * dt), 1, _MOST_FORCE_DRAWS))
        return repeat(lambda walk, _: self._stretch(walk, dt / count, key, inputs), walk, count)

    def _walk(self, key: Array, y: Array, inputs: Inputs) -> _Walk:
        size, zero = self.network.size, jnp.zeros(())
        failed = 1.0 * ~is_count(y[:size]).all()
        start = _Walk(jnp.append(y[:size].round(), y[size:]), zero + inputs.t, zero, zero, zero, failed)
        if (switches := self.switches) is None:
            return self._smooth(start, inputs.dt, key, inputs)
        # Switches in time are the same for every state, so all particles share the search.
        span, anywhere = span_of(inputs), jnp.ones(len(y))

        def plan(course: Course, _: _Walk) -> tuple[Course, Segment, Array]:
            course, segment = course.next_in_time(switches, span, anywhere)
            return course, segment, segment.end > segment.start

        def advance(walk: _Walk, segment: Segment) -> _Walk:
            end, u = span.time(segment.end), with_modes(inputs.u, segment.modes)
            # The delay is zero, and gives the score its derivative in the time of the switch.
            delay = switches.delay(anywhere, u, end, segment.crossing.switch, lambda y, u, t: jnp.zeros_like(y))
            return self._smooth(
                walk, jnp.maximum(end + segment.crosses * delay - walk.t, span.resolution * inputs.dt), key, inputs
            )

        course, walk = adaptive_loop(
            lambda now: now.running, plan, advance, Course.start(switches, span, anywhere), start
        )
        return walk._replace(failed=jnp.maximum(walk.failed, course.failed))

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        walk = self._walk(key, x, inputs)
        # A filter would drop one undefined particle, and so fit another model. With NaN for its weight it fails.
        return jnp.where(walk.failed > 0, jnp.nan, walk.y), jnp.where(walk.failed > 0, jnp.nan, walk.score)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        return self.scored_draw(key, x, inputs)[0]

    def _failed_walk(self, y: Array, inputs: Inputs) -> _Walk:
        """The first of several draws that fails, or else the last. Together they take about `most_events`."""

        def goes_on(state: tuple[Array, Array, _Walk]) -> Array:
            tries, steps, walk = state
            return (walk.failed == 0) & (tries < _MOST_TRIES) & (steps < _MOST_TRIES**0.5 * self.most_events)

        def again(state: tuple[Array, Array, _Walk]) -> tuple[Array, Array, _Walk]:
            walk = self._walk(jax.random.key(state[0]), y, inputs)
            return state[0] + 1, state[1] + walk.steps, walk

        zero = jnp.zeros(())
        return lax.while_loop(goes_on, again, (jnp.asarray(0), zero, _Walk(y, zero, zero, zero, zero, zero)))[2]

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        network = self.network
        if failure := network.explain_counts(x, inputs.t):
            return failure
        walk = jax.jit(JumpProcess._failed_walk)(self, x, inputs)
        if not walk.failed:
            return None
        gap = f"between t = {float(inputs.t):g} and {float(inputs.t_next):g}"
        if walk.steps > self.most_events:
            return (
                f"The jump process has more than {int(self.most_events):,} events {gap}, which is the limit for this "
                "many paths. Unless a count grows without bound, use Discretizer(euler_multinomial, max_step=...), "
                "or Filter() for the linear noise approximation."
            )
        at = (walk.y, inputs.u, walk.t)
        cause = network.explain_rates(*at) or network.explain_shortage(*at)
        return cause or f"A rate switches too often to follow {gap}. Smooth the switch."
