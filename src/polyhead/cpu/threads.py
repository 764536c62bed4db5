"""The team of threads that kernels run on: PyTorch's own, as a second pool would fight it for the cores."""

import ctypes
import os
import threading

import torch

from polyhead.modes import FIRST_PID


class _Team(ctypes.Structure):
    """The address of OpenMP's `GOMP_parallel`, or 0 for threads of the call's own, and the thread that
    handles signals. Kernels read the words in this order."""

    _fields_ = (("parallel", ctypes.c_uint64), ("main_thread", ctypes.c_uint64))

    def forked(self) -> None:
        """OpenMP's threads do not survive a fork, and it would wait for them for ever."""
        self.parallel, self.main_thread = 0, threading.get_ident()


_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0) if os.getpid() == FIRST_PID else 0
team = _Team(ctypes.cast(_openmp, ctypes.c_void_p).value or 0, threading.main_thread().ident)
TEAM = ctypes.addressof(team)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team.forked)
