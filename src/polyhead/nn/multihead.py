"""A drop-in for `torch.nn.MultiheadAttention`."""

import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polyhead import masks, validate
from polyhead.functional import attention
from polyhead.nn import torch_masks
from polyhead.nn.shapes import check_shape, merge_heads, split_heads
from polyhead.nn.shielding import cleaned, harmless, spoiled
from polyhead.nn.weights import attention_with_weights
from polyhead.shape import Shape

_Model = TypeVar("_Model", bound=nn.Module)


class MultiheadAttention(nn.MultiheadAttention):
    """PyTorch's module, with its arguments, parameters and results, on `polyhead.attention`.

    It differs in three ways. A query that sees no key has zero weights, never NaN. `is_causal` needs no
    `attn_mask`. And without `need_weights`, dropout drops other weights for the same seed.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            add_bias_kv,
            add_zero_attn,
            kdim,
            vdim,
            batch_first,
            device,
            dtype,
        )
        _check_settings(self)
        self.register_forward_pre_hook(_insist_on_forward)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `need_weights`, the weights, which take memory quadratic in the length."""
        if isinstance(query, Tensor) and query.is_nested:
            if not (query is key is value and self.batch_first and key_padding_mask is attn_mask is None):
                raise ValueError("query is nested, expected self-attention with batch_first and no masks")
            return self._nested(query, need_weights, average_attn_weights, is_causal)

        shape, batched = self._checked(query, key, value), query.dim() == 3
        added = (self.bias_k is not None) + bool(self.add_zero_attn)

        given = [] if attn_mask is None else [torch_masks.per_score(attn_mask, shape)]
        if key_padding_mask is not None:
            given.append(torch_masks.per_key(key_padding_mask, shape, batched))
        elif is_causal and not need_weights:  # PyTorch takes the hint for the whole mask, added keys too.
            given = []
        if is_causal and (need_weights or (added and given)):
            given.append(torch_masks.future(shape, query.device))
            is_causal = False
        seen, bias = torch_masks.merged(given, added)

        q, k, v = self._project(query, key, value, seen)
        k, v = self._with_added_keys(k, v)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            out, weights = attention_with_weights(q, k, v, seen, bias, dropout, average_attn_weights)
        else:
            mask = masks.both(masks.causal(), seen) if is_causal else seen
            out = attention(q, k, v, mask=mask, bias=bias, dropout=dropout, q_offset=0 if is_causal else None)
        out = merge_heads(out)
        if not batched:
            out, weights = out[0], None if weights is None else weights[0]
        elif not self.batch_first:
            out = out.transpose(0, 1).contiguous()
        return F.linear(out, self.out_proj.weight, self.out_proj.bias), weights

    def _checked(self, query: Tensor, key: Tensor, value: Tensor) -> Shape:
        """The shape of the scores, without added keys."""
        axes = ("batch", "length") if self.batch_first else ("length", "batch")
        width = {"embed_dim": self.embed_dim}
        check_shape("query", query, {**dict.fromkeys(axes), **width}, {"length": None, **width})
        sizes = dict(zip(axes if query.dim() == 3 else ("length",), query.shape, strict=False))
        check_shape("key", key, {**sizes, "length": None, "kdim": self.kdim})
        keys = key.shape[-2 if self.batch_first else 0]
        check_shape("value", value, {**sizes, "length": keys, "vdim": self.vdim})
        return Shape(sizes.get("batch", 1), self.num_heads, sizes["length"], keys)

    def _project(self, query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None) -> list[Tensor]:
        """The heads of q, k and v. Inputs that are one tensor share one product."""
        fused = self.in_proj_weight
        groups = [(query, 1), (key, 1), (value, 1)]
        if fused is not None and key is value:
            groups = [(query, 3)] if query is key else [(query, 1), (key, 2)]

        def parts(x: Tensor | None) -> Any:
            if x is None or len(groups) == 1:
                return [x] * len(groups)
            return x.split([count * self.embed_dim for _, count in groups])

        matrices = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if fused is None else parts(fused)
        )
        heads: list[Tensor] = []
        for (x, count), matrix, bias in zip(groups, matrices, parts(self.in_proj_bias), strict=True):
            x, sound = cleaned(x, not (x is key or x is value) or harmless(x, seen))
            y, sound = (
                self._by_batch(F.linear(x, matrix, bias)),
                None if sound is None else self._by_batch(sound),
            )
            for part in split_heads(y, self.head_dim, *[self.num_heads] * count):
                heads.append(spoiled(part, sound) if heads else part)  # The first is q.
        return heads

    def _by_batch(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)

    def _with_added_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """k and v, followed by the token of `add_bias_kv` and that of `add_zero_attn`."""

        def extended(x: Tensor, learned: Tensor | None) -> Tensor:
            if learned is not None:
                (token,) = split_heads(learned.to(x.dtype), self.head_dim, self.num_heads)
                x = torch.cat([x, token.expand(x.shape[0], -1, -1, -1)], dim=2)
            return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

        return extended(k, self.bias_k), extended(v, self.bias_v)

    def _nested(
        self, x: Tensor, need_weights: bool, average: bool, causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Self-attention on a nested tensor, which `TransformerEncoder` makes of a padded batch."""
        if x.layout != torch.strided:
            raise TypeError(f"query is nested with layout {x.layout}, expected torch.strided")
        rows = x.unbind()
        padded = nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
        lengths = torch.tensor([len(row) for row in rows], device=x.device)
        padding = torch.arange(padded.shape[1], device=x.device) >= lengths[:, None]
        out, weights = MultiheadAttention.forward(
            self, padded, padded, padded, padding, need_weights, None, average, causal
        )
        if weights is not None:
            weights = weights.masked_fill(padding[:, :, None] if average else padding[:, None, :, None], 0)
        kept = [y[: len(row)] for y, row in zip(out, rows, strict=True)]
        return torch.nested.as_nested_tensor(kept), weights


def swap(model: _Model) -> _Model:
    """Turns each `torch.nn.MultiheadAttention` in `model` into polyhead's, in place, and returns `model`.

    The modules stay the same objects, so their parameters, hooks and optimizers carry on. A subclass may
    compute something else, so it is left as it is, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    chosen = []
    for name, module in model.named_modules():
        if type(module) is nn.MultiheadAttention:
            _check_settings(module)
            chosen.append(module)
        elif isinstance(module, nn.MultiheadAttention) and not isinstance(module, MultiheadAttention):
            kind = type(module).__name__
            warnings.warn(f"swap leaves {name or 'model'} as it is: {kind} is a subclass", stacklevel=2)
    for module in chosen:
        module.__class__ = MultiheadAttention
        module.register_forward_pre_hook(_insist_on_forward)
    return model


def _check_settings(module: nn.MultiheadAttention) -> None:
    validate.dropout(module.dropout)
    if module.head_dim > validate.MAX_HEAD_SIZE:
        raise ValueError(
            f"embed_dim / num_heads is {module.head_dim}, expected at most {validate.MAX_HEAD_SIZE}"
        )


def _insist_on_forward(module: nn.Module, args: Any) -> None:
    """In eval mode, `TransformerEncoderLayer` hands its attention's parameters to a kernel of PyTorch's and
    never calls the module, unless the module has a hook. This is that hook."""
