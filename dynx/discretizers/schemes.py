"""Discretization schemes. Each is a function from a continuous evolution to a discrete one.

Those for SDEs give a Gaussian law for the state after a step, exactly for a linear one and approximately for any
other. For the methods see Särkkä and Solin (2019), "Applied Stochastic Differential Equations". Local linearization
is after Shoji and Ozaki (1998), "Estimation for nonlinear stochastic differential equations by a local
linearization method".
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dynx.aliases import Control, Real
from dynx.models.evolutions import ContinuousTimeStateEvolution, DiscreteTimeStateEvolution
from dynx.models.factored_normal import FactoredNormal
from dynx.models.first_order import FirstOrderEvolution, first_order
from dynx.models.reactions import ReactionStateEvolution
from dynx.system.discretization import NO_TRIGGERS
from dynx.system.reactions.steps import EulerMultinomial
from dynx.system.transitions.exact import exact_step, tangent_step
from dynx.system.transitions.field import Field
from dynx.system.transitions.moments import MomentEvolution


def _scheme(step: Callable[..., FactoredNormal], evolution: ContinuousTimeStateEvolution) -> DiscreteTimeStateEvolution:
    """The evolution that takes `step`, at one time or at many with time as the last axis."""
    single = functools.partial(step, first_order(evolution))
    if evolution.triggers:
        raise ValueError(NO_TRIGGERS)

    def transition(x: Array, u: Control, t_now: Real, t_next: Real) -> FactoredNormal:
        x = jnp.atleast_1d(jnp.asarray(x, float))
        if x.ndim == 1:
            return single(x, u, t_now, t_next)

        def arrays(x: Array, u: Control, t_now: Array, t_next: Array) -> tuple[Array, Array, Array]:
            law = single(x, u, t_now, t_next)
            return law.loc, law.covariance_matrix, law.factor

        times = [jnp.broadcast_to(jnp.asarray(t, float), x.shape[1:]) for t in (t_now, t_next)]
        control_axis = 1 if u is not None and jnp.ndim(u) == 2 else None
        return FactoredNormal(*jax.vmap(arrays, in_axes=(1, control_axis, 0, 0))(x, u, *times))

    return DiscreteTimeStateEvolution(transition)


def _euler_step(evolution: FirstOrderEvolution, x: Array, u: Control, t_now: Real, t_next: Real) -> FactoredNormal:
    dt = t_next - t_now
    noise = evolution.noise(x, u, t_now)
    return FactoredNormal(x + evolution.drift(x, u, t_now) * dt, noise.cov * dt, noise.factor * jnp.sqrt(dt))


def euler_maruyama(cte: ContinuousTimeStateEvolution) -> DiscreteTimeStateEvolution:
    """N(x + drift·dt, L Q Lᵀ dt), with dt = `t_next - t_now`. Its bias is in proportion to dt.

    The result also takes many time points at once: `x` `(d, T)`, `u` `(c, T)` and times `(T,)` give one
    Gaussian with batch shape `(T,)`.

    Args:
        cte: The continuous evolution.

    Returns:
        An evolution that takes `x` `(d,)`, `u` and two times, and gives a Gaussian over `(d,)`.

    Examples:
        >>> step = dsx.euler_maruyama(dsx.ContinuousTimeStateEvolution(lambda x, u, t: -x, 1.0))
        >>> step(jnp.array([2.0]), None, 0.0, 0.25).mean.tolist()
        [1.5]
    """
    return _scheme(_euler_step, cte)


def _checked_exact_step(
    evolution: FirstOrderEvolution, x: Array, u: Control, t_now: Real, t_next: Real
) -> FactoredNormal:
    field = Field.of(evolution, x, u)
    if not (field.is_linear and field.is_autonomous):
        raise ValueError(
            "exact_linear needs a drift that is linear in the state, a constant diffusion and no use of t. "
            "Use local_linearization or moment_matching, or Filter() with no Discretizer."
        )
    return exact_step(evolution, x, u, t_now, t_next)


def exact_linear(cte: ContinuousTimeStateEvolution) -> DiscreteTimeStateEvolution:
    """The exact transition of a linear, time-invariant SDE, over a gap of any length.

    Args:
        cte: The continuous evolution: a drift that is linear in the state, a constant diffusion, no use of `t`.

    Returns:
        An evolution that takes `x` `(d,)`, `u` and two times, and gives a Gaussian over `(d,)`.

    Examples:
        >>> step = dsx.exact_linear(dsx.ContinuousTimeStateEvolution(lambda x, u, t: -x, 1.0))
        >>> round(float(step(jnp.array([1.0]), None, 0.0, 1.0).mean[0]), 3)  # exp(-1)
        0.368
    """
    return _scheme(_checked_exact_step, cte)


def local_linearization(cte: ContinuousTimeStateEvolution) -> DiscreteTimeStateEvolution:
    """The exact transition of the SDE linearized at the start of each step.

    Args:
        cte: The continuous evolution.

    Returns:
        An evolution that takes `x` `(d,)`, `u` and two times, and gives a Gaussian over `(d,)`.

    Examples:
        >>> step = dsx.local_linearization(dsx.ContinuousTimeStateEvolution(lambda x, u, t: -x, 1.0))
        >>> round(float(step(jnp.array([1.0]), None, 0.0, 1.0).mean[0]), 3)  # exp(-1)
        0.368
    """
    return _scheme(tangent_step, cte)


def moment_matching(cte: ContinuousTimeStateEvolution) -> DiscreteTimeStateEvolution:
    """The Gaussian that the moment equations give, integrated with error control.

    Args:
        cte: The continuous evolution.

    Returns:
        An evolution that takes `x` `(d,)`, `u` and two times, and gives a Gaussian over `(d,)`.

    Examples:
        >>> step = dsx.moment_matching(dsx.ContinuousTimeStateEvolution(lambda x, u, t: -x, 1.0))
        >>> round(float(step(jnp.array([1.0]), None, 0.0, 1.0).mean[0]), 3)  # exp(-1)
        0.368
    """
    return MomentEvolution(first_order(cte))


def euler_multinomial(cte: ContinuousTimeStateEvolution) -> DiscreteTimeStateEvolution:
    """Steps of reactions, with each rate held at its value at the step's start. Its bias is in proportion to dt.

    Reactions that take one from the same state compete in one multinomial draw, so no count goes below zero. Those
    that take from none are Poisson, and one that takes several at once is a binomial draw from what is left.
    It serves `PFConfig` and `simulate`, at a cost that does not grow with the counts.

    Args:
        cte: A `ReactionStateEvolution`.

    Returns:
        An evolution that takes `x` `(d,)`, `u` and two times, and draws the next state with `numpyro.sample`.

    Examples:
        >>> deaths = dsx.ReactionStateEvolution([[-1]], lambda x, u, t: 50.0 * x)
        >>> with numpyro.handlers.seed(rng_seed=0):
        ...     dsx.euler_multinomial(deaths)(jnp.array([100]), None, 0.0, 1.0).tolist()
        [0.0]
    """
    if not isinstance(cte, ReactionStateEvolution):
        raise TypeError("euler_multinomial takes a ReactionStateEvolution. For an SDE, use euler_maruyama.")
    return EulerMultinomial(cte)
