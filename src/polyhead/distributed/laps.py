"""The forward and backward passes round the ring.

K/V heads take their laps a few at a time, so that messages and float32 sums stay small beside the inputs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import dispatch
from polyhead.distributed import formula, fused
from polyhead.distributed.moving import Index, moved, unmasked
from polyhead.distributed.partial import Partial
from polyhead.distributed.ranks import Ranks, Transfer
from polyhead.distributed.schedule import Block, Schedule, Step
from polyhead.distributed.zigzag import within
from polyhead.graph.program import Program
from polyhead.shape import Shape

MOST_LAPS = 8
LEAST_SCORES = {"cpu": 2**24, "other": 2**31}  # In a step of a lap: enough to outweigh starting its messages.


def cut_heads(held: Shape, kv_heads: int, device: torch.device) -> list[range]:
    """The K/V heads of each lap, for ranks that hold about so many queries and keys."""
    worth = math.prod(held) // LEAST_SCORES.get(device.type, LEAST_SCORES["other"])
    count = max(min(worth, MOST_LAPS, kv_heads), 1)
    return [range(*x) for x in itertools.pairwise(kv_heads * at // count for at in range(count + 1))]


class _Sum:
    """A gradient in the making, in float32 at least. Its first term is taken over, if it covers all rows."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._dtype = like, torch.promote_types(like.dtype, torch.float32)
        self._total: Tensor | None = None

    def total(self) -> Tensor:
        if self._total is None:
            self._total = self._like.new_zeros(self._like.shape, dtype=self._dtype)
        return self._total

    def add(self, x: Tensor, rows: slice = slice(None)) -> None:
        if self._total is None and x.shape == self._like.shape:
            self._total = x.to(self._dtype)
        else:
            self.total()[:, :, rows].add_(x)


class Lap:
    """The work of one rank on some K/V heads and their query heads.

    A rank's K and V, their gradients and each message are four pieces: K and V of each chunk in turn.
    """

    def __init__(
        self, ranks: Ranks, schedule: Schedule, kv_heads: range, inputs: Sequence[Tensor], program: Program
    ) -> None:
        q, k, v = inputs
        group = q.shape[1] // max(k.shape[1], 1)
        self.ranks, self.schedule, self.program = ranks, schedule, program
        self.heads = range(kv_heads.start * group, kv_heads.stop * group)
        self.rows, self.columns = _places(self.heads, schedule.queries), _places(kv_heads, schedule.keys)
        self.queries = [q[rows] for rows in self.rows]
        self.pieces = [x[columns] for columns in self.columns for x in (k, v)]
        some = self._room([1, 1], v.dtype)[1]  # Other ranks may have keys where this one has none.
        self.ways: list[Any] = [
            fused
            if dispatch.refusal(x, some, program) is None and fused.takes_statistics(x, some)
            else formula
            for x in self.queries
        ]

    def _room(self, keys: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """For a message with so many keys of each chunk."""
        return [
            x.new_empty((*x.shape[:2], keys[at // 2], x.shape[3]), dtype=dtype)
            for at, x in enumerate(self.pieces)
        ]

    def _fetch(self, step: Step) -> Transfer:
        sent = [x[:, :, step.sent[at // 2]] for at, x in enumerate(self.pieces)]
        return self.ranks.swap(sent, step.target, self._room(step.received, sent[0].dtype), step.source)

    def _visits(self, first: int) -> Iterator[tuple[Step | None, list[Tensor], list[Block]]]:
        """Each step's pieces, while those of the next are on their way. So many of the rank's own blocks
        come first, to cover the first message, and the others last."""
        steps, own = self.schedule.steps, self.schedule.own
        transfers = map(self._fetch, steps)
        coming = next(transfers, None)
        yield None, self.pieces, own[:first]
        for step in steps:
            assert coming is not None
            pieces, coming = coming.wait(), next(transfers, None)
            yield step, pieces, step.blocks
        yield None, self.pieces, own[first:]

    def _call(self, block: Block, pieces: list[Tensor]) -> tuple[list[Tensor], Program, list[Index]]:
        place = {"h": self.heads, "q": self.schedule.queries[block.chunk], "k": block.keys}
        program, parts = moved(unmasked(self.program) if block.full else self.program, place)
        pair = [x[:, :, block.held] for x in pieces[2 * block.piece : 2 * block.piece + 2]]
        return [self.queries[block.chunk], *pair], program, parts

    def forward(self, out: Tensor, lse: Tensor, errors: list[Exception], keep: bool) -> list[Tensor]:
        """Fills these heads of `out` and `lse`, and with `keep` gives each chunk's statistics. After an error
        it stops computing, but still sends what the other ranks wait for."""
        merged: dict[int, Partial] = {}
        for _, pieces, blocks in self._visits(len(self.schedule.own)):
            try:
                for block in () if errors else blocks:
                    inputs, program, _ = self._call(block, pieces)
                    part = self.ways[block.chunk].forward(*inputs, program)
                    merged[block.chunk] = merged[block.chunk].merge_(part) if block.chunk in merged else part
            except Exception as error:
                errors.append(error)
        stats = []
        for chunk, (rows, way) in enumerate(zip(self.rows, self.ways, strict=True)):
            whole = merged.pop(chunk, None) or Partial.empty(self.queries[chunk], out.shape[3])
            out[rows], lse[rows] = whole.out, whole.lse
            stats += [way.statistics(whole, out[rows], self.program)] if keep else []
        return stats

    def backward(
        self,
        given: tuple[Tensor, Tensor | None],
        out: Tensor,
        stats: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        captured: dict[int, Tensor],
    ) -> None:
        """Fills these heads of the gradients of q, k and v that are wanted, and adds to those in `captured`.
        The gradients of a step's K and V go back to their rank during the next step."""
        of_queries, of_own = list(map(_Sum, self.queries)), list(map(_Sum, self.pieces))
        slots = [] if self.program.graph.score is None else list(captured)
        returning: list[tuple[Step, Transfer]] = []

        for step, pieces, blocks in self._visits(len(self.schedule.own) // 2):
            of_pieces = of_own if step is None else list(map(_Sum, pieces))
            for block in blocks:
                (inputs, program, parts), chunk = self._call(block, pieces), block.chunk
                rows, way = self.rows[chunk], self.ways[chunk]
                cotangents = given[0][rows], None if given[1] is None else given[1][rows]
                found = way.backward(cotangents, inputs, out[rows], stats[chunk], program, slots)
                of_queries[chunk].add(found[0])
                for at, x in enumerate(found[1:3], 2 * block.piece):
                    of_pieces[at].add(x, block.held)
                for slot, x in zip(slots, found[3:], strict=True):
                    captured[slot][parts[slot]].add_(x)
            if returning:
                before, transfer = returning.pop()
                for at, x in enumerate(transfer.wait()):
                    of_own[at].add(x, before.sent[at // 2])
            if step is not None and (grads[1] is not None or grads[2] is not None):
                sent = [x.total() for x in of_pieces]
                room = self._room([part.stop - part.start for part in step.sent], sent[0].dtype)
                returning.append((step, self.ranks.swap(sent, step.source, room, step.target)))

        sides = (self.rows, of_queries), (self.columns, of_own[::2]), (self.columns, of_own[1::2])
        for grad, (places, sums) in zip(grads, sides, strict=True):
            for place, x in zip(places, sums, strict=True):
                if grad is not None:
                    grad[place] = x.total()


def _places(heads: range, chunks: list[range]) -> list[Index]:
    """Where each of a rank's chunks lies in its tensor, for these heads."""
    return [(slice(None), slice(heads.start, heads.stop), within(chunks, chunk)) for chunk in chunks]
