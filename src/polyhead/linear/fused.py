"""The CPU kernels as `torch.library` operators."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import modes, operator_checks
from polyhead.huge_pages import in_huge_pages
from polyhead.linear.inputs import Inputs, checked, state_shape
from polyhead.strides import dense_rows, new_output

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? log_decay, Tensor? beta, Tensor? state"
_CALL = f"{_TENSORS}, float scale, bool normalize"
_library = torch.library.Library("polyhead", "FRAGMENT")
_library.define(f"linear_attention({_CALL}, bool keep) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"linear_attention_backward({_CALL}, Tensor checkpoints, Tensor grad_out, Tensor grad_state) -> Tensor[]"
)
forward_operator = torch.ops.polyhead.linear_attention.default
backward_operator = torch.ops.polyhead.linear_attention_backward.default


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("polyhead.cpu.linear_launch")


def attend(inputs: Inputs, scale: float, normalize: bool) -> tuple[Tensor, Tensor]:
    training = inputs.training
    if training or not modes.eager(*[x for x in inputs if x is not None]):
        return forward_operator(*inputs, scale, normalize, training)[:2]
    return _run(inputs, None, scale, normalize)


def _dense(inputs: Inputs) -> tuple[Any, ...]:
    q, k, v, log_decay, beta, state = inputs
    return (
        dense_rows(q),
        dense_rows(k),
        dense_rows(v),
        log_decay,
        beta,
        state if state is None else dense_rows(state),
    )


def _run(inputs: Inputs, checkpoints: Tensor | None, scale: float, normalize: bool) -> tuple[Tensor, Tensor]:
    out, state = _new_results(*inputs[:3], normalize)
    _kernels().forward(
        (*_dense(inputs), checkpoints, in_huge_pages(out), in_huge_pages(state)), scale, normalize
    )
    return out, state


def _new_like(x: Tensor, v: Tensor, heads: int) -> Tensor:
    """Laid out like x, with these heads and the head size of v."""
    return new_output(x, v) if x.shape[1] == heads else x.new_empty(x.shape[0], heads, *v.shape[2:])


def _new_results(q: Tensor, k: Tensor, v: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    out = new_output(q if q.shape[1] >= v.shape[1] else v, v)
    return out, q.new_empty(state_shape(k, v, normalize), dtype=torch.float32)


def out_shape(q: Tensor, v: Tensor) -> tuple[int, ...]:
    return v.shape[0], max(q.shape[1], v.shape[1]), *v.shape[2:]


def _checkpoints_shape(k: Tensor, v: Tensor, normalize: bool, keep: bool) -> tuple[int, ...]:
    batch, heads, dim, width = state_shape(k, v, normalize)
    return batch, heads, _kernels().checkpoint_rows(k.shape[2], dim) if keep else 0, width


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    out, state = _new_results(q, k, v, rest[-2])
    return out, state, state.new_empty(_checkpoints_shape(k, v, *rest[-2:]))


def _checked(tensors: Sequence[Any], normalize: bool) -> Inputs:
    """A recorded graph may be run on other inputs than it was made for, and kernels take them on trust."""
    inputs = checked(*tensors, normalize)  # type: ignore[call-arg]
    if inputs.q.dtype is torch.float64 or not (inputs.q.numel() and inputs.v.numel()):
        raise ValueError("the call was recorded for a fused kernel, but q or v is float64 or empty")
    if not inputs.q.is_cpu:
        raise ValueError(f"the call was recorded for the CPU, but q is on {inputs.q.device}")
    for name, x in zip(inputs._fields, inputs, strict=True):
        if x is not None:
            operator_checks.stored(name, x, inputs.q.device)
    return inputs


def _forward(*args: Any) -> tuple[Tensor, ...]:
    *tensors, scale, normalize, keep = args
    inputs = _checked(tensors, normalize)
    shape = _checkpoints_shape(inputs.k, inputs.v, normalize, keep)
    checkpoints = in_huge_pages(inputs.q.new_empty(shape, dtype=torch.float32))
    return *_run(inputs, checkpoints if keep else None, scale, normalize), checkpoints


def _new_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    """One for each input, given or not. Those of q and k have a head for each head that uses them."""
    grad_out, grad_state = rest[-2:]
    heads = [
        _new_like(x, x, count) for x, count in ((q, grad_out.shape[1]), (k, v.shape[1]), (v, v.shape[1]))
    ]
    gates = [grad_state.new_empty(0 if gate is None else v.shape[:3]) for gate in rest[:2]]
    return [*heads, *gates, grad_state.new_empty(grad_state.shape)]


def _backward(*args: Any) -> list[Tensor]:
    *tensors, scale, normalize, checkpoints, grad_out, grad_state = args
    q, k, v, *_ = inputs = _checked(tensors, normalize)
    for name, x, shape, dtype in (
        ("checkpoints", checkpoints, _checkpoints_shape(k, v, normalize, True), torch.float32),
        ("grad_out", grad_out, out_shape(q, v), q.dtype),
        ("grad_state", grad_state, state_shape(k, v, normalize), torch.float32),
    ):
        operator_checks.shaped(name, x, shape, dtype, q.device)
    grads = _new_gradients(*inputs, grad_out, grad_state)
    given = [dense_rows(x) for x in (checkpoints, grad_out, grad_state)]
    targets = [in_huge_pages(x) if x.numel() else None for x in grads]
    _kernels().backward((*_dense(inputs), *given, *targets), scale, normalize)
    return grads


_library.impl("linear_attention", _forward, "CompositeExplicitAutograd")
_library.impl("linear_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_operator, _fake_forward, lib=_library)
torch.library.register_fake(backward_operator, _new_gradients, lib=_library)
