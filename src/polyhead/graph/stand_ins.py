"""Runs a user's function under torch.compile.

The compiler knows Python's operators fully for tensors only. On other objects it refuses `~`, and takes
`==` with a symbolic number for False. So the function gets tensors that stand in for traced values, and
what it does to them is recorded instead of run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyhead import modes
from polyhead.graph.expr import Expr, Unfusable, call, name_of

_MARK = (1,) * 11  # A stand-in's shape is that of its value, then its serial number, then this.
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNING = ("add_", "sub_", "mul_", "div_", "floor_divide_", "remainder_", "pow_")  # As `+=` arrives.


@modes.constant_when_compiled
def _meaning(function: Any) -> tuple[str, bool]:
    """The name of a function in the graph's table, and whether its two arguments come swapped."""
    name = name_of(function)
    if name[0] in "ri" and name[1:] in _OPERATORS.split():  # As in `__rsub__` and `__iand__`.
        return name[1:], name[0] == "r"
    return name[:-1] if name in _ASSIGNING else {"invert": "bitwise_not"}.get(name, name), False


class _StandIns(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Tensor, Expr]] = []

    def stand_in(self, x: Any) -> Any:
        if not isinstance(x, Expr):
            return x
        tensor = torch.full((*x.shape, len(self.pairs) + 1, *_MARK), -3, device=x.device).to(x.dtype)
        self.pairs.append((tensor, x))
        return tensor

    def value(self, x: Any, found: list[Expr]) -> Any:
        """`x` with traced values for its stand-ins. They are also added to `found`."""
        if isinstance(x, (tuple, list)):
            return tuple([self.value(item, found) for item in x])
        if not isinstance(x, Tensor) or x.dim() <= len(_MARK):
            return x
        tensor, traced = self.pairs[x.shape[-len(_MARK) - 1] - 1]
        found.append(traced)
        if x is tensor:
            return traced
        # The compiler runs Python's `abs` and unpacking without asking a mode. Their results keep the number.
        if x.dim() != tensor.dim():
            raise Unfusable("unpacking a row of a tensor under torch.compile")
        torch._assert_async((x == tensor.abs()).all(), "torch.compile hid an operation of a mask or score")
        return abs(traced)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, swapped = _meaning(func)
        found: list[Expr] = []
        values = self.value(args, found)
        named = {key: self.value(x, found) for key, x in (kwargs or {}).items()}
        if not found or name == "get":  # An attribute, such as the dtype, is the stand-in's own.
            return func(*args, **(kwargs or {}))
        if name == "getitem" and isinstance(values[0], Expr):
            return self.stand_in(values[0][values[1]])
        return self.stand_in(call(name, values[::-1] if swapped else values, named))


def run(function: Callable[..., Any], args: Sequence[Expr]) -> Any:
    """`function(*args)`."""
    mode = _StandIns()
    tensors = [mode.stand_in(x) for x in args]
    with mode:
        result = function(*tensors)
    return mode.value(result, [])
