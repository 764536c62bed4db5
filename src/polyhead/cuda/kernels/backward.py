"""The backward kernel: five matrix products a tile.

A program holds a tile of keys and values, sums their gradients in registers, and adds each share of the
queries' gradient to a float32 buffer. Tiles are transposed, keys by queries, so that weights go from the
registers straight into the next product.
"""

import triton
import triton.language as tl

from polyhead.cuda.kernels.language import INF, LOG2E, add_tile, anywhere, ceil_div, convert, dot, inline
from polyhead.cuda.kernels.memory import load_tile, row_pointers, store_rows
from polyhead.cuda.kernels.plan import entry_at, start_walk, table_row
from polyhead.cuda.kernels.scoring import final_scores, score_unit


@inline
def _add_to_queries(grad_q: tl.tuple, row: tl.tensor, share: tl.tensor, spec: tl.constexpr) -> None:
    if spec.tma_sums:
        add_tile(grad_q, row, share)
    else:
        columns = tl.arange(0, spec.dim.padded)[None, :]
        offsets = tl.arange(0, spec.queries)[:, None] * spec.dim.size + columns
        pointers = grad_q[0] + row.to(tl.int64) * spec.dim.size + offsets
        tl.atomic_add(pointers, share, columns < spec.dim.size, sem="relaxed")


@inline
def _sweep(
    held: tl.tuple,
    streams: tl.tuple,
    at: tl.tuple,
    walk: tl.tuple,
    careful: tl.constexpr,
    call: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    """The careful form clears the queries that see nothing, and leaves all but k's and v's gradients alone."""
    k, v, columns, ragged = held
    queries, grad_outs, row_terms, grad_q, sums = streams
    copy, b, h, heads = at
    to_base2, padded = score_unit(call, spec) * LOG2E, ceil_div(call.queries, spec.queries) * spec.queries
    grad_k = tl.full([spec.keys, spec.dim.padded], 0.0, tl.float32)
    grad_v = tl.full([spec.keys, spec.v_dim.padded], 0.0, tl.float32)

    n, entry = 0, entry_at(walk, 0, call, spec)
    for _ in tl.range(walk.count * heads, num_stages=1 if careful else None):
        start, partial = (entry >> 1) * spec.queries, ((entry & 1) != 0) | ragged
        rows, plane = start + tl.arange(0, spec.queries)[None, :], b * call.heads + h
        terms = row_terms[0] + (plane.to(tl.int64) * padded + start) * 3 + tl.arange(0, spec.queries)
        peak, rest = tl.load(terms), tl.load(terms + spec.queries)
        q = load_tile(queries, (b, h, start), call.queries, spec.queries, spec.dim, spec)
        grad_out = load_tile(grad_outs, (b, h, start), call.queries, spec.queries, spec.v_dim, spec)
        if careful:
            q = tl.where(rest[:, None] == INF, 0.0, q)
            grad_out = tl.where(rest[:, None] == INF, 0.0, grad_out)

        products = dot(k, q.T, None, spec.precision)
        scores = final_scores(products, partial, (b, h, rows, columns), call, spec)
        below_peak = tl.minimum(scores - peak[None, :], 0.0, propagate_nan=tl.PropagateNan.ALL)
        weights = tl.exp2(tl.fma(below_peak, to_base2, -rest[None, :]))

        grad_weights, kept = dot(v, grad_out.T, None, spec.precision), weights
        if spec.dropped:
            keep = spec.keep(b, h, rows, columns, call.captured)[0]
            kept = tl.where(keep, weights, 0.0)
            grad_weights = tl.where(keep, grad_weights * call.keep_scale, 0.0)
        grad_v = dot(convert(kept, v.dtype), grad_out, grad_v, spec.precision)

        grad_scores = weights * (grad_weights - tl.load(terms + 2 * spec.queries)[None, :])
        if spec.scored:
            live, scaled = scores != -INF, products * call.scale
            grad_scores = spec.gradient(
                b, h, rows, columns, call.captured, scaled, grad_scores, live, sums, not careful
            )
        grad_products = convert(grad_scores, k.dtype)
        grad_k = dot(grad_products, q, grad_k, spec.precision)
        if not careful:
            row = (copy * call.batch * call.heads + plane) * padded + start
            _add_to_queries(grad_q, row, dot(grad_products.T, k, None, spec.precision), spec)

        # One loop serves all the program's heads, so that its pipeline of loads is filled once.
        last = n + 1 == walk.count
        n, h = tl.where(last, 0, n + 1), h + last.to(tl.int32)
        entry = entry_at(walk, n, call, spec)
    return grad_k, grad_v


@inline
def _run(
    tile: tl.tensor,
    at: tl.tuple,
    sources: tl.tuple,
    streams: tl.tuple,
    targets: tl.tuple,
    schedule: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    _, b, h, heads = at
    start = tile * spec.keys
    columns, row = start + tl.arange(0, spec.keys), table_row(schedule, b, h, tile, call, spec)
    walk = start_walk(row, 0, 1, call, spec)
    k = load_tile(sources[0], (b, h // call.group, start), call.keys, spec.keys, spec.dim, spec)
    v = load_tile(sources[1], (b, h // call.group, start), call.keys, spec.keys, spec.v_dim, spec)
    if spec.masked:
        used = tl.load(row + 1 + tl.arange(0, spec.keys)[:, None]) != 0
        k, v = tl.where(used, k, 0.0), tl.where(used, v, 0.0)

    held = (k, v, columns[:, None], start + spec.keys > call.keys)
    grad_k, grad_v = _sweep(held, streams, at, walk, False, call, spec)
    if spec.masked or spec.scored:
        check = tl.sum(grad_k, 1) + tl.sum(grad_v, 1)
        if anywhere(check != check):
            grad_k, grad_v = _sweep(held, streams, at, walk, True, call, spec)
    if spec.masked:
        grad_k, grad_v = tl.where(used, grad_k, 0.0), tl.where(used, grad_v, 0.0)

    grad_k, grad_v, real = grad_k * call.scale, grad_v * call.keep_scale, columns < call.keys
    if heads == call.group:
        store_rows(row_pointers(targets[0], b, h // heads, columns), real, grad_k, spec.dim)
        store_rows(row_pointers(targets[1], b, h // heads, columns), real, grad_v, spec.v_dim)
    else:
        store_rows(row_pointers(targets[2], b, h // heads, columns), real, grad_k, spec.dim)
        store_rows(row_pointers(targets[3], b, h // heads, columns), real, grad_v, spec.v_dim)


@triton.jit
def backward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    grad_out: tl.tuple,
    grad_q: tl.tuple,
    row_terms: tl.tuple,
    targets: tl.tuple,
    sums: tl.tuple,
    heads: tl.tensor,
    lanes: tl.tensor,
    schedule: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """A program serves `heads` query heads. `targets` are the gradients of k and v, then float32 buffers
    for their shares if that is not the whole group.

    A head has `lanes` programs: one for each tile or, in the deterministic form, a few that take tiles in
    turn. Each of those adds to its own copy of `grad_q`, and so in a fixed order.
    """
    lane, plane = tl.program_id(0) % lanes, tl.program_id(0) // lanes * heads
    b, h = plane // call.heads, plane % call.heads
    streams = (q, grad_out, row_terms, grad_q, sums)
    if spec.deterministic:
        for turn in tl.range(lane, schedule.tiles, lanes, disable_licm=True):
            _run(schedule.first + turn, (lane, b, h, heads), (k, v), streams, targets, schedule, call, spec)
    else:
        _run(schedule.first + lane, (lane * 0, b, h, heads), (k, v), streams, targets, schedule, call, spec)
