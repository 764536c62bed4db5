"""The forward pass for one tile of queries: FlashAttention's loop with a running softmax."""

import triton.language as tl

from polyhead.cuda.kernels.language import INF, LOG2E, anywhere, convert, dot, inline
from polyhead.cuda.kernels.memory import load_tile, row_pointers, store_rows
from polyhead.cuda.kernels.plan import entry_at, report
from polyhead.cuda.kernels.scoring import final_scores, score_unit, visible


@inline
def _sweep(
    q: tl.tensor,
    source: tl.tuple,
    at: tl.tuple,
    walk: tl.tuple,
    careful: tl.constexpr,
    call: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    keys, values, kv_head = source
    b, h, rows = at
    to_base2 = score_unit(call, spec) * LOG2E
    peak = tl.full([spec.queries], -INF, tl.float32)
    total = tl.full([spec.queries], 0.0, tl.float32)
    acc = tl.full([spec.queries, spec.v_dim.padded], 0.0, tl.float32)

    entry = entry_at(walk, 0, call, spec)
    for n in tl.range(walk.count, num_stages=1 if careful else None):
        start, partial = (entry >> 1) * spec.keys, (entry & 1) != 0
        entry = entry_at(walk, n + 1, call, spec)
        columns = start + tl.arange(0, spec.keys)[None, :]
        site = (b, h, rows, columns)

        k = load_tile(keys, (b, kv_head, start), call.keys, spec.keys, spec.dim, spec)
        products = dot(q, k.T, None, spec.precision)
        scores = final_scores(products, partial, site, call, spec)
        if careful and spec.score_faults:
            code = spec.score(b, h, rows, columns, call.captured, products * call.scale)[1]
            report(tl.where(visible(site, call, spec), code, 0), call)

        # The peak is subtracted before anything is multiplied, which keeps huge scores exact.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -INF, 0.0, new_peak)
        weights = tl.exp2((scores - shift[:, None]) * to_base2)
        decay = tl.exp2((peak - shift) * to_base2)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if spec.dropped:
            weights = tl.where(spec.keep(b, h, rows, columns, call.captured)[0], weights, 0.0)

        v = load_tile(values, (b, kv_head, start), call.keys, spec.keys, spec.v_dim, spec)
        if careful and spec.masked:
            v = tl.where(tl.max(visible(site, call, spec).to(tl.int32), 0)[:, None] != 0, v, 0.0)
        acc = dot(convert(weights, v.dtype), v, acc * decay[:, None], spec.precision)
    return peak, total, acc


@inline
def attend(
    q: tl.tensor, source: tl.tuple, at: tl.tuple, walk: tl.tuple, call: tl.tuple, spec: tl.constexpr
) -> tl.tuple:
    """Each row's largest score, the sum of its weights and its weighted sum of values.

    A NaN in a hidden value, or an index out of range, makes the result NaN. Only then is the sweep repeated
    in the slower form that clears such values and reports such indices.
    """
    peak, total, acc = _sweep(q, source, at, walk, False, call, spec)
    if spec.masked or spec.score_faults:
        check = tl.sum(acc, 1, keep_dims=True) + total[:, None]
        if anywhere((check != check) & (at[2] < call.queries)):
            peak, total, acc = _sweep(q, source, at, walk, True, call, spec)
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
