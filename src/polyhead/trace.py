"""Turns a call's mask, score function, bias and dropout into one program."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead import dropout, modes, validate
from polyhead.cache.places import Places, locate
from polyhead.forms import Found, forms
from polyhead.graph.expr import Expr, Tape
from polyhead.graph.indexing import TupleIndexing
from polyhead.graph.plain import PLAIN
from polyhead.graph.program import Program
from polyhead.masks import Mask, MaskLike, as_mask, both
from polyhead.scores import Score, ScoreLike, as_score
from polyhead.shape import Shape, check_broadcasts
from polyhead.site import Site
from polyhead.strides import unexpanded

_SCALES = (2.0**-100, 2.0**100)  # Kernels fold these into their exponential. Any other needs a score.
_MOST_KEPT = 1024


class _Record(NamedTuple):
    text: str
    tensors: list[Any]  # In a kept record, their numbers in the call's form.
    integers: list[Any]  # Those after the two offsets.
    reals: list[float]
    functions: list[Any]


_kept: dict[Any, _Record | None] = {}  # None marks a trace that computes with its tensors' values.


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
    """Check these arguments and trace them. A trace is used again only where it cannot be stale."""
    scale = (q.shape[3] or 1) ** -0.5 if scale is None else validate.scale(scale)
    probability = 0.0 if dropout_p == 0.0 else validate.dropout(dropout_p)
    positions: Any = None
    table = offset = by_row = None
    if isinstance(q_offset, Places):
        positions, table = q_offset
    elif q_offset is not None:
        positions = offset = validate.q_offset(q_offset, shape)
        by_row, offset = (offset, None) if isinstance(offset, Tensor) else (None, offset)
    folded = _SCALES[0] < scale < _SCALES[1]
    only_mask = folded and score_mod is None and bias is None and table is None and not probability
    if only_mask and mask is None:
        return Program(PLAIN, (), (), (), scale, 1.0)

    holder = None
    if isinstance(mask, Mask):
        for check in mask.checks:
            check(shape)
        if mask.among_keys:
            validate.among_keys(mask.among_keys[0], shape, positions)
        holder = mask if only_mask and mask.fixed and by_row is None else None
    elif isinstance(mask, Tensor):
        validate.mask(mask)
        check_broadcasts("mask", mask, shape)
    if isinstance(score_mod, Score):
        for check in score_mod.checks:
            check(shape)
    if bias is not None:
        validate.bias(bias, shape, q.device)
        bias = _narrowed(bias) if bias.dtype == torch.float64 and q.dtype != torch.float64 else bias

    compiling = torch.compiler.is_dynamo_compiling()
    record: Any = None if compiling or holder is None else holder.traced
    if record is None:
        parts = mask, score_mod, bias, dropout.draw_seed(q.device) if probability else None, table, by_row
        # A fixed mask is traced with an offset, to serve calls with and without.
        settings = q_offset is not None or holder is not None, folded, probability
        if compiling:
            with TupleIndexing():
                record = _record(q, shape, *parts, *settings)
        else:
            record = _recall(q, shape, parts, settings)
            if holder is not None:
                holder.traced = record

    text, tensors, integers, reals, functions = record
    offsets = [0, shape.keys - shape.queries] if offset is None else [offset, offset]
    if tensors:
        device = q.device
        tensors = [x if x.device == device else x.to(device) for x in tensors]
    keep_scale = 1 / (1 - probability) if probability < 1 else 0.0
    return Program(text, tensors, offsets + integers, reals, scale, keep_scale, functions)


def _narrowed(bias: Tensor) -> Tensor:
    """`bias` in float32, without writing out the dimensions along which it was expanded."""
    return (bias if bias.requires_grad else unexpanded(bias)).float()


def _is_a_mask(bias: Tensor, shape: Shape) -> bool:
    """Whether to look for tiles of -inf. On the CPU the heads share that work, and what it finds."""
    shared = bias.dim() < 3 or bias.shape[-3] == 1
    return bias.is_cpu and shared and shape.heads != 1 and not bias.requires_grad


def _recall(q: Tensor, shape: Shape, parts: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Any, ...]:
    """`_record`, from an earlier call of the same form if there was one."""
    found: Found = {}
    batch, heads, queries, keys = shape
    known = type(batch) is type(heads) is type(queries) is type(keys) is int  # An export has symbols.
    form = forms(parts, found) if known else None
    if form is None:
        return _record(q, shape, *parts, *settings)
    key = (
        form,
        settings,
        batch == 1,
        heads,
        queries == 1,
        keys == 1,
        q.dtype,
        q.device,
        torch.is_grad_enabled(),
    )
    kept = _kept.get(key, False)
    if isinstance(kept, _Record):
        tensors = [*found.values()]
        return kept[0], [tensors[number][1] for number in kept[1]], *kept[2:]
    if kept is None:
        return _record(q, shape, *parts, *settings)
    with modes.Computing(Expr) as computing:
        record = _record(q, shape, *parts, *settings)
    if forms(parts, {}) != form:  # Another thread rebound something meanwhile.
        return record
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    sound = not (computing.seen or record.functions) and all(id(x) in found for x in record.tensors)
    _kept[key] = record._replace(tensors=[found[id(x)][0] for x in record.tensors]) if sound else None
    return record


def _record(
    q: Tensor,
    shape: Shape,
    mask: "MaskLike | None",
    score_mod: "ScoreLike | None",
    bias: Tensor | None,
    seed: Tensor | None,
    table: Tensor | None,
    offsets: Tensor | None,
    moved: bool,
    folded: bool,
    probability: float,
) -> _Record:
    """`seed` is dropout's and `table` a cache's. If `moved`, users' functions get rows with an offset."""
    tape = Tape(q.device)
    b, h, row, k = tape.input("b"), tape.input("h"), tape.input("q"), tape.input("k")
    for_users, for_builtins = tape.number(0, torch.int64), tape.number(0, torch.int64)  # Set by each call.
    held = None
    if table is not None:
        for_users, k, held = locate(table, b, row, k)
        for_builtins = for_users
    if offsets is not None:
        for_users = for_builtins = tape.lift(offsets) if offsets.numel() == 1 else tape.load(offsets, [b])
    site = Site(b, h, row, row + for_users if moved else row, row + for_builtins, k, shape)

    seen = None if mask is None else tape.lift(as_mask(mask).at(site))
    seen = both(seen, held)
    if bias is not None and _is_a_mask(bias, shape):
        seen = both(seen, site.read(bias).ne(-math.inf))
    score = None
    if score_mod is not None or bias is not None or not folded:
        score = tape.input("score", torch.float64 if q.dtype == torch.float64 else torch.float32)
        dtype = score.dtype
        if score_mod is not None:
            score = tape.lift(as_score(score_mod).at(score, site), dtype)
        if bias is not None:
            score = score + site.read(bias)
    text = tape.text(seen, score, None if seed is None else dropout.keep(site, seed, probability))
    return _Record(text, tape.tensors, tape.integers[2:], tape.reals, tape.functions)
