"""Turns a builder of code into callable machine code, through a cache on disk."""

import contextlib
import functools
import hashlib
import importlib
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from polyhead.cpu import disk_cache
from polyhead.cpu.isa import InstructionSet


class Loaded:
    """Machine code. Its addresses are good only while something holds this object."""

    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self._engine = engine

    def address(self, name: str) -> int:
        """That of a function, or 0 if there is none."""
        with _lock:
            return self._engine.get_function_address(name)


_lock = threading.RLock()
# Code that nothing holds any more is freed by the next load, as LLVM may only be called under the lock.
_engines: dict[tuple[Any, ...], tuple[weakref.ref[Loaded], llvm.ExecutionEngine]] = {}
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(isa: InstructionSet, builder: str, *args: Any) -> Loaded:
    """What `builder(code, *args)` defines.

    `builder` is "module.function" within this package; it is imported only if the cache lacks the code.
    """
    key = (isa, builder, args)
    with _lock:
        loaded = _engines[key][0]() if key in _engines else None
        for unused in [other for other, (holder, _) in _engines.items() if holder() is None]:
            _engines.pop(unused)[1].close()
        if loaded is None:
            engine = _link(isa, _object_code(isa, builder, args))
            loaded = Loaded(engine)
            _engines[key] = weakref.ref(loaded), engine
        return loaded


def _object_code(isa: InstructionSet, builder: str, args: tuple[Any, ...]) -> bytes:
    tools = _generator_digest(), llvm.llvm_version_info, llvm.get_process_triple()
    path = disk_cache.path_of(repr((isa, builder, args, tools)))
    code = disk_cache.read(path)
    if code is None:
        machine = target_machine(isa)
        code = machine.emit_object(optimize(machine, generate(isa, builder, *args)))
        disk_cache.write(path, code)
    return code


def _link(isa: InstructionSet, code: bytes) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def generate(isa: InstructionSet, builder: str, *args: Any) -> str:
    """The code as LLVM's text."""
    from polyhead.cpu.code import Code

    module, function = builder.split(".")
    code = Code(isa)
    getattr(importlib.import_module(f"polyhead.cpu.{module}"), function)(code, *args)
    return str(code.module)


def target_machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        features=features, opt=2, jit=True
    )


def optimize(machine: llvm.TargetMachine, text: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())  # A context keeps every constant for good.
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    with contextlib.suppress(AttributeError):  # In llvmlite 0.50, closing a pass manager frees nothing.
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
    return module


@functools.cache
def _generator_digest() -> str:
    """Of all the source that decides what code is generated."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted([*package.glob("cpu/*.py"), *package.glob("graph/*.py"), *package.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
