"""Runs the kernels on tensors."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead.cache.stored import Stored
from polyhead.cpu import isa, jit, memory, schedule
from polyhead.cpu.arguments import BACKWARD, CHUNK, DIVISION_BY_ZERO, FORWARD, LINE, ROUTINES, Jobs
from polyhead.cpu.bindings import Bindings
from polyhead.cpu.captured_gradients import CapturedGradients
from polyhead.cpu.schedule import Sizes
from polyhead.cpu.threads import TEAM
from polyhead.graph.nodes import parse
from polyhead.graph.program import Program, division_error, index_error
from polyhead.huge_pages import in_huge_pages
from polyhead.strides import new_output

# How many stay loaded: these caches and the kept launches are all that hold machine code between calls.
MOST_KERNELS, MOST_GRAPHS = 128, 256
# A kernel releases the GIL itself, and may end with the exception that a signal handler raised.
_ENTRY = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
_NO_GRADIENTS = (0,) * 15  # For a trial, in place of three addresses with their strides.
_Routines = tuple[list[int], Bindings, list[jit.Loaded]]


def load_kernel(builder: str, *args: Any) -> tuple[Any, int]:
    """Its entry point, which holds the code, and the bytes of scratch that it needs for each thread."""
    code = jit.load(isa.required(), builder, *args)
    run: Any = _ENTRY(code.address("run"))
    run.code = code
    return run, ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("scratch_bytes"))()


@functools.lru_cache(maxsize=MOST_KERNELS)
def _kernel(layout: str, dtype: torch.dtype, dim: int, v_dim: int, *storage: str) -> tuple[Any, int]:
    build = ("backward_kernel.build",) if layout == "backward" else ("forward_kernel.build", layout)
    return load_kernel(*build, str(dtype).removeprefix("torch."), dim, v_dim, *storage)


@functools.lru_cache(maxsize=MOST_GRAPHS)
def _routines(text: str, slots: tuple[int, ...] | None) -> _Routines:
    """The addresses of a graph's routines, and the code behind them: with `slots`, for the backward pass."""
    graph, addresses, code = parse(text), [0] * len(ROUTINES), []
    if (graph.mask, graph.score, graph.keep) != (None, None, None):
        code.append(jit.load(isa.required(), "routines.build", text))
        addresses[:-1] = map(code[-1].address, ROUTINES[:-1])
    if slots is not None and graph.score is not None:
        code.append(jit.load(isa.required(), "routines.build_gradient", text, slots))
        addresses[-1] = code[-1].address(ROUTINES[-1])
    return addresses, Bindings(graph, slots or ()), code


class _Launch:
    """A kernel with its routines and its jobs: all of a call that the tensors' addresses do not change."""

    def __init__(
        self,
        kernel: tuple[Any, int],
        routines: _Routines,
        jobs: Jobs,
        own: Sequence[int],
        shared_bytes: int = 0,
    ) -> None:
        (self._run, scratch_bytes), (addresses, self._bindings, self._code) = kernel, routines
        words = (*addresses, *jobs, *own)
        self._fixed = struct.pack(f"{len(words)}q", *words)
        shared_bytes += jobs.mask_bytes
        self._bytes = 8 * (jobs.counters + jobs.verdicts) + LINE + jobs.threads * scratch_bytes + shared_bytes

    def run(self, arguments: bytes, program: Program, gradients: Sequence[int] = ()) -> None:
        workspace = memory.borrow(self._bytes)
        values = self._bindings.pack(program, gradients)
        status = self._run(TEAM, workspace[1], arguments + self._fixed, values)
        memory.give_back(workspace)
        if status:
            raise division_error() if status == DIVISION_BY_ZERO else index_error(program.tensors[status - 1])


@functools.lru_cache(maxsize=64)  # The layers of a model make the same call one after another.
def _forward_launch(
    q_shape: torch.Size,
    v_shape: torch.Size,
    dtype: torch.dtype,
    text: str,
    threads: int,
    layout: str,
    storage: str,
) -> _Launch:
    sizes = Sizes.of(q_shape, v_shape)
    layout = layout or sizes.layout
    jobs, own = schedule.forward(sizes, layout, threads)
    jobs = schedule.with_verdicts(jobs, sizes, layout, parse(text))
    splits_bytes = jobs.jobs * sizes.rows * (sizes.v_dim + 3 * CHUNK) * 4 if own.splits > 1 else 0
    return _Launch(
        _kernel(layout, dtype, sizes.dim, sizes.v_dim, storage),
        _routines(text, None),
        jobs,
        own,
        splits_bytes,
    )


@functools.lru_cache(maxsize=64)
def _backward_launch(
    q_shape: torch.Size,
    v_shape: torch.Size,
    dtype: torch.dtype,
    text: str,
    threads: int,
    slots: tuple[int, ...] | None,
    needs: tuple[str, int],
) -> tuple[_Launch, int, int]:
    """With it, the floats for the sums of K and V's gradients and the size of all copies of the tables."""
    sizes = Sizes.of(q_shape, v_shape)
    jobs, own = schedule.backward(sizes, threads, *needs)
    jobs = schedule.with_verdicts(jobs, sizes, "backward", parse(text))
    launch = _Launch(_kernel("backward", dtype, sizes.dim, sizes.v_dim), _routines(text, slots), jobs, own)
    sums_size = own.slots * sizes.keys * (sizes.dim + sizes.v_dim + 2 * CHUNK)
    return launch, sums_size, jobs.threads * own.table_size


def forward(
    q: Tensor,
    k: Any,
    v: Any,
    program: Program,
    out: Tensor,
    lse: Tensor | None,
    stats: Tensor | None,
    layout: str = "",
) -> None:
    v_shape, storage, paging = v.shape, "", (0, 0, 0)
    if isinstance(k, Stored):
        table, k, v = k.contents.table, k.data, v.data
        storage = "int8" if k.dtype == torch.int8 else "pages"
        paging = table.data_ptr(), table.shape[1], k.shape[2].bit_length() - 1
    arguments = FORWARD.pack(
        program.scale,
        program.keep_scale,
        q.data_ptr(),
        *q.stride(),
        k.data_ptr(),
        *k.stride(),
        v.data_ptr(),
        *v.stride(),
        in_huge_pages(out).data_ptr(),
        *out.stride(),
        0 if stats is None else stats.data_ptr(),
        0 if lse is None else lse.data_ptr(),
        *paging,
    )
    _forward_launch(q.shape, v_shape, q.dtype, program.text, torch.get_num_threads(), layout, storage).run(
        arguments, program
    )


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
    sizes = Sizes.of(q.shape, v.shape)
    if sizes.layout == "decode" and not sizes.whole_rows:
        # That layout sums a score in another order, and a weight is only right against a peak with its bits.
        stats = torch.empty_like(stats)
        forward(q, k, v, program, torch.empty_like(out), None, stats, "prefill")
        # On so few rows the plain formula rounds less than `out` has. A trial finds what that leaves over.
        residue = stats.new_zeros(stats.shape[:3])
        _backward((q, k, v, out, grad_out), (stats, None, residue), program, None)
        grad_lse = -residue if grad_lse is None else grad_lse - residue
    return _backward((q, k, v, out, grad_out), (stats, grad_lse, None), program, slots)


def _backward(
    strided: Sequence[Tensor],
    by_row: Sequence[Tensor | None],
    program: Program,
    slots: tuple[int, ...] | None,
) -> list[Tensor]:
    """The tensors come in the order of `BACKWARD`. Without `slots` it is a trial."""
    q, k, v = strided[:3]
    captured = CapturedGradients(program, slots or ())
    launch, sums_size, copies_size = _backward_launch(
        q.shape, v.shape, q.dtype, program.text, torch.get_num_threads(), slots, captured.needs
    )
    tables, described = captured.allocate(copies_size)
    trial = slots is None
    sums = None if trial else in_huge_pages(q.new_empty(sums_size, dtype=torch.float32))
    grads = [] if trial else [in_huge_pages(new_output(x, x)) for x in (q, k, v)]
    words: list[int] = []
    for x in (*strided, *grads):
        words += (x.data_ptr(), *x.stride())
    arguments = BACKWARD.pack(
        program.scale,
        program.keep_scale,
        *words,
        *(_NO_GRADIENTS if trial else ()),
        *[0 if x is None else x.data_ptr() for x in (*by_row, sums)],
        tables,
    )
    launch.run(arguments, program, described)
    return grads + captured.results()
