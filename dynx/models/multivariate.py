"""Parts that tie several sensors together: common factors, and correlated shocks.

See Durbin and Koopman (2012), Time Series Analysis by State Space Methods, chapter 3.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.aliases import Control, Numbers, Real
from dynx.checks import as_covariance, as_matrix, is_traced
from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import checked
from dynx.models.components import Component, Part, Stack, as_component

# How far a correlation matrix's diagonal may be from one, which allows for single precision.
_UNIT_TOLERANCE = 1e-5


class Factors(Stack):
    """A few hidden series that many sensors share: they add `loadings @ factors`.

    `result.components` holds the factors themselves, numbered if there are several. Fix either a factor's scale or one
    of its loadings. For a factor with a diffuse start, fix a loading: its likelihood grows as they all shrink.

    Args:
        factors: Their dynamics: any part, such as a `VectorAutoregression`, or a list of k independent ones.
        loadings: `(m, k)`, or `(m,)` for one factor.

    Examples:
        >>> cycle = dsx.Factors(dsx.Autoregression([0.8], scale=1.0), loadings=[0.9, 0.5, -0.2])
        >>> dsx.structural({"cycle": cycle}, noise_scale=0.3).observation_dim
        3
    """

    def __init__(self, factors: Part, loadings: Numbers) -> None:
        part = as_component("Factors' first argument", factors)
        super().__init__([part])
        self.loadings = as_matrix(f"With {part.width} factors, loadings", loadings, columns=part.width)

    @property
    def width(self) -> int:
        return len(self.loadings)

    def share(self, x: Array, u: Control) -> Array:
        return self.loadings @ self.reports(x, u)

    def reports(self, x: Array, u: Control) -> Array:
        return super().share(x, u)

    def labels(self, sensors: Sequence[str]) -> Sequence[str]:
        return [str(i) for i in range(super().width)]


class Correlated(Stack):
    """A part for each sensor, whose shocks are correlated: seemingly unrelated time series.

    Args:
        parts: m parts of one kind. If each has several shocks, as a `Trend` has, only like ones are correlated.
        correlation: `(m, m)`.

    Examples:
        >>> levels = dsx.Correlated([dsx.Level(0.1), dsx.Level(0.3)], correlation=[[1, 0.8], [0.8, 1]])
        >>> dsx.structural({"level": levels}, noise_scale=0.5).observation_dim
        2
    """

    def __init__(self, parts: Sequence[Component], correlation: Numbers) -> None:
        is_list = isinstance(parts, list | tuple) and len(parts) > 0
        if not is_list or not all(isinstance(part, Component) and part.size and not part.priors for part in parts):
            raise TypeError("Correlated takes a list of parts that move in steps, such as dsx.Level.")
        super().__init__(parts)
        self.correlation = as_covariance("correlation", as_matrix("correlation", correlation, len(parts)), len(parts))
        if not is_traced(self.correlation) and abs(np.diag(self.correlation) - 1).max() > _UNIT_TOLERANCE:
            raise ValueError("correlation must have ones on its diagonal. The parts hold the scales.")

    def step(self, dt: Real) -> Conditional:
        counts = [part.step(dt).at_centre.factor.shape[1] for part in self.parts]
        if len(set(counts)) > 1:
            raise ValueError(f"Correlated needs parts with equally many shocks, and these have {counts}.")
        slope, noise = super().step(dt)
        cov, root = (jnp.kron(matrix, jnp.eye(counts[0])) for matrix in checked(jnp.asarray(self.correlation, float)))
        return Conditional(slope, Gaussian(noise.mean, noise.factor @ cov @ noise.factor.T, noise.factor @ root))

    # The parts' starts are correlated too.
    start_cov = Component.start_cov
