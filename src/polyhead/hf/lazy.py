"""Tensors that are something better to polyhead, and are built only if other code reads them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Lazy(Tensor):
    """Models and `generate` pass on nothing but tensors. Some also slice them, extend them or compute with
    them, and then get `source.dense()`, which must give the same tensor each time. If
    `source.unwritable` is set, writing to them raises with that message."""

    source: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ABOUT_LAYOUT:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _SAME_VALUES or (func is Tensor.to and _stays(*args, **kwargs)):
            return args[0]
        if args and isinstance(args[0], Lazy) and args[0].source.unwritable and _writes(func):
            raise TypeError(args[0].source.unwritable)
        return func(*densified(args), **{name: densified(x) for name, x in kwargs.items()})


def lazy(source: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Lazy:
    # One element backs it: a NaN, so that code which reads the memory directly cannot go unnoticed.
    tensor = torch.full((), math.nan, dtype=dtype, device=device).expand(shape).as_subclass(Lazy)
    tensor.source = source
    return tensor


def densified(x: Any) -> Any:
    if isinstance(x, Lazy):
        return x.source.dense()
    return type(x)([densified(item) for item in x]) if type(x) in (list, tuple) else x


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _stays(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether `x.to(...)` would change nothing."""
    if not isinstance(x, Lazy):
        return False
    probe = torch.empty(0, dtype=x.dtype, device=x.device)
    return probe.to(*densified(args), **kwargs) is probe


# What models and torch.compile ask of a tensor without reading its values.
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad grad_fn _base _version "
    "is_cpu is_cuda is_leaf is_meta is_mkldnn is_nested is_quantized is_sparse"
)
_METHODS = (
    "size dim numel stride storage_offset untyped_storage "
    "is_conj is_floating_point is_inference is_neg _is_view"
)
_ABOUT_LAYOUT = [
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
]
_SAME_VALUES = [Tensor.contiguous, Tensor.detach]
