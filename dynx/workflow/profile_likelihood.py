"""A profile likelihood, and the confidence interval that it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from dynx.workflow.adjusted_interval import Interval
from dynx.workflow.names import named_entries, named_leaves
from dynx.workflow.objective import Objective
from dynx.workflow.optimizer import minimize
from dynx.workflow.point_estimate import Optimum, find_optimum
from dynx.workflow.posterior_draws import Trace
from dynx.workflow.profile_path import ProfilePath, ProfilePoint
from dynx.workflow.progress import progress

if TYPE_CHECKING:
    import pandas as pd

# The profile is followed until it is this far below the interval's cutoff.
_SPARE_FALL = 1.0
# A point that is this much higher than the maximum shows that the search had found a lesser one.
_HIGHER = 1e-3
# The ends of an interval are found to within this share of their places.
_END_TOLERANCE = 1e-7
# The place of a given value is sought this many doublings away, at most.
_MOST_DOUBLINGS = 60


@dataclass(frozen=True)
class Profile:
    """What `profile` returns. `to_frame()` makes a table of it.

    Attributes:
        parameter: The name of what was profiled.
        estimate: Its value at the maximum.
        interval: The confidence interval. Where the profile never falls far enough, the end is that of the support.
        cutoff: How far below its maximum the profile is at the ends: 1.92 at the level 0.95, and more under particles.
        values: Where the profile was computed, `(n,)`.
        log_likelihood: The most that it can be at each, `(n,)`. It includes the priors under `method="map"`.
        mcse: The Monte Carlo standard errors of those, `(n,)`; zeros without particles.
        params: The best parameters at each value, `(n,)` for each number, named as in `FitResult.to_frame`.

    Examples:
        >>> values = np.array([2.0, 3.0, 4.0])
        >>> curve = dsx.Profile("level", 3.0, (2.02, 3.98), 1.92, values, -2 * (values - 3) ** 2, np.zeros(3), {})
        >>> float(curve.to_frame().log_likelihood[4.0])
        -2.0
    """

    parameter: str
    estimate: float
    interval: tuple[float, float]
    cutoff: float
    values: np.ndarray
    log_likelihood: np.ndarray
    mcse: np.ndarray
    params: dict[str, np.ndarray]

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each value: the log-likelihood, its error and the other parameters."""
        import pandas as pd

        others = {name: values for name, values in self.params.items() if name != self.parameter}
        columns = {"log_likelihood": self.log_likelihood, "mcse": self.mcse} | others
        return pd.DataFrame(columns, pd.Index(self.values, name=self.parameter))


def profile(
    model: Callable[..., object],
    parameter: str,
    *args: object,
    values: ArrayLike | None = None,
    level: float = 0.95,
    method: str = "mle",
    init_values: Mapping[str, object] | None = None,
    n_starts: int | None = None,
    correct: bool = True,
    rng_key: Array | None = None,
    progress_bar: bool = True,
    **kwargs: object,
) -> Profile:
    """The likelihood of one number, maximized over all other parameters, and its confidence interval.

    It starts from the maximum that `fit` finds, and follows the profile down both sides. Under `PFConfig` the points
    are noisy, so they are smoothed and the interval is widened for the noise (Ionides and others, 2017).

    Args:
        model: A NumPyro model, under its handlers.
        parameter: The name of a parameter or a `numpyro.deterministic` site, or of one entry, as in `"scales[0]"`.
        *args: The model's arguments.
        values: Where to report the profile. By default, at about a dozen points that cover the interval. The interval
            does not depend on them.
        level: The interval's confidence level.
        method: `"mle"` leaves the priors out and keeps only their supports. `"map"` profiles the posterior density.
        init_values: Where the search for the maximum starts, as for `fit`.
        n_starts: The number of such searches, as for `fit`.
        correct: Whether to check approximate methods around the maximum.
        rng_key: The key for the starts and the particles; a fixed one by default.
        progress_bar: Whether a call that takes more than a few seconds shows its progress.
        **kwargs: The model's keyword arguments.

    Returns:
        The profile, with its `interval`.

    Raises:
        ValueError: If an approximate method is so far off that its profile would mislead.

    Examples:
        >>> @dsx.Filter()
        ... def model(y):
        ...     level = numpyro.param("level", 0.0)
        ...     dynamics = dsx.LTI_discrete(1, 0, 1, 1, initial_mean=level, initial_cov=0)
        ...     dsx.sample("y", dynamics, obs_times=range(4), obs_values=y)
        >>> print(np.round(dsx.profile(model, "level", [1.0, 2.0, 3.0, 6.0]).interval, 3))
        [2.02 3.98]
    """
    from scipy.special import ndtri

    if not isinstance(parameter, str):
        raise TypeError('profile takes the name after the model: dsx.profile(model, "beta", *args).')
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, got {level!r}.")
    wanted = None if values is None else np.atleast_1d(np.asarray(values, float))
    if wanted is not None and not (wanted.ndim == 1 and wanted.size and np.isfinite(wanted).all()):
        raise ValueError(f"values must be a list of finite numbers, got {values!r}.")
    cutoff = float(ndtri((1 + level) / 2) ** 2 / 2)

    with jax.enable_x64(True), progress("profile", "evaluations", show=progress_bar) as bar:
        objective = Objective(lambda: model(*args, **kwargs), method, init_values, bar)
        quantity = _quantity(objective, parameter)
        optimum = find_optimum(objective, n_starts, rng_key, correct=correct)
        if optimum.verdict == "corrected":
            raise ValueError(
                "The likelihood is approximate, and off by enough to move the interval. Use Filter(GridConfig()) or "
                "Filter(PFConfig(guided=True)). correct=False profiles the approximation."
            )
        path, ends = _followed(objective, optimum, quantity, cutoff)
        points = sorted(path.points, key=lambda point: point.place)
        if wanted is not None:
            points = _points_at(path, wanted)
        params = [named_entries(jax.device_get(objective.params_at(point.flat))) for point in points]
        heights = np.array([point.height for point in points])
        return Profile(
            parameter=parameter,
            estimate=path.value_at(ends.best),
            interval=(path.value_at(ends.low), path.value_at(ends.high)),
            cutoff=float(ends.cutoff),
            values=np.array([point.value for point in points]) if wanted is None else wanted,
            log_likelihood=heights[:, 0],
            mcse=heights[:, 1],
            params={name: np.array([own[name] for own in params]) for name in params[0]},
        )


def _quantity(objective: Objective, name: str) -> Callable[[Array], Array]:
    """The number of this name, as a function of the unconstrained parameters."""

    def candidates(trace: Trace) -> dict[str, Array]:
        return {k: site["value"] for k, site in trace.items() if k in objective.free or site["type"] == "deterministic"}

    names = list(named_entries(candidates(objective.trace)))
    if name not in names:
        shown = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
        raise ValueError(f"profile takes one number, and the model has none named {name!r}. It has {shown}.")

    def quantity(flat: Array) -> Array:
        leaves = named_leaves(candidates(objective.trace_at(flat))).values()
        return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in leaves])[names.index(name)]

    return quantity


def _followed(
    objective: Objective, optimum: Optimum, quantity: Callable[[Array], Array], cutoff: float
) -> tuple[ProfilePath, Interval]:
    """The profile down both sides, and the interval in its places."""
    path = ProfilePath(objective, optimum.minimum, optimum.particles, quantity)
    edges = {sign: path.walk(sign, cutoff + _SPARE_FALL) for sign in (-1, 1)}
    if optimum.particles:
        ends = path.adjusted(cutoff)
        if ends.cutoff > cutoff + _SPARE_FALL / 2:
            edges = {sign: path.walk(sign, ends.cutoff + _SPARE_FALL) for sign in (-1, 1)}
            ends = path.adjusted(cutoff)
    elif path.top.height.value > path.points[0].height.value + _HIGHER:
        return _followed(objective, Optimum(minimize(objective.loss, path.top.flat)), quantity, cutoff)
    else:
        ends = Interval(0.0, _crossing(path, -1, cutoff), _crossing(path, 1, cutoff), cutoff)
    low, high = (
        edge if np.isinf(end) and edge is not None else end
        for end, edge in ((ends.low, edges[-1]), (ends.high, edges[1]))
    )
    return path, ends._replace(low=low, high=high)


def _crossing(path: ProfilePath, sign: int, cutoff: float) -> float:
    """The outermost place on one side at which a smooth profile has fallen by `cutoff`."""
    from scipy.optimize import brentq

    level = path.points[0].height.value - cutoff
    side = sorted((point for point in path.points if sign * point.place >= 0), key=lambda point: abs(point.place))
    inner = max(number for number, point in enumerate(side) if point.height.value > level)
    if inner == len(side) - 1:
        return sign * np.inf
    places = side[inner].place, side[inner + 1].place
    return float(brentq(lambda place: path.point_at(place).height.value - level, *places, rtol=_END_TOLERANCE))


def _points_at(path: ProfilePath, values: np.ndarray) -> list[ProfilePoint]:
    """They are found from the maximum outward, so that each has a neighbour to start from."""
    places = [_place_of(path, value) for value in values]
    found = {}
    for place in sorted(places, key=abs):
        found[place] = path.point_at(place)
        if np.isfinite(found[place].height.value):
            path.points.append(found[place])
    return [found[place] for place in places]


def _place_of(path: ProfilePath, value: float) -> float:
    from scipy.optimize import brentq

    sign = 1 if value > path.value_at(0.0) else -1
    near = 0.0
    for far in sign * 2.0 ** np.arange(-_MOST_DOUBLINGS // 2, _MOST_DOUBLINGS):
        if sign * (path.value_at(far) - value) > 0:
            return float(brentq(lambda place: path.value_at(place) - value, near, far, xtol=1e-300))
        near = far
    raise ValueError(f"values must lie inside the parameter's support, and {value:g} does not.")
