"""Gives plain dense and causal calls to PyTorch's cuDNN or flash kernel.

In those calls every query sees a key and every key is seen, so the meanings that those kernels lack never
come up. Their log-sum-exp is stored as statistics with a sum of one, so either backward pass can follow
either forward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda as sdpa

from polyhead.cuda import hardware
from polyhead.cuda.outputs import fill, laid_out_like
from polyhead.graph import plain
from polyhead.graph.program import Program

_LEAST_QUERIES = 128  # With fewer, their tiles are mostly empty and ours pack heads or split keys.
_aten = torch.ops.aten


class Route(NamedTuple):
    kernel: str  # "cudnn" or "flash".
    causal: bool


def available(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
    """The kernel that PyTorch can run on these tensors, among those enabled. cuDNN leads from Hopper on."""
    if not q.is_cuda:
        return None
    params = sdpa.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
    if hardware.card(q.device).capability >= 90 and sdpa.can_use_cudnn_attention(params):
        return "cudnn"
    return "flash" if sdpa.can_use_flash_attention(params) else None


def _regular(x: Tensor) -> bool:
    by_batch, by_head, by_row, _ = strides = x.stride()
    return 0 not in strides and not (by_batch | by_head | by_row | x.shape[3]) % 8 and not x.data_ptr() % 16


def route(q: Tensor, k: Any, v: Any, program: Program) -> Route | None:
    if q.shape[2] < _LEAST_QUERIES or q.dtype is torch.float32 or q.shape[3] != v.shape[3]:
        return None
    if not isinstance(k, Tensor):  # They cannot read a cache's pages.
        return None
    causal = plain.causal_offset(program) == 0 and q.shape[2] == k.shape[2]
    if not (causal or program.text == plain.PLAIN) or not all(map(_regular, (q, k, v))):
        return None
    kernel = available(q, k, v, causal)
    return None if kernel is None else Route(kernel, causal)


def forward(
    to: Route,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor | None,
    stats: Tensor | None,
) -> None:
    if to.kernel == "cudnn":
        wanted = lse is not None or stats is not None
        results = _aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, wanted, 0.0, to.causal, scale=scale
        )
    else:
        results = _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, to.causal, scale=scale)
    fill(out, results[0])
    if lse is not None:
        lse.copy_(results[1].reshape(lse.shape))
    if stats is not None:
        torch.div(results[1].reshape(stats.shape[:3]), scale, out=stats.zero_()[..., 0])


def takes_backward(grad_lse: Tensor | None) -> bool:
    """Their backward passes know no gradient of the log-sum-exp, and add in no fixed order."""
    return grad_lse is None and not torch.are_deterministic_algorithms_enabled()


def backward(
    to: Route, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, scale: float
) -> list[Tensor]:
    lse = torch.add(stats[..., 1], stats[..., 0], alpha=scale).contiguous()
    if grad_out.stride() != out.stride() or not _regular(grad_out):
        grad_out = torch.empty_like(out).copy_(grad_out)
    tensors, sizes = (grad_out, q, k, v, out), (None, None, q.shape[2], k.shape[2], 0.0, to.causal)
    if to.kernel == "cudnn":
        seed = q.new_empty((), dtype=torch.int64)  # Unread without dropout.
        grads = _aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, lse.unsqueeze(-1), seed, seed, None, *sizes, scale=scale
        )
    else:
        seed = q.new_empty(2, dtype=torch.uint64)
        grads = _aten._scaled_dot_product_flash_attention_backward(
            *tensors, lse, *sizes, seed, seed[0], scale=scale
        )
    return [laid_out_like(x, grad) for x, grad in zip((q, k, v), grads, strict=True)]
