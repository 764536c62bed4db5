"""Attention over a `SpreadCache`: each rank attends to the keys that it holds, and all merge the results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import dispatch, masks, modes
from polyhead.cache.checks import stored_shape
from polyhead.distributed import formula, fused
from polyhead.distributed.cache import Spread
from polyhead.distributed.moving import moved
from polyhead.distributed.options import Options, local, warn_of_fallback
from polyhead.distributed.partial import Partial
from polyhead.distributed.ranks import Notes
from polyhead.functional import with_sinks
from polyhead.masks import MaskLike
from polyhead.scores import ScoreLike


def spread_attention(
    q: Tensor,
    k: Spread,
    v: Spread,
    *,
    mask: "MaskLike | None" = None,
    bias: Tensor | None = None,
    score_mod: "ScoreLike | None" = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    q_offset: int | Tensor | Sequence[int] | None = None,
) -> Tensor:
    """`attention` on the pair that a `SpreadCache` gives. All its ranks pass the same arguments, and get the
    same bits. No gradient flows."""
    return on_spread(q, k, v, Options(mask, bias, score_mod, scale, dropout, q_offset, sinks))


@modes.uncompiled
def on_spread(q: Tensor, k: Any, v: Any, options: Options) -> Tensor:
    if not isinstance(k, Spread) or not isinstance(v, Spread):
        found = f"{type(k).__name__} and {type(v).__name__}"
        raise TypeError(f"k and v are of type {found}, expected the pair that a SpreadCache gives")
    with k.ranks.agreement() as notes:
        q = local("q", q)
        own = _own_part(q, k, v, options, notes)
        notes.tensor("the result", own.out)

    by_row = torch.stack([own.peak, own.total], dim=-1).view(own.out.dtype)  # So that one message has all.
    out, by_row = k.ranks.stacked(torch.cat([own.out, by_row], dim=-1)).tensor_split(
        [own.out.shape[3]], dim=-1
    )
    whole = Partial(
        out, *by_row.clone(memory_format=torch.contiguous_format).view(torch.float64).unbind(-1)
    ).merged()
    out = whole.out if options.sinks is None else with_sinks(whole.out, whole.lse, options.sinks)[0]
    return out.to(q.dtype)


def _own_part(q: Tensor, k: Spread, v: Spread, options: Options, notes: Notes) -> Partial:
    shape = stored_shape(q, k.own, v.own)._replace(keys=max(k.ends, default=0))
    notes.tensor("q", q)
    notes.digest("the cache's lengths", k.lengths)
    if options.q_offset is None:
        firsts = [end - shape.queries for end in k.ends]
        options = options._replace(q_offset=firsts if len(set(firsts)) > 1 else max(firsts, default=0))
    if len(set(k.lengths)) > 1:  # A shorter sequence's unused slots lie at positions past its end.
        options = options._replace(mask=masks.both(masks.padding(k.lengths), options.mask))
    program = options.traced(q, shape, notes)
    if torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, options.sinks, *program.tensors)
    ):
        raise RuntimeError("no gradient flows through a SpreadCache: decode under torch.no_grad(), or detach")
    warn_of_fallback(q, v.own, program)

    page, rank, ranks = k.deal
    program, _ = moved(program, {"k": range(rank * page, shape.keys)}, (page, ranks * page))
    if dispatch.refusal(q, v.own, program) is None and modes.eager(q, *program.tensors):  # type: ignore[arg-type]
        return fused.forward(q, k.own, v.own, program)
    if not (q.numel() and v.own.numel()):
        return Partial.empty(q, v.own.shape[3])
    return formula.forward(q, k.own.dense(), v.own.dense(), program)
