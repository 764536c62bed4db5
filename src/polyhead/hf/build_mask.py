"""The function in transformers' mask registry, called once a forward pass for each kind of layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from polyhead import masks, modes
from polyhead.hf.lazy_mask import Structure, lazy_mask


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **hints: Any,
) -> Tensor | None:
    """The mask that `mask_function` and the padding in `attention_mask` describe, as a rule.

    The offsets are the positions of the first query and the first key. The `hints` only tell other back ends
    when they may drop a mask.
    """
    # A static cache counts in tensors, and advances them in place before the layers attend.
    q_offset, kv_offset = (x.clone() if isinstance(x, Tensor) else x for x in (q_offset, kv_offset))
    rule, first_query = _pattern(mask_function, kv_length, q_offset, kv_offset)
    real = _real_keys(attention_mask, kv_length, kv_offset)
    if real is not None:
        rule = masks.padding(real) if rule is None else rule & masks.padding(real)
    if rule is None and allow_is_bidirectional_skip:
        return None
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "dtype": dtype,
        "device": device,
        "use_vmap": use_vmap,
    }
    structure = Structure(rule, first_query, arguments)
    # An export runs on fake tensors, which cannot be given another class.
    return structure.dense() if modes.exporting() else lazy_mask(structure)


def _pattern(
    function: Callable[..., Any], keys: int, q_offset: int | Tensor, kv_offset: int | Tensor
) -> tuple[masks.Mask | None, int | Tensor | None]:
    """The `mask` and `q_offset` for `polyhead.attention`, padding apart."""
    if function is bidirectional_mask_function:
        return None, None
    # transformers evaluates its masks for head 0 alone.
    first_query = q_offset - kv_offset
    if function is causal_mask_function and not isinstance(first_query, Tensor):
        return (None, None) if first_query >= keys - 1 else (masks.causal(), first_query)
    return masks.frozen(lambda b, h, i, j: function(b, b * 0, i + kv_offset, j + kv_offset)), first_query


def _real_keys(attention_mask: Tensor | None, keys: int, kv_offset: Any) -> Tensor | None:
    """(batch, keys), False at padding, or None if there is known to be none."""
    padded = prepare_padding_mask(attention_mask, keys, kv_offset)
    if padded is None:
        return None
    real = padded[:, kv_offset : kv_offset + keys].bool()
    return None if not is_tracing(real) and real.all() else real
