"""The site that handlers rewrite, and the stack that holds them.

The stack lives in a JAX user context, not in NumPyro's message stack. NumPyro's `block` cannot hide it
from autoguides, and it is part of every `jit` cache key, so a compiled sampler never goes stale.
"""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import ClassVar, Generic, Self, TypeAlias, TypeVar

import jax
import numpy as np

from dynx.aliases import DoseTable, Table, Times
from dynx.checks import is_traced
from dynx.engine.context import HANDLERS
from dynx.filters.protocol import FilterConfig
from dynx.models.dynamical import BatchedModel, DynamicalModel
from dynx.results.result import Result
from dynx.runtime.node import Node
from dynx.system.discretization import Scheme

Output = TypeVar("Output")
# The name of a long table's column of series labels, or the labels themselves.
Group: TypeAlias = "Hashable | Table"

# The handlers' levels, outermost first.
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
    """One call of `sample` or `condition`, and what the handlers have asked of it.

    `open_controls` is the number of controls that a policy will choose, in the place of `ctrl_values`.
    """

    dynamics: DynamicalModel | BatchedModel
    obs_times: Times | None = None
    obs_values: Table | None = None
    ctrl_times: Times | None = None
    ctrl_values: Table | None = None
    ctrl_interpolation: str = "hold"
    event_times: Times | None = None
    event_values: Table | None = None
    doses: DoseTable | None = None
    predict_times: Times | None = None
    group: Group | None = None
    previous: Result | None = None
    censored: Table | str | None = None
    scheme: Scheme | None = None
    inference: Inference | None = None
    n_simulations: int | None = None
    open_controls: int = 0


@dataclass(frozen=True)
class _Entry:
    """A handler that compares by the values of its settings, so that equal ones share compiled code."""

    handler: Handler = field(compare=False)
    key: tuple[Hashable, ...]

    @classmethod
    def of(cls, handler: Handler) -> _Entry:
        leaves, structure = jax.tree.flatten(handler)
        values = [id(x) if is_traced(x) else (np.shape(x), np.asarray(x).tobytes()) for x in leaves]
        return cls(handler, (structure, *values))


_OPEN = threading.local()


class Handler(Node):
    """A context manager, a wrapper and a decorator in one. `level` fixes its place in the nesting."""

    level: ClassVar[int]

    def rewrite(self, site: Site) -> Site:
        """The site with this handler's request added."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        if HANDLERS.value and (outer := HANDLERS.value[-1].handler).level >= self.level:
            inside = f"{type(self).__name__} is inside {type(outer).__name__}"
            cause = (
                f"{inside}, and both do the same job. Keep one"
                if outer.level == self.level
                else f"{inside}: wrong order"
            )
            raise ValueError(f"{cause}. Handlers nest like this, and any may be left out:\n{_RIGHT_NESTING}")
        context = HANDLERS((*HANDLERS.value, _Entry.of(self)))
        context.__enter__()
        vars(_OPEN).setdefault("contexts", []).append(context)
        return self

    def __exit__(self, *error: object) -> None:
        _OPEN.contexts.pop().__exit__(*error)

    def __call__(self, model: Callable[..., Output]) -> Callable[..., Output]:
        """`model`, run under this handler."""
        return _Handled(self, model)


class _Handled(Generic[Output]):
    """A model under a handler. Unlike a closure it can be pickled, and so can an `MCMC` that holds it."""

    def __init__(self, handler: Handler, model: Callable[..., Output]) -> None:
        functools.update_wrapper(self, model)
        self._handler = handler
        self._model = model

    def __call__(self, *args: object, **kwargs: object) -> Output:
        with self._handler:
            return self._model(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Output]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        if isinstance(self._model, types.FunctionType):
            _rename_if_decorated(self._model)
        return _Handled, (self._handler, self._model)

    def __repr__(self) -> str:
        return f"{self._handler!r}({self._model!r})"


def _rename_if_decorated(function: types.FunctionType) -> None:
    """Pickle finds a function by its name, which a decorator has taken. Give it the path that leads to it."""
    path = function.__qualname__
    found: object = sys.modules.get(function.__module__)
    for name in path.split("."):
        found = getattr(found, name, None)
    while found is not function and hasattr(found, "__wrapped__"):
        path = f"{path}.__wrapped__"
        found = found.__wrapped__
    if found is function:
        function.__qualname__ = path


def apply_handlers(site: Site) -> Site:
    """The site as the active handlers leave it, innermost first."""
    for entry in reversed(HANDLERS.value):
        site = entry.handler.rewrite(site)
    return site
