import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dynx.runtime.adaptive import adaptive_loop
from dynx.runtime.forward_mode import forward_mode
from dynx.runtime.lanes import map_lanes
from dynx.runtime.loops import or_else, prefix_scan, scan
from tests.helpers import close

RNG = np.random.default_rng(0)
A = RNG.normal(size=(3, 3))


@pytest.mark.parametrize("count", [0, 5, 1300])
def test_adaptive_loop_differentiates_beyond_its_tape(count):
    def power(a):
        return adaptive_loop(lambda i: i < count, lambda i, x: (i + 1, 1.0, True), lambda x, c: x * a * c, 0, 2 * a)[1]

    close(jax.jit(jax.grad(power))(1.01), 2 * (count + 1) * 1.01**count)


def test_a_plan_that_gives_the_next_state_keeps_every_derivative():
    def power(a):
        def plan(i, x):
            return i + 1, 1.0, i != 2, x * a

        return adaptive_loop(lambda i: i < 6, plan, lambda x, c: x * a * c, 0, 2 * a)[1]

    close(jax.jit(jax.value_and_grad(power))(1.1), (2 * 1.1**6, 12 * 1.1**5))
    close(jax.jit(jax.hessian(power))(1.1), 60 * 1.1**4)
    with forward_mode():
        close(jax.jit(jax.jacfwd(power))(1.1), 12 * 1.1**5)


def test_a_checkpointed_scan_has_the_plain_gradient():
    rows = RNG.normal(size=1031)

    def total(a, loop):
        return loop(lambda c, x: (jnp.tanh(a * c + x), c.sum()), jnp.linspace(0, 1, 9000), rows)[1].sum()

    assert "remat" in str(jax.make_jaxpr(lambda a: total(a, scan))(0.5)).replace("checkpoint", "remat")
    close(*(jax.jit(jax.grad(lambda a, loop=loop: total(a, loop)))(0.5) for loop in (scan, lax.scan)))


@pytest.mark.parametrize("reverse", [False, True])
def test_prefix_scan(reverse):
    rows = RNG.normal(size=(11, 2, 2))
    close(prefix_scan(jnp.matmul, rows, reverse=reverse), lax.associative_scan(jnp.matmul, rows, reverse=reverse))


def test_map_lanes_is_vmap_over_the_last_axis():
    def function(x, key):
        joined = jnp.concatenate([jnp.roll(x, 1), jnp.ones(2), jnp.array([x[0] * x[1], 3.0])])
        return jnp.stack([joined, joined**2], axis=-1), A @ x + jax.random.normal(key, (3,)), jnp.ones(2)

    args = RNG.normal(size=(3, 5)), jax.random.split(jax.random.key(0), 5)
    for actual, expected in zip(map_lanes(function)(*args), jax.vmap(function, -1, -1)(*args), strict=True):
        close(actual, expected, 1e-14)


def test_a_fallback_stays_a_branch_under_vmap():
    mapped = jax.vmap(lambda x: or_else(jnp.where(x > 0, x, jnp.nan), lambda: x**2))
    close([mapped(jnp.array([2.0, 3])), mapped(jnp.array([2.0, -3]))], [[2, 3], [4, 9]])
    assert "cond[" in str(jax.make_jaxpr(mapped)(jnp.ones(2)))
