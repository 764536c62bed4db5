"""Prefetches at the pace of the arithmetic, so that memory and the core work side by side."""

from collections.abc import Callable
from typing import Any

from polyhead.cpu.arguments import BLOCK, CHUNK, LINE
from polyhead.cpu.code import Code
from polyhead.cpu.operands import Panel
from polyhead.cpu.tiles import Block, Job, Rows
from polyhead.cpu.values import I64, Pointer, Value

_LEAD_BYTES = 8192  # How far decoding reads ahead: enough to cover the latency of memory.


class Pacer:
    """Runs `fetch(0)`, `fetch(1)` and so on, one for each `cost` units of work that are reported."""

    def __init__(self, code: Code, cost: Any, fetch: Callable[[Value], None]) -> None:
        self._code, self._cost, self._fetch = code, cost, fetch
        self._step, self._credit = code.variable(0), code.variable(0)

    def advance(self, work: int) -> None:
        self._credit.set(self._credit.get() + work)
        with self._code.repeat(lambda: self._credit.get() >= self._cost):
            self._fetch(self._step.get())
            self._step.set(self._step.get() + 1)
            self._credit.set(self._credit.get() - self._cost)


def prefetch_rows(rows: list[tuple[Pointer, int]], level: int) -> None:
    """Rows of these sizes, a line of each in turn: steady streams are what memory serves best."""
    for at in range(0, max(size for _, size in rows), LINE // rows[0][0].itemsize):
        for row, size in rows:
            if at < size:
                row.prefetch(at, level)


class JustAhead:
    """For rows of k or v that are used where they lie: each load fetches the same part of a later row."""

    def __init__(self, job: Job, name: str) -> None:
        self._storage, self._name = job.storage, name
        chunk_bytes = CHUNK * job.storage.dims[name] * job.storage.itemsize
        self._lead = CHUNK * max(_LEAD_BYTES // chunk_bytes, 1)
        self._addresses = job.worker.scratch(I64, BLOCK)

    def stage(self, block: Block, key: Value, following: Rows) -> None:
        """Past the last key come the first ones of this thread's next job."""
        job, code = block.job, block.code
        end = (job.worker.keys + (CHUNK - 1)) & -CHUNK
        ahead = block.key + key + code.min(end, self._lead)
        here, there = (job.b, job.kv_head, ahead), (following.b, following.kv_head, ahead - end)
        place = (code.select(ahead < end, x, y) for x, y in zip(here, there, strict=True))
        self._addresses[key] = self._storage.addresses(self._name, *place)

    def fetch(self, key: Value, first: Any, count: int) -> None:
        row = self._addresses[key].pointer(self._storage.element)
        prefetch_rows([(row + first, count + self._storage.tail)], level=1)


def next_rows(job: Job, following: Rows) -> None:
    """For a job of few rows: fetches its rows of `out`, and the queries of this thread's next job."""
    dim, v_dim = job.storage.dims.values()
    step = following.locate("q", job.code.value(0)).address - job.row("q", job.code.value(0)).address
    with job.code.loop(0, job.rows) as row:
        q = (job.row("q", row).address + step).pointer(job.form.stored)
        prefetch_rows([(q, dim), (job.row("out", row), v_dim)], level=2)


def next_block(block: Block, panel: Panel, upcoming: Callable[[], Value]) -> Pacer:
    """For a block that is staged, paced by the product with `panel`. Fetches the next one. During a job's
    last, it fetches the rows of `out` and what this thread's next job starts with."""
    job, code, worker, storage = block.job, block.code, block.job.worker, block.job.storage
    dim, v_dim = storage.dims.values()
    last = block.key + BLOCK >= worker.keys
    following = Rows(job, code.choose(last, upcoming, lambda: code.value(0)))

    def first_row(name: str) -> Pointer:
        theirs = storage.row(name, following.b, following.kv_head, code.value(0))
        return code.select(last, theirs.address, block.row(name, BLOCK).address).pointer(storage.element)

    k, v, k_row, v_row = first_row("k"), first_row("v"), worker.k_row, worker.v_row
    keys = code.min(code.select(last, worker.keys, worker.keys - block.key - BLOCK), BLOCK)
    rows = code.select(last, job.rows, 0)

    def fetch(i: Value) -> None:
        with code.when(i < keys):
            prefetch_rows([(k + i * k_row, dim), (v + i * v_row, v_dim)], level=2)
        with code.when(i < rows):
            prefetch_rows([(following.locate("q", i), dim), (job.row("out", i), v_dim)], level=2)

    work = job.rows * block.count * (panel.columns * panel.depth) // BLOCK
    work = code.select(last & (worker.mask != 0), work // 2, work)  # As a causal mask leaves of it.
    steps = code.max(keys, rows)
    return Pacer(code, code.max(work // steps, 1), fetch)
