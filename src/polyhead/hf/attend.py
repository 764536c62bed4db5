"""The function in transformers' attention registry. Every attention layer calls it."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from polyhead import masks, scores
from polyhead.functional import attention, prepare
from polyhead.hf.cache import in_place
from polyhead.hf.lazy import Lazy
from polyhead.maps import attention_and_weights
from polyhead.watch import Arguments

# Models hand all their keyword arguments down, `labels` and `use_cache` too, so unknown ones must pass.
# These are the ones that would change the result.
_REFUSED = {
    "head_mask": "a mask over heads",
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of key blocks",
    "sinks": "a sink for each query",
    "read_index": "a paged cache",
    "block_table": "a paged cache",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention of (batch, heads, length, dim) tensors, returned as (batch, queries, heads, dim), and the
    weights if the caller wants them.

    A mask already holds the layer's causality and window, so `is_causal` and `sliding_window` decide only
    where there is none.
    """
    for name in others:
        if name in _REFUSED and others[name] is not None and others[name] is not False:
            raise NotImplementedError(
                f"{type(module).__name__} passes `{name}`, {_REFUSED[name]}; polyhead does not support it: "
                'use attn_implementation="eager"'
            )
    sizes = query.shape[0], query.shape[2], key.shape[2]
    mask: Any = None
    bias, q_offset = position_bias, None
    if isinstance(attention_mask, Lazy):
        structure = attention_mask.source
        if structure.built is None and structure.sizes == sizes:
            mask, q_offset = structure.rule, structure.q_offset
        else:
            mask, bias = _from_tensor(structure.dense(), bias)
    elif attention_mask is not None:
        mask, bias = _from_tensor(attention_mask, bias)
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _from_flags(causal, sliding_window, *sizes[1:])
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = masks.both(_packing(cu_seq_lens_q, cu_seq_lens_k, *sizes), mask)
    k, v = in_place(key, value)
    options: dict[str, Any] = {
        "mask": mask,
        "bias": bias,
        "score_mod": None if softcap is None else scores.softcap(softcap),
        "scale": scaling,
        "dropout": dropout if module.training else 0.0,
        "sinks": s_aux,
        "q_offset": q_offset,
    }
    if output_attentions or _collecting_weights():
        out, weights = attention_and_weights(Arguments(*prepare(query, k, v, **options), s_aux, q_offset))
    else:
        out, weights = attention(query, k, v, **options), None
    return out.transpose(1, 2).contiguous(), weights


def _collecting_weights() -> bool:
    """Some models, such as GPT-2, do not hand `output_attentions` down, and only collect what comes back."""
    if torch.compiler.is_dynamo_compiling() and not _active_collector.compiling:
        return False
    return any(name.endswith("attentions") for name in _active_collector.get() or ())


def _from_tensor(tensor: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The `mask` and `bias` for a dense mask, boolean or additive."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"attention_mask is a {type(tensor).__name__}, expected a tensor")
    if tensor.dtype == torch.bool:
        return tensor, bias
    if not tensor.is_floating_point():
        raise TypeError(f"attention_mask has dtype {tensor.dtype}, expected a boolean or additive float mask")
    return None, tensor if bias is None else bias + tensor


def _from_flags(causal: bool, window: int | None, queries: int, keys: int) -> masks.Mask | None:
    mask = masks.causal() if causal and queries > 1 else None
    if mask is not None and queries != keys:
        raise ValueError(
            f"a causal layer got {queries} queries, {keys} keys and no attention_mask, expected a mask: "
            "without one the queries' positions among the keys are unknown"
        )
    return mask if window is None else masks.both(masks.window(window), mask)


def _packing(
    of_queries: Tensor | None, of_keys: Tensor | None, batch: int, queries: int, keys: int
) -> masks.Mask:
    """Documents from cumulative lengths, which count through the rows of the batch one after another."""
    if of_queries is None or of_keys is None or queries != keys:
        raise ValueError(
            "packing needs both cu_seq_lens_q and cu_seq_lens_k, and as many queries as keys; "
            f"got {of_queries}, {of_keys}, {queries} queries and {keys} keys"
        )
    tokens = batch * keys
    if not torch.compiler.is_compiling() and not (torch.equal(of_queries, of_keys) and of_keys[-1] == tokens):
        raise ValueError(
            f"cu_seq_lens_q is {of_queries} and cu_seq_lens_k is {of_keys}, expected them to be equal and to "
            f"end at the batch's {tokens} tokens"
        )
    ids = torch.bucketize(torch.arange(tokens, device=of_keys.device), of_keys, right=True)
    return masks.documents(ids.view(batch, keys))
