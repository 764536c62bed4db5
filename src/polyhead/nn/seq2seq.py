"""Attention from a recurrent decoder's states to its encoder's outputs, and Bahdanau's form of it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from polyhead import maps, modes, validate
from polyhead.masks import Mask, MaskLike, both
from polyhead.nn.additive_scores import AdditiveScore
from polyhead.nn.lengths import Lengths, padding_of
from polyhead.nn.products import product
from polyhead.nn.shapes import check_shape
from polyhead.nn.shielding import known_finite, projected, shielded
from polyhead.nn.source import Source
from polyhead.reference import widened
from polyhead.shape import Shape

Offset: TypeAlias = int | Tensor | Sequence[int] | None


class Call(NamedTuple):
    """The checked arguments of a call."""

    x: Tensor  # (batch, queries, dim)
    source: Source
    mask: "MaskLike | None"
    bias: Tensor | None
    q_offset: int | Tensor


class SourceAttention(nn.Module):
    """`softmax(score(x, context)) @ context`, with one head. Subclasses give the score."""

    score: nn.Module  # An `AdditiveScore`, or a map of the states that is then multiplied by the context.
    scale = 1.0  # Of the products.
    window: Mask | None = None

    def __init__(self, dim: int, context_dim: int | None) -> None:
        super().__init__()
        self.dim = validate.positive("dim", dim)
        self.context_dim = self.dim if context_dim is None else validate.positive("context_dim", context_dim)

    def prepare(self, context: Tensor, lengths: Lengths = None) -> Source:
        """Does the work that depends on the context alone. Pass the result in its place at every step."""
        check_shape("context", context, {"batch": None, "length": None, "context_dim": self.context_dim})
        counts, real = padding_of(context, lengths)
        values = modes.autocast(context)
        finite = known_finite(values)
        if not finite and real is not None:
            values = shielded(values, real)
            finite = known_finite(values)
        if isinstance(self.score, AdditiveScore):
            keys = widened(projected(self.score.key, values, finite))
        else:  # Unscaled products can overflow float16.
            keys = values.float() if values.dtype == torch.float16 else values
        return Source(self, values, keys, counts, real, finite, self.window)

    def forward(
        self,
        x: Tensor,
        context: Tensor | Source,
        *,
        mask: "MaskLike | None" = None,
        bias: Tensor | None = None,
        q_offset: Offset = None,
        lengths: Lengths = None,
    ) -> Tensor:
        """The context vectors, (batch, [queries,] context_dim). A query that sees no key gets zeros.

        Args:
            x: The decoder's states, (batch, queries, dim), or (batch, dim) for one step.
            context: The encoder's outputs, (batch, keys, context_dim), or what `prepare` made of them.
            mask: As in `attention`, with one head: a tensor broadcasts to (batch, 1, queries, keys).
            bias: A float tensor that broadcasts likewise, and is added to the scores.
            q_offset: The first query's position, one for all or one a batch row. By default 0.
            lengths: Each row's real tokens, in a context that is padded on the right.
        """
        out = self._attend(self._call(x, context, mask, bias, q_offset, lengths))
        return out.squeeze(1) if x.dim() == 2 else out

    def weights(
        self,
        x: Tensor,
        context: Tensor | Source,
        *,
        mask: "MaskLike | None" = None,
        bias: Tensor | None = None,
        q_offset: Offset = None,
        lengths: Lengths = None,
    ) -> Tensor:
        """The alignment, (batch, [queries,] keys), by which the same call multiplies the context."""
        weights, _ = self._align(self._call(x, context, mask, bias, q_offset, lengths))
        return weights.squeeze(1) if x.dim() == 2 else weights

    def _call(
        self, x: Tensor, context: Any, mask: Any, bias: Any, q_offset: Offset, lengths: Lengths
    ) -> Call:
        if not isinstance(context, Source):
            source = self.prepare(context, lengths)
        elif context.layer is not self:
            raise ValueError("context was prepared by another layer, expected one from this layer's prepare")
        elif lengths is not None:
            raise ValueError("lengths is given with a prepared context, expected it in prepare")
        else:
            source = context
        values = source.values
        batch, keys, _ = values.shape
        check_shape(
            "x", x, {"batch": batch, "dim": self.dim}, {"batch": batch, "queries": None, "dim": self.dim}
        )
        x = modes.autocast(x.unsqueeze(1) if x.dim() == 2 else x)
        if x.dtype != values.dtype or not x.is_floating_point():
            if modes.autocast(values).dtype != values.dtype:
                raise TypeError("context was prepared outside this autocast, expected it prepared inside")
            raise TypeError(
                f"x and context have dtypes {x.dtype} and {values.dtype}, expected one float dtype"
            )
        if x.device != values.device:
            raise ValueError(f"x and context are on {x.device} and {values.device}, expected one device")
        shape = Shape(batch, 1, x.shape[1], keys)
        if bias is not None:
            validate.bias(bias, shape, x.device)
        return Call(x, source, mask, bias, 0 if q_offset is None else validate.q_offset(q_offset, shape))

    def _attend(self, call: Call) -> Tensor:
        return product(*self._align(call))

    def _align(self, call: Call) -> tuple[Tensor, Tensor]:
        """The weights, and the values for them to multiply."""
        x, source = call.x, call.source
        near, factor = self._local(call)
        seen = both(both(source.real, _visible(call)), near)
        keys, values = source.keys, source.values
        if seen is not source.real and not source.finite:
            keys, values = shielded(keys, seen), shielded(values, seen)

        scores = self._scores(x, keys, seen)
        if call.bias is not None:
            scores = (scores.unsqueeze(1) + call.bias.to(scores.dtype)).squeeze(1)
            seen = both(seen, scores != -math.inf)
        return _weights(scores, seen, factor).to(x.dtype), values

    def _scores(self, x: Tensor, keys: Tensor, seen: Tensor | None) -> Tensor:
        if isinstance(self.score, AdditiveScore):
            return self.score(x, keys, seen)
        scores = widened(product(self.score(x).to(keys.dtype), keys, transposed=True))
        return scores if self.scale == 1 else scores * self.scale

    def _local(self, call: Call) -> tuple[Tensor | None, Tensor | None]:
        """The keys that the layer itself lets each query see, and a factor for their weights."""
        return None, None


def _visible(call: Call) -> Tensor | None:
    """The call's mask as (batch, queries, keys)."""
    if call.mask is None:
        return None
    q, k = (
        x.new_zeros(x.shape[0], 1, x.shape[1], 1, dtype=torch.float32) for x in (call.x, call.source.keys)
    )
    return maps.weights(q, k, mask=call.mask, q_offset=call.q_offset).squeeze(1) > 0


def _weights(scores: Tensor, seen: Tensor | None, factor: Tensor | None) -> Tensor:
    if seen is None:
        return scores.softmax(dim=-1)
    fill = torch.where(seen.any(dim=-1, keepdim=True), -math.inf, 0.0)  # A row of -inf would give NaN.
    weights = scores.where(seen, fill.to(scores.dtype)).softmax(dim=-1)
    return (weights if factor is None else weights * factor).where(seen, 0)


class BahdanauAttention(SourceAttention):
    """Additive attention: `c_i = sum_j softmax_j(v . tanh(W s_i + U h_j)) h_j`, for decoder states s and
    encoder outputs h. W, U and v are `score.query`, `score.key` and `score.vector`.

    Bahdanau, Cho and Bengio (2015), "Neural Machine Translation by Jointly Learning to Align and Translate".
    There s is the state before the step, and c is an input to the step.

    Args:
        context_dim: By default `dim`.
        hidden_dim: The width of the tanh, by default `dim`. No queries x keys x hidden_dim tensor is kept.
        bias: Whether a bias is added inside the tanh. The paper's equations leave it out.
    """

    def __init__(
        self,
        dim: int,
        context_dim: int | None = None,
        hidden_dim: int | None = None,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, context_dim)
        hidden_dim = self.dim if hidden_dim is None else validate.positive("hidden_dim", hidden_dim)
        self.score = AdditiveScore(self.dim, self.context_dim, hidden_dim, bias, device=device, dtype=dtype)
