"""Each primitive against XLA, as scalars and as vector loops, with the values at which they might differ."""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from dynx.native import elementwise, sums
from tests.native.against_xla import assert_same, compiled, values

# Scalars, one vector, and a loop with a remainder.
SHAPES = [(3, 7), (9, 13), (131,)]
UNARY = (
    "neg abs sign floor ceil sqrt rsqrt cbrt square is_finite exp exp2 expm1 log log1p logistic sin cos tan asin acos"
)
UNARY = (UNARY + " atan sinh cosh tanh asinh acosh atanh erf erfc log2 sinpi cospi one_minus_square").split()
BINARY = "add sub mul div rem max min eq ne lt le gt ge".split()
BITWISE = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic".split()
DTYPES = [bool, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64]


def functions(names):
    return {name: getattr(lax, name) for name in names if hasattr(lax, name)}


def on_reals(x, y):
    results = {name: f(x) for name, f in functions(UNARY).items()}
    results |= {name: f(x, y) for name, f in functions([*BINARY, "pow", "atan2"]).items()}
    results |= {f"power {k}": x**k for k in (-3, 0, 1, 2, 5)}
    results |= {f"round {k}": lax.round(x, lax.RoundingMethod(k)) for k in range(2)}
    results |= {"clamp": lax.clamp(y, x, y + 1), "where": jnp.where(x > y, x, y), "zero": 0 * x}
    results |= {"fraction": 1 / jnp.fmod(x, 1)}
    results |= {"sign of zero": 1 / jnp.stack([-x, abs(x), jnp.maximum(x, y), jnp.minimum(x, y), jnp.sign(x)])}
    return results | {"polynomial": jnp.polyval(jnp.array([2, -1, 0.5], x.dtype), x), "inverse erf": lax.erf_inv(x / 4)}


@pytest.mark.parametrize(("shape", "dtype"), [*((shape, float) for shape in SHAPES), ((131,), np.float32)])
def test_functions_of_reals(shape, dtype):
    rng = np.random.default_rng(len(shape) + shape[0])
    assert_same(on_reals, values(rng, shape, dtype), values(rng, shape, dtype), rtol=1e-12, atol=1e-40)


@pytest.mark.parametrize("shape", [(2,), (8,), (64,)])
def test_zero_keeps_its_sign(shape):
    def signs(x):
        results = {name: f(x) for name, f in functions([*UNARY, "erf_inv"]).items() if name != "is_finite"}
        return {name: jnp.where(y == 0, 1 / y, y) for name, y in results.items()}

    assert_same(signs, np.resize([0.0, -0.0], shape))


def test_binomial_draws_end_at_the_edges_of_their_parameters():
    counts, chances = np.meshgrid([0.0, 1, 7, 1e6], [0.0, 1e-300, 0.3, 1])
    assert_same(jax.random.binomial, jax.random.key(0), counts, chances)


def test_constants_fold_to_what_the_instructions_give():
    rng = np.random.default_rng(0)
    x, y = values(rng, (2, 24)), values(rng, (2, 24))
    i, j = values(rng, (2, 24), np.int32), values(rng, (2, 24), np.int32)
    folded = compiled(lambda: (on_reals(jnp.asarray(x), jnp.asarray(y)), on_integers(jnp.asarray(i), jnp.asarray(j))))()
    computed = compiled(lambda x, y, i, j: (on_reals(x, y), on_integers(i, j)))(x, y, i, j)
    for (path, a), b in zip(jax.tree.leaves_with_path(folded), jax.tree.leaves(computed), strict=True):
        np.testing.assert_allclose(a, b, 1e-13, err_msg=str(path))


def on_integers(x, y):
    results = {name: f(x, y) for name, f in functions(BINARY + BITWISE).items()}
    results |= {"not": ~x, "sign": lax.sign(x), "abs": abs(x), "cube": x**3, "floor": x // y, "modulo": x % y}
    return results | {"choice": lax.select_n((x & 1).astype(np.int32) + (y & 1).astype(np.int32), x, y, x + y)}


@pytest.mark.parametrize("shape", SHAPES[::2])
def test_functions_of_integers_and_conversions(shape):
    rng = np.random.default_rng(shape[0])
    pairs = [(values(rng, shape, dtype), values(rng, shape, dtype)) for dtype in DTYPES]

    def function(pairs):
        (p, q), (x, _) = pairs[0], pairs[-1]
        return (
            [on_integers(*pairs[i]) for i in (1, 4, 5)],
            [p & q, p | q, p ^ q, ~p, p < q, p >= q, jnp.maximum(p, q), lax.bitcast_convert_type(x, np.int64)],
            {f"{x.dtype} to {np.dtype(dtype)}": x.astype(dtype) for (x, _), dtype in itertools.product(pairs, DTYPES)},
        )

    assert_same(function, pairs)


def test_every_elementwise_rule_is_tested():
    tested = {*UNARY, *BINARY, *(name.removeprefix("bitwise_") for name in BITWISE)}
    tested |= set("pow atan2 integer_pow round clamp select_n polynomial not add_any lgamma digamma".split())
    assert set(elementwise.FUNCTIONS) - tested == {"convert_element_type", "bitcast_convert_type", "random_fold_in"}


@pytest.mark.parametrize("rows", [1, 100])
def test_functions_that_are_written_out_keep_every_digit(rows):
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (rows, 20)) * 10 ** rng.uniform(-12, 2.85, (rows, 20))
    size = 10 ** rng.uniform(-300, 300, (rows, 20))
    gamma = np.resize([1e-300, 1e-9, 0.3, 1, 2, 7.5, 9.999, 10, 55.5, 1e6, 1e200, -0.4, -12.7], (rows, 20))
    ours = compiled(
        lambda x, size, gamma: [
            *(jnp.exp(x), jnp.log(size), jnp.log(1 + x / 800), jnp.log1p(x / 800)),
            *(lax.lgamma(gamma), lax.digamma(gamma), lax.lgamma(-jnp.floor(abs(x))), lax.lgamma(x + np.inf)),
        ]
    )(x, size, gamma)
    for actual, expected in zip(ours, [np.exp(x), np.log(size)], strict=False):
        np.testing.assert_allclose(actual, expected, rtol=4e-16)
    np.testing.assert_allclose(ours[2], np.log(1 + x / 800), rtol=4e-16)
    np.testing.assert_allclose(ours[3], np.log1p(x / 800), rtol=6e-16)
    np.testing.assert_allclose(ours[4], scipy.special.gammaln(gamma), rtol=1e-14, atol=2e-14)
    np.testing.assert_allclose(ours[5], scipy.special.digamma(gamma), rtol=1e-14, atol=2e-14)
    assert np.isposinf(ours[6:]).all()
    angles = np.where(abs(x) < 1, x, x**3)
    ours = compiled(lambda x: (jnp.sin(x), jnp.cos(x), jnp.tanh(x)))(angles)
    np.testing.assert_allclose(ours, [np.sin(angles), np.cos(angles), np.tanh(angles)], rtol=8e-16)


def random_shape(rng, rank, largest):
    return tuple(rng.integers(1, largest + 1, rank).tolist())


@pytest.mark.parametrize("shape", [(2, 3, 4), (5, 1, 19), (7, 9, 3), (70, 2, 1), (3, 0, 2)])
def test_moving_entries_about(shape):
    rng = np.random.default_rng(sum(shape))

    def function(x, flags):
        padding = [
            [(1, 2, 0), (0, 0, 1), (2, 0, 2)],
            [(-1, 1, 1), (2, -1, 0), (-1, 3, 2)],
            [(0, -2, 0)] + [(0, 0, 0)] * 2,
        ]
        return {
            "views": [x.transpose(2, 0, 1), x[::-1, :, ::2], x[1:, None, ..., -1], (2 * x).T[::2], x.T.reshape(-1)],
            "reshapes": [x.reshape(shape[::-1]), lax.reshape(x, shape, (1, 2, 0)), jnp.tile(x, (2, 1, 3))],
            "repeats": [jnp.broadcast_to(x[:, :, :1], (4, *shape[:2], 9)), x.sum() + jnp.zeros((9, 9))],
            "joins": [
                jnp.concatenate([x, -x[:, :, :1], x], 2),
                jnp.stack([x, x[::-1]], 1),
                jnp.vstack([flags, ~flags]),
            ],
            "parts": [*jnp.split(x + 1, [1], 2), *jnp.unstack(x, axis=2)[:3]],
            "pads": [lax.pad(x, 7.0, each) for each in padding],
            "counts": [lax.broadcasted_iota(float, shape, axis) for axis in range(3)] + [jnp.eye(11, 9, 1)],
        }

    assert_same(function, values(rng, shape, edges=False), values(rng, shape, bool), atol=1e-12)


@pytest.mark.parametrize("shape", [(2, 3, 4), (5, 1, 19), (7, 9, 3), (70, 2, 1), (3, 0, 2)])
def test_reductions(shape):
    rng = np.random.default_rng(sum(shape))
    x = np.where(rng.random(shape) < 0.03, values(rng, shape), rng.integers(-3, 4, shape) / 2)

    def function(x, counts, flags):
        results = {}
        for axes in [(0,), (2,), (0, 2), (0, 1, 2)]:
            results[str(axes)] = [x.sum(axes), x.max(axes, initial=-9), counts.min(axes, initial=9), counts.prod(axes)]
            results[str(axes)] += [flags.any(axes), flags.all(axes), jnp.broadcast_to(x[:, :, :1], shape).sum(axes)]
        for axis in (0, 2):
            results[str(axis)] = [x.argmax(axis), x.argmin(axis), flags.argmax(axis), x.cumsum(axis)]
            results[str(axis)] += [counts.cumprod(axis), lax.cummax(x, axis, reverse=True), lax.cummin(counts, axis)]
        return results, jnp.sort(x), jnp.argsort(x), jnp.argsort(counts, 1)

    assert_same(function, x, values(rng, shape, np.int32), rng.random(shape) < 0.8)


@pytest.mark.parametrize(("shape", "count"), [((5, 4), 3), ((13, 11), 2), ((6, 5), 40)])
def test_indexing_inside_and_outside_the_array(shape, count):
    rng = np.random.default_rng(count)
    x, rows = values(rng, shape, edges=False), values(rng, (count, shape[1]), edges=False)
    known = rng.integers(-shape[0] - 2, shape[0] + 3, count)

    def indexed(x, rows, i):
        results = [lax.dynamic_slice(x, (i[0], i[1]), (2, 3)), lax.dynamic_update_slice(x, rows[:2, :3], (i[1], i[0]))]
        results += [jax.vmap(lambda row, k: row[k])(rows, i), jax.vmap(lambda row, k: row.at[k].add(1.0))(rows, i)]
        results += [jax.vmap(lambda k: lax.dynamic_slice(x, (k, -k), (2, 2)))(i), x[i, i[::-1]], x[:, i]]
        for mode in ("clip", "fill"):
            at = x.at[i]
            results += [at.get(mode=mode), x.astype(int).at[i].get(mode=mode), x.at[i[0]].set(rows[0], mode=mode)]
            results += [update(rows, mode=mode) for update in (at.add, at.subtract, at.multiply, at.min, at.max)]
        return results

    def function(x, rows, i):
        return indexed(x, rows, i), indexed(x + 1, rows, jnp.asarray(known)), x

    assert_same(function, x, rows, np.append([2**31 - 1, 1], known[2:]).astype(np.int32), atol=1e-13)


@pytest.mark.parametrize("seed", range(3))
def test_products(seed):
    rng = np.random.default_rng(seed)
    forms = ["ij,jk->ik", "ji,jk->ik", "ij,kj->ik", "ji,kj->ik", "ij,j->i", "j,jk->k", "j,j->", "i,k->ik"]
    forms += ["bij,bjk->bik", "ibj,kjb->bki", "ibj,jk->ibk", "ijb,jbk->ik"]
    cases = []
    for form, largest in itertools.product(forms, (5, 30)):
        sizes = dict(zip("ijk", random_shape(rng, 3, largest), strict=True)) | {"b": 3}
        cases.append(
            (form, [values(rng, [sizes[c] for c in part], edges=False) for part in form.split("->")[0].split(",")])
        )
    cases += [("ij,jk->ik", [np.ones((70, 0)), np.ones((0, 2))])]
    cases += [("ij,jk->ik", [values(rng, (9, 9), dtype, edges=False)] * 2) for dtype in (np.int32, bool)]
    cases += [("ij,jk->ik", [values(rng, (size, 2)), values(rng, (2, size))]) for size in (4, 12)]

    def function(operands):
        return [jnp.einsum(form, *pair) for (form, _), pair in zip(cases, operands, strict=True)]

    assert_same(function, [pair for _, pair in cases], atol=1e-11)


@pytest.mark.parametrize("wide", [False, True], ids=["AVX2", "AVX-512"])
def test_products_in_whole_and_partial_tiles(wide, monkeypatch):
    """LLVM splits a register that the processor lacks, so both layouts run on any machine."""
    monkeypatch.setattr(sums, "_has_wide_registers", lambda: wide)
    rng = np.random.default_rng(0)
    sizes = [(9, 8), (7, 13), (25, 16), (13, 24), (6, 32), (17, 33), (10, 47), (64, 64), (5, 71)]
    pairs = [(rng.normal(size=(height, 11)), rng.normal(size=(11, width))) for height, width in sizes]
    assert_same(lambda pairs: [a @ b for a, b in pairs], pairs, atol=1e-12)


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (11, 11), (3, 2, 2)])
def test_factorizations(shape):
    rng = np.random.default_rng(shape[0])
    a, b = rng.normal(size=(2, *shape)) + 3 * np.eye(shape[-1])[rng.permutation(shape[-1])]

    def function(a, b):
        gram, sides = a @ a.mT + jnp.eye(shape[-1]), itertools.product([True, False], repeat=3)
        solve = functools.partial(lax.linalg.triangular_solve, gram, b)
        return {
            "solves": [solve(left_side=left, lower=lower, transpose_a=flip) for left, lower, flip in sides],
            "unit": lax.linalg.triangular_solve(a / 9, b, unit_diagonal=True),
            "Cholesky": [jnp.linalg.cholesky(gram), jnp.linalg.cholesky(gram.at[..., -1, -1].set(-1.0))],
            "LU": [lax.linalg.lu(a), jax.grad(lambda a: jnp.linalg.solve(a, b).sum())(a)],
            "QR": [jnp.linalg.qr(jnp.concatenate([a, b], axis)) for axis in (-1, -2)],
        }

    assert_same(function, a, b, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("shape", [(), (3, 2), (77,)])
def test_random_draws(shape):
    def function(key, seed):
        keys = jax.random.split(jax.random.fold_in(key, seed), 3)
        return {
            "keys": [jax.random.key_data(x) for x in (keys, jax.random.key(seed), jax.random.split(key, shape))],
            "bits": [jax.random.bits(keys[seed % 3], shape, dtype) for dtype in (np.uint8, np.uint32, np.uint64)],
            "normal": jax.vmap(lambda key: jax.random.normal(key, shape))(keys),
            "others": [jax.random.uniform(key, shape), jax.random.categorical(key, jnp.zeros(4), shape=shape)],
        }

    assert_same(function, jax.random.key(7), -(2**40) - 5, rtol=1e-11)


def in_any_form(rng, shape, dtype, given):
    """An operand that the back end holds as a constant, one scalar, a repeated row, a view or a buffer."""
    known = values(rng, shape, dtype, edges=False)
    forms = [
        lambda: jnp.full(shape, known.flat[0]),
        lambda: jnp.ones(shape, dtype),
        lambda: jnp.zeros(shape, dtype),
        lambda: jnp.asarray(known),
        lambda: jnp.broadcast_to(given[0, 0], shape),
        lambda: jnp.broadcast_to(given[0], shape),
        lambda: jnp.broadcast_to(given[:, :1], shape),
        lambda: given.T.copy().T[::-1],
        lambda: given,
    ]
    return forms[rng.integers(len(forms))]()


@pytest.mark.parametrize("seed", range(int(os.environ.get("DYNX_RANDOM_PROGRAMS", 12)) // 3))
def test_operands_in_any_form_reach_every_lane(seed):
    """Constants fold to one scalar, which must still fill a result, a branch's and a loop's."""
    shape = [(48, 1), (9, 13), (1, 131), (3, 4)][seed % 4]
    operations = [jnp.maximum, jnp.equal, jnp.less, jnp.add, jnp.multiply, lambda a, b: a, lambda a, b: a.astype(bool)]
    operations += [lambda a, b: jnp.where(a > b, a, b), lambda a, b: a.max(0), lambda a, b: jnp.concatenate([a, b])]

    def function(flag, *arrays):
        rng, results = np.random.default_rng(seed), []
        for given, operation in itertools.product(arrays, operations):
            operands = [in_any_form(rng, shape, given.dtype, given) for _ in range(3)]
            one, other = operation(*operands[:2]), operation(*operands[1:])
            carried, stacked = lax.scan(lambda x, _, other=other: (other, x), one, length=2)
            results += [one, lax.cond(flag, lambda a, b: a, lambda a, b: b, one, other), carried, stacked]
        return results

    rng = np.random.default_rng(seed)
    arrays = [values(rng, shape, dtype, edges=False) for dtype in (bool, np.int32, float)]
    assert_same(function, seed % 3 == 0, *arrays)
