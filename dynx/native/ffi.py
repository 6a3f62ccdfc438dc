"""Turn a program into machine code, and register it as a target of XLA's foreign function interface.

The offsets are those of `xla/ffi/api/c_api.h`, which comes with jaxlib.
"""

import ctypes
import functools
import hashlib
import math
import mmap
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from dynx.native import interpreter, threads
from dynx.native.arrays import Buffer
from dynx.native.code import Code
from dynx.native.rules import ArrayType
from dynx.native.scalars import POINTER, Scalar
from dynx.native.workspace import Workspace

if TYPE_CHECKING:
    from llvmlite.binding import ExecutionEngine, TargetMachine

_KNOWN_VERSIONS = [(0, minor) for minor in range(3, 7)]
# Offsets in bytes: of the arguments and the results in XLA's call frame, and of the data in a buffer.
_FRAME_ARGUMENTS = 72
_FRAME_RESULTS = 112
_BUFFER_DATA = 24

# XLA first calls a handler with a metadata extension, to learn which version it speaks.
_HANDLER = """
define ptr @{name}(ptr %frame) nounwind {{
  %at = getelementptr i8, ptr %frame, i64 8
  %extension = load ptr, ptr %at
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %run, label %look
look:
  %kind.at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.at
  %is_metadata = icmp eq i32 %kind, 1
  br i1 %is_metadata, label %answer, label %run
answer:
  %metadata.at = getelementptr i8, ptr %extension, i64 24
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr i8, ptr %metadata, i64 8
  store {{i64, ptr, i32, i32, i32}} {{i64 24, ptr null, i32 {major}, i32 {minor}, i32 0}}, ptr %version
  ret ptr null
run:
  call void @body(ptr %frame)
  ret ptr null
}}
"""
# A large scratch is mapped afresh for each call. In small pages that takes as long as the arithmetic does.
_HUGE_PAGES_FROM = 2**24
_PREPARE = """
declare i32 @madvise(i64, i64, i32)
define internal void @prepare(ptr %scratch) nounwind {{
{advice}  ret void
}}
"""
_ADVICE = """  %start = ptrtoint ptr %scratch to i64
  %within = add i64 %start, {page}
  %first_page = and i64 %within, -{page}
  call i32 @madvise(i64 %first_page, i64 {size}, i32 {kind})
"""
_CALLBACK = """
define internal void @body(ptr %frame) nounwind {{
  %callback = inttoptr i64 {address} to ptr
  call void %callback(ptr %frame)
  ret void
}}
"""
# A function of XLA's call frame, and the alignment in bytes that XLA gives a buffer.
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
_ALIGNMENT = 64
_callbacks: list[Any] = []
_LOCK = threading.Lock()
_registered: set[str] = set()


class Target(NamedTuple):
    """A registered function. Its last result is scratch memory, since XLA's threads have small stacks."""

    name: str
    scratch_bytes: int


@functools.cache
def version() -> tuple[int, ...] | None:
    """The version of jaxlib's interface; `None` if its layout is not known here."""
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text("utf-8")
    found = tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))
    return found if found in _KNOWN_VERSIONS else None


def write_function(program: ClosedJaxpr) -> tuple[str, int]:
    """The LLVM text of a function of XLA's call frame, and the scratch memory that it needs."""
    code = Code(1)
    jaxpr = program.jaxpr

    def data(list_offset: int, number: int) -> Scalar:
        buffer = code.load(code.load(code.arguments[0], list_offset, POINTER), 8 * number, POINTER)
        return code.load(buffer, _BUFFER_DATA, POINTER)

    scratch = data(_FRAME_RESULTS, len(jaxpr.outvars))
    code.effect("call void @prepare(ptr {0})", scratch)
    space = Workspace(code, scratch)
    arguments = [Buffer.dense(*ArrayType.of(var), data(_FRAME_ARGUMENTS, i)) for i, var in enumerate(jaxpr.invars)]
    with np.errstate(all="ignore"):
        for i, array in enumerate(interpreter.run(space, program, arguments)):
            space.write(Buffer.dense(array.shape, array.dtype, data(_FRAME_RESULTS, i)), array)
    scratch_bytes = max(space.arena.ends)
    is_large = scratch_bytes >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE")
    advice = (
        _ADVICE.format(size=scratch_bytes - mmap.PAGESIZE, page=mmap.PAGESIZE, kind=mmap.MADV_HUGEPAGE)
        if is_large
        else ""
    )
    return code.module("body") + _PREPARE.format(advice=advice), scratch_bytes


def compile_program(program: ClosedJaxpr) -> Target:
    """The target that runs `program`."""
    text, scratch_bytes = write_function(program)
    # JAX's persistent cache knows a target by its name alone, so the name has to stand for the code.
    name = "dynx_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    with _LOCK:
        if name not in _registered:
            _register(name, text)
            _registered.add(name)
    return Target(name, scratch_bytes)


@functools.cache
def _back_end() -> tuple[ModuleType, "TargetMachine", "ExecutionEngine"]:
    """LLVM, its code generator for this processor, and the linker that holds all machine code."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()

    def machine() -> "TargetMachine":
        features = llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_default_triple()
        return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=1, jit=True)

    return llvm, machine(), llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())


@functools.cache
def _link_threads() -> None:
    _link(threads.module())


def _link(text: str) -> None:
    llvm, machine, linker = _back_end()
    # A context of its own takes the module's memory with it.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        linker.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
    linker.finalize_object()


def _register(name: str, text: str) -> None:
    if threads.DECLARATION in text:
        _link_threads()
    major, minor = version() or ()
    _link(text + _HANDLER.format(name=name, major=major, minor=minor))
    *_, linker = _back_end()
    handler = ctypes.c_void_p(linker.get_function_address(name))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")


def compile_on_demand(compile_now: Callable[[], Target | None], results: Sequence[ArrayType]) -> Target:
    """A target that calls `compile_now` when it first runs, and is that target from then on. `None` gives NaN."""

    @functools.cache
    def compiled() -> tuple[Callable[[int], None], int] | None:
        # XLA's threads have too small a stack for tracing.
        with ThreadPoolExecutor(1) as thread:
            target = thread.submit(compile_now).result()
        with _LOCK:
            return target and (_ENTRY(_back_end()[2].get_function_address(target.name)), target.scratch_bytes)

    def run(frame: int) -> None:
        buffers = ctypes.c_void_p.from_address(frame + _FRAME_RESULTS).value
        assert buffers is not None
        pointers = (ctypes.c_size_t * (len(results) + 1)).from_address(buffers)
        *data, scratch = (ctypes.c_size_t.from_address(buffer + _BUFFER_DATA) for buffer in pointers)
        # An error here cannot reach the caller. All bits set is a NaN, which can.
        for at, (shape, dtype) in zip(data, results, strict=True):
            ctypes.memset(at.value, 0xFF, math.prod(shape) * np.dtype(dtype).itemsize)
        if found := compiled():
            # XLA was not told how much scratch memory the code needs.
            function, size = found
            memory, given = np.empty(size + _ALIGNMENT, np.uint8), scratch.value
            scratch.value = -(-memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
            function(frame)
            scratch.value = given

    with _LOCK:
        name = f"dynx_on_demand_{len(_callbacks)}"
        _callbacks.append(_ENTRY(run))
        _register(name, _CALLBACK.format(address=ctypes.cast(_callbacks[-1], ctypes.c_void_p).value))
    return Target(name, 1)
