"""Particle marginal Metropolis–Hastings: a random walk on the parameters, scored by a particle filter.

The filter's estimate of the likelihood is unbiased, so a chain that keeps the estimate with which each point was
accepted has the exact posterior as its law. See Andrieu, Doucet and Holenstein (2010), "Particle Markov chain
Monte Carlo methods".
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.infer.gibbs import GIBBS_SITES_KWARG, prototype_trace
from numpyro.infer.util import ModelInfo, initialize_model, unconstrain_fn

from dynx.checks import is_traced
from dynx.effects.filter_noise import FilterNoise, particle_counts, scaled_count, with_noise
from dynx.inference.particle_tuning import tune_particles
from dynx.inference.random_walk import RandomWalk
from dynx.results.result import raw_key
from dynx.runtime.loops import select, take

Model: TypeAlias = Callable[..., object]
ModelArgs: TypeAlias = tuple[object, ...]
ModelKwargs: TypeAlias = Mapping[str, object]
# The parameters, by site.
Values: TypeAlias = dict[str, Array]
# From unconstrained parameters and two words of noise to the estimate of the negative log density.
Energy: TypeAlias = Callable[[Values, Array], Array]

# A lucky estimate can hold a chain for long, which would look like too long a step. So early in warm-up the estimate is
# made anew after this many rejections in a row, and through half of the rest after the second number.
_EARLY_REJECTIONS = 5
_LATER_REJECTIONS = 20
# A round of the pilot has this many steps for each parameter, and at least the second number. But it has no more than
# a quarter of the warm-up's, and below the third number there is no pilot.
_PILOT_STEPS_PER_PARAMETER = 30
_PILOT_STEPS = 100
_FEWEST_PILOT_STEPS = 20
# The entry that holds the filter's noise among a Gibbs block's values. No site has an empty name.
_NOISE = ""


class PMMHState(NamedTuple):
    """The chain's position, the noise and the estimate that were accepted with it, and the proposal's adaptation."""

    i: Array
    z: Values
    noise: Array
    potential_energy: Array
    accept_prob: Array
    mean_accept_prob: Array
    walk: RandomWalk
    rejections: Array
    rng_key: Array

    @property
    def proposal_cov(self) -> Array:
        """The random walk's covariance, over the unconstrained parameters in the order of their names."""
        return self.walk.proposal_cov


class _Particles(NamedTuple):
    """The configs' counts by site, and what a pilot found: the factor on them, the noise left, and its last point."""

    counts: dict[str, int]
    factor: float = 1.0
    noise: float | None = None
    z: Values | None = None


def _shapes(args: ModelArgs, kwargs: ModelKwargs) -> Hashable:
    """What tells one data set from another, for the number of particles."""
    own = {name: value for name, value in kwargs.items() if name != GIBBS_SITES_KWARG}
    return tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves((args, own)))


class PMMH(numpyro.infer.mcmc.MCMCKernel):
    """A NumPyro kernel whose draws are exact though a particle filter's likelihood is noisy.

    Each proposal gets fresh filter noise, and the current point keeps its estimate. The random walk
    learns its shape and length in warm-up, and `mcmc.last_state.proposal_cov` holds the result. Before that, a short
    pilot chain sets the number of particles so that the log-likelihood's standard deviation is about one.
    As a block of `Gibbs` it shares its noise with the other blocks, so the draws stay exact.

    Args:
        model: A NumPyro model, under a `Filter` with a config such as `PFConfig`.
        init_strategy: How NumPyro picks the first point.
        adapt_particles: Whether to tune the number of particles, or keep the config's own. All chains get the same
            number, and so do later runs on data of the same shapes.

    Attributes:
        n_particles: After a run, the number of particles by site.
        log_likelihood_sd: The pilot's estimate of the noise with that many; `None` if there was no pilot.

    Examples:
        >>> @dsx.Filter(dsx.PFConfig(500))
        ... def model(y):
        ...     dynamics = dsx.LTI_discrete(1, 1, 1, numpyro.sample("R", dist.HalfNormal(1.0)))
        ...     dsx.sample("f", dynamics, obs_times=range(len(y)), obs_values=y)
        >>> mcmc = numpyro.infer.MCMC(dsx.PMMH(model), num_warmup=1000, num_samples=5000)
        >>> mcmc.sampler.default_fields  # what `mcmc.run(key, y)` collects
        ('z', 'potential_energy', 'accept_prob', 'noise')
    """

    sample_field = "z"
    default_fields: tuple[str, ...] = ("z", "potential_energy", "accept_prob", "noise")

    def __init__(
        self,
        model: Model,
        init_strategy: Callable[..., object] = numpyro.infer.init_to_median,
        *,
        adapt_particles: bool = True,
    ) -> None:
        self.model = model
        self._init_strategy = init_strategy
        self._potential: Callable[..., Callable[[Values], Array]] | None = None
        self._postprocess: Callable[..., Callable[[Values], Values]] | None = None
        self._num_warmup = 0
        self._adapt_particles = adapt_particles
        self._particles = _Particles({})
        self._by_shapes: dict[Hashable, _Particles] = {}

    @property
    def particle_factor(self) -> float:
        """How many times its config's particles each site was given."""
        return self._particles.factor

    @property
    def n_particles(self) -> dict[str, int]:
        """The number of particles, by site."""
        return {name: scaled_count(count, self.particle_factor) for name, count in self._particles.counts.items()}

    @property
    def log_likelihood_sd(self) -> float | None:
        """The standard deviation of the log-likelihood's estimate, over the pilot's last points."""
        return self._particles.noise

    def postprocess_fn(self, args: ModelArgs, kwargs: ModelKwargs) -> Callable[[Values], Values]:
        """From unconstrained values to the model's."""
        assert self._postprocess is not None, "init comes first"
        return self._postprocess(*args, **kwargs)

    def get_diagnostics_str(self, state: PMMHState) -> str:
        """What the progress bar shows."""
        widths = np.sqrt(np.diag(state.proposal_cov))
        particles = "/".join(map(str, self.n_particles.values())) or "no"
        return f"{particles} particles, steps of size {widths.mean():.2e}. acc. prob={state.mean_accept_prob:.2f}"

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> "_GibbsBlock":
        """The kernel as a block of `Gibbs`."""
        return _GibbsBlock(PMMH(wrapper(self.model), self._init_strategy, adapt_particles=self._adapt_particles))

    def refresh(self, state: PMMHState, model_args: ModelArgs, model_kwargs: ModelKwargs) -> PMMHState:
        """The state under other arguments. The noise is kept: drawing it anew would bias the chain."""
        return state._replace(potential_energy=self._energy(model_args, model_kwargs)(state.z, state.noise))

    def __getstate__(self) -> dict[str, object]:
        # These are closures, which `init` makes again.
        return vars(self) | {"_potential": None, "_postprocess": None}

    def _energy(self, args: ModelArgs, kwargs: ModelKwargs) -> Energy:
        assert self._potential is not None, "init comes first"
        return functools.partial(_estimate, self._potential(*args, **kwargs), self.particle_factor)

    def _initialize(self, key: Array, args: ModelArgs, kwargs: ModelKwargs) -> ModelInfo:
        return initialize_model(
            key,
            self.model,
            init_strategy=self._init_strategy,
            dynamic_args=True,
            model_args=args,
            model_kwargs=kwargs,
            validate_grad=False,
        )

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Values | None,
        model_args: ModelArgs,
        model_kwargs: ModelKwargs,
    ) -> PMMHState:
        """The first state; for vectorized chains, `rng_key` has one key for each."""
        start, self._potential, self._postprocess, trace = self._initialize(rng_key, model_args, model_kwargs)
        self._num_warmup = num_warmup
        is_single = numpyro.util.is_prng_key(rng_key)
        if (shapes := _shapes(model_args, model_kwargs)) not in self._by_shapes:
            given = init_params if is_single or init_params is None else take(init_params, 0)
            # The number of particles is a shape, so it must be known even while parallel chains are traced.
            with jax.core.eval_context():
                self._by_shapes[shapes] = self._pilot(particle_counts(trace), given, model_args, model_kwargs)
        self._particles = self._by_shapes[shapes]
        energy = self._energy(model_args, model_kwargs)

        def one(key: Array, z: Values) -> PMMHState:
            state = _first_state(key, z, energy)
            if self.particle_factor >= 1 or (reached := self._particles.z) is None:
                return state
            # The start was valid with the config's particles, and may lose all of fewer.
            z = select(jnp.isfinite(state.potential_energy), z, {name: reached[name] for name in z})
            return _first_state(key, z, energy)

        return (one if is_single else jax.vmap(one))(rng_key, start.z if init_params is None else init_params)

    def _pilot(self, counts: dict[str, int], given: Values | None, args: ModelArgs, kwargs: ModelKwargs) -> _Particles:
        """It has a key of its own, so that every chain finds the same."""
        key = jax.random.key(0)
        others = kwargs.get(GIBBS_SITES_KWARG)
        kwargs = {name: value for name, value in kwargs.items() if name != GIBBS_SITES_KWARG}
        longest = self._num_warmup // 4
        if not (self._adapt_particles and counts) or longest < _FEWEST_PILOT_STEPS or is_traced(args, kwargs):
            return _Particles(counts)
        if isinstance(others, Mapping):
            # The other blocks start anywhere in their priors, so the pilot moves their real parameters too.
            sites = prototype_trace(self.model, key, args, kwargs)
            held = {name: sites[name]["value"] for name in others if sites[name]["fn"].support.is_discrete}
            kwargs, given = kwargs | {GIBBS_SITES_KWARG: held}, None
        start, potential, _, _ = self._initialize(key, args, kwargs)
        z = start.z if given is None or is_traced(given) else given
        energy = functools.partial(_estimate, potential(*args, **kwargs))

        @functools.partial(jax.jit, static_argnums=2)
        def step(state: PMMHState, renew: Array, factor: float) -> tuple[PMMHState, Array]:
            return _step(state, functools.partial(energy, factor), math.inf, renew)

        # Its first step is accepted, and gives it an energy.
        state = _first_state(key, z, lambda z, noise: jnp.full((), jnp.inf, float))
        length = min(max(_PILOT_STEPS_PER_PARAMETER * len(state.walk.mean), _PILOT_STEPS), longest)
        tuned = tune_particles(step, state, list(counts.values()), length)
        return _Particles(counts, tuned.factor, tuned.noise, jax.device_get(tuned.state.z))

    def sample(self, state: PMMHState, model_args: ModelArgs, model_kwargs: ModelKwargs) -> PMMHState:
        """One step."""
        if state.i.ndim:
            return jax.vmap(lambda state: self.sample(state, model_args, model_kwargs))(state)
        return _step(state, self._energy(model_args, model_kwargs), self._num_warmup, jnp.asarray(False))[0]


def _estimate(potential: Callable[[Values], Array], particle_factor: float, z: Values, noise: Array) -> Array:
    with FilterNoise(noise, particle_factor):
        return potential(z)


def _first_state(key: Array, z: Values, energy: Energy) -> PMMHState:
    key, noise_key = jax.random.split(key)
    noise = raw_key(noise_key)
    flat, unravel = ravel_pytree(z)
    zero, none = jnp.zeros(()), jnp.zeros((), int)
    return PMMHState(
        i=none,
        z=unravel(flat),
        noise=noise,
        potential_energy=energy(z, noise),
        accept_prob=zero,
        mean_accept_prob=zero,
        walk=RandomWalk.at(flat),
        rejections=none,
        rng_key=key,
    )


def _step(state: PMMHState, energy_of: Energy, num_warmup: float, renew: Array) -> tuple[PMMHState, Array]:
    """The next state, and the proposal's energy. With `renew` the point stays, and takes a new estimate."""
    early = state.walk.early_steps(num_warmup)
    patience = jnp.where(state.i < early, _EARLY_REJECTIONS, _LATER_REJECTIONS)
    renew |= (state.i < (early + num_warmup) / 2) & (state.rejections >= patience)
    flat, unravel = ravel_pytree(state.z)
    key, move, noise_key, coin = jax.random.split(state.rng_key, 4)
    tried = state.walk.direction(move)
    proposal = jnp.where(renew, flat, flat + jnp.exp(state.walk.log_step) * tried[0])
    noise = raw_key(noise_key)
    proposed = energy_of(unravel(proposal), noise)
    chance = jnp.nan_to_num(jnp.minimum(jnp.exp(state.potential_energy - proposed), 1.0))
    accepted = (jax.random.uniform(coin) < chance) | (renew & jnp.isfinite(proposed))
    flat, noise, energy = select(accepted, (proposal, noise, proposed), (flat, state.noise, state.potential_energy))

    warming = state.i < num_warmup
    count = jnp.where(warming, state.i, state.i - num_warmup) + 1
    walk = state.walk.having_reached(state.i, energy).tuned(state.i, num_warmup, flat, tried, chance)
    following = PMMHState(
        i=state.i + 1,
        z=unravel(flat),
        noise=noise,
        potential_energy=energy,
        accept_prob=chance,
        mean_accept_prob=state.mean_accept_prob + (chance - state.mean_accept_prob) / count,
        walk=select(warming & ~renew, walk, state.walk),
        rejections=jnp.where(accepted | renew, 0, state.rejections + 1),
        rng_key=key,
    )
    return following, proposed


class _BlockState(NamedTuple):
    """`z` holds the block's values as the model sees them, and the words of its noise."""

    z: Values
    chain: PMMHState


class _GibbsBlock(numpyro.infer.mcmc.MCMCKernel):
    """`PMMH` given the other blocks. The noise is one of its variables, on which they are conditioned too."""

    sample_field = "z"

    def __init__(self, kernel: PMMH) -> None:
        self.kernel = kernel
        self.model = kernel.model

    @property
    def n_particles(self) -> dict[str, int]:
        return self.kernel.n_particles

    @property
    def particle_factor(self) -> float:
        return self.kernel.particle_factor

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> NoReturn:
        raise ValueError("PMMH cannot share its noise beyond its own Gibbs. Put all the blocks in one Gibbs.")

    def get_diagnostics_str(self, state: _BlockState) -> str:
        return self.kernel.get_diagnostics_str(state.chain)

    def get_constrain_fn(self, model_args: ModelArgs, model_kwargs: ModelKwargs) -> Callable[[Values], Values]:
        def for_the_others(z: Values) -> Values:
            if _NOISE not in z:  # the draws that are collected
                return z
            noise, factor = z[_NOISE], self.kernel.particle_factor
            return {name: with_noise(value, noise, factor) for name, value in z.items() if name != _NOISE}

        return for_the_others

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Values, model_args: ModelArgs, model_kwargs: ModelKwargs
    ) -> _BlockState:
        start = unconstrain_fn(self.model, model_args, model_kwargs, init_params)
        chain = self.kernel.init(rng_key, num_warmup, start, model_args, model_kwargs)
        return _BlockState(self._values(chain, model_args, model_kwargs), chain)

    def refresh(self, state: _BlockState, model_args: ModelArgs, model_kwargs: ModelKwargs) -> _BlockState:
        # A site's support may have moved with the other blocks, while its value stays.
        values = {name: state.z[name] for name in state.chain.z}
        chain = state.chain._replace(z=unconstrain_fn(self.model, model_args, model_kwargs, values))
        return state._replace(chain=self.kernel.refresh(chain, model_args, model_kwargs))

    def sample(self, state: _BlockState, model_args: ModelArgs, model_kwargs: ModelKwargs) -> _BlockState:
        chain = self.kernel.sample(state.chain, model_args, model_kwargs)
        return _BlockState(self._values(chain, model_args, model_kwargs), chain)

    def _values(self, chain: PMMHState, model_args: ModelArgs, model_kwargs: ModelKwargs) -> Values:
        values = self.kernel.postprocess_fn(model_args, model_kwargs)(chain.z)
        return {name: values[name] for name in chain.z} | {_NOISE: chain.noise}
