"""Says how a call would run, without running it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polyhead import dispatch, reference
from polyhead.functional import prepare
from polyhead.graph.evaluate import evaluate
from polyhead.graph.program import Program


@dataclass(frozen=True)
class Explanation:
    """The back end of a call and its tiles, counted over all batch rows and heads."""

    backend: str
    reason: str
    tile: tuple[int, int]  # Queries and keys.
    full: int
    partial: int
    empty: int

    @property
    def skipped(self) -> float:
        """The share of tiles that cost no arithmetic."""
        return self.empty / max(self.full + self.partial + self.empty, 1)

    def __str__(self) -> str:
        return (
            f"{self.backend}: {self.reason}\n"
            f"tiles of {self.tile[0]} x {self.tile[1]}: {self.full} full, {self.partial} partial, "
            f"{self.empty} skipped ({self.skipped:.0%})"
        )


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Which back end `attention(q, k, v, **options)` runs on, why, and how many tiles it skips.

    It counts by visiting every element of the mask, which a call does not, so it takes quadratic time.
    """
    devices = [q.device] if isinstance(q, Tensor) and q.is_cuda else []
    with torch.random.fork_rng(devices):  # Tracing dropout draws a seed.
        q, k, v, program = prepare(q, k, v, **options)
    if refusal := dispatch.refusal(q, v, program):
        parts = list(reference.chunks(q, k))
        tile, count = (parts[0].stop, k.shape[2]), q.shape[0] * q.shape[1] * len(parts)
        masked = program.graph.mask is not None
        return Explanation(
            "reference", refusal.reason, tile, 0 if masked else count, count if masked else 0, 0
        )
    name, reason, tile = dispatch.backend(q).describe(q, k, v, program)
    return Explanation(name, reason, tile, *_count_tiles(q, k, program, *tile))


def _count_tiles(q: Tensor, k: Tensor, program: Program, height: int, width: int) -> tuple[int, int, int]:
    (batch, heads, queries, _), keys, graph = q.shape, k.shape[2], program.graph
    total = batch * heads * -(-queries // height) * -(-keys // width)
    if graph.mask is None:
        return total, 0, 0

    def tiles_with_any(flags: Tensor) -> int:
        padded = F.pad(flags.expand(-1, -1, -1, keys).any(dim=2), (0, -keys % width))
        return int(padded.unflatten(-1, (-1, width)).any(dim=-1).expand(batch, heads, -1).sum())

    shown = hidden = 0
    for start in range(0, queries, height):
        at = reference.indices(q, k, slice(start, min(start + height, queries)))
        seen = evaluate(graph, graph.mask, program, at)
        seen = seen.view((1,) * (4 - seen.dim()) + seen.shape)
        shown, hidden = shown + tiles_with_any(seen), hidden + tiles_with_any(~seen)
    return total - hidden, shown + hidden - total, total - shown
