"""Workspaces for kernels."""

import ctypes
from typing import Any

Workspace = tuple[Any, int, int]  # The memory, its address and its size.
_idle: list[Workspace] = []


def borrow(size: int) -> Workspace:
    """A workspace of at least `size` bytes. They are kept, one for each call that ran at the same time."""
    try:
        workspace = _idle.pop()
        if workspace[2] >= size:
            return workspace
    except IndexError:
        pass
    memory = ctypes.create_string_buffer(size)
    return memory, ctypes.addressof(memory), size


give_back = _idle.append
