"""A run as plain data, for `--json`. Times are in seconds, and speed-ups are a peer's time over ours."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from polyhead.bench import distribution, machine
from polyhead.bench.peers import Roster
from polyhead.bench.results import BEST, BUILT_IN, Result, Section


def record(roster: Roster, sections: Sequence[Section], swept: Sequence[Section]) -> dict[str, Any]:
    rivals = [BUILT_IN, *roster.peers, BEST]
    return {
        "cpu": machine.cpu_name(),
        "threads": torch.get_num_threads(),
        "cache_bytes": machine.cache_bytes(),
        "versions": {**{x: importlib.metadata.version(x) for x in ("polyhead", "torch")}, **roster.versions},
        "missing": roster.missing,
        "tables": [_section(section, rivals) for section in sections],
        "sweep": {name: x._asdict() for name, x in distribution.spreads(distribution.entries(swept)).items()},
    }


def _section(section: Section, rivals: list[str]) -> dict[str, Any]:
    return {
        "title": section.title,
        "dtype": section.dtype,
        "speedups": {
            peer: {"mean": section.mean_speedup(peer), "worst": min(ratios), "cases": len(ratios)}
            for peer in rivals
            if (ratios := section.speedups(peer))
        },
        "mean_share_of_limit": section.mean_share(),
        "cases": [_result(result, rivals) for result in section.results],
    }


def _result(result: Result, rivals: list[str]) -> dict[str, Any]:
    share, bound = result.share() or (None, None)
    return {
        **asdict(result.case),
        "shape": result.case.spec,
        "flops": result.flops,
        "memory_bytes": result.memory_bytes,
        "limits": asdict(result.limits) if result.limits else None,
        "share_of_limit": share,
        "bound": bound,
        "disturbed": result.disturbed,
        "best_peer": result.best_peer,
        "speedups": {peer: ratio for peer in rivals if (ratio := result.speedup(peer))},
        "outcomes": {peer: asdict(outcome) for peer, outcome in result.outcomes.items()},
    }
