"""The two light kernels around the backward kernel, each over tiles of queries.

The row terms of a head are three vectors, padded to whole tiles: the peak, the base-2 logarithm of the sum
(+inf for a row that sees nothing or lies past the end, whose weights are then zero) and the mean gradient of
the weights.
"""

import triton
import triton.language as tl

from polyhead.cuda.kernels.language import INF, LOG2E, ceil_div, convert, dot, inline
from polyhead.cuda.kernels.memory import load_rows, row_pointers, store_rows


@inline
def _place(row_terms: tl.tuple, call: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """This program's batch row, head and queries, their first row terms, and the step to their next."""
    tiles = ceil_div(call.queries, spec.queries)
    plane, padded = tl.program_id(0) // tiles, tiles * spec.queries
    rows = tl.program_id(0) % tiles * spec.queries + tl.arange(0, spec.queries)
    terms = row_terms[0] + plane.to(tl.int64) * 3 * padded + rows
    return plane // call.heads, plane % call.heads, rows, terms, padded


@triton.jit
def row_terms_kernel(
    out: tl.tuple,
    grad_out: tl.tuple,
    stats: tl.tensor,
    grad_lse: tl.tensor,
    with_grad_lse: tl.tensor,
    row_terms: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    b, h, rows, terms, padded = _place(row_terms, call, spec)
    index, real = (b * call.heads + h).to(tl.int64) * call.queries + rows, rows < call.queries
    rest = tl.load(stats + 2 * index + 1, real, other=-INF)
    outs = load_rows(row_pointers(out, b, h, rows), real, spec.v_dim)
    grads = load_rows(row_pointers(grad_out, b, h, rows), real, spec.v_dim)
    if outs.dtype == tl.float32:
        # Summed as the weights' gradients are, so that the two cancel in a row that has a single weight.
        products = tl.where(rows[:, None] == rows[None, :], dot(outs, grads.T, None, spec.tf32), 0.0)
    else:
        products = convert(outs, tl.float32) * convert(grads, tl.float32)
    mean = tl.sum(products, 1) - tl.load(grad_lse + index, real & (with_grad_lse != 0), other=0.0)
    tl.store(terms, tl.load(stats + 2 * index, real, other=0.0))
    tl.store(terms + padded, tl.where(rest == -INF, INF, rest * LOG2E))
    tl.store(terms + padded + padded, tl.where(rest == -INF, 0.0, mean))


@triton.jit
def query_gradient_kernel(
    buffer: tl.tuple,
    copies: tl.tensor,
    row_terms: tl.tuple,
    grad_q: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """Sum the copies of the float32 buffer in order, scale and round."""
    b, h, rows, terms, padded = _place(row_terms, call, spec)
    seeing = tl.load(terms + padded) != INF
    total = tl.full([spec.queries, spec.width], 0.0, tl.float32)
    for copy in range(copies):
        total += load_rows(row_pointers(buffer, copy * call.batch + b, h, rows), seeing, spec.dim)
    store_rows(row_pointers(grad_q, b, h, rows), rows < call.queries, total * call.scale, spec.dim)
