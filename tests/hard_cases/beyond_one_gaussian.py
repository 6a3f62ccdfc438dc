"""Models that one Gaussian cannot follow, with data drawn in NumPy and log-likelihoods that owe nothing to dynx.

Each `build(p)` is the model with one of its parameters times `p`, which is one at the truth.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import dynx as dsx
from tests.oracles import grids


class Case(NamedTuple):
    build: Callable
    times: np.ndarray
    y: np.ndarray
    reference: Callable[[], float]

    @property
    def bound(self):
        """Right means within one for each 100 rows."""
        return len(self.y) / 100

    def result(self, p=1.0, handler=None, **options):
        with handler or dsx.Filter():
            return dsx.condition(self.build(p), obs_times=self.times, obs_values=self.y, **options)


def normal(x, mean=0.0, std=1.0):
    return np.exp(-(((x - mean) / std) ** 2) / 2) / (std * np.sqrt(2 * np.pi))


def path(start, step, length):
    states = [start]
    while len(states) < length:
        states.append(step(states[-1]))
    return np.array(states)


def particle_filter(rng, states, move, sensor, y):
    """The log-likelihood, from particles `(d, n)`."""
    total, count = 0.0, states.shape[1]
    for k, value in enumerate(y):
        states = move(states) if k else states
        weights = sensor(value, states)
        total += np.log(weights.mean())
        states = states[:, np.searchsorted(weights.cumsum(), (np.arange(count) + rng.random()) / count * weights.sum())]
    return total


def volatile_level(length=300, in_steps=False, seed=0):
    """A random walk, and a log variance that scales the sensor's noise or else the walk's steps."""
    rng = np.random.default_rng(seed)

    def scales(h, exp=np.exp):
        return (exp(h / 2), 0.1) if in_steps else (0.05, exp(h / 2))

    def build(p):
        return dsx.DynamicalModel(
            dist.Normal(jnp.zeros(2), 1.0),
            lambda x, u, t, t_next: dist.Normal(
                x * np.array([1, 0.97]), jnp.array([scales(x[1], jnp.exp)[0], 0.3 * p])
            ),
            lambda x, u, t: dist.Normal(x[0], scales(x[1], jnp.exp)[1]),
        )

    level, h = path(np.zeros(2), lambda x: rng.normal(x * [1, 0.97], [scales(x[1])[0], 0.3]), length).T
    y = rng.normal(level, scales(h)[1])

    def reference():
        hs = np.arange(-7, 7, 0.2)
        if not in_steps:
            levels = np.arange(-4, 4, 0.04)
            steps = lambda new, a, b: normal(new, a, 0.05), lambda new, a, b: normal(new, 0.97 * b, 0.3)
            sensor = lambda value, a, b: normal(value, a, np.exp(b / 2))  # noqa: E731
            return grids.on_a_plane(levels, hs, lambda a, b: normal(a) * normal(b), steps, sensor, y)[0]
        # The level is held as its distance from the datum.
        errors, jumps = np.arange(-0.7, 0.7, 0.025), iter(np.diff(y))
        to_h = normal(hs, 0.97 * hs[:, None], 0.3) * 0.2

        def move(masses):
            to_error = normal(errors + next(jumps), errors[:, None, None], np.exp(hs / 2)[:, None]) * 0.025
            return np.einsum("eh,ehf->fh", masses, to_error) @ to_h

        start = np.outer(normal(errors + y[0]), normal(hs)) * 0.025 * 0.2
        return grids.forward(start, move, [normal(errors, 0, 0.1)[:, None]] * length)[0]

    return Case(build, np.arange(length), y, reference)


def noise_from_a_force(length=100, seed=0):
    """A state that decays, and a force that sets the sensor's noise."""
    rng, keep, decay = np.random.default_rng(seed), np.exp(-1 / 20), np.exp(-0.1)
    stds = 0.1 * np.sqrt((1 - decay**2) / 0.2), np.sqrt(1 - keep**2)

    def build(p):
        forces = {"noise": dsx.Matern(0.5, 20.0, 0.7 * p, link=jnp.exp)}
        evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t, noise: -0.1 * x, 0.1, latent_forces=forces)
        return dsx.DynamicalModel(dist.Normal(0.0, 0.3), evolution, lambda x, u, t, noise: dist.Normal(x, noise))

    x, z = path(np.zeros(2), lambda x: rng.normal(x * [decay, keep], stds), length).T
    y = rng.normal(x, np.exp(0.7 * z))

    def reference():
        steps = lambda new, a, b: normal(new, decay * a, stds[0]), lambda new, a, b: normal(new, keep * b, stds[1])
        axes = np.arange(-2, 2, 0.06), np.arange(-6, 6, 0.2)
        sensor = lambda value, a, b: normal(value, a, np.exp(0.7 * b))  # noqa: E731
        return grids.on_a_plane(*axes, lambda a, b: normal(a, 0, 0.3) * normal(b), steps, sensor, y)[0]

    return Case(build, np.arange(length), y, reference)


def heavy_steps(df, length=100, seed=0):
    """Student's steps, or Cauchy's if `df` is one."""
    rng = np.random.default_rng(seed)
    y = rng.normal(path(0.0, lambda x: 0.9 * x + 0.3 * rng.standard_t(df), length), 0.3)

    def build(p):
        def step(x, u, t, t_next):
            return dist.Cauchy(0.9 * x, 0.3 * p) if df == 1 else dist.StudentT(df, 0.9 * x, 0.3 * p)

        return dsx.DynamicalModel(dist.Normal(0.0, 1.0), step, lambda x, u, t: dist.Normal(x, 0.3))

    def reference():
        points = np.arange(y.min() - 4, y.max() + 4, 0.08)
        step = lambda new, old: stats.t.pdf(new, df, 0.9 * old, 0.3)  # noqa: E731
        return grids.on_a_line(points, normal, step, lambda value, x: normal(value, x, 0.3), y)[0]

    return Case(build, np.arange(length), y, reference)


def ricker(length=100, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.lognormal(np.log(path(10.0, lambda x: x * rng.lognormal(1.5 * (1 - x / 10), 0.5), length)), 0.3)

    def build(p):
        return dsx.DynamicalModel(
            dist.LogNormal(2.0, 0.5),
            lambda x, u, t, t_next: dist.LogNormal(jnp.log(x) + 1.5 * (1 - x / 10), 0.5 * p),
            lambda x, u, t: dist.LogNormal(jnp.log(x), 0.3),
        )

    def reference():
        step = lambda new, old: normal(new, old + 1.5 * (1 - np.exp(old) / 10), 0.5)  # noqa: E731
        sensor = lambda value, z: normal(np.log(value), z, 0.3) / value  # noqa: E731
        return grids.on_a_line(np.arange(-12, 6, 0.02), lambda z: normal(z, 2, 0.5), step, sensor, y)[0]

    return Case(build, np.arange(length), y, reference)


def thinned_counts(length=100, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.binomial(path(20, lambda x: rng.poisson(4 + 0.8 * x), length), 0.7)

    def build(p):
        return dsx.DynamicalModel(
            dist.Poisson(20.0),
            lambda x, u, t, t_next: dist.Poisson(4 * p + 0.8 * x),
            lambda x, u, t: dist.Binomial(x, 0.7),
        )

    def reference():
        step = lambda new, old: stats.poisson.pmf(new, 4 + 0.8 * old)  # noqa: E731
        sensor = lambda value, x: stats.binom.pmf(value, x, 0.7)  # noqa: E731
        return grids.on_a_line(np.arange(150.0), stats.poisson(20).pmf, step, sensor, y)[0]

    return Case(build, np.arange(length), y, reference)


def _diffusion(points, start, drift, variance, gap, error, y=None, length=None, seed=0):
    """Data, drawn from the Fokker–Planck equation's own chain unless they are given, and their log-likelihood."""
    rng, matrix = np.random.default_rng(seed), grids.diffusion_matrix(points, drift, variance, gap)
    start = start(points) / start(points).sum()
    if y is None:
        chances = np.maximum(matrix, 0) / np.maximum(matrix, 0).sum(1, keepdims=True)
        y = rng.normal(points[path(start.argmax(), lambda k: rng.choice(len(points), p=chances[k]), length)], error)
    return y, lambda: grids.forward(start, lambda masses: masses @ matrix, normal(y[:, None], points, error))[0]


def sharp_drift(gap, is_switch=False, length=200, seed=0):
    def drift(x, xp=np):
        return -xp.sign(x) if is_switch else -xp.tanh(5 * x)

    def build(p):
        evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: drift(x, jnp), p)
        return dsx.DynamicalModel(dist.Normal(0.0, 1.0), evolution, lambda x, u, t: dist.Normal(x, 0.2))

    y, reference = _diffusion(np.arange(-350, 351) * 0.02, normal, drift, np.ones_like, gap, 0.2, None, length, seed)
    return Case(build, gap * np.arange(length), y, reference)


def square_root_noise(length=None, seed=0):
    """Cox, Ingersoll and Ross's rate, close to where it can reach zero. With no `length`, eight given values."""

    def build(p):
        evolution = dsx.ContinuousTimeStateEvolution(
            lambda x, u, t: 0.5 * (0.04 - x), lambda x, u, t: 0.19 * p * jnp.sqrt(x)
        )
        return dsx.DynamicalModel(dist.Normal(0.04, 0.005), evolution, lambda x, u, t: dist.Normal(x, 0.01))

    y, reference = _diffusion(
        (np.arange(700) + 0.5) * 0.0007,
        lambda x: normal(x, 0.04, 0.005),
        lambda x: 0.5 * (0.04 - x),
        lambda x: 0.19**2 * x,
        1.0,
        0.01,
        None if length else np.array([0.04, 0.03, 0.015, 0.006, 0.005, 0.012, 0.03, 0.05]),
        length,
        seed,
    )
    return Case(build, np.arange(len(y)), y, reference)


def exponential_force(length=60, seed=0, particles=50_000):
    """x' = f - x / 2, with log f a Matérn-1/2 process. The reference is a particle filter."""
    rng, substeps = np.random.default_rng(seed), 25
    dt = 5 / substeps
    keep, decay = np.exp(-dt / 5), np.exp(-dt / 2)

    def build(p):
        forces = {"f": dsx.Matern(0.5, 5.0, p, link=jnp.exp)}
        evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t, f: f - 0.5 * x, latent_forces=forces)
        return dsx.DynamicalModel(dist.Normal(2.0, 0.5), evolution, lambda x, u, t: dist.Normal(x, 0.1))

    def gap(state):
        x, g = state
        for _ in range(substeps):
            x = x + np.exp(g) * dt / 2
            g = keep * g + np.sqrt(1 - keep**2) * rng.standard_normal(np.shape(g))
            x = decay * x + np.exp(g) * dt / 2
        return x, g

    y = rng.normal(path((2.0, 0.0), gap, length)[:, 0], 0.1)

    def reference():
        start = np.stack([rng.normal(2, 0.5, particles), rng.normal(size=particles)])
        return particle_filter(rng, start, lambda x: np.array(gap(x)), lambda value, x: normal(value, x[0], 0.1), y)

    return Case(build, 5.0 * np.arange(length), y, reference)
