"""Turns a builder of code into callable machine code, through a cache on disk."""

import contextlib
import functools
import hashlib
import importlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from polyhead.cpu.isa import InstructionSet

_DIGEST = hashlib.sha256().digest_size
_lock = threading.RLock()
_engines: dict[tuple[Any, ...], llvm.ExecutionEngine] = {}  # They own the code, so they live for good.
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(isa: InstructionSet, builder: str, *args: Any, names: tuple[str, ...]) -> list[int]:
    """The addresses of the functions `names`, or 0, in what `builder(code, *args)` defines.

    `builder` is "module.function" within this package; it is imported only if the cache lacks the code.
    """
    key = (isa, builder, args)
    with _lock:
        if key not in _engines:
            path = _cache_path(key)
            code = _read(path)
            if code is None:
                machine = target_machine(isa)
                code = machine.emit_object(optimize(machine, generate(isa, builder, *args)))
                _write(path, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _engines[key] = engine
        return [_engines[key].get_function_address(name) for name in names]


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
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _generator_digest() -> str:
    """Of all the source that decides what code is generated."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted([*package.glob("cpu/*.py"), *package.glob("graph/*.py"), *package.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _cache_path(key: tuple[Any, ...]) -> Path:
    folder = os.environ.get("POLYHEAD_CACHE") or platformdirs.user_cache_dir("polyhead")
    identity = repr((key, _generator_digest(), llvm.llvm_version_info, llvm.get_process_triple()))
    return Path(folder) / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.kernel"


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    seal, code = stored[:_DIGEST], stored[_DIGEST:]
    return code if seal == _seal(path, code) else None


def _write(path: Path, code: bytes) -> None:
    """Atomically, so that readers see a whole file or none. A failure only costs a later compile."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(_seal(path, code) + code)
            draft.replace(path)
