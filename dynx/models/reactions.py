"""Counts that jump at random: the declaration, and the mean and the variance of its change in an instant.

Noise on a rate follows Bretó, He, Ionides and King (2009), "Time series analysis via mechanistic models": the
reaction's clock is a gamma process, whose increment over dt has mean dt and variance σ² dt.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import Control, Numbers, Real, StateFunction
from dynx.checks import as_array, as_vector, check_call, check_parameter, is_traced, nonnegative
from dynx.gaussian.algebra import Gaussian
from dynx.models.evolutions import ContinuousTimeStateEvolution
from dynx.models.priors import GaussMarkovPrior

# A root has no derivative at zero, so a rate below this counts as none.
_LEAST_RATE = 1e-30
# Keeps quotients finite where a count or a rate is zero. It changes them by less than rounding elsewhere.
_NEARLY_ZERO = 1e-12


@dataclass(frozen=True)
class Stoichiometry:
    """What each reaction does to the counts, and what it is called. It is hashable, and so part of a program."""

    rows: tuple[tuple[int, ...], ...]
    names: tuple[str, ...] | None

    @property
    def changes(self) -> np.ndarray:
        """`(reactions, states)`."""
        return np.array(self.rows, float)

    @property
    def needs(self) -> np.ndarray:
        """How many each reaction takes from each state."""
        return np.maximum(-self.changes, 0)

    @property
    def takes(self) -> np.ndarray:
        """Whether each reaction takes from any state."""
        return self.needs.any(1)

    def label(self, reaction: int) -> str:
        """What to call a reaction in messages."""
        return f"reaction {self.names[reaction]!r}" if self.names else f"reaction {reaction}"

    def supplies(self, x: Array, reactions: Sequence[int] | np.ndarray) -> Array:
        """How many times the counts `x` allow each of `reactions` to fire, before rounding; 1 if it takes nothing."""

        def supply(needs: np.ndarray) -> Array:
            return jnp.stack([x[i] / needs[i] for i in np.flatnonzero(needs)]).min() if needs.any() else jnp.ones(())

        return jnp.stack([supply(needs) for needs in self.needs[list(reactions)]])


def slowing(exposure: Array) -> Array:
    """log(1 + q) / q: what gamma noise leaves of the rate μ at which one thing happens, for q = σ² μ."""
    exposure = jnp.maximum(exposure, _NEARLY_ZERO)
    return jnp.log1p(exposure) / exposure


class ReactionStateEvolution(ContinuousTimeStateEvolution):
    """A Markov jump process on counts: reaction r adds `changes[r]` to the state, at the rate `rates(x, u, t)[r]`.

    The handler decides how it is run. `ODEFilter` solves the mean equation; `Filter()` and the Gaussian configs take
    the linear noise approximation; `PFConfig` and `simulate` draw every event, or take steps under
    `Discretizer(euler_multinomial)`.

    Args:
        changes: Whole numbers, `(R, d)`: a row for each reaction and a column for each state.
        rates: `(x, u, t, **forces) -> (R,)`: each reaction's total rate, such as `gamma * I` and not `gamma`.
        latent_forces: A prior for each unknown function of time. Each reaches `rates` by keyword.
        names: A name for each reaction, for `rate_noise` and for error messages.
        rate_noise: `{reaction: sigma}`, by name or by number from zero. That reaction's rate is multiplied by gamma
            white noise, whose integral over `dt` has mean `dt` and variance `sigma**2 * dt`.

    Examples:
        >>> sir = dsx.ReactionStateEvolution(
        ...     changes=[[-1, 1, 0], [0, -1, 1]],
        ...     rates=lambda x, u, t: [2.0 * x[0] * x[1] / 100, 0.5 * x[1]],
        ...     names=["infection", "recovery"],
        ... )
        >>> sir.drift(jnp.array([50.0, 10.0, 40.0]), None, 0.0).tolist()
        [-10.0, 5.0, 5.0]
    """

    stoichiometry: Stoichiometry
    rates: StateFunction
    rate_noise: dict[int, Real]

    def __init__(
        self,
        changes: Numbers,
        rates: StateFunction,
        *,
        latent_forces: Mapping[str, GaussMarkovPrior] | None = None,
        names: Sequence[str] | None = None,
        rate_noise: Mapping[str | int, Real] | None = None,
    ) -> None:
        forces = tuple(latent_forces or ())
        check_call("rates", rates, "x, u, t", forces)
        stoichiometry = _read_changes(changes, names)
        vars(self).update(stoichiometry=stoichiometry, rates=rates, rate_noise=_read_noise(rate_noise, stoichiometry))

        def drift(x: Array, u: Control, t: Real, **forces: Array) -> Array:
            return self.mean_rates(x, u, t, **forces) @ stoichiometry.changes

        def diffusion(x: Array, u: Control, t: Real, **forces: Array) -> Array:
            return self.noise(x, u, t, **forces).factor

        # A diffusion is given only the forces that it names.
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in ("_x", "_u", "_t")]
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in forces]
        vars(diffusion)["__signature__"] = inspect.Signature(parameters)
        super().__init__(drift, diffusion, latent_forces=latent_forces)

    def __repr__(self) -> str:
        count, size = self.changes.shape
        return f"ReactionStateEvolution({', '.join(self.stoichiometry.names or [f'{count} reactions'])}; {size} states)"

    @property
    def changes(self) -> np.ndarray:
        """What each reaction adds to each state, `(R, d)`."""
        return self.stoichiometry.changes

    def declared_rates(self, x: Array, u: Control, t: Real, **forces: Array) -> Array:
        """`rates`, with the shapes checked."""
        count, size = self.changes.shape
        if len(x) != size:
            raise ValueError(
                f"changes has {size} columns, but the state has {len(x)} entries. "
                "Give it a row for each reaction and a column for each state."
            )
        return jnp.asarray(as_vector("The value of rates", self.rates(x, u, t, **forces), count), float)

    def noise_variances(self) -> Array:
        """σ² for each reaction in `rate_noise`."""
        return jnp.stack([nonnegative(sigma) ** 2 for sigma in self.rate_noise.values()])

    def _firings(self, x: Array, u: Control, t: Real, **forces: Array) -> tuple[Array, Array]:
        """The mean and the variance of how often each reaction fires in unit time."""
        rates = self.declared_rates(x, u, t, **forces)
        if not self.rate_noise:
            return rates, rates
        noisy = np.array(list(self.rate_noise))
        own, variances = rates[noisy], self.noise_variances()
        # Each of n individuals can leave only once, however far the clock leaps. With no source n is infinite.
        share = self.stoichiometry.takes[noisy] / jnp.maximum(self.stoichiometry.supplies(x, noisy), _NEARLY_ZERO)
        exposure = variances * jnp.maximum(own, 0) * share
        means = own * slowing(exposure)
        # Two leave together at the rate log((1 + q)² / (1 + 2q)) / σ², and there are n (n - 1) pairs.
        together = slowing(exposure**2 / (1 + 2 * exposure)) / (1 + 2 * exposure)
        pairs = variances * own**2 * jnp.maximum(1 - share, 0) * together
        return rates.at[noisy].set(means), rates.at[noisy].set(means + pairs)

    def mean_rates(self, x: Array, u: Control, t: Real, **forces: Array) -> Array:
        """How often each reaction fires in unit time, on average over any noise on its rate."""
        return self._firings(x, u, t, **forces)[0]

    def noise(self, x: Array, u: Control, t: Real, **forces: Array) -> Gaussian:
        if self.diffusion_coefficient is None:
            return super().noise(x, u, t, **forces)
        # A Gaussian reaches states at which a rate is negative. Those add no noise.
        variances = jnp.maximum(self._firings(x, u, t, **forces)[1], 0)
        scales = jnp.sqrt(jnp.maximum(variances, _LEAST_RATE)) - np.sqrt(_LEAST_RATE)
        return Gaussian(jnp.zeros_like(x), self.changes.T * variances @ self.changes, self.changes.T * scales)


def _read_changes(changes: Numbers, names: Sequence[str] | None) -> Stoichiometry:
    if is_traced(changes):
        raise TypeError("changes must be known before tracing. Pass a list or a NumPy array, and vary the rates.")
    matrix = np.asarray(as_array(changes))
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(
            f"changes needs a row for each reaction and a column for each state, got shape {matrix.shape}. "
            "For the births and deaths of one count, write [[1], [-1]]."
        )
    if names is not None and (isinstance(names, str) or not len(names) == len(set(names)) == len(matrix)):
        raise ValueError(f"names must hold a different name for each of the {len(matrix)} reactions, got {names!r}.")
    is_whole = np.isfinite(matrix) & (matrix == np.round(matrix))
    rows = tuple(map(tuple, np.where(is_whole, matrix, 0).astype(int).tolist()))
    stoichiometry = Stoichiometry(rows, None if names is None else tuple(names))
    for reaction in np.flatnonzero(~is_whole.all(1)):
        raise ValueError(f"changes must be whole numbers, and {stoichiometry.label(reaction)} has {matrix[reaction]}.")
    return stoichiometry


def _read_noise(given: Mapping[str | int, Real] | None, stoichiometry: Stoichiometry) -> dict[int, Real]:
    if not isinstance(given, Mapping | None):
        raise TypeError("rate_noise takes a dict from a reaction's name or number to its sigma, such as {0: 0.1}.")
    names, count = stoichiometry.names or (), len(stoichiometry.rows)
    noise = {}
    for reaction, sigma in (given or {}).items():
        if reaction not in (*names, *range(count)):
            known = f"one of {list(names)}, or " if names else ""
            raise ValueError(
                f"rate_noise has {reaction!r}, which is no reaction. Use {known}a number from 0 to {count - 1}."
            )
        number = names.index(reaction) if isinstance(reaction, str) else int(reaction)
        check_parameter(f"The rate_noise of {stoichiometry.label(number)}", sigma, zero=True)
        noise[number] = sigma
    return noise
