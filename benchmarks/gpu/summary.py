"""Holds the measurements against the targets."""

import collections
from collections.abc import Iterator
from typing import Any

from polyhead.bench.case import parse

Report = dict[str, Any]
_FAR = 0.02  # Results of bfloat16 kernels that differ by more than this cannot both be right.


def _against_target(text: str, entrants: Report, bandwidth: float | None) -> str:
    case = parse(text)
    times = {name: x.get("graph_ms", x["ms"]) for name, x in entrants.items() if "ms" in x}
    if "polyhead" not in times:
        return f"FAILED: {entrants['polyhead']['error'][:100]}"
    ours = times.pop("polyhead")
    if case.decoding and case.queries == 1:
        read = 4 * case.batch * case.kv_heads * case.keys * case.dim / ours * 1e3
        peer, ratio, target = "copy bandwidth", bandwidth and read / bandwidth, 0.85
    elif case.decoding:
        peer = min(times, key=times.__getitem__, default="any peer")
        ratio, target = times.get(peer, 0) / ours, 2.0
    else:
        peer, target = ("flex", 1.5) if case.variant else ("sdpa", 0.97)
        ratio = times.get(peer, 0) / ours
    verdict = (
        f"{ratio:.2f}x {peer}, target {target}" + " MISSED" * (ratio < target) if ratio else f"no {peer}"
    )
    differing = [name for name, x in entrants.items() if not x.get("distance", 0) < _FAR]
    return f"{ours:8.3f} ms  {verdict}" + f"  DIFFERS FROM {differing}" * bool(differing)


def _best_tiles(items: list[Report]) -> Iterator[str]:
    groups: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for item in items:
        if item.get("ms") and item["distance"] < _FAR:
            group, sizes = item["name"].rsplit(" | ", 1)
            groups[group][sizes] = item["ms"]
    for group, times in groups.items():
        best = min(times, key=times.__getitem__)
        yield f"{group:50} best {best}: {times[best]:.3f} ms, table {times.get('table', float('nan')):.3f} ms"


def lines(stages: Report) -> Iterator[str]:
    measured = {item["name"]: item for item in stages["compare"]["items"]}
    bandwidth = measured.get("copy", {}).get("bytes_per_second")
    for text, item in measured.items():
        if "entrants" in item:
            yield f"{text:40}{_against_target(text, item['entrants'], bandwidth)}"
    yield from _best_tiles(stages["sweep"]["items"])
    for name, stage in stages.items():
        counts = collections.Counter(item["outcome"] for item in stage["items"])
        yield f"{name}: {dict(counts)} of {stage['total']}" + ", CUT SHORT (see log.txt)" * (
            not stage["complete"]
        )
        yield from [f"  failed: {x['name']}" for x in stage["items"] if x["outcome"] == "failed"][:10]


def passed(stages: Report) -> bool:
    """Whether all tests and comparisons ran without a failure. A missed target does not count as one."""
    needed = [stage for name, stage in stages.items() if name != "sweep"]
    outcomes = {item["outcome"] for stage in needed for item in stage["items"]}
    return all(stage["complete"] for stage in needed) and outcomes <= {"passed", "skipped"}
