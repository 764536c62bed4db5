"""Attention as its formula in plain PyTorch: the specification, and the path for all that is not fused.

It works on a few queries at a time and recomputes them for the backward pass, so memory stays linear.
"""

import contextlib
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


def indices(q: Tensor, k: Tensor, rows: slice) -> dict[str, Tensor]:
    """The graph's index inputs for these queries, shaped to broadcast over their scores."""
    ranges = {"b": (q.shape[0],), "h": (q.shape[1],), "q": (rows.start, rows.stop), "k": (k.shape[2],)}
    return {
        name: torch.arange(*bounds, device=q.device).view([-1 if dim == axis else 1 for dim in range(4)])
        for axis, (name, bounds) in enumerate(ranges.items())
    }


def attend(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, differentiable to any order."""
    parts = list(chunks(q, k))
    k, v = _widened(k), _widened(v)

    def with_tensors(rows: slice, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return attend_rows(q, k, v, program._replace(tensors=tensors), rows)

    if len(parts) > 1 and torch.is_grad_enabled() and not modes.transformed():
        # As arguments, the program's tensors are checked for changes before they are used again.
        tensors = (q, k, v, *program.tensors)
        results = [checkpoint(with_tensors, rows, *tensors, use_reentrant=False) for rows in parts]
    else:
        results = [attend_rows(q, k, v, program, rows) for rows in parts]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, dim=2), torch.cat(lses, dim=2)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def attend_rows(q: Tensor, k: Tensor, v: Tensor, program: Program, rows: slice) -> tuple[Tensor, Tensor]:
    """`attend` for one range of queries."""
    device = q.device.type
    with torch.autocast(device, enabled=False) if modes.autocasting(device) else contextlib.nullcontext():
        out, lse = _formula(_widened(q[:, :, rows]), _widened(k), _widened(v), program, indices(q, k, rows))
    return out.to(q.dtype), lse


def _formula(
    q: Tensor, k: Tensor, v: Tensor, program: Program, at: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    graph, shape = program.graph, (batch, heads, queries, keys)
    grouped = (batch, kv_heads, heads // max(kv_heads, 1) * queries)  # A group's heads as rows: no repeats.
    empty = 0 in shape

    seen = None
    if graph.mask is not None and not empty:
        seen = evaluate(graph, graph.mask, program, at).expand(shape)
        used = seen.reshape(*grouped, keys).any(dim=2).unsqueeze(-1)
        k, v = k.where(used, 0), v.where(used, 0)
        q = q.where(seen.any(dim=-1, keepdim=True), 0)

    scores = (q.reshape(*grouped, dim) @ k.mT).view(shape) * program.scale
    if graph.score is not None and not empty:
        scores = evaluate(graph, graph.score, program, {**at, "score": scores}, live=seen).expand(shape)
    if seen is not None:
        scores = scores.where(seen, -math.inf)

    peak = scores.detach().amax(dim=-1, keepdim=True) if keys else scores.new_full((*shape[:3], 1), -math.inf)
    blind = peak == -math.inf
    weights = (scores - peak.masked_fill(blind, 0)).exp()
    total = weights.sum(dim=-1, keepdim=True).masked_fill(blind, 1)
    weights, lse = weights / total, (peak + total.log()).squeeze(-1)
    if graph.keep is not None and not empty:
        weights = weights * (evaluate(graph, graph.keep, program, at).to(weights.dtype) * program.keep_scale)
    out = (weights.reshape(*grouped, keys) @ v).view(*shape[:3], v_dim)
    return out.masked_fill(blind, 0), lse
