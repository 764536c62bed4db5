"""ONNX Runtime's three attention operators, each given its inputs in the layout that it wants."""

from typing import Any

import torch
from torch import Tensor

from polyhead.bench import variants
from polyhead.bench.peers import layouts, ort_session
from polyhead.bench.peers.way import Run, Unsupported, Way, require_inference
from polyhead.bench.problem import Problem


def ways(problem: Problem) -> dict[str, Way]:
    require_inference(problem)
    if problem.dtype == torch.bfloat16:
        raise Unsupported("no bfloat16 attention on the CPU")
    case = problem.case
    found: dict[str, Way] = {}
    if case.variant != "softcap":
        ungrouped = layouts.ungrouped(problem)
        found |= layouts.ways(problem, ["native", ungrouped], _attention, "Attention")
        found |= layouts.ways(problem, [ungrouped], _multi_head, "MultiHeadAttention")
    appendable = case.queries in (1, case.keys) or (case.batch == 1 and case.queries < case.keys)
    if appendable and case.variant in (None, "window", "softcap"):
        found["GroupQueryAttention"] = lambda: _group_query(problem)
    if not found:
        raise Unsupported("no soft cap for a batch of several new tokens")
    return found


def _attention(problem: Problem, arranged: layouts.Arranged) -> list[Run]:
    layouts.check_scores_fit(problem)
    arranged = layouts.contiguous(arranged)
    out, mask = torch.empty_like(arranged.copies[0].q), _named_mask(arranged)
    feeds = [{**inputs._asdict(), **mask, "out": out} for inputs in arranged.copies]
    names = ["q", "k", "v", *mask]
    calls = ort_session.calls("Attention", names, ["out"], feeds, is_causal=int(arranged.is_causal))
    return [Run(call, lambda _: [out.view(problem.copies[0].q.shape)]) for call in calls]


def _multi_head(problem: Problem, arranged: layouts.Arranged) -> list[Run]:
    arranged = layouts.contiguous(arranged)
    mask, heads = _named_mask(arranged), arranged.copies[0].q.shape[1]
    if mask or arranged.is_causal:
        layouts.check_scores_fit(problem)
    q = _by_token(arranged.copies[0].q)
    out = torch.empty_like(q)
    calls = ort_session.calls(
        "com.microsoft.MultiHeadAttention",
        ["q", "k", "v", *(["", "", "mask"] if mask else [])],
        ["out"],
        [{"q": q, "k": k, "v": v, **mask, "out": out} for _, k, v in arranged.copies],
        num_heads=heads,
        unidirectional=int(arranged.is_causal),
    )
    return [Run(call, lambda _: [_by_head(out, heads).reshape(problem.copies[0].q.shape)]) for call in calls]


def _group_query(problem: Problem) -> list[Run]:
    """The operator appends the new tokens to a cache. Past and present share it, so no more is copied."""
    layouts.check_scores_fit(problem)
    case, (q, k, v) = problem.case, problem.copies[0]
    common = {
        "q": _by_token(q),
        "k": _by_token(k[:, :, -case.queries :]),
        "v": _by_token(v[:, :, -case.queries :]),
        "last_keys": torch.full((case.batch,), case.keys - 1, dtype=torch.int32),
        "length": torch.tensor(case.keys, dtype=torch.int32),
    }
    out = torch.empty_like(common["q"])
    caches = [[x.contiguous().clone() for x in inputs[1:]] for inputs in problem.copies]
    attributes: dict[str, Any] = {"num_heads": case.heads, "kv_num_heads": case.kv_heads}
    if not case.causal and case.queries > 1:
        attributes["causal"] = 0
    if case.window:
        attributes["local_window_size"] = case.window
    if case.variant == "softcap":
        attributes["softcap"] = variants.SOFTCAP
    calls = ort_session.calls(
        "com.microsoft.GroupQueryAttention",
        ["q", "k", "v", "past_k", "past_v", "last_keys", "length"],
        ["out", "all_k", "all_v"],
        [{**common, "past_k": k, "past_v": v, "all_k": k, "all_v": v, "out": out} for k, v in caches],
        **attributes,
    )
    return [Run(call, lambda _: [_by_head(out, case.heads)]) for call in calls]


def _named_mask(arranged: layouts.Arranged) -> dict[str, Tensor]:
    return {} if arranged.mask is None else {"mask": arranged.mask}


def _by_token(x: Tensor) -> Tensor:
    """From (batch, heads, length, dim) to (batch, length, heads * dim)."""
    return x.transpose(1, 2).flatten(2).contiguous()


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)
