"""Uses of every function that can be traced, as source text in `x` and `y`, grouped by their domains."""

import torch

# Floats to floats. Each family comes with a map from normal values into its domain.
FLOATS = {
    "arithmetic": (
        lambda x: x,
        [
            *("x + y", "x - y", "x * y", "-x", "+x", "2 - x", "x.square()", "x ** 2", "x ** 3", "abs(x)"),
            *("torch.add(x, y, alpha=2)", "x.sub(y, alpha=0.5)", "torch.lerp(x, y, 0.25)", "x * y.detach()"),
        ],
    ),
    "choices": (
        lambda x: x,
        [
            *("torch.minimum(x, y)", "torch.maximum(x, y)", "x.min(y)", "torch.max(x, y)", "x.sign() * y"),
            *("x.clamp(-1, 0.5)", "x.clamp(max=y)", "x.clamp_min(0)", "x.clamp_max(0)", "x.clip(min=y)"),
            *("torch.where(x > y, x, 2)", "x.where(y <= 0, y)", "x.masked_fill(y >= 0, -3)"),
        ],
    ),
    "rounding": (
        lambda x: (x * 8).round() / 4 + (x.abs() < 0.1),
        [
            *("x.floor() + y", "x.ceil() + y", "x.round() + y", "x.trunc() + y", "x.frac()", "x % y"),
            *("x.fmod(y)", "x + x.detach() // y.detach()", "torch.div(x, y, rounding_mode='trunc')"),
            *("torch.div(x, y, rounding_mode='floor')", "x.long() + y", "x.int() * y", "x.bool() * y"),
        ],
    ),
    "positive": (
        lambda x: x.abs() + 0.25,
        [
            *("x / y", "1 / x", "x.reciprocal()", "x.sqrt()", "x.rsqrt()", "x ** y", "2 ** x", "x ** -1.5"),
            *("x.log()", "x.log2()", "x.log10()", "x.log1p()", "torch.logit(x / 8)"),
        ],
    ),
    "transcendental": (
        lambda x: x,
        [
            *("x.exp()", "torch.exp2(x)", "x.expm1()", "x.tanh()", "x.erf()", "x.sin()", "(x * 64).cos()"),
            *("(x / 4).tan()", "x.atan()", "x.sinh()", "x.cosh()", "torch.atan2(x, y)", "x.logaddexp(y)"),
        ],
    ),
    "activations": (
        lambda x: x * 4,
        [
            *("torch.special.expit(x)", "F.logsigmoid(x)", "F.softplus(x)", "F.softplus(x, 2, 5)"),
            *("F.softsign(x)", "F.relu(x)", "F.relu6(x)", "F.leaky_relu(x, 0.25)", "F.hardtanh(x)"),
            *("F.elu(x)", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "F.mish(x)"),
        ],
    ),
    "values": (
        lambda x: x,
        [
            *("x.detach().half().to(x.dtype) + y", "x.detach().bfloat16().type_as(y) + y", "x.contiguous()"),
            *("torch.zeros_like(x) + y", "torch.ones_like(x) * y", "torch.full_like(x, 3) + y.clone()"),
            *("x.new_zeros(()) + y", "x.new_ones(()) + y", "x.new_full((), 3) + y", "x.new_tensor(3) + y"),
            *(
                "x.nan_to_num(1, 2, -3)",
                "x.isnan() + y",
                "x.isinf() + y",
                "x.isfinite() + y",
                "x.isneginf() + y",
            ),
            *("x.isposinf() + y", "(x == y) + y", "(x != y) + y", "(x < y) + y"),
        ],
    ),
}

# Integers to integers or bools. No `y` is zero.
INTEGERS = {
    "arithmetic": [
        *("x + y", "x - y", "x * y", "-x", "abs(x)", "x.sign()", "x ** (y % 5)", "x.minimum(y)"),
        *("x.maximum(y)", "x.clamp(-3, 4)", "torch.where(x > y, x, 2)", "x * 0x7FEDCBA9", "x.floor()"),
    ],
    "division": [
        *("x // y", "x % y", "x // 7", "x % -7", "100 // y", "x.fmod(y)", "(x.float() / 4).floor()"),
        *("torch.div(x, y, rounding_mode='trunc')", "torch.div(x, y, rounding_mode='floor')"),
    ],
    "bits": [
        *("x & y", "x | y", "x ^ y", "~x", "x << y", "x >> y", "1 << (y & 15)", "x >> 2", "x & 0xFF"),
        *("x.to(torch.uint8)", "x.to(torch.int8) * 3", "x.to(torch.int16) + y", "x.int()", "x.long() << 33"),
    ],
    "logic": [
        *("x < y", "x <= y", "x > y", "x >= y", "x == y", "x != y", "x < 2.5", "x.bool()", "~(x < y)"),
        *("torch.logical_and(x, y)", "x.logical_or(y < 0)", "x.logical_xor(y)", "torch.logical_not(x)"),
        *("(x < 0) ^ (y < 0)", "(x < 0) == (y < 0)", "(x < 0) < (y < 0)", "(x < 0) + (y < 0)"),
        *("(x < 0) * (y < 0)", "(x < 0) * 3", "(x < 0) & True", "torch.where(x < 0, y < 0, y > 3)"),
    ],
}

SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, 100.0, -100.0, torch.inf, -torch.inf, torch.nan]
# PyTorch leaves these to the processor, or answers differently from one device or tensor size to the next.
UNDEFINED_AT_INFINITY = ["x.long() + y", "x.int() * y"]


def function(source):
    return eval(f"lambda x, y: {source}", {"torch": torch, "F": torch.nn.functional})


def integer_pairs(dtype):
    """Every pair from small values of both signs, shifts around the width, and values near the limits."""
    values = [0, 1, -1, 2, -3, 7, -7, 31, 32, 63, 64, -100, 2**24 + 1, 2**31 - 1, 1 - 2**31, 2**40, -(2**62)]
    x = torch.tensor(values).to(dtype)
    return x, x[x != 0]
