"""Measures one case: prepare each way, check it, race the right ones, keep each peer's fastest."""

import statistics
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch

from polyhead import cpu
from polyhead.bench import machine, timing
from polyhead.bench.accuracy import Truth
from polyhead.bench.case import Case
from polyhead.bench.peers import ours
from polyhead.bench.peers.way import Peer, Unsupported, Way
from polyhead.bench.problem import Problem
from polyhead.bench.results import BUILT_IN, OURS, Limits, Outcome, Result
from polyhead.cpu.limits import peak_flops, read_bandwidth
from polyhead.fallback import FallbackWarning

_MOST_WAITING = 0.1  # The share of a race for which a thread may lack a core.
_MOST_RACES = 3  # One in which they lacked more is run again.
_PREFERENCE = ("ok", "wrong", "failed", "unsupported")


def measure(
    case: Case, dtype: torch.dtype, peers: Mapping[str, Peer], budget: float, limits: Limits | None = None
) -> Result:
    """Polyhead and `peers` on one case. No failure escapes: it becomes that peer's outcome.

    A shared machine's speed drifts, so unless its `limits` are given they are measured around the race.
    """
    try:
        problem = Problem(case, dtype)
        truth = Truth(problem)
    except (MemoryError, ValueError) as error:
        return Result(case, {OURS: _failure(error)})

    built_in = {BUILT_IN: ours.built_in_ways} if case.variant and not case.through else {}
    contenders = {OURS: ours.ways, **built_in, **peers}
    outcomes: dict[timing.Key, Outcome] = {}
    entrants: dict[timing.Key, timing.Calls] = {}
    for peer, ways in contenders.items():
        try:
            offered = ways(problem)
        except Exception as error:
            outcomes[peer, ""] = _failure(error)
            continue
        for name, way in offered.items():
            outcome, calls = _qualify(way, truth)
            outcomes[peer, name] = replace(outcome, way=name)
            if outcome.status == "ok":
                entrants[peer, name] = calls

    before = limits or measure_limits(dtype, problem.memory_bytes() > 0)
    for _ in range(_MOST_RACES):
        start, waited = time.perf_counter(), machine.seconds_kept_waiting()
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # It is in the notes by now.
            times, failures = timing.race(entrants, budget)
        waiting = (machine.seconds_kept_waiting() - waited) / (time.perf_counter() - start)
        if not (disturbed := waiting > _MOST_WAITING * torch.get_num_threads()):
            break
    after = limits or measure_limits(dtype, problem.memory_bytes() > 0)
    for key, rounds in times.items():
        outcomes[key] = replace(outcomes[key], seconds=statistics.median(rounds), rounds=rounds)
    outcomes |= {key: replace(_failure(error), way=key[1]) for key, error in failures.items()}

    best: dict[str, Outcome] = {}
    for (peer, _), outcome in outcomes.items():
        best[peer] = min(best.get(peer, outcome), outcome, key=_rank)
    return Result(case, best, problem.flops(), problem.memory_bytes(), _higher(before, after), disturbed)


def measure_limits(dtype: torch.dtype, of_memory: bool = True) -> Limits | None:
    if cpu.refusal(torch.device("cpu")):
        return None
    timing.wait_until_idle()
    return Limits(peak_flops(dtype), read_bandwidth() if of_memory else None)


def _higher(x: Limits | None, y: Limits | None) -> Limits | None:
    if x is None or y is None:
        return None
    return Limits(max(x.flops, y.flops), max(x.bandwidth or 0, y.bandwidth or 0) or None)


def _qualify(way: Way, truth: Truth) -> tuple[Outcome, timing.Calls]:
    """Prepare a way and judge its first result, which also pays for any compilation."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught, truth.sampled():
            runs = way()
            accuracy = truth.judge(runs[0].read(runs[0].call()))
    except Exception as error:
        return _failure(error), []
    if not accuracy.right:
        fault = "is not finite, or of another dtype" if accuracy.error is None else "differs from float64"
        return Outcome("wrong", error=accuracy.error, note=f"the result {fault}"), []
    note = next((str(warning.message) for warning in caught if warning.category is FallbackWarning), None)
    return Outcome("ok", error=accuracy.error, note=note), [run.call for run in runs]


def _failure(error: Exception) -> Outcome:
    if isinstance(error, Unsupported):
        return Outcome("unsupported", note=str(error))
    return Outcome("failed", note=f"{type(error).__name__}: {error}")


def _rank(outcome: Outcome) -> tuple[int, float]:
    return _PREFERENCE.index(outcome.status), outcome.seconds or 0.0
