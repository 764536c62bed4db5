"""What every kernel starts with: its entry point, its arguments, its scratch memory and its loop over jobs.

The workspace holds the call's counters, then each thread's scratch, then memory that the threads share.

Now and then the main thread runs Python's signal handlers from inside a kernel. If one raises, every thread
leaves its loops and waits, and the call ends with that exception.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from polyhead.cpu import system
from polyhead.cpu.arguments import Layout
from polyhead.cpu.code import Code
from polyhead.cpu.values import F32, F64, I8, I32, I64, VOID, Pointer, Value, bits_of

# Words of the context that the threads share. The busy one has a cache line to itself.
_NEXT_JOB, _NEXT_THREAD, _STATUS, _ARGUMENTS, _VALUES, _WORKSPACE = 0, 8, 9, 10, 11, 12
_TEAM, _THREADS_DONE = 13, 14
_PYTHON, _FLOAT_MODE, _LAST_LOOK = 16, 17, 18  # Only the calling thread uses these.
_STOPPED, _CONTEXT_WORDS = 24, 32  # All threads keep reading this, so it lies far from the busy word.
_FLUSH_TO_ZERO = 0x9F80  # x86's control word with exceptions masked and denormal results flushed.
_SPINS = 256
_STEPS_TO_CLOCK = 64  # A step takes from a tenth of a microsecond to a few milliseconds.
_LOOK_EVERY = 100  # Milliseconds. A look takes the GIL, which a busy thread gives up only after 5.
_LONG = 2**18  # With fewer queries times keys, any one job ends soon.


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
        self._steps = code.variable(0)

    def __getattr__(self, name: str) -> Value:
        word = self._arguments[self._layout.names.index(name)]
        word.ir.set_metadata("invariant.load", self.code.module.add_metadata([]))  # So it leaves loops.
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

    def going(self, steps: int = 1) -> Value:
        """False once the call is interrupted. A loop that can run long asks at each step."""
        code = self.code
        self._steps.set(self._steps.get() + steps)
        with code.when(self._steps.get() >= _STEPS_TO_CLOCK, likely=False):
            self._steps.set(0)
            code.call("look_for_signals", VOID, self._context.address)
        return (self._context + _STOPPED).acquire() == 0

    @contextmanager
    def long_loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        """As `Code.loop`, for large steps. It ends early if the call is interrupted."""
        index = self.code.variable(start)
        with self.code.repeat(lambda: (index.get() < stop) & self.going(_STEPS_TO_CLOCK // 4)):
            current = index.get()
            yield current
            index.set(current + step)

    @contextmanager
    def each_job(self, at_once: Any = 1) -> Iterator[Value]:
        """Jobs are handed out in order, so one may safely wait for any before it."""
        code, job = self.code, self.code.variable(0)
        self._early, self._current, self._at_once = code.variable(-1), job, at_once

        def claim() -> Value:
            job.set(code.choose(self._early.get() < 0, self._claim, self._early.get))
            self._early.set(-1)
            return (job.get() < self.jobs) & self.going()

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
        """Until `job` has published progress of at least `mark`, or the call is interrupted."""
        self._wait_while(lambda: (self.progress + job).acquire() < mark)

    def _wait_while(self, condition: Callable[[], Value]) -> None:
        code, spins = self.code, self.code.variable(0)

        def going() -> Value:
            return code.choose(spins.get() > _SPINS, self.going, lambda: code.value(True))

        with code.repeat(lambda: condition() & going()):
            spins.set(spins.get() + 1)
            with code.when(spins.get() > _SPINS):
                system.give_way(code)

    def leave(self) -> None:
        """The main thread stays while others are in long jobs, as it would see no signal at a barrier."""
        code, done, begun = self.code, self._context + _THREADS_DONE, self._context + _NEXT_THREAD
        with code.when((self.threads > 1) & (self.queries * self.keys >= _LONG)):
            done.fetch_add(1)
            with code.when(system.on_main_thread(code, self._context[_TEAM])):
                self._wait_while(lambda: done.acquire() < begun.acquire())


def _float_mode(code: Code) -> Value:
    if code.isa.machine != "x86_64":
        return code.value(0)
    word = code.array(I32, 1)
    code.call("llvm.x86.sse.stmxcsr", VOID, word)
    return word[0].to(I64)


@contextmanager
def _in_float_mode(code: Code, mode: Any) -> Iterator[None]:
    """Far keys get denormal weights, which x86 handles slowly, and each thread has a mode of its own."""

    def enter(mode: Any) -> None:
        if code.isa.machine == "x86_64":
            word = code.array(I32, 1)
            word[0] = code.value(mode).to(I32)
            code.call("llvm.x86.sse.ldmxcsr", VOID, word)

    saved = _float_mode(code)
    enter(mode)
    yield
    enter(saved)


def _look_for_signals(code: Code, context: Pointer) -> None:
    with code.when(system.on_main_thread(code, context[_TEAM]) & (context[_STOPPED] == 0)):
        now, last = system.milliseconds(code), context[_LAST_LOOK]
        with code.when(abs(now - last) >= _LOOK_EVERY):
            with code.when(last != 0), _in_float_mode(code, context[_FLOAT_MODE]):
                (context + _STOPPED).release(system.handle_signals(code, context[_PYTHON]).to(I64))
            context[_LAST_LOOK] = system.milliseconds(code)


def define(code: Code, layout: Layout, body: Callable[[Worker], None]) -> None:
    """Defines `scratch_bytes()` and `run(team, workspace, arguments, values) -> status`, which is called
    with the GIL held and runs `body` on each thread of the team."""
    with code.function("look_for_signals", 1) as (address,):
        _look_for_signals(code, address.pointer(I64))

    with code.function("scratch_bytes", 0, I64):
        with code.function("worker", 1) as (address,), _in_float_mode(code, _FLUSH_TO_ZERO):
            worker = Worker(code, layout, address.pointer(I64))
            with code.when(worker.thread < worker.threads):
                body(worker)
            worker.leave()
        code.give(worker.scratch_bytes)

    with code.function("run", 4, I64) as (team, workspace, arguments, values):
        size, threads, counters, verdicts = (
            arguments.pointer(I64)[layout.names.index(name)]
            for name in ("team", "threads", "counters", "verdicts")
        )
        context = code.array(I64, _CONTEXT_WORDS)
        context[0] = code.value(0, I64, _CONTEXT_WORDS)
        context[_ARGUMENTS], context[_VALUES], context[_WORKSPACE] = arguments, values, workspace
        with code.loop(0, counters + verdicts) as counter:
            workspace.pointer(I64)[counter] = 0
        with system.gil_released(code) as state:
            context[_TEAM], context[_PYTHON], context[_FLOAT_MODE] = team, state, _float_mode(code)
            system.in_team(code, team, code.address_of("worker"), context.address, size, threads)
        code.give(context[_STATUS])
