"""What a call across ranks does with its arguments before anything is sent."""

import contextlib
import ctypes
import itertools
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead import dispatch, modes, validate, watch
from polyhead.cache.stored import Stored
from polyhead.distributed.gradients import shared
from polyhead.distributed.moving import moved
from polyhead.distributed.ranks import Notes, Ranks
from polyhead.graph.evaluate import evaluate
from polyhead.graph.program import Program
from polyhead.shape import Shape
from polyhead.trace import trace

_MOST_COMPARED = 2**20  # Elements of one tensor.


class Options(NamedTuple):
    """Those of `attention`, as for the whole call."""

    mask: Any
    bias: Tensor | None
    score_mod: Any
    scale: float | None
    dropout: float
    q_offset: Any
    sinks: Tensor | None = None
    sharing: Ranks | None = None  # The ranks that share the heads out, in order, if q has only some.
    told: Notes | None = None  # What those ranks compare.

    def traced(self, q: Tensor, shape: Shape, notes: Notes | None = None) -> Program:
        """The program for this rank's heads. `shape` counts those, and the tokens of all ranks.

        The options go into `notes`, those of the ranks that hold the other keys.
        """
        if watch.watchers:
            raise RuntimeError("inspection cannot see attention that spans ranks: inspect the whole model")
        if self.sinks is not None:
            validate.sinks(self.sinks, shape, q.device)
        ranks, heads = self.sharing, shape.heads
        program = trace(q, shape if ranks is None else shape._replace(heads=heads * ranks.size), *self[:6])
        if _learns_unseen(q, shape, program):
            raise RuntimeError(
                "score_mod cannot be fused and captures a tensor that needs a gradient, which it cannot get "
                "across ranks: use only operations that fuse, or detach the tensor"
            )
        facts = {
            "scale": str(program.scale),
            "dropout": str(float(self.dropout)),
            "sinks": "none" if self.sinks is None else "given",
            "mask, bias, score_mod or q_offset": _checksum(program),
        }
        for each in filter(None, (notes, self.told)):
            each.same |= facts
        if ranks is None:
            return program
        program = program._replace(tensors=[shared(x, ranks) for x in program.tensors])
        return moved(program, {"h": range(ranks.rank * heads, (ranks.rank + 1) * heads)})[0]


def _checksum(program: Program) -> str:
    """Of all but the values that would be slow to read, and dropout's seed, which may be a rank's own."""
    graph = program.graph
    nodes = [graph.nodes[at] for at in graph.needed(graph.mask, graph.score)]
    facts: list[Any] = [program.text, list(program.integers), list(program.reals)]
    for x in (program.tensors[node.value[0]] for node in nodes if node.op == "load"):
        facts.append(x.shape)
        small = not x.is_floating_point() and x.numel() <= _MOST_COMPARED
        if small and modes.readable(x) and modes.in_memory([x]):
            dense = x.contiguous()
            facts.append(zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes)))
    return f"checksum {zlib.crc32(repr(facts).encode()):x}"


def _learns_unseen(q: Tensor, shape: Shape, program: Program) -> bool:
    """Whether a score function that could not be traced reads a tensor that needs a gradient."""
    graph = program.graph
    if not (program.functions and torch.is_grad_enabled()) or graph.score is None or 0 in shape:
        return False
    detached = program._replace(tensors=[x.detach() for x in program.tensors])
    score = q.new_zeros(1, dtype=torch.promote_types(q.dtype, torch.float32))
    for corner in itertools.product([0], [0], [0, shape.queries - 1], [0, shape.keys - 1]):
        at = dict(zip("bhqk", torch.tensor(corner, device=q.device).split(1), strict=True))
        # It need not work where the mask hides the score.
        with contextlib.suppress(IndexError, ZeroDivisionError, RuntimeError):
            return evaluate(graph, graph.score, detached, {**at, "score": score}).requires_grad
    return False


def local(name: str, x: Any) -> Any:
    """`x`, which must be this rank's own tensor, as autocast would hand it on."""
    if hasattr(x, "device_mesh"):
        raise TypeError(f"{name} is a DTensor, expected a plain tensor; see `shard`")
    if isinstance(x, Stored):
        raise TypeError(f"{name} comes from a cache, expected a tensor; see `spread_attention`")
    return modes.autocast(x)


def warn_of_fallback(q: Tensor, v: Any, program: Program) -> None:
    if refusal := dispatch.refusal(q, v, program):
        refusal.warn(stacklevel=5)
