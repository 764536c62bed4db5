"""The public functions, and the way of a call: validate, trace, choose a back end, run."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polyhead import autograd, dispatch, modes, reference, validate
from polyhead.cache.checks import stored_shape
from polyhead.cache.places import place
from polyhead.cache.stored import Keys, Stored
from polyhead.graph.program import Program
from polyhead.masks import MaskLike
from polyhead.scores import ScoreLike
from polyhead.strides import dense_rows, new_output
from polyhead.trace import trace
from polyhead.watch import Arguments, report, watchers

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def attention(
    q: Tensor,
    k: Keys,
    v: Keys,
    *,
    mask: "MaskLike | None" = None,
    bias: Tensor | None = None,
    score_mod: "ScoreLike | None" = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    q_offset: int | Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Exact attention, `softmax(mask(score_mod(scale * q @ k.mT) + bias)) @ v`, in linear memory.

    Args:
        q: (batch, heads, queries, dim).
        k: (batch, kv_heads, keys, dim). `kv_heads` divides `heads`: MHA, GQA and MQA are one call.
        v: (batch, kv_heads, keys, v_dim). k and v may also be the pair that a `KVCache` gives.
        mask: A mask from `polyhead.masks`, a boolean tensor that broadcasts to (batch, heads, queries,
            keys) or a function `(b, h, q_idx, kv_idx) -> bool`. True means "may attend".
        bias: A float tensor that broadcasts likewise.
        score_mod: One from `polyhead.scores`, or a function `(score, b, h, q_idx, kv_idx) -> score`.
        scale: By default `dim ** -0.5`.
        dropout: The probability of dropping a weight. It applies whenever it is above zero.
        sinks: (heads,): one more logit in each row's softmax, with no value.
        q_offset: The first query's position, one for all or one a batch row. Without it, built-in masks
            and scores line the last query up with the last key, and functions get plain row indices.

    Returns:
        (batch, heads, queries, v_dim). A query that sees no key gives zeros.
    """
    q, k, v, program = prepare(q, k, v, mask, bias, score_mod, scale, dropout, sinks, q_offset)
    out, lse = attend_traced(q, k, v, program, with_lse=sinks is not None)
    if sinks is not None:
        out = with_sinks(out, lse, sinks)[0]
    return report(Arguments(q, k, v, program, sinks, q_offset), out) if watchers else out


def attention_with_lse(
    q: Tensor,
    k: Keys,
    v: Keys,
    *,
    mask: "MaskLike | None" = None,
    bias: Tensor | None = None,
    score_mod: "ScoreLike | None" = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    q_offset: int | Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention`, and each row's log-sum-exp: (batch, heads, queries), float32 or float64.

    Both are differentiable. The log-sum-exp counts the sink, ignores dropout, and is -inf for a row that
    sees nothing.
    """
    q, k, v, program = prepare(q, k, v, mask, bias, score_mod, scale, dropout, sinks, q_offset)
    out, lse = attend_traced(q, k, v, program)
    if sinks is not None:
        out, lse = with_sinks(out, lse, sinks)
    return report(Arguments(q, k, v, program, sinks, q_offset), out) if watchers else out, lse


def prepare(
    q: Tensor,
    k: Keys,
    v: Keys,
    mask: "MaskLike | None" = None,
    bias: Tensor | None = None,
    score_mod: "ScoreLike | None" = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    q_offset: int | Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Any, Any, Program]:
    """The checked inputs and the traced program of a call."""
    if modes.any_autocast():
        q, k, v = modes.autocast(q), modes.autocast(k), modes.autocast(v)
    if isinstance(k, Stored) or isinstance(v, Stored):
        return q, k, v, _trace_stored(q, k, v, sinks, q_offset, mask, bias, score_mod, scale, dropout)
    q, k, v, shape = validate.inputs(q, k, v)
    if sinks is not None:
        validate.sinks(sinks, shape, q.device)
    return q, k, v, trace(q, shape, mask, bias, score_mod, scale, dropout, q_offset)


@modes.uncompiled
def _trace_stored(q: Tensor, k: Any, v: Any, sinks: Tensor | None, q_offset: Any, *options: Any) -> Program:
    shape = stored_shape(q, k, v)
    if sinks is not None:
        validate.sinks(sinks, shape, q.device)
    return trace(q, shape, *options, place(k.contents, shape, q_offset))  # type: ignore[call-arg]


def _just_a_kernel(*tensors: Tensor) -> bool:
    return modes.eager(*tensors) and not (torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors)))


@modes.uncompiled
def _attend_stored(q: Tensor, k: Any, v: Any, program: Program, with_lse: bool) -> tuple[Tensor, Any]:
    if dispatch.refusal(q, v, program) is None and _just_a_kernel(q, *program.tensors):
        return _launch(dense_rows(q), k, v, program, with_lse)
    return attend_traced(q, k.dense(), v.dense(), program)


def _launch(q: Tensor, k: Keys, v: Keys, program: Program, with_lse: bool) -> tuple[Tensor, Any]:
    out, lse = new_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32) if with_lse else None
    dispatch.backend(q).forward(q, k, v, program, out, lse, None)
    return out, lse


def attend_traced(q: Tensor, k: Any, v: Any, program: Program, with_lse: bool = True) -> tuple[Tensor, Any]:
    if isinstance(k, Stored):
        return _attend_stored(q, k, v, program, with_lse)
    refusal = dispatch.refusal(q, v, program)
    if refusal is not None:
        refusal.warn(stacklevel=3)
        return reference.attend(q, k, v, program)
    if _just_a_kernel(q, k, v, *program.tensors):
        return _launch(dense_rows(q), dense_rows(k), dense_rows(v), program, with_lse)
    return autograd.attend(q, k, v, program)


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink takes its share of each row's weight and adds no value, so it only rescales the row."""
    sink, blind = sinks.to(lse.dtype).unsqueeze(-1), lse == -math.inf
    seen = lse.masked_fill(blind, 0)
    share = F.logsigmoid(seen - sink).exp().unsqueeze(-1)  # Sigmoid's own derivative cancels near one.
    alone = sink.masked_fill(sink == -math.inf, -math.inf)  # No gradient where nothing at all is seen.
    return (out * share).to(out.dtype), torch.where(blind, alone, torch.logaddexp(seen, sink))
