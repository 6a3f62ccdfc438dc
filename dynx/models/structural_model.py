"""A structural time series as a model: its parts' states are stacked, and their shares add up to the data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Unpack

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from dynx.aliases import AnyArray, Control, Numbers, Real
from dynx.checks import as_array, as_vector, check_parameter, is_traced
from dynx.models.components import Component, Part, Stack, as_component, submatrix
from dynx.models.dynamical import BasicOptions, DynamicalModel
from dynx.models.evolutions import ContinuousTimeStateEvolution, DiscreteTimeStateEvolution
from dynx.models.factored_normal import FactoredNormal
from dynx.models.priors import split_states, stack_processes
from dynx.models.sensor_laws import SensorLaws
from dynx.models.starts import Deferred, Diffuse


class _Steps(DiscreteTimeStateEvolution):
    fixed_step = True
    differenced = 0


def structural(
    components: Mapping[str, Part],
    noise_scale: Numbers = 0.0,
    *,
    observation: Callable[[Array], SensorLaws] | None = None,
    sensor_names: Sequence[str] | None = None,
    **keywords: Unpack[BasicOptions],
) -> DynamicalModel:
    """The model whose observed values are the sum of the named parts, plus Gaussian noise.

    Args:
        components: By name, each a `Level`, `Trend`, `Seasonal`, `Cycle`, `Autoregression`, `ARIMA`, `Regression` or a
            Gauss–Markov prior. Priors alone make a temporal Gaussian process, for any times. For m sensors, each is a
            `VectorAutoregression`, `Factors`, `Correlated`, or a list with a part or `None` for each sensor.
        noise_scale: The standard deviation of the observation noise: one number, or `(m,)`.
        observation: A function from the sum to a distribution, which replaces the noise.
        sensor_names: A name for each sensor, which is matched to a table's columns in any order.
        **keywords: Passed to `DynamicalModel`, such as `dt` and `t0`.

    Returns:
        A model whose state stacks those of the parts, the diffuse ones first. Each part's share comes back in
            `result.components`; with several sensors, as `{part}_{sensor}`, by the sensor's name or number.

    Examples:
        >>> model = dsx.structural({"trend": dsx.Trend(0.1, 0.01), "week": dsx.Seasonal(7)}, noise_scale=0.5)
        >>> model.state_dim
        8
        >>> pair = dsx.structural({"level": [dsx.Level(0.1), dsx.Level(0.3)]}, [1, 2], sensor_names=["rain", "flow"])
        >>> list(pair.components)
        ['level_rain', 'level_flow']
    """
    named = {name: as_component(f"components[{name!r}]", part) for name, part in components.items()}
    whole = Stack(list(named.values()))
    if not whole.size:
        raise ValueError("structural needs a part that has a state, such as dsx.Level or dsx.ARIMA.")
    sensors = _sensors(named, sensor_names)
    scale = _noise_scale(noise_scale, len(sensors))
    # `Diffuse` covers the first states, so the diffuse ones go first.
    order = np.argsort(~whole.diffuse, kind="stable")

    def states(x: Array) -> dict[str, Array]:
        stacked = x if (np.diff(order) == 1).all() else x[np.argsort(order)]
        return {name: own for name, (_, own) in zip(named, split_states(whole.parts, stacked), strict=True)}

    def report(name: str, entry: int) -> Callable[..., Array]:
        return lambda x, u, t: jnp.ravel(named[name].reports(states(x)[name], u))[entry]

    def observe(x: Array, u: Control, t: Real) -> SensorLaws:
        total = jnp.stack([jnp.ravel(named[name].share(own, u)) for name, own in states(x).items()]).sum(0)
        total = total[0] if len(sensors) == 1 else total
        # NumPyro would refuse a scale of zero.
        law = observation(total) if observation else dist.Normal(total, scale, validate_args=False)
        return law if sensor_names is None else _named(law, sensors)

    reports = {}
    for name, part in named.items():
        labels = part.labels(sensors)
        for entry, label in enumerate(labels):
            reports[name if len(labels) == 1 else f"{name}_{label}"] = report(name, entry)
    return DynamicalModel(_start(whole), _evolution(whole, order), observe, components=reports, **keywords)


def _sensors(parts: Mapping[str, Component], names: Sequence[str] | None) -> tuple[str, ...]:
    """The sensors' names, or their numbers."""
    widths = {name: part.width for name, part in parts.items()}
    count = max(widths.values())
    if min(widths.values()) < count:
        raise ValueError(
            f"The parts are for different numbers of sensors: {widths}. Give a list with a part for each sensor, "
            "or share one part among them with dsx.Factors."
        )
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise ValueError(f"The parts are for {count} sensors, but sensor_names is {names!r}. Give a list, one each.")
    return tuple(map(str, range(count) if names is None else names))


def _named(laws: SensorLaws, names: tuple[str, ...]) -> SensorLaws:
    if isinstance(laws, list | tuple):
        return dict(zip(names, laws, strict=True))
    return laws if isinstance(laws, Mapping) else {names: laws}


def _noise_scale(given: Numbers, count: int) -> AnyArray:
    scale = as_array(given)
    if count == 1 or not scale.ndim:
        check_parameter("noise_scale", scale, zero=True)
    elif not is_traced(as_vector("noise_scale", scale, count)):
        check_parameter("noise_scale", np.asarray(scale).min(), zero=True)
    return scale


def _start(whole: Stack) -> Diffuse | Deferred | None:
    """Diffuse for the states that have no stationary law, and that law for the rest."""
    diffuse = int(whole.diffuse.sum())
    size = whole.size - diffuse

    def stationary() -> FactoredNormal:
        cov = whole.start_cov()
        # As for `Stationary()`, a NaN mean says that other parameters may do better.
        return FactoredNormal(jnp.where(jnp.isnan(cov).any(), jnp.nan, jnp.zeros(size)), cov)

    rest = Deferred(size, stationary) if size else None
    return Diffuse(diffuse, rest) if diffuse else rest


def _evolution(whole: Stack, order: np.ndarray) -> ContinuousTimeStateEvolution | DiscreteTimeStateEvolution:
    """An SDE if every part is a prior, so that any times will do; else steps, with the states in this `order`."""
    if priors := whole.priors:
        return ContinuousTimeStateEvolution(
            lambda x, u, t: stack_processes(priors).drift @ x, lambda x, u, t: stack_processes(priors).noise
        )

    def transition(x: Array, u: Control, t_now: Real, t_next: Real) -> FactoredNormal:
        slope, noise = whole.step(t_next - t_now)
        mean = submatrix(slope, order) @ x + noise.mean[order]
        return FactoredNormal(mean, submatrix(noise.cov, order), noise.factor[order])

    steps = _Steps(transition)
    steps.differenced = whole.differenced
    return steps
