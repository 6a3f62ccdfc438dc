"""Which equations of a program are compiled here, and the JAX primitive that stands for a run of them."""

import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun, jaxprs_in_params
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr

from dynx.aliases import AnyArray
from dynx.native import elementwise, ffi, interpreter, lanes, members
from dynx.native.arrays import is_small
from dynx.native.code import TooLargeError
from dynx.native.expansions import EXPANSIONS, join_words, split_word
from dynx.native.rules import ArrayType, is_key
from dynx.staging.jaxprs import AnyJaxpr, constants_of, unwrapped

Result = TypeVar("Result")

_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))
# Past this, BLAS and LAPACK are faster: the shortest side of a product or a factor.
_LARGEST_MATRIX = 128
# So is one product of this many multiply-adds, which XLA shares among the cores, unless it is too thin for that.
_THREADED_PRODUCT = 2**25
_THREADED_SIDE = 32
# XLA runs a few equations in less time than a call takes.
_FEWEST_EQUATIONS = 16

_native_call = Primitive("native_call")
_native_call.multiple_results = True
_targets: weakref.WeakKeyDictionary[ClosedJaxpr, ffi.Target | None] = weakref.WeakKeyDictionary()


def _is_in_use() -> bool:
    return jax.default_backend() == "cpu" and os.environ.get("DYNX_NATIVE") != "0" and bool(ffi.version())


def fills_lanes(count: int) -> bool:
    """Whether the back end would run this many members of `members.each_member` side by side."""
    return _is_in_use() and count >= lanes.lane_count()


def native(function: Callable[..., Result], *args: object) -> Result:
    """`function(*args)`, with as much of it as pays compiled by LLVM. `DYNX_NATIVE=0` leaves it all to XLA."""
    if not _is_in_use():
        return function(*args)
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    pruned, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    run = jaxpr_as_fun(_with_calls(ClosedJaxpr(pruned, closed.consts)))
    if any(eqn.primitive.name == "deferred" for eqn in _walk(pruned.eqns, set())):
        # Its branch is left to XLA, which under `vmap` would take it for every member.
        run = jax.custom_batching.sequential_vmap(run)
    return jax.tree.unflatten(jax.tree.structure(result), run(*jax.tree.leaves(args)))


def _inner_programs(eqn: JaxprEqn) -> list[AnyJaxpr]:
    """The programs that running the equation runs."""
    name = eqn.primitive.name
    if name in interpreter.CALLS:
        return [eqn.params[interpreter.CALLS[name]]]
    if name == "custom_linear_solve":
        return [eqn.params["jaxprs"].solve]
    return list(jaxprs_in_params(eqn.params)) if name in ("scan", "while", "cond", "each_member") else []


def _walk(eqns: Sequence[JaxprEqn], seen: set[int]) -> Iterator[JaxprEqn]:
    """The equations and all those inside them, with each program once."""
    for eqn in eqns:
        yield eqn
        for program in _inner_programs(eqn):
            if id(program) not in seen:
                seen.add(id(program))
                yield from _walk(program.eqns, seen)


def _has_rule(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    params = eqn.params
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.effects or not all(hasattr(x, "dtype") and (x.dtype in _DTYPES or is_key(x.dtype)) for x in avals):
        return False
    if name == "dot_general":
        inner, batches = (math.prod(avals[0].shape[i] for i in axes[0]) for axes in params["dimension_numbers"])
        side = min(inner, *(aval.size // max(inner * batches, 1) for aval in avals[:2]))
        return side <= _LARGEST_MATRIX and (
            side <= _THREADED_SIDE or inner * avals[-1].size < batches * _THREADED_PRODUCT
        )
    if name == "qr" and (params["full_matrices"] or params["pivoting"]):
        return False
    if name in ("cholesky", "triangular_solve", "lu", "qr"):
        return all(aval.size for aval in avals) and avals[0].shape[-1] <= _LARGEST_MATRIX
    if name == "sort":
        # A transposed solve sorts its pivots, and that must not cost a whole loop the back end.
        return params["num_keys"] == 1 and avals[0].shape[params["dimension"]] <= _LARGEST_MATRIX
    if name in ("random_split", "random_bits"):
        return jax.config.jax_threefry_partitionable and params.get("num_streams", 1) == 1
    if name == "reshard":
        # Within one device's share, as for parallel chains, it moves nothing.
        return all(aval.sharding.mesh.empty or aval.sharding.mesh.are_all_axes_manual for aval in avals)
    if name == "bitcast_convert_type":
        return avals[0].shape == avals[1].shape
    if name == "gather" or name.startswith("scatter"):
        # `x.at[i].apply` is a scatter with a function of its own.
        applies = name == "scatter" and params["update_jaxpr"] is not None
        return avals[0].size > 0 and not applies and params["mode"].name != "ONE_HOT"
    if name in elementwise.FUNCTIONS and params.get("out_dtype") is not None:
        return False
    return any(name in table for table in (elementwise.FUNCTIONS, interpreter.RULES, interpreter.CALLS, EXPANSIONS))


def _is_taken(eqn: JaxprEqn) -> bool:
    return all(map(_has_rule, _walk([eqn], set())))


def takes_all(program: ClosedJaxpr) -> bool:
    """Whether the back end is in use, and has a rule for all of a program."""
    return _is_in_use() and all(map(_has_rule, _walk(program.eqns, set())))


def _pays(eqns: Sequence[JaxprEqn]) -> bool:
    every = list(_walk(eqns, set()))
    # A call would gather sharded arrays on one device, which only a loop repays.
    meshes = [var.aval.sharding.mesh for eqn in eqns for var in eqn.outvars]  # type: ignore[attr-defined]
    is_sharded = any(mesh.size > 1 and not mesh.manual_axes for mesh in meshes)
    has_loop = any(eqn.primitive.name in ("scan", "while") for eqn in every)
    return has_loop or (len(every) >= _FEWEST_EQUATIONS and not is_sharded)


def _with_calls(value: object) -> Any:  # noqa: ANN401
    """A program, or an equation's parameter, with each run of equations that have rules as one call."""
    if type(value) is tuple:
        return tuple(map(_with_calls, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    jaxpr = unwrapped(value)
    constants = constants_of(value)
    known = {var: x for var, x in zip(jaxpr.constvars, constants, strict=False) if _is_known(x)}
    runs = itertools.groupby(jaxpr.eqns, _is_taken)
    rewritten: list[JaxprEqn] = []
    needed = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    for has_rules, eqns in reversed([(flag, list(run)) for flag, run in runs]):
        if not has_rules:
            eqns = [eqn.replace(params={k: _with_calls(v) for k, v in eqn.params.items()}) for eqn in eqns]
        elif _pays(eqns):
            eqns = [_as_call(jaxpr, eqns, needed, known)]
        needed.update(atom for eqn in eqns for atom in eqn.invars if isinstance(atom, Var))
        rewritten[:0] = eqns
    jaxpr = jaxpr.replace(eqns=rewritten)
    return ClosedJaxpr(jaxpr, constants) if isinstance(value, ClosedJaxpr) else jaxpr


def _is_known(constant: AnyArray) -> bool:
    """Whether a constant is written into the code, where its zeros save work."""
    return not isinstance(constant, jax.core.Tracer) and constant.dtype in _DTYPES and is_small(constant.shape)


def _as_call(whole: Jaxpr, eqns: list[JaxprEqn], needed: set[Var], known: dict[Var, AnyArray]) -> JaxprEqn:
    made = {var: None for eqn in eqns for var in eqn.outvars}
    read = {x: None for eqn in eqns for x in eqn.invars if isinstance(x, Var) and x not in made}
    constants = [var for var in read if var in known]
    inputs = [var for var in read if var not in known]
    outputs = [var for var in made if var in needed]
    jaxpr = Jaxpr(constants, inputs, outputs, eqns, debug_info=whole.debug_info.with_unknown_names())
    params = {"jaxpr": ClosedJaxpr(jaxpr, [known[var] for var in constants])}
    return eqns[0].replace(primitive=_native_call, invars=[*inputs], outvars=outputs, params=params)


def call_target(target: ffi.Target, outputs: Sequence[Any], *args: Array) -> list[Array]:
    """Run machine code whose results have the abstract values `outputs`."""
    types = [jax.ShapeDtypeStruct(*ArrayType.of(Var(aval))) for aval in outputs]
    call = jax.ffi.ffi_call(target.name, [*types, jax.ShapeDtypeStruct((target.scratch_bytes,), np.uint8)])
    results = call(*(join_words(jax.random.key_data(x)) if is_key(x.dtype) else x for x in args))
    return [
        jax.random.wrap_key_data(split_word(x), impl="threefry2x32") if is_key(aval.dtype) else x
        for x, aval in zip(results, outputs, strict=False)
    ]


def _lower_by_xla(context: mlir.LoweringRuleContext, *args: ir.Value, jaxpr: ClosedJaxpr) -> Sequence[ir.Value]:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *args)


def _lower(context: mlir.LoweringRuleContext, *args: ir.Value, jaxpr: ClosedJaxpr) -> Sequence[ir.Value]:
    """Each `jit` that holds the call lowers it again, and finds it compiled."""
    with jax.enable_x64(True):
        if jaxpr not in _targets:
            try:
                _targets[jaxpr] = ffi.compile_program(jaxpr)
            except TooLargeError:
                _targets[jaxpr] = None
        if (target := _targets[jaxpr]) is None:
            return _lower_by_xla(context, *args, jaxpr=jaxpr)
        return mlir.lower_fun(lambda *args: call_target(target, jaxpr.out_avals, *args))(context, *args)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr) -> tuple[list[Array], list[int]]:
    return in_turn(lambda *own: _native_call.bind(*own, jaxpr=jaxpr), args, axes)


def in_turn(
    function: Callable[..., list[Array]], args: Sequence[Array], axes: Sequence[int | None]
) -> tuple[list[Array], list[int]]:
    """One member after another, by the same machine code. Each then takes only its own branches and steps."""
    batched = {i: jnp.moveaxis(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    with jax.enable_x64(True):
        outputs = lax.map(lambda own: function(*(dict(enumerate(args)) | own).values()), batched)
    return outputs, [0] * len(outputs)


def _jvp(
    args: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, jaxpr: ClosedJaxpr
) -> tuple[list[Array], list[Array]]:
    """A further derivative, such as a Hessian's, is left to JAX and XLA."""
    return members.jvp_of(jaxpr_as_fun(jaxpr), args, tangents)


def _evaluate(*args: Array, jaxpr: ClosedJaxpr) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(lambda *args: _native_call.bind(*args, jaxpr=jaxpr))(*args)


_native_call.def_impl(_evaluate)
_native_call.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
_native_call.is_high = lambda *_, **__: False  # type: ignore[method-assign]
mlir.register_lowering(_native_call, _lower_by_xla)
mlir.register_lowering(_native_call, _lower, platform="cpu")
batching.primitive_batchers[_native_call] = _batch
ad.primitive_jvps[_native_call] = _jvp
