"""Pick a filter from the model's structure."""

from dynx.filters import in_logs, structure
from dynx.filters.discrete.hmm import HMMConfig
from dynx.filters.ensemble import EnKFConfig
from dynx.filters.gaussian import sensor_blocks
from dynx.filters.gaussian.configs import (
    ApproximateFilter,
    EKFConfig,
    Fenrir,
    IteratedEKFConfig,
    OnePass,
    QuadratureConfig,
    UKFConfig,
)
from dynx.filters.gaussian.giving_way import GivingWay
from dynx.filters.gaussian.quadrature import joint_directions
from dynx.filters.grid.config import GridConfig, obstacle
from dynx.filters.linear.config import KFConfig
from dynx.filters.protocol import FilterConfig
from dynx.filters.switching import SwitchingConfig
from dynx.system.system import System

# On a linear model these are the Kalman filter, whose passes are faster and serve a diffuse start.
_EXACT_IF_LINEAR = (EKFConfig, IteratedEKFConfig, UKFConfig, QuadratureConfig, OnePass, Fenrir)


def choose_filter(config: FilterConfig | None, system: System) -> FilterConfig:
    """The filter that will run, given the one that the user named, if any."""
    if system.observation.is_censored and system.diffuse:
        raise ValueError("A Diffuse start needs the Kalman filter, and that takes no censored data. Use a wide Normal.")
    if system.observation.is_censored and config is not None:
        _refuse_unless_it_honours_censoring(config)
    if config is None:
        config = _default_config(system)
    elif type(config) in _EXACT_IF_LINEAR and system.is_linear and not system.regimes:
        config.prepare(system.replace(diffuse=0))  # its settings must still make sense
        config = KFConfig()
    elif type(config) is OnePass:
        # `ODEFilter` names no filter, so it gets the same care.
        config = _with_grid_if_in_doubt(config, system)
    return config.prepare(system)


def name_of(config: FilterConfig) -> str:
    """What a filter is called before it has seen any data."""
    return type(config.gaussian if isinstance(config, GivingWay) else config).__name__


def _refuse_unless_it_honours_censoring(config: FilterConfig) -> None:
    """A user's own `update` may take limits for values, so its class must say that it does not."""
    if isinstance(config, SwitchingConfig):
        _refuse_unless_it_honours_censoring(config.within)
    name = type(config).__name__
    if isinstance(config, KFConfig | EnKFConfig):
        raise ValueError(f"{name} cannot serve censored data. Use Filter() with no config, or PFConfig().")
    if not type(config).update.__module__.startswith("dynx.") and not getattr(config, "honours_censoring", False):
        raise ValueError(
            f"{name} has an update of its own, which may ignore censored=. If it scores the data by "
            "system.observation.log_prob, or reads step.here.censored, set honours_censoring = True in the class."
        )


def _default_config(system: System) -> FilterConfig:
    """The exact method if there is one, else the fastest deterministic one that can be right."""
    if system.categories:
        return HMMConfig()
    if system.is_linear and not system.regimes:
        return KFConfig()
    if spot := structure.blind_spot(system):
        return _instead_of_gaussian(system, spot)
    in_spread = structure.has_state_only_in_spread(system.observation, system.size)
    # Quadrature is trusted with volatility alone. Beside a mean, the two states' joint law is a funnel.
    if in_spread and not system.observation.hides_state_in_spread and _suits_grid(system):
        return GridConfig()
    gaussian = QuadratureConfig() if in_spread or _suits_quadrature(system) else UKFConfig()
    return SwitchingConfig(gaussian) if system.regimes else _with_grid_if_in_doubt(gaussian, system)


def _suits_grid(system: System) -> bool:
    return not (system.regimes or system.diffuse or obstacle(system))


def _with_grid_if_in_doubt(gaussian: ApproximateFilter, system: System) -> FilterConfig:
    return GivingWay(gaussian) if _suits_grid(system) and structure.may_stray(system) else gaussian


def _instead_of_gaussian(system: System, spot: str) -> FilterConfig:
    if _suits_grid(system):
        return GridConfig()
    if in_logs.applies(system):
        return in_logs.InLogs(QuadratureConfig())
    if system.regimes:
        raise ValueError(
            f"This model has regimes and {spot}, so no filter here is right for it. "
            "SwitchingConfig() holds one Gaussian for each regime, if that is near enough."
        )
    raise ValueError(
        f"This model has {spot}, which a Gaussian filter cannot follow, and a grid cannot serve "
        f"{obstacle(system) or 'a Diffuse start'}. Use LatentPath(), or PFConfig() with PMMH."
    )


def _suits_quadrature(system: System) -> bool:
    observation = system.observation
    if not observation.is_gaussian or observation.hides_state_in_spread:
        return True
    # Quadrature needs a density, which only `Normal` is sure to have.
    if observation.is_linear or not observation.is_diagonal:
        return False
    return joint_directions(observation, system.size) == 1 or sensor_blocks.applies(system)
