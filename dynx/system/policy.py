"""A policy in the form that a closed loop runs, and what it is shown."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dynx.gaussian.factors import diagonal, safe_sqrt
from dynx.staging.staged import Staged


class Estimate(NamedTuple):
    """What a policy is shown: the filter's law of the state, given the data up to now.

    Attributes:
        mean: `(d,)`.
        cov: `(d, d)`.
        probs: `(K,)` for a categorical state or a regime, else `None`.
        forces: The mean of each latent force after its link, by name; `None` if the model has none.
        force_states: The mean of the hidden states behind those forces, from which a planner can carry them on.

    Examples:
        >>> dsx.Estimate(mean=jnp.zeros(1), cov=4 * jnp.eye(1)).std.tolist()
        [2.0]
    """

    mean: Array
    cov: Array
    probs: Array | None = None
    forces: dict[str, Array] | None = None
    force_states: Array | None = None

    @property
    def std(self) -> Array:
        """Standard deviations, `(d,)`."""
        return safe_sqrt(diagonal(jnp.asarray(self.cov)))


class StagedPolicy(NamedTuple):
    """`init(key)` gives the first memory, and `step(memory, estimate, t)` the next one and a control."""

    init: Staged
    step: Staged

    @property
    def size(self) -> int:
        """The number of controls."""
        return self.step.abstract[1].size
