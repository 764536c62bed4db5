"""Launches the backward pass."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from polyhead.cuda import faults, launch, layout
from polyhead.cuda.binding import bind
from polyhead.cuda.kernels.arguments import Aligned, Call
from polyhead.cuda.kernels.backward import backward_kernel
from polyhead.cuda.kernels.rows import query_gradient_kernel, row_terms_kernel
from polyhead.cuda.kernels.sums import FRACTION_BITS, LEAST_EXPONENT
from polyhead.cuda.outputs import laid_out_like
from polyhead.cuda.scheduling import schedules
from polyhead.cuda.spec import Spec
from polyhead.graph.program import Program
from polyhead.strides import new_output

_WAVES = 3  # Of programs, so that the uneven last one costs little.


def _share_work(spec: Spec, call: Call) -> tuple[int, int]:
    """The query heads that a program serves, and the copies of the queries' gradient."""
    planes, tiles, processors = call.batch * call.heads, -(-call.keys // spec.keys), spec.key.card.processors
    choices = [1] if spec.per_head else [n for n in range(call.group, 0, -1) if call.group % n == 0]
    if spec.deterministic:  # Parallel heads need less memory than parallel tiles.
        heads = next((n for n in choices if planes // n >= processors), 1)
        return heads, min(max(processors // (planes // heads), 1), tiles)
    return next((n for n in choices if planes // n * tiles >= _WAVES * processors), 1), 1


def _new_sums(x: Tensor, deterministic: bool) -> tuple[Tensor, ...]:
    if deterministic:
        return x.new_full(x.shape, LEAST_EXPONENT.value, dtype=torch.int32), x.new_zeros(
            x.shape, dtype=torch.int64
        )
    return (x.new_zeros(x.shape, dtype=torch.float32),)


def _total(sums: tuple[Tensor, ...]) -> Tensor:
    if len(sums) == 1:
        return sums[0]
    exponents, totals = sums
    unit = torch.exp2((exponents - (127 + FRACTION_BITS.value)).double())
    return (totals * unit).masked_fill(exponents == 255, torch.nan)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    program: Program,
    slots: tuple[int, ...],
) -> list[Tensor]:
    originals = (q, k, v)
    q, k, v, out, grad_out = map(layout.aligned, (q, k, v, out, grad_out))
    spec, call = bind("backward", (q, k, v, grad_out), program, slots)
    heads, copies = _share_work(spec, call)
    row_jobs, padded = (
        call.batch * call.heads * -(-call.queries // spec.queries),
        -call.queries % spec.queries + call.queries,
    )

    row_terms = Aligned((stats.new_empty(3 * call.batch * call.heads, padded),))
    of_lse = (stats, 0) if grad_lse is None else (grad_lse, 1)
    launch.run(
        row_terms_kernel,
        row_jobs,
        (layout.view(out), layout.view(grad_out), stats, *of_lse, row_terms, call),
        spec,
    )

    grads = [new_output(x, x) for x in (q, k, v)]
    whole = heads == call.group
    shares = [
        stats.new_empty((1, 1, 1, 8) if whole else (call.batch, call.heads // heads, *x.shape[2:]))
        for x in (k, v)
    ]
    buffer = stats.new_empty((copies * call.batch, call.heads, padded, spec.dim))
    sums = [_new_sums(program.tensors[slot], spec.deterministic) for slot in slots]
    tensors = (
        layout.source(q, spec.queries, spec),
        layout.source(grad_out, spec.queries, spec),
        TensorDescriptor.from_tensor(row_terms[0], [1, spec.queries]) if spec.tma else row_terms,
        (layout.view(q), layout.view(grad_out), row_terms, layout.view(k), layout.view(v)),
        _summed_into(buffer.view(-1, spec.dim), spec),
        tuple(map(layout.view, (*grads[1:], *shares))),
    )
    for turn in range(2 if spec.deterministic and slots else 1):
        buffer.zero_()
        of_captured = tuple((*x, turn) if spec.deterministic else x for x in sums)
        for schedule in schedules(q, spec, call):
            lanes = copies if spec.deterministic else schedule.tiles
            args = (*tensors, of_captured, heads, lanes, schedule, call)
            launch.run(backward_kernel, call.batch * call.heads // heads * lanes, args, spec)

    launch.run(
        query_gradient_kernel,
        row_jobs,
        (layout.view(buffer), copies, row_terms, layout.view(grads[0]), call),
        spec,
    )
    if not whole:
        for grad, parts in zip(grads[1:], shares, strict=True):
            grad.copy_(parts.unflatten(1, (k.shape[1], -1)).sum(2))
    faults.check(program, call.ticket)
    grads = [laid_out_like(x, grad[..., : x.shape[3]]) for x, grad in zip(originals, grads, strict=True)]
    return grads + [_total(x).to(program.tensors[slot].dtype) for x, slot in zip(sums, slots, strict=True)]


def _summed_into(rows: Tensor, spec: Spec) -> Any:
    if spec.tma_sums:
        return TensorDescriptor.from_tensor(rows, [spec.queries, spec.width])
    return Aligned((rows,))
