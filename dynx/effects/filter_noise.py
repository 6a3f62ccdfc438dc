"""Where Monte Carlo filters get their noise, and how many particles, when `PMMH` or `fit` runs the model."""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax import Array

from dynx.effects.plates import active_handlers
from dynx.effects.series_law import SeriesDistribution
from dynx.effects.stack import Site
from dynx.filters.particle import PFConfig
from dynx.filters.protocol import FilterConfig

# No filter is given more than this many times its particles, unless it would still have fewer than the second number.
_MOST_FACTOR = 16
_AFFORDABLE_PARTICLES = 16_000
# Nor is one cut below this, where it would hardly run faster.
_FEWEST_PARTICLES = 100


class _Noise(NamedTuple):
    words: Array
    particle_factor: float


# The noise that goes with a value, by the value's identity and for as long as it lives.
_ATTACHED: dict[int, _Noise] = {}


class FilterNoise(numpyro.primitives.Messenger):
    """Within it, Monte Carlo filters take their noise from two `words`, and have their particles multiplied."""

    def __init__(self, words: Array, particle_factor: float = 1.0) -> None:
        super().__init__()
        self.noise = _Noise(words, particle_factor)


def with_noise(value: Array, words: Array, particle_factor: float) -> Array:
    """A copy of a site's value. A model that is conditioned on it runs as if within `FilterNoise`.

    `Gibbs` passes nothing else between its blocks, and is exact only if all of them see the same noise.
    """
    value = jnp.copy(value)
    _ATTACHED[id(value)] = _Noise(words, particle_factor)
    weakref.finalize(value, _ATTACHED.pop, id(value))
    return value


def _noises_of(handler: numpyro.primitives.Messenger) -> list[_Noise]:
    if isinstance(handler, FilterNoise):
        return [handler.noise]
    noises = [_ATTACHED[id(value)] for value in (handler.data or {}).values() if id(value) in _ATTACHED]
    return list({id(noise.words): noise for noise in noises}.values())


def _sources() -> list[numpyro.primitives.Messenger]:
    return active_handlers(FilterNoise | numpyro.handlers.condition)


def fresh_filter_key() -> Array | None:
    """Two words for one site's filter, or `None` if no handler brings noise."""
    words = []
    for handler in _sources():
        if noises := _noises_of(handler):
            # Sites are counted, and the key is not split, since a key made inside a `scan` must not outlive it.
            site = next(vars(handler).setdefault("_filter_sites", itertools.count()))
            keys = [jax.random.wrap_key_data(noise.words, impl="threefry2x32") for noise in noises]
            words += [jax.random.bits(jax.random.fold_in(key, site), (2,), jnp.uint32) for key in keys]
    # Whichever key is drawn anew, their exclusive or is fresh.
    return functools.reduce(operator.xor, words) if words else None


def with_tuned_particles(config: FilterConfig | None, site: Site) -> FilterConfig | None:
    """A handler's config, with as many particles as the active noise asks for."""
    factor = max((noise.particle_factor for handler in _sources() for noise in _noises_of(handler)), default=1.0)
    if factor == 1 or not isinstance(config, PFConfig):
        return config
    if site.previous and isinstance(earlier := site.previous.problem.config, PFConfig):
        return config.replace(n_particles=earlier.n_particles)  # it goes on with those very particles
    return config.replace(n_particles=scaled_count(config.n_particles, factor))


def particle_counts(trace: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    """The number of particles of each site in a NumPyro trace whose likelihood they estimate."""
    counts = {}
    for name, site in trace.items():
        law = site["fn"] if site.get("is_observed") else None
        while hasattr(law, "base_dist"):  # a mask, or a plate's expansion
            law = law.base_dist  # type: ignore[union-attr]
        if isinstance(law, SeriesDistribution) and isinstance(config := law.description.problem.config, PFConfig):
            counts[name] = config.n_particles
    return counts


def scaled_count(count: int, factor: float) -> int:
    """`factor` times `count` particles, within the limits."""
    most = max(_MOST_FACTOR * count, _AFFORDABLE_PARTICLES)
    return min(max(round(factor * count), min(count, _FEWEST_PARTICLES)), most)


def factor_range(counts: list[int]) -> tuple[float, float]:
    """The powers of two beyond which a factor changes none of these counts."""
    least = min(min(1, _FEWEST_PARTICLES / count) for count in counts)
    most = max(max(_MOST_FACTOR, _AFFORDABLE_PARTICLES / count) for count in counts)
    return 2.0 ** math.floor(math.log2(least)), 2.0 ** math.ceil(math.log2(most))
