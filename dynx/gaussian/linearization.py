"""Rules that replace a nonlinear Gaussian kernel by a linear conditional about a belief's mean."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.factors import attach_derivative, invert, psd_factor
from dynx.tracing.node import Node

Kernel = Callable[[Array], Gaussian]


class Taylor(Node):
    """The tangent at the mean."""

    def __call__(self, kernel: Kernel, belief: Gaussian, additive: bool = False) -> Conditional:
        def mean_and_law(x: Array) -> tuple[Array, Gaussian]:
            law = kernel(x)
            return law.mean, law

        return Conditional(*jax.jacfwd(mean_and_law, has_aux=True)(belief.mean))

    def points(self, mean: Array, cov: Array) -> tuple[Array, Array]:
        """Weights and points that stand for N(mean, cov) in an expectation."""
        return jnp.ones(1), mean[None]


class Unscented(Node):
    """Regression on the sigma points of the scaled unscented transform."""

    alpha: float = 1.0
    beta: float = 0.0
    kappa: float | None = None

    def spread(self, size: int) -> float:
        """The squared distance of the points from the mean, in standard deviations."""
        return self.alpha**2 * (max(size, 3) if self.kappa is None else size + self.kappa)

    def points(self, mean: Array, cov: Array) -> tuple[Array, Array]:
        """Weights and points that stand for N(mean, cov) in an expectation."""
        return self._points(mean, psd_factor(cov))

    def _points(self, mean: Array, root: Array) -> tuple[Array, Array]:
        size, spread = len(mean), self.spread(len(mean))
        weights = jnp.array([1 - size / spread] + [0.5 / spread] * (2 * size))
        return weights, mean + spread**0.5 * jnp.vstack([jnp.zeros(size), root.T, -root.T])

    def __call__(self, kernel: Kernel, belief: Gaussian, additive: bool = False) -> Conditional:
        size, spread = len(belief.mean), self.spread(len(belief.mean))
        root = attach_derivative(belief.squared().factor, belief.cov)
        weights, points = self._points(belief.mean, root)
        laws = jax.vmap(kernel)(points)
        centre, plus, minus = laws.mean[0], laws.mean[1 : size + 1], laws.mean[size + 1 :]
        slope = (plus - minus).T @ invert(root)[0] / (2 * spread**0.5)

        # What the slope leaves unexplained is a sum of squares of second differences, so it has a
        # factor even where the centre's weight is negative.
        bends = ((plus + minus) / 2 - centre).T / spread**0.5
        stretch = (1 + (self.beta - self.alpha**2) * size / spread) ** 0.5
        unexplained = bends + (stretch - 1) * bends.mean(1, keepdims=True)
        if additive:
            cov, factor = kernel(belief.mean)[1:3]
        else:
            cov = jnp.tensordot(weights, laws.cov, 1)
            factor = psd_factor(jax.lax.stop_gradient(cov))
        mean = centre + bends.sum(1) / spread**0.5
        return Conditional(slope, Gaussian(mean, cov + unexplained @ unexplained.T, jnp.hstack([factor, unexplained])))


Rule = Taylor | Unscented
