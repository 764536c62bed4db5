"""The score of Bahdanau's attention, without its (batch, queries, keys, hidden) tensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polyhead import dispatch, modes
from polyhead.reference import widened

_CHUNK_FEATURES = 2**21


class AdditiveScore(nn.Module):
    """`vector . tanh(query(x) + key(context))`, in two halves so that the keys are projected once."""

    def __init__(self, dim: int, context_dim: int, hidden_dim: int, bias: bool, **like: Any) -> None:
        super().__init__()
        self.query = nn.Linear(dim, hidden_dim, bias=False, **like)
        self.key = nn.Linear(context_dim, hidden_dim, bias, **like)
        self.vector = nn.Parameter(torch.empty(hidden_dim, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.vector) ** -0.5
        nn.init.uniform_(self.vector, -bound, bound)

    def forward(self, x: Tensor, keys: Tensor, seen: Tensor | None) -> Tensor:
        return additive_scores(widened(self.query(x)), keys, widened(self.vector), seen)


def additive_scores(q: Tensor, k: Tensor, vector: Tensor, seen: Tensor | None) -> Tensor:
    """`vector . tanh(q_i + k_j)` for (batch, length, hidden) q and k, as (batch, queries, keys).

    The caller must drop the scores where `seen` is False: they may not have been computed.
    """
    if not _fusable(q, k, vector, seen):
        return _in_chunks(q, k, vector)
    inputs = q.contiguous(), k.contiguous(), vector.contiguous()
    if torch.is_grad_enabled():
        return _Fused.apply(*inputs, seen)
    return _kernels().forward(*inputs, seen)


def _fusable(q: Tensor, k: Tensor, vector: Tensor, seen: Tensor | None) -> bool:
    tensors = (q, k, vector) if seen is None else (q, k, vector, seen)
    return (
        modes.eager(*tensors)
        and not modes.forward_mode()
        and all(x.is_cpu for x in tensors)
        and q.dtype is k.dtype is vector.dtype is torch.float32
        and vector.shape == q.shape[2:] == k.shape[2:]
        and q.shape[0] == k.shape[0]
        and dispatch.backend(q).refusal(q.device) is None
    )


def _kernels() -> Any:
    from polyhead.cpu import additive  # It loads LLVM, which `import polyhead` must not.

    return additive


def _formula(q: Tensor, k: Tensor, vector: Tensor) -> Tensor:
    return ((q.unsqueeze(2) + k.unsqueeze(1)).tanh() * vector).sum(dim=-1)


def _in_chunks(q: Tensor, k: Tensor, vector: Tensor) -> Tensor:
    """A few queries at a time, which the backward pass computes again. A compiler fuses them all instead."""
    step = max(_CHUNK_FEATURES // max(k.numel(), 1), 1)
    parts = [q] if torch.compiler.is_compiling() else q.split(step, dim=1)
    if not modes.can_checkpoint():
        return torch.cat([_formula(part, k, vector) for part in parts], dim=1)
    return torch.cat([checkpoint(_formula, part, k, vector, use_reentrant=False) for part in parts], dim=1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, vector: Tensor, seen: Tensor | None) -> Tensor:
        ctx.save_for_backward(q, k, vector)
        return _kernels().forward(q, k, vector, seen)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, nested = ctx.saved_tensors, torch.is_grad_enabled()
        if not nested and modes.eager(grad, *inputs):
            return *_kernels().backward(*[x.contiguous() for x in (grad, *inputs)]), None
        with torch.enable_grad():  # For second derivatives, and batches of gradients.
            leaves = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            scores = _in_chunks(*leaves)
        return *torch.autograd.grad(scores, leaves, grad, create_graph=nested), None
