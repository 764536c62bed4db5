"""PyTorch's element-wise functions and tensor methods, written in the graph's few operations.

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
    not_scalar,
    tape_of,
)
from polyhead.graph.nodes import FLOAT_FUNCTIONS


def where(condition: Any, input: Any, other: Any) -> Expr:
    tape, dtype = tape_of([condition, input, other]), common_dtype([input, other])
    args = [tape.lift(condition, torch.bool), tape.lift(input, dtype), tape.lift(other, dtype)]
    return tape.emit("where", dtype, args)


def _unified(x: Any, y: Any, dtype: torch.dtype | None = None) -> tuple[Expr, Expr]:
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
    x, y = _unified(input, other)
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
    x, y = _unified(input, other)
    if not x.dtype.is_floating_point:
        return _arithmetic("mod")(x, y)
    rest = _fmod(x, y)
    return where(_opposed(rest, y), rest + y, rest)


def _fmod(input: Any, other: Any) -> Expr:
    x, y = _unified(input, other)
    if x.dtype.is_floating_point:
        return apply("fmod", x, y)
    rest = abs(x) % abs(y)
    return where(x < 0, -rest, rest)


def _neg(input: Expr) -> Expr:
    if input.dtype == torch.bool:
        raise Unfusable("`-` on a bool")
    return apply("neg", input)


def _pow(input: Any, exponent: Any) -> Expr:
    x, y = _unified(input, exponent)
    if x.dtype == torch.bool:
        raise Unfusable("`pow` on bools")
    return apply("pow", x, y)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Expr:
    # At a bound PyTorch's clamp passes the whole gradient on, where its maximum would pass half.
    x = tape_of([input, min, max]).lift(input, common_dtype([y for y in (input, min, max) if y is not None]))
    if min is not None:
        x = where(_or_nan(x.lt(min), min), min, x) if x.dtype.is_floating_point else maximum(x, min)
    if max is not None:
        x = where(_or_nan(x.gt(max), max), max, x) if x.dtype.is_floating_point else minimum(x, max)
    return x


def _or_nan(flag: Expr, bound: Any) -> Expr:
    return flag | (bound != bound) if isinstance(bound, (Expr, torch.Tensor)) else flag


def _extreme(pick: Callable[..., Expr]) -> Callable[..., Expr]:
    def function(input: Any, other: Any) -> Expr:
        if not isinstance(other, (Expr, torch.Tensor)):
            raise Unfusable("`min` or `max` along a dimension")
        return pick(input, other)

    return function


def _sigmoid(input: Expr) -> Expr:
    negative = input < 0  # Each side takes the form that cannot overflow, nor can its derivative.
    small = where(negative, input, -input).exp()
    return where(negative, small, 1) / (1 + small)


def _softplus(input: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    x = input * beta
    return where(x.gt(threshold), input, _clamp(x, max=threshold).exp().log1p() / beta)


def _gelu(input: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return (
            0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)).tanh())
        )
    return 0.5 * input * (1 + (input * math.sqrt(0.5)).erf())


def _elu(input: Expr, alpha: float = 1.0, inplace: bool = False) -> Expr:
    return where(input > 0, input, alpha * _clamp(input, max=0).expm1())


def _logaddexp(input: Any, other: Any) -> Expr:
    x, y = _unified(input, other, float_dtype([input, other]))
    return maximum(x, y) + (-abs(where(x == y, 0, x - y))).exp().log1p()


def _atan2(input: Any, other: Any) -> Expr:
    y, x = _unified(input, other, float_dtype([input, other]))
    corner = y.isinf() & x.isinf()
    y, x = where(corner, y.sign(), y), where(corner, x.sign(), x)
    steep = abs(y) > abs(x)  # The smaller is divided by the larger, which keeps the gradient finite.
    larger = where(steep, y, x)
    angle = (where(steep, x, y) / where(larger == 0, 1, larger)).atan()
    half_turn = where(y < 0, -math.pi, math.pi)
    return where(steep, half_turn / 2 - angle, where(x < 0, angle + half_turn, angle))


def _hardtanh(input: Expr, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Expr:
    return where(input.le(min_val), min_val, where(input.ge(max_val), max_val, input))


def _nan_to_num(input: Expr, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if not input.dtype.is_floating_point:
        return input
    largest = torch.finfo(input.dtype).max
    x = where(input == math.inf, largest if posinf is None else posinf, input)
    return where(input != input, nan, where(input == -math.inf, -largest if neginf is None else neginf, x))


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
        "clamp": _clamp,
        "clamp_min": lambda input, min: _clamp(input, min=min),
        "clamp_max": lambda input, max: _clamp(input, max=max),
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
        # Transcendental functions and activations
        "log10": lambda input: input.log() / math.log(10),
        "logaddexp": _logaddexp,
        "logit": lambda input: (input / (1 - input)).log(),
        "atan2": _atan2,
        "tan": lambda input: input.sin() / input.cos(),
        "sinh": lambda input: (input.expm1() - (-input).expm1()) / 2,
        "cosh": lambda input: (input.exp() + (-input).exp()) / 2,
        "sigmoid": _sigmoid,
        "log_sigmoid": lambda input: -_softplus(-input, threshold=40.0),
        "softplus": _softplus,
        "softsign": lambda input: input / (1 + abs(input)),
        "relu": lambda input, inplace=False: where(input <= 0, 0, input),
        "leaky_relu": lambda input, negative_slope=0.01, inplace=False: where(
            input > 0, input, input * negative_slope
        ),
        "hardtanh": _hardtanh,
        "relu6": lambda input, inplace=False: _hardtanh(input, 0.0, 6.0),
        "elu": _elu,
        "gelu": _gelu,
        "silu": lambda input, inplace=False: input * _sigmoid(input),
        "mish": lambda input, inplace=False: input * _softplus(input).tanh(),
        # Conversions and new values
        "to": _to,
        "bool": _cast_to(torch.bool),
        "int": _cast_to(torch.int32),
        "long": _cast_to(torch.int64),
        "half": _cast_to(torch.float16),
        "bfloat16": _cast_to(torch.bfloat16),
        "float": _cast_to(torch.float32),
        "double": _cast_to(torch.float64),
        "clone": _clone,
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
    "sigmoid": "expit",
    "to": "type type_as",
    "atan2": "arctan2",
    "clone": "contiguous positive",
}
FUNCTIONS.update({alias: FUNCTIONS[name] for name, aliases in _ALIASES.items() for alias in aliases.split()})
