"""Turns a call's mask, score function, bias and dropout into one program."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead import dropout, validate
from polyhead.cache.places import Places, locate
from polyhead.graph.expr import Tape
from polyhead.graph.indexing import TupleIndexing
from polyhead.graph.plain import PLAIN
from polyhead.graph.program import Program
from polyhead.masks import Mask, MaskLike, as_mask
from polyhead.scores import Score, ScoreLike, as_score
from polyhead.shape import Shape
from polyhead.site import Site
from polyhead.strides import unexpanded

_SCALES = (2.0**-100, 2.0**100)  # Kernels fold these into their exponential. Any other needs a score.


class _Record(NamedTuple):
    text: str
    tensors: list[Tensor]  # A cache's table is first. Without dropout, a tensor mask and a bias are last.
    integers: list[Any]  # Those after the two offsets.
    reals: list[float]
    functions: list[Any]


@functools.lru_cache(maxsize=256)
def _shared_traces(name: str) -> dict[Any, _Record]:
    """Those of the masks with this name or, with none, of calls that have only tensors for mask and bias."""
    return {}


def trace(
    q: Tensor,
    shape: Shape,
    mask: "MaskLike | None",
    bias: Tensor | None,
    score_mod: "ScoreLike | None",
    scale: float | None,
    dropout_p: float,
    q_offset: Any,
) -> Program:
    """Check these arguments and trace them. Functions are traced anew, so nothing they capture goes stale."""
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else validate.scale(scale)
    probability = 0.0 if dropout_p == 0.0 else validate.dropout(dropout_p)
    places, table = (q_offset, q_offset.table) if isinstance(q_offset, Places) else (None, None)
    offset = None if q_offset is None or places is not None else validate.q_offset(q_offset, shape)
    usual = score_mod is None and not probability and _SCALES[0] < scale < _SCALES[1]
    if usual and mask is None and bias is None and table is None:
        return Program(PLAIN, (), (), (), scale, 1.0)

    rule = None if mask is None else as_mask(mask)
    score = None if score_mod is None else as_score(score_mod)
    for check in (() if rule is None else rule.checks) + (() if score is None else score.checks):
        check(shape)
    if rule is not None and rule.among_keys:
        validate.among_keys(rule.among_keys[0], shape, offset if places is None else places.offsets)
    if bias is not None:
        validate.bias(bias, shape, q.device)
        bias = _narrowed(bias) if bias.dtype == torch.float64 and q.dtype != torch.float64 else bias

    whole = [x for x in (mask, bias) if isinstance(x, Tensor)]
    if torch.compiler.is_dynamo_compiling():
        with TupleIndexing():
            record = _record(q, shape, rule, score, bias, scale, probability, offset, table)
    elif (
        usual and not isinstance(offset, Tensor) and (rule is None or rule.fixed or isinstance(mask, Tensor))
    ):
        # Nothing here can go stale, so the trace is kept. It has an offset, to serve calls with and without.
        name = "" if rule is None else rule.name
        kept = rule.traced if rule is not None and rule.fixed and not name else _shared_traces(name)
        key = _form(q, shape, whole) if whole else None, table is None
        first = [] if table is None else [table] * table.shape[1]
        if key not in kept:
            record = _record(q, shape, rule, None, bias, scale, 0.0, 0, table)
            kept[key] = record._replace(tensors=record.tensors[len(first) : len(record.tensors) - len(whole)])
        record = kept[key]
        if first or whole:
            record = record._replace(tensors=[*first, *record.tensors, *whole])
    else:
        record = _record(q, shape, rule, score, bias, scale, probability, offset, table)

    text, tensors, integers, reals, functions = record
    offsets = [offset, offset] if isinstance(offset, (int, torch.SymInt)) else [0, shape.keys - shape.queries]
    tensors = [x if x.device == q.device else x.to(q.device) for x in tensors]
    keep_scale = 1 / (1 - probability) if probability < 1 else 0.0
    return Program(text, tensors, offsets + integers, reals, scale, keep_scale, functions)


def _narrowed(bias: Tensor) -> Tensor:
    """`bias` in float32, without writing out the dimensions along which it was expanded."""
    return (bias if bias.requires_grad else unexpanded(bias)).float()


def _form(q: Tensor, shape: Shape, whole: list[Tensor]) -> tuple[Any, ...]:
    """All that the trace of a tensor mask and a bias depends on."""
    ones: list[Any] = [bool(size == 1) for size in shape]
    for x in whole:
        ones += [x.dtype, *[bool(size == 1) for size in x.shape]]
    return q.dtype, *ones


def _record(
    q: Tensor,
    shape: Shape,
    mask: Mask | None,
    score_mod: Score | None,
    bias: Tensor | None,
    scale: float,
    probability: float,
    offset: int | Tensor | None,
    table: Tensor | None,
) -> _Record:
    tape = Tape(q.device)
    b, h, row, k = tape.input("b"), tape.input("h"), tape.input("q"), tape.input("k")
    for_users, for_builtins = tape.number(0, torch.int64), tape.number(0, torch.int64)  # Set by each call.
    held, moved = None, offset is not None or table is not None
    if table is not None:
        for_users, k, held = locate(table, b, row, k)
        for_builtins = for_users
    if isinstance(offset, Tensor):
        for_users = for_builtins = tape.lift(offset) if offset.numel() == 1 else tape.load(offset, [b])
    site = Site(b, h, row, row + for_users if moved else row, row + for_builtins, k, shape)

    seen = None if mask is None else tape.lift(mask.at(site))
    if held is not None:
        seen = held if seen is None else seen & held
    score = None
    if score_mod is not None or bias is not None or not _SCALES[0] < scale < _SCALES[1]:
        score = tape.input("score", torch.float64 if q.dtype == torch.float64 else torch.float32)
        dtype = score.dtype
        if score_mod is not None:
            score = tape.lift(score_mod.at(score, site), dtype)
        if bias is not None:
            score = score + site.read(bias)
    text = tape.text(seen, score, dropout.keep(site, probability) if probability else None)
    return _Record(text, tape.tensors, tape.integers[2:], tape.reals, tape.functions)
