"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from polyhead import masks
from polyhead.functional import attention
from polyhead.shape import check_broadcasts


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function, with its signature and meaning: `is_causal` lines up the first query and key,
    tensors have any number of leading dimensions, and grouped heads need `enable_gqa`."""
    offset = 0 if is_causal else None
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask is a {type(attn_mask).__name__}, expected a boolean or float tensor")
        if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
            raise TypeError(f"attn_mask has dtype {attn_mask.dtype}, expected torch.bool or a float")
        if type(attn_mask).__name__ == "CausalBias":  # From torch.nn.attention.bias: it holds no values.
            if is_causal:
                raise ValueError("attn_mask is a CausalBias and is_causal is True, expected only one of them")
            offset = 0 if attn_mask.variant.name == "UPPER_LEFT" else None  # type: ignore[attr-defined]
            attn_mask, is_causal = None, True

    leading = None
    usual = isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)
    if usual := usual and query.ndim == key.ndim == value.ndim == 4:
        (batch, heads, queries, _), (k_batch, kv_heads, keys, _) = query.shape, key.shape
        v_batch, v_heads, _, _ = value.shape
        usual = batch == k_batch == v_batch and kv_heads == v_heads and (enable_gqa or heads == kv_heads)
    if not usual:
        leading, query, key, value, attn_mask = _as_four_dimensions(query, key, value, attn_mask, enable_gqa)
    elif attn_mask is not None:
        check_broadcasts("attn_mask", attn_mask, (batch, heads, queries, keys))

    mask: masks.MaskLike | None = masks.causal() if is_causal else None
    bias = attn_mask
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        mask, bias = masks.causal() & attn_mask if is_causal else attn_mask, None
    out = attention(query, key, value, mask=mask, bias=bias, scale=scale, dropout=dropout_p, q_offset=offset)
    return out if leading is None else out.view(*leading, *out.shape[2:])


def _as_four_dimensions(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[torch.Size, Tensor, Tensor, Tensor, Tensor | None]:
    """The output's leading dimensions, and the tensors with all but the last of those folded into one."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.dim() < 2:
            raise TypeError(f"{name} must be a tensor of shape (..., length, dim)")
    shapes = [x.shape[:-2] for x in (query, key, value)]
    try:
        leading = torch.broadcast_shapes(
            shapes[0], *((*s[:-1], 1) if grouped and s else s for s in shapes[1:])
        )
    except RuntimeError:
        raise ValueError(
            f"query, key and value have leading dimensions {[tuple(s) for s in shapes]}, expected them to "
            "broadcast; pass enable_gqa=True for fewer key and value heads"
        ) from None
    if mask is not None:
        check_broadcasts("attn_mask", mask, (*leading, query.shape[-2], key.shape[-2]))
    batch, heads = leading[:-1], leading[-1] if leading else 1

    def fold(x: Tensor) -> Tensor:
        x = x.view((1,) * (3 - x.dim()) + x.shape) if x.dim() < 3 else x
        if math.prod(x.shape[:-3]) == 1:
            return x.reshape(1, *x.shape[-3:])
        return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])

    query, key, value = fold(query).expand(-1, heads, -1, -1), fold(key), fold(value)
    if key.shape[1] != value.shape[1] and 1 not in (key.shape[1], value.shape[1]):
        common = math.lcm(key.shape[1], value.shape[1])  # PyTorch lets them be grouped differently.
        key, value = (x.repeat_interleave(common // x.shape[1], dim=1) for x in (key, value))
    return leading, query, key, value, None if mask is None else fold(mask)
