"""The `Smoother` handler."""

from dataclasses import KW_ONLY, replace

from dynx.effects.filter_noise import with_tuned_particles
from dynx.effects.stack import INFER, Handler, Inference, Site
from dynx.filters.protocol import FilterConfig
from dynx.inference.filters import check_config


class Smoother(Handler):
    """`Filter`, with the same configs and likelihood, plus the states given all the data.

    The backward pass runs only when its results are read, so NUTS's steps cost the same.

    Args:
        smoother_config: The method, as for `Filter`.
        record: Whether to add the states' and forces' means and standard deviations as sites.

    Examples:
        >>> with dsx.Smoother():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[2.0, 6.0])
        >>> result.smoothed.mean.round(3).tolist()
        [[2.0], [4.0]]
    """

    smoother_config: FilterConfig | None = None
    _: KW_ONLY
    record: bool = True
    level = INFER

    def __post_init__(self) -> None:
        check_config(self, self.smoother_config)

    def rewrite(self, site: Site) -> Site:
        config = with_tuned_particles(self.smoother_config, site)
        return replace(site, inference=Inference(config, smooth=True, record=self.record))
