"""Steps through the tiles that a program meets: those that `plan` has listed or, with no mask, all."""

import triton.language as tl

from polyhead.cuda.kernels.arguments import Walk
from polyhead.cuda.kernels.language import ceil_div, inline
from polyhead.cuda.kernels.plan import other_length


@inline
def table_row(
    schedule: tl.tuple, b: tl.tensor, h: tl.tensor, tile: tl.tensor, call: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    plane = b if spec.per_batch else 0
    if spec.per_head:
        plane = plane * call.heads + h
    return schedule.table + (plane * schedule.tiles + (tile - schedule.first)).to(tl.int64) * schedule.width


@inline
def start_walk(
    row: tl.tensor, first: tl.tensor, step: tl.tensor, call: tl.tuple, spec: tl.constexpr
) -> tl.tuple:
    if spec.masked:
        count = tl.load(row)
    else:
        count = ceil_div(ceil_div(other_length(call, spec), spec.other) - first, step)
    return Walk(row + spec.header, count, tl.cast(first, tl.int32), tl.cast(step, tl.int32))


@inline
def _entry_at(walk: tl.tuple, n: tl.tensor, call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    if spec.masked:
        entry = tl.load(walk.entries + n, n < walk.count, other=0)
    else:
        tile = walk.first + walk.step * n
        entry = tile * 2 + (tile >= other_length(call, spec) // spec.other).to(tl.int32)
    return entry


@inline
def step_at(
    walk: tl.tuple, n: tl.tensor, careful: tl.constexpr, call: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    """The entry for step n. A careful sweep cuts each tile into strips, all partial, and counts in those.

    Loops ask one step ahead, so that they never wait for it.
    """
    if careful:
        strip = (_entry_at(walk, n // spec.strips, call, spec) >> 1) * spec.strips + n % spec.strips
        entry = strip * 2 + 1
    else:
        entry = _entry_at(walk, n, call, spec)
    return entry
