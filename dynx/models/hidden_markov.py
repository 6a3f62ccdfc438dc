"""A hidden Markov model, from its tables."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from dynx.models.dynamical import DynamicalModel, MarkovRegimes
from dynx.models.evolutions import DiscreteTimeStateEvolution, describe
from dynx.models.starts import Stationary


@dataclass(frozen=True, eq=False, repr=False)
class MarkovTransition(DiscreteTimeStateEvolution):
    """State i goes to j with chance `matrix[i, j]`."""

    matrix: Any
    __repr__ = describe

    def __call__(self, x: Any, u: Any, t_now: Any, t_next: Any) -> dist.Distribution:
        return dist.Categorical(jnp.asarray(self.matrix)[x])


@dataclass(frozen=True, eq=False, repr=False)
class Emissions:
    """State i is seen through entry i of the first batch axis of `laws`."""

    laws: dist.Distribution
    __repr__ = describe

    def __call__(self, x: Any, u: Any, t: Any) -> dist.Distribution:
        return type(self.laws)(**jax.tree.map(lambda value: value[x], self.parameters()))

    def parameters(self) -> dict[str, Any]:
        """The laws' parameters, each with the states along its first axis."""
        full = {}
        for name, value in self.laws.get_args().items():
            event = jnp.shape(value)[jnp.ndim(value) - self.laws.arg_constraints[name].event_dim :]
            full[name] = jnp.broadcast_to(value, self.laws.batch_shape + event)
        if isinstance(self.laws, dist.MultivariateNormal):
            return {name: full[name] for name in ("loc", "scale_tril")}
        return full


def HMM(
    transition_matrix: Any, emissions: dist.Distribution, initial_probs: Any = None, **keywords: Any
) -> DynamicalModel:
    """A hidden Markov model with K states, in the form that `em` can fit.

    `transition_matrix` is `(K, K)`, from row to column. `emissions` is a distribution whose first batch
    axis has size K. The start is stationary unless `initial_probs` is given. For transitions that
    change with time or controls, write a `DynamicalModel` whose functions return `dist.Categorical`.

    Examples:
        >>> model = dsx.HMM([[0.9, 0.1], [0.2, 0.8]], dist.Poisson(jnp.array([1.0, 6.0])))
    """
    chain = MarkovRegimes(transition_matrix, initial_probs)
    size = len(chain.transition_matrix)
    if emissions.batch_shape[:1] != (size,):
        raise ValueError(
            f"emissions needs one law for each of the {size} states, got batch shape {emissions.batch_shape}."
        )
    start = Stationary() if initial_probs is None else dist.Categorical(chain.initial_probs, validate_args=False)
    return DynamicalModel(start, MarkovTransition(chain.transition_matrix), Emissions(emissions), **keywords)
