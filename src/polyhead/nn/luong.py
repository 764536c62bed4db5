"""Luong's attention: three scores, over the whole source or a window of it."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from polyhead import masks, validate
from polyhead.functional import attention, prepare
from polyhead.masks import both
from polyhead.nn.additive_scores import AdditiveScore
from polyhead.nn.lengths import Lengths
from polyhead.nn.seq2seq import Call, Offset, SourceAttention
from polyhead.reference import widened
from polyhead.watch import Arguments, report, watchers

_SCORES, _LOCAL = ("dot", "general", "concat"), (None, "monotonic", "predictive")
_FEWEST_TO_FUSE = 32  # In training, fewer queries are quicker through their weights, which are then small.


class LuongAttention(SourceAttention):
    """`c_t = sum_s softmax_s(score(h_t, g_s)) g_s`, for decoder states h and encoder outputs g.

    Luong, Pham and Manning (2015), "Effective Approaches to Attention-based Neural Machine Translation".
    There h is the state after the step, and the model predicts from `tanh(W_c [c_t; h_t])`.

    Args:
        context_dim: By default `dim`.
        score: "dot" is `h . g`. "general" is `h . W g`, where `score.weight` is W's transpose.
            "concat" is `v . tanh(W [h; g])`, where W is `score.query` beside `score.key`.
        local: Limits the softmax to the keys with `|s - p_t| <= radius`. "monotonic" (local-m) has `p_t = t`.
            "predictive" (local-p) has `p_t = S * sigmoid(v_p . tanh(W_p h_t))`, where S is the row's entry in
            `lengths`, or else the number of keys. It then multiplies the weights by
            `exp(-(s - p_t)**2 / (2 * (radius / 2)**2))`, so they sum to less than one.
        radius: The paper's D, by default its 10.
        scale: Multiplies "dot" and "general". The paper has none; less than 1 keeps the softmax soft.
        hidden_dim: The width of the tanh in "concat" and "predictive", by default `dim`.
    """

    def __init__(
        self,
        dim: int,
        context_dim: int | None = None,
        *,
        score: Literal["dot", "general", "concat"] = "general",
        local: Literal["monotonic", "predictive"] | None = None,
        radius: int | None = None,
        scale: float | None = None,
        hidden_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, context_dim)
        for name, value, choices in (("score", score, _SCORES), ("local", local, _LOCAL)):
            if value not in choices:
                raise ValueError(f"{name} is {value!r}, expected one of {choices}")
        if score == "dot" and self.context_dim != dim:
            raise ValueError(f"context_dim is {context_dim}, expected dim = {dim}, or the score 'general'")
        if radius is not None and local is None:
            raise ValueError("radius is given, expected none: the layer is built without local")
        if hidden_dim is not None and score != "concat" and local != "predictive":
            raise ValueError("hidden_dim is given, expected none: only 'concat' and 'predictive' have one")
        if scale is not None and score == "concat":
            raise ValueError("scale is given, expected none: only 'dot' and 'general' have one")
        self.kind, self.local = score, local
        self.scale = 1.0 if scale is None else validate.scale(scale)
        self.radius = (
            10 if radius is None else validate.positive("radius", radius, int(local == "predictive"))
        )
        hidden_dim = self.dim if hidden_dim is None else validate.positive("hidden_dim", hidden_dim)

        like: dict[str, Any] = {"bias": False, "device": device, "dtype": dtype}
        self.score = nn.Identity()
        if score == "general":
            self.score = nn.Linear(self.dim, self.context_dim, **like)
        elif score == "concat":
            self.score = AdditiveScore(self.dim, self.context_dim, hidden_dim, **like)
        if local == "monotonic":
            self.window = masks.window(self.radius + 1)
        elif local == "predictive":
            self.position = nn.Sequential(
                nn.Linear(self.dim, hidden_dim, **like), nn.Tanh(), nn.Linear(hidden_dim, 1, **like)
            )

    def _call(
        self, x: Tensor, context: Any, mask: Any, bias: Any, q_offset: Offset, lengths: Lengths
    ) -> Call:
        call = super()._call(x, context, mask, bias, q_offset, lengths)
        if self.local == "monotonic" and x.dim() == 2 and q_offset is None:
            raise ValueError("x is one step and q_offset is None, expected the step's number for local-m")
        return call

    def _attend(self, call: Call) -> Tensor:
        x, source, mask, bias, q_offset = call
        fusable = self.kind != "concat" and self.local != "predictive"
        few = x.shape[1] < _FEWEST_TO_FUSE and torch.is_grad_enabled()
        if (few and not watchers) or not fusable or self.context_dim > validate.MAX_HEAD_SIZE:
            return super()._attend(call)
        options: dict[str, Any] = {"bias": bias, "scale": self.scale, "q_offset": q_offset}
        mask = both(source.mask, mask)
        q, values = self.score(x).unsqueeze(1), source.values.unsqueeze(1)
        if few:  # Inspection sees the call, and the result keeps its bits.
            arguments = Arguments(*prepare(q, values, values, mask, **options), None, q_offset)
            return report(arguments, super()._attend(call).unsqueeze(1)).squeeze(1)
        return attention(q, values, values, mask=mask, **options).squeeze(1)

    def _local(self, call: Call) -> tuple[Tensor | None, Tensor | None]:
        if self.local is None:
            return None, None
        x, source, first = call.x, call.source, call.q_offset
        keys = torch.arange(source.values.shape[1], device=x.device)
        if self.local == "monotonic":
            first = first.to(x.device).view(-1, 1, 1) if isinstance(first, Tensor) else first
            steps = torch.arange(x.shape[1], device=x.device).view(1, -1, 1) + first
            return (keys - steps).abs() <= self.radius, None
        size = keys.shape[0] if source.lengths is None else source.lengths.view(-1, 1, 1)
        distance = keys - widened(self.position(x)).sigmoid() * size
        near = (distance.abs() > self.radius).logical_not()  # So that a NaN position shows.
        inside = distance.clamp(-self.radius, self.radius)  # An `exp` that underflows is slow.
        return near, (inside.square() * (-2 / self.radius**2)).exp()

    def extra_repr(self) -> str:
        local = "" if self.local is None else f", local={self.local!r}, radius={self.radius}"
        return f"score={self.kind!r}{local}"
