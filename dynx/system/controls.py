"""Controls that run in straight lines, and infusions, as a wider control that is constant over each gap.

The model's functions are rewritten to unpack it, so no transition or filter needs to know of either.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from dynx.aliases import AnyArray, Control, Numbers, Real
from dynx.checks import as_vector, numpy_for
from dynx.models.dynamical import DynamicalModel
from dynx.models.evolutions import ContinuousTimeStateEvolution
from dynx.models.triggers import Trigger

Output = TypeVar("Output")


class ControlLayout(NamedTuple):
    """A row of the wider control: the user's `dim` values; if `is_linear`, their slopes and the time at which
    they hold; and then the rate of infusion into each of `infused` states.
    """

    dim: int
    is_linear: bool = False
    infused: int = 0

    @property
    def width(self) -> int:
        """The length of a row."""
        return (2 * self.dim + 1 if self.is_linear else self.dim) + self.infused

    def at(self, row: Control, t: Real | AnyArray) -> Control:
        """The user's control at time `t`. Both may have batch axes."""
        dim = self.dim
        if row is None or not dim:
            return None
        if not self.is_linear:
            return row[..., :dim]
        return row[..., :dim] + row[..., dim : 2 * dim] * (t - row[..., 2 * dim])[..., None]

    def held(self, control: Numbers) -> Control:
        """The row in which the user's control stays at this value, with no infusion."""
        return jnp.pad(as_vector("SteadyState's control", control, self.dim), (0, self.width - self.dim))


def with_slopes(times: AnyArray, values: AnyArray) -> AnyArray:
    """Rows for controls `(..., C, c)` that run straight from each of `times` to the next, and hold after the last."""
    xp = numpy_for(times, values)
    # A short series of a panel ends in times of infinity, and values of NaN.
    knots = xp.where(times < np.inf, times, -np.finfo(float).max)[..., None]
    values = xp.where(times[..., None] < np.inf, values, 0.0)
    gaps = xp.diff(knots, axis=-2, append=knots[..., -1:, :])
    rises = xp.diff(values, axis=-2, append=values[..., -1:, :])
    slopes = xp.where(gaps > 0, rises / xp.where(gaps > 0, gaps, 1.0), 0.0)
    return xp.concatenate([values, slopes, xp.broadcast_to(knots, (*values.shape[:-1], 1))], axis=-1)


def reading(model: DynamicalModel, layout: ControlLayout) -> DynamicalModel:
    """The same model, whose functions take a row of the wider control."""
    if layout.width == layout.dim:
        return model
    evolution = model.state_evolution
    return replace(
        model,
        state_evolution=(
            _equation_reading(evolution, layout)
            if isinstance(evolution, ContinuousTimeStateEvolution)
            else _unpacking(evolution, layout)
        ),
        observation_model=_unpacking(model.observation_model, layout),
        components={name: _unpacking(share, layout) for name, share in (model.components or {}).items()},
    )


def _unpacking(function: Callable[..., Output], layout: ControlLayout, place: int = 1) -> Callable[..., Output]:
    """`function`, whose control is its argument at `place`, with the time next."""

    # With the function's own signature, which says what forces it takes.
    @functools.wraps(function, updated=())
    def unpacking(*args: AnyArray, **keywords: object) -> Output:
        u = layout.at(jnp.asarray(args[place]), args[place + 1])
        return function(*args[:place], u, *args[place + 1 :], **keywords)

    return unpacking


def _equation_reading(equation: ContinuousTimeStateEvolution, layout: ControlLayout) -> ContinuousTimeStateEvolution:
    own_drift = _unpacking(equation.drift, layout, equation.equation_order)

    def infused(x: AnyArray, row: AnyArray, t: Real, **forces: AnyArray) -> AnyArray:
        return as_vector("The drift's value", own_drift(x, row, t, **forces), len(x)) + row[-layout.infused :]

    changes: dict[str, object] = {"drift": infused if layout.infused else own_drift}
    for name in ("diffusion_coefficient", "diffusion_covariance", "invariants", "rates"):
        if callable(function := getattr(equation, name, None)):
            changes[name] = _unpacking(function, layout)
    if equation.triggers:
        changes["triggers"] = [
            Trigger(_unpacking(trigger.condition, layout), _unpacking(trigger.jump, layout))
            for trigger in equation.triggers
        ]
    return with_changes(equation, **changes)


def with_changes(equation: ContinuousTimeStateEvolution, **changes: object) -> ContinuousTimeStateEvolution:
    """A copy with other fields. A subclass has a constructor of its own, so `dataclasses.replace` will not do."""
    equation = copy.copy(equation)
    vars(equation).update(changes)
    return equation
