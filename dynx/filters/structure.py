"""What a model's structure says of a Gaussian filter: that it is blind to something, that it may err, or neither."""

import jax
import numpy as np
import numpyro.distributions as dist

from dynx.filters.grid.domain import entry_support
from dynx.models.factored_normal import DiagonalNormal, FactoredNormal, PointMass
from dynx.models.supports import parts_of
from dynx.staging.reads import entries_read, may_fold
from dynx.staging.staged import Staged
from dynx.system.kernel import STATE, Kernel
from dynx.system.system import System
from dynx.system.transitions.equations import field_of

# Gaussians by other names, and an angle, which is near one wherever it does not wrap.
_AS_GOOD_AS_GAUSSIAN = (
    *(FactoredNormal, dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal),
    *(dist.ZeroSumNormal, dist.GaussianRandomWalk, dist.CAR, dist.VonMises),
)
_LINEAR_MAPS = (dist.transforms.AffineTransform, dist.transforms.LowerCholeskyAffine, dist.transforms.ZeroSumTransform)
# Sensors of these families can leave the state with two peaks, or with a flat top.
_OUTLYING = (
    *(dist.StudentT, dist.MultivariateStudentT, dist.Cauchy, dist.Laplace, dist.AsymmetricLaplace, dist.Uniform),
    *(dist.MixtureSameFamily, dist.MixtureGeneral),
)


def blind_spot(system: System) -> str | None:
    """What no Gaussian filter can see in this model, in words that follow "This model has"."""
    step = system.transition.motion
    if isinstance(step, Kernel) and step.has_density and not _is_gaussian(law := step.function.abstract):
        if entry_support(law).is_discrete:
            return "a state of whole numbers"
        kind = "that are not Gaussian" if entry_support(law) is dist.constraints.real else "within bounds"
        return f"{step.law_name} steps, {kind}" if step.has_moments else f"{step.law_name} steps, with no variance"
    if unseen := _only_in_spread_of_steps(system):
        return f"a state, number {unseen[0]}, that acts only through the size of the steps"
    return None


def _is_gaussian(law: dist.Distribution) -> bool:
    if isinstance(law, _AS_GOOD_AS_GAUSSIAN):
        return True
    if type(law) is dist.TransformedDistribution:
        is_affine = all(isinstance(transform, _LINEAR_MAPS) for transform in law.transforms)
        return is_affine and _is_gaussian(law.base_dist)
    return isinstance(law, dist.Independent | dist.ExpandedDistribution) and _is_gaussian(law.base_dist)


def _read(function: Staged, size: int) -> np.ndarray:
    """Which states any of the result depends on."""
    leaves = jax.tree.leaves(entries_read(function, STATE))
    return np.concatenate([np.zeros((1, size), bool), *(flags.reshape(-1, size) for flags in leaves)]).any(0)


def _spread(kernel: Kernel) -> Staged:
    return kernel.function.part(lambda law: law.scale if kernel.is_diagonal else law.covariance_matrix)


def _only_in_spread_of_steps(system: System) -> list[int]:
    """The states that set the steps' noise, and that no chain of means joins to a sensor."""
    step, size = system.transition.motion, system.size
    if (field := field_of(step)) and field.noise and field.noise.uses(STATE):
        mean, spread = field.drift, field.noise
    elif isinstance(step, Kernel) and step.is_gaussian and not step.is_additive:
        mean, spread = step.function.part(lambda law: law.loc), _spread(step)
    else:
        return []
    drives = entries_read(mean, STATE).copy()
    # One matrix moves the hidden states of all forces, but each drives only its own.
    for force in (system.forces or {}).values():
        own = _read(force.before_link, size)
        drives[own] = own
    seen = _read(system.observation.function, size)
    for _ in range(size):
        seen = seen | drives[seen].any(0)
    return np.flatnonzero(_read(spread, size) & ~seen).tolist()


def has_state_only_in_spread(sensors: Kernel, size: int) -> bool:
    """Whether Gaussian sensors' noise depends on a state that their means do not. Linearizing learns nothing of it."""
    if not isinstance(sensors.function.abstract, FactoredNormal) or sensors.uncensored.is_additive:
        return False
    return bool((_read(_spread(sensors), size) & ~_read(sensors.function.part(lambda law: law.loc), size)).any())


def may_stray(system: System) -> bool:
    """Whether the state's law may be far from Gaussian, or near it, depending on the numbers.

    Left out are linear steps seen through a family with one peak, which quadrature is trusted with, and states with
    no noise, which soon lie along a ridge too thin for a grid.
    """
    if system.is_deterministic:
        return False
    step = system.transition.motion
    if field := field_of(step):
        if field.noise is None:
            return False
    elif not (isinstance(step, Kernel) and step.is_gaussian) or isinstance(step.function.abstract, PointMass):
        return False
    return not system.transition.is_linear or any(map(_may_mislead, system.observation.parts))


def _may_mislead(sensors: Kernel) -> bool:
    law = sensors.function.abstract
    if isinstance(law, FactoredNormal):
        is_volatility = isinstance(law, DiagonalNormal) and sensors.hides_state_in_spread
        return may_fold(sensors.function, STATE) if is_volatility else not sensors.uncensored.is_linear
    return _has_outliers(law) or may_fold(sensors.function, STATE)


def _has_outliers(law: dist.Distribution) -> bool:
    return isinstance(law, _OUTLYING) or any(map(_has_outliers, parts_of(law)))
