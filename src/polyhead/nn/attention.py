"""Multi-head attention as a layer: projections around `polyhead.attention`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from polyhead import masks, validate
from polyhead.cache.kv_cache import KVCache
from polyhead.cache.undo import undone_on_error
from polyhead.masks import MaskLike
from polyhead.nn.lengths import checked_lengths
from polyhead.nn.reach import InProcess
from polyhead.nn.shapes import check_shape, head_sizes, merge_heads, split_heads
from polyhead.nn.shielding import cleaned, harmless, projected, spoiled
from polyhead.scores import ScoreLike
from polyhead.shape import Shape


class Attention(nn.Module):
    """`out(concat(head_1, ..., head_h))` (Vaswani et al., 2017), on (batch, length, dim) tensors.

    Self-attention has one projection, `qkv`, whose rows are Q's heads, then K's, then V's. Cross-attention
    has two, `q` and `kv`.

    Args:
        kv_heads: Divides `heads`. By default as many (MHA); fewer make GQA, and one makes MQA.
        head_dim: By default `dim // heads`.
        context_dim: The width of the context. Giving it makes this a cross-attention layer.
        bias: Whether the projections to Q, K and V have biases.
        out_bias: Whether the output's projection has one. By default as `bias`.
        scale: By default `head_dim ** -0.5`.
        dropout: The probability of dropping a weight, in training only.
        q_norm: Applied to Q's heads, (batch, heads, length, head_dim): `nn.RMSNorm(head_dim)` for QK-norm.
        k_norm: The same for K's.
        rotary: Applied after the norms: a `RotaryEmbedding`, or any `(q, k, positions) -> (q, k)`.
        gated: Multiplies the heads' outputs by `sigmoid(gate(x))`, feature by feature.
        pair_dim: The width of `pair`, which is projected to one bias a head.

    Attributes:
        head_gates: None, or a tensor of shape (heads,) or (batch, heads) that multiplies each head's output.
            A zero ablates a head, and the gradient at one measures its importance (Michel et al., 2019).
            It is in the state dict only if it is a parameter.
        mesh: None, or the ranks among which `polyhead.distributed.shard_heads` has shared out the heads.
    """

    head_gates: Tensor | None
    mesh: Any = None

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        context_dim: int | None = None,
        bias: bool = True,
        out_bias: bool | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        q_norm: Callable[[Tensor], Tensor] | None = None,
        k_norm: Callable[[Tensor], Tensor] | None = None,
        rotary: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
        gated: bool = False,
        pair_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads, self.kv_heads, self.head_dim = head_sizes(dim, heads, kv_heads, head_dim)
        self.context_dim = None if context_dim is None else validate.positive("context_dim", context_dim)
        self.pair_dim = None if pair_dim is None else validate.positive("pair_dim", pair_dim)
        self.scale = None if scale is None else validate.scale(scale)
        self.dropout = validate.dropout(dropout)
        for name, hook in (("q_norm", q_norm), ("k_norm", k_norm), ("rotary", rotary)):
            if hook is not None and (not callable(hook) or isinstance(hook, type)):
                raise TypeError(f"{name} is {hook!r}, expected a module or a function")
        if rotary is not None and context_dim is not None:
            raise ValueError("rotary is given with context_dim, expected it in self-attention only")

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        q_width, kv_width = self.heads * self.head_dim, 2 * self.kv_heads * self.head_dim
        if context_dim is None:
            self.qkv = nn.Linear(dim, q_width + kv_width, bias, **like)
        else:
            self.q = nn.Linear(dim, q_width, bias, **like)
            self.kv = nn.Linear(context_dim, kv_width, bias, **like)
        self.q_norm, self.k_norm, self.rotary = q_norm, k_norm, rotary
        self.pair_bias = None if pair_dim is None else nn.Linear(pair_dim, heads, bias=False, **like)
        self.gate = nn.Linear(dim, q_width, **like) if gated else None
        self.out = nn.Linear(q_width, dim, bias if out_bias is None else out_bias, **like)
        self.register_buffer("head_gates", None, persistent=False)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: "MaskLike | None" = None,
        bias: Tensor | None = None,
        score_mod: "ScoreLike | None" = None,
        q_offset: int | Tensor | Sequence[int] | None = None,
        pair: Tensor | None = None,
        positions: Tensor | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        cache: KVCache | None = None,
        ring: Any = None,
    ) -> Tensor:
        """(batch, queries, dim) in and out. `mask`, `bias` and `score_mod` are those of `attention`.

        Args:
            context: (batch, keys, context_dim), for cross-attention.
            q_offset: The first query's position for masks and scores. In cross-attention it is 0 by default,
                so that neither the context's padding nor a cache moves the queries.
            pair: ([batch,] queries, keys, pair_dim).
            positions: For `rotary`: ([batch,] queries). By default a row counts on from its cached tokens.
            lengths: In a batch that is padded on the right, each row's number of real tokens: those of
                `context` if there is one, else those of `x`.
            cache: Self-attention appends to it. Cross-attention fills it from `context` in the first call,
                and later calls give no context. A call that raises leaves it with the tokens it had.
            ring: A process group or mesh over which `polyhead.distributed.shard` has spread `x`, `context`
                and `positions`. The other arguments stand for the whole sequence.
        """
        reach = self._reach(x, context, cache, ring)
        with reach.together(), undone_on_error(cache=cache):
            self._check(x, context, pair, positions)
            if cache is not None and cache.lengths and len(cache.lengths) != x.shape[0]:
                raise ValueError(f"x has {x.shape[0]} rows, expected the cache's {len(cache.lengths)}")
            if self.context_dim is None:
                x, sound = cleaned(x, harmless(x, mask, lengths, own=q_offset is None))
                q, k, v = self._own_heads(x, sound, positions, lengths, reach)
            else:
                q, k, v = self._cross_heads(x, context, mask, lengths, reach)
                q_offset = 0 if q_offset is None else q_offset
            if lengths is not None and reach.cache is None:
                real = masks.padding(checked_lengths(lengths, x.shape[0], reach.lengths(q, k)[1] or 0))
                mask = masks.both(real, mask)
            if self.pair_bias is not None:
                bias = self._with_pair(bias, pair, mask, q, *reach.lengths(q, k))

            out = reach.attention(
                q,
                k,
                v,
                mask=mask,
                bias=bias,
                score_mod=score_mod,
                scale=self.scale,
                dropout=self.dropout if self.training else 0.0,
                q_offset=q_offset,
            )
            if self.head_gates is not None:
                out = (out * reach.gates(self.head_gates)[..., None, None]).to(out.dtype)
            out = merge_heads(out)
            return self.out(out if self.gate is None else out * self.gate(x).sigmoid())

    def _reach(self, x: Tensor, context: Tensor | None, cache: KVCache | None, ring: Any) -> InProcess:
        if ring is None and self.mesh is None and not hasattr(cache, "append_shards"):
            return InProcess(self.heads, self.kv_heads, cache)
        from polyhead.distributed.layer import across_ranks

        return across_ranks(self, x, context, cache, ring)

    def _check(self, x: Tensor, context: Any, pair: Tensor | None, positions: Tensor | None) -> None:
        check_shape("x", x, {"batch": None, "length": None, "dim": self.dim})
        if context is not None and self.context_dim is None:
            raise ValueError("context is given, expected none: for cross-attention, build with context_dim")
        if pair is not None and self.pair_dim is None:
            raise ValueError("pair is given, expected none: the layer was built without pair_dim")
        if positions is not None and self.rotary is None:
            raise ValueError("positions is given, expected none: the layer was built without rotary")
        if self.head_gates is not None:
            forms = {"heads": self.heads}, {"batch": x.shape[0], "heads": self.heads}
            check_shape("head_gates", self.head_gates, *forms)

    def _with_pair(
        self, bias: Tensor | None, pair: Any, mask: Any, q: Tensor, queries: int, keys: int | None
    ) -> Tensor:
        assert self.pair_bias is not None
        batch, heads = q.shape[0], self.heads
        plane = {"queries": queries, "keys": keys, "pair_dim": self.pair_dim}
        check_shape("pair", pair, plane, {"batch": batch, **plane}, {"batch": 1, **plane})
        by_pair = projected(self.pair_bias, pair, harmless(pair, mask)).movedim(-1, -3).contiguous()
        if bias is None:
            return by_pair
        validate.bias(bias, Shape(batch, heads, queries, pair.shape[-2]), q.device)
        return by_pair + bias

    def _own_heads(
        self, x: Tensor, sound: Tensor | None, positions: Tensor | None, lengths: Any, reach: InProcess
    ) -> tuple[Tensor, Any, Any]:
        q, k, v = split_heads(self.qkv(x), self.head_dim, reach.heads, reach.kv_heads, reach.kv_heads)
        q, k = _normed(q, self.q_norm, reach), _normed(k, self.k_norm, reach)
        if self.rotary is not None:
            q, k = reach.applied(self.rotary, q, k, reach.positions(x) if positions is None else positions)
        return q, *reach.kept(spoiled(k, sound), spoiled(v, sound), lengths)

    def _cross_heads(
        self, x: Tensor, context: Any, mask: Any, lengths: Any, reach: InProcess
    ) -> tuple[Tensor, Any, Any]:
        cache = reach.cache
        if cache is not None and cache.window is not None:
            raise ValueError(
                "the cache has a window, expected none: cross-attention needs all of its context"
            )
        (q,) = split_heads(self.q(x), self.head_dim, reach.heads)
        q = _normed(q, self.q_norm, reach)
        if cache is not None and (any(cache.lengths) or (cache.lengths and context is None)):
            if context is not None or lengths is not None:
                raise ValueError(
                    "context or its lengths are given, expected neither: the cache has a context"
                )
            return q, *cache.read()
        check_shape(
            "context", context, {"batch": x.shape[0], "length": None, "context_dim": self.context_dim}
        )
        context, sound = cleaned(context, harmless(context, mask, lengths))
        k, v = split_heads(self.kv(context), self.head_dim, reach.kv_heads, reach.kv_heads)
        k = _normed(k, self.k_norm, reach)
        return q, *reach.kept(spoiled(k, sound), spoiled(v, sound), lengths)

    def extra_repr(self) -> str:
        return (
            f"heads={self.heads}, kv_heads={self.kv_heads}, head_dim={self.head_dim}, dropout={self.dropout}"
        )


def inputs_of(layer: Attention) -> dict[str, list[int]]:
    """The layer's input projections by name, and the heads of Q, K and V in each."""
    kv = [layer.kv_heads, layer.kv_heads]
    return {"qkv": [layer.heads, *kv]} if layer.context_dim is None else {"q": [layer.heads], "kv": kv}


def _normed(heads: Tensor, norm: Callable[[Tensor], Tensor] | None, reach: InProcess) -> Tensor:
    return heads if norm is None else reach.applied(norm, heads).to(heads.dtype)  # Autocast may widen them.
