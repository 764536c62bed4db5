"""The place in the score matrix at which a mask or score function is evaluated."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead import modes
from polyhead.fallback import FallbackWarning
from polyhead.graph.calling import traced
from polyhead.graph.expr import Expr, Unfusable
from polyhead.shape import Shape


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
            result = traced(name, function, args)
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
