"""What a run measured, and the figures that follow from it."""

import statistics
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from polyhead.bench.case import Case

OURS = "polyhead"
BUILT_IN = "built-in"  # Polyhead again, with built-in masks and scores in place of plain functions.
BEST = "best"  # The fastest peer on each case.

Status: TypeAlias = Literal["ok", "unsupported", "failed", "wrong"]


@dataclass(frozen=True)
class Outcome:
    """One peer on one case."""

    status: Status
    way: str | None = None
    seconds: float | None = None  # The median of `rounds`.
    error: float | None = None
    note: str | None = None
    rounds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Limits:
    flops: float  # A second.
    bandwidth: float | None  # Bytes a second. It is measured only for a case that reads from memory.


@dataclass(frozen=True)
class Result:
    case: Case
    outcomes: dict[str, Outcome]
    flops: int = 0
    memory_bytes: int = 0
    limits: Limits | None = None
    disturbed: bool = False  # Threads had to wait for cores, so the times are unreliable.

    def seconds(self, peer: str) -> float | None:
        outcome = self.outcomes.get((self.best_peer or "") if peer == BEST else peer)
        return None if outcome is None else outcome.seconds

    @property
    def best_peer(self) -> str | None:
        times = {p: o.seconds for p, o in self.outcomes.items() if o.seconds and p not in (OURS, BUILT_IN)}
        return min(times, key=times.__getitem__, default=None)

    @property
    def passed(self) -> bool:
        """Whether polyhead ran and was right."""
        return all(o.status == "ok" for peer, o in self.outcomes.items() if peer in (OURS, BUILT_IN))

    def speedup(self, peer: str) -> float | None:
        theirs, ours = self.seconds(peer), self.seconds(OURS)
        return theirs / ours if theirs and ours else None

    def share(self) -> tuple[float, str] | None:
        """The least possible time over polyhead's, and whether "flops" or "memory" sets it."""
        ours, limits = self.seconds(OURS), self.limits
        if limits is None or ours is None:
            return None
        reading = self.memory_bytes / limits.bandwidth if limits.bandwidth else 0.0
        least, bound = max((self.flops / limits.flops, "flops"), (reading, "memory"))
        return least / ours, bound


@dataclass(frozen=True)
class Section:
    """One table: some cases in one dtype."""

    title: str
    dtype: str
    results: list[Result]

    def speedups(self, peer: str) -> list[float]:
        """Polyhead's speed-up on each case that both it and `peer` got right."""
        return [ratio for result in self.results if (ratio := result.speedup(peer))]

    def mean_speedup(self, peer: str) -> float | None:
        return _geometric_mean(self.speedups(peer))

    def worst_speedup(self, peer: str) -> float | None:
        return min(self.speedups(peer), default=None)

    def mean_share(self) -> float | None:
        return _geometric_mean([share[0] for result in self.results if (share := result.share())])


def _geometric_mean(values: list[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None
