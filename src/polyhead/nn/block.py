"""Attention and a feed-forward network, each with its residual connection and norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from polyhead import validate
from polyhead.cache.kv_cache import KVCache
from polyhead.cache.undo import undone_on_error
from polyhead.masks import MaskLike
from polyhead.nn.attention import Attention
from polyhead.nn.feed_forward import FeedForward
from polyhead.nn.shapes import check_shape
from polyhead.nn.shielding import harmless, projected


class TransformerBlock(nn.Module):
    """Self-attention, then cross-attention if there is one, then a feed-forward network.

    Each step f is `x + dropout(f(norm(x)))` or, without `norm_first`, the "Add & Norm" of Vaswani et al.
    (2017): `norm(x + dropout(f(x)))`. What the block builds itself takes `attention`'s device and dtype.

    Args:
        feed_forward: Any module that keeps the width. By default `FeedForward(dim)`.
        cross_attention: An `Attention` with a `context_dim`.
        norm: Makes a norm from the width, as `nn.RMSNorm` does.
    """

    def __init__(
        self,
        attention: Attention,
        feed_forward: nn.Module | None = None,
        *,
        cross_attention: Attention | None = None,
        norm: Callable[[int], nn.Module] = nn.LayerNorm,
        norm_first: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(attention, Attention) or attention.context_dim is not None:
            raise TypeError(f"attention is {attention!r}, expected an Attention without a context_dim")
        dim, cross = attention.dim, cross_attention
        if cross is not None and (not isinstance(cross, Attention) or cross.context_dim is None):
            raise TypeError(f"cross_attention is {cross!r}, expected an Attention with a context_dim")
        if cross is not None and cross.dim != dim:
            raise ValueError(f"cross_attention has dim {cross.dim}, expected that of attention, {dim}")
        if feed_forward is not None and not isinstance(feed_forward, nn.Module):
            raise TypeError(f"feed_forward is {feed_forward!r}, expected a module, such as a FeedForward")
        if isinstance(norm, nn.Module) or not callable(norm):
            raise TypeError(f"norm is {norm!r}, expected something that makes a norm, such as nn.RMSNorm")

        weight = next(attention.parameters())
        like: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
        self.attention_norm = norm(dim).to(**like)
        self.attention = attention
        self.cross_attention_norm = None if cross is None else norm(dim).to(**like)
        self.cross_attention = cross
        self.feed_forward_norm = norm(dim).to(**like)
        self.feed_forward = FeedForward(dim, **like) if feed_forward is None else feed_forward
        self.dropout = nn.Dropout(validate.dropout(dropout))
        self.norm_first = norm_first

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        cache: KVCache | None = None,
        context_mask: "MaskLike | None" = None,
        context_lengths: Tensor | Sequence[int] | None = None,
        context_cache: KVCache | None = None,
        **options: Any,
    ) -> Tensor:
        """(batch, length, dim) in and out. Cross-attention gets `context` and the arguments named after it.
        Self-attention gets `cache` and all others, such as `mask` and `lengths`. Both get `ring`."""
        check_shape("x", x, {"batch": None, "length": None, "dim": self.attention.dim})
        crossing: dict[str, Any] = {"mask": context_mask, "lengths": context_lengths, "cache": context_cache}
        if self.cross_attention is None:
            for name, value in {"": context, **crossing}.items():
                if value is not None:
                    name = f"context_{name}".rstrip("_")
                    raise ValueError(f"{name} is given, expected none: the block has no cross_attention")
        if "ring" in options:
            crossing["ring"] = options["ring"]
        if cache is not None and cache is context_cache:
            raise ValueError("cache and context_cache are one object, expected a cache for each")

        finite = harmless(x, options.get("mask"), options.get("lengths"), options.get("q_offset") is None)

        def token_by_token(x: Tensor) -> Tensor:
            if self.cross_attention is not None:
                x = self._step(self.cross_attention, self.cross_attention_norm, x, context, **crossing)
            return self._step(self.feed_forward, self.feed_forward_norm, x)

        with undone_on_error(cache=cache, context_cache=context_cache):
            norm = functools.partial(projected, self.attention_norm, finite=finite)
            x = self._step(self.attention, norm, x, cache=cache, **options)
            return projected(token_by_token, x, finite)

    def _step(self, layer: nn.Module, norm: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
        if self.norm_first:
            return x + self.dropout(layer(norm(x), *args, **options))
        return norm(x + self.dropout(layer(x, *args, **options)))

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}"
