"""A mask that is a rule to polyhead and a dense tensor to all other code."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask

from polyhead.masks import Mask


class Structure:
    """A mask as `polyhead.attention` takes it, and the arguments from which transformers would build it."""

    def __init__(self, rule: Mask | None, q_offset: int | None, arguments: dict[str, Any]) -> None:
        self.rule = rule
        self.q_offset = q_offset
        self.arguments = arguments
        self.sizes = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
        self.built: Tensor | None = None  # Once built it may be edited in place, so it replaces the rule.

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = eager_mask(**self.arguments).contiguous()
        return self.built


class LazyMask(Tensor):
    """The additive (batch, 1, queries, keys) mask of eager attention, built only if something reads it.

    Models and `generate` pass on nothing but 4-D tensors. Some models also slice the mask, extend it, or
    add it to scores of their own: they get exactly what they would get under eager attention.
    """

    structure: Structure

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ABOUT_LAYOUT:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _SAME_VALUES or (func is Tensor.to and _stays(*args, **kwargs)):
            return args[0]
        return func(*_densified(args), **{name: _densified(x) for name, x in kwargs.items()})


def lazy_mask(structure: Structure) -> LazyMask:
    batch, queries, keys = structure.sizes
    # One element backs it: a NaN, so that code which reads the memory directly cannot go unnoticed.
    blank = torch.full((), math.nan, dtype=structure.arguments["dtype"], device=structure.arguments["device"])
    mask = blank.expand(batch, 1, queries, keys).as_subclass(LazyMask)
    mask.structure = structure
    return mask


def _densified(x: Any) -> Any:
    if isinstance(x, LazyMask):
        return x.structure.dense()
    return type(x)([_densified(item) for item in x]) if type(x) in (list, tuple) else x


def _stays(mask: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether `mask.to(...)` would change nothing."""
    if not isinstance(mask, LazyMask):
        return False
    probe = torch.empty(0, dtype=mask.dtype, device=mask.device)
    return probe.to(*_densified(args), **kwargs) is probe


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
