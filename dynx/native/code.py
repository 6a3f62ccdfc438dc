"""The text of one LLVM function, and the three optimizations that are made while writing it.

Repeated work is merged, work that a loop does not change is placed before the loop, and unused work is
left out. LLVM's own passes would find the same, but take longer than generating the machine code does.
"""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dynx.native.scalars import (
    BOOL,
    BYTE,
    INDEX,
    POINTER,
    NotInLanesError,
    Scalar,
    compare,
    convert,
    literal,
    llvm_type,
)

# Compiling takes about a second for each 30,000, and registers spill to the stack in proportion.
MOST_INSTRUCTIONS = 400_000


class TooLargeError(Exception):
    """The function has passed its limit of instructions."""


@dataclass
class _Scope:
    """The function's body, a loop's or a branch's."""

    label: str
    block: list[Scalar]
    floor: int  # the innermost branch's depth: work stays inside a branch, since it may not be taken
    known: dict[tuple[object, ...], Scalar] = field(default_factory=dict)


class Code:
    """A function of `count` pointers, its `arguments`, under construction. It shares the module of its `caller`."""

    def __init__(self, count: int, caller: "Code | None" = None, most: int | None = None) -> None:
        self._blocks: dict[str, list[Scalar]] = {"entry": []}
        self._scopes = [_Scope("entry", self._blocks["entry"], 0)]
        self._constants: dict[tuple[object, ...], Scalar] = {}
        self._globals: dict[Hashable, str] = caller._globals if caller else {}
        self._functions: dict[Hashable, str] = caller._functions if caller else {}
        self._effects: list[Scalar] = []
        self._count = 0
        self._most = most or MOST_INSTRUCTIONS
        self.arguments = [Scalar(self, f"%argument{i}", POINTER) for i in range(count)]

    @property
    def depth(self) -> int:
        """How many loops and branches are open."""
        return len(self._scopes) - 1

    def constant(self, value: float | np.generic, dtype: np.dtype = INDEX, lanes: int = 1) -> Scalar:
        """A known number. Equal ones are the same object."""
        number = dtype.type(value)
        key = (dtype, number.tobytes(), lanes)
        if key not in self._constants:
            name = literal(number) if lanes == 1 else f"splat ({llvm_type(dtype)} {literal(number)})"
            self._constants[key] = Scalar(self, name, dtype, lanes)
            self._constants[key].value = number
        return self._constants[key]

    def blank(self, dtype: np.dtype) -> Scalar:
        """A number that may be anything, such as what a branch saves for another branch's derivative."""
        if (dtype,) not in self._constants:
            self._constants[dtype,] = copy.copy(self.constant(0, dtype))
        return self._constants[dtype,]

    def table(self, data: bytes) -> Scalar:
        """A pointer to constant data."""
        name = f"@table{len(self._globals)}"
        escaped = "\\" + data.hex("\\")
        self._globals[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 32'
        return Scalar(self, name, POINTER)

    def declare(self, function: str, result: str, arguments: Sequence[str]) -> None:
        """Name a function from outside that has no effects."""
        self.declare_as(function, f"declare {result} @{function}({', '.join(arguments)}) nounwind memory(none)")

    def declare_as(self, function: str, text: str) -> None:
        """Name any function from outside."""
        self._globals.setdefault(function, text)

    def define(self, callee: "Code", attributes: str = "") -> str:
        """Add a function to the module, and give its name."""
        name = f"routine{len(self._globals)}"
        self._globals[name] = callee.definition(name, attributes)
        return name

    def _append(self, text: str, operands: Sequence[Scalar], dtype: np.dtype, lanes: int, depth: int) -> Scalar:
        self._count += 1
        if self._count > self._most:
            raise TooLargeError
        result = Scalar(self, f"%v{self._count}", dtype, lanes, depth)
        result.text = text
        result.operands = operands
        self._scopes[depth].block.append(result)
        return result

    def pure(self, text: str, operands: tuple[Scalar, ...], dtype: np.dtype, lanes: int = 1) -> Scalar:
        """An instruction that depends on its operands alone, placed as far out as they allow."""
        key = (text, *operands)
        outermost = max([operand.depth for operand in operands])
        for scope in self._scopes[outermost:]:
            if key in scope.known:
                return scope.known[key]
        depth = max(outermost, self._scopes[-1].floor)
        result = self._scopes[depth].known[key] = self._append(text, operands, dtype, lanes, depth)
        return result

    def once(self, key: tuple[object, ...], work: Callable[[], Scalar]) -> Scalar:
        """`work()`, merged with any earlier work under this key, as single instructions are."""
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        result = self._scopes[-1].known[key] = work()
        return result

    def effect(self, text: str, *operands: Scalar) -> None:
        """An instruction that is run for what it does."""
        self._effects.append(self._append(text, operands, BOOL, 1, self.depth))

    def call(self, key: Hashable, write: Callable[["Code"], None], *pointers: Scalar) -> None:
        """Call the function that `write` makes, once for each key. Small functions compile far sooner."""
        if key not in self._functions:
            callee = Code(len(pointers), self)
            write(callee)
            self._functions[key] = self.define(callee)
        arguments = ", ".join(f"ptr {{{i}}}" for i in range(len(pointers)))
        self.effect(f"call void @{self._functions[key]}({arguments})", *pointers)

    def shifted(self, pointer: Scalar, offset: Scalar) -> Scalar:
        """The address `offset` bytes on."""
        if offset.value == 0:
            return pointer
        if offset.lanes > 1:
            raise NotInLanesError
        return self.pure("{r} = getelementptr i8, ptr {0}, i64 {1}", (pointer, offset), POINTER)

    def load(self, pointer: Scalar, offset: int, dtype: np.dtype, lanes: int = 1, *stores: Scalar) -> Scalar:
        """What lies `offset` bytes on from `pointer`. If it is used, so are `stores`."""
        stored = BYTE if dtype == BOOL else dtype
        text = (
            f"{{r}}.at = getelementptr i8, ptr {{0}}, i64 {offset}\n"
            f"{{r}} = load {llvm_type(stored, lanes)}, ptr {{r}}.at, align 1"
        )
        return convert(self._append(text, (pointer, *stores), stored, lanes, self.depth), dtype)

    def store_if_loaded(self, pointer: Scalar, offset: int, value: Scalar) -> Scalar:
        """A store that is left out unless a `load` that is used names it."""
        # A constant that is folded is one scalar again, whatever its lanes were.
        value = convert(value, BYTE).spread(value.lanes) if value.dtype == BOOL else value
        text = f"{{r}}.at = getelementptr i8, ptr {{0}}, i64 {offset}\nstore {value.type} {{1}}, ptr {{r}}.at, align 1"
        return self._append(text, (pointer, value), BOOL, 1, self.depth)

    def store(self, pointer: Scalar, offset: int, value: Scalar) -> None:
        """Write `value` `offset` bytes on from `pointer`."""
        self._effects.append(self.store_if_loaded(pointer, offset, value))

    def _label(self) -> str:
        label = f"b{len(self._blocks)}"
        self._blocks[label] = []
        return label

    def _go_on_in(self, label: str) -> None:
        self._scopes[-1].label = label
        self._scopes[-1].block = self._blocks[label]

    @contextlib.contextmanager
    def _scope(self, label: str, *, is_branch: bool) -> Iterator[_Scope]:
        floor = self.depth + 1 if is_branch else self._scopes[-1].floor
        self._scopes.append(_Scope(label, self._blocks[label], floor))
        yield self._scopes[-1]
        self._scopes.pop()

    def _phi(self, like: Scalar) -> Scalar:
        return self._append("", (), like.dtype, like.lanes, self.depth)

    @staticmethod
    def _join(phi: Scalar, values: Sequence[Scalar], labels: Sequence[str]) -> None:
        phi.operands = values
        phi.text = f"{{r}} = phi {phi.type} " + ", ".join(f"[{{{i}}}, %{label}]" for i, label in enumerate(labels))

    def loop(
        self,
        start: Sequence[Scalar],
        running: Callable[[list[Scalar]], Scalar],
        step: Callable[[list[Scalar]], Sequence[Scalar]],
    ) -> list[Scalar]:
        """`while running(state): state = step(state)`."""
        head, body, after = self._label(), self._label(), self._label()
        with self._scope(head, is_branch=False) as scope:
            state = list(map(self._phi, start))
            self.effect(f"br i1 {{0}}, label %{body}, label %{after}", running(state))
            self._go_on_in(body)
            stepped = [new.spread(old.lanes) for old, new in zip(state, step(state), strict=True)]
            self.effect(f"br label %{head}")
        # Only now is the block before the loop complete, since work was moved there.
        self.effect(f"br label %{head}")
        for phi, first, new in zip(state, start, stepped, strict=True):
            self._join(phi, (first, new), (self._scopes[-1].label, scope.label))
            phi.depth = self.depth
        self._go_on_in(after)
        unchanged = [new is phi or new is first for phi, first, new in zip(state, start, stepped, strict=True)]
        return [first if same else phi for phi, first, same in zip(state, start, unchanged, strict=True)]

    def repeat(
        self, count: int, step: Callable[[Scalar, list[Scalar]], Sequence[Scalar]], start: Sequence[Scalar] = ()
    ) -> list[Scalar]:
        """`for i in range(count): state = step(i, state)`."""
        if count <= 1:
            return list(step(self.constant(0), list(start)) if count else start)
        return self.loop(
            [self.constant(0), *start],
            lambda state: compare("lt", state[0], count),
            lambda state: [state[0] + 1, *step(state[0], state[1:])],
        )[1:]

    def switch(self, index: Scalar, branches: Sequence[Callable[[], Sequence[Scalar]]]) -> list[Scalar]:
        """What the branch of this number gives. Only that one is run."""
        if index.value is not None:
            return list(branches[int(index.value)]())
        labels = [self._label() for _ in branches]
        after = self._label()
        cases = " ".join(f"{index.type} {i}, label %{label}" for i, label in enumerate(labels) if i)
        self.effect(f"switch {index.type} {{0}}, label %{labels[0]} [{cases}]", index)
        results = []
        ends = []
        for label, branch in zip(labels, branches, strict=True):
            with self._scope(label, is_branch=True) as scope:
                results.append(branch())
                self.effect(f"br label %{after}")
                ends.append(scope.label)
        self._go_on_in(after)
        joined: dict[tuple[Scalar, ...], Scalar] = {}
        for values in dict.fromkeys(zip(*results, strict=True)):
            blank = self.blank(values[0].dtype) if values[0].dtype != POINTER else None
            first, *others = dict.fromkeys([value for value in values if value is not blank] or values)
            joined[values] = first
            if others or first.depth > self.depth:
                joined[values], anything = self._phi(first), Scalar(self, "undef", first.dtype)
                self._join(joined[values], [anything if value is blank else value for value in values], ends)
        return [joined[values] for values in zip(*results, strict=True)]

    def module(self, name: str) -> str:
        """The whole module's text, with this function under `name`."""
        return "\n".join([*self._globals.values(), self.definition(name)])

    def definition(self, name: str, attributes: str = "") -> str:
        """This function's text."""
        self.effect("ret void")
        used = set(self._effects)
        pending = list(self._effects)
        while pending:
            for operand in pending.pop().operands:
                if operand not in used:
                    used.add(operand)
                    pending.append(operand)
        arguments = ", ".join(f"{argument.type} {argument.name}" for argument in self.arguments)
        lines = [f"define internal void @{name}({arguments}) nounwind {attributes} {{"]
        for label, block in self._blocks.items():
            lines.append(f"{label}:")
            lines += [x.text.format(*[y.name for y in x.operands], r=x.name) for x in block if x in used]
        return "\n".join([*lines, "}"])
