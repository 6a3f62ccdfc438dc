"""Sensors of counts that an equation holds as real numbers, which a Gaussian may even take below zero.

The binomial coefficient goes on between whole numbers by the gamma function. It is unchanged at them, and falls to
zero as the trials fall to one less than the datum.
"""

import copy
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from dynx.models.count_draws import binomial
from dynx.models.sensor_laws import SensorLaws
from dynx.runtime.split_mix import fold_in

# A datum may exceed the trials by anything less than one.
_NEARLY_ONE = 1 - 1e-6
# The rate of a negative binomial whose mean is zero. At infinity its variance would be NaN.
_RATE_OF_ZERO = 1e100


class _RealTrials(dist.Distribution):
    """What a law with a `total_count` needs, to take any number for it."""

    total_count: Array
    most: Array
    pytree_data_fields = ("most",)

    @classmethod
    def of(cls, law: dist.Distribution) -> Self:
        """The same law. Fewer trials than none count as none."""
        own = object.__new__(cls)
        trials = jnp.maximum(law.total_count, 0.0)
        own.__dict__.update(vars(law), total_count=trials, most=trials + _NEARLY_ONE)
        return own

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.most)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        chances = self._chances(fold_in(key, 0), sample_shape)
        return binomial(fold_in(key, 1), self.total_count.round(), jnp.broadcast_to(chances, self.shape(sample_shape)))

    def _chances(self, key: Array, sample_shape: tuple[int, ...]) -> Array:
        return self.probs


_ANY_TRIALS = {"total_count": constraints.nonnegative}


class Binomial(_RealTrials, dist.BinomialProbs):
    """NumPyro's, by its chance."""

    arg_constraints = dist.BinomialProbs.arg_constraints | _ANY_TRIALS


class BinomialLogits(_RealTrials, dist.BinomialLogits):
    """NumPyro's, by its log odds."""

    arg_constraints = dist.BinomialLogits.arg_constraints | _ANY_TRIALS


class BetaBinomial(_RealTrials, dist.BetaBinomial):
    """NumPyro's."""

    arg_constraints = dist.BetaBinomial.arg_constraints | _ANY_TRIALS

    def _chances(self, key: Array, sample_shape: tuple[int, ...]) -> Array:
        return jax.random.beta(key, self.concentration1, self.concentration0, self.shape(sample_shape))


_KINDS: dict[type, type[_RealTrials]] = {
    dist.BinomialProbs: Binomial,
    dist.BinomialLogits: BinomialLogits,
    dist.BetaBinomial: BetaBinomial,
}


def _without_negative_mean(law: dist.Poisson | dist.GammaPoisson) -> dist.Distribution:
    """A Gaussian's mass below zero stands for a count of zero. Were it dropped, each zero in the data would cost."""
    law = copy.copy(law)
    law.rate = jnp.where(law.rate < 0, 0.0 if isinstance(law, dist.Poisson) else _RATE_OF_ZERO, law.rate)
    return law


def for_real_counts(laws: SensorLaws, *, may_be_negative: bool) -> SensorLaws:
    """What an observation model returned, with its laws for counts made to take any state."""

    def relaxed(law: dist.Distribution) -> dist.Distribution:
        if type(law) is dist.Independent:
            return dist.Independent(relaxed(law.base_dist), law.reinterpreted_batch_ndims)
        if may_be_negative and type(law) in (dist.Poisson, dist.NegativeBinomial2):
            return _without_negative_mean(law)
        return _KINDS[type(law)].of(law) if type(law) in _KINDS else law

    if isinstance(laws, Mapping):
        return {name: relaxed(law) for name, law in laws.items()}
    return list(map(relaxed, laws)) if isinstance(laws, list | tuple) else relaxed(laws)
