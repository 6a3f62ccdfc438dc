"""`sample`, `condition` and `simulate`. This is the one place that emits NumPyro sites."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from dynx.effects.assembly import assemble
from dynx.effects.diagnosis import raise_if_faulty
from dynx.effects.estimates import Simulation
from dynx.effects.plates import in_numpyro_model, is_seeded
from dynx.effects.problem import log_likelihood
from dynx.effects.result import Result
from dynx.effects.stack import Site, apply_handlers
from dynx.effects.tables import on_device

_NO_HANDLER = (
    "There are data but no handler to infer the states with. Wrap the model in one: `dsx.Filter()(model)`, or "
    "Smoother or ODEFilter. "
    "A `with` block around `mcmc.run` has closed by the time ArviZ or Predictive runs the model again."
)


def _with_likelihood(result: Result) -> Result:
    if result.method is None:
        raise ValueError(_NO_HANDLER)
    result = result.replace(log_likelihood=log_likelihood(result.problem))
    raise_if_faulty(result, parameters_are_drawn=in_numpyro_model())
    return result


def _simulate(site: Site, result: Result, key: Any, *more_times: str) -> list[Simulation]:
    """Draws at `predict_times`, or else at `obs_times`, and then of the same paths at `more_times`."""
    times = tuple(dict.fromkeys(["observed" if site.predict_times is None else "predicted", *more_times]))
    has_data = site.obs_values is not None or site.previous is not None
    return result.draw(key, site.n_simulations or 1, times=times, posterior=has_data)


class SeriesDistribution(dist.Distribution):
    """The law of a whole series. Time is an event axis, so that NumPyro cannot mistake it for a plate."""

    pytree_data_fields = ("result", "data")

    def __init__(self, site: Site, result: Result, data: Any) -> None:
        self.site, self.result, self.data = site, result, data
        self.simulation: Simulation | None = None
        self.drawn: Any = None
        super().__init__(result.problem.batch_shape, data.shape[len(result.problem.batch_shape) :], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        if sample_shape:
            draws = self.result.draw(key, int(np.prod(sample_shape)), posterior=False)[0].observations
            return jnp.moveaxis(draws, -3, 0).reshape(self.shape(sample_shape))
        only_times = self.site.obs_times is None and self.site.obs_values is None
        simulations = _simulate(replace(self.site, obs_values=None), self.result, key, *["observed"] * (not only_times))
        self.simulation, self.drawn = simulations[0], simulations[-1].observations[..., 0, :, :].reshape(self.shape())
        return self.drawn

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        known = value is self.data and self.result.log_likelihood is not None
        return (self.result if known else _with_likelihood(self.given(value))).log_likelihood

    def given(self, value: Any) -> Result:
        """The result for other data at the same times."""
        value, problem = value if on_device(value) else np.asarray(value, float), self.result.problem
        value = (
            value
            if value.shape[value.ndim - self.event_dim :] == self.event_shape
            else value.reshape(*value.shape[: -1 - (self.event_dim == 1)], *self.event_shape)
        )
        value = value if self.event_dim == 2 else value[..., None]
        shape = np.broadcast_shapes(problem.batch_shape, value.shape[:-2])

        def with_values(problem: Any) -> Any:
            own = jax.tree.map(lambda x: x[(None,) * (len(shape) - len(problem.batch_shape))], problem.own)
            return problem.replace(
                own=own._replace(values=value[(None,) * (len(shape) + 2 - value.ndim)]),
                batch_shape=shape,
                complete=False,
            )

        return self.result.replace(
            problem=with_values(problem), forecast=self.result.forecast and with_values(self.result.forecast)
        )


def sample(
    name: str,
    dynamics: Any,
    *,
    obs_times: Any = None,
    obs_values: Any = None,
    ctrl_times: Any = None,
    ctrl_values: Any = None,
    predict_times: Any = None,
    group: Any = None,
    previous: Result | None = None,
) -> Result:
    """A dynamical system as one NumPyro site.

    With data, the site is observed and its log density is the marginal likelihood. Without, it draws
    the series, so that `Predictive` works on the same model.

    Args:
        name: The site's name.
        dynamics: A `DynamicalModel`, or `batched(...)`.
        obs_times: `(T,)` numbers or dates, a column's name, or a list with each series' times. A
            table's index by default.
        obs_values: `(T, m)`, `(T,)`, a table, or a list of those. NaN marks a missing entry.
        ctrl_times, ctrl_values: `(C,)` and `(C, c)`. Each control holds until the next. The times are
            `obs_times` by default.
        predict_times: Times before, between or after the data, for `predicted` and `Simulator`.
        group: The column of a long table that says which series each row is of.
        previous: An earlier result to go on from. The likelihood is then that of the new data given the old.

    Examples:
        >>> @dsx.Filter()
        ... def model(times, values=None):
        ...     noise = numpyro.sample("noise", dist.HalfNormal(1.0))
        ...     dynamics = dsx.LTI_discrete(A=0.9, Q=1.0, H=1.0, R=noise**2)
        ...     return dsx.sample("y", dynamics, obs_times=times, obs_values=values)
        >>> numpyro.infer.Predictive(model, num_samples=7)(jax.random.key(0), np.arange(20))["y"].shape
        (7, 20, 1)
    """
    if not isinstance(name, str):
        raise TypeError(
            'dsx.sample takes the name first: dsx.sample("f", dynamics, ...). For no site, use dsx.condition.'
        )
    site = apply_handlers(
        Site(dynamics, obs_times, obs_values, ctrl_times, ctrl_values, predict_times, group, previous)
    )
    result, data = assemble(site)
    result = result if obs_values is None else _with_likelihood(result)
    law = SeriesDistribution(site, result, data)
    if obs_values is None and not in_numpyro_model():
        raise ValueError(
            "With no obs_values the series is drawn, which needs a key. "
            "Use Predictive, numpyro.handlers.seed or dsx.simulate."
        )
    dims = [f"{name}_time", f"{name}_sensor"][: law.event_dim]
    value = numpyro.sample(name, law, obs=None if obs_values is None else data, infer={"event_dims": dims})
    if value is law.drawn:
        result = result.replace(simulation=law.simulation)
    else:
        if value is not data:  # NumPyro's `condition` or `substitute` gave the data
            site, result = replace(site, obs_values=value), _with_likelihood(law.given(value))
            law.result, law.data = result, value
        _record(name, site, result)
        # NUTS runs the model with no key, and needs no draws.
        if site.n_simulations and is_seeded():
            result = result.replace(simulation=_simulate(site, result, numpyro.prng_key())[0])
    if site.n_simulations and result.simulation:
        drawn = {"states": result.states, "observations": result.observations} | result.simulation.forces
        for suffix, draws in drawn.items():
            numpyro.deterministic(f"{name}_{suffix}", draws)
    return result


def _record(name: str, site: Site, result: Result) -> None:
    if site.inference and site.inference.record and in_numpyro_model():
        states = {"smoothed_states": result.smoothed} if result.is_smoother else {"filtered_states": result.filtered}
        for label, estimates in (states | result.forces | result.components).items():
            for stat in ("mean", "std", "probs"):
                if (value := getattr(estimates, stat, None)) is not None:
                    numpyro.deterministic(f"{name}_{label}_{stat}", value)


def condition(
    dynamics: Any,
    *,
    obs_times: Any = None,
    obs_values: Any = None,
    ctrl_times: Any = None,
    ctrl_values: Any = None,
    predict_times: Any = None,
    group: Any = None,
    previous: Result | None = None,
    rng_key: Any = None,
) -> Result:
    """`sample` with no NumPyro site: plain JAX, fit for `jit`, `grad` and `vmap`. A `Simulator` needs `rng_key`.

    Examples:
        >>> with dsx.Filter():
        ...     result = dsx.condition(dsx.LTI_discrete(1, 1, 1, 1), obs_times=[0, 1], obs_values=[1.0, 2.0])
        >>> round(float(result.log_likelihood), 3)
        -3.343
    """
    site = apply_handlers(
        Site(dynamics, obs_times, obs_values, ctrl_times, ctrl_values, predict_times, group, previous)
    )
    result = assemble(site)[0]
    if site.inference or obs_values is not None or not site.n_simulations:
        result = _with_likelihood(result)
    if not site.n_simulations:
        return result
    if rng_key is None and not is_seeded():
        raise ValueError("Simulator needs a key. Pass rng_key=jax.random.key(0) to dsx.condition.")
    return result.replace(simulation=_simulate(site, result, numpyro.prng_key() if rng_key is None else rng_key)[0])


def simulate(
    dynamics: Any,
    *,
    rng_key: Any,
    predict_times: Any,
    n_simulations: int = 1,
    ctrl_times: Any = None,
    ctrl_values: Any = None,
) -> Simulation:
    """Draw `.states` and `.observations`, each `(n_simulations, T, dim)`, from the model alone.

    A continuous model is integrated accurately, or by the `Discretizer` if one is active.

    Examples:
        >>> dynamics = dsx.LTI_continuous(-1, 1, 1, 0.1)
        >>> dsx.simulate(dynamics, rng_key=jax.random.key(0), predict_times=[0, 1, 5]).states.shape
        (1, 3, 1)
    """
    site = apply_handlers(Site(dynamics, ctrl_times=ctrl_times, ctrl_values=ctrl_values, predict_times=predict_times))
    if predict_times is None:
        raise ValueError("predict_times is missing. Pass the times at which to draw.")
    return assemble(replace(site, inference=None))[0].draw(
        rng_key, n_simulations, times=("predicted",), posterior=False
    )[0]
