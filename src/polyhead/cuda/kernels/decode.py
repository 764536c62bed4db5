"""The forward kernels for a few queries.

A tile's rows are the tokens of all heads of a group, so that K and V are read once. The tiles of keys are
dealt in turn to `splits` programs, whose partial results are merged.
"""

import triton
import triton.language as tl

from polyhead.cuda.kernels.language import INF, LOG2E, ceil_div
from polyhead.cuda.kernels.memory import load_rows, row_pointers, store_rows
from polyhead.cuda.kernels.plan import classify, compact
from polyhead.cuda.kernels.scoring import score_unit
from polyhead.cuda.kernels.softmax import attend, finish
from polyhead.cuda.kernels.walk import start_walk

PART_HEADER = tl.constexpr(8)  # A partial result is its peak, its sum, padding and then its values.
_MERGED = tl.constexpr(32)  # Partial results that a step of the merge takes.


@triton.jit
def decode_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    results: tl.tuple,
    parts: tl.tuple,
    splits: tl.tensor,
    schedule: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    job, kv_heads = tl.program_id(0), call.heads // call.group
    tile, rest = job % schedule.tiles, job // schedule.tiles
    split, plane = rest % splits, rest // splits
    b, kv_head = plane // kv_heads, plane % kv_heads
    packed = tile * spec.queries + tl.arange(0, spec.queries)
    rows, real = packed // call.group, packed < call.group * call.queries
    h = kv_head * call.group + packed % call.group

    row = schedule.table + job.to(tl.int64) * schedule.width
    if spec.masked:  # No other program needs this list, and planning here saves two launches.
        classify(row, b, h, rows, split, splits, True, call, spec)
        tl.debug_barrier()
        compact(row, ceil_div(ceil_div(call.keys, spec.keys) - split, splits), spec)
        tl.debug_barrier()
    walk = start_walk(row, split, splits, call, spec)

    queries = load_rows(row_pointers(q, b, h, rows), real, spec.dim)
    state = attend(queries, (k, v), (k, v), (b, h[:, None], kv_head, rows[:, None]), walk, call, spec)
    if splits == 1:
        finish(state, results, b, h, rows, call, spec)
    else:
        part = row_pointers(parts, b, h, rows * splits + split)
        tl.store(part, state[0], real)
        tl.store(part + 1, state[1], real)
        store_rows(part + PART_HEADER, real, state[2], spec.v_dim)


@triton.jit
def merge_kernel(
    parts: tl.tuple, splits: tl.tensor, results: tl.tuple, call: tl.tuple, spec: tl.constexpr
) -> None:
    """The running softmax once more, for one query, with partial results in the place of keys."""
    row, plane = tl.program_id(0) % call.queries, tl.program_id(0) // call.queries
    b, h = plane // call.heads, plane % call.heads
    to_base2 = score_unit(call, spec) * LOG2E
    peak, total = tl.full([1], -INF, tl.float32), tl.full([1], 0.0, tl.float32)
    acc = tl.full([1, spec.v_width], 0.0, tl.float32)

    for step in range(ceil_div(splits, _MERGED)):
        split = step * _MERGED + tl.arange(0, _MERGED)
        part, real = row_pointers(parts, b, h, row * splits + split), split < splits
        peaks = tl.load(part, real, other=-INF)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        shift = tl.where(new_peak == -INF, 0.0, new_peak)
        weights, decay = tl.exp2((peaks - shift) * to_base2), tl.exp2((peak - shift) * to_base2)
        peak, total = new_peak, total * decay + tl.sum(weights * tl.load(part + 1, real, other=0.0), 0)
        values = load_rows(part + PART_HEADER, real, spec.v_dim)
        acc = acc * decay[:, None] + tl.sum(weights[:, None] * values, 0, keep_dims=True)
    finish((peak, total, acc), results, b, h, row + tl.arange(0, 1), call, spec)
