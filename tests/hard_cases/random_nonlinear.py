"""Seeded nonlinear models of one and two states, over families of steps and sensors, each with a NumPy grid.

A family is written once for NumPyro and once for SciPy.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import dynx as dsx
from tests.hard_cases.beyond_one_gaussian import Case, normal, particle_filter, path
from tests.oracles import grids

LENGTH = 50
# From this seed on come the kinds for which the default tests its Gaussians loosely, or not at all.
FIRST_NEAR_GAUSSIAN = 200
MAPS = {
    "linear": lambda xp, x, a: 0.9 * a * x,
    "sine": lambda xp, x, a: 0.5 * x + 2 * a * xp.sin(x),
    "two wells": lambda xp, x, a: 2 * xp.tanh(1.5 * a * x),
    "growth": lambda xp, x, a: 0.5 * x + 4 * a * x / (1 + x**2),
    "mild": lambda xp, x, a: 0.7 * x + 0.2 * a * xp.tanh(x),
}
# From a location and a scale to the law, for each library.
NOISES = {
    "Normal": (dist.Normal, stats.norm),
    "StudentT": (lambda m, s: dist.StudentT(3.0, m, s), lambda m, s: stats.t(3, m, s)),
    "Laplace": (dist.Laplace, stats.laplace),
    "Logistic": (dist.Logistic, stats.logistic),
}
SENSORS = {
    "Normal": NOISES["Normal"],
    "StudentT": NOISES["StudentT"],
    "square": (lambda x, s: dist.Normal(x**2 / 2, s), lambda x, s: stats.norm(x**2 / 2, s)),
    "saturating": (lambda x, s: dist.Normal(2 * jnp.tanh(x / 2), s), lambda x, s: stats.norm(2 * np.tanh(x / 2), s)),
    "volatility": (lambda x, s: dist.Normal(0.0, s * jnp.exp(x / 2)), lambda x, s: stats.norm(0, s * np.exp(x / 2))),
    "Poisson": (lambda x, s: dist.Poisson(jnp.exp(x / 3) / s), lambda x, s: stats.poisson(np.exp(x / 3) / s)),
}
# The positive families, from a mean and a relative spread.
POSITIVE = {
    "LogNormal": (lambda m, s: dist.LogNormal(jnp.log(m), s), lambda m, s: stats.lognorm(s, scale=m)),
    "Gamma": (lambda m, s: dist.Gamma(s**-2, s**-2 / m), lambda m, s: stats.gamma(s**-2, scale=m * s**2)),
}
COUNTS = {
    "Poisson": (lambda m, s: dist.Poisson(m), lambda m, s: stats.poisson(m)),
    "NegativeBinomial": (
        lambda m, s: dist.NegativeBinomial2(m, 4 / s**2),
        lambda m, s: stats.nbinom(4 / s**2, 1 / (1 + m * s**2 / 4)),
    ),
}
# A position's acceleration.
SPRINGS = {
    "pendulum": lambda xp, x, v, a: -2 * a * xp.sin(x) - 0.3 * v,
    "two wells": lambda xp, x, v, a: a * x - 0.5 * x**3 - 0.5 * v,
    "van der Pol": lambda xp, x, v, a: a * (1 - x**2) * v - x,
    "mild": lambda xp, x, v, a: -x - 0.3 * a * xp.tanh(x) - 0.5 * v,
}
# Families with one peak in the state.
ONE_PEAK = {
    "volatility": SENSORS["volatility"],
    "Poisson": (lambda x, s: dist.Poisson(s * jnp.exp(x)), lambda x, s: stats.poisson(s * np.exp(x))),
    "NegativeBinomial": (
        lambda x, s: dist.NegativeBinomial2(jnp.exp(x), 2 / s),
        lambda x, s: stats.nbinom(2 / s, 1 / (1 + np.exp(x) * s / 2)),
    ),
    "Bernoulli": (lambda x, s: dist.Bernoulli(logits=x / s), lambda x, s: stats.bernoulli(special.expit(x / s))),
}


def _density(law, value):
    return law.pmf(value) if hasattr(law.dist, "pmf") else law.pdf(value)


def _pick(rng, table):
    name = str(rng.choice(list(table)))
    return name, table[name]


def random_case(seed):
    """A model's description, and the case."""
    rng = np.random.default_rng(seed)
    kinds = (_real, _real, _not_real, _diffusion, _two_states, _two_states)
    if seed >= FIRST_NEAR_GAUSSIAN:
        kinds = (_oscillator, _linear_steps, _no_noise)
    kind = kinds[seed % len(kinds)]
    a, q, r = rng.uniform(0.5, 1.05), *np.exp(rng.uniform(np.log([0.15, 0.1]), 0))
    name, model, y, reference = kind(rng, a, q, r)
    return f"{name}, a={a:.2f}, q={q:.2f}, r={r:.2f}", Case(lambda _: model, np.arange(LENGTH), y, reference)


def verdict(case):
    """Whether the default filter is right, refused or wrong, and its error. A refusal must name another method."""
    try:
        error = float(case.result().log_likelihood) - case.reference()
    except ValueError as refusal:
        if "PFConfig" not in str(refusal):
            raise
        return "refused", np.nan
    return "right" if abs(error) < case.bound else "wrong", error


def _real(rng, a, q, r):
    (map_name, f), (sensor_name, sensor) = _pick(rng, MAPS), _pick(rng, SENSORS)
    noise_name, noise = ("Normal", NOISES["Normal"]) if rng.random() < 0.4 else _pick(rng, NOISES)
    states = path(rng.normal(), lambda x: noise[1](f(np, x, a), q).rvs(random_state=rng), LENGTH)
    y = 1.0 * sensor[1](states, r).rvs(random_state=rng)
    y[rng.random(LENGTH) < 0.1] = np.nan
    model = dsx.DynamicalModel(
        dist.Normal(0.0, 1.0), lambda x, u, t, t_next: noise[0](f(jnp, x, a), q), lambda x, u, t: sensor[0](x, r)
    )

    def reference():
        points = 4 * np.sinh(np.linspace(-3, 3, 2400))
        step = lambda new, old: noise[1](f(np, old, a), q).pdf(new)  # noqa: E731
        return grids.on_a_line(points, normal, step, lambda value, x: _density(sensor[1](x, r), value), y)[0]

    return f"{map_name} map, {noise_name} steps, {sensor_name} sensor", model, y, reference


def _not_real(rng, a, q, r):
    is_count = rng.random() < 0.5
    (noise_name, noise), (sensor_name, sensor) = (_pick(rng, COUNTS if is_count else POSITIVE) for _ in range(2))
    level, q = 10 ** rng.uniform(0.5, 2.2), 0.6 * q

    def mean(xp, x):
        return 0.05 * level + x * xp.exp(1.5 * a * (1 - x / level))

    states = path(
        noise[1](level, q).rvs(random_state=rng), lambda x: noise[1](mean(np, x), q).rvs(random_state=rng), LENGTH
    )
    y = sensor[1](0.5 * states + 0.1, r).rvs(random_state=rng)
    model = dsx.DynamicalModel(
        noise[0](level, q),
        lambda x, u, t, t_next: noise[0](mean(jnp, x), q),
        lambda x, u, t: sensor[0](0.5 * x + 0.1, r),
    )

    def reference():
        points = np.arange(6 * level + 40) if is_count else level * np.exp(np.linspace(-9, 4, 1500))
        return grids.on_a_line(
            points,
            lambda x: _density(noise[1](level, q), x),
            lambda new, old: _density(noise[1](mean(np, old), q), new),
            lambda value, x: _density(sensor[1](0.5 * x + 0.1, r), value),
            y,
        )[0]

    return f"population of {level:.0f}, {noise_name} steps, {sensor_name} sensor", model, y, reference


def _diffusion(rng, a, q, r):
    (map_name, f), (sensor_name, sensor) = _pick(rng, MAPS), _pick(rng, SENSORS)
    q, points = 0.2 + q, np.linspace(-11, 11, 900)
    matrix = grids.diffusion_matrix(points, lambda x: f(np, x, a) - x, lambda x: q**2 + 0 * x, 1.0)
    chances = np.maximum(matrix, 0) / np.maximum(matrix, 0).sum(1, keepdims=True)
    states = points[path(abs(points - rng.normal()).argmin(), lambda k: rng.choice(len(points), p=chances[k]), LENGTH)]
    y = sensor[1](states, r).rvs(random_state=rng)
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: f(jnp, x, a) - x, q)
    model = dsx.DynamicalModel(dist.Normal(0.0, 1.0), evolution, lambda x, u, t: sensor[0](x, r))

    def reference():
        likelihoods = _density(sensor[1](points, r), y[:, None])
        return grids.forward(normal(points) * np.gradient(points), lambda masses: masses @ matrix, likelihoods)[0]

    return f"SDE with a {map_name} drift, {sensor_name} sensor", model, y, reference


def _two_states(rng, a, q, r):
    (map_name, f), (sensor_name, sensor) = _pick(rng, MAPS), _pick(rng, SENSORS)
    noise_name, noise = ("Normal", NOISES["Normal"]) if rng.random() < 0.5 else _pick(rng, NOISES)
    coupling, q, r = rng.uniform(-0.4, 0.4), 0.15 + q / 2, 0.2 + r

    def means(xp, first, second):
        return f(xp, first, a) + coupling * second, 0.7 * second - 0.3 * xp.sin(first)

    states = path(rng.normal(size=2), lambda x: noise[1](np.array(means(np, *x)), q).rvs(random_state=rng), LENGTH)
    y = sensor[1](states[:, 0], r).rvs(random_state=rng)
    model = dsx.DynamicalModel(
        dist.Normal(jnp.zeros(2), 1.0),
        lambda x, u, t, t_next: noise[0](jnp.stack(means(jnp, *x)), q),
        lambda x, u, t: sensor[0](x[0], r),
    )

    def reference():
        axes = 5 * np.sinh(np.linspace(-2.6, 2.6, 200)), 2 * np.sinh(np.linspace(-3.3, 3.3, 70))
        steps = [lambda new, *old, k=k: noise[1](means(np, *old)[k], q).pdf(new) for k in range(2)]
        likelihood = lambda value, x, _: _density(sensor[1](x, r), value)  # noqa: E731
        return grids.on_a_plane(*axes, lambda first, second: normal(first) * normal(second), steps, likelihood, y)[0]

    return f"two states, {map_name} map, {noise_name} steps, {sensor_name} sensor", model, y, reference


def _oscillator(rng, a, q, r):
    """An SDE of two states with constant noise. The reference is a particle filter."""
    (name, spring), substeps, count = _pick(rng, SPRINGS), 8, 40_000
    speed, q, r = rng.choice([0.1, 0.5, 1.0]), 0.1 + 0.7 * q, 0.1 + r
    noise = np.sqrt(speed) * np.array([rng.choice([0, 0.5]) * q, q])

    def drift(xp, x):
        return speed * xp.stack([x[1], spring(xp, *x, a)])

    def gap(x):
        for _ in range(substeps):
            push = (noise * rng.standard_normal(x.shape[::-1])).T / np.sqrt(substeps)
            slope = drift(np, x)
            x = x + (slope + drift(np, x + slope / substeps + push)) / (2 * substeps) + push
        return x

    y = rng.normal(path(rng.normal(size=2) * 0.7, gap, LENGTH)[:, 0], r)
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: drift(jnp, x), noise)
    model = dsx.DynamicalModel(dist.Normal(jnp.zeros(2), 0.7), evolution, lambda x, u, t: dist.Normal(x[0], r))

    def reference():
        return particle_filter(rng, 0.7 * rng.normal(size=(2, count)), gap, lambda value, x: normal(value, x[0], r), y)

    return f"SDE of two states, {name}, gaps of {speed}", model, y, reference


def _linear_steps(rng, a, q, r):
    (name, sensor), q = _pick(rng, ONE_PEAK), 1.5 * q
    keep = 1 - (1.1 - a) ** 2
    std = min(q / np.sqrt(1 - keep**2), 3.0)
    q = std * np.sqrt(1 - keep**2)
    y = 1.0 * sensor[1](path(rng.normal(0, std), lambda x: rng.normal(keep * x, q), LENGTH), r).rvs(random_state=rng)
    model = dsx.DynamicalModel(
        dist.Normal(0.0, std), lambda x, u, t, t_next: dist.Normal(keep * x, q), lambda x, u, t: sensor[0](x, r)
    )

    def reference():
        points, start = std * np.linspace(-7, 7, 4000), lambda x: normal(x, 0, std)
        step = lambda new, old: normal(new, keep * old, q)  # noqa: E731
        return grids.on_a_line(points, start, step, lambda value, x: _density(sensor[1](x, r), value), y)[0]

    return f"linear steps, spread {std:.1f}, {name} sensor", model, y, reference


def _no_noise(rng, a, q, r):
    """A map or an ODE from a wide start. The reference sums over starts."""
    kind, spread, r = rng.choice(["map", "ODE", "ODE of two states"]), 1.5 * q, 0.1 + r
    name, f = _pick(rng, SPRINGS if kind == "ODE of two states" else MAPS)
    size = 2 if kind == "ODE of two states" else 1

    def drift(xp, x):
        return 0.2 * (xp.stack([x[1], f(xp, *x, a)]) if size == 2 else f(xp, x, a) - x)

    def gap(x):
        if kind == "map":
            return x + drift(np, x)
        for _ in range(2):
            k1 = drift(np, x)
            k2 = drift(np, x + k1 / 4)
            k3 = drift(np, x + k2 / 4)
            x = x + (k1 + 2 * k2 + 2 * k3 + drift(np, x + k3 / 2)) / 12
        return x

    centre = rng.normal(size=size) / 2
    y = rng.normal(path(rng.normal(centre, spread), gap, LENGTH)[:, 0], r)
    evolution = dsx.ContinuousTimeStateEvolution(lambda x, u, t: drift(jnp, x))
    model = dsx.DynamicalModel(
        dist.Normal(centre, spread),
        (lambda x, u, t, t_next: dist.Delta(x + drift(jnp, x))) if kind == "map" else evolution,
        lambda x, u, t: dist.Normal(x[0], r),
    )

    def reference():
        axis = np.linspace(-4.5, 4.5, 40_000 if size == 1 else 1500)
        scores = np.reshape(np.meshgrid(*[axis] * size), (size, -1))
        x, logs = centre[:, None] + spread * scores, np.log(normal(scores) * (axis[1] - axis[0])).sum(0)
        with np.errstate(all="ignore"):
            for value in y:
                logs = logs - ((value - x[0]) / r) ** 2 / 2 - np.log(r * np.sqrt(2 * np.pi))
                counts = logs > np.nanmax(logs) - 40
                x, logs = gap(x[:, counts]), logs[counts]
        return special.logsumexp(logs)

    return f"no noise, {kind}, {name}, start's spread {spread:.2f}", model, y, reference
