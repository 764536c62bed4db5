"""Plans a pass on the card, in a table of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from polyhead.cuda import launch
from polyhead.cuda.kernels.arguments import Call, Schedule
from polyhead.cuda.kernels.plan import classify_kernel, compact_kernel
from polyhead.cuda.spec import Spec

_PROGRAMS = 4  # That classify tiles, to a processor.
TABLE_ENTRIES = 2**23  # 32 MB, or one row for each batch row and head if that is more.


def new_table(like: Tensor, entries: int) -> Tensor:
    return like.new_empty(entries, dtype=torch.int32)


def schedules(like: Tensor, spec: Spec, call: Call) -> Iterator[Schedule]:
    """Schedules that together cover the pass. Launch each before asking for the next, which reuses its table.

    A table for all tiles would be quadratic in the length, so very long calls take several.
    """
    own, other = (call.keys, call.queries) if spec.by_keys else (call.queries, call.keys)
    tiles = -(-own // spec.own)
    if not spec.masked:
        yield Schedule(new_table(like, 1), 0, 0, tiles)
        return
    width = spec.header + -(-other // spec.other)
    planes = (call.batch if spec.per_batch else 1) * (call.heads if spec.per_head else 1)
    step = min(max(TABLE_ENTRIES // (planes * width), 1), tiles)
    table = new_table(like, planes * step * width)
    for first in range(0, tiles, step):
        schedule = Schedule(table, width, first, min(step, tiles - first))
        rows = planes * schedule.tiles
        splits = min(-(-_PROGRAMS * spec.key.card.processors // rows), width - spec.header)
        if spec.by_keys:
            table.zero_()  # The flags of keys are only ever set.
        launch.run(classify_kernel, rows * splits, (schedule, splits, call), spec, warps=8)
        launch.run(compact_kernel, rows, (schedule,), spec, warps=4)
        yield schedule
