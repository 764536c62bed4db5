"""A case's mask and score function, both as a FlexAttention user writes them and as built-ins."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from polyhead import masks, scores
from polyhead.bench.case import Case

SOFTCAP = 50.0  # Gemma 2's.
_DOCUMENT_LENGTHS = (700, 150, 1200, 90, 420, 1000, 260, 276)  # Relative: they are scaled to the keys.
_DILATION, _GLOBAL_TOKENS, _BLOCK, _NEIGHBOURS = 2, 4, 64, 7


class Rules(NamedTuple):
    """The `mask` and `score_mod` arguments of a call."""

    mask: Any = None
    score_mod: Callable[..., Any] | None = None


def plain(case: Case) -> Rules:
    """Ordinary functions of row and column indices."""
    return _both(case)[0]


def built_in(case: Case) -> Rules:
    """The same rules from `polyhead.masks` and `polyhead.scores`."""
    return _both(case)[1]


def _both(case: Case) -> tuple[Rules, Rules]:
    past, window, reach = case.keys - case.queries, case.window or 0, case.keys // 8 + 1
    generator = torch.Generator().manual_seed(0)

    def at(q: Any) -> Any:
        return q + past if past else q

    def causal(b: Any, h: Any, q: Any, k: Any) -> Any:
        return at(q) >= k

    def pair(function: Callable[..., Any], mask: Any) -> tuple[Rules, Rules]:
        return Rules(function), Rules(mask)

    match case.variant:
        case "window":
            return pair(
                lambda b, h, q, k: (at(q) >= k) & (at(q) - k < window), masks.causal() & masks.window(window)
            )
        case "documents":
            ends = torch.tensor(_DOCUMENT_LENGTHS).cumsum(0) * case.keys // sum(_DOCUMENT_LENGTHS)
            ids = torch.bucketize(torch.arange(case.keys), ends, right=True)
            return pair(
                lambda b, h, q, k: (at(q) >= k) & (ids[at(q)] == ids[k]),
                masks.causal() & masks.documents(ids),
            )
        case "alibi":
            slopes = torch.exp2(-8 * torch.arange(1, case.heads + 1) / case.heads)
            return (
                Rules(causal, lambda score, b, h, q, k: score + slopes[h] * (k - at(q))),
                Rules(masks.causal(), scores.alibi(slopes)),
            )
        case "softcap":
            return (
                Rules(causal, lambda score, b, h, q, k: SOFTCAP * torch.tanh(score / SOFTCAP)),
                Rules(masks.causal(), scores.softcap(SOFTCAP)),
            )
        case "padding":
            lengths = case.keys - torch.randint(case.keys // 2 + 1, (case.batch,), generator=generator)
            return pair(lambda b, h, q, k: k < lengths[b], masks.padding(lengths))
        case "prefix":
            return pair(lambda b, h, q, k: (at(q) >= k) | (k < reach), masks.prefix(reach))
        case "dilated":
            return pair(
                lambda b, h, q, k: ((at(q) - k).abs() < reach * _DILATION) & ((at(q) - k) % _DILATION == 0),
                masks.dilated(reach, _DILATION),
            )
        case "global":
            return pair(
                lambda b, h, q, k: ((at(q) - k).abs() < reach) | (at(q).minimum(k) < _GLOBAL_TOKENS),
                masks.window(reach) | masks.global_tokens(_GLOBAL_TOKENS),
            )
        case "blocks":
            count = -(-case.keys // _BLOCK)
            layout = (torch.rand(count, count, generator=generator) < 0.25).fill_diagonal_(True)
            return pair(lambda b, h, q, k: layout[at(q) // _BLOCK, k // _BLOCK], masks.blocks(layout, _BLOCK))
        case "neighborhood":
            return pair(*_neighborhood(case.keys, at))
        case "scattered":
            seen = torch.randint(2, (case.queries, case.keys), dtype=torch.bool, generator=generator)
            seen[:, -1] = True
            return pair(lambda b, h, q, k: seen[q, k], seen)
    return pair(causal, masks.causal()) if case.causal and case.queries > 1 else (Rules(), Rules())


def _neighborhood(keys: int, at: Callable[[Any], Any]) -> tuple[Callable[..., Any], masks.Mask]:
    """On the squarest grid that holds the keys."""
    height = max(n for n in range(1, math.isqrt(keys) + 1) if keys % n == 0)
    width = keys // height
    tall, wide = min(height, _NEIGHBOURS), min(width, _NEIGHBOURS)

    def near(b: Any, h: Any, q: Any, k: Any) -> Any:
        down = k // width - (at(q) // width - tall // 2).clamp(0, height - tall)
        along = k % width - (at(q) % width - wide // 2).clamp(0, width - wide)
        return (down >= 0) & (down < tall) & (along >= 0) & (along < wide)

    return near, masks.neighborhood((height, width), (tall, wide))
