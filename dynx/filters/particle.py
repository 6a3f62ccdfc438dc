"""The particle filter: weighted draws of the state, resampled when their weights grow uneven.

It follows Gordon, Salmond and Smith (1993), "Novel approach to nonlinear/non-Gaussian Bayesian state estimation".
Gradients follow Ścibior and Wood (2021), "Differentiable particle filtering without modifying the forward pass":
a resampled particle keeps the derivative of its old weight. A draw that cannot be reparameterized adds its score.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import Tree
from dynx.checks import check_count, check_storage
from dynx.filters.backward_sampling import sample_backward
from dynx.filters.cloud import Cloud, Purpose, can_defer, draw_start, move_key, resample_if_uneven, row_keys
from dynx.filters.discrete.chain import log_normalize
from dynx.filters.guided.filter import GuidedModel, Sweep
from dynx.filters.posterior import Mixture, Paths
from dynx.filters.protocol import FilterConfig, Keep, Kept, changes_steps
from dynx.filters.stretches import terms_by_stretches
from dynx.gaussian.algebra import Gaussian, gain, marginalize
from dynx.gaussian.factors import attach_derivative, diagonal
from dynx.gaussian.linearization import Taylor
from dynx.gaussian.noise import standard_normal
from dynx.models.moments import moments
from dynx.runtime.lanes import map_lanes
from dynx.runtime.loops import anywhere, select
from dynx.runtime.split_mix import fold_in
from dynx.staging.leaves import is_perturbed, partition
from dynx.system.series import Series, Step, is_complete
from dynx.system.system import System

# A spread is carried exactly while the transition's noise would need more steps than this to match it.
_STEPS_TO_REFRESH = 100
# Tens of particles are enough with a guide, so what goes without it gets at least this many.
_FEWEST_BLIND = 1000


class PFConfig(FilterConfig[Cloud]):
    """A particle filter, for any model that can be simulated. Its likelihood is an unbiased estimate.

    With additive Gaussian noise and linear Gaussian sensors it uses the optimal proposal; if the transition is
    linear too, a spread far wider than its noise is carried exactly and not drawn. `PMMH` is the sampler that
    is exact for it.

    With `guided=True` a Gaussian smoother steers each draw toward all later data. Tens of particles then estimate
    the likelihood better than thousands of blind ones, and still without bias. It serves Gaussian steps, SDEs and
    ODEs with latent forces, under any sensors that have a density. The guide is for the likelihood and the
    smoother. What may not look ahead (`filtered`, the one-step terms and `previous=`), and a model that cannot be
    guided, get a blind filter of at least 1,000 particles.

    Args:
        n_particles: The number of particles, at least 2.
        ess_threshold: It resamples when the effective sample size falls below this share of `n_particles`.
        seed: The same seed gives the same estimate.
        guided: Whether the particles look ahead.
        refinement: A guided filter crosses each gap of a differential equation in 8 steps, or 32 if the noise
            depends on the state or either term on time. This multiplies them. Where they are too long for the
            equation, the blind filter runs instead.

    Examples:
        >>> walk = dsx.LTI_discrete(A=1, Q=1, H=1, R=1)
        >>> with dsx.Filter(dsx.PFConfig(n_particles=500)):
        ...     result = dsx.condition(walk, obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> result.method, round(float(result.log_likelihood))
        ('PFConfig', -3)
    """

    n_particles: int = 1000
    ess_threshold: float = 0.5
    seed: int = 0
    guided: bool = False
    refinement: int = 1

    def __post_init__(self) -> None:
        check_count("n_particles", self.n_particles, least=2)
        check_storage(f"n_particles={self.n_particles:,}", self.n_particles)
        check_count("refinement", self.refinement)
        if not 0 <= self.ess_threshold <= 1:
            raise ValueError(f"ess_threshold is a share of the particles, from 0 to 1; got {self.ess_threshold}.")

    def prepare(self, system: System) -> FilterConfig:
        system.check_copies("n_particles", self.n_particles)
        return super().prepare(system)

    def _blind(self) -> "PFConfig":
        """The filter for what goes without a guide."""
        return self.replace(guided=False, n_particles=max(self.n_particles, _FEWEST_BLIND)) if self.guided else self

    def guided_model(self, system: System, series: Series) -> GuidedModel | None:
        """The model with its guide, if one was asked for and can be had."""
        wanted = self.guided and not changes_steps(self, PFConfig)
        return GuidedModel.of(system, series, self.refinement) if wanted else None

    def _guided_or_blind(self, model: GuidedModel, read: Callable[[Sweep], Tree], blind: Callable[[], Tree]) -> Tree:
        """`read` of a guided run, unless its steps are too long to be accurate."""

        def guided() -> Tree:
            return read(model.sweep(self.n_particles, self.ess_threshold, self.seed))

        if model.stages.is_exact:
            return guided()
        return lax.cond(anywhere(~(model.guide.coarseness <= 1)), blind, guided)

    def log_likelihood(self, system: System, series: Series) -> Array:
        blind = functools.partial(super().log_likelihood, system, series)
        model = self.guided_model(system, series)
        return blind() if model is None else self._guided_or_blind(model, lambda sweep: sweep.log_likelihood, blind)

    def log_likelihoods(self, system: System, series: Series) -> Array:
        if series.complete or system.transition.is_additive or changes_steps(self, PFConfig):
            return super().log_likelihoods(system, series)
        return _terms_of_steps(self._blind(), system, series)

    def explain_failure(self, system: System, when: str) -> str:
        return (
            f"The particle filter lost all of its {self._blind().n_particles:,} particles{when}. For each of them the "
            "data there are impossible, or a law has a parameter that is NaN or out of range. Check those, use more "
            "particles, or give the sensors a small chance of any value."
        )

    def run(self, system: System, series: Series, keep: Keep[Cloud, Kept]) -> tuple[Cloud, Kept]:
        return self._blind().run(system, series, keep) if self.guided else super().run(system, series, keep)

    def start(self, system: System, series: Series) -> Cloud:
        if self.guided:
            return self._blind().start(system, series)
        # The check of a Gaussian filter goes on from where that filter ended.
        previous = series.previous
        return self._undrawn(previous) if isinstance(previous, Gaussian) else super().start(system, series)

    def _undrawn(self, law: Gaussian) -> Cloud:
        """Particles at the mean, with all the spread pending."""
        count = self.n_particles
        return Cloud(
            particles=jnp.tile(law.mean[:, None], count),
            log_weights=jnp.full(count, -jnp.log(count)),
            ancestors=self._own_numbers(),
            pending=law.tracked()._replace(mean=jnp.zeros_like(law.mean)),
        )

    def _own_numbers(self) -> Array:
        """The ancestors of particles that were not resampled."""
        return jnp.arange(self.n_particles, dtype=jnp.int32)

    def _nothing_pending(self, system: System) -> Gaussian:
        return Gaussian.point(jnp.zeros(system.size)).tracked()

    def init(self, system: System, step: Step) -> Cloud:
        if system.has_gaussian_start:
            return self._undrawn(system.initial_moments(step))
        particles, scores = draw_start(system, step, self.seed, self.n_particles)
        return Cloud(particles, scores - jnp.log(self.n_particles), self._own_numbers(), self._nothing_pending(system))

    def predict(self, system: System, state: Cloud, step: Step) -> Cloud:
        count = self.n_particles
        transition = system.transition
        key = row_keys(step, self.seed, Purpose.RESAMPLE)[0]
        particles, log_weights, ancestors = resample_if_uneven(
            key, state.particles, state.log_weights, self.ess_threshold
        )
        pending = self._nothing_pending(system)
        if transition.is_additive:
            if can_defer(system):
                noise = marginalize(state.pending, transition.tangent(pending.mean, step.move)).squared()
            else:
                noise = moments(transition.law(pending.mean, step.move)).tracked()
            pending = noise._replace(mean=pending.mean)
            particles = map_lanes(lambda x: transition.law(x, step.move).mean)(particles)
        else:
            keys = fold_in(move_key(step, self.seed), jnp.arange(count))
            particles, scores = map_lanes(lambda key, x: transition.scored_draw(key, x, step.move))(keys, particles)
            log_weights += scores
        return Cloud(particles, log_weights, ancestors, pending)

    def unmoved(self, state: Cloud, predicted: Cloud) -> Cloud:
        return state._replace(ancestors=self._own_numbers())

    def update(self, system: System, state: Cloud, step: Step) -> tuple[Cloud, Array]:
        observation = system.observation.where_seen(step.seen)
        particles = state.particles
        pending = state.pending
        if observation.is_linear:
            # The optimal proposal: a Kalman update of each particle's pending noise, with one gain for all.
            sensors = observation.linearize(Taylor(), pending, step.here).masked(step.seen)
            update = gain(pending, sensors)

            def kalman(x: Array) -> tuple[Array, Array]:
                posterior, log_density = update.condition_on(x, sensors.shifted(x), step.y)
                return posterior.mean, log_density

            particles, log_densities = map_lanes(kalman)(particles)
            pending = Gaussian(pending.mean, update.cov, update.factor, update.rounding)
        deferred = self._nothing_pending(system)
        if can_defer(system):
            # Particles drawn from a spread that the transition's noise cannot refresh would only die out.
            refreshed = _STEPS_TO_REFRESH * system.transition.law(pending.mean, step.move).variance
            is_wide = (diagonal(pending.cov) > refreshed).any()
            pending, deferred = select(is_wide, (deferred, pending), (pending, deferred))

        def with_noise() -> Array:
            root = attach_derivative(pending.factor, pending.cov)
            key = row_keys(step, self.seed, Purpose.PENDING_NOISE)[0]
            return particles + root @ standard_normal(key, particles.shape).astype(float)

        def weigh() -> Array:
            if observation.is_linear:
                return log_densities
            return map_lanes(lambda x: observation.log_prob(step.y, x, step.here, step.seen))(particles)

        # Other transitions draw their own noise, so only a Gaussian start leaves any.
        is_additive = system.transition.is_additive
        particles = with_noise() if is_additive else lax.cond((pending.cov != 0).any(), with_noise, lambda: particles)
        nothing = jnp.zeros(self.n_particles)
        log_densities = weigh() if is_complete(step.seen) else lax.cond(step.seen.any(), weigh, lambda: nothing)
        log_weights, log_density = _normalized_without(jnp.isnan(log_densities), state.log_weights + log_densities)
        return Cloud(particles, log_weights, state.ancestors, deferred), log_density

    def marginal(self, system: System, state: Cloud) -> Mixture:
        weights = jnp.exp(_defined(state).log_weights)
        return Mixture(weights, jnp.where(weights == 0, 0.0, state.particles).T, state.pending.cov[None])

    def smooth(self, system: System, series: Series) -> Paths:
        def blind() -> Paths:
            last, clouds = self.run(system, series, lambda predicted, updated, _: updated)
            return sample_backward(system, series, _defined(last), clouds, self.seed)

        def as_many() -> Paths:
            paths = blind().paths
            return Paths(paths[:, np.linspace(0, paths.shape[1] - 1, self.n_particles).astype(int)])

        model = self.guided_model(system, series)
        if model is None:
            return blind()
        return self._guided_or_blind(model, lambda sweep: sweep.paths(series, self.seed), as_many)


def _normalized_without(undefined: Array, log_weights: Array) -> tuple[Array, Array]:
    """`log_normalize`. A particle for which the model is not defined has no weight, unless that holds for all."""
    return log_normalize(jnp.where(undefined & ~undefined.all(), -jnp.inf, log_weights))


def _defined(cloud: Cloud) -> Cloud:
    """Without the particles that are NaN. They keep their weight until the next data, whose density counts the loss."""
    return cloud._replace(log_weights=_normalized_without(jnp.isnan(cloud.particles).any(0), cloud.log_weights)[0])


def _terms_by_rows(config: PFConfig, system: System, series: Series) -> Array:
    return FilterConfig.log_likelihoods(config, system, series)


@jax.custom_jvp
def _terms_of_steps(config: PFConfig, system: System, series: Series) -> Array:
    """`_terms_by_rows`, by a quicker way for as long as no derivative is taken."""
    terms = terms_by_stretches(config, system, series, config.seed, config.ess_threshold)
    return _terms_by_rows(config, system, series) if terms is None else terms


def _terms_jvp(primals: tuple[PFConfig, System, Series], tangents: Tree) -> tuple[Array, Array]:
    chosen = list(map(is_perturbed, jax.tree.leaves(tangents)))
    moving, rebuild = partition(primals, chosen)
    return jax.jvp(lambda leaves: _terms_by_rows(*rebuild(leaves)), [moving], [partition(tangents, chosen)[0]])


_terms_of_steps.defjvp(_terms_jvp, symbolic_zeros=True)
