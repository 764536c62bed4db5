"""Ring attention (Liu et al., 2023): the checks that all ranks pass together, and the call's gradients."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import modes, validate
from polyhead.distributed.laps import Lap, cut_heads
from polyhead.distributed.options import Options, local, warn_of_fallback
from polyhead.distributed.ranks import Group, Ranks
from polyhead.distributed.schedule import schedule, wishes
from polyhead.distributed.sight import sight
from polyhead.distributed.zigzag import Zigzag
from polyhead.functional import with_sinks
from polyhead.graph.nodes import FALLIBLE
from polyhead.huge_pages import in_huge_pages
from polyhead.masks import MaskLike
from polyhead.scores import ScoreLike
from polyhead.strides import new_output


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    mask: "MaskLike | None" = None,
    bias: Tensor | None = None,
    score_mod: "ScoreLike | None" = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    q_offset: int | Tensor | Sequence[int] | None = None,
) -> Tensor:
    """`attention` on a sequence that `shard` has spread over the ranks of `group`.

    q, k, v and the result hold this rank's tokens. Every other argument is the same on all ranks, and means
    what it does in one call on the whole sequence. Each rank gets its own queries' share of the gradients of
    `bias`, `sinks` and captured tensors: sum them over the ranks, like those of any other parameter.

    Args:
        group: A process group or a mesh of one dimension. By default all processes.
    """
    return on_ring(Ranks(group), q, k, v, Options(mask, bias, score_mod, scale, dropout, q_offset, sinks))


@modes.uncompiled
def on_ring(ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    with ranks.agreement() as notes:
        q, k, v, shape = validate.inputs(local("q", q), local("k", k), local("v", v))
        for name, x in (("q", q), ("k", k), ("v", v)):
            notes.tensor(name, x, split=2)
        notes.own = shape.queries, shape.keys
    queries, keys = (Zigzag.of(*x) for x in zip("qk", zip(*notes.all, strict=True), strict=True))
    shape, own = shape._replace(queries=queries.length, keys=keys.length), queries.chunks(ranks.rank)

    with ranks.agreement() as notes:
        if max(shape[2:]) > validate.MAX_LENGTH:
            raise ValueError(
                f"q and k have lengths {shape[2:]} in all, expected at most {validate.MAX_LENGTH}"
            )
        program = options.traced(q, shape, notes)
        warn_of_fallback(q, v, program)
        seen = sight(program, shape, own, [x for rank in range(ranks.size) for x in keys.chunks(rank)])
        inputs = {"q": [q], "k": [k], "v": [v], "a bias or captured tensor": program.tensors}
        learned = [name for name, x in inputs.items() if any(y.requires_grad for y in x)]
        learned = learned if torch.is_grad_enabled() else []
        notes.same["what needs a gradient"] = ", ".join(learned) or "nothing"
        # A program may fail at positions that only one rank has.
        notes.own = wishes(seen), any(node.op in FALLIBLE for node in program.graph.nodes)
    wished, fallible = zip(*notes.all, strict=True)
    steps = schedule(ranks.rank, own, keys, seen, wished)
    heads = cut_heads(shape._replace(queries=queries.held(0), keys=keys.held(0)), k.shape[1], q.device)
    bare = program._replace(tensors=())

    def laps(q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> list[Lap]:
        return [Lap(ranks, steps, part, (q, k, v), bare._replace(tensors=tensors)) for part in heads]

    out, lse = _Ring.apply(ranks if any(fallible) else None, laps, bool(learned), q, k, v, *program.tensors)
    return out if options.sinks is None else with_sinks(out, lse, options.sinks)[0]


def _new_output(q: Tensor, v: Tensor) -> Tensor:
    return in_huge_pages(new_output(q, v)) if q.is_cpu else new_output(q, v)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, warned: Ranks | None, laps: Any, keep: bool, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The `warned` hear of an error here. All must wait for that, so there mostly are none."""
        q, _, v = inputs[:3]
        out, lse = (
            _new_output(q, v),
            q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32)),
        )
        errors: list[Exception] = []
        stats = [x for lap in laps(*inputs) for x in lap.forward(out, lse, errors, keep)]
        with contextlib.nullcontext() if warned is None else warned.agreement():
            if errors:
                raise errors[0]
        ctx.laps, ctx.inputs = laps, len(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, *inputs, *stats)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, *saved = ctx.saved_tensors
        inputs, stats, wanted = saved[: ctx.inputs], saved[ctx.inputs :], ctx.needs_input_grad[3:]
        given = torch.zeros_like(out) if grad_out is None else grad_out, grad_lse
        grads = [_new_output(x, x) if want else None for x, want in zip(inputs[:3], wanted, strict=False)]
        captured = {
            slot: x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
            for slot, x in enumerate(inputs[3:])
            if wanted[3 + slot]
        }
        for at, lap in enumerate(ctx.laps(*inputs)):
            lap.backward(given, out, stats[2 * at : 2 * at + 2], grads, captured)
        return None, None, None, *grads, *map(captured.get, range(len(inputs) - 3))
