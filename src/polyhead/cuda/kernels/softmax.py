"""The forward pass for one tile of queries: FlashAttention's loop with a running softmax."""

import triton.language as tl

from polyhead.cuda.kernels.language import INF, LOG2E, anywhere, convert, dot, inline
from polyhead.cuda.kernels.memory import load_some, load_tile, row_pointers, store_rows
from polyhead.cuda.kernels.plan import report
from polyhead.cuda.kernels.scoring import final_scores, score_unit, visible
from polyhead.cuda.kernels.walk import step_at


@inline
def _sweep(
    q: tl.tensor,
    sources: tl.tuple,
    at: tl.tuple,
    walk: tl.tuple,
    careful: tl.constexpr,
    call: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    keys, values = sources
    b, h, kv_head, rows = at
    width: tl.constexpr = spec.strip if careful else spec.keys
    to_base2 = score_unit(call, spec) * LOG2E
    peak = tl.full([spec.queries], -INF, tl.float32)
    total = tl.full([spec.queries], 0.0, tl.float32)
    acc = tl.full([spec.queries, spec.v_width], 0.0, tl.float32)

    entry = step_at(walk, 0, careful, call, spec)
    for n in tl.range(
        walk.count * (spec.keys // width), num_stages=1 if careful else None, disable_licm=spec.wgmma
    ):
        start, partial = (entry >> 1) * width, (entry & 1) != 0
        entry = step_at(walk, n + 1, careful, call, spec)
        place, columns = (b, kv_head, start), start + tl.arange(0, width)[None, :]
        site, real = (b, h, rows, columns), columns < call.keys
        if careful:
            real &= rows < call.queries

        k = load_tile(keys, place, call.keys, width, spec.dim, spec.tma and not careful)
        products = dot(q, k.T, None, spec.tf32)
        scores = final_scores(products, partial, site, real, call, spec)
        if careful and spec.score_faults:
            code = spec.score(b, h, rows, columns, call.captured, products * call.scale)[1]
            report(tl.where(visible(site, real, call, spec), code, 0), call)

        # The peak is subtracted before anything is multiplied, which keeps huge scores exact.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -INF, 0.0, new_peak)
        weights = tl.exp2((scores - shift[:, None]) * to_base2)
        decay = tl.exp2((peak - shift) * to_base2)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if spec.dropped:
            weights = tl.where(spec.keep(b, h, rows, columns, call.captured)[0], weights, 0.0)

        if careful:
            v = load_some(
                values, place, tl.max(visible(site, real, call, spec).to(tl.int32), 0) != 0, spec.v_dim
            )
        else:
            v = load_tile(values, place, call.keys, width, spec.v_dim, spec.tma)
        acc = dot(convert(weights, v.dtype), v, acc * decay[:, None], spec.tf32)
    return peak, total, acc


@inline
def attend(
    q: tl.tensor,
    sources: tl.tuple,
    views: tl.tuple,
    at: tl.tuple,
    walk: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    """Each row's largest score, the sum of its weights and its weighted sum of values.

    A NaN in a hidden value, or an index out of range, makes the result NaN. Only then is the sweep repeated
    in its slow, careful form, which leaves such values unread and reports such indices.
    """
    peak, total, acc = _sweep(q, sources, at, walk, False, call, spec)
    if spec.masked or spec.score_faults:
        check = tl.sum(acc, 1, keep_dims=True) + total[:, None]
        if anywhere((check != check) & (at[3] < call.queries)):
            peak, total, acc = _sweep(q, views, at, walk, True, call, spec)
    return peak, total, acc


@inline
def finish(
    state: tl.tuple,
    results: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    rows: tl.tensor,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """Normalise and store. The statistics of a row are its peak and the logarithm of its sum."""
    peak, total, acc = state
    out, lse, stats, with_stats = results
    real, blind = rows < call.queries, total == 0
    tile = tl.where(blind[:, None], 0.0, acc * (call.keep_scale / total)[:, None])
    store_rows(row_pointers(out, b, h, rows), real, tile, spec.v_dim)
    if with_stats != 0:
        index = (b * call.heads + h).to(tl.int64) * call.queries + rows
        peak, rest = tl.where(blind, 0.0, peak), tl.log(total)
        tl.store(lse + index, peak * score_unit(call, spec) + rest, real)
        tl.store(stats + 2 * index, peak, real)
        tl.store(stats + 2 * index + 1, rest, real)
