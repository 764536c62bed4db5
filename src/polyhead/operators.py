"""The fused passes as `torch.library` operators, which compile, export and vmap can see through."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import dispatch, modes, operator_checks
from polyhead.graph.program import Program
from polyhead.strides import dense_rows, new_output

_PROGRAM = "str text, Tensor[] tensors, SymInt[] integers, float[] reals, float scale, float keep_scale"
_library = torch.library.Library("polyhead", "DEF")
_library.define(f"attention(Tensor q, Tensor k, Tensor v, {_PROGRAM}) -> (Tensor, Tensor, Tensor)")
_library.define(
    "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor stats, {_PROGRAM}, int[] slots) -> Tensor[]"
)
attention = torch.ops.polyhead.attention.default
attention_backward = torch.ops.polyhead.attention_backward.default


def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *program: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, queries, _ = q.shape
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    stats = lse.new_empty((batch, heads, queries, dispatch.backend(q).stats_width(v)))
    return new_output(q, v), lse, stats


def fields(program: Program) -> tuple[Any, ...]:
    """A program as the operators' arguments."""
    text, tensors, integers, reals, scale, keep_scale, _ = program
    return text, list(tensors), list(integers), list(reals), scale, keep_scale


def forward(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[Tensor, Tensor, Tensor]:
    """The output, log-sum-exp and statistics, through the operator only if something needs to see it."""
    if modes.eager(q, k, v, *program.tensors):
        return _run_forward(q, k, v, program)
    return attention(q, k, v, *fields(program))


def backward(tensors: Sequence[Any], program: Program, slots: Sequence[int]) -> list[Tensor]:
    """Likewise the gradients. `tensors` are grad_out, grad_lse or None, q, k, v, out and the statistics."""
    if modes.eager(*[x for x in tensors if x is not None], *program.tensors):
        return _run_backward(tensors, program, slots)
    return attention_backward(*tensors, *fields(program), list(slots))


def _run_forward(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, stats = _new_outputs(q, k, v)
    dispatch.backend(q).forward(dense_rows(q), dense_rows(k), dense_rows(v), program, out, lse, stats)
    return out, lse, stats


def _checked_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    program = Program(*rest)
    operator_checks.forward(q, k, v, program)
    return _run_forward(q, k, v, program)


def _run_backward(tensors: Sequence[Any], program: Program, slots: Sequence[int]) -> list[Tensor]:
    grad_out, grad_lse, q, k, v, out, stats = tensors
    grad_out, q, k, v, out = map(dense_rows, (grad_out, q, k, v, out))
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    return dispatch.backend(q).backward(
        grad_out, grad_lse, q, k, v, out, stats.contiguous(), program, tuple(slots)
    )


def _checked_backward(*args: Any) -> list[Tensor]:
    tensors, program, slots = args[:7], Program(*args[7:-1]), args[-1]
    operator_checks.backward(tensors, program, slots)
    return _run_backward(tensors, program, slots)


def _new_gradients(grad_out: Tensor, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
    q, k, v, _, _, _, tensors, *_, slots = rest
    return [new_output(x, x) for x in map(dense_rows, (q, k, v))] + [
        tensors[slot].new_empty(tensors[slot].shape) for slot in slots
    ]


def _sample_by_sample(operator: Callable[..., Sequence[Tensor]], fake: Any) -> Callable[..., Any]:
    """A vmap rule. Folding samples into the batch would change the `b` that functions see."""

    def pick(x: Any, dim: Any, sample: int | None) -> Any:
        if isinstance(dim, (list, tuple)):
            return [pick(item, item_dim, sample) for item, item_dim in zip(x, dim, strict=True)]
        if dim is None:
            return x
        return x.sum(dim, dtype=x.dtype) if sample is None else x.select(dim, sample)

    def rule(info: Any, in_dims: Any, *args: Any) -> Any:
        results = [operator(*pick(args, in_dims, sample)) for sample in range(info.batch_size)]
        results = results or [fake(*pick(args, in_dims, None))]  # No samples still need the shape of one.
        stacked = [torch.stack(x)[: info.batch_size] for x in zip(*results, strict=True)]
        container: Any = type(results[0])
        return container(stacked), container(0 for _ in stacked)

    return rule


for _name, _operator, _kernel, _fake in (
    ("attention", attention, _checked_forward, _new_outputs),
    ("attention_backward", attention_backward, _checked_backward, _new_gradients),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_vmap(_operator, _sample_by_sample(_operator, _fake), lib=_library)
