"""The law of the joined state at `t0`, for each kind of initial condition."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from dynx.algorithms.exact_step import linear_sde_step
from dynx.algorithms.flows import Field
from dynx.algorithms.kernels import Kernel, Transition
from dynx.algorithms.series import Inputs
from dynx.gaussian.algebra import Gaussian
from dynx.gaussian.factors import diagonal, psd_factor
from dynx.gaussian.linear_sde import LinearStep, fastest_rate, stationary_moments
from dynx.gaussian.linearization import Taylor
from dynx.models.checks import accepted
from dynx.models.distributions import FactoredNormal, size_of, standardize
from dynx.models.dynamical import DynamicalModel
from dynx.models.first_order import first_order
from dynx.models.priors import stack_processes
from dynx.models.starts import Deferred, Diffuse, Stationary

_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)
_MOST_PROBED_STATES = 64


def category_count(law: Any) -> int:
    """The number of values of a categorical law; 0 for any other."""
    if isinstance(law, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2 * (law.shape() == ())
    return jax.tree.leaves(law)[0].shape[-1] if isinstance(law, _CATEGORICAL) else 0


def _probe(function: Any, x: Any, inputs: Inputs, *times: Any) -> Any:
    """What a model's function returns for a state like `x`, or `None` if that is the wrong kind of state."""
    try:
        return jax.eval_shape(
            lambda: function(x, inputs.u, *times, **accepted(function, {"regime": 0}, 2 + len(times)))
        )
    except (TypeError, ValueError, IndexError):
        return None


def is_categorical(model: DynamicalModel, inputs: Inputs) -> bool:
    """Whether the state is one of a few values."""
    start = model.initial_condition
    if isinstance(start, dist.Distribution) and not isinstance(start, dist.Delta):
        return category_count(start) > 0
    if model.is_continuous or model.state_dim not in (None, 1):
        return False
    return category_count(_probe(model.state_evolution, jnp.zeros((), int), inputs, 0.0, 1.0)) > 0


def state_size(model: DynamicalModel, inputs: Inputs) -> int:
    """The size of the user's state. `Stationary()` has none, so it is the least that the functions take."""
    if known := model.state_dim or len(model.state_names or ()) or int(is_categorical(model, inputs)):
        return known
    for size in range(1, _MOST_PROBED_STATES + 1):
        x = jnp.zeros(size)
        if model.is_continuous:
            evolution = first_order(model.state_evolution)
            y = jnp.zeros(size + evolution.declared.force_size)
            fits = _probe(lambda *at, e=evolution: (e.drift(*at), e.noise(*at)), y, inputs, 0.0) is not None
        else:
            law = _probe(model.state_evolution, x, inputs, 0.0, 1.0)
            fits = isinstance(law, dist.Distribution) and size_of(law) == size
        if fits and _is_observable(model, x, inputs):
            return size
    raise ValueError("Stationary() cannot tell the number of states from the model's functions. Use Stationary(dim).")


def _is_observable(model: DynamicalModel, x: Array, inputs: Inputs) -> bool:
    """Whether the observation model takes a state like `x`."""
    forces = dict.fromkeys(model.state_evolution.forces, 0.0) if model.is_continuous else {}

    def observe(x: Array, u: Any, t: Any, regime: int = 0) -> Any:
        return model.observation_model(x, u, t, **accepted(model.observation_model, forces | {"regime": regime}, 3))

    return _probe(observe, x, inputs, 0.0) is not None


def stationary_probs(matrix: Array) -> Array:
    """The long-run law of a Markov chain with one closed class."""
    size = len(matrix)
    probs = jnp.linalg.solve((jnp.eye(size) - matrix + 1).T, jnp.ones(size))
    return jnp.where(probs < 0, 0.0, probs)


def category_probs(law: dist.Distribution, count: int) -> Array:
    """The chance of each value under a categorical law, or under a point mass."""
    if isinstance(law, FactoredNormal):
        return (jnp.arange(count) == law.loc).astype(float)
    probs = jnp.asarray(law.probs, float)
    probs = probs.reshape(-1) if isinstance(law, _CATEGORICAL) else jnp.stack([1 - probs, probs])
    total = probs.sum()
    return jnp.where((probs >= 0).all() & (abs(total - 1) < 1e-4), probs / lax.stop_gradient(total), jnp.nan)


def transition_matrix(transition: Transition, count: int, inputs: Inputs) -> Array:
    """The chance of going from each value of a categorical state to each other."""
    return jax.vmap(lambda x: category_probs(transition.law(x, inputs), count))(jnp.arange(float(count))[:, None])


def initial_laws(
    model: DynamicalModel, transition: Transition, observation: Kernel, size: int, inputs: Inputs
) -> tuple[Any, ...]:
    """Independent laws for consecutive parts of the joined state."""
    start = model.initial_condition
    if isinstance(start, Stationary):
        return (_stationary(model, transition, size, inputs),)
    laws = (
        [_stand_in(transition, observation, start.dim, size, inputs), start.rest]
        if isinstance(start, Diffuse)
        else [start]
    )
    laws = [_law(part) for part in laws if part is not None]
    if model.is_continuous and model.state_evolution.forces:
        factor = stack_processes(model.state_evolution.forces.values()).start
        laws.append(FactoredNormal(jnp.zeros(len(factor)), factor=factor))
    return tuple(laws)


def _law(start: Any) -> dist.Distribution:
    start = start.build() if isinstance(start, Deferred) else start
    return standardize("initial_condition", start if isinstance(start, dist.Distribution) else dist.Delta(start))


def _stationary(model: DynamicalModel, transition: Transition, size: int, inputs: Inputs) -> dist.Distribution:
    if isinstance(transition, Kernel) and (count := category_count(transition.function.abstract)):
        return dist.Categorical(stationary_probs(transition_matrix(transition, count, inputs)))
    origin = jnp.zeros(size)
    evolution = first_order(model.state_evolution) if model.is_continuous else None
    if model.regimes or not (Field.of(evolution, origin, inputs.u) if evolution else transition).is_linear:
        raise ValueError(
            "Stationary() needs a linear Gaussian evolution with no regimes. Give a distribution for the start."
        )
    if evolution:
        rate = lax.stop_gradient(fastest_rate(jax.jacfwd(evolution.drift)(origin, inputs.u, inputs.t)))
        step = linear_sde_step(evolution, size, inputs.u, inputs.t, 1 / rate)
    else:
        slope, noise = transition.linearize(Taylor(), Gaussian.point(origin), inputs)
        step = LinearStep(slope - jnp.eye(size), noise.mean, noise.cov)
    mean, cov = stationary_moments(step)
    return FactoredNormal(mean, cov, psd_factor(cov))


def _stand_in(transition: Transition, observation: Kernel, dim: int, size: int, inputs: Inputs) -> FactoredNormal:
    """A proper prior for the diffuse states. Any gives the same answer; one in their units is the most accurate."""
    origin = Gaussian.point(jnp.zeros(size))
    variance = diagonal(transition.linearize(Taylor(), origin, inputs).at_centre.cov)[:dim]
    slope, noise = observation.tangent(origin.mean, inputs)
    resolved = 1 / (slope[:, :dim] ** 2 / diagonal(noise.cov)[:, None]).sum(0)
    variance = jnp.where(jnp.isfinite(resolved), variance + resolved, variance)
    least = jnp.where(variance > 0, variance, jnp.inf).min()
    variance = lax.stop_gradient(jnp.where(variance > 0, variance, jnp.where(least < jnp.inf, least, 1.0)))
    return FactoredNormal(jnp.zeros(dim), factor=jnp.diag(jnp.sqrt(variance)))
