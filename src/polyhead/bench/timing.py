"""Times functions in turns, so that a drift in the machine's speed reaches all of them alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

Key: TypeAlias = tuple[str, str]  # A peer, and one of its ways.
Calls: TypeAlias = Sequence[Callable[[], object]]  # The same work on each copy of the inputs.

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200
_TURN = 0.02  # Seconds. Shorter calls are repeated for this long, after a warm-up.
_WARM_UP = 0.005
_NAP, _MOST_NAPS = 0.005, 40
_HOPELESS = 1.5  # A way that is this much slower than its peer's best gets no more turns.


def race(entrants: Mapping[Key, Calls], budget: float) -> tuple[dict[Key, list[float]], dict[Key, Exception]]:
    """Each entrant's seconds a call in each round, and the errors of those that failed.

    Rounds go on for about `budget` seconds, but there are at least three.
    """
    times: dict[Key, list[float]] = {key: [] for key in entrants}
    failures: dict[Key, Exception] = {}
    running, deadline = list(entrants), time.perf_counter() + budget
    copy = itertools.count()  # Shared, so that nobody finds the last entrant's copy still in the cache.
    for done in range(_MOST_ROUNDS):
        if not running or (done >= _FEWEST_ROUNDS and time.perf_counter() > deadline):
            break
        for key in running:
            wait_until_idle()
            try:
                times[key].append(_turn(entrants[key], copy))
            except Exception as error:
                failures[key] = error
                del times[key]
        running = [key for key in running if key in times and not _hopeless(key, times)]
        running = running[1:] + running[:1]
    return times, failures


def _hopeless(key: Key, times: Mapping[Key, list[float]]) -> bool:
    best = min(statistics.median(seconds) for (peer, _), seconds in times.items() if peer == key[0])
    return min(times[key]) > _HOPELESS * best and (len(times[key]) > 1 or best > _TURN)


def _turn(calls: Calls, copy: Iterator[int]) -> float:
    def repeat(seconds: float) -> float:
        samples, end = [], time.perf_counter() + seconds
        while True:
            call = calls[next(copy) % len(calls)]
            start = time.perf_counter()
            call()
            stop = time.perf_counter()
            samples.append(stop - start)
            if stop > end:
                return statistics.median(samples)

    first = repeat(_WARM_UP)  # It wakes the threads and fills the caches, which a long call hardly notices.
    return first if first > _TURN else repeat(_TURN)


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, and would take cores from the next entrant."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - before < _NAP / 10:
            return
