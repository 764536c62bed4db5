"""Which of PyTorch's modes a call runs under. Most of that is PyTorch's private state."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

_Function = TypeVar("_Function")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
FIRST_PID = os.getpid()  # PyTorch's threads do not survive a fork, and a back end may load after one.

transformed = torch._C._are_functorch_transforms_active  # Inside vmap, grad and the rest of torch.func.
batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # As `jacobian(vectorize=True)` passes.
any_autocast = torch._C._is_any_autocast_enabled


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled  # In torch 2.11 the compiler takes the question for true whenever it traces.
def exporting() -> bool:
    return torch.compiler.is_exporting()


@constant_when_compiled  # In torch 2.11 the compiler cannot trace it.
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocasting(device: str) -> bool:
    return _has_autocast(device) and torch.is_autocast_enabled(device)


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    return torch.autocast(device, enabled=False) if autocasting(device) else contextlib.nullcontext()


def autocast(x: Any) -> Any:
    """`x` as autocast would hand it to a matrix product."""
    if (
        any_autocast()
        and isinstance(x, torch.Tensor)
        and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    ):
        device = x.device.type
        return x.to(torch.get_autocast_dtype(device)) if autocasting(device) else x
    return x


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, after which each module is in its own mode again."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def can_checkpoint() -> bool:
    """Whether a backward pass may follow, and could compute a part again. It would have no tangents."""
    return torch.is_grad_enabled() and not (transformed() or forward_mode())


def functionalized() -> bool:
    return transformed() and any(
        level.key() == torch._C._functorch.TransformType.Functionalize
        for level in torch._C._functorch.get_interpreter_stack()
    )


def in_backward() -> bool:
    """Whether autograd is running this, as it runs a checkpointed forward pass again."""
    return torch._C._current_graph_task_id() != -1


def version(x: torch.Tensor) -> int | None:
    """A count of the writes to `x`, if PyTorch keeps one."""
    return None if x.is_inference() else x._version


def observed() -> bool:
    """Whether something records or redirects operators, and so must see ours."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def eager(*tensors: torch.Tensor) -> bool:
    """Whether a kernel needs no operator around it, whose dispatch would outlast a small call."""
    return not (torch.compiler.is_compiling() or transformed() or observed()) and in_memory(tensors)


def in_memory(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the values lie at the tensors' addresses. Those of lazy zeros and negations do not."""
    try:
        for x in tensors:
            if type(x) not in _PLAIN_TYPES or x.is_neg() or not x.untyped_storage().data_ptr():
                return False
    except RuntimeError:  # It has no storage to speak of.
        return False
    return True


def without_values(x: torch.Tensor) -> bool:
    return x.is_meta or isinstance(x, torch._subclasses.FakeTensor)


def readable(x: torch.Tensor) -> bool:
    """Whether Python can look at the values of `x`, and without stalling a device."""
    return x.is_cpu and not (torch.compiler.is_compiling() or transformed() or without_values(x))


def leave_compiler(reason: str) -> None:
    """Under torch.compile, breaks the graph; with `fullgraph=True` that is an error that gives the reason."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=reason)


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler before it is in use."""

    @functools.wraps(function)  # type: ignore[arg-type]
    def call(*args: Any, **kwargs: Any) -> Any:
        run: Any = function
        return (torch.compiler.disable(run) if torch.compiler.is_dynamo_compiling() else run)(*args, **kwargs)

    return call  # type: ignore[return-value]


class CustomFunctions(TorchFunctionMode):
    """Notices an `autograd.Function`, which tells no mode of itself: it adds a node to the autograd graph
    that none of PyTorch's functions accounts for."""

    def __init__(self) -> None:
        super().__init__()
        self._expected = torch.autograd._get_sequence_nr()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.autograd._get_sequence_nr()
        result = func(*args, **(kwargs or {}))
        self._expected += torch.autograd._get_sequence_nr() - before
        return result

    @property
    def applied(self) -> bool:
        return torch.autograd._get_sequence_nr() != self._expected


class Computing(TorchFunctionMode):
    """Notices any of PyTorch's functions that gives something other than a `traced` value or metadata."""

    _METADATA = frozenset(
        ("__get__", "__len__", "dim", "is_floating_point", "numel", "promote_types", "size")
    )

    def __init__(self, traced: type) -> None:
        super().__init__()
        self._traced, self.seen = traced, torch._C._is_torch_function_all_disabled()  # Then it is blind.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= not isinstance(result, self._traced) and func.__name__ not in self._METADATA
        return result
