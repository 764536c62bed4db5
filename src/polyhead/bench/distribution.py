"""How the speed-ups of a sweep are spread."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from polyhead.bench.results import BEST, Result, Section

LONG = 64  # Keys. A shorter call is mostly the time that Python takes.
PERCENTILES = (0, 10, 25, 50, 75, 90, 100)


class Entry(NamedTuple):
    speedup: float  # Over the fastest peer.
    dtype: str
    result: Result


class Spread(NamedTuple):
    cases: int
    mean: float
    percentiles: list[float]


def entries(sections: Sequence[Section]) -> list[Entry]:
    """The cases that polyhead and some peer got right, the worst first."""
    found = [
        Entry(x, s.dtype, result) for s in sections for result in s.results if (x := result.speedup(BEST))
    ]
    return sorted(found, key=lambda entry: entry.speedup)


def spreads(ranked: Sequence[Entry]) -> dict[str, Spread]:
    """For all cases, and by length, kind and dtype."""
    groups: dict[tuple[int, str], list[float]] = {}
    for speedup, dtype, result in ranked:
        length = f"{LONG} keys or more" if result.case.keys >= LONG else f"under {LONG} keys"
        for group in enumerate(("all", length, result.case.name, dtype)):
            groups.setdefault(group, []).append(speedup)
    return {
        name: Spread(
            len(x), statistics.geometric_mean(x), [x[round(p * (len(x) - 1) / 100)] for p in PERCENTILES]
        )
        for (_, name), x in sorted(groups.items())
    }
