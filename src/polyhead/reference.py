"""Attention as its formula in plain PyTorch: the specification, and the path for all that is not fused.

It works on a few queries at a time and recomputes them for the backward pass, so memory stays linear.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from polyhead import modes
from polyhead.graph.evaluate import evaluate
from polyhead.graph.program import Program

_CHUNK_SCORES = 2**22


def chunks(q: Tensor, k: Tensor) -> Iterator[slice]:
    """Ranges of queries whose scores are of a bounded size. There is at least one."""
    batch, heads, queries, _ = q.shape
    step = max(_CHUNK_SCORES // max(batch * heads * k.shape[2], 1), 1)
    return (slice(start, min(start + step, queries)) for start in range(0, max(queries, 1), step))


def indices(q: Tensor, k: Tensor, rows: slice | Tensor) -> dict[str, Tensor]:
    """The graph's index inputs for these queries, shaped to broadcast over their scores."""
    b, h, j = (torch.arange(size, device=q.device) for size in (*q.shape[:2], k.shape[2]))
    i = rows if isinstance(rows, Tensor) else torch.arange(rows.start, rows.stop, device=q.device)
    return {
        "b": b.view(-1, 1, 1, 1),
        "h": h.view(1, -1, 1, 1),
        "q": i.view(1, 1, -1, 1),
        "k": j.view(1, 1, 1, -1),
    }


def attend(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, differentiable to any order."""
    parts = list(chunks(q, k))
    k, v = widened(k), widened(v)

    def with_tensors(rows: slice, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return attend_rows(q, k, v, program._replace(tensors=tensors), rows)

    if len(parts) > 1 and modes.can_checkpoint():
        # As arguments, the program's tensors are checked for changes before they are used again.
        tensors = (q, k, v, *program.tensors)
        results = [checkpoint(with_tensors, rows, *tensors, use_reentrant=False) for rows in parts]
    else:
        results = [attend_rows(q, k, v, program, rows) for rows in parts]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, dim=2), torch.cat(lses, dim=2)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def attend_rows(q: Tensor, k: Tensor, v: Tensor, program: Program, rows: slice) -> tuple[Tensor, Tensor]:
    """`attend` for one range of queries."""
    with modes.without_autocast(q):
        weights, lse, used = softmax(widened(q[:, :, rows]), widened(k), program, indices(q, k, rows))
        out = grouped(weights, k.shape[1]) @ widened(v if used is None else v.where(used, 0))
    out = out.view(*weights.shape[:3], v.shape[3]).masked_fill(lse.unsqueeze(-1) == -math.inf, 0)
    return out.to(q.dtype), lse


def grouped(x: Tensor, kv_heads: int) -> Tensor:
    """(batch, heads, queries, n) with each group's heads as the rows of one, so K and V need no repeats."""
    batch, heads, queries, n = x.shape
    return x.reshape(batch, kv_heads, heads // max(kv_heads, 1) * queries, n)


def weighted(weights: Tensor, v: Tensor) -> Tensor:
    """The product of given weights and v. A slot of v that has no weight may hold NaN."""
    by_group = grouped(weights, v.shape[1])
    v = v.where(v.isfinite() | by_group.ne(0).any(dim=2).unsqueeze(-1), 0)
    return (by_group @ v).view(*weights.shape[:3], v.shape[3])


def masked_scores(
    q: Tensor, k: Tensor, program: Program, at: dict[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The scores, -inf where they are hidden, and if there is a mask, which slots some query sees."""
    graph, shape = program.graph, (*q.shape[:3], k.shape[2])
    seen = used = None
    if graph.mask is not None and 0 not in shape:
        seen = evaluate(graph, graph.mask, program, at).expand(shape)
        used = grouped(seen, k.shape[1]).any(dim=2).unsqueeze(-1)
        q, k = q.where(seen.any(dim=-1, keepdim=True), 0), k.where(used, 0)
    scores = (grouped(q, k.shape[1]) @ k.mT).view(shape) * program.scale
    if graph.score is not None and 0 not in shape:
        scores = evaluate(graph, graph.score, program, {**at, "score": scores}, live=seen).expand(shape)
    return scores if seen is None else scores.where(seen, -math.inf), used


def dropped(weights: Tensor, program: Program, at: dict[str, Tensor]) -> Tensor:
    """The weights after any dropout."""
    graph = program.graph
    if graph.keep is None or 0 in weights.shape:
        return weights
    return weights * (evaluate(graph, graph.keep, program, at).to(weights.dtype) * program.keep_scale)


def softmax(
    q: Tensor, k: Tensor, program: Program, at: dict[str, Tensor], dropout: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The weights, the log-sum-exp and, if there is a mask, which slots of K and V some query sees."""
    scores, used = masked_scores(q, k, program, at)
    shape = scores.shape
    peak = scores.detach().amax(-1, keepdim=True) if shape[3] else scores.new_full((*shape[:3], 1), -math.inf)
    blind = peak == -math.inf
    weights = (scores - peak.masked_fill(blind, 0)).exp()
    total = weights.sum(dim=-1, keepdim=True).masked_fill(blind, 1)
    weights, lse = weights / total, (peak + total.log()).squeeze(-1)
    return dropped(weights, program, at) if dropout else weights, lse, used
