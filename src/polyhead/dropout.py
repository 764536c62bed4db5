"""Dropout as a counter-based hash on the graph, so that every back end and pass drops the same weights."""

import torch

from polyhead.graph.expr import Expr
from polyhead.site import Site

# Each round folds the high bits down, then multiplies by an odd constant (those of MurmurHash3).
_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


def _mix(x: Expr) -> Expr:
    """A bijection of int32 in which every input bit reaches every high bit of the output."""
    for shift, factor in _ROUNDS:
        by, low, odd = (x.tape.const(n, torch.int32) for n in (shift, 2 ** (32 - shift) - 1, factor))
        x = (x ^ ((x >> by) & low)) * odd
    return x


def keep(site: Site, probability: float) -> Expr:
    """Whether the weight at `site` stays. The seed is drawn from PyTorch's generator for the device."""
    tape = site.k.tape
    seed = torch.randint(-(2**31), 2**31, (3,), dtype=torch.int32, device=tape.device)
    first, second, column = (tape.load(seed, [tape.const(i, torch.int64)]) for i in range(3))
    for index in (site.b, site.h, site.row):  # Two words a row, so that no two rows share their draws.
        first = _mix(first + index.cast(torch.int32))
        second = _mix(second ^ first)
    draw = _mix((_mix(column + site.k.cast(torch.int32)) ^ first) + second)
    return draw >= min(int(probability * 2**32), 2**32 - 1) - 2**31
