"""Launches the forward pass."""

from typing import Any

import torch
from torch import Tensor

from polyhead.cache.stored import Keys
from polyhead.cuda import faults, launch, layout, tiles
from polyhead.cuda.binding import bind
from polyhead.cuda.kernels.arguments import Call, Schedule
from polyhead.cuda.kernels.decode import PART_HEADER, decode_kernel, merge_kernel
from polyhead.cuda.kernels.prefill import prefill_kernel
from polyhead.cuda.scheduling import new_table, schedules
from polyhead.cuda.spec import Spec
from polyhead.graph.program import Program

_RESIDENT = 2  # Programs to a processor: enough for one to load while another computes.
_LEAST_TILES = 4  # For a split of the keys to be worth its partial result.


def forward(
    q: Tensor, k: Keys, v: Keys, program: Program, out: Tensor, lse: Tensor | None, stats: Tensor | None
) -> None:
    q = layout.aligned(q)
    if isinstance(k, Tensor) and isinstance(v, Tensor):  # A cache's rows always are aligned.
        k, v = layout.aligned(k), layout.aligned(v)
    kernel = tiles.forward_kernel(q, k)
    spec, call = bind(kernel, (q, k, v), program)
    target = out if layout.is_aligned(out) else out.new_empty((*out.shape[:3], spec.v_dim))
    wanted = lse is not None or stats is not None
    if lse is None or stats is None:
        spare = out.new_empty(
            2 * call.batch * call.heads * call.queries if wanted else 1, dtype=torch.float32
        )
        lse, stats = spare if lse is None else lse, spare if stats is None else stats
    (_prefill if kernel == "prefill" else _decode)(
        q, k, v, (layout.view(target), lse, stats, int(wanted)), spec, call
    )
    if target is not out:
        out.copy_(target[..., : out.shape[3]])
    faults.check(program, call.ticket)


def _prefill(q: Tensor, k: Any, v: Any, results: Any, spec: Spec, call: Call) -> None:
    views = layout.keys(k, q), layout.keys(v, q)
    tiled = (layout.source(k, spec.keys, spec), layout.source(v, spec.keys, spec)) if spec.tma else views
    sources = (layout.source(q, spec.queries, spec), *tiled, views)
    for schedule in schedules(q, spec, call):
        programs, taken = call.batch * call.heads * schedule.tiles, schedule.table
        if spec.persistent:  # Programs that find no room start late and find no job, which is harmless.
            programs, taken = min(programs, 4 * spec.key.card.processors), taken.new_zeros(1)
        launch.run(prefill_kernel, programs, (*sources, results, schedule, taken, call), spec)


def _decode(q: Tensor, k: Keys, v: Keys, results: Any, spec: Spec, call: Call) -> None:
    row_tiles, key_tiles = -(-call.group * call.queries // spec.queries), -(-call.keys // spec.keys)
    jobs = call.batch * k.shape[1] * row_tiles
    splits = count_splits(jobs, key_tiles, _RESIDENT * spec.key.card.processors)
    width = spec.header + -(-key_tiles // splits) if spec.masked else 0
    schedule = Schedule(new_table(q, max(jobs * splits * width, 1)), width, 0, row_tiles)
    shape = (call.batch, call.heads, call.queries * splits) if splits > 1 else (1, 1, 1)
    parts = layout.view(q.new_empty((*shape, PART_HEADER.value + spec.v_dim), dtype=torch.float32))
    views = (layout.view(q), layout.keys(k, q), layout.keys(v, q))
    launch.run(decode_kernel, jobs * splits, (*views, results, parts, splits, schedule, call), spec)
    if splits > 1:
        launch.run(merge_kernel, call.batch * call.heads * call.queries, (parts, splits, results, call), spec)


def count_splits(jobs: int, key_tiles: int, places: int) -> int:
    """The fewest splits of the keys whose programs nearly fill their last wave of `places`."""
    most = max(key_tiles // _LEAST_TILES, 1)
    for waves in range(1, 9):
        splits = waves * places // jobs
        if splits >= most or jobs * splits >= 0.9 * waves * places:
            return min(splits, most)
    return max(splits, 1)
