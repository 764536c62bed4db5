"""The backward kernel: five matrix products a tile.

A program holds a tile of keys and values, sums their gradients in registers, and adds each share of the
queries' gradient to a float32 buffer. Tiles are transposed, keys by queries, so that weights go from the
registers straight into the next product.
"""

import triton
import triton.language as tl

from polyhead.cuda.kernels.language import INF, LOG2E, add_tile, anywhere, ceil_div, convert, dot, inline
from polyhead.cuda.kernels.memory import load_some, load_tile, row_pointers, store_rows
from polyhead.cuda.kernels.scoring import final_scores, score_unit
from polyhead.cuda.kernels.walk import start_walk, step_at, table_row


@inline
def _add_to_queries(grad_q: tl.tuple, row: tl.tensor, share: tl.tensor, spec: tl.constexpr) -> None:
    if spec.tma_sums:
        add_tile(grad_q, row, share)
    else:
        columns = tl.arange(0, spec.width)[None, :]
        offsets = tl.arange(0, spec.queries)[:, None] * spec.dim + columns
        pointers = grad_q[0] + row.to(tl.int64) * spec.dim + offsets
        tl.atomic_add(pointers, share, columns < spec.dim, sem="relaxed")


@inline
def _row_term(
    terms: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    padded: tl.tensor,
    height: tl.constexpr,
    tma: tl.constexpr,
) -> tl.tensor:
    if tma:
        vector = terms.load([row, start]).reshape(height)
    else:
        vector = tl.load(terms[0] + (row.to(tl.int64) * padded + start) + tl.arange(0, height))
    return vector


@inline
def _sweep(
    held: tl.tuple,
    sources: tl.tuple,
    shared: tl.tuple,
    at: tl.tuple,
    walk: tl.tuple,
    careful: tl.constexpr,
    call: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    """The careful form leaves unread the queries that see nothing, which may hold NaN, and adds to no
    gradients but those of k and v."""
    k, v, columns, ragged = held
    queries, grad_outs, row_terms = sources
    grad_q, sums = shared
    copy, b, h, heads = at
    height: tl.constexpr = spec.strip if careful else spec.queries
    tma: tl.constexpr = spec.tma and not careful
    to_base2, padded = score_unit(call, spec) * LOG2E, ceil_div(call.queries, spec.queries) * spec.queries
    grad_k = tl.full([spec.keys, spec.width], 0.0, tl.float32)
    grad_v = tl.full([spec.keys, spec.v_width], 0.0, tl.float32)

    steps = walk.count * (spec.queries // height)
    n, entry = 0, step_at(walk, 0, careful, call, spec)
    # Hoisted out of the loop, the addresses of k and v in shared memory would take dozens of registers.
    for _ in tl.range(steps * heads, num_stages=1 if careful else None, disable_licm=spec.wgmma):
        start, partial = (entry >> 1) * height, ((entry & 1) != 0) | ragged
        place, rows, plane = (b, h, start), start + tl.arange(0, height)[None, :], b * call.heads + h
        if careful:
            rest = _row_term(row_terms, 3 * plane + 1, start, padded, height, False)
            q = load_some(queries, place, rest != INF, spec.dim)
        else:
            q = load_tile(queries, place, call.queries, height, spec.dim, spec.tma)

        real = columns < call.keys
        if spec.scored:  # Otherwise the row terms give queries past the end no weight.
            real &= rows < call.queries
        products = dot(k, q.T, None, spec.tf32)
        scores = final_scores(products, partial, (b, h, rows, columns), real, call, spec)
        peak = _row_term(row_terms, 3 * plane, start, padded, height, tma)
        below_peak = tl.minimum(scores - peak[None, :], 0.0, propagate_nan=tl.PropagateNan.ALL)
        rest = _row_term(row_terms, 3 * plane + 1, start, padded, height, tma)
        weights = tl.exp2(tl.fma(below_peak, to_base2, -rest[None, :]))

        # The score function's derivative is linear. Applied first, it frees the registers of the scores.
        slopes, live, scaled = weights, weights != 0, products * call.scale
        if spec.scored and not spec.learned:
            slopes = spec.gradient(b, h, rows, columns, call.captured, scaled, weights, live, sums, False)

        if careful:
            grad_out = load_some(grad_outs, place, rest != INF, spec.v_dim)
        else:
            grad_out = load_tile(grad_outs, place, call.queries, height, spec.v_dim, spec.tma)
        mean = _row_term(row_terms, 3 * plane + 2, start, padded, height, tma)[None, :]
        if spec.dropped:
            keep = spec.keep(b, h, rows, columns, call.captured)[0]
            weights = tl.where(keep, weights, 0.0)
            excess = tl.where(keep, dot(v, grad_out.T, None, spec.tf32) * call.keep_scale, 0.0) - mean
        elif v.dtype == tl.float32:
            excess = dot(v, grad_out.T, None, spec.tf32) - mean
        else:  # Starting from the mean saves registers, at a rounding that 16 bits do not show.
            excess = dot(v, grad_out.T, tl.broadcast_to(-mean, weights.shape), spec.tf32)
        grad_v = dot(convert(weights, v.dtype), grad_out, grad_v, spec.tf32)

        grad_scores = slopes * excess
        if spec.scored and spec.learned:
            grad_scores = spec.gradient(
                b, h, rows, columns, call.captured, scaled, grad_scores, live, sums, not careful
            )
        grad_products = convert(grad_scores, k.dtype)
        if careful or spec.wgmma:
            grad_k = dot(grad_products, q, grad_k, spec.tf32)
        if not careful:
            row = (copy * call.batch * call.heads + plane) * padded + start
            _add_to_queries(grad_q, row, dot(k.T, grad_products, None, spec.tf32).T, spec)
            if not spec.wgmma:  # Operands wait in registers here, so q is cheaper to read again than to keep.
                q = load_tile(queries, place, call.queries, height, spec.dim, spec.tma)
                grad_k = dot(grad_products, q, grad_k, spec.tf32)

        # One loop serves all the program's heads, so that its pipeline of loads is filled once.
        last = n + 1 == steps
        n, h = tl.where(last, 0, n + 1), h + last.to(tl.int32)
        entry = step_at(walk, n, careful, call, spec)
    return grad_k, grad_v


@inline
def _used(row: tl.tensor, real: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The keys that some query sees. The others may hold NaN, so they are left unread."""
    return real & (tl.load(row + 1 + tl.arange(0, spec.keys)) != 0) if spec.masked else real


@inline
def _run(
    tile: tl.tensor,
    at: tl.tuple,
    sources: tl.tuple,
    views: tl.tuple,
    shared: tl.tuple,
    targets: tl.tuple,
    schedule: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    _, b, h, heads = at
    start = tile * spec.keys
    columns, row = start + tl.arange(0, spec.keys), table_row(schedule, b, h, tile, call, spec)
    walk = start_walk(row, 0, 1, call, spec)
    real = columns < call.keys
    used = _used(row, real, spec)
    k = load_some(views[3], (b, h // call.group, start), used, spec.dim)
    v = load_some(views[4], (b, h // call.group, start), used, spec.v_dim)

    held = (k, v, columns[:, None], start + spec.keys > call.keys)
    grad_k, grad_v = _sweep(held, sources, shared, at, walk, False, call, spec)
    if spec.masked or spec.scored:
        check = tl.sum(grad_k, 1) + tl.sum(grad_v, 1)
        if anywhere(check != check):
            grad_k, grad_v = _sweep(held, (views[0], views[1], views[2]), shared, at, walk, True, call, spec)
            shown = _used(row, real, spec)[:, None]
            grad_k, grad_v = tl.where(shown, grad_k, 0.0), tl.where(shown, grad_v, 0.0)

    grad_k, grad_v = grad_k * call.scale, grad_v * call.keep_scale
    if heads == call.group:
        store_rows(row_pointers(targets[0], b, h // heads, columns), real, grad_k, spec.dim)
        store_rows(row_pointers(targets[1], b, h // heads, columns), real, grad_v, spec.v_dim)
    else:
        store_rows(row_pointers(targets[2], b, h // heads, columns), real, grad_k, spec.dim)
        store_rows(row_pointers(targets[3], b, h // heads, columns), real, grad_v, spec.v_dim)


@triton.jit
def backward_kernel(
    q: tl.tuple,
    grad_out: tl.tuple,
    row_terms: tl.tuple,
    views: tl.tuple,
    grad_q: tl.tuple,
    targets: tl.tuple,
    sums: tl.tuple,
    heads: tl.tensor,
    lanes: tl.tensor,
    schedule: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """The first three may be descriptors; `views` are theirs, then those of k and v.

    A program serves `heads` query heads. `targets` are the gradients of k and v, then float32 buffers
    for their shares if that is not the whole group.

    A head has `lanes` programs: one for each tile or, in the deterministic form, a few that take tiles in
    turn. Each of those adds to its own copy of `grad_q`, and so in a fixed order.
    """
    lane, plane = tl.program_id(0) % lanes, tl.program_id(0) // lanes * heads
    b, h = plane // call.heads, plane % call.heads
    sources, shared = (q, grad_out, row_terms), (grad_q, sums)
    if spec.deterministic:
        for turn in tl.range(lane, schedule.tiles, lanes, disable_licm=True):
            _run(
                schedule.first + turn,
                (lane, b, h, heads),
                sources,
                views,
                shared,
                targets,
                schedule,
                call,
                spec,
            )
    else:
        _run(
            schedule.first + lane,
            (lane * 0, b, h, heads),
            sources,
            views,
            shared,
            targets,
            schedule,
            call,
            spec,
        )
