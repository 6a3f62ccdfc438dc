"""Model-predictive path integral control: try many perturbed plans on the model, and average them by their costs.

It follows Williams and others (2017), "Information theoretic MPC for model-based reinforcement learning". The cost
of control is left to the user's `cost`, so the weights have no term of their own for it.

One size of noise and one temperature must be tuned to each problem, and one round cannot hold a long plan for an
unstable system. So the samples differ in size and shape, the temperature follows the costs, and there are
several rounds.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynx.aliases import AnyArray, Numbers, Real
from dynx.checks import as_array, check_call, check_count, check_parameter, check_storage, is_traced, written_in_jax
from dynx.data.clock import in_days
from dynx.effects.policies import takes_controls, with_fewest_controls, with_zero_controls
from dynx.effects.stack import Site, apply_handlers
from dynx.engine.problem import Problem, Run
from dynx.engine.query_call import query
from dynx.gaussian.noise import standard_normal
from dynx.inference.odefilters import ODEFilter
from dynx.models.dynamical import DynamicalModel
from dynx.models.evolutions import describe
from dynx.models.moments import moments
from dynx.results.result import raw_key
from dynx.runtime.lanes import map_lanes
from dynx.runtime.loops import map_rows
from dynx.runtime.precision import Precise
from dynx.staging.equality import comparable
from dynx.staging.indices import first_overrun
from dynx.staging.staged import Staged, stage
from dynx.system.controls import with_changes
from dynx.system.policy import Estimate
from dynx.system.series import Step
from dynx.system.simulated import keeps_integers
from dynx.system.system import System

# A control's size if nothing else tells it.
_USUAL_SCALE = 10.0
# The perturbations' sizes, against that scale. The large ones find new ways, and the small ones refine the plan.
_SIZES = (0.0015, 2.0)
# In horizons, the longest that a perturbation keeps its sign, and the longest that it takes to fade. Those that fade
# within a step or two correct the next controls alone.
_LONGEST_SWING = 0.3
_LONGEST_FADE = 16.0
# One sample in this many starts from a shrunken plan. That brings back a control which the model itself clips.
_SHRUNKEN = 16
# The default temperature is how far this share of the plans lie above the best, so the cost's units do not matter.
_ELITE = 0.015
_LEAST_TEMPERATURE = 1e-150
# In a round: the plan as it stands, and a few on each side of it.
_FEWEST_SAMPLES = 8


class Plan(Precise):
    """MPPI's memory.

    Attributes:
        controls: For each step of the horizon, `(horizon, c)`.
        problem: The model, with rows for one horizon from time zero.
    """

    controls: AnyArray
    key: Array
    problem: Problem


class _Goal(NamedTuple):
    """What a plan is judged by, and held to."""

    cost: Staged
    terminal_cost: Staged
    low: AnyArray
    high: AnyArray
    scale: AnyArray | None
    temperature: AnyArray | None


@dataclass(frozen=True, eq=False, repr=False)
class MPPI:
    """A policy that plans ahead by sampling: model-predictive path integral control.

    At each time it perturbs its plan, runs the model from the estimate's mean under each perturbed plan, and averages
    them with weights `exp(-total cost / temperature)`. It acts on the first control and keeps the rest. The runs
    follow each step's mean; a step that has none, or that keeps integers, is drawn.

    Args:
        dynamics: The model to plan with, which need not be the one that is simulated. Its start and sensors are not
            used. A continuous one is stepped by the active `Discretizer` or `ODEFilter`, or else solved accurately.
        cost: `(x, u, t) -> scalar`, summed over the horizon. A plan that costs NaN or infinity gets no weight.
        horizon: The number of steps to look ahead. A step is the median gap between the loop's times.
        n_samples: The number of plans that are tried at each time, rounded up to an even number in each round.
        n_rounds: How many times the plan is improved at each time. The rounds share the samples.
        bounds: `(low, high)` for the control, each a number or `(c,)`.
        scale: The control's typical size, a number or `(c,)`. Perturbations run from a thousandth of it to twice it.
            By default it is half the width of `bounds`; with none, 10 or the plan's own size if that is larger.
        temperature: In the units of the total cost. By default it gives most of the weight to the best few plans.
        terminal_cost: `(x, t) -> scalar` at the horizon's end. By default it is `cost` under the last control.

    Examples:
        >>> walk = dsx.LTI_discrete(A=1, B=1, Q=1e-4, H=1, R=1e-4)
        >>> policy = dsx.MPPI(walk, lambda x, u, t: (x[0] - 5) ** 2 + u[0] ** 2, horizon=5, bounds=(-1, 1))
        >>> run = dsx.simulate(walk, rng_key=jax.random.key(0), predict_times=np.arange(20), policy=policy)
        >>> round(float(run.states[0, -1, 0]))
        5
    """

    dynamics: DynamicalModel
    cost: Callable[[Array, Array, Array], Numbers]
    horizon: int
    _: KW_ONLY
    n_samples: int = 512
    n_rounds: int = 8
    bounds: tuple[Numbers, Numbers] | None = None
    scale: Numbers | None = None
    temperature: Real | None = None
    terminal_cost: Callable[[Array, Array], Numbers] | None = None
    __repr__ = describe

    def __post_init__(self) -> None:
        if not isinstance(self.dynamics, DynamicalModel):
            raise TypeError(f"MPPI plans with one DynamicalModel, got {type(self.dynamics).__name__}.")
        check_call("cost", self.cost, "x, u, t")
        if self.terminal_cost is not None:
            check_call("terminal_cost", self.terminal_cost, "x, t")
        check_count("horizon", self.horizon)
        check_count("n_samples", self.n_samples)
        check_count("n_rounds", self.n_rounds)
        if self.n_samples < _FEWEST_SAMPLES * self.n_rounds:
            raise ValueError(f"A round needs {_FEWEST_SAMPLES} samples or more. Raise n_samples, or lower n_rounds.")
        check_storage(f"n_samples={self.n_samples:,} over this horizon", int(self.n_samples) * int(self.horizon))
        if self.temperature is not None:
            check_parameter("temperature", self.temperature)
        if self.bounds is not None and not (hasattr(self.bounds, "__len__") and len(self.bounds) == 2):
            raise ValueError(f"bounds must be a pair (low, high), got {self.bounds}.")
        low, high, scale = self._per_control(None)
        if not is_traced(low, high) and not (np.asarray(low) < np.asarray(high)).all():
            raise ValueError(f"bounds must be (low, high) with low below high, got {self.bounds}.")
        if not is_traced(scale) and not ((np.asarray(scale) > 0) & np.isfinite(np.asarray(scale))).all():
            raise ValueError(f"scale must be positive and finite, got {self.scale}.")

    def _per_control(self, count: int | None) -> list[AnyArray]:
        """The lower bound, the upper bound and the scale, each a number or one for each of `count` controls."""
        bounds = (-np.inf, np.inf) if self.bounds is None else self.bounds
        values = [as_array(value) for value in (*bounds, 1.0 if self.scale is None else self.scale)]
        shapes = [value.shape for value in values]
        if set(shapes) - {(), (count or max(value.size for value in values),)}:
            raise ValueError(f"bounds and scale take a number, or one for each control; got shapes {shapes}.")
        return values

    def init(self, key: Array, dt: Real) -> Plan:
        """Start with a plan of zeros.

        Args:
            key: A JAX random key.
            dt: The time between two calls of `step`.

        Returns:
            The first memory.
        """
        problem = self._problem(dt)
        return Plan(np.zeros((self.horizon, problem.controls.dim)), raw_key(key), problem)

    def step(self, memory: Plan, estimate: Estimate, t: Real) -> tuple[Plan, Array]:
        """Improve the plan, and take its first control.

        Args:
            memory: What `init` or the last call returned.
            estimate: An `Estimate` of the state now.
            t: The time.

        Returns:
            The next memory, and the control, `(c,)`.
        """
        system: System = memory.problem.family.abstract
        start = [as_array(estimate.mean)]
        if system.forces and estimate.force_states is not None:
            start.append(estimate.force_states)
        if sum(part.size for part in start) != system.size:
            raise ValueError("MPPI's model must have the states and latent forces of the model that is filtered.")
        goal = self._goal(system.state_dim, memory.controls.shape[1])
        pairs = math.ceil(self.n_samples / (2 * self.n_rounds))
        arrays: tuple[Any, ...] = (goal, memory.controls, memory.key, start, as_array(t))
        controls, key, now = query(memory.problem, _replan, arrays, int(self.n_rounds), pairs)
        return memory.replace(controls=controls, key=key), now

    def _problem(self, gap: Real) -> Problem:
        model = self.dynamics
        if model.dt is not None:
            if (dt := in_days(model.dt)) is None:
                raise ValueError(
                    f"MPPI plans in equal steps, and dt={model.dt!r} is a calendar's. Give its model a dt in days, or "
                    "none for one step at each time."
                )
            # Rounding in the gap would add up over the horizon, and lead off the model's grid.
            gap = gap if is_traced(gap, dt) else dt * max(round(float(gap / dt)), 1)
        site = apply_handlers(Site(replace(model, t0=None), predict_times=gap * np.arange(self.horizon + 1.0)))
        stated = [value.size for value in self._per_control(model.control_dim) if value.ndim]
        problem = (with_zero_controls(site, stated[0]) if stated else with_fewest_controls(site)).problem
        system: System = problem.family.abstract
        if system.categories or system.regimes:
            raise ValueError("MPPI plans from a mean, which holds no category or regime. Give it a model without them.")
        size = system.state_dim
        is_guess = not (stated or model.control_dim) and problem.controls.dim == 1 < size
        if is_guess and takes_controls(site, size) and not takes_controls(site, size + 1):
            raise ValueError(f"This model takes one control or {size}, so MPPI cannot tell. Give it a control_dim.")
        equation = model.continuous_evolution
        if site.scheme is None and equation and system.transition.cuts_gaps:
            # A plan needs no spread, and the moment equations take many times as long as the solver.
            quiet = with_changes(equation, diffusion_coefficient=None, diffusion_covariance=None)
            site = replace(site, dynamics=replace(model, t0=None, state_evolution=quiet))
            problem = with_zero_controls(ODEFilter().rewrite(site), problem.controls.dim).problem
        # Inside a plate every series plans with the same model.
        first = (0,) * len(problem.batch_shape)
        return problem.replace(per_series=jax.tree.map(lambda leaf: leaf[first], problem.per_series), batch_shape=())

    def _goal(self, size: int, count: int) -> _Goal:
        def staged(name: str, function: Callable[[Array, Array, Array], Numbers]) -> Staged:
            with jax.enable_x64(True), written_in_jax(name):
                own = stage(
                    lambda *at: jnp.asarray(function(*at), float).squeeze(), np.zeros(size), np.zeros(count), 0.0
                )
                if own.abstract.shape:
                    raise ValueError(f"{name} must return one number, got shape {own.abstract.shape}. Sum it.")
                if overrun := first_overrun(own):
                    raise ValueError(f"{name} uses index {overrun.position} of an array of length {overrun.length}.")
                return comparable(own)

        cost = staged("cost", self.cost)
        final = self.terminal_cost
        low, high, scale = self._per_control(count)
        return _Goal(
            cost=cost,
            terminal_cost=cost if final is None else staged("terminal_cost", lambda x, u, t: final(x, t)),
            low=low,
            high=high,
            scale=None if self.scale is None else scale,
            temperature=None if self.temperature is None else as_array(self.temperature),
        )


def _replan(
    run: Run, goal: _Goal, plan: Array, key: Array, start: list[Array], t: Array, rounds: int, pairs: int
) -> tuple[Array, Array, Array]:
    """The plan and the key for the next time, and the control for this one. Samples lie along the last axis."""
    key, noise_key, run_key = jax.random.split(key, 3)
    low, high = (jnp.asarray(bound, float)[..., None] for bound in (goal.low, goal.high))
    shares = np.where(np.arange(2 * pairs) % _SHRUNKEN == 1, _scattered(2 * pairs, 3), 1.0)

    def improve(plan: Array, key: Array) -> tuple[Array, None]:
        noise = _scale(goal, plan)[..., None] * _perturbations(key, (*plan.shape, pairs))
        plans = jnp.clip(shares * plan[..., None] + jnp.concatenate([noise, -noise], axis=-1), low, high)
        costs = _total_costs(run, goal, plans, jnp.hstack(start, dtype=float), jnp.asarray(t, float), run_key)
        return plans @ _weights(costs, goal.temperature), None

    plan, _ = lax.scan(improve, jnp.asarray(plan, float), jax.random.split(noise_key, rounds))
    # An average of controls that lie on a bound may pass it by rounding.
    return jnp.pad(plan[1:], [(0, 1), (0, 0)]), key, jnp.clip(plan[0], goal.low, goal.high)


def _scale(goal: _Goal, plan: Array) -> Array:
    if goal.scale is not None:
        return jnp.asarray(goal.scale, float)
    width = jnp.asarray(goal.high - goal.low, float)
    return jnp.where(width < np.inf, width / 2, jnp.sqrt(jnp.maximum((plan**2).mean(0), _USUAL_SCALE**2)))


def _scattered(count: int, prime: int) -> np.ndarray:
    """Weyl's sequence, which fills (0, 1) evenly and does not go with that of another prime."""
    return np.arange(count) * math.sqrt(prime) % 1


def _perturbations(key: Array, shape: tuple[int, ...]) -> Array:
    """Autoregressions along the horizon, each with its own size, smoothness and fading. The first is zero."""
    horizon, _, count = shape
    sizes = np.append(0.0, np.geomspace(*_SIZES, count - 1))
    # Each time constant lies between about one step and its longest, evenly in the log.
    kept = np.exp(-2 / (2 * _LONGEST_SWING * horizon) ** _scattered(count, 2))
    fading = np.exp(-np.arange(horizon)[:, None, None] / (_LONGEST_FADE * horizon) ** _scattered(count, 7))
    white = standard_normal(key, shape).astype(float)

    def step(last: Array, fresh: Array) -> tuple[Array, Array]:
        return kept * last + np.sqrt(1 - kept**2) * fresh, last

    return sizes * fading * lax.scan(step, white[-1], white)[1]


def _total_costs(run: Run, goal: _Goal, plans: Array, start: Array, t: Array, key: Array) -> Array:
    """The cost of each of `plans`, `(horizon, c, samples)`, from the state `start` at time `t`."""
    transition = run.system.transition
    size = run.system.state_dim
    is_drawn = keeps_integers(transition) or not transition.has_moments
    start = jnp.round(start) if keeps_integers(transition) else start

    def row(last: tuple[Array, Array], step: Step, number: Array) -> tuple[tuple[Array, Array], None]:
        states, costs = last
        move = step.move._replace(t=t + step.move.t, t_next=t + step.move.t_next)

        def moved(x: Array, u: Array) -> Array:
            if is_drawn:
                # All plans meet the same noise, so that only their controls set them apart.
                return transition.draw(jax.random.fold_in(key, step.key[0]), x, move._replace(u=u))
            return moments(transition.law(x, move._replace(u=u))).mean

        def all_moved() -> Array:
            if transition.cuts_gaps:
                # A solver takes its own branches and steps for each sample.
                return map_rows(lambda own: moved(*own), (states.T, plans[number - 1].T)).T
            return map_lanes(moved)(states, plans[number - 1])

        states = lax.cond(step.moves, all_moved, lambda: states)

        def with_cost() -> Array:
            return costs + map_lanes(lambda x, u: goal.cost(x[:size], u, t + step.here.t))(states, plans[number])

        return (states, lax.cond(step.seen.any() & (number < len(plans)), with_cost, lambda: costs)), None

    # A discretizer's steps are rows too, in which the control holds and nothing is charged.
    is_decision = run.series.rows.seen.any(1)
    first = jnp.tile(start[:, None], plans.shape[-1]), jnp.zeros(plans.shape[-1])
    (states, costs), _ = run.series.scan(row, first, is_decision.cumsum() - is_decision)
    end = t + run.series.at(-1).here.t
    return costs + map_lanes(lambda x, u: goal.terminal_cost(x[:size], u, end))(states, plans[-1])


def _weights(costs: Array, temperature: AnyArray | None) -> Array:
    """They are equal if no plan has a finite cost, and NaN if none has a cost at all."""
    is_finite = jnp.isfinite(costs)
    excess = jnp.where(is_finite, costs - costs.min(where=is_finite, initial=np.inf), np.inf)
    if temperature is None:
        elite = -lax.top_k(-excess, 1 + math.ceil(_ELITE * len(costs)))[0]
        temperature = elite.max(where=jnp.isfinite(elite), initial=0.0)
        temperature = jnp.maximum(temperature, _LEAST_TEMPERATURE)
    logits = jnp.where(is_finite, -jnp.where(is_finite, excess, 0.0) / temperature, -np.finfo(float).max)
    return jnp.where(jnp.isnan(costs).all(), np.nan, jax.nn.softmax(logits))
