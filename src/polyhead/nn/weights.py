"""Attention weights written out in full, for callers that ask for all of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CHUNK_SCORES = 2**20  # On a CPU, this many stay in the cache between the product, softmax and mean.
_FEWEST_QUERIES = 64


def weights(q: Tensor, k: Tensor, seen: Tensor | None, bias: Tensor | None) -> Tensor:
    """Each head's softmax, (batch, heads, queries, keys). A query that sees no key gets zeros."""
    rows, columns = q.flatten(0, 1), k.contiguous().flatten(0, 1).mT  # A strided k is several times slower.
    scores = torch.baddbmm(q.new_zeros(()), rows, columns, beta=0, alpha=q.shape[3] ** -0.5)
    scores = scores.view(*q.shape[:3], k.shape[2])
    if seen is None and bias is None:
        return scores.softmax(dim=-1)
    offsets = scores.new_zeros(()) if bias is None else bias
    offsets = offsets if seen is None else offsets.where(seen, -math.inf)
    blind = (offsets == -math.inf).all(dim=-1, keepdim=True)
    return (scores + offsets.masked_fill(blind, 0)).softmax(dim=-1).to(scores.dtype) * blind.logical_not()


def shielded(x: Tensor, seen: Tensor | None) -> Tensor:
    """K or V with zeros in the slots that no query sees, whose NaN would otherwise spread."""
    return x if seen is None else x.where(seen.any(dim=2).unsqueeze(-1), 0)


def mean_weights(q: Tensor, k: Tensor, seen: Tensor | None, bias: Tensor | None) -> Tensor:
    """The mean of `weights` over the heads, (batch, queries, keys), from a few queries at a time."""
    batch, heads, queries, _ = q.shape
    step = max(_CHUNK_SCORES // max(batch * heads * k.shape[2], 1), _FEWEST_QUERIES)
    if torch.compiler.is_compiling() or not q.is_cpu or step >= queries:
        return (
            weights(q, k, seen, bias).sum(dim=1).div_(heads)
        )  # `mean` would widen a copy of 16-bit weights.

    def by_chunk(x: Tensor | None) -> Sequence[Any]:
        return [x] * -(-queries // step) if x is None or x.shape[2] == 1 else x.split(step, dim=2)

    k, chunks = k.contiguous(), zip(by_chunk(q), by_chunk(seen), by_chunk(bias), strict=True)
    return torch.cat([mean_weights(part, k, *rules) for part, *rules in chunks], dim=1)
