"""The forward kernel for many queries. A job is one tile of one head."""

import triton
import triton.language as tl

from polyhead.cuda.kernels.language import condition, inline
from polyhead.cuda.kernels.memory import load_tile
from polyhead.cuda.kernels.softmax import attend, finish
from polyhead.cuda.kernels.walk import start_walk, table_row


@inline
def _run(
    job: tl.tensor,
    inputs: tl.tuple,
    results: tl.tuple,
    schedule: tl.tuple,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    # A head's jobs run together, so that its keys stay in the cache; the last tile, in a causal mask the
    # longest, comes first.
    queries, sources, views = inputs
    tile, plane = schedule.first + schedule.tiles - 1 - job % schedule.tiles, job // schedule.tiles
    b, h, start = plane // call.heads, plane % call.heads, tile * spec.queries
    rows = start + tl.arange(0, spec.queries)

    walk = start_walk(table_row(schedule, b, h, tile, call, spec), 0, 1, call, spec)
    q = load_tile(queries, (b, h, start), call.queries, spec.queries, spec.dim, spec.tma)
    state = attend(q, sources, views, (b, h, h // call.group, rows[:, None]), walk, call, spec)
    finish(state, results, b, h, rows, call, spec)


@triton.jit
def prefill_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    views: tl.tuple,
    results: tl.tuple,
    schedule: tl.tuple,
    taken: tl.tensor,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """q, k and v may be descriptors; `views` are those of k and v. On a persistent grid, programs draw jobs
    from the counter `taken`, because masks make their costs uneven."""
    if spec.persistent:
        job = tl.atomic_add(taken, 1, sem="relaxed")
        while condition(job < call.batch * call.heads * schedule.tiles, disable_licm=True):
            _run(job, (q, (k, v), views), results, schedule, call, spec)
            job = tl.atomic_add(taken, 1, sem="relaxed")
    else:
        _run(tl.program_id(0), (q, (k, v), views), results, schedule, call, spec)
