"""Dropout as a counter-based hash on the graph, so that every back end and pass drops the same weights."""

import torch

from polyhead.graph.expr import Expr
from polyhead.site import Site

# Each round folds the high bits down, then multiplies by an odd constant (those of MurmurHash3).
_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


def draw_seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator for the device."""
    return torch.randint(-(2**31), 2**31, (3,), dtype=torch.int32, device=device)


def keep(site: Site, seed: torch.Tensor, probability: float) -> Expr:
    """Whether the weight at `site` stays."""
    tape = site.k.tape
    rounds = [
        [tape.const(n, torch.int32) for n in (shift, 2 ** (32 - shift) - 1, factor)]
        for shift, factor in _ROUNDS
    ]

    def word(op: str, *args: Expr) -> Expr:  # Operators would work out each dtype anew, on every call.
        return tape.emit(op, torch.int32, args)

    def mix(x: Expr) -> Expr:
        """A bijection of int32 in which every input bit reaches every high bit of the output."""
        for by, low, odd in rounds:
            x = word("mul", word("xor", x, word("and", word("shr", x, by), low)), odd)
        return x

    first, second, column = (tape.load(seed, [tape.const(i, torch.int64)]) for i in range(3))
    for index in (site.b, site.h, site.row):  # Two words a row, so that no two rows share their draws.
        first = mix(word("add", first, word("cast", index)))
        second = mix(word("xor", second, first))
    by_key = mix(word("add", column, word("cast", site.k)))
    draw = mix(word("add", word("xor", by_key, first), second))
    return draw.ge(min(int(probability * 2**32), 2**32 - 1) - 2**31)
