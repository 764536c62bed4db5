"""What every kernel starts with: its entry point, its arguments, its scratch memory and its loop over jobs.

The workspace holds the call's counters, then each thread's scratch, then memory that the threads share.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from polyhead.cpu.arguments import Layout
from polyhead.cpu.code import Code
from polyhead.cpu.values import F32, F64, I8, I32, I64, VOID, Pointer, Value, bits_of

# Words of the context that the threads share. The busy one has a cache line to itself.
_NEXT_JOB, _NEXT_THREAD, _STATUS, _ARGUMENTS, _VALUES, _WORKSPACE = 0, 8, 9, 10, 11, 12
_FLUSH_TO_ZERO = 0x9F80  # x86's control word with exceptions masked and denormal results flushed.
_SPINS = 256


class Worker:
    """One thread's view of a call. Arguments are its attributes."""

    def __init__(self, code: Code, layout: Layout, context: Pointer) -> None:
        self.code, self._layout, self._context = code, layout, context
        self._arguments = context[_ARGUMENTS].pointer(I64)
        self.values, self.status = context[_VALUES], context + _STATUS
        self.thread = (context + _NEXT_THREAD).fetch_add(1)
        self.progress = context[_WORKSPACE].pointer(I64)
        size = code.call("scratch_bytes", I64)
        first = (context[_WORKSPACE] + (self.counters + self.verdicts) * 8 + 63) & -64
        self._scratch = (first + self.thread * size).pointer(I8)
        self.shared = (first + self.threads * size).pointer(F32)
        self.scratch_bytes = 0

    def __getattr__(self, name: str) -> Value:
        word = self._arguments[self._layout.names.index(name)]
        return word.view(F64).to(F32) if name in self._layout.floats else word

    def scratch(self, element: ir.Type, count: int) -> Pointer:
        """An array of this thread's own. It starts with whatever an earlier call left."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-count * bits_of(element) // 512) * 64
        return (self._scratch + start).view(element)

    def row(self, name: str, element: ir.Type, b: Value, h: Value, row: Value) -> Pointer:
        """One head's vector at one position of a strided argument."""
        by_batch, by_head, by_row = (getattr(self, f"{name}_{part}") for part in ("batch", "head", "row"))
        return getattr(self, name).pointer(element) + (b * by_batch + h * by_head + row * by_row)

    @contextmanager
    def each_job(self, at_once: Any = 1) -> Iterator[Value]:
        """Jobs are handed out in order, so one may safely wait for any before it."""
        code, job = self.code, self.code.variable(0)
        self._early, self._current, self._at_once = code.variable(-1), job, at_once

        def claim() -> Value:
            job.set(code.choose(self._early.get() < 0, self._claim, self._early.get))
            self._early.set(-1)
            return job.get() < self.jobs

        with code.repeat(claim), code.loop(job.get(), code.min(job.get() + at_once, self.jobs)) as index:
            yield index

    def _claim(self) -> Value:
        return (self._context + _NEXT_JOB).fetch_add(1) * self._at_once

    def claim_early(self) -> Value:
        """This thread's next job, as a hint for prefetching. Near the end it is left for whoever is free."""
        plenty = self._current.get() + 2 * self.threads * self._at_once < self.jobs
        with self.code.when(plenty & (self._early.get() < 0)):
            self._early.set(self._claim())
        return self.code.min(self.code.max(self._early.get(), self._current.get()), self.jobs - 1)

    def wait(self, job: Value, mark: Any) -> None:
        """Until `job` has published progress of at least `mark`."""
        code, spins = self.code, self.code.variable(0)
        with code.repeat(lambda: (self.progress + job).acquire() < mark):
            spins.set(spins.get() + 1)
            with code.when(spins.get() > _SPINS):
                code.call("SwitchToThread" if os.name == "nt" else "sched_yield", I32)


@contextmanager
def _denormals_flushed(code: Code) -> Iterator[None]:
    """Far keys get denormal weights, which x86 handles slowly, and each thread has a mode of its own."""
    if code.isa.machine != "x86_64":
        yield
        return
    saved, ours = code.array(I32, 1), code.array(I32, 1)
    ours[0] = _FLUSH_TO_ZERO
    code.call("llvm.x86.sse.stmxcsr", VOID, saved)
    code.call("llvm.x86.sse.ldmxcsr", VOID, ours)
    yield
    code.call("llvm.x86.sse.ldmxcsr", VOID, saved)


def define(code: Code, layout: Layout, body: Callable[[Worker], None]) -> None:
    """Defines `scratch_bytes()` and `run(parallel, workspace, arguments, values) -> status`, which runs
    `body` on each thread of the team that `parallel` starts."""
    with code.function("scratch_bytes", 0, I64):
        with code.function("worker", 1) as (address,), _denormals_flushed(code):
            worker = Worker(code, layout, address.pointer(I64))
            with code.when(worker.thread < worker.threads):
                body(worker)
        code.give(worker.scratch_bytes)

    with code.function("run", 4, I64) as (parallel, workspace, arguments, values):
        team, threads, counters, verdicts = (
            arguments.pointer(I64)[layout.names.index(name)]
            for name in ("team", "threads", "counters", "verdicts")
        )
        context = code.array(I64, 16)
        context[0] = code.value(0, I64, 16)
        context[_ARGUMENTS], context[_VALUES], context[_WORKSPACE] = arguments, values, workspace
        with code.loop(0, counters + verdicts) as counter:
            workspace.pointer(I64)[counter] = 0

        def alone() -> None:
            code.call("worker", VOID, context.address)

        def in_team() -> None:
            code.call(parallel, VOID, code.address_of("worker"), context.address, team.to(I32), I32(0))

        code.choose(threads > 1, in_team, alone)
        code.give(context[_STATUS])
