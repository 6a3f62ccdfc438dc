"""Reactions as staged functions, and the words for what can go wrong with them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import AnyArray, Control, Real
from dynx.gaussian.factors import psd_factor
from dynx.gaussian.linear_sde import invariant_step
from dynx.models.factored_normal import FactoredNormal
from dynx.models.priors import LinearProcess, stack_processes
from dynx.models.reactions import ReactionStateEvolution, Stoichiometry
from dynx.runtime.node import Node
from dynx.staging.staged import Staged, stage
from dynx.system.transitions.field import TIME

# A filter's algebra on the forces may leave this much rounding in a count.
_ROUNDING = 1e-9


class Network(Node):
    """The functions take `(y, u, t)`, where `y` is the counts and then the forces' hidden states.

    Attributes:
        mean_rates: `rates`, averaged over any noise on them.
        noisy, variances: The reactions whose rates have gamma noise, and σ² for each.
    """

    stoichiometry: Stoichiometry
    state_names: tuple[str, ...] | None
    rates: Staged
    mean_rates: Staged
    noisy: tuple[int, ...]
    variances: Array | None
    forces: LinearProcess | None

    @classmethod
    def of(cls, declared: ReactionStateEvolution, names: tuple[str, ...] | None, y: Array, u: Control) -> "Network":
        """Stage `declared` for states like `y` and controls like `u`."""
        size = len(y) - declared.force_size
        rates, mean_rates = (
            stage(lambda y, u, t, own=own: own(y[:size], u, t, **declared.force_values(y[size:])), y, u, 0.0)
            for own in (declared.declared_rates, declared.mean_rates)
        )
        return cls(
            stoichiometry=declared.stoichiometry,
            state_names=names,
            rates=rates,
            mean_rates=mean_rates,
            noisy=tuple(declared.rate_noise),
            variances=declared.noise_variances() if declared.rate_noise else None,
            forces=stack_processes(declared.forces.values()) if declared.forces else None,
        )

    @property
    def size(self) -> int:
        """The number of counts."""
        return self.stoichiometry.changes.shape[1]

    @property
    def is_steady(self) -> bool:
        """Whether the rates stay as they are from one event to the next."""
        return self.forces is None and not self.rates.uses(TIME)

    def rate_variances(self) -> Array:
        """σ² for every reaction."""
        zeros = jnp.zeros(len(self.stoichiometry.rows))
        return zeros if self.variances is None else zeros.at[np.array(self.noisy)].set(self.variances)

    def explain_counts(self, y: AnyArray, t: Real | None = None) -> str | None:
        """Which entry of `y` is no count, at the start or else at the time `t`."""
        x = np.asarray(y)[: self.size]
        for state in np.flatnonzero(~is_count(x)):
            cure = "initial_condition" if t is None else "initial_condition and every event"
            return (
                f"The {self.state_label(state)} is {x[state]:.10g} "
                f"{'at the start' if t is None else f'at t = {float(t):g}'}, and reactions move whole numbers "
                f"from zero up. Make {cure} give those, as with jnp.round."
            )
        return None

    def state_label(self, state: int) -> str:
        """What to call a count in messages."""
        return f"state {self.state_names[state]!r}" if self.state_names else f"state {state}"

    def explain_rates(self, y: AnyArray, u: Control, t: Real) -> str | None:
        """Which reaction has no valid rate at this point."""
        rates = np.asarray(self.rates(y, u, t))
        for reaction in np.flatnonzero(~is_rate(rates)):
            return (
                f"The rate of {self.stoichiometry.label(reaction)} is {rates[reaction]:g} {self._place(y, t)}. "
                "A rate must be finite and not negative: check the values that build it."
            )
        for reaction in np.flatnonzero(~is_rate(np.asarray(self.rate_variances()))):
            return f"The rate_noise of {self.stoichiometry.label(reaction)} is negative or NaN. Give it a sigma >= 0."
        return None

    def explain_shortage(self, y: AnyArray, u: Control, t: Real) -> str | None:
        """Which reaction can fire at this point, though the counts have too few for it."""
        rates = np.asarray(self.rates(y, u, t))
        lacks = (self.stoichiometry.needs > np.asarray(y)[: self.size]) & (rates > 0)[:, None]
        if not lacks.any():
            return None
        reaction = int(np.argmax(lacks.any(1) * rates))
        return (
            f"The {self.stoichiometry.label(reaction)} takes {self.state_label(lacks[reaction].argmax())} below zero: "
            f"its rate is {rates[reaction]:g} {self._place(y, t)}. Make the rate zero where there are too few to take."
        )

    def _place(self, y: AnyArray, t: Real) -> str:
        counts = ", ".join(f"{count:.10g}" for count in np.asarray(y)[: self.size])
        return f"at t = {float(t):g}, where the state is [{counts}]"


def is_count(x: AnyArray) -> AnyArray:
    """Whether each entry is a whole number from zero up."""
    return (abs(x - x.round()) <= _ROUNDING) & (x >= -_ROUNDING)


def is_rate(rates: AnyArray) -> AnyArray:
    """Whether each entry is finite and not negative."""
    return (rates >= 0) & (rates < np.inf)


def later_forces(process: LinearProcess, z: Array, dt: Real) -> FactoredNormal:
    """The exact law of the forces' hidden states, `dt` after they were `z`."""
    step = invariant_step(process.drift, jnp.zeros(len(z)), process.noise @ process.noise.T, jnp.asarray(dt))
    return FactoredNormal(step.slope @ z, step.cov, psd_factor(step.cov))
