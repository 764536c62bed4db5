"""Lists the tiles that a mask leaves.

A program owns one tile of queries (in the backward pass, of keys) and meets tiles of the other side. Its
row of the table holds the number of tiles met, in the backward pass a flag for each of its own keys that some
query sees, and an entry for each tile met: twice its index, plus one if it is partial.
"""

import triton
import triton.language as tl

from polyhead.cuda.kernels.language import anywhere, ceil_div, condition, inline

_CHUNK = tl.constexpr(16)  # Tiles that one evaluation of the plan settles.
_BATCH = tl.constexpr(256)  # Entries that one step of `compact` takes.
_EMPTY = tl.constexpr(-1)


@inline
def report(code: tl.tensor, call: tl.tuple) -> None:
    """Tell the host of the largest fault code in a tile, if there is one."""
    worst = tl.max(tl.max(code, 1), 0)
    tl.store(call.faults, call.ticket.to(tl.int64) << 32 | worst, worst != 0)


@inline
def other_length(call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    return call.queries if spec.by_keys else call.keys


@inline
def _look(at: tl.tuple, tile: tl.tensor, call: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """Evaluate the mask on a tile, a band at a time: which own rows it shows, and whether it is full."""
    b, h, own = at
    band: tl.constexpr = min(spec.other, 32)
    shape: tl.constexpr = (band, spec.own) if spec.by_keys else (spec.own, band)
    counts, codes = tl.full(shape, 0, tl.int32), tl.full(shape, 0, tl.int32)
    for start in range(tile * spec.other, (tile + 1) * spec.other, band):
        other = tl.minimum(start + tl.arange(0, band), other_length(call, spec) - 1)
        if spec.by_keys:
            seen, code = spec.mask(b, h, other[:, None], own[None, :], call.captured)
        else:
            seen, code = spec.mask(b, h[:, None], own[:, None], other[None, :], call.captured)
        counts, codes = counts + seen.to(tl.int32), tl.maximum(codes, code)
    if spec.mask_faults:
        report(codes, call)
    seen_by = tl.sum(counts, 0 if spec.by_keys else 1)
    return seen_by != 0, tl.sum(seen_by, 0) == spec.own * spec.other


@inline
def classify(
    row: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    indices: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    alone: tl.constexpr,
    call: tl.tuple,
    spec: tl.constexpr,
) -> None:
    """For the tile that owns `indices`, write the entry of every `step`-th tile of the other side.

    They stand at their tile's index, or side by side if no other program shares the row. Indices past the
    end repeat the last, which changes no answer and reads nothing that is not there.
    """
    length, own_length = other_length(call, spec), call.keys if spec.by_keys else call.queries
    own, tiles = tl.minimum(indices, own_length - 1), ceil_div(length, spec.other)
    whole = length // spec.other  # A tile after these reaches past the end, so it needs the mask.
    lanes, entries = tl.arange(0, _CHUNK), row + spec.header
    used = tl.full([spec.own], False, tl.int1)

    for start in tl.range(first, tiles, step * _CHUNK, disable_licm=True):
        tile = start + step * lanes
        starts = tl.minimum(tile, tiles - 1) * spec.other
        other = tl.minimum(starts[:, None] + tl.arange(0, spec.other)[None, :], length - 1)
        if spec.by_keys:
            some, every = spec.plan(b, h, other, own[None, :], call.captured)
        else:
            some, every = spec.plan(b, h[None, :], own[None, :], other, call.captured)
        some, every = some & (tile < tiles), every & (tile < tiles)
        undecided = some & ~every
        entry = tl.where(every, tile * 2 + (tile >= whole).to(tl.int32), _EMPTY)
        tl.store(entries + (tile // step if alone else tile), entry, (tile < tiles) & ~undecided)
        if spec.by_keys:
            used |= anywhere(every)

        lane = tl.min(tl.where(undecided, lanes, _CHUNK), 0)
        while condition(lane < _CHUNK, disable_licm=True):
            opened = start + step * lane
            shown, full = _look((b, h, own), opened, call, spec)
            used |= shown
            found = tl.where(anywhere(shown), opened * 2 + (~full | (opened >= whole)).to(tl.int32), _EMPTY)
            tl.store(entries + (opened // step if alone else opened), found)
            lane = tl.min(tl.where(undecided & (lanes > lane), lanes, _CHUNK), 0)

    if spec.by_keys:
        tl.store(row + 1 + tl.arange(0, spec.own), 1, used)


@inline
def compact(row: tl.tensor, slots: tl.tensor, spec: tl.constexpr) -> None:
    """Drop the entries of empty tiles from a row, in place, and count the rest."""
    entries, count = row + spec.header, tl.full([], 0, tl.int32)
    for start in range(0, slots, _BATCH):
        slot = start + tl.arange(0, _BATCH)
        entry = tl.load(entries + slot, slot < slots, other=_EMPTY)
        tl.debug_barrier()
        kept = (entry != _EMPTY).to(tl.int32)
        tl.store(entries + count + tl.cumsum(kept, 0) - 1, entry, kept != 0)
        count += tl.sum(kept, 0)
    tl.store(row, count)


@triton.jit
def classify_kernel(schedule: tl.tuple, splits: tl.tensor, call: tl.tuple, spec: tl.constexpr) -> None:
    """`splits` programs share a row, because the tiles that need a look often crowd into a few rows.

    Batch rows and heads that the mask does not tell apart share their rows.
    """
    index, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    tile, plane = schedule.first + index % schedule.tiles, index // schedule.tiles
    heads = call.heads if spec.per_head else 1
    b, h = plane // heads, plane % heads
    if not spec.by_keys:
        h += tl.full([spec.queries], 0, tl.int32)
    row = schedule.table + index.to(tl.int64) * schedule.width
    classify(row, b, h, tile * spec.own + tl.arange(0, spec.own), split, splits, False, call, spec)


@triton.jit
def compact_kernel(schedule: tl.tuple, spec: tl.constexpr) -> None:
    compact(
        schedule.table + tl.program_id(0).to(tl.int64) * schedule.width, schedule.width - spec.header, spec
    )
