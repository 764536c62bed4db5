"""Brings an index out of range, or a division by zero, from a kernel to the caller without waiting for it.

Kernels write the number of their call and a code to one word of pinned host memory. Every call looks at
that word when it has launched its kernels.
"""

import ctypes
import functools
import itertools

import torch
from torch import Tensor

from polyhead.graph.program import Program, division_error, index_error

DIVISION, FIRST_SLOT = 1, 2  # Codes. A read outside the tensor in slot n is FIRST_SLOT + n.
_tickets = itertools.count()


def new_ticket() -> int:
    return next(_tickets) % 2**31


@functools.cache
def record() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=torch.cuda.is_available())


def check(program: Program | None = None, ticket: int | None = None) -> None:
    """Raise the fault that has been reported, if any. It is either of this call or of an earlier one."""
    word = ctypes.c_int64.from_address(record().data_ptr())
    if not word.value:
        return
    if torch.cuda.is_available() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()  # Programs that are still running would report it again.
    (culprit, code), word.value = divmod(word.value, 2**32), 0
    if code == DIVISION:
        error: Exception = division_error()
    elif program is not None and culprit == ticket:
        error = index_error(program.tensors[code - FIRST_SLOT])
    else:
        error = IndexError("a mask or score function indexes outside a tensor")
    if culprit != ticket:
        error.add_note("It happened in an earlier call. Set CUDA_LAUNCH_BLOCKING=1 to have that call raise.")
    raise error
