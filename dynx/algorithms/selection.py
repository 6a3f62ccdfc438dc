"""Pick a filter from the model's structure."""

from dynx.algorithms.gaussian_configs import KFConfig, QuadratureConfig, UKFConfig
from dynx.algorithms.hmm import HMMConfig
from dynx.algorithms.kernels import Kernel
from dynx.algorithms.protocol import FilterConfig
from dynx.algorithms.quadrature import joint_directions
from dynx.algorithms.switching import SwitchingConfig
from dynx.algorithms.system import System
from dynx.models.distributions import DiagonalNormal


def default_config(system: System) -> FilterConfig:
    """The exact method if there is one, else the most accurate deterministic one."""
    if system.categories:
        return HMMConfig()
    if system.is_linear and not system.regimes:
        return KFConfig()
    gaussian = QuadratureConfig() if _suits_quadrature(system.observation, system.size) else UKFConfig()
    return SwitchingConfig(gaussian) if system.regimes else gaussian


def _suits_quadrature(observation: Kernel, size: int) -> bool:
    if not observation.is_gaussian or observation.hides_state_in_spread:
        return True
    # Quadrature needs a density, which only `Normal` is sure to have.
    has_density = isinstance(observation.function.abstract, DiagonalNormal)
    return not observation.is_linear and has_density and joint_directions(observation, size) == 1
