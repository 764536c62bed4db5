"""PyTorch's arithmetic, comparisons and rounding, written in the graph's few operations.

A user's number is compared by a method, as in `x.lt(n)`: torch.compile mishandles `x < n` for a symbolic n.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from polyhead.graph.expr import (
    FUNCTIONS,
    Expr,
    Unfusable,
    apply,
    common_dtype,
    float_dtype,
    tape_of,
)
from polyhead.graph.nodes import FLOAT_FUNCTIONS

# At a bound, PyTorch's clamp passes the whole gradient on. From 2.14 a tensor takes half, a number all.
_BOUNDS_TAKE_GRADIENT = torch.__version__ >= "2.14"


def where(condition: Any, input: Any, other: Any) -> Expr:
    tape, dtype = tape_of([condition, input, other]), common_dtype([input, other])
    args = [tape.lift(condition, torch.bool), tape.lift(input, dtype), tape.lift(other, dtype)]
    return tape.emit("where", dtype, args)


def unified(x: Any, y: Any, dtype: torch.dtype | None = None) -> tuple[Expr, Expr]:
    tape, dtype = tape_of([x, y]), dtype or common_dtype([x, y])
    return tape.lift(x, dtype), tape.lift(y, dtype)


def _arithmetic(op: str, on_bools: str | None = None) -> Callable[..., Expr]:
    def function(input: Any, other: Any) -> Expr:
        dtype = common_dtype([input, other])
        if dtype != torch.bool:
            return apply(op, input, other, dtype=dtype)
        if on_bools is None:
            raise Unfusable(f"`{op}` on bools")
        return apply(on_bools, input, other, dtype=dtype)

    return function


def _comparison(op: str, swap: bool = False) -> Callable[..., Expr]:
    def function(input: Any, other: Any) -> Expr:
        dtype = common_dtype([input, other])
        args = (other, input) if swap else (input, other)
        return apply(op, *args, dtype=torch.int32 if dtype == torch.bool else dtype, gives=torch.bool)

    return function


def _bitwise(op: str) -> Callable[..., Expr]:
    def function(*args: Any) -> Expr:
        dtype = common_dtype(args)
        if dtype.is_floating_point or (dtype == torch.bool and op in ("shl", "shr")):
            raise Unfusable(f"the bit operation `{op}` on {dtype}")
        return apply(op, *args, dtype=dtype)

    return function


def _logical(op: str) -> Callable[..., Expr]:
    return lambda *args: apply(op, *args, dtype=torch.bool)


def _on_floats(op: str) -> Callable[..., Expr]:
    return lambda input: apply(op, input, dtype=float_dtype([input]))


def _rounding(function: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda input: function(input) if input.dtype.is_floating_point else input


_add, _sub = _arithmetic("add", "or"), _arithmetic("sub")
minimum, maximum = _arithmetic("min", "and"), _arithmetic("max", "or")


def _div(input: Any, other: Any, rounding_mode: str | None = None) -> Expr:
    dtype = common_dtype([input, other])
    if rounding_mode is None:
        return apply("div", input, other, dtype=float_dtype([input, other]))
    if rounding_mode not in ("floor", "trunc") or dtype == torch.bool:
        raise Unfusable(f"division of {dtype} with rounding_mode={rounding_mode!r}")
    x, y = unified(input, other)
    if dtype.is_floating_point:
        if rounding_mode == "trunc":
            return (x / y).trunc()
        rest = _fmod(x, y)
        return where(y == 0, x / y, ((x - rest) / y).round() - _opposed(rest, y).cast(dtype)).detach()
    return apply("floordiv", x if rounding_mode == "floor" else x - _fmod(x, y), y)


def _opposed(rest: Expr, divisor: Expr) -> Expr:
    """Whether a truncated division's remainder has the wrong sign for a floored one."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(input: Any, other: Any) -> Expr:
    x, y = unified(input, other)
    if not x.dtype.is_floating_point:
        return _arithmetic("mod")(x, y)
    rest = _fmod(x, y)
    return where(_opposed(rest, y), rest + y, rest)


def _fmod(input: Any, other: Any) -> Expr:
    x, y = unified(input, other)
    if x.dtype.is_floating_point:
        return apply("fmod", x, y)
    rest = abs(x) % abs(y)
    return where(x < 0, -rest, rest)


def _neg(input: Expr) -> Expr:
    if input.dtype == torch.bool:
        raise Unfusable("`-` on a bool")
    return apply("neg", input)


def _pow(input: Any, exponent: Any) -> Expr:
    x, y = unified(input, exponent)
    if x.dtype == torch.bool:
        raise Unfusable("`pow` on bools")
    return apply("pow", x, y)


def clamp(input: Any, min: Any = None, max: Any = None) -> Expr:
    x = tape_of([input, min, max]).lift(input, common_dtype([y for y in (input, min, max) if y is not None]))
    for bound, pick, passed, reached in ((min, maximum, "lt", "le"), (max, minimum, "gt", "ge")):
        if bound is None:
            continue
        if not x.dtype.is_floating_point or (
            _BOUNDS_TAKE_GRADIENT and isinstance(bound, (Expr, torch.Tensor))
        ):
            x = pick(x, bound)
        else:
            x = where(
                _or_nan(getattr(x, reached if _BOUNDS_TAKE_GRADIENT else passed)(bound), bound), bound, x
            )
    return x


def _or_nan(flag: Expr, bound: Any) -> Expr:
    return flag | (bound != bound) if isinstance(bound, (Expr, torch.Tensor)) else flag


def _extreme(pick: Callable[..., Expr]) -> Callable[..., Expr]:
    def function(input: Any, other: Any) -> Expr:
        if not isinstance(other, (Expr, torch.Tensor)):
            raise Unfusable("`min` or `max` along a dimension")
        return pick(input, other)

    return function


def _nan_to_num(input: Expr, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if not input.dtype.is_floating_point:
        return input
    largest = torch.finfo(input.dtype).max
    x = where(input == math.inf, largest if posinf is None else posinf, input)
    return where(input != input, nan, where(input == -math.inf, -largest if neginf is None else neginf, x))


FUNCTIONS.update({op: _on_floats(op) for op in FLOAT_FUNCTIONS})
FUNCTIONS.update(
    {
        "add": lambda input, other, alpha=None: _add(input, other if alpha is None else other * alpha),
        "sub": lambda input, other, alpha=None: _sub(input, other if alpha is None else other * alpha),
        "mul": _arithmetic("mul", "and"),
        "div": _div,
        "floor_divide": lambda input, other: _div(input, other, "floor"),
        "remainder": _remainder,
        "fmod": _fmod,
        "pow": _pow,
        "neg": _neg,
        "abs": lambda input: input if input.dtype == torch.bool else apply("abs", input),
        "sign": lambda input: (input > 0).cast(input.dtype) - (input < 0).cast(input.dtype),
        "square": lambda input: input * input,
        "reciprocal": lambda input: 1 / input,
        "rsqrt": lambda input: 1 / input.sqrt(),
        "minimum": minimum,
        "maximum": maximum,
        "min": _extreme(minimum),
        "max": _extreme(maximum),
        "clamp": clamp,
        "clamp_min": lambda input, min: clamp(input, min=min),
        "clamp_max": lambda input, max: clamp(input, max=max),
        "lerp": lambda input, end, weight: input + weight * (end - input),
        "where": where,
        "where_method": lambda input, condition, other: where(condition, input, other),
        "masked_fill": lambda input, mask, value: where(
            mask, tape_of([input, mask]).lift(value, input.dtype), input
        ),
        # Comparisons and bits
        **{op: _comparison(op) for op in ("lt", "le", "eq", "ne")},
        "gt": _comparison("lt", swap=True),
        "ge": _comparison("le", swap=True),
        "isnan": lambda input: input != input,
        "isinf": lambda input: abs(input) == math.inf,
        "isneginf": lambda input: input == -math.inf,
        "isposinf": lambda input: input == math.inf,
        "nan_to_num": _nan_to_num,
        "isfinite": lambda input: abs(input) < math.inf,
        **{f"bitwise_{op}": _bitwise(op) for op in ("and", "or", "xor", "not")},
        **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
        "bitwise_left_shift": _bitwise("shl"),
        "bitwise_right_shift": _bitwise("shr"),
        # Rounding
        "floor": _rounding(lambda x: apply("floor", x)),
        "round": _rounding(lambda x: apply("round", x)),
        "ceil": _rounding(lambda x: -(-x).floor()),
        "trunc": _rounding(lambda x: where(x < 0, x.ceil(), x.floor())),
        "frac": lambda input: input - input.trunc(),
    }
)

_ALIASES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "neg": "negative",
    "abs": "absolute",
    "sign": "sgn",
    "clamp": "clip",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "trunc": "fix",
    "atan": "arctan",
}
FUNCTIONS.update({alias: FUNCTIONS[name] for name, aliases in _ALIASES.items() for alias in aliases.split()})
