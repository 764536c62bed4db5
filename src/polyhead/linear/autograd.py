"""Derivatives of the fused call: the first by the fused backward, higher ones through the plain form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import modes
from polyhead.linear import chunked
from polyhead.linear.fused import backward_operator, forward_operator, out_shape
from polyhead.linear.inputs import Inputs, state_shape


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, ctx.scale, ctx.normalize, ctx.keep = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # Zeros for the checkpoints would take as much memory again.
    ctx.save_for_backward(*tensors, output[2])


def _derivatives(ctx: Any, grad_out: Any, grad_state: Any, _: None) -> tuple[Tensor | None, ...]:
    *tensors, checkpoints = ctx.saved_tensors
    if grad_out is None:
        grad_out = tensors[0].new_zeros(out_shape(tensors[0], tensors[2]))
    if grad_state is None:
        grad_state = checkpoints.new_zeros(state_shape(tensors[1], tensors[2], ctx.normalize))
    wanted, nested = [at for at in range(len(tensors)) if ctx.needs_input_grad[at]], torch.is_grad_enabled()
    if (
        nested
        or modes.transformed()
        or modes.batched_gradient(grad_out)
        or modes.batched_gradient(grad_state)
    ):
        with torch.enable_grad():
            own = Inputs._make([x if x is None else x.view_as(x) for x in tensors])
            results = zip(chunked.attend(own, ctx.scale, ctx.normalize), (grad_out, grad_state), strict=True)
        outputs, grads = zip(*[pair for pair in results if pair[0].requires_grad], strict=True)
        leaves: Any = [own[at] for at in wanted]
        found = dict(
            zip(wanted, torch.autograd.grad(outputs, leaves, grads, create_graph=nested), strict=True)
        )
    else:
        call = (*tensors, ctx.scale, ctx.normalize)
        if not ctx.keep:  # A graph that was recorded for inference.
            checkpoints = forward_operator(*call, True)[2]
        grads = backward_operator(*call, checkpoints, grad_out, grad_state)
        found = {at: _summed_to(grads[at], tensors[at].shape[1]) for at in wanted}
    return tuple(found.get(at) for at in range(len(ctx.needs_input_grad)))


def _summed_to(grad: Tensor, heads: int) -> Tensor:
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(dim=2)


torch.library.register_autograd(forward_operator, _derivatives, setup_context=_save)
