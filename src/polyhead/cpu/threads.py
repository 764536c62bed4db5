"""The team of threads that kernels run on: PyTorch's own, as a second pool would fight it for the cores."""

import ctypes
import os
import threading

import torch

from polyhead.modes import FIRST_PID

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@ctypes.CFUNCTYPE(None, _Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _on_new_threads(work: _Work, context: int, count: int, flags: int) -> None:  # type: ignore[valid-type]
    """Stands in for OpenMP's `GOMP_parallel`. Jobs go to whoever asks, so any number of threads does all."""
    others = []
    try:
        for _ in range(count - 1):
            thread = threading.Thread(target=work, args=(context,))
            thread.start()
            others.append(thread)
    finally:
        _Work(ctypes.cast(work, ctypes.c_void_p).value or 0)(context)
        for thread in others:
            thread.join()


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class _Team:
    def __init__(self) -> None:
        self.parallel = _address(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", _on_new_threads))

    def leave_openmp(self) -> None:
        """OpenMP's threads do not survive a fork, and it would wait for them for ever."""
        self.parallel = _address(_on_new_threads)


team = _Team()
if os.getpid() != FIRST_PID:
    team.leave_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team.leave_openmp)
