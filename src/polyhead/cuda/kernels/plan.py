"""Lists the tiles that a mask leaves, and reads those lists back.

A program owns one tile of queries (in the backward pass, of keys) and meets tiles of the other side. Its
row of the table holds the number of tiles met, a flag for each of its own keys that some query sees, and an
entry for each tile: twice its index, plus one if it is partial.
"""

import triton
import triton.language as tl

from polyhead.cuda.kernels.arguments import Walk
from polyhead.cuda.kernels.language import anywhere, ceil_div, inline

_CHUNK = tl.constexpr(32)  # Tiles that one evaluation of the plan settles.


@inline
def report(code: tl.tensor, call: tl.tuple) -> None:
    """Tell the host of the largest fault code in a tile, if there is one."""
    worst = tl.max(tl.max(code, 1), 0)
    tl.store(call.faults, call.ticket.to(tl.int64) << 32 | worst, worst != 0)


@inline
def _other_length(call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    return call.queries if spec.by_keys else call.keys


@inline
def _look(
    b: tl.tensor, h: tl.tensor, own: tl.tensor, other: tl.tensor, call: tl.tuple, spec: tl.constexpr
) -> tl.tuple:
    """Evaluate the mask on a tile: whether each key is seen by some query, and whether all see all."""
    if spec.by_keys:
        seen, code = spec.mask(b, h, other[:, None], own[None, :], call.captured)
    else:
        seen, code = spec.mask(b, h[:, None], own[:, None], other[None, :], call.captured)
    nothing = tl.full([spec.queries, spec.keys], 0, tl.int32)
    if spec.mask_faults:
        report(nothing + code, call)
    viewers = tl.sum(nothing + seen.to(tl.int32), 0)
    return viewers != 0, tl.sum(viewers, 0) == spec.queries * spec.keys


@inline
def survey(
    row: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    indices: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """Fill a row of the table for the tile that owns `indices`, from every `step`-th tile of the other side.

    Indices past the end repeat the last, which changes no answer and reads nothing that is not there.
    """
    length, own_length = _other_length(call, spec), call.keys if spec.by_keys else call.queries
    own, tiles = tl.minimum(indices, own_length - 1), ceil_div(length, spec.other)
    whole = length // spec.other  # The tiles after these reach past the end, so they need the mask.
    lanes, within = tl.arange(0, _CHUNK), tl.arange(0, spec.other)
    count, used = tl.full([], 0, tl.int32), tl.full([spec.keys], False, tl.int1)

    for start in range(first, tiles, step * _CHUNK):
        tile = start + step * lanes
        other = tl.minimum(tl.minimum(tile, tiles - 1)[:, None] * spec.other + within[None, :], length - 1)
        if spec.by_keys:
            some, every = spec.plan(b, h, other, own[None, :], call.captured)
        else:
            some, every = spec.plan(b, h[None, :], own[None, :], other, call.captured)
        some, every = some & (tile < tiles), every & (tile < tiles)

        lane = tl.min(tl.where(some & ~every, lanes, _CHUNK), 0)
        while lane < _CHUNK:
            opened = tl.minimum((start + step * lane) * spec.other + within, length - 1)
            shown, full = _look(b, h, own, opened, call, spec)
            used |= shown
            some = tl.where(lanes == lane, anywhere(shown), some)
            every = tl.where(lanes == lane, full, every)
            lane = tl.min(tl.where(some & ~every & (lanes > lane), lanes, _CHUNK), 0)

        if spec.by_keys:
            used |= anywhere(every)
        entry = tile * 2 + (~every | (tile >= whole)).to(tl.int32)
        tl.store(row + spec.header + count + tl.cumsum(some.to(tl.int32), 0) - 1, entry, some)
        count += tl.sum(some.to(tl.int32), 0)

    tl.store(row, count)
    if spec.by_keys:
        tl.store(row + 1 + tl.arange(0, spec.keys), used.to(tl.int32))


@triton.jit
def plan_kernel(schedule: tl.tuple, call: tl.tuple, spec: tl.constexpr) -> None:
    """Fill the table. Batch rows and heads that the mask does not tell apart share their rows."""
    index = tl.program_id(0)
    tile, plane = schedule.first + index % schedule.tiles, index // schedule.tiles
    heads = call.heads if spec.per_head else 1
    b, h = plane // heads, plane % heads
    if not spec.by_keys:
        h += tl.full([spec.queries], 0, tl.int32)
    row = schedule.table + index.to(tl.int64) * schedule.width
    survey(row, b, h, tile * spec.own + tl.arange(0, spec.own), 0, 1, call, spec)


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
        count = ceil_div(ceil_div(_other_length(call, spec), spec.other) - first, step)
    return Walk(row + spec.header, count, tl.cast(first, tl.int32), tl.cast(step, tl.int32))


@inline
def _entry_at(walk: tl.tuple, n: tl.tensor, call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    if spec.masked:
        entry = tl.load(walk.entries + n, n < walk.count, other=0)
    else:
        tile = walk.first + walk.step * n
        entry = tile * 2 + (tile >= _other_length(call, spec) // spec.other).to(tl.int32)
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
