"""A program of one member, run in vector lanes, against the same program run by XLA for one member after another."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dynx.native import lanes, threads
from dynx.native.call import native
from dynx.runtime.lanes import map_lanes
from tests.native.against_xla import assert_same, compiled, values

TABLE = np.random.default_rng(0).normal(size=(100, 3))


@pytest.fixture
def in_lanes(monkeypatch):
    """Whether each program that was compiled ran in lanes."""
    outcomes, original = [], lanes._in_lanes

    def recorded(call):
        outcomes.append(False)
        results = original(call)
        outcomes[-1] = True
        return results

    monkeypatch.setattr(lanes, "_in_lanes", recorded)
    return outcomes


def collatz(n):
    """It never ends from zero or below, so it must not run in a lane that does not ask for it."""
    return lax.while_loop(
        lambda s: s[0] != 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
    )[1]


def loops(x, i, shared):
    counted_down = lax.while_loop(
        lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] + collatz(s[0]), 2 * s[2]), (i, 0, shared)
    )
    by_entry = jax.vmap(lambda n: lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + x[0]), (0, 0.0)))
    return {
        "nested": counted_down,
        "vmapped": by_entry(jnp.array([i, 3 - i])),
        "shared end": lax.fori_loop(0, shared.astype(int), lambda k, s: (s[1], s[0] + k * x[0]), (0.0, 1.0)),
        "stacked": lax.scan(lambda s, row: (s + row, (s * x, 1.0)), shared, x, reverse=True),
        "long": lax.scan(lambda s, row: (0.5 * s + row, None), x, TABLE)[0],
        "shared rows": lax.while_loop(
            lambda s: s[0] < i,
            lambda s: (s[0] + 1, lax.scan(lambda a, b: (a + b, a), shared, s[1])[1]),
            (0, jnp.ones(3)),
        ),
        "cumulative": jnp.cumsum(x),
    }


def branches(x, i, shared):
    return {
        "own": lax.switch(i, [lambda: x, lambda: jnp.zeros(3), lambda: shared * jnp.exp(x)]),
        "shared": lax.cond(shared > 0, lambda: (1.0, x[0]), lambda: (x[1], shared)),
        "compared": lax.cond(shared > 0, lambda: x[0] > 0, lambda: True),
    }


def indices(x, i, shared):
    return {
        "small": (x[i], x[jnp.array([i, 1 - i])], x.at[i].get(mode="fill"), jnp.asarray(TABLE[:4])[i]),
        "large": (
            jnp.asarray(TABLE)[20 * i],
            jnp.asarray(TABLE)[jnp.array([i, 2]), 1],
            jnp.asarray(TABLE)[shared.astype(int)],
        ),
        "changed": (x.at[i].set(shared), x.at[jnp.array([i, 0])].add(x[:2]), lax.dynamic_update_slice(x, x[1:], [i])),
        "sorted": (jnp.sort(x), jnp.argmax(x)),
    }


def draws(x, i, shared):
    key = jax.random.fold_in(jax.random.key(0), i + 5)
    return jax.random.normal(key, (7,)), jax.random.uniform(jax.random.split(key)[1]), jax.random.categorical(key, x)


def too_large(x, i, shared):
    return jnp.sin(TABLE @ x).sum()


def members(count):
    rng = np.random.default_rng(0)
    return rng.normal(size=(3, count)), rng.integers(-2, 6, count), np.float64(3.5)


def mapped(function):
    return lambda x, i, shared: map_lanes(lambda x, i: function(x, i, shared), as_members=True)(x, i)


@pytest.mark.parametrize("function", [loops, branches, indices, draws, too_large])
def test_each_member_runs_as_it_would_alone(function, in_lanes):
    x, i, shared = members(83)
    alone = jax.jit(lambda *own: lax.map(lambda own: function(*own, jnp.asarray(shared)), own))(x.T, i)
    together = compiled(mapped(function))(x, i, shared)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.moveaxis(a, -1, 0), b, 1e-11), together, alone)
    assert in_lanes == [function is not too_large]


def test_a_branch_runs_only_for_the_members_that_take_it():
    def steps(x, i, shared):
        return lax.cond(i > 0, collatz, lambda _: -1, i)

    x, i, shared = members(40)
    np.testing.assert_array_equal(compiled(mapped(steps))(x, i, shared), np.array([-1, 0, 1, 7, 2, 5])[i.clip(0)])


def test_derivatives_and_batches_are_those_of_the_function():
    def results(many, x, i, shared):
        def total(x, shared):
            return jnp.sin(many(x, i, shared)["own"]).sum()

        return jax.grad(total, (0, 1))(x, shared), jax.vmap(total, (None, 0))(x, shared + jnp.arange(2))

    ours = jax.jit(lambda *args: results(mapped(branches), *args))(*members(20))
    plain = jax.jit(lambda *args: results(jax.vmap(branches, (-1, -1, None), -1), *args))(*members(20))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-12), ours, plain)


def test_results_do_not_depend_on_the_threads(monkeypatch):
    def slow(x, i, shared):
        # Numbers this small are flushed to zero or not, by a mode that each thread has.
        return lax.fori_loop(0, 100 * i, lambda _, x: jnp.sin(3 * x), x), 1e-300 * x * 1e-10

    arguments = members(1000)
    run = jax.jit(lambda *args: native(mapped(slow), *args))
    monkeypatch.setattr(threads.CORES, "value", 1)
    alone = jax.block_until_ready(run(*arguments))
    monkeypatch.setattr(threads.CORES, "value", 6)
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda _: jax.block_until_ready(run(*arguments)), range(30)):
            jax.tree.map(np.testing.assert_array_equal, result, alone)


def test_powers_in_vectors_are_right_to_the_last_digit():
    rng = np.random.default_rng(0)
    x, y = np.exp(rng.normal(size=4000) * np.repeat([0.3, 20], 2000)), rng.uniform(-8, 8, 4000)
    assert_same(lax.pow, x, y, rtol=5e-16)
    bases, exponents = np.meshgrid(np.arange(100.0), np.arange(8.0))
    np.testing.assert_array_equal(compiled(lax.pow)(bases, exponents), bases.astype(int) ** exponents.astype(int))
    assert_same(lambda x: (1e17 * x).astype(int), values(rng, 200) * 30)
