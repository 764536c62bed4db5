"""The place in the score matrix at which a mask or score function is evaluated."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead import modes
from polyhead.graph import stand_ins
from polyhead.graph.expr import Expr, Unfusable
from polyhead.graph.rows import scalar


class FallbackWarning(UserWarning):
    """A call runs on the reference, which is exact but slow, where a fused kernel was to be expected."""


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int


class Site(NamedTuple):
    """Indices, traced or tensors. The three views of the query differ only by an offset."""

    b: Any
    h: Any
    row: Any  # The query's index in q. Tensor masks and `bias` use it.
    q: Any  # What a user's function gets: the row, moved by `q_offset` if that is given.
    position: Any  # What built-ins use: the same, but by default the last query is at the last key.
    k: Any
    shape: Shape | None = None

    @staticmethod
    def plain(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> "Site":
        """The site of a built-in that is called as an ordinary function."""
        return Site(b, h, q_idx, q_idx, q_idx, kv_idx)

    def read(self, tensor: Tensor) -> Any:
        """The element here of a tensor that broadcasts to (batch, heads, queries, keys)."""
        indices = []
        for dim in range(-tensor.dim(), 0):
            spread = tensor.shape[dim] == 1 and (self.shape is None or self.shape[dim] != 1)
            indices.append(0 if spread else (self.b, self.h, self.row, self.k)[dim])
        if not isinstance(self.k, Expr):
            return tensor[tuple(indices)]
        tape = self.k.tape
        return tape.load(tensor, [x if isinstance(x, Expr) else tape.const(0, torch.int64) for x in indices])

    def run(self, function: Callable[..., Any], score: Any = None) -> Any:
        """A user's mask function here, or their score function if there is a `score`."""
        args = [self.b, self.h, self.q, self.k] if score is None else [score, self.b, self.h, self.q, self.k]
        if not isinstance(self.k, Expr):
            return function(*args)
        tape, name = self.k.tape, "mask" if score is None else "score_mod"
        tape.needs_gradients = score is not None and torch.is_grad_enabled()
        try:
            result = _traced(name, function, args)
        except Unfusable as cause:
            message = f"{name} cannot be fused because it uses {cause.args[0]}"
            modes.leave_compiler(message)
            warnings.warn(f"{message}; it runs on the slower reference", FallbackWarning, stacklevel=1)
            tape.functions.append(function)
            return tape.emit(
                "call", torch.bool if score is None else score.dtype, args, len(tape.functions) - 1
            )
        finally:
            tape.needs_gradients = False
        if score is None and result.dtype != torch.bool:
            raise TypeError(f"mask must return a bool (True = may attend), got {result.dtype}")
        return result if score is None else result.cast(score.dtype)


def _traced(name: str, function: Callable[..., Any], args: list[Expr]) -> Expr:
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


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(size == 1 or size == full for size, full in sizes):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, expected one that broadcasts to "
            f"(batch, heads, queries, keys) = {tuple(shape)}"
        )
