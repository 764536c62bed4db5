"""Attention with its weights written out in full, for callers that ask for all of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polyhead import modes
from polyhead.functional import attention, prepare
from polyhead.nn.shielding import shielded
from polyhead.watch import Arguments, report, watchers

_CHUNK_SCORES = 2**21  # On a CPU, this many stay in the cache from the first product to the mean.
_FEWEST_QUERIES = 64


def attention_with_weights(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, bias: Tensor | None, dropout: float, average: bool
) -> tuple[Tensor, Tensor]:
    """The output, and each head's weights after dropout or, with `average`, their mean over the heads.

    With the weights at hand, the output is one more product. But the fused backward pass is much the quicker,
    so the output comes from `attention` if it needs a gradient and has no dropout to share with the weights.
    """
    fused = not dropout and torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if fused:
        return _written_out(
            q, k, None, seen, bias, dropout, average, attention(q, k, v, mask=seen, bias=bias)
        )
    out, weights = _written_out(q, k, _shielded(v, seen), seen, bias, dropout, average, None)
    return report(Arguments(*prepare(q, k, v, seen, bias), None, None), out) if watchers else out, weights


def _written_out(
    q: Tensor,
    k: Tensor,
    values: Tensor | None,
    seen: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    average: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, from `values` unless it is given, and the weights."""
    k = _shielded(k, seen)

    def of_queries(q: Tensor, seen: Tensor | None, bias: Tensor | None) -> tuple[Any, Tensor]:
        weights = _softmax(q, k, seen, bias)
        weights = F.dropout(weights, dropout) if dropout else weights
        out = None if values is None else weights @ values
        return out, weights.sum(dim=1).div_(q.shape[1]) if average else weights  # `mean` would widen a copy.

    batch, heads, queries, _ = q.shape
    step = max(_CHUNK_SCORES // max(batch * heads * k.shape[2], 1), _FEWEST_QUERIES)
    if torch.compiler.is_compiling() or dropout or not average or not q.is_cpu or step >= queries:
        product, weights = of_queries(q, seen, bias)
        return product if out is None else out, weights

    def chunks(x: Tensor | None) -> Sequence[Any]:
        return [x] * -(-queries // step) if x is None or x.shape[2] == 1 else x.split(step, dim=2)

    results = map(of_queries, chunks(q), chunks(seen), chunks(bias))
    if torch.is_grad_enabled() or modes.transformed():
        products, means = zip(*results, strict=True)
        return torch.cat(products, dim=2) if out is None else out, torch.cat(means, dim=1)
    # Chunks that are kept for `cat` break up the heap, so that each next one faults in fresh pages.
    out, means = torch.empty_like(q), q.new_empty(batch, queries, k.shape[2])
    for at in range(0, queries, step):
        out[:, :, at : at + step], means[:, at : at + step] = next(results)
    return out, means


def _softmax(q: Tensor, k: Tensor, seen: Tensor | None, bias: Tensor | None) -> Tensor:
    """Each head's weights. A query that sees no key gets zeros."""
    rows, columns = q.flatten(0, 1), k.flatten(0, 1).mT
    scores = torch.baddbmm(q.new_zeros(()), rows, columns, beta=0, alpha=q.shape[3] ** -0.5)
    scores = scores.view(*q.shape[:3], k.shape[2])
    if seen is None and bias is None:
        return scores.softmax(dim=-1)
    offsets = scores.new_zeros(()) if bias is None else bias
    offsets = offsets if seen is None else offsets.where(seen, -math.inf)
    blind = (offsets == -math.inf).all(dim=-1, keepdim=True)
    return (scores + offsets.masked_fill(blind, 0)).softmax(dim=-1).to(scores.dtype) * blind.logical_not()


def _shielded(x: Tensor, seen: Tensor | None) -> Tensor:
    """Contiguous, as PyTorch's 16-bit products are several times slower on a projection's strides."""
    return shielded(x, seen).contiguous()
