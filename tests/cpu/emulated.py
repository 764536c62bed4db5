"""Runs the calls' machine code for 64-bit Arm under QEMU, in an arena that the emulated process maps.

The code is what polyhead compiles on such a machine. It is linked to Arm's C library and no other, so a call
to a compiler's helper, as for float16 or atomics, fails here.
"""

import functools
import itertools
import struct
import subprocess
from contextlib import contextmanager
from unittest import mock

import llvmlite.binding as llvm
from arena import GUARD, SIZE, Arena

from polyhead.cpu import isa, jit
from polyhead.cpu.code import Code
from polyhead.cpu.values import I32, I64, VOID

NEON = isa.INSTRUCTION_SETS["neon"]
QEMU, LINKER, LISTER = "qemu-aarch64-static", "aarch64-linux-gnu-ld", "aarch64-linux-gnu-nm"
ROOT = "/usr/aarch64-linux-gnu"
_BASE = 2**33
_READ_WRITE, _SHARED_FIXED = 3, 0x11


@contextmanager
def compiling_for(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with mock.patch.object(llvm, "get_process_triple", lambda: triple):
        yield


def _driver():
    """Maps its standard input. That starts with a function, its four arguments, and a list of guards."""
    code = Code(NEON)
    with code.function("_start", 0):
        flags = I32(_READ_WRITE), I32(_SHARED_FIXED), I32(0)
        words = code.call("mmap", I64, _BASE, SIZE, *flags, 0).pointer(I64)
        with code.loop(0, words[5]) as guard:
            code.call("mprotect", I32, words[6 + guard] + _BASE, GUARD, I32(0))
        words[0] = code.call(words[0], I64, *(words[at] for at in range(1, 5)))
        code.call("exit", VOID, I32(0))
    for name in (
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
        "PyErr_CheckSignals",
        "PyThread_get_thread_ident",
    ):
        with code.function(name, 0, I64):
            code.give(0)
    machine = jit.target_machine(NEON)
    return machine.emit_object(jit.optimize(machine, str(code.module)))


@functools.cache
def _symbols(path):
    lines = subprocess.check_output([LISTER, "--defined-only", path], text=True).splitlines()
    return {name: int(address, 16) for address, _, name in map(str.split, lines)}


class _Object:
    """Stands in for `jit.Loaded`. Until it is linked, an address is a token."""

    def __init__(self, path, tokens):
        self.path, self._tokens = path, tokens

    def address(self, name):
        if name not in _symbols(self.path):
            return 0
        token = 0x7A5E << 48 | len(self._tokens)
        self._tokens[token] = self.path, name
        return token


class Emulated(Arena):
    def __init__(self, folder):
        super().__init__("after")
        self.base, self._folder, self._tokens, self._names = _BASE, folder, {}, itertools.count()
        self._link, self._load = functools.cache(self._link), functools.cache(self._load)
        with compiling_for("aarch64-unknown-linux-gnu"):
            self._driver = self._save(_driver())

    def _save(self, code):
        path = self._folder / str(next(self._names))
        path.write_bytes(code)
        return path

    def _load(self, record, builder, *args):
        with compiling_for("aarch64-unknown-linux-gnu"):
            return _Object(self._save(jit._object_code(record, builder, args)), self._tokens)

    def _link(self, *objects):
        program, loader = self._save(b""), "/lib/ld-linux-aarch64.so.1"
        libraries = [f"{ROOT}/lib/libc.so.6", f"{ROOT}/lib/libm.so.6", ROOT + loader]
        subprocess.run([LINKER, "-o", program, "-I", loader, self._driver, *objects, *libraries], check=True)
        return program

    def _call(self, program, name, *args):
        words = _symbols(program)[name], *args, len(self.guards), *self.guards
        struct.pack_into(f"{len(words)}q", self.memory, 0, *words)
        # The Cortex-A53 has only the first version of the architecture.
        subprocess.run([QEMU, "-cpu", "cortex-a53", "-L", ROOT, program], stdin=self.file, check=True)
        return struct.unpack_from("q", self.memory)[0]

    def load_kernel(self, *build):
        kernel = self._load(NEON, *build).path

        def run(team, workspace, arguments, values):
            words = memoryview(bytearray(arguments)).cast("q")
            routines = {at: self._tokens[word] for at, word in enumerate(words) if word in self._tokens}
            program = self._link(kernel, *sorted({path for path, _ in routines.values()}))
            for at, (_, name) in routines.items():
                words[at] = _symbols(program)[name]
            no_openmp, arguments, values = (self.put(x or b"") for x in (bytes(16), words.tobytes(), values))
            return self._call(program, "run", no_openmp, workspace, arguments, values)

        return run, self._call(self._link(kernel), "scratch_bytes", 0, 0, 0, 0)

    @contextmanager
    def in_use(self):
        with mock.patch.object(jit, "load", self._load), super().in_use(NEON):
            yield
