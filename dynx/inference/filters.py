"""The `Filter` handler, and the configs that it and `Smoother` take."""

from dataclasses import KW_ONLY, replace

from dynx.effects.filter_noise import with_tuned_particles
from dynx.effects.stack import INFER, Handler, Inference, Site
from dynx.filters.discrete.hmm import HMMConfig
from dynx.filters.ensemble import EnKFConfig
from dynx.filters.gaussian.configs import EKFConfig, IteratedEKFConfig, QuadratureConfig, UKFConfig
from dynx.filters.grid.config import GridConfig
from dynx.filters.linear.config import KFConfig
from dynx.filters.particle import PFConfig
from dynx.filters.posterior import Mixture
from dynx.filters.protocol import FilterConfig
from dynx.filters.switching import SwitchingConfig

__all__ = [
    "EKFConfig", "EnKFConfig", "Filter", "FilterConfig", "GridConfig", "HMMConfig", "IteratedEKFConfig", "KFConfig",
    "Mixture", "PFConfig", "QuadratureConfig", "SwitchingConfig", "UKFConfig",
]  # fmt: skip


def check_config(handler: Handler, config: object) -> None:
    """Refuse a first argument that is not a config."""
    if config is not None and not isinstance(config, FilterConfig):
        name = type(handler).__name__
        if isinstance(config, type):
            cure = f"{name}({config.__name__}())"
        else:
            cure = f"{name}()(model) to wrap a model, or @{name}() to decorate it"
        raise TypeError(
            f"{name} takes a config such as EKFConfig(), got {getattr(config, '__name__', config)!r}. Write {cure}."
        )


class Filter(Handler):
    """Integrate the states out by filtering, so that the site's density is the marginal likelihood.

    With no `Discretizer` it integrates a continuous model accurately.

    Args:
        filter_config: The method. By default it is the exact one if there is one, else a deterministic one
            that can learn every state, and `result.method` says which. If there is none, the model is refused.
        record: Whether to add the states' and forces' means and standard deviations as sites.

    Examples:
        >>> with dsx.Filter():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[2.0, 6.0])
        >>> result.method, result.filtered.mean.round(3).tolist()
        ('KFConfig', [[1.0], [4.0]])
    """

    filter_config: FilterConfig | None = None
    _: KW_ONLY
    record: bool = False
    level = INFER

    def __post_init__(self) -> None:
        check_config(self, self.filter_config)

    def rewrite(self, site: Site) -> Site:
        config = with_tuned_particles(self.filter_config, site)
        return replace(site, inference=Inference(config, smooth=False, record=self.record))
