"""The methods of a tensor that convert it, describe it or make a new one like it."""

from collections.abc import Callable
from typing import Any

import torch

from polyhead.graph.expr import FUNCTIONS, Expr, Unfusable, apply, not_scalar, tape_of


def _to(input: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = input.dtype
    for target in (*args, *kwargs.values()):
        if isinstance(target, (Expr, torch.Tensor, torch.dtype)):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
        elif isinstance(target, type) or (isinstance(target, str) and target.startswith("torch.")):
            raise Unfusable(f"a conversion to {target} rather than to a torch.dtype")
    return input.stored_as(dtype) if isinstance(input, Expr) else input.to(dtype)


def _clone(input: Expr) -> Expr:
    if input.tape.needs_gradients and not torch.is_grad_enabled():
        input.tape.refuse_gradients([input])
    return input


def _new_tensor(input: Expr, data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Expr:
    if isinstance(data, (list, tuple)):
        raise Unfusable("`new_tensor` of a list")
    return input.tape.lift(data, dtype or input.dtype)


def _full_like(input: Any, fill_value: Any, dtype: torch.dtype | None = None, device: Any = None) -> Expr:
    if input.shape:
        raise not_scalar(input.shape)
    return tape_of([input, fill_value]).lift(fill_value, dtype or input.dtype)


def _new_full(input: Expr, size: Any, fill_value: Any, **options: Any) -> Expr:
    if tuple(size) not in ((), (1,)):
        raise Unfusable(f"a new tensor of shape {tuple(size)}")
    return _new_tensor(input, fill_value, **options)


def _cast_to(dtype: torch.dtype) -> Callable[[Expr], Expr]:
    return lambda input: input.stored_as(dtype)


FUNCTIONS.update(
    {
        **dict.fromkeys(("to", "type", "type_as"), _to),
        "bool": _cast_to(torch.bool),
        "int": _cast_to(torch.int32),
        "long": _cast_to(torch.int64),
        "half": _cast_to(torch.float16),
        "bfloat16": _cast_to(torch.bfloat16),
        "float": _cast_to(torch.float32),
        "double": _cast_to(torch.float64),
        **dict.fromkeys(("clone", "contiguous", "positive"), _clone),
        "size": lambda input, dim=None: input.shape if dim is None else input.shape[dim],
        "dim": lambda input: input.ndim,
        "is_floating_point": lambda input: input.dtype.is_floating_point,
        "detach": lambda input: apply("detach", input),
        "full_like": _full_like,
        "zeros_like": lambda input, **options: _full_like(input, 0, **options),
        "ones_like": lambda input, **options: _full_like(input, 1, **options),
        "new_tensor": _new_tensor,
        "new_full": _new_full,
        "new_zeros": lambda input, size, **options: _new_full(input, size, 0, **options),
        "new_ones": lambda input, size, **options: _new_full(input, size, 1, **options),
    }
)
