"""Memory in which each tensor that a kernel is handed lies against a guard page.

Kernels learn of a tensor only by `data_ptr`. Here that gives the address of a copy, which is filled just
before the kernel runs and copied back just after. So inputs, outputs, gradients, captured tensors, caches
and temporaries all move, with the workspace and the packed arguments, whoever allocated them.
"""

import ctypes
import mmap
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch

from polyhead.cpu import additive, isa, launch, linear_launch, memory

SIZE, GUARD = 2**28, 2**18  # A guard is long enough that no stride steps over it.
PAGE = mmap.PAGESIZE


def forget_kernels():
    for module in (launch, linear_launch, additive):
        for cached in vars(module).values():
            if hasattr(cached, "cache_clear") and cached.__module__ == module.__name__:
                cached.cache_clear()


class Arena:
    """`side` says where the guard touches each tensor: "before" its first byte or "after" its last."""

    def __init__(self, side):
        self.side, self.file = side, tempfile.TemporaryFile()  # noqa: SIM115
        self.file.truncate(SIZE)
        self.memory = mmap.mmap(self.file.fileno(), SIZE)
        self.base = self._here = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.guards, self._storages, self.runs = [PAGE], {}, 0

    def place(self, size):
        """The offset of room for so many bytes."""
        start = self.guards[-1] + GUARD
        self.guards.append(start + -(-size // PAGE) * PAGE)
        assert self.guards[-1] + GUARD <= SIZE
        return start if self.side == "before" else self.guards[-1] - size

    def put(self, data):
        at = self.place(len(data))
        self.memory[at : at + len(data)] = data
        return self.base + at

    def data_ptr(self, x):
        storage = x.untyped_storage()
        if storage.data_ptr() not in self._storages:
            self._storages[storage.data_ptr()] = storage, self.place(storage.nbytes())
        return self.base + self._storages[storage.data_ptr()][1] + x.storage_offset() * x.itemsize

    def borrow(self, size):
        return None, self.base + self.place(-(-size // 8) * 8), size

    def load_kernel(self, *build, load=launch.load_kernel):
        run, scratch_bytes = load(*build)

        def guarded(team, workspace, arguments, values):
            packed = [ctypes.c_char_p(self.put(x or b"")) for x in (arguments, values)]
            self._protect(0)
            try:
                return run(team, workspace, *packed)
            finally:
                self._protect(mmap.PROT_READ | mmap.PROT_WRITE)

        return guarded, scratch_bytes

    def _protect(self, rights):
        mprotect = ctypes.CDLL(None).mprotect
        for guard in self.guards:
            assert mprotect(ctypes.c_void_p(self._here + guard), ctypes.c_size_t(GUARD), rights) == 0

    def _load_with_copies(self, *build):
        run, scratch_bytes = self.load_kernel(*build)

        def with_copies(*args):
            for address, (storage, at) in self._storages.items():
                ctypes.memmove(self._here + at, address, storage.nbytes())
            status = run(*args)
            for address, (storage, at) in self._storages.items():
                ctypes.memmove(address, self._here + at, storage.nbytes())
            self.guards, self._storages, self.runs = [PAGE], {}, self.runs + 1
            return status

        return with_copies, scratch_bytes

    @contextmanager
    def in_use(self, record):
        """Calls run in this arena, on code for that instruction set."""
        forget_kernels()
        runs = self.runs
        try:
            with (
                mock.patch.object(isa, "chosen", lambda: record),
                mock.patch.object(torch.Tensor, "data_ptr", lambda x: self.data_ptr(x)),
                mock.patch.object(launch, "load_kernel", self._load_with_copies),
                mock.patch.multiple(memory, borrow=self.borrow, give_back=lambda workspace: None),
            ):
                yield
        finally:
            forget_kernels()
        assert self.runs > runs, "no kernel ran"
