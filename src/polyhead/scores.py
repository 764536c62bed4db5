"""Changes to the scaled scores, for `score_mod=`. Positions follow the same rule as those of masks."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from polyhead.recipes import Remade, recipe
from polyhead.shape import Shape
from polyhead.site import Site
from polyhead.validate import positive

__all__ = ["Score", "alibi", "chain", "relative_bias", "relative_keys", "softcap"]

ScoreLike: TypeAlias = "Score | Callable[..., Any]"


class Score(Remade):
    """A rule from a score and its site to a new score. It is also a FlexAttention `score_mod`."""

    def __init__(
        self, at: Callable[[Any, Site], Any], checks: Sequence[Callable[[Shape], None]] = ()
    ) -> None:
        self.at = at
        self.checks = tuple(checks)

    def __call__(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.at(score, Site.plain(b, h, q_idx, kv_idx))


def as_score(score_mod: ScoreLike) -> Score:
    if isinstance(score_mod, Score):
        return score_mod
    if callable(score_mod):
        return Score(lambda score, s: s.run(score_mod, score))
    raise TypeError(
        f"score_mod is a {type(score_mod).__name__}, expected a function; pass a tensor as `bias`"
    )


@recipe
def chain(*score_mods: ScoreLike) -> Score:
    """Several score functions, built-in or not, applied from first to last."""
    steps = tuple([as_score(step) for step in score_mods])

    def at(score: Any, s: Site) -> Any:
        for step in steps:
            score = step.at(score, s)
        return score

    return Score(at, [check for step in steps for check in step.checks])


def _floats(name: str, tensor: Any, *axes: str) -> Callable[[Shape], None]:
    """Checks that `tensor` has these axes. The result checks those that are axes of the call too."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dim() != len(axes):
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
        raise TypeError(f"{name} must be a float tensor of shape ({', '.join(axes)}), got {got}")

    def check(shape: Shape) -> None:
        for axis, size in zip(axes, tensor.shape, strict=True):
            if size != getattr(shape, axis, size):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, expected ({', '.join(axes)}) "
                    f"with {axis} = {getattr(shape, axis)}"
                )

    return check


@recipe
def alibi(slopes: Tensor | None = None) -> Score:
    """ALiBi (Press et al., 2022): subtracts `slope[h] * |i - j|`.

    The default slopes are the paper's for the call's number of heads. Given ones may be learned.
    """
    if slopes is not None:
        check = _floats("alibi's slopes", slopes, "heads")
        return Score(lambda score, s: score - slopes[s.h] * abs(s.position - s.k), [check])

    def at(score: Any, s: Site) -> Any:
        if s.shape is None:
            raise TypeError("alibi() called from another function cannot see the head count: give it slopes")
        # A geometric series for the largest power of two; further heads take its half steps.
        base = 2 ** int(math.log2(max(s.shape.heads, 1)))
        steps = torch.where(s.h.lt(base), 2 * s.h + 2, 2 * (s.h - base) + 1).to(score.dtype)
        return score - torch.exp2(steps * (-4 / base)) * abs(s.position - s.k)

    return Score(at)


@recipe
def softcap(cap: float) -> Score:
    """Bounds scores smoothly, as Gemma 2 does: `cap * tanh(score / cap)`."""
    if not isinstance(cap, (int, float, numbers.Real)) or not 0 < cap < math.inf:
        raise ValueError(f"softcap's cap is {cap!r}, expected a positive number")
    return Score(lambda score, s: cap * torch.tanh(score * (1 / cap)))


@recipe
def relative_bias(table: Tensor, *, bidirectional: bool = True, max_distance: int = 128) -> Score:
    """T5's relative bias (Raffel et al., 2020): adds `table[bucket(j - i), h]`.

    `table` is (buckets, heads), like the weight of T5's embedding. Near distances have a bucket each; far
    ones share buckets that grow logarithmically up to `max_distance`.
    """
    check = _floats("relative_bias' table", table, "buckets", "heads")
    count = table.shape[0] // 2 if bidirectional else table.shape[0]
    exact = positive("a quarter (or, one-directional, half) of relative_bias' buckets", count // 2)
    positive("relative_bias' max_distance", max_distance, least=exact + 1)

    offset = torch.arange(-max_distance, max_distance + 1, device=table.device)
    distance = offset.abs() if bidirectional else (-offset).clamp(min=0)
    far = (distance.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact) * (count - exact)
    buckets = torch.where(distance < exact, distance, (exact + far.long()).clamp(max=count - 1))
    if bidirectional:
        buckets = buckets + count * (offset > 0)

    def at(score: Any, s: Site) -> Any:
        # Neighbouring keys read neighbouring entries, and the gradients of a bucket sum in float32.
        by_offset = table.to(torch.promote_types(table.dtype, torch.float32)).T[:, buckets].contiguous()
        return score + by_offset[s.h, (s.k - s.position).clamp(-max_distance, max_distance) + max_distance]

    return Score(at, [check])


@recipe
def relative_keys(
    q: Tensor, embeddings: Tensor, *, left: int | None = None, scale: float | None = None
) -> Score:
    """Relative key embeddings (Shaw et al., 2018): adds `scale * q[i] . embeddings[clip(j - i) + left]`.

    `embeddings` is (distances, dim). Its first `left` rows, by default half, are for keys before the
    query. Make it anew for each `q`; `scale` defaults to that of attention, `dim ** -0.5`.
    """
    check = _floats("relative_keys' q", q, "batch", "heads", "queries", "dim")
    _floats("relative_keys' embeddings", embeddings, "distances", "dim")
    count, dim = embeddings.shape
    before = count // 2 if left is None else positive("relative_keys' left", left, least=0)
    if dim != q.shape[3] or before >= count:
        raise ValueError(
            f"relative_keys' embeddings have shape {(count, dim)}, expected more than {before} rows of "
            f"size {q.shape[3]}"
        )

    def at(score: Any, s: Site) -> Any:
        logits = q @ (embeddings.T * (dim**-0.5 if scale is None else scale)).to(q.dtype)
        return score + logits[s.b, s.h, s.row, (s.k - s.position + before).clamp(0, count - 1)]

    return Score(at, [check])
