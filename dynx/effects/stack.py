"""The site that handlers rewrite, and the stack that holds them.

The stack lives in a JAX user context, not in NumPyro's message stack. NumPyro's `block` cannot hide it
from autoguides, and it is part of every `jit` cache key, so a compiled sampler never goes stale.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
import numpy as np

from dynx.algorithms.protocol import FilterConfig
from dynx.algorithms.staged_model import Scheme
from dynx.tracing.node import Node, is_traced

SIMULATE, INFER, DISCRETIZE = range(3)
_RIGHT_NESTING = (
    "    with Simulator():\n        with Filter():  # or Smoother, or ODEFilter\n            with Discretizer():"
)


@dataclass(frozen=True)
class Inference:
    """What a filter or smoother asks for. With no `config`, the model's structure picks one."""

    config: FilterConfig | None
    smooth: bool
    record: bool
    label: str | None = None


@dataclass(frozen=True)
class Site:
    """One call of `sample` or `condition`, and what the handlers have asked of it."""

    dynamics: Any
    obs_times: Any = None
    obs_values: Any = None
    ctrl_times: Any = None
    ctrl_values: Any = None
    predict_times: Any = None
    group: Any = None
    previous: Any = None
    scheme: Scheme | None = None
    inference: Inference | None = None
    n_simulations: int | None = None


@dataclass(frozen=True)
class _Entry:
    """A handler that compares by the values of its settings, so that equal ones share compiled code."""

    handler: "Handler" = field(compare=False)
    key: tuple[Any, ...]

    @classmethod
    def of(cls, handler: "Handler") -> "_Entry":
        leaves, structure = jax.tree.flatten(handler)
        values = [id(x) if is_traced(x) else (np.shape(x), np.asarray(x).tobytes()) for x in leaves]
        return cls(handler, (structure, *values))


_STACK = jax.make_user_context(())
_OPEN = threading.local()


class Handler(Node):
    """A context manager, a wrapper and a decorator in one. `level` fixes its place in the nesting."""

    level: ClassVar[int]

    def rewrite(self, site: Site) -> Site:
        """The site with this handler's request added."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        if _STACK.value and (outer := _STACK.value[-1].handler).level >= self.level:
            inside = f"{type(self).__name__} is inside {type(outer).__name__}"
            cause = (
                f"{inside}, and both do the same job. Keep one"
                if outer.level == self.level
                else f"{inside}: wrong order"
            )
            raise ValueError(f"{cause}. Handlers nest like this, and any may be left out:\n{_RIGHT_NESTING}")
        context = _STACK((*_STACK.value, _Entry.of(self)))
        context.__enter__()
        vars(_OPEN).setdefault("contexts", []).append(context)
        return self

    def __exit__(self, *error: Any) -> None:
        _OPEN.contexts.pop().__exit__(*error)

    def __call__(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """`model`, run under this handler."""

        @functools.wraps(model)
        def handled(*args: Any, **kwargs: Any) -> Any:
            with self:
                return model(*args, **kwargs)

        return handled


def apply_handlers(site: Site) -> Site:
    """The site as the active handlers leave it, innermost first."""
    for entry in reversed(_STACK.value):
        site = entry.handler.rewrite(site)
    return site


def no_handlers() -> Any:
    """A context for dynx's own work, whose compiled code does not depend on the stack."""
    return _STACK(())
