"""Iterated filtering: each particle has parameters of its own, which take ever smaller random steps along the data.

This is IF2, of Ionides, Nguyen, Atchadé, Stoev and King (2015), "Inference for dynamic and latent variable models via
iterated, perturbed Bayes maps". One swarm goes through all sites and series in turn, and each series moves and
resamples only the parameters that it reads. The priors and the other sites weigh the swarm once in each pass.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynx.engine.context import no_handlers
from dynx.engine.problem import Problem, Run
from dynx.filters.cloud import Cloud, Purpose, move_key, resample_if_uneven, row_keys, systematic_resample
from dynx.filters.discrete.chain import log_normalize
from dynx.gaussian.noise import standard_normal
from dynx.runtime.lanes import map_lanes
from dynx.runtime.loops import scan, take
from dynx.runtime.precision import Precision
from dynx.runtime.split_mix import fold_in
from dynx.staging.staged import Staged, stage
from dynx.system.series import Step
from dynx.workflow.objective import Objective
from dynx.workflow.posterior_draws import series_results, without_masked

# A swarm has to cover the parameters as well as the states, so it has at least this many particles.
_FEWEST_PARTICLES = 1000
# Over one pass, a parameter's steps add up to at most this share of its spread. That cools by the second number a pass.
_FIRST_REACH = 0.5
_COOLING = 0.93
# The reach also follows the swarm's own standard deviation, times this. That settles near twice the standard error,
# whatever the prior's scale. It falls by at most the second factor a pass, since one outlier can collapse a swarm.
_REACH_PER_DEVIATION = 2.0
_FASTEST_COOLING = 0.75
# The swarm is resampled when its effective size falls below this share.
_ESS_THRESHOLD = 0.5


class Swarm(NamedTuple):
    """The particles' unconstrained parameters, `(P, N)`; how far each walks in a pass, `(P,)`; and the passes done."""

    members: np.ndarray
    reach: np.ndarray
    passes: int = 0

    @property
    def centre(self) -> np.ndarray:
        """The estimate."""
        return self.members.mean(1)


class _Series(NamedTuple):
    """One series of a site, and which parameters it reads at all, and after its start: flags, `(P,)`."""

    site: str
    number: int
    reads: np.ndarray
    reads_later: np.ndarray


class _Pass(NamedTuple):
    """The arguments of one pass through one series. Of the P parameters it reads those at `places`, `(A,)`.

    Attributes:
        problem_at: From all parameters to the site's problem.
        members: `(A, N)`.
        first_step, reach: The standard deviations of the step before the start, and of all later ones together.
    """

    problem_at: Staged
    number: Array
    centre: Array
    places: Array
    members: Array
    first_step: Array
    reach: Array
    key: Array


class _Particles(NamedTuple):
    """Each has a state, `(d, N)`, and parameters, `(A, N)`."""

    states: Array
    members: Array
    log_weights: Array


def _series_of(problem: Problem, number: Array | int) -> Problem:
    """One series' own problem."""
    if mapped := problem.mapped_shape:
        outer, number = jnp.divmod(number, math.prod(problem.batch_shape))
        problem = take(problem, jnp.unravel_index(outer, mapped))
    index = jnp.unravel_index(number, problem.batch_shape)

    def own(leaf: Array) -> Array:
        return take(leaf, tuple(i if size > 1 else 0 for i, size in zip(index, leaf.shape, strict=False)))

    return problem.replace(per_series=jax.tree.map(own, problem.per_series), batch_shape=())


def _filter_series(given: _Pass) -> Array:
    """The members after a bootstrap filter in which they are part of the state."""
    count = given.members.shape[1]
    central = _series_of(given.problem_at(given.centre), given.number).replace(key=given.key).open()
    series = central.series

    def run_at(member: Array) -> Run:
        flat = given.centre.at[given.places].set(member, mode="drop")
        problem = _series_of(given.problem_at(flat), given.number)
        # An earlier result would take a whole filter for each member, so all go on from the centre's.
        return problem.replace(per_series=problem.per_series._replace(previous=series.previous)).open()

    def stepped(members: Array, sizes: Array, step: Step, purpose: Purpose) -> Array:
        return members + sizes[:, None] * standard_normal(row_keys(step, 0, purpose)[0], members.shape)

    def start(key: Array, member: Array) -> Array:
        if isinstance(cloud := series.previous, Cloud):
            pick, noise = jax.random.split(key)
            chosen = cloud.particles.T[jax.random.categorical(pick, cloud.log_weights)]
            return chosen + cloud.pending.root() @ jax.random.normal(noise, chosen.shape)
        run = run_at(member)
        return run.system.draw_initial(key, run.series.at(0))

    step_sizes = given.reach / jnp.sqrt(jnp.maximum(series.rows.seen.any(1).sum(), 1))

    def moved(particles: _Particles, row: Array) -> _Particles:
        def draw(key: Array, x: Array, member: Array) -> Array:
            run = run_at(member)
            step = run.series.at(row)
            return jnp.where(step.moves, run.system.transition.scored_draw(key, x, step.move)[0], x)

        keys = fold_in(move_key(series.at(row), 0), jnp.arange(count))
        return particles._replace(states=map_lanes(draw)(keys, particles.states, particles.members))

    def selected(particles: _Particles, row: Array) -> _Particles:
        def weigh(x: Array, member: Array) -> Array:
            run = run_at(member)
            step = run.series.at(row)
            log_density = run.system.observation.log_prob(step.y, x, step.here, step.seen)
            return jnp.where(run.valid & jnp.isfinite(log_density), log_density, -jnp.inf)

        states, members, log_weights = particles
        weighed, total = log_normalize(log_weights + map_lanes(weigh)(states, members))
        # Far from the maximum no particle may explain a row. It is then skipped, and later rows lead the way.
        log_weights = jnp.where(jnp.isfinite(total), weighed, log_weights)
        step = series.at(row)
        key = row_keys(step, 0, Purpose.RESAMPLE)[0]
        (states, members), log_weights, _ = resample_if_uneven(key, (states, members), log_weights, _ESS_THRESHOLD)
        return _Particles(states, stepped(members, step_sizes, step, Purpose.PENDING_NOISE), log_weights)

    def one_row(particles: _Particles, row: Array) -> tuple[_Particles, None]:
        particles = moved(particles, row)
        return jax.lax.cond(series.rows.seen[row].any(), lambda: selected(particles, row), lambda: particles), None

    first = series.at(0)
    members = stepped(given.members, given.first_step, first, Purpose.BACKWARD_NOISE)
    states = map_lanes(start)(row_keys(first, 0, Purpose.START, count).T, members).astype(float)
    last, _ = scan(one_row, _Particles(states, members, jnp.full(count, -math.log(count))), jnp.arange(series.length))
    return last.members[:, systematic_resample(row_keys(first, 0, Purpose.PATH_ENDS)[0], last.log_weights)]


@jax.jit
def _run_pass(given: _Pass) -> Array:
    return Precision(None).run(_filter_series, given)


def _fingerprints(problem_at: Staged, flat: Array, count: int) -> Array:
    """For each series, a checksum of what its start is given, and one of what the rest is, `(count, 2)`."""

    def checksum(tree: object) -> Array:
        words = [jnp.asarray(leaf, float).ravel().view(jnp.uint64) for leaf in jax.tree.leaves(tree)]
        joined = jnp.concatenate([jnp.zeros(1, jnp.uint64), *words])
        return ((joined ^ (joined >> 32)) * (2 * jnp.arange(len(joined), dtype=jnp.uint64) + 1)).sum()

    def one(number: Array) -> Array:
        run = _series_of(problem, number).open()
        later = (run.system.transition, run.system.observation, run.series.rows)
        return jnp.stack([checksum((run.system.initial, run.series.previous)), checksum(later)])

    problem = problem_at(flat)
    return jax.lax.map(one, jnp.arange(count))


class IteratedFilter:
    """Passes of IF2 through all of a model's data."""

    def __init__(self, objective: Objective, random: np.random.Generator) -> None:
        self._objective = objective
        self._random = random
        self._count = max(_FEWEST_PARTICLES, *objective.particle_sites.values())

        def problems(flat: Array) -> dict[str, Problem]:
            trace = objective.trace_at(flat)
            results = series_results(trace)
            return {name: without_masked(results[name], trace[name]).problem for name in objective.particle_sites}

        staged = stage(problems, objective.start)
        self._problems = {name: staged.part(operator.itemgetter(name)) for name in objective.particle_sites}
        self._series = [series for site in self._problems for series in self._list_series(site)]
        self._width = max(1, *(int(series.reads.sum()) for series in self._series))
        self._is_start = ~np.any([series.reads_later for series in self._series], axis=0)
        self._readers = np.maximum(np.sum([series.reads for series in self._series], axis=0), 1)
        # Parameters that the same series read are resampled together.
        _, self._groups = np.unique([series.reads for series in self._series], axis=1, return_inverse=True)

        def others(flat: Array) -> Array:
            terms = objective.evaluate(flat)[1].terms
            return jnp.asarray(objective.total({k: v for k, v in terms.items() if k not in objective.particle_sites}))

        self._others = jax.jit(lambda members: jax.lax.map(others, members.T))

    def _list_series(self, site: str) -> list[_Series]:
        """Each parameter is moved both ways by its spread. A derivative would miss one that is rounded to a count."""
        problem_at = self._problems[site]
        problem = problem_at.abstract
        count = math.prod(problem.mapped_shape + problem.batch_shape)
        start, spreads = self._objective.start, self._objective.spreads
        # A start of zero would hide whatever it multiplies.
        base = start + 0.1 * spreads * self._random.standard_normal(len(start))
        fingerprints = jax.jit(functools.partial(_fingerprints, problem_at, count=count))
        with no_handlers():
            before = np.asarray(fingerprints(base))
            moved = [[np.asarray(fingerprints(base + sign * step)) for step in np.diag(spreads)] for sign in (1, -1)]
        changes = (np.array(moved) != before).any(0)
        return [_Series(site, k, changes[:, k].any(1), changes[:, k, 1]) for k in range(count)]

    def swarm(self, start: np.ndarray) -> Swarm:
        """A swarm around one start."""
        reach = _FIRST_REACH * self._objective.spreads
        return Swarm(start[:, None] + reach[:, None] * self._random.standard_normal((len(start), self._count)), reach)

    def iterate(self, swarm: Swarm, passes: int) -> Swarm:
        """The swarm after more passes."""
        for _ in range(passes):
            members = self._weighed_by_others(swarm)
            for series in self._series:
                members[series.reads] = self._through(series, members, swarm.reach)
            most = _FIRST_REACH * _COOLING ** (swarm.passes + 1) * self._objective.spreads
            # All of a start's parameters descend from a few particles, so their deviation says nothing.
            wanted = np.where(self._is_start, most, _REACH_PER_DEVIATION * members.std(1))
            swarm = Swarm(
                members, np.minimum(np.maximum(wanted, _FASTEST_COOLING * swarm.reach), most), swarm.passes + 1
            )
            self._objective.bar.update()
        return swarm

    def _weighed_by_others(self, swarm: Swarm) -> np.ndarray:
        """The members, with each group resampled by the priors and the other sites, given the others' centre."""
        members = swarm.members.copy()
        is_unread = ~np.any([series.reads for series in self._series], axis=0)
        members += (is_unread * swarm.reach)[:, None] * self._random.standard_normal(members.shape)
        for group in np.unique(self._groups):
            own = self._groups == group
            log_weights = np.asarray(self._others(np.where(own[:, None], members, members.mean(1, keepdims=True))))
            log_weights = np.where(np.isfinite(log_weights), log_weights, -np.inf)
            if log_weights.max() > max(log_weights.min(), -np.inf):
                weights = np.exp(log_weights - log_weights.max())
                members[own] = members[own][:, self._random.choice(self._count, self._count, p=weights / weights.sum())]
        return members

    def _through(self, series: _Series, members: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """The members' parameters that a series reads, after it. All series are padded to one width, to share code."""
        size = len(members)
        (read,) = np.nonzero(series.reads)
        places = np.pad(read, (0, self._width - len(read)), constant_values=size)
        within = np.minimum(places, size - 1)
        own_reach = reach / np.sqrt(self._readers)
        given = _Pass(
            problem_at=self._problems[series.site],
            number=jnp.asarray(series.number),
            centre=jnp.asarray(members.mean(1)),
            places=jnp.asarray(places),
            members=jnp.asarray(members[within]),
            first_step=jnp.asarray((own_reach * ~series.reads_later)[within]),
            reach=jnp.asarray((own_reach * series.reads_later)[within]),
            key=jnp.asarray(self._random.integers(2**32, size=2, dtype=np.uint32)),
        )
        with no_handlers():
            return np.asarray(_run_pass(given))[: len(read)]
