"""Particle marginal Metropolis–Hastings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model

from dynx.effects.plates import FilterNoise
from dynx.tracing.loops import select

# A noisy likelihood lowers the best acceptance rate from the usual 0.23.
_TARGET_ACCEPTANCE = 0.15


class PMMHState(NamedTuple):
    """The chain's position, the estimate that was accepted with it, and the proposal's adaptation."""

    i: Array
    z: dict[str, Array]
    potential_energy: Array
    mean_accept_prob: Array
    mean: Array
    cov: Array
    log_step: Array
    rng_key: Array


class PMMH(numpyro.infer.mcmc.MCMCKernel):
    """A NumPyro kernel whose draws are exact though a particle filter's likelihood is noisy.

    Each proposal gets fresh filter noise, and the current point keeps its estimate. The random walk
    learns its shape in warm-up. It mixes best when the log-likelihood's standard deviation is about one.

    Examples:
        >>> kernel = dsx.PMMH(dsx.Filter(dsx.PFConfig(500))(lambda: None))
        >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=5000)
    """

    sample_field = "z"
    default_fields = ("z",)

    def __init__(self, model: Callable[..., Any], init_strategy: Any = numpyro.infer.init_to_median) -> None:
        self.model, self._init_strategy = model, init_strategy
        self._potential: Any = None
        self._postprocess: Any = None
        self._num_warmup = 0

    def postprocess_fn(self, args: Any, kwargs: Any) -> Any:
        """From unconstrained values to the model's."""
        return self._postprocess(*args, **kwargs)

    def get_diagnostics_str(self, state: PMMHState) -> str:
        """What the progress bar shows."""
        return f"acc. prob={state.mean_accept_prob:.2f}"

    def _energy(self, z: Any, key: Array, args: Any, kwargs: Any) -> Array:
        with FilterNoise(key):
            return self._potential(*args, **kwargs)(z)

    def init(self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> PMMHState:
        """The first state; for vectorized chains, `rng_key` has one key for each."""
        start, self._potential, self._postprocess, _ = initialize_model(
            rng_key,
            self.model,
            init_strategy=self._init_strategy,
            dynamic_args=True,
            model_args=model_args,
            model_kwargs=model_kwargs,
            validate_grad=False,
        )
        self._num_warmup = num_warmup

        def one(key: Array, z: Any) -> PMMHState:
            (key, noise), flat, zero = jax.random.split(key), ravel_pytree(z)[0], jnp.zeros(())
            energy = self._energy(z, noise, model_args, model_kwargs)
            return PMMHState(jnp.array(0), z, energy, zero, flat, 0.01 * jnp.eye(len(flat)), zero, key)

        is_single = numpyro.util.is_prng_key(rng_key)
        return (one if is_single else jax.vmap(one))(rng_key, start.z if init_params is None else init_params)

    def sample(self, state: PMMHState, model_args: Any, model_kwargs: Any) -> PMMHState:
        """One step."""
        if state.i.ndim:
            return jax.vmap(lambda state: self.sample(state, model_args, model_kwargs))(state)
        (flat, unravel), (key, move, noise, coin) = ravel_pytree(state.z), jax.random.split(state.rng_key, 4)
        proposal = flat + jnp.exp(state.log_step) * jnp.linalg.cholesky(state.cov) @ jax.random.normal(move, flat.shape)
        energy = self._energy(unravel(proposal), noise, model_args, model_kwargs)
        chance = jnp.nan_to_num(jnp.minimum(jnp.exp(state.potential_energy - energy), 1.0))
        flat, energy = select(jax.random.uniform(coin) < chance, (proposal, energy), (flat, state.potential_energy))

        warming, offset = state.i < self._num_warmup, flat - state.mean
        rate = jnp.where(warming, 3 / (state.i + 30), 0.0)
        # Noise alone rejects proposals, however short, so the step has a floor.
        log_step = jnp.maximum(state.log_step + rate**0.7 * (chance - _TARGET_ACCEPTANCE), -0.5 * jnp.log(len(flat)))
        count = jnp.where(warming, state.i, state.i - self._num_warmup) + 1
        average = state.mean_accept_prob + (chance - state.mean_accept_prob) / count
        cov = state.cov + rate * (jnp.outer(offset, offset) - state.cov)
        return PMMHState(state.i + 1, unravel(flat), energy, average, state.mean + rate * offset, cov, log_step, key)
