"""Ways through several transitions in a row: with a linearization, with a draw, or with a category's chances.

A transition may give only the first entries of the state. The rest, those of the forces, then stay as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynx.gaussian.algebra import Conditional, Gaussian, marginalize
from dynx.gaussian.factors import psd_factor
from dynx.gaussian.linearization import Rule, Taylor
from dynx.runtime.adaptive import adaptive_loop
from dynx.system.categories import transition_matrix
from dynx.system.series import Inputs
from dynx.system.transition import Transition

# A pytree of real arrays.
Carried = TypeVar("Carried")

# A cycle has forgotten its start once its slope, over all repeats so far, changes by less than this.
_SETTLED_SLOPE = 1e-9
# The state may then still differ by a solver's error, but by no more than this share of itself.
_SETTLED_STATE = 1e-5
# A state that only adds up still changes by one part in this many at the last cycle, which is more than that share.
_MOST_CYCLES = 10_000


class Cycle(Protocol):
    """The transitions of one period, for any carrier."""

    def __call__(self, carrier: "Carrier[Carried]", carried: Carried) -> Carried: ...


class Carrier(Generic[Carried]):
    """What takes a `Carried` along."""

    def through(self, carried: Carried, transition: Transition, inputs: Inputs) -> Carried:
        """The same after one more transition."""
        raise NotImplementedError

    def zeroed(self, carried: Carried, places: tuple[int, ...], flags: Array | bool) -> Carried:
        """The same with zero in those of these entries of the state that are flagged."""
        raise NotImplementedError

    def settled(self, carried: Carried, cycle: Cycle) -> Carried:
        """The same after so many cycles that more would change nothing; NaN if there are never that many."""
        raise NotImplementedError


def _kept(size: int, places: tuple[int, ...], flags: Array | bool) -> Array:
    return ~((jnp.arange(size)[:, None] == jnp.array(places, int)) & flags).any(1)


class Linear(NamedTuple):
    """The state as `mean + slope @ (x - E x)` plus noise, where x is the first. `cov` is `None` if none is added."""

    mean: Array
    slope: Array
    cov: Array | None

    @classmethod
    def start(cls, mean: Array, *, adds_noise: bool) -> "Linear":
        """Before any transition."""
        return cls(mean, jnp.eye(len(mean)), jnp.zeros((len(mean), len(mean))) if adds_noise else None)

    def conditional(self) -> Conditional:
        """The same with a factor."""
        law = Gaussian.point(self.mean) if self.cov is None else Gaussian(self.mean, self.cov, psd_factor(self.cov))
        return Conditional(self.slope, law)

    def then(self, later: Conditional) -> Conditional:
        """This followed by `later`, which is about `mean`."""
        law = later.at_centre if self.cov is None else marginalize(self.conditional().at_centre, later)
        return Conditional(later.slope @ self.slope, law._replace(rounding=later.at_centre.rounding))


@dataclass(frozen=True)
class Linearizer(Carrier[Linear]):
    """Linearizes each transition by `rule`, about what the earlier ones have made of `belief`."""

    rule: Rule
    belief: Gaussian

    def belief_at(self, carried: Linear) -> Gaussian:
        """The state's law so far."""
        return marginalize(self.belief, carried.conditional())

    def through(self, carried: Linear, transition: Transition, inputs: Inputs) -> Linear:
        slope, law = transition.linearize(self.rule, self.belief_at(carried), inputs)
        given = len(law.mean)
        slope = jnp.vstack([slope, jnp.eye(len(carried.mean))[given:]])
        mean = jnp.concatenate([law.mean, carried.mean[given:]])
        if carried.cov is None:
            return Linear(mean, slope @ carried.slope, None)
        cov = slope @ carried.cov @ slope.T + jnp.pad(law.cov, (0, len(mean) - given))
        # A negative variance must still end in NaN, which `psd_factor` alone would hide.
        return Linear(mean + 0 * lax.stop_gradient(law.factor).sum(), slope @ carried.slope, cov)

    def zeroed(self, carried: Linear, places: tuple[int, ...], flags: Array | bool) -> Linear:
        kept = _kept(len(carried.mean), places, flags)
        cov = None if carried.cov is None else carried.cov * jnp.outer(kept, kept)
        return Linear(carried.mean * kept, carried.slope * kept[:, None], cov)

    def settled(self, carried: Linear, cycle: Cycle) -> Linear:
        return self.until_periodic(carried, cycle)[1]

    def until_periodic(self, carried: Linear, cycle: Cycle) -> tuple[Array, Linear]:
        """The number of cycles that `settled` takes, and its result."""

        def plan(last: _Cycling, now: Linear) -> tuple[_Cycling, Array, Array]:
            size = jnp.maximum(last.size, abs(now.mean))
            is_periodic = (abs(now.mean - last.mean) <= _SETTLED_STATE * size).all()
            is_periodic &= (abs(now.slope - last.slope) <= _SETTLED_SLOPE).all() & (last.cycles > 0)
            ends = is_periodic | (last.cycles >= _MOST_CYCLES) | ~jnp.isfinite(now.mean).all()
            return _Cycling(last.cycles + ~ends, now.mean, now.slope, size, is_periodic, ends), last.cycles, ~ends

        no = jnp.asarray(False)
        first = _Cycling(jnp.zeros(()), carried.mean, carried.slope, abs(carried.mean), is_periodic=no, ends=no)
        last, carried = adaptive_loop(lambda now: ~now.ends, plan, lambda now, _: cycle(self, now), first, carried)
        return last.cycles, carried._replace(mean=jnp.where(last.is_periodic, carried.mean, jnp.nan))


class _Cycling(NamedTuple):
    """The cycles so far, what the state was before the last of them, and the largest that each entry has been."""

    cycles: Array
    mean: Array
    slope: Array
    size: Array
    is_periodic: Array
    ends: Array


class Drawn(NamedTuple):
    """A state, the sum of its scores, and the number of draws that it took."""

    x: Array
    score: Array
    draws: Array

    @classmethod
    def start(cls, x: Array) -> "Drawn":
        """Before any transition."""
        return cls(x, score=jnp.zeros(()), draws=jnp.zeros(()))


@dataclass(frozen=True)
class Drawer(Carrier[Drawn]):
    """Draws from each transition."""

    key: Array

    def through(self, carried: Drawn, transition: Transition, inputs: Inputs) -> Drawn:
        x, score = transition.scored_draw(jax.random.fold_in(self.key, carried.draws.astype(int)), carried.x, inputs)
        return Drawn(jnp.concatenate([x, carried.x[len(x) :]]), carried.score + score, carried.draws + 1)

    def zeroed(self, carried: Drawn, places: tuple[int, ...], flags: Array | bool) -> Drawn:
        return carried._replace(x=carried.x * _kept(len(carried.x), places, flags))

    def settled(self, carried: Drawn, cycle: Cycle) -> Drawn:
        # A draw cannot tell when it has forgotten its start, so its linearization counts the cycles.
        linearizer = Linearizer(Taylor(), Gaussian.point(carried.x))
        count, linear = lax.stop_gradient(linearizer.until_periodic(Linear.start(carried.x, adds_noise=False), cycle))
        carried = repeat(lambda now, _: cycle(self, now), carried, count)
        return carried._replace(x=jnp.where(jnp.isnan(linear.mean), jnp.nan, carried.x))


class Weigher(Carrier[Array]):
    """Carries the chance of each value of a categorical state."""

    def through(self, carried: Array, transition: Transition, inputs: Inputs) -> Array:
        return carried @ transition_matrix(transition, inputs, len(carried))


def repeat(step: Callable[[Carried, Array], Carried], carried: Carried, count: Array) -> Carried:
    """`step(carried, index)`, a traced number of times, differentiably."""

    def plan(index: Array, _: object) -> tuple[Array, Array, bool]:
        return index + 1, index, True

    return adaptive_loop(lambda index: index < count, plan, step, jnp.asarray(0), carried)[1]
