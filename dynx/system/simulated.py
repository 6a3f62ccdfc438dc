"""A step that draws with `numpyro.sample`, as a transition.

If the next state is one of the draws, or is linear in Gaussian draws, the step has a law in closed form and becomes
a `Kernel`. Any other can only be drawn from.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from dynx.gaussian.algebra import Conditional, Gaussian
from dynx.gaussian.linearization import Rule
from dynx.models.distributions import size_of, standardize, state_law
from dynx.models.factored_normal import DiagonalNormal, FactoredNormal, PointMass
from dynx.models.placement import noise_width
from dynx.models.step_draws import run_step
from dynx.runtime.split_mix import fold_in, normal, seed_of
from dynx.staging.degree import AFFINE
from dynx.staging.staged import Staged, stage
from dynx.system.discretization import stage_step
from dynx.system.kernel import GAP, NEXT_TIME, STATE, TIME, Kernel
from dynx.system.scores import scored_draw
from dynx.system.series import Inputs
from dynx.system.transition import Transition

# From a law's number and the law to a value of it, and a term to be summed.
WeighedPick = Callable[[int, dist.Distribution], tuple[Array, Array]]
# The position of the draws among the staged function's arguments: after the state and the fields of `Inputs`.
_DRAWS = 1 + len(Inputs._fields)
# These leave a vector's entries as they are, if its size stays the same.
_RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "stack"})


class Simulated(Transition):
    """A step as a chain of laws, each given the values of those before it. The last is that of the next state.

    Attributes:
        function: From the state, the inputs and the values of the draws to the list of laws.
        keeps_integers: Whether the state is whole numbers, and the user's functions get it as that.
    """

    function: Staged
    keeps_integers: bool

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def has_moments(self) -> bool:
        return False

    @property
    def law_name(self) -> str:
        return "a step that draws with numpyro.sample"

    def linearize(self, rule: Rule, belief: Gaussian, inputs: Inputs) -> Conditional:
        raise ValueError(f"There is no mean and covariance for {self.law_name}. Use PFConfig().")

    def walk(self, pick: WeighedPick, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        """The next state if `pick` gives each law's value in turn, and the sum of its terms."""
        values = [jnp.zeros(size_of(law)) for law in self.function.abstract]
        total = jnp.zeros(())
        for number in range(len(values)):
            values[number], term = pick(number, self.law_of(number, x, inputs, values[:-1]))
            total += term
        # A cast to integers would hide a NaN, or a fraction that an event has added.
        is_valid = ~jnp.isnan(jnp.concatenate(values)).any() & (not self.keeps_integers or (x == jnp.round(x)).all())
        return jnp.where(is_valid, values[-1], jnp.nan), total

    def law_of(self, number: int, x: Array, inputs: Inputs, draws: Sequence[Array]) -> dist.Distribution:
        """One law of the chain. It reads only the `draws` that come before it."""
        return self.function.part(lambda laws: laws[number])(x, *inputs, list(draws))

    def scored_draw(self, key: Array, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        return self.walk(lambda number, law: _scored_draw(law, fold_in(key, number)), x, inputs)

    def draw(self, key: Array, x: Array, inputs: Inputs) -> Array:
        return self.scored_draw(key, x, inputs)[0]


def _scored_draw(law: dist.Distribution, key: Array) -> tuple[Array, Array]:
    """`scored_draw`, with Gaussian noise from the cheap generator, since it would cost more than most steps do."""
    if isinstance(law, PointMass):
        return law.loc, jnp.zeros(())
    if not isinstance(law, FactoredNormal):
        return scored_draw(law, key)
    noise = normal(seed_of(key), 2 * jnp.arange(noise_width(law)))
    return law.loc + (law.scale * noise if isinstance(law, DiagonalNormal) else law.factor @ noise), jnp.zeros(())


def keeps_integers(transition: Transition) -> bool:
    """Whether it is a step that draws, whose state is whole numbers."""
    motion = transition.motion
    return isinstance(motion, Simulated) and motion.keeps_integers


def stage_discrete(
    function: Callable[[Array, Inputs], dist.Distribution], y: Array, inputs: Inputs, *, has_integers: bool
) -> Kernel | Simulated:
    """A discrete evolution, which may draw, staged for states like `y`."""
    draws: list[jax.ShapeDtypeStruct] = []

    def last_law(y: Array, inputs: Inputs) -> dist.Distribution:
        run = run_step(lambda: function(y, inputs))
        draws.extend(jax.ShapeDtypeStruct((size_of(law),), float) for law in run.draws)
        return run.law

    def laws(y: Array, inputs: Inputs, values: list[Array]) -> list[dist.Distribution]:
        run = run_step(lambda: function(y, inputs), lambda number, _: values[number])
        return [*run.draws, standardize("state_evolution", state_law("state_evolution", run.law))]

    plain = stage_step("state_evolution", last_law, y, inputs)
    if not draws:
        return plain
    staged = stage(lambda y, *rest: laws(y, Inputs(*rest[:-1]), rest[-1]), y, *inputs, draws)
    step = Simulated(staged.with_difference(NEXT_TIME, TIME, GAP), has_integers)
    # A filter may call a `Kernel` between whole numbers.
    closed_form = None if has_integers else _gaussian_law(step, y, inputs) or _law_of_only_draw(step)
    return step if closed_form is None else stage_step("state_evolution", closed_form, y, inputs)


def _law_of_only_draw(step: Simulated) -> Callable[[Array, Inputs], dist.Distribution] | None:
    """The law of a step that returns its one draw as it is."""
    *draws, last = step.function.abstract
    if len(draws) > 1 or not isinstance(last, PointMass) or size_of(last) != size_of(draws[0]):
        return None
    state = step.function.part(lambda laws: laws[-1].loc)
    is_reshaped = all(op.primitive.name in _RESHAPES for op in state.signature.program.ops)
    # A real draw that passes through integers is no longer affine in itself.
    is_kept = state.degree(_DRAWS) == AFFINE or (state.uses(_DRAWS) and draws[0].support.is_discrete)
    if not (is_reshaped and is_kept) or state.uses(STATE):
        return None
    return lambda x, inputs: step.law_of(0, x, inputs, [jnp.zeros(size_of(last))])


def _gaussian_law(step: Simulated, y: Array, inputs: Inputs) -> Callable[[Array, Inputs], FactoredNormal] | None:
    """The law of a step whose next state, given this one, is affine in the standard noise of Gaussian draws."""
    laws = step.function.abstract
    if not all(isinstance(law, FactoredNormal) for law in laws):
        return None
    origin = [jnp.zeros(noise_width(law)) for law in laws]

    def next_state(x: Array, inputs: Inputs, noises: list[Array]) -> Array:
        values: list[Array] = []
        for number, noise in enumerate(noises):
            draws = [*values, *(jnp.zeros(size_of(law)) for law in laws[number:-1])]
            law = step.law_of(number, x, inputs, draws)
            values.append(law.loc + law.factor @ noise if len(noise) else law.loc)
        return values[-1]

    if stage(next_state, y, inputs, origin).degree(2) > AFFINE:
        return None

    def law(x: Array, inputs: Inputs) -> FactoredNormal:
        given_noise = functools.partial(next_state, x, inputs)
        return FactoredNormal(given_noise(origin), factor=jnp.hstack(jax.jacfwd(given_noise)(origin)))

    return law
