"""The one interface between a model's dynamics and the algorithms.

An algorithm asks a transition what it can do, and never what class it is.

| It can | If | By | For |
|---|---|---|---|
| Linearize | `has_moments` | `linearize` | Gaussian filters |
| Draw | always | `draw`, `scored_draw` | Simulation, particles and ensembles |
| Score a move | `has_density` | `log_prob` | Backward sampling |
| Give its law with no solver or loop | `is_closed_form` | `law` | The linear filter's quick passes |
"""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.linearization import Rule, Taylor
from dynx.models.distributions import draw
from dynx.models.factored_normal import FactoredNormal
from dynx.runtime.node import Node
from dynx.system.series import Inputs, Step


class Transition(Node):
    """The law of the next state given this one."""

    @property
    def is_linear(self) -> bool:
        """Whether it is Gaussian, with an affine mean and a covariance that is free of the state."""
        raise NotImplementedError

    @property
    def is_closed_form(self) -> bool:
        """Whether `law` is the true law, written as a formula."""
        return False

    @property
    def is_additive(self) -> bool:
        """Whether it is in closed form: a function of the state, plus Gaussian noise that is free of it."""
        return False

    @property
    def reads_state(self) -> bool:
        """Whether the law may depend on the state."""
        return True

    @property
    def has_moments(self) -> bool:
        """Whether it has a mean and a covariance that dynx can work out."""
        return True

    @property
    def has_density(self) -> bool:
        """Whether `log_prob` is the density of what `draw` gives."""
        return False

    @property
    def categories(self) -> int:
        """The number of values of a categorical state; 0 for any other."""
        return 0

    @property
    def cuts_gaps(self) -> bool:
        """Whether it takes its own steps through a gap, so that the timeline need not lay them out as rows."""
        return False

    @property
    def law_name(self) -> str:
        """What to call it in messages."""
        return type(self).__name__

    @property
    def has_random_jumps(self) -> bool:
        """Whether an event may give the state a spread."""
        return False

    @property
    def is_strict(self) -> bool:
        """Whether one draw that is NaN shows the model to be wrong, so that a filter may not go on without it."""
        return False

    @property
    def motion(self) -> "Transition":
        """The part that takes time, without any jumps before it."""
        return self

    def point_before(self, x: Array, inputs: Inputs) -> Array:
        """Where the motion starts from `x`, if the jumps are not random."""
        return x

    def with_motion(self, change: Callable[["Transition"], "Transition"]) -> "Transition":
        """The transition with `change` made to its `motion`."""
        return change(self)

    def inputs_of(self, step: Step) -> Inputs:
        """The inputs to call it with in this row, even if the row does not move and the result is dropped."""
        return step.move

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        """A linear Gaussian approximation, about the belief's mean."""
        raise NotImplementedError

    def tangent(self, x: Array, inputs: Inputs) -> Conditional:
        """The linear conditional that touches this one at `x`."""
        return self.linearize(Taylor(), Gaussian.point(x), inputs)

    def law(self, x: Array, inputs: Inputs) -> dist.Distribution:
        """The distribution given the state `x`."""
        return FactoredNormal.of(self.tangent(x, inputs).at_centre)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        """One draw, as a vector."""
        return draw(self.law(x, inputs), key)

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        """A draw, and a zero whose derivative is the score of whatever in it cannot be reparameterized."""
        return self.draw(key, x, inputs), jnp.zeros(())

    def log_prob(self, value: Array, x: Array, inputs: Inputs) -> Array:
        """The log density of the move from `x` to `value`."""
        raise NotImplementedError

    def from_known_start(self) -> Self:
        """The transition of a model whose start has no spread."""
        return self

    def fixed_steps(self, span: float, gaps: int) -> float:
        """About how many steps of its own it must take over this many `gaps`, which add up to `span`."""
        return 0.0

    def can_start(self, start: Callable[[], Array], inputs: Inputs) -> Array:
        """Whether `start()` meets any constraints. A start with no mean is fine if there are none."""
        return jnp.asarray(True)

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        """Why a solver could not go on from `x`; `None` if it could, or if there is no solver."""
        return None


class Wrapper(Transition):
    """A transition that is made from another. It has no closed form, and is otherwise as able as `inner`."""

    inner: Transition

    @property
    def is_linear(self) -> bool:
        return self.inner.is_linear

    @property
    def has_moments(self) -> bool:
        return self.inner.has_moments

    @property
    def categories(self) -> int:
        return self.inner.categories

    @property
    def cuts_gaps(self) -> bool:
        return self.inner.cuts_gaps

    @property
    def law_name(self) -> str:
        return self.inner.law_name

    @property
    def is_strict(self) -> bool:
        return self.inner.is_strict

    def inputs_of(self, step: Step) -> Inputs:
        return self.inner.inputs_of(step)

    def from_known_start(self) -> Self:
        return self.replace(inner=self.inner.from_known_start())

    def fixed_steps(self, span: float, gaps: int) -> float:
        return self.inner.fixed_steps(span, gaps)

    def can_start(self, start: Callable[[], Array], inputs: Inputs) -> Array:
        return self.inner.can_start(start, inputs)

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        return self.inner.explain_failure(x, inputs)
