"""Which of PyTorch's modes a call runs under. The only module that reads PyTorch's private state."""

from typing import TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function")

transformed = torch._C._are_functorch_transforms_active  # Inside vmap, grad and the rest of torch.func.
any_autocast = torch._C._is_any_autocast_enabled


def autocasting(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def observed() -> bool:
    """Whether something records or redirects operators, and so must see ours."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def without_values(x: torch.Tensor) -> bool:
    return x.is_meta or isinstance(x, torch._subclasses.FakeTensor)


def readable(x: torch.Tensor) -> bool:
    """Whether Python can look at the values of `x`, and without stalling a device."""
    return x.is_cpu and not (torch.compiler.is_compiling() or transformed() or without_values(x))


def leave_compiler(reason: str) -> None:
    """Under torch.compile, breaks the graph; with `fullgraph=True` that is an error that gives the reason."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=reason)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
