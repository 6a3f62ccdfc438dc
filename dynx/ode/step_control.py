"""How large a step may be."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dynx.gaussian.linear_sde import fastest_rate

_SAFETY, _MOST_GROWTH = 0.85, 4.0


class Tolerance(NamedTuple):
    """The error allowed in each entry of the state.

    With no `atol` it is free of units: `rtol` times the smaller of the entry's size and how far it has
    moved, so that a small motion about a large offset is resolved. To that is added a small share of
    `noise`, the spread that random forces give the entry, beside which a finer solve would show nothing.
    """

    rtol: Any
    atol: Any
    start: Array
    moved: Array
    noise: Any

    def after(self, state: Array) -> "Tolerance":
        """The tolerance once the solution has reached `state`."""
        return self._replace(moved=jnp.maximum(self.moved, abs(state - self.start)))

    def error_norm(self, error: Array, before: Array, after: Array, h: Array) -> Array:
        """The size of a step's error; 1 is just acceptable."""
        size, moved = jnp.maximum(abs(before), abs(after)), self.after(after).moved
        if self.atol is None:
            allowed = (
                self.rtol * (jnp.clip(moved, 1e-5 * size, size) + 200 * self.noise)
                + 1e-14 * (abs(self.start) + moved).max()
            )
            # No relative error is small at the instant that an entry leaves zero.
            allowed += jnp.where((self.moved == 0) & (before == 0), 1e-9 * size / h, 0.0)
        else:
            allowed = self.atol + self.rtol * size
        return jnp.sqrt(jnp.mean(jnp.where(error == 0, 0.0, error / allowed) ** 2))

    def rest_ratio(self, after: Array, slope: Array, order: int, h: Array) -> Array:
        """The step over the longest that is safe while some entry is at rest.

        An entry at rest shows no error at any step size, yet its gradient still has to be resolved.
        """

        def ratio(slope: Array) -> Array:
            rate = jnp.stack([fastest_rate(slope[:, k]) ** (1 / (order - k)) for k in range(order)]).sum()
            return jnp.minimum(5 * rate, 64 * h)

        at_rest = (self.after(after).moved <= 1e-9 * abs(after)).any()
        return lax.cond(at_rest, ratio, lambda _: jnp.zeros(()), slope.reshape(len(slope), -1, len(slope)))


def step_factor(error: Array, previous_error: Array, order: int, is_first: Array) -> Array:
    """What to multiply the step by: a proportional-integral rule, or a plain cut after a rejection."""
    log_error = jnp.log(jnp.maximum(error, 1e-10))
    exponent = jnp.where(
        (error > 1) | is_first, -log_error, -0.7 * log_error + 0.3 * jnp.log(jnp.maximum(previous_error, 1e-4))
    )
    least = jnp.where(is_first, 0.01, 0.2)
    return jnp.where(jnp.isnan(error), least, jnp.clip(_SAFETY * jnp.exp(exponent / (order + 1)), least, _MOST_GROWTH))
