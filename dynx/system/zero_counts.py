"""A sensor's density at a count of zero, where a mean such as `rho * x` vanishes and its slope is 0 · ∞."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from dynx.runtime.lanes import map_lanes
from dynx.staging.staged import stage
from dynx.staging.undefined import skipping_undefined
from dynx.system.kernel import Kernel
from dynx.system.scores import only_derivative
from dynx.system.series import Step


def log_probs_of_counts(sensors: Kernel, step: Step, particles: Array) -> Array:
    """The row's log density given each particle. No gradient goes through an operation that has no finite slope."""
    density = stage(lambda x: sensors.log_prob(step.y, x, step.here, step.seen), particles[:, 0])
    guarded = functools.partial(density, apply=functools.partial(skipping_undefined, jnp.asarray(False)))
    return lax.stop_gradient(map_lanes(density)(particles)) + only_derivative(map_lanes(guarded)(particles))
