"""A flat list of JAX operations that compares by structure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive, jaxprs_in_params


class Params(dict[str, Any]):
    """A primitive's parameters. Some libraries' are not hashable, so only their names are hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


class Op(NamedTuple):
    """One primitive. `inputs` and `outputs` number the program's values ("slots")."""

    primitive: Primitive
    params: Params
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __call__(self, *values: Any) -> list[Any]:
        result = self.primitive.bind(*values, **self.primitive.get_bind_params(dict(self.params)))
        return list(result) if self.primitive.multiple_results else [result]


@dataclass(frozen=True)
class Program:
    """Two traces of the same Python code give equal programs, whatever numbers it closed over."""

    constants: tuple[int, ...]
    inputs: tuple[int, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]

    def typed(self, slots: Sequence[int], values: Sequence[Any]) -> list[Any]:
        """`values` in the dtypes of these slots."""
        dtypes = [self.types[slot].dtype for slot in slots]
        return [
            x if hasattr(x, "dtype") and x.dtype == dtype else jnp.asarray(x, dtype)
            for x, dtype in zip(values, dtypes, strict=True)
        ]

    def run(
        self,
        constants: Sequence[Any],
        inputs: Sequence[Any],
        apply: Callable[..., list[Any]] = Op.__call__,
    ) -> list[Any]:
        """Evaluate, or interpret with `apply(op, *values)`."""
        values = dict(zip(self.constants + self.inputs, [*constants, *inputs], strict=True))
        for op in self.ops:
            values.update(zip(op.outputs, apply(op, *(values[i] for i in op.inputs)), strict=True))
        return [values[i] for i in self.outputs]


def needed(ops: Sequence[Op], outputs: Iterable[int]) -> tuple[tuple[Op, ...], set[int]]:
    """The operations that `outputs` depend on, and every slot that they read."""
    live, kept = set(outputs), []
    for op in reversed(ops):
        if live.intersection(op.outputs):
            live.update(op.inputs)
            kept.append(op)
    return tuple(reversed(kept)), live


def _is_double(eqn: Any) -> bool:
    is_call = any(jaxprs_in_params(eqn.params))
    return not is_call and any(var.aval.dtype == np.float64 for var in (*eqn.invars, *eqn.outvars))


def from_jaxpr(closed: Any) -> tuple[Program, list[Any]]:
    """Inline calls, merge repeated work, drop unused work, and set all constants apart."""
    types: list[jax.ShapeDtypeStruct] = []
    constants: dict[int, Any] = {}
    ops: dict[Any, Op] = {}

    def new_slot(var: Any) -> int:
        types.append(jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype))
        return len(types) - 1

    def constant(var: Any, value: Any) -> int:
        slot = new_slot(var)
        constants[slot] = value if isinstance(value, jax.Array) else np.array(value, var.aval.dtype)
        return slot

    def widen(slot: int) -> int:
        # A NumPy array that the user also used in single precision is traced as that, with no cast.
        if types[slot].dtype != np.float32 or not isinstance(constants.get(slot), np.ndarray):
            return slot
        types.append(jax.ShapeDtypeStruct(types[slot].shape, np.float64))
        constants[len(types) - 1] = constants[slot].astype(np.float64)
        return len(types) - 1

    def inline(closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        slots = {v: constant(v, c) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)}
        slots.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> int:
            return constant(atom, atom.val) if isinstance(atom, Literal) else slots[atom]

        for eqn in jaxpr.eqns:
            inputs = tuple(map(widen if _is_double(eqn) else int, map(read, eqn.invars)))
            if eqn.primitive.name == "jit":
                outputs: Sequence[int] = inline(eqn.params["jaxpr"], inputs)
            else:
                key = (eqn.primitive, Params(eqn.params), inputs)
                if key not in ops:
                    ops[key] = Op(*key, tuple(map(new_slot, eqn.outvars)))
                outputs = ops[key].outputs
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    inputs = tuple(map(new_slot, closed.jaxpr.invars))
    outputs = tuple(inline(closed, inputs))
    kept, live = needed(list(ops.values()), outputs)
    used = {slot: value for slot, value in constants.items() if slot in live}
    return Program(tuple(used), inputs, kept, outputs, tuple(types)), list(used.values())
