"""The models and data that the benchmarks share. Each has three parameters, all one at the truth."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

LENGTH = 1000


@dataclass
class Workload:
    """x' ~ N(step(p[0], x), p[1] q I) and y ~ N(H x, p[2] I), from N(start, I)."""

    step: object
    q: float
    H: np.ndarray
    start: np.ndarray
    A: np.ndarray = None

    def data(self, length=LENGTH, seed=1):
        rng, x, rows = np.random.default_rng(seed), self.start, []
        for _ in range(length):
            rows.append(self.H @ x + rng.normal(size=len(self.H)))
            x = np.asarray(self.step(1.0, x)) + self.q**0.5 * rng.normal(size=len(x))
        return np.array(rows)

    def dynamics(self, library, p):
        """The model as a user writes it; dynx and dynestyx both take this."""
        (m, d), H = self.H.shape, jnp.asarray(self.H)
        return library.DynamicalModel(
            initial_condition=dist.MultivariateNormal(jnp.asarray(self.start), jnp.eye(d)),
            state_evolution=lambda x, u, t_now, t_next: dist.MultivariateNormal(
                self.step(p[0], x), p[1] * self.q * jnp.eye(d)
            ),
            observation_model=lambda x, u, t: dist.MultivariateNormal(H @ x, p[2] * jnp.eye(m)),
        )

    def model(self, library, y, times=None):
        times = np.arange(float(len(y))) if times is None else times
        return lambda p: library.sample("f", self.dynamics(library, p), obs_times=times, obs_values=y)


def linear(states, sensors):
    rng = np.random.default_rng(0)
    A = 0.9 * np.linalg.qr(rng.normal(size=(states, states)))[0]
    return Workload(lambda a, x: a * A @ x, 0.1, rng.normal(size=(sensors, states)), np.zeros(states), A)


def lorenz_drift(a, x, sigma=10.0, beta=8 / 3):
    return jnp.array([sigma * (x[1] - x[0]), x[0] * (28 * a - x[2]) - x[1], x[0] * x[1] - beta * x[2]])


def _pendulum(a, x):
    return x + 0.01 * jnp.array([x[1], -9.81 * a * jnp.sin(x[0])])


def _sir(a, x):
    infections = 0.5 * a * x[0] * x[1] / 1000
    return x + 0.05 * jnp.array([-infections, infections - 0.2 * x[1], 0.2 * x[1]])


def _lorenz96(a, x):
    return x + 0.005 * ((jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8 * a)


LORENZ = Workload(lambda a, x: x + 0.01 * lorenz_drift(a, x), 0.01, np.eye(1, 3), np.ones(3))
PENDULUM = Workload(_pendulum, 1e-4, np.eye(1, 2), np.array([1.5, 0.0]))
SIR = Workload(_sir, 0.01, np.eye(1, 3, k=1), np.array([980.0, 20.0, 0.0]))
LORENZ96 = Workload(_lorenz96, 0.01, np.eye(40)[::2], np.full(40, 8.0))


def lorenz_sde(library, p, **rates):
    """Lorenz-63 with unit noises, to go under an Euler–Maruyama discretizer."""
    if library.__name__ == "dynx":
        noise = {"diffusion_coefficient": lambda x, u, t: jnp.sqrt(p[1]) * jnp.eye(3)}
    else:
        noise = {"diffusion": library.FullDiffusion(jnp.sqrt(p[1]) * jnp.eye(3))}
    return library.DynamicalModel(
        initial_condition=dist.MultivariateNormal(jnp.ones(3), jnp.eye(3)),
        state_evolution=library.ContinuousTimeStateEvolution(
            drift=lambda x, u, t: lorenz_drift(p[0], x, **rates), **noise
        ),
        observation_model=library.LinearGaussianObservation(jnp.eye(1, 3), p[2] * jnp.eye(1)),
    )
