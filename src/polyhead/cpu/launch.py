"""Cuts a call into jobs and runs its kernel.

Whatever decides the order of a sum is chosen from the shapes alone, never from the number of threads.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from polyhead.cpu import isa, jit, memory
from polyhead.cpu.arguments import (
    BACKWARD,
    BLOCK,
    CHUNK,
    DIVISION_BY_ZERO,
    FORWARD,
    JOB_ROWS,
    ROUTINES,
    TILE_ROWS,
)
from polyhead.cpu.bindings import ALL_AXES, Bindings, owns_rows
from polyhead.cpu.threads import team
from polyhead.graph.gradient import differentiate
from polyhead.graph.nodes import parse
from polyhead.graph.program import Program, division_error, index_error
from polyhead.operators import new_output

_WORK_PER_THREAD = 2**18  # Multiply-adds below which another thread costs more than it saves.
_JOBS_PER_THREAD = 6  # Enough that threads finish together.
_SPLIT_ROWS, _SPLIT_KEYS, _SPLIT_JOBS = 128, 512, 64  # Few rows split their keys, at most so finely.
_BACKWARD_JOBS, _TABLE_HEADS = 16, 4


class _Kernel:
    def __init__(self, builder: str, *args: Any) -> None:
        run, scratch = jit.load(isa.required(), builder, *args, names=("run", "scratch_bytes"))
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)(run)
        self.scratch_bytes = ctypes.CFUNCTYPE(ctypes.c_int64)(scratch)()


@functools.cache
def _kernel(layout: str, dtype: torch.dtype, dim: int, v_dim: int) -> _Kernel:
    name = str(dtype).removeprefix("torch.")
    if layout == "backward":
        return _Kernel("backward_kernel.build", name, dim, v_dim)
    return _Kernel("forward_kernel.build", layout, name, dim, v_dim)


@functools.cache
def _routines(text: str, slots: tuple[int, ...] | None = None) -> tuple[list[int], Bindings]:
    """The addresses of a graph's routines: with `slots`, for the backward pass."""
    graph, addresses = parse(text), [0] * len(ROUTINES)
    if (graph.mask, graph.score, graph.keep) != (None, None, None):
        addresses[:-1] = jit.load(isa.required(), "routines.build", text, names=ROUTINES[:-1])
    if slots is not None and graph.score is not None:
        addresses[-1:] = jit.load(isa.required(), "routines.build_gradient", text, slots, names=ROUTINES[-1:])
    return addresses, Bindings(graph, slots or ())


def _fault(status: int, program: Program) -> Exception:
    return division_error() if status == DIVISION_BY_ZERO else index_error(program.tensors[status - 1])


def layout_for(rows: int) -> str:
    """`rows` is the number of queries times the number of heads that share a K/V head."""
    return "decode" if rows <= JOB_ROWS["decode"] else "prefill"


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    program: Program,
    out: Tensor,
    lse: Tensor | None,
    stats: Tensor | None,
    layout: str = "",
) -> None:
    (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    group = heads // kv_heads
    rows, units = group * queries, batch * kv_heads
    layout = layout or layout_for(rows)
    kernel, (routines, bindings) = _kernel(layout, q.dtype, dim, v_dim), _routines(program.text)
    threads = min(torch.get_num_threads(), 1 + units * (rows + 8) * keys * (dim + v_dim) // _WORK_PER_THREAD)

    job_rows, splits, split_keys, counters, shared = rows, 1, keys, 0, 0
    if rows <= _SPLIT_ROWS and keys >= 2 * _SPLIT_KEYS and units < _SPLIT_JOBS:
        split_keys = max(_SPLIT_KEYS, -(-keys * units // (_SPLIT_JOBS * BLOCK)) * BLOCK)
        splits, counters = -(-keys // split_keys), units
        shared = units * splits * rows * (v_dim + 3 * CHUNK) * 4
    elif layout == "prefill":
        step = TILE_ROWS[layout]
        cuts = max(-(-rows // JOB_ROWS[layout]), -(-_JOBS_PER_THREAD * (threads - 1) // units))
        job_rows = -(-rows // (cuts * step)) * step
    jobs = units * -(-rows // job_rows) * splits
    threads = min(threads, jobs)
    at_once = -(-jobs // (4 * threads)) if splits > 1 else 1  # Neighbouring splits make one long stream.

    workspace = memory.borrow(8 * counters + 64 + threads * kernel.scratch_bytes + shared)
    arguments = FORWARD.pack(
        *(team.parallel, threads, workspace[1], counters, jobs, *routines, program.scale, program.keep_scale),
        *(q.data_ptr(), *q.stride(), k.data_ptr(), *k.stride(), v.data_ptr(), *v.stride()),
        *(memory.in_huge_pages(out).data_ptr(), *out.stride(), 0 if stats is None else stats.data_ptr()),
        *(
            kv_heads,
            group,
            queries,
            keys,
            job_rows,
            0 if lse is None else lse.data_ptr(),
            splits,
            split_keys,
            at_once,
        ),
    )
    status = kernel.run(arguments, bindings.pack(program))
    memory.give_back(workspace)
    if status:
        raise _fault(status, program)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    program: Program,
    slots: tuple[int, ...],
) -> list[Tensor]:
    (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    group = heads // kv_heads
    rows, units = group * queries, batch * kv_heads
    kernel, (routines, bindings) = _kernel("backward", q.dtype, dim, v_dim), _routines(program.text, slots)
    if layout_for(rows) == "decode":
        # That layout sums a score in another order, and a weight is only right against a peak with its bits.
        out, stats = torch.empty_like(out), torch.empty_like(stats)
        forward(q, k, v, program, out, None, stats, "prefill")

    step = TILE_ROWS["backward"]
    cuts = max(-(-rows // JOB_ROWS["backward"]), -(-_BACKWARD_JOBS // units))
    job_rows = -(-rows // (cuts * step)) * step
    if slots and group <= job_rows:
        job_rows -= job_rows % group  # All the heads of a query may add to one element of a bias.
    per_head = -(-rows // job_rows)
    jobs = units * per_head
    threads = min(torch.get_num_threads(), jobs, 1 + units * rows * keys * (dim + v_dim) // _WORK_PER_THREAD)

    captured = _CapturedGradients(program, slots, threads)
    follows = 0
    if "h" in captured.shared_along and heads > 1:
        follows = per_head if job_rows % group == 0 else 1
    elif "b" in captured.shared_along:
        follows = per_head * kv_heads

    # Neighbouring jobs of a head wait for each other, so heads are dealt out side by side. That order is
    # also the order of the sums into tables, where it must not depend on the threads.
    abreast = 1 if 0 < follows <= per_head else _TABLE_HEADS if captured.tables.numel() else threads
    ring = min(units, abreast + threads)
    sums = q.new_empty(ring * keys * (dim + v_dim + 2 * CHUNK), dtype=torch.float32)
    grads = [memory.in_huge_pages(new_output(x, x)) for x in (q, k, v)]
    workspace = memory.borrow(8 * jobs + 64 + threads * kernel.scratch_bytes)
    arguments = BACKWARD.pack(
        *(team.parallel, threads, workspace[1], jobs, jobs, *routines, program.scale, program.keep_scale),
        *(word for x in (q, k, v, out) for word in (x.data_ptr(), *x.stride())),
        *(stats.data_ptr(), kv_heads, group, queries, keys, job_rows),
        *(word for x in (grad_out, *grads) for word in (x.data_ptr(), *x.stride())),
        *(0 if grad_lse is None else grad_lse.data_ptr(), memory.in_huge_pages(sums).data_ptr()),
        *(ring, abreast, follows, captured.tables.data_ptr(), captured.tables.shape[1]),
    )
    status = kernel.run(arguments, bindings.pack(program, captured.words))
    memory.give_back(workspace)
    if status:
        raise _fault(status, program)
    return grads + captured.results()


class _CapturedGradients:
    """Zeroed room for the gradients of a program's tensors; see `owns_rows` for the two kinds."""

    def __init__(self, program: Program, slots: tuple[int, ...], threads: int) -> None:
        graph, self._tensors = program.graph, [program.tensors[slot] for slot in slots]
        reached = differentiate(graph, slots).loads if graph.score is not None else ()
        by_row = {
            graph.nodes[load].value[0]: graph.indexed_by(load)
            for load, _ in reached
            if owns_rows(graph, load)
        }
        self.shared_along = {axis for axes in by_row.values() for axis in "bh" if axis not in axes}
        sizes = [0 if slot in by_row else x.numel() for slot, x in zip(slots, self._tensors, strict=True)]
        self.tables = torch.zeros(
            1 + threads, sum(sizes), dtype=torch.float64, device="cpu"
        )  # The total comes first.
        self.words: list[int] = []
        self._sums = []
        for slot, x, table in zip(slots, self._tensors, self.tables[0].split(sizes), strict=False):
            total = (
                memory.in_huge_pages(
                    x.new_empty(x.shape, dtype=x.dtype if by_row[slot] == ALL_AXES else torch.float32)
                ).zero_()
                if slot in by_row
                else table.view(x.shape)
            )
            self.words += (
                total.data_ptr() if slot in by_row else int(total.storage_offset()),
                *x.shape,
                *total.stride(),
            )
            self._sums.append(total)

    def results(self) -> list[Tensor]:
        return [total.to(x.dtype) for total, x in zip(self._sums, self._tensors, strict=True)]
