"""Activations and other functions of floats that are written in those of `polyhead.graph.functions`."""

import math
from typing import Any

from polyhead.graph.expr import FUNCTIONS, Expr, float_dtype
from polyhead.graph.functions import maximum, unified, where


def _sigmoid(input: Expr) -> Expr:
    negative = input < 0  # Each side takes the form that cannot overflow, nor can its derivative.
    small = where(negative, input, -input).exp()
    return where(negative, small, 1) / (1 + small)


def _softplus(input: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    x = input * beta
    return where(x.gt(threshold), input, where(x.gt(threshold), threshold, x).exp().log1p() / beta)


def _gelu(input: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return (
            0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)).tanh())
        )
    return 0.5 * input * (1 + (input * math.sqrt(0.5)).erf())


def _elu(input: Expr, alpha: float = 1.0, inplace: bool = False) -> Expr:
    return where(input > 0, input, alpha * where(input > 0, 0, input).expm1())


def _logaddexp(input: Any, other: Any) -> Expr:
    x, y = unified(input, other, float_dtype([input, other]))
    return maximum(x, y) + (-abs(where(x == y, 0, x - y))).exp().log1p()


def _atan2(input: Any, other: Any) -> Expr:
    y, x = unified(input, other, float_dtype([input, other]))
    corner = y.isinf() & x.isinf()
    y, x = where(corner, y.sign(), y), where(corner, x.sign(), x)
    steep = abs(y) > abs(x)  # The smaller is divided by the larger, which keeps the gradient finite.
    larger = where(steep, y, x)
    angle = (where(steep, x, y) / where(larger == 0, 1, larger)).atan()
    half_turn = where(y < 0, -math.pi, math.pi)
    return where(steep, half_turn / 2 - angle, where(x < 0, angle + half_turn, angle))


def _hardtanh(input: Expr, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Expr:
    return where(input.le(min_val), min_val, where(input.ge(max_val), max_val, input))


FUNCTIONS.update(
    {
        "log10": lambda input: input.log() / math.log(10),
        "logaddexp": _logaddexp,
        "logit": lambda input: (input / (1 - input)).log(),
        **dict.fromkeys(("atan2", "arctan2"), _atan2),
        "tan": lambda input: input.sin() / input.cos(),
        "sinh": lambda input: (input.expm1() - (-input).expm1()) / 2,
        "cosh": lambda input: (input.exp() + (-input).exp()) / 2,
        **dict.fromkeys(("sigmoid", "expit"), _sigmoid),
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
    }
)
