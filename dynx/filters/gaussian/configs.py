"""The Gaussian filters that a user can choose."""

from jax import Array, lax

from dynx.checks import check_count
from dynx.filters.gaussian import iterated
from dynx.filters.gaussian.chain import GaussianChain
from dynx.filters.gaussian.filter import GaussianFilter
from dynx.filters.gaussian.relinearizing import Relinearizing
from dynx.filters.protocol import FilterConfig, Keep, Kept, refuse_special_states
from dynx.gaussian.algebra import Gaussian
from dynx.gaussian.linearization import Rule, Unscented
from dynx.system.kernel import Kernel
from dynx.system.series import Series, Step, previous_row
from dynx.system.system import System


class ApproximateFilter(GaussianFilter):
    """A Gaussian filter for any model."""

    def prepare(self, system: System) -> FilterConfig:
        refuse_special_states(self, system)
        self.check_moments(system)
        return self

    def most_probable_path(self, system: System, series: Series) -> Array:
        return iterated.mode(system, series, self.smooth(system, series).means())


class EKFConfig(ApproximateFilter):
    """The extended Kalman filter: linearize at the mean. Data that are not Gaussian go by quadrature.

    It has no settings. On a linear model `KFConfig` runs in its place.

    Examples:
        >>> model = dsx.DynamicalModel(
        ...     dist.Normal(0.0, 1.0),
        ...     lambda x, u, t, t_next: dist.Normal(x, 1.0),
        ...     lambda x, u, t: dist.Normal(x + x**3 / 10, 1.0),
        ... )
        >>> with dsx.Filter(dsx.EKFConfig()):
        ...     result = dsx.condition(model, obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> result.method, round(float(result.log_likelihood), 2)
        ('EKFConfig', -3.34)
    """

    def prepare(self, system: System) -> FilterConfig:
        _refuse_blind_linearization(self, system.observation)
        return super().prepare(system)


def _refuse_blind_linearization(config: FilterConfig, observation: Kernel) -> None:
    if observation.hides_state_in_spread:
        raise ValueError(
            f"{type(config).__name__} cannot learn from these data: "
            "the observation's mean does not depend on the state. "
            "Use QuadratureConfig() or PFConfig()."
        )


class IteratedEKFConfig(EKFConfig):
    """The EKF, relinearized `iterations` times: each update under a filter, the whole path under a smoother.

    Args:
        iterations: How many times to linearize, at least 1. One is the EKF.

    Examples:
        >>> model = dsx.DynamicalModel(
        ...     dist.Normal(0.0, 1.0),
        ...     lambda x, u, t, t_next: dist.Normal(x, 1.0),
        ...     lambda x, u, t: dist.Normal(x + x**3 / 10, 1.0),
        ... )
        >>> with dsx.Filter(dsx.IteratedEKFConfig(iterations=3)):
        ...     result = dsx.condition(model, obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> result.method, round(float(result.log_likelihood), 2)
        ('IteratedEKFConfig', -3.55)
    """

    iterations: int = 10

    def __post_init__(self) -> None:
        check_count("iterations", self.iterations)

    def update_group(self, system: System, state: Gaussian, step: Step) -> tuple[Gaussian, Array]:
        once = super().update_group
        if self.integrates(system.observation) or system.observation.is_linear:
            return once(system, state, step)

        def again(centre: Array, _: None) -> tuple[Array, None]:
            return once(system, state, step._replace(centre=centre))[0].mean[: system.size], None

        centre, _ = lax.scan(again, state.mean[: system.size], length=self.iterations - 1)
        return once(system, state, step._replace(centre=centre))

    def smooth(self, system: System, series: Series) -> GaussianChain:
        def again(last: iterated.Iterate, _: None) -> tuple[iterated.Iterate, None]:
            return iterated.iterate(system, series, last), None

        first = iterated.begin(super().smooth(system, series).means())
        last, _ = lax.scan(again, first, length=self.iterations - 1)
        return iterated.relinearized(system, series, last.path)


class UKFConfig(ApproximateFilter, Relinearizing):
    """The unscented Kalman filter. Data that are not Gaussian go by quadrature.

    With d states, the sigma points lie `alpha * sqrt(d + kappa)` standard deviations from the mean.

    Args:
        alpha: Scales the points' distance from the mean.
        beta: Adds to the weight of the central point in the covariance.
        kappa: The default, `max(3 - d, 0)`, matches a Gaussian's fourth moments where no weight need be
            negative to do so.

    Examples:
        >>> model = dsx.DynamicalModel(
        ...     dist.Normal(0.0, 1.0),
        ...     lambda x, u, t, t_next: dist.Normal(x, 1.0),
        ...     lambda x, u, t: dist.Normal(x + x**3 / 10, 1.0),
        ... )
        >>> with dsx.Filter(dsx.UKFConfig()):
        ...     result = dsx.condition(model, obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> result.method, round(float(result.log_likelihood), 2)
        ('UKFConfig', -3.43)
    """

    alpha: float = 1.0
    beta: float = 0.0
    kappa: float | None = None

    @property
    def rule(self) -> Unscented:
        return Unscented(self.alpha, self.beta, self.kappa)

    def prepare(self, system: System) -> FilterConfig:
        _refuse_blind_linearization(self, system.observation)
        spread = self.rule.spread(system.size)
        if spread <= 0 or spread + (self.beta - self.alpha**2) * system.size < 0:
            raise ValueError(f"{self} gives negative variances with {system.size} states. Raise beta or kappa.")
        return super().prepare(system)


class QuadratureConfig(ApproximateFilter, Relinearizing):
    """Moment matching by quadrature, for counts, heavy tails, volatility and other such data.

    The prediction is unscented.

    Args:
        n_nodes: The number of nodes, at least 3, in each direction of the state that the data depend on.
            By default it is 48 for one direction, 16 for two, and fewer for more.

    Examples:
        >>> model = dsx.DynamicalModel(
        ...     dist.Normal(0.0, 1.0),
        ...     lambda x, u, t, t_next: dist.Normal(x, 1.0),
        ...     lambda x, u, t: dist.Poisson(jnp.exp(x)),
        ... )
        >>> with dsx.Filter(dsx.QuadratureConfig(n_nodes=32)):
        ...     result = dsx.condition(model, obs_times=[0, 1], obs_values=[1, 3])
        >>> result.method, round(float(result.log_likelihood), 2)
        ('QuadratureConfig', -3.99)
    """

    n_nodes: int | None = None

    def __post_init__(self) -> None:
        if self.n_nodes is not None:
            check_count("n_nodes", self.n_nodes, least=3)

    @property
    def rule(self) -> Rule:
        return Unscented()

    @property
    def quadrature_nodes(self) -> int | None:
        return self.n_nodes

    def integrates(self, observation: Kernel) -> bool:
        return not observation.is_linear


class OnePass(ApproximateFilter, Relinearizing):
    """The ODE filter's own likelihood: the EKF, with each solve starting from the filtered mean."""


class Fenrir(ApproximateFilter):
    """Fenrir's likelihood: solve the ODE without the data, then filter the data along that solution.

    See Tronarp, Bosch and Hennig (2022), "Fenrir: physics-enhanced regression for initial value problems".
    """

    def _along_solution(self, system: System, series: Series) -> Series:
        def solve(x: Array, step: Step) -> tuple[Array, Array]:
            moved = self.linear_move(system, Gaussian.point(x), step).at_centre.mean
            return moved, moved

        _, solution = series.scan(solve, self.start(system, series).mean)
        return series.with_rows(centre_before=previous_row(solution))

    def run(self, system: System, series: Series, keep: Keep[Gaussian, Kept]) -> tuple[Gaussian, Kept]:
        return super().run(system, self._along_solution(system, series), keep)

    def smooth(self, system: System, series: Series) -> GaussianChain:
        return super().smooth(system, self._along_solution(system, series))
