"""A decoder step's two products with its source, whose gradients are most of the step's cost in training."""

from typing import Any

import torch
from torch import Tensor

from polyhead import modes


def product(x: Tensor, source: Tensor, transposed: bool = False) -> Tensor:
    """`x @ source`, or with `transposed` `x @ source.mT`, for tensors of three dimensions and one dtype."""
    one_step = x.shape[1] == 1 and source.requires_grad and torch.is_grad_enabled()
    with modes.without_autocast(x):
        if one_step and modes.eager(x, source) and not modes.forward_mode():
            return _OneRow.apply(x, source, transposed)
        return torch.bmm(x, source.mT if transposed else source)


class _OneRow(torch.autograd.Function):
    """The source's gradient is an outer product. PyTorch would take a general matrix product for it, which
    is several times slower, and with `transposed` leave it in a layout that is slow to add to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, source)
        ctx.transposed = transposed
        return torch.bmm(x, source.mT if transposed else source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, source), grad = ctx.saved_tensors, grad.contiguous()
        if ctx.transposed:
            return torch.bmm(grad, source), grad.mT * x, None
        return torch.bmm(grad, source.mT), x.mT * grad, None
