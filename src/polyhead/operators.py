"""The fused passes as `torch.library` operators, which compile, export and vmap can see through."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import dispatch, modes, operator_checks
from polyhead.cache.stored import Keys
from polyhead.graph.program import Program

_PROGRAM = "str text, Tensor[] tensors, SymInt[] integers, float[] reals, float scale, float keep_scale"
_library = torch.library.Library("polyhead", "DEF")
_library.define(f"attention(Tensor q, Tensor k, Tensor v, {_PROGRAM}) -> (Tensor, Tensor, Tensor)")
_library.define(
    "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor stats, {_PROGRAM}, int[] slots) -> Tensor[]"
)
attention = torch.ops.polyhead.attention.default
attention_backward = torch.ops.polyhead.attention_backward.default


def new_output(q: Tensor, v: Keys) -> Tensor:
    """An output laid out like q: tokens before heads if q came from a transposed projection."""
    (batch, heads, queries, dim), size = q.shape, v.shape[3]
    if size == dim and q.is_contiguous():
        return torch.empty_like(q)  # The quickest way to the same layout.
    _, by_head, by_query, _ = q.stride()
    if 0 < by_head < by_query:
        return q.new_empty_strided(
            (batch, heads, queries, size), (queries * heads * size, size, heads * size, 1)
        )
    return q.new_empty((batch, heads, queries, size))


def dense_rows(x: Tensor) -> Tensor:
    """`x` with each head's vector contiguous, as kernels read it. Other strides are left as they are."""
    return x if x.stride()[3] == 1 or x.shape[3] == 1 else x.contiguous()


def needless(*tensors: Tensor) -> bool:
    """Whether a pass can run with no operator around it, whose dispatch would outlast a small call."""
    if torch.compiler.is_compiling() or modes.transformed() or modes.observed():
        return False
    return modes.in_memory(tensors)


def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *program: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    stats = lse.new_empty((*lse.shape, dispatch.backend(q).stats_width(v)))
    return new_output(q, v), lse, stats


def run_forward(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, stats = _new_outputs(q, k, v)
    dispatch.backend(q).forward(
        dense_rows(q), dense_rows(k), dense_rows(v), Program(*fields), out, lse, stats
    )
    return out, lse, stats


def _checked_forward(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    operator_checks.forward(q, k, v, Program(*fields))
    return run_forward(q, k, v, *fields)


def run_backward(grad_out: Tensor, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
    q, k, v, out, stats, *fields, slots = rest
    grad_out, q, k, v, out = (dense_rows(x) for x in (grad_out, q, k, v, out))
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    return dispatch.backend(q).backward(
        grad_out, grad_lse, q, k, v, out, stats.contiguous(), Program(*fields), tuple(slots)
    )


def _checked_backward(grad_out: Tensor, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
    q, k, v, out, stats, *fields, slots = rest
    operator_checks.backward(grad_out, grad_lse, q, k, v, out, stats, Program(*fields), slots)
    return run_backward(grad_out, grad_lse, *rest)


def _new_gradients(grad_out: Tensor, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
    q, k, v, _, _, _, tensors, *_, slots = rest
    return [new_output(x, x) for x in map(dense_rows, (q, k, v))] + [
        tensors[slot].new_empty(tensors[slot].shape) for slot in slots
    ]


def _sample_by_sample(operator: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """A vmap rule. Folding samples into the batch would change the `b` that functions see."""

    def pick(x: Any, dim: Any, sample: int) -> Any:
        if isinstance(dim, (list, tuple)):
            return [pick(item, item_dim, sample) for item, item_dim in zip(x, dim, strict=True)]
        return x if dim is None else x.select(dim, sample)

    def rule(info: Any, in_dims: Any, *args: Any) -> Any:
        results = [operator(*pick(args, in_dims, sample)) for sample in range(info.batch_size)]
        container: Any = type(results[0])
        return container(torch.stack(x) for x in zip(*results, strict=True)), container(0 for _ in results[0])

    return rule


for _name, _operator, _kernel, _fake in (
    ("attention", attention, _checked_forward, _new_outputs),
    ("attention_backward", attention_backward, _checked_backward, _new_gradients),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_vmap(_operator, _sample_by_sample(_operator), lib=_library)
