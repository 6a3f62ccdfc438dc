"""Euler-multinomial steps: each rate is held over a step, and those that take from one state compete for it.

See Bretó, He, Ionides and King (2009), "Time series analysis via mechanistic models". A reaction that takes several
at once is a binomial draw from what the others have left, as in Chatterjee, Vlachos and Katsoulakis (2005),
"Binomial distribution based τ-leap accelerated stochastic simulation".
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from dynx.aliases import Control, Real
from dynx.models.evolutions import DiscreteTimeStateEvolution
from dynx.models.priors import stack_processes
from dynx.models.reactions import ReactionStateEvolution, Stoichiometry
from dynx.system.reactions.network import Network, is_count, is_rate, later_forces
from dynx.system.series import Inputs
from dynx.system.simulated import Simulated

# A chance or a mean of zero has no log, and so no score. One of this size never gives a count.
_NEVER = 1e-100
# The same for a chance of one.
_ALWAYS = 1 - 1e-15
# With no noise the gamma law's shape is infinite. At this one its spread is a millionth.
_LARGEST_SHAPE = 1e12


def turns(stoichiometry: Stoichiometry) -> list[np.ndarray]:
    """The reactions that take from some state, in groups that share none. Those that take just one come first."""
    needs = stoichiometry.needs
    last_turn = np.full(needs.shape[1], -1)
    turn = np.full(len(needs), -1)
    for reaction in np.argsort(needs.sum(1), kind="stable"):
        if (sources := needs[reaction] > 0).any():
            turn[reaction] = last_turn[sources] = last_turn[sources].max() + 1
    return [np.flatnonzero(turn == number) for number in range(turn.max() + 1)]


def _chances(stoichiometry: Stoichiometry, hazards: Array) -> Array:
    """Each reaction's chance to take an individual whom its earlier rivals have left."""
    needs = stoichiometry.needs
    takes_one = needs * (needs.sum(1) == 1)[:, None]
    rivals = np.maximum(takes_one @ takes_one.T, np.eye(len(needs)))
    if (rivals == np.eye(len(needs))).all():
        return -jnp.expm1(-hazards)
    total = jnp.maximum(rivals @ hazards, _NEVER)
    shares = hazards / total * -jnp.expm1(-total)
    return shares / jnp.maximum(jnp.exp(-total) + np.triu(rivals) @ shares, _NEVER)


class EulerMultinomial(DiscreteTimeStateEvolution):
    """A step that draws, on the counts joined with any forces' hidden states. It gives NaN for a rate that is wrong."""

    def __init__(self, declared: ReactionStateEvolution) -> None:
        self.declared = declared

    def __call__(self, y: Array, u: Control, t_now: Real, t_next: Real) -> Array:  # type: ignore[override]
        declared = self.declared
        y = jnp.asarray(y, float)
        size = len(y) - declared.force_size
        x, z = y[:size].round(), y[size:]
        rates = declared.declared_rates(x, u, t_now, **declared.force_values(z))
        after = x + self._change(x, rates * self._elapsed(t_next - t_now))
        after = jnp.where(is_count(y[:size]).all() & is_rate(rates).all() & (after >= 0).all(), after, jnp.nan)
        if not declared.forces:
            return after
        process = stack_processes(declared.forces.values())
        return jnp.concatenate([after, numpyro.sample("forces", later_forces(process, z, t_next - t_now))])

    def _elapsed(self, dt: Real) -> Array:
        """How far each reaction's clock goes in a step."""
        elapsed = jnp.full(len(self.declared.changes), dt)
        if not self.declared.rate_noise:
            return elapsed
        shape = dt / jnp.maximum(self.declared.noise_variances(), dt / _LARGEST_SHAPE)
        noise = numpyro.sample("rate_noise", dist.Gamma(shape, 1.0)) / shape
        return elapsed.at[np.array(list(self.declared.rate_noise))].set(dt * noise)

    def _change(self, x: Array, expected: Array) -> Array:
        """What the reactions add to `x`, if each would fire `expected` times were its sources not used up."""
        stoichiometry = self.declared.stoichiometry
        changes = stoichiometry.changes
        supplies = jnp.floor(stoichiometry.supplies(x, range(len(changes))))
        chances = jnp.clip(_chances(stoichiometry, expected / jnp.maximum(supplies, 1)), _NEVER, _ALWAYS)
        left, change = x, jnp.zeros_like(x)
        for number, own in enumerate(turns(stoichiometry)):
            # A rate must be zero where there is nothing to take. If it is not, the count below zero shows that.
            trials = jnp.where(supplies[own] < 1, 1.0, jnp.floor(stoichiometry.supplies(left, own)))
            fired = numpyro.sample(f"turn_{number}", dist.Binomial(trials, chances[own]))
            left -= fired @ stoichiometry.needs[own]
            change += fired @ changes[own]
        if len(free := np.flatnonzero(~stoichiometry.takes)):
            change += numpyro.sample("arrivals", dist.Poisson(jnp.maximum(expected[free], _NEVER))) @ changes[free]
        return change


class ReactionSteps(Simulated):
    """`EulerMultinomial`, staged."""

    network: Network

    @property
    def law_name(self) -> str:
        return "euler_multinomial"

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        after, score = super().scored_draw(key, x, inputs)
        # A filter would drop one undefined particle, and so fit another model. With NaN for its weight it fails.
        return after, jnp.where(jnp.isnan(after).any(), jnp.nan, score)

    def explain_failure(self, x: Array, inputs: Inputs) -> str | None:
        network, at = self.network, (x, inputs.u, inputs.t)
        return network.explain_counts(x, inputs.t) or network.explain_rates(*at) or network.explain_shortage(*at)
