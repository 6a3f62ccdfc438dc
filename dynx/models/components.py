"""Structural time series: named parts that add up to the observed value.

Each part is a small linear Gaussian model, and the whole is their block-diagonal stack. The discrete parts follow
Harvey (1989), "Forecasting, Structural Time Series Models and the Kalman Filter", as statsmodels'
`UnobservedComponents` does. Their periods count steps of the model's `dt`, and their scales are standard
deviations per step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from dynx.aliases import AnyArray, Control, Numbers, Real
from dynx.checks import as_matrix, check_count, check_parameter, is_traced, nonnegative
from dynx.gaussian.algebra import Conditional, Gaussian, independent
from dynx.gaussian.factors import checked
from dynx.gaussian.linear_sde import LinearStep, invariant_step, stationary_moments
from dynx.models.lag_coefficients import check_stationary
from dynx.models.priors import GaussMarkovPrior, split_states


class Component:
    """One linear Gaussian part of a structural model."""

    is_stationary: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("scale") or (name == "period" and value is not None):
                check_parameter(f"{type(self).__name__}'s {name}", value, zero=name != "period")

    @property
    def size(self) -> int:
        """The number of states."""
        return 1

    @property
    def width(self) -> int:
        """The number of sensors that it adds to."""
        return 1

    @property
    def diffuse(self) -> np.ndarray:
        """Which states have a diffuse start. The others must not depend on them."""
        return np.full(self.size, not self.is_stationary)

    @property
    def differenced(self) -> int:
        """How many observed values its differences use up."""
        return 0

    @property
    def priors(self) -> list[GaussMarkovPrior]:
        """If its states are all those of Gauss–Markov priors, those priors."""
        return []

    def step(self, dt: Real) -> Conditional:
        """The law of the next state given this one, about zero."""
        raise NotImplementedError

    def share(self, x: Array, u: Control) -> Array:
        """What the part adds to the observed values: one number, or `(width,)`."""
        return x[0]

    def reports(self, x: Array, u: Control) -> Array:
        """What `result.components` shows of it."""
        return self.share(x, u)

    def labels(self, sensors: Sequence[str]) -> Sequence[str]:
        """A label for each entry of `reports`."""
        return sensors

    def start_cov(self) -> Array:
        """The stationary covariance of the states that are not diffuse; NaN if there is none."""
        slope, noise = self.step(1.0)  # a discrete part does not read the step's length
        own = np.flatnonzero(~self.diffuse)
        growth = submatrix(slope, own) - jnp.eye(len(own))
        mean, cov = stationary_moments(LinearStep(growth, jnp.zeros(len(own)), submatrix(noise.cov, own)))
        return cov + mean  # the mean is zero, or NaN if the part is not stable


# What `structural` takes under one name. A list has a part, or `None`, for each sensor.
Part: TypeAlias = "Component | GaussMarkovPrior | Sequence[Part | None]"


def submatrix(matrix: Array, index: np.ndarray) -> Array:
    """These rows and columns."""
    return matrix if np.array_equal(index, np.arange(len(matrix))) else matrix[index][:, index]


def _moves(slope: AnyArray, scale: Real, shocks: int | None = None) -> Conditional:
    """x' = slope @ x, with independent noise on the first `shocks` states, or on all."""
    factor = nonnegative(scale) * jnp.eye(len(slope), shocks)
    return Conditional(jnp.asarray(slope), Gaussian.from_factor(jnp.zeros(len(slope)), factor))


def _rotation(angle: Real) -> Array:
    return jnp.array([[jnp.cos(angle), jnp.sin(angle)], [-jnp.sin(angle), jnp.cos(angle)]])


@dataclass(frozen=True, eq=False)
class Level(Component):
    """A random walk with a diffuse start.

    Args:
        scale: The standard deviation of each step.

    Examples:
        >>> nile = dsx.structural({"level": dsx.Level(38.3)}, noise_scale=122.9)
        >>> nile.initial_condition
        Diffuse(dim=1, rest=None)
    """

    scale: Real

    def step(self, dt: Real) -> Conditional:
        return _moves(jnp.eye(1), self.scale)


@dataclass(frozen=True, eq=False)
class Trend(Component):
    """A level that moves by a slope, both random walks with diffuse starts.

    Args:
        level_scale: The standard deviation of the level's own step; zero makes the trend smooth.
        slope_scale: The standard deviation of the slope's step.

    Examples:
        >>> dsx.Trend(level_scale=0.0, slope_scale=0.01).size
        2
    """

    level_scale: Real
    slope_scale: Real
    size = 2

    def step(self, dt: Real) -> Conditional:
        scales = jnp.stack([nonnegative(self.level_scale), nonnegative(self.slope_scale)])
        return _moves(jnp.array([[1.0, 1], [0, 1]]), scales)


@dataclass(frozen=True, eq=False)
class Seasonal(Component):
    """A pattern that repeats every `period` steps and may drift; its start is diffuse.

    With `harmonics` it is a sum of sinusoids, and the period need not be whole. Without, each of the
    `period` seasons has its own effect, and the effects sum to about zero.

    Args:
        period: The number of steps in one repeat.
        scale: The standard deviation of the pattern's drift in one step; zero fixes the pattern.
        harmonics: The number of sinusoids, each with two states. Without it there are `period - 1` states.

    Examples:
        >>> dsx.Seasonal(7).size, dsx.Seasonal(365.25 / 7, scale=0.01, harmonics=2).size
        (6, 4)
    """

    period: Real
    scale: Real = 0.0
    harmonics: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.harmonics is None:
            check_count("Without harmonics, Seasonal's period", self.period, least=2)
        else:
            check_count("Seasonal's harmonics", self.harmonics)

    @property
    def size(self) -> int:
        if self.harmonics is None:
            return int(self.period) - 1
        # At the Nyquist frequency the sine is zero at every step.
        reaches_nyquist = isinstance(self.period, int | float) and 2 * self.harmonics == self.period
        return 2 * self.harmonics - 1 if reaches_nyquist else 2 * self.harmonics

    def step(self, dt: Real) -> Conditional:
        if self.harmonics is None:
            # The new effect is minus the sum of the other seasons', plus noise. The rest move down one place.
            return _moves(jnp.eye(self.size, k=-1).at[0].set(-1), self.scale, shocks=1)
        turns = block_diag(*(_rotation(2 * np.pi * (j + 1) / self.period) for j in range(self.harmonics)))
        return _moves(turns[: self.size, : self.size], self.scale)

    def share(self, x: Array, u: Control) -> Array:
        return x[0] if self.harmonics is None else x[::2].sum()


@dataclass(frozen=True, eq=False)
class Cycle(Component):
    """A stationary, damped oscillation, with two states.

    Args:
        period: The number of steps in one turn.
        scale: The standard deviation of the noise on each state in one step.
        damping: The factor, below one, by which it shrinks at each step.

    Examples:
        >>> dsx.Cycle(period=20.0, scale=0.5, damping=0.9).size
        2
    """

    period: Real
    scale: Real
    damping: Real
    size = 2
    is_stationary = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_stationary("Cycle's damping", self.damping, "Use a damping below one, or Seasonal with harmonics.")

    def step(self, dt: Real) -> Conditional:
        return _moves(self.damping * _rotation(2 * np.pi / self.period), self.scale)


@dataclass(frozen=True, eq=False)
class Autoregression(Component):
    """A stationary AR(p) process, with p states.

    Args:
        coefficients: `(p,)`, the latest lag first.
        scale: The standard deviation of each innovation.

    Examples:
        >>> dsx.Autoregression([0.6, -0.2], scale=0.1).size
        2
    """

    coefficients: Numbers
    scale: Real
    is_stationary = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_stationary("Autoregression's coefficients", self.coefficients, "For a unit root, use ARIMA.")

    @property
    def size(self) -> int:
        return len(self.coefficients) if isinstance(self.coefficients, Sequence) else np.size(self.coefficients)

    def step(self, dt: Real) -> Conditional:
        companion = jnp.eye(self.size, k=-1).at[0].set(jnp.asarray(self.coefficients, float))
        return _moves(companion, self.scale, shocks=1)


@dataclass(frozen=True, eq=False)
class Regression(Component):
    """A linear effect of the controls. Unless they are given, its coefficients are states with a diffuse start.

    Args:
        columns: The positions of the regressors in `ctrl_values`. By default the first, or one for each coefficient.
        scale: The standard deviation of each coefficient's drift in one step; zero fixes them.
        coefficients: `(c,)`, or `(m, c)` for m sensors, if they are known or are parameters.

    Examples:
        >>> dsx.Regression(columns=(0, 1)).size, dsx.Regression(coefficients=[0.5, -2.0]).size
        (2, 0)
    """

    columns: tuple[int, ...] | None = None
    scale: Real = 0.0
    coefficients: Numbers | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coefficients is not None and (is_traced(self.scale) or self.scale):
            raise ValueError("Regression's given coefficients cannot drift. Leave out either them or the scale.")

    @property
    def _given(self) -> AnyArray | None:
        if self.coefficients is None:
            return None
        count = None if self.columns is None else len(self.columns)
        return as_matrix("Regression's coefficients", self.coefficients, columns=count)

    @property
    def _columns(self) -> tuple[int, ...]:
        if self.columns is not None:
            return self.columns
        return (0,) if self._given is None else tuple(range(self._given.shape[1]))

    @property
    def size(self) -> int:
        return len(self._columns) if self._given is None else 0

    @property
    def width(self) -> int:
        return 1 if self._given is None else len(self._given)

    def step(self, dt: Real) -> Conditional:
        return _moves(jnp.eye(self.size), self.scale)

    def share(self, x: Array, u: Control) -> Array:
        if u is None or max(self._columns) >= len(u):
            raise ValueError(f"Regression reads control columns {self._columns}. Pass the regressors as ctrl_values.")
        return (x if self._given is None else self._given) @ jnp.stack([u[i] for i in self._columns])


@dataclass(frozen=True, eq=False)
class _Process(Component):
    """A Gauss–Markov prior as a part, discretized exactly over each step."""

    prior: GaussMarkovPrior
    is_stationary = True

    @property
    def size(self) -> int:
        return self.prior.size

    @property
    def priors(self) -> list[GaussMarkovPrior]:
        return [self.prior]

    def step(self, dt: Real) -> Conditional:
        process = self.prior.process()
        step = invariant_step(process.drift, jnp.zeros(self.size), process.noise @ process.noise.T, dt)
        return Conditional(step.slope, Gaussian(step.shift, *checked(step.cov)))

    def share(self, x: Array, u: Control) -> Array:
        return self.prior.before_link(x)

    def start_cov(self) -> Array:
        return self.prior.process().start @ self.prior.process().start.T


class _Nothing(Component):
    """The place of a sensor that lacks a part."""

    size = 0

    def share(self, x: Array, u: Control) -> Array:
        return jnp.zeros(())


@dataclass(frozen=True, eq=False)
class Stack(Component):
    """Independent parts, one after another in the state and among the sensors."""

    parts: Sequence[Component]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def diffuse(self) -> np.ndarray:
        return np.concatenate([part.diffuse for part in self.parts])

    @property
    def differenced(self) -> int:
        return sum(part.differenced for part in self.parts)

    @property
    def priors(self) -> list[GaussMarkovPrior]:
        each = [part.priors for part in self.parts if part.size]
        return [prior for own in each for prior in own] if all(each) else []

    def step(self, dt: Real) -> Conditional:
        slopes, noises = zip(*(part.step(dt) for part in self.parts if part.size), strict=True)
        return Conditional(block_diag(*slopes), independent(*noises))

    def share(self, x: Array, u: Control) -> Array:
        return jnp.hstack([part.share(own, u) for part, own in split_states(self.parts, x)])

    def start_cov(self) -> Array:
        return block_diag(*(part.start_cov() for part in self.parts if not part.diffuse.all()))


def as_component(name: str, part: Part) -> Component:
    """What a user may write for a part, as a `Component`."""
    if isinstance(part, list | tuple) and part:
        return Stack([_Nothing() if own is None else as_component(f"{name}[{i}]", own) for i, own in enumerate(part)])
    if not isinstance(part, Component | GaussMarkovPrior) or getattr(part, "link", None):
        raise TypeError(f"{name} must be a component such as dsx.Level, or a prior with no link.")
    return part if isinstance(part, Component) else _Process(part)
