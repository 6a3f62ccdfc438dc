"""Many events at a time, for counts that are too large to follow one by one.

A leap is two Poisson draws, of which the second makes up for how the first has changed the rates. That is of second
order in the mean and the variance: see Hu, Li and Min (2011), "A weak second order tau-leaping method for chemical
kinetic systems". The mean is taken from a Runge–Kutta step, since in a large population little noise hides its error.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.gaussian.linear_sde import fastest_rate
from dynx.models.count_draws import poisson, standard_gamma
from dynx.system.reactions.events import Path, Stretch, is_running, window_ahead
from dynx.system.reactions.network import Network
from dynx.system.reactions.steps import turns

# A leap, as a part of the fastest time constant. A variance is then right to about 1%.
_LEAP_IN_TIME_CONSTANTS = 0.15
# Gamma noise with less variance than this is none.
_LEAST_VARIANCE = 1e-12


def _fired(network: Network, key: Array, x: Array, means: Array, dt: Array) -> Array:
    """`x` after Poisson counts with these `means` over `dt`, each cut to what there is to take."""
    stoichiometry = network.stoichiometry
    means = jnp.maximum(means, 0)
    if network.variances is not None:
        key, noise_key = jax.random.split(key)
        shape = jnp.maximum(dt / jnp.maximum(network.variances, _LEAST_VARIANCE * dt), _LEAST_VARIANCE)
        means = means.at[np.array(network.noisy)].multiply(standard_gamma(noise_key, jnp.nan_to_num(shape)) / shape)
    counts = poisson(key, means)
    free = np.flatnonzero(~stoichiometry.takes)
    x += counts[free] @ stoichiometry.changes[free]
    for own in turns(stoichiometry):
        x += jnp.minimum(counts[own], jnp.floor(stoichiometry.supplies(x, own))) @ stoichiometry.changes[own]
    return x


def _leap(stretch: Stretch, path: Path, key: Array) -> Path:
    network, x = stretch.network, path.x
    changes = network.stoichiometry.changes

    def rates(x: Array, at: Array) -> Array:
        return stretch.dt * network.mean_rates(*stretch.point(x, at))

    def longest(x: Array) -> Array:
        return _LEAP_IN_TIME_CONSTANTS / fastest_rate(jax.jacfwd(lambda x: rates(x, path.at) @ changes)(x))

    first = rates(x, path.at)
    width = jnp.fmin(path.width, longest(x))
    width = jnp.fmin(width, longest(jnp.maximum(x + width * first @ changes, 0)))
    window = window_ahead(stretch, path._replace(width=width))
    half = window.width / 2
    second = rates(x + half * first @ changes, path.at + half)
    third = rates(x + half * second @ changes, path.at + half)
    fourth = rates(x + 2 * half * third @ changes, path.at + 2 * half)
    means = half * (first + 2 * second + 2 * third + fourth) / 3

    keys = jax.random.split(jax.random.fold_in(key, path.steps.astype(jnp.uint32)))

    # The two draws are one piece of code, which is compiled once.
    def draw(x: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        key, is_second = own
        rest = means - half * first + 2 * half * (rates(x, path.at + half) - second)
        return _fired(network, key, x, jnp.where(is_second, rest, half * first), half * stretch.dt), None

    after, _ = lax.scan(draw, x, (keys, np.array([False, True])))
    is_undefined = window.undefined_at >= 0
    failed = is_undefined | (jnp.isnan(after).any() & (half > 0)) | (path.steps >= stretch.most_steps)
    at = jnp.where(window.width >= 1 - path.at, 1.0, path.at + window.width)
    at = jnp.where(is_undefined, window.undefined_at, at)
    return Path(jnp.where(failed | (half == 0), x, after), at, window.next_width, path.steps + 1, 1.0 * failed)


def through_leaps(stretch: Stretch, path: Path, key: Array) -> Path:
    """The path at the end of the stretch. It has no derivative."""
    stretch, path = lax.stop_gradient((stretch, path))
    return lax.while_loop(is_running, lambda path: _leap(stretch, path, key), path)
