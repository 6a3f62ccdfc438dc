"""Every event of a jump process, over a stretch of time in which the rates are a known function of the counts.

This is Gillespie's (1977) direct method. Rates that vary in time are thinned, after Lewis and Shedler (1979), under a
bound for a window in which they are nearly straight.

A rate a with gamma noise fires in bursts, one for each leap of its clock that reaches a firing. Those come at the
rate log(1 + σ²a) / σ². What is left of a leap after its first firing is worth E ((1 + σ²a)^U - 1) more, for a standard
exponential E and a uniform U.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from dynx.aliases import Control, Real
from dynx.models.reactions import slowing
from dynx.staging.leaves import is_perturbed, partition
from dynx.system.reactions.network import Network, is_rate
from dynx.system.scores import only_derivative, scored_draw

# A window is read this share of the way in, and at its ends. No cycle that fits into it is in step with all three.
_INNER_NODE = (3 - 5**0.5) / 2
# The ends are read this far inside the stretch, which may begin or end where a rate switches.
_INSIDE = 1e-7
# The total rate may miss a straight line by this share of itself, or else by this many events.
_MOST_BEND = 0.05
_NEGLIGIBLE_EVENTS = 1e-6
# The bound is this share above the highest reading, and that many times the miss besides.
_MARGIN = 0.1
_MISSES_IN_MARGIN = 4
# Gauss's two nodes, which integrate the total rate for the score.
_GAUSS_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)
# A chance or a mean of zero has no log.
_NEVER = 1e-100


class Stretch(NamedTuple):
    """From `t` for `dt`, while the forces' hidden states run straight between the two rows of `forces`.

    Attributes:
        widest: The longest window, as a share of the stretch.
        most_steps: A path fails once it has taken more.
        fastest: If given, a path stops where its total rate is above this.
    """

    network: Network
    u: Control
    t: Real
    dt: Real
    forces: Array
    widest: Real
    most_steps: Real
    fastest: Real | None

    def point(self, x: Array, at: Array) -> tuple[Array, Control, Array]:
        """The arguments of the rates, the share `at` of the way through."""
        at = jnp.clip(at, _INSIDE, 1 - _INSIDE)
        z = self.forces[0] + at * (self.forces[1] - self.forces[0])
        return jnp.concatenate([x, z]) if len(z) else x, self.u, self.t + at * self.dt

    def intensities(self, x: Array, at: Array) -> Array:
        """Each reaction's events, or bursts, in the whole stretch at this rate. NaN where the rate is not valid."""
        rates = self.network.rates(*self.point(x, at))
        rates = jnp.where(is_rate(rates), rates, jnp.nan)
        return self.dt * (rates * slowing(self.network.rate_variances() * rates) if self.network.noisy else rates)


class Path(NamedTuple):
    """The counts `x`, the share `at` of the way through a stretch. One that has `failed` stays where it did.

    Attributes:
        steps: How many it has taken since its gap began.
        width: The next window, as a share of the stretch.
    """

    x: Array
    at: Array
    width: Array
    steps: Array
    failed: Array


class Window(NamedTuple):
    """A bound on the total intensity over `width`, which is zero if that has to be cut first, and the next width."""

    width: Array
    bound: Array
    next_width: Array
    undefined_at: Array


def window_ahead(stretch: Stretch, path: Path) -> Window:
    """Read the rates over the path's next window."""
    width = jnp.minimum(path.width, 1 - path.at)
    nodes = [path.at + share * width for share in (0.0, _INNER_NODE, 1.0)]
    first, inner, last = totals = [stretch.intensities(path.x, at).sum() for at in nodes]
    miss = abs(inner - first - _INNER_NODE * (last - first))
    highest = functools.reduce(jnp.maximum, totals)
    is_straight = (miss <= _MOST_BEND * highest) | (miss * width <= _NEGLIGIBLE_EVENTS)
    # A rate may be undefined ahead only for counts that will have changed by then, so the window closes in on that.
    is_near = jnp.isnan(first) | (first * width <= _NEGLIGIBLE_EVENTS)
    undefined_at = jnp.where(jnp.isnan(first), nodes[0], jnp.where(jnp.isnan(inner), nodes[1], nodes[2]))
    return Window(
        width=jnp.where(is_straight, width, 0.0),
        bound=jnp.where(is_straight, (1 + _MARGIN) * highest + _MISSES_IN_MARGIN * miss, 0.0),
        next_width=jnp.where(is_straight, jnp.minimum(2 * path.width, stretch.widest), width / 2),
        undefined_at=jnp.where(jnp.isnan(highest) & is_near, undefined_at, -1.0),
    )


def _burst(stretch: Stretch, x: Array, at: Array, chosen: Array, key: Array) -> tuple[Array, Array]:
    """How many more times the reaction that is flagged in `chosen` fires at once, and the score of that."""
    network = stretch.network
    noisy = np.array(network.noisy)
    takes = network.stoichiometry.takes[noisy]
    leap_key, binomial_key, poisson_key = jax.random.split(key, 3)
    uniform, other = jax.random.uniform(leap_key, (2,))
    exposure = network.variances * network.rates(*stretch.point(x, at))[noisy]
    worth = -jnp.log1p(-other) * jnp.expm1(uniform * jnp.log1p(exposure)) * chosen[noisy]
    count = score = jnp.zeros(())
    if takes.any():
        supply = jnp.maximum(jnp.floor(network.stoichiometry.supplies(x, noisy) @ (chosen[noisy] * takes)), 1)
        chance = jnp.clip(-jnp.expm1(-worth @ takes / supply), _NEVER, np.nextafter(1, 0))
        count, score = scored_draw(dist.Binomial(supply - 1, chance, validate_args=False), binomial_key)
    if not takes.all():
        more, own = scored_draw(dist.Poisson(worth @ ~takes + _NEVER, validate_args=False), poisson_key)
        count, score = count + more, score + own
    return count.sum(), score


def _step(stretch: Stretch, path: Path, key: Array) -> tuple[Array, Path]:
    """On to the next event, or as far as the next is known not to come; and the score of that."""
    network, x = stretch.network, path.x
    fixed = lax.stop_gradient(stretch)
    key = jax.random.fold_in(key, path.steps.astype(jnp.uint32))
    for_time, for_kind = jax.random.uniform(key, (2,))
    if network.is_steady:
        total = fixed.intensities(x, path.at).sum()
        window = Window(1 - path.at, total, path.width, jnp.where(jnp.isnan(total), path.at, -1.0))
    else:
        window = window_ahead(fixed, path)
    # The waiting time has no memory, so one that overshoots the window is simply dropped.
    exponential = -jnp.log1p(-for_time)
    arrives = exponential < window.bound * window.width
    passed = jnp.where(arrives, exponential / window.bound, jnp.nan_to_num(window.width))
    at = jnp.where(passed >= 1 - path.at, 1.0, path.at + passed)

    intensities = stretch.intensities(x, at)
    reached = arrives & (for_kind * window.bound < jnp.cumsum(lax.stop_gradient(intensities)))
    chosen = jnp.diff(1.0 * reached, prepend=0.0)
    nodes = [at] if network.is_steady else [path.at + node * passed for node in _GAUSS_NODES]
    hazard = passed * sum(stretch.intensities(x, node).sum() for node in nodes) / len(nodes)
    score = only_derivative(jnp.log(jnp.where(reached[-1], chosen @ intensities, 1.0)) - hazard)
    if network.noisy:
        more, own = _burst(stretch, x, at, chosen, jax.random.fold_in(key, 0))
        chosen, score = chosen * (1 + more), score + own

    after = x + chosen @ network.stoichiometry.changes
    is_undefined = window.undefined_at >= 0
    failed = is_undefined | ~(after >= 0).all() | jnp.isnan(intensities).any() | (path.steps >= stretch.most_steps)
    at = jnp.where(is_undefined, window.undefined_at, at)
    return score, Path(jnp.where(failed, x, after), at, window.next_width, path.steps + 1, 1.0 * failed)


def is_running(path: Path) -> Array:
    """Whether it has further to go."""
    return (path.at < 1) & (path.failed == 0)


def _run(
    stretch: Stretch, path: Path, sums: list[Array], step: Callable[[Path], tuple[list[Array], Path]]
) -> tuple[list[Array], Path]:
    """Take steps, and add the terms that they give to `sums`."""

    def goes_on(state: tuple[list[Array], Path]) -> Array:
        path = state[1]
        if stretch.fastest is None:
            return is_running(path)
        return is_running(path) & ~(stretch.intensities(path.x, path.at).sum() > stretch.fastest * stretch.dt)

    def advance(state: tuple[list[Array], Path]) -> tuple[list[Array], Path]:
        terms, path = step(state[1])
        return jax.tree.map(jnp.add, state[0], terms), path

    return lax.while_loop(goes_on, advance, (sums, path))


@jax.custom_jvp
def through_events(stretch: Stretch, path: Path, key: Array) -> tuple[Path, Array]:
    """The path at the end of the stretch, and a zero with the derivative of its log density."""
    _, path = _run(stretch, path, [], lambda path: ([], _step(stretch, path, key)[1]))
    # Under `vmap` the zero must have the paths' axis, as its derivative does.
    return path, 0 * path.steps


def _through_events_jvp(
    primals: tuple[Stretch, Path, Array], tangents: tuple[Stretch, Path, Array]
) -> tuple[tuple[Path, Array], tuple[Path, Array]]:
    # The gradient is summed as the events come, so none of them is stored.
    stretch, path, key = primals
    moves = jax.tree.leaves(tangents[0])
    chosen = list(map(is_perturbed, moves))
    parameters, rebuild = partition(stretch, chosen)
    step = functools.partial(jax.grad(lambda own, path: _step(rebuild(own), path, key), has_aux=True), parameters)
    gradient, path = _run(stretch, path, jax.tree.map(jnp.zeros_like, parameters), step)
    change = sum(map(jnp.vdot, gradient, partition(moves, chosen)[0]), jnp.zeros(()))
    return (path, 0 * path.steps), (jax.tree.map(jnp.zeros_like, path), change)


through_events.defjvp(_through_events_jvp, symbolic_zeros=True)
