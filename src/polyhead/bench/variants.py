"""A case's mask and score function, both as a FlexAttention user writes them and as built-ins."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from polyhead import masks, scores
from polyhead.bench.case import Case

SOFTCAP = 50.0  # Gemma 2's.
_DOCUMENT_LENGTHS = (700, 150, 1200, 90, 420, 1000, 260, 276)  # Relative: they are scaled to the keys.


class Rules(NamedTuple):
    """The `mask` and `score_mod` arguments of a call."""

    mask: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None


def plain(case: Case) -> Rules:
    """Ordinary functions of row and column indices."""
    past, window = case.keys - case.queries, case.window

    def position(q: Any) -> Any:
        return q + past if past else q

    def causal(b: Any, h: Any, q: Any, k: Any) -> Any:
        return position(q) >= k

    match case.variant:
        case "window":
            return Rules(lambda b, h, q, k: (position(q) >= k) & (position(q) - k < window))
        case "documents":
            ids = _document_ids(case)
            return Rules(lambda b, h, q, k: (position(q) >= k) & (ids[position(q)] == ids[k]))
        case "alibi":
            slopes = _slopes(case)
            return Rules(causal, lambda score, b, h, q, k: score + slopes[h] * (k - position(q)))
        case "softcap":
            return Rules(causal, lambda score, b, h, q, k: SOFTCAP * torch.tanh(score / SOFTCAP))
    return Rules(causal if case.causal and case.queries > 1 else None)


def built_in(case: Case) -> Rules:
    """The same rules from `polyhead.masks` and `polyhead.scores`."""
    causal = masks.causal()
    if case.window:
        return Rules(causal & masks.window(case.window))
    match case.variant:
        case "documents":
            return Rules(causal & masks.documents(_document_ids(case)))
        case "alibi":
            return Rules(causal, scores.alibi(_slopes(case)))
        case "softcap":
            return Rules(causal, scores.softcap(SOFTCAP))
    return Rules(causal if case.causal else None)


def _document_ids(case: Case) -> torch.Tensor:
    ends = torch.tensor(_DOCUMENT_LENGTHS).cumsum(0) * case.keys // sum(_DOCUMENT_LENGTHS)
    return torch.bucketize(torch.arange(case.keys), ends, right=True)


def _slopes(case: Case) -> torch.Tensor:
    return torch.exp2(-8 * torch.arange(1, case.heads + 1) / case.heads)
