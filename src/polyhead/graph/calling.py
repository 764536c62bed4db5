"""Calls a user's function on traced values, and says what is wrong if that fails."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from polyhead import modes
from polyhead.graph import stand_ins
from polyhead.graph.expr import Expr, Unfusable
from polyhead.graph.rows import scalar


def traced(name: str, function: Callable[..., Any], args: list[Expr]) -> Expr:
    """The result of `function`, a "mask" or a "score_mod" by `name`. It may raise `Unfusable`."""
    try:
        result = _called(function, args)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, TypeError) and not _accepts(function, len(args)):
            expected = "(b, h, q_idx, kv_idx)" if name == "mask" else "(score, b, h, q_idx, kv_idx)"
            raise TypeError(f"{name} takes {inspect.signature(function)}, expected {expected}") from None
        if "Expr" not in str(error):
            raise
        # As `torch.tensor(q_idx)` does, something wanted a real tensor and named what it got instead.
        raise Unfusable(f"a function that takes only real tensors ({error})") from error
    if not isinstance(result, (Expr, Tensor, bool, int, float)):
        raise TypeError(f"{name} must return a value for each position, got {type(result).__name__}")
    result = args[0].tape.lift(scalar(result))
    if result.ndim:
        raise TypeError(f"{name} must return one value for each position, got shape {tuple(result.shape)}")
    return result


def _called(function: Callable[..., Any], args: list[Expr]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return stand_ins.run(function, args)
    if not args[0].tape.needs_gradients:
        return function(*args)
    with modes.CustomFunctions() as custom:
        result = function(*args)
    if custom.applied:
        raise Unfusable("an autograd.Function")
    return result


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # A function written in C has no signature to go by.
    return True
