"""Code that calls on the operating system and on Python: threads, the clock and the GIL.

`team` is always the address of `threads.team`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from polyhead.cpu.code import Code
from polyhead.cpu.values import I32, I64, VOID, Value

_WINDOWS = os.name == "nt"


def in_team(code: Code, team: Value, work: Value, argument: Value, size: Value, needed: Value) -> None:
    """Runs `work(argument)` on this thread and others: OpenMP's `size` in all, or else as many as `needed`.
    Fewer may come, so jobs must go to whoever asks."""
    with code.function("on_new_threads", 3) as (function, given, count):

        def with_one_more() -> None:
            with _on_new_thread(code, function, given):
                code.call("on_new_threads", VOID, function, given, count - 1)

        code.choose(count > 1, with_one_more, lambda: _call(code, function, given))

    parallel = team.pointer(I64)[0]
    code.choose(
        (needed > 1) & (parallel != 0),
        lambda: _call(code, parallel, work, argument, size.to(I32), I32(0)),
        lambda: _call(code, "on_new_threads", work, argument, needed),
    )


def _call(code: Code, callee: str | Value, *args: object) -> None:
    code.call(callee, VOID, *args)


@contextmanager
def _on_new_thread(code: Code, work: Value, argument: Value) -> Iterator[None]:
    """`work(argument)` runs beside the body, if the system has a thread to give."""
    if _WINDOWS:
        handle = code.call("CreateThread", I64, 0, 0, work, argument, I32(0), 0)
        yield
        with code.when(handle != 0):
            code.call("WaitForSingleObject", I32, handle, I32(-1))
            code.call("CloseHandle", I32, handle)
    else:
        thread = code.array(I64, 1)
        failure = code.call("pthread_create", I32, thread, 0, work, argument)
        yield
        with code.when(failure == 0):
            code.call("pthread_join", I32, thread[0], 0)


def give_way(code: Code) -> None:
    code.call("SwitchToThread" if _WINDOWS else "sched_yield", I32)


def milliseconds(code: Code) -> Value:
    """By the wall clock, which may be set back."""
    time = code.array(I64, 2)
    code.call("_timespec64_get" if _WINDOWS else "timespec_get", I32, time, I32(1))
    return time[0] * 1000 + (time + 1).view(I32)[0].to(I64) // 10**6


def on_main_thread(code: Code, team: Value) -> Value:
    ident = code.call("PyThread_get_thread_ident", I32 if _WINDOWS else I64)
    return ident.to(I64, signed=False) == team.pointer(I64)[1]


@contextmanager
def gil_released(code: Code) -> Iterator[Value]:
    """Gives the thread's state in Python."""
    state = code.call("PyEval_SaveThread", I64)
    yield state
    code.call("PyEval_RestoreThread", VOID, state)


def handle_signals(code: Code, state: Value) -> Value:
    """Runs Python's handlers for the signals that have come. True if one raised: its exception stays set."""
    code.call("PyEval_RestoreThread", VOID, state)
    raised = code.call("PyErr_CheckSignals", I32) != 0
    code.call("PyEval_SaveThread", I64)
    return raised
