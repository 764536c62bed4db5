"""What the scripts share: a fresh process for a measurement, and a line for each target."""

import multiprocessing
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from polyhead.bench import timing

T = TypeVar("T")
DTYPES = ("float32", "bfloat16")


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def normal(heads: int, length: int, dim: int, dtype: str) -> torch.Tensor:
    return torch.randn(1, heads, length, dim, dtype=getattr(torch, dtype))


def medians(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The seconds that each call takes when they take turns."""
    for call in calls.values():
        call()
    times, failures = timing.race({(name, ""): [call] for name, call in calls.items()}, seconds)
    for error in failures.values():
        raise error
    return {name: statistics.median(rounds) for (name, _), rounds in times.items()}


class Targets:
    """Prints each figure beside its target."""

    def __init__(self) -> None:
        self.missed = False

    def check(self, what: str, value: float, limit: float, unit: str = "", least: bool = False) -> None:
        met = value >= limit if least else value <= limit
        self.missed |= not met
        figure, target = f"{value:.3g} {unit}", f"at {'least' if least else 'most'} {limit:g} {unit}"
        print(f"{what:<46}{figure:>10}  {target:<16}{'met' if met else 'MISSED'}", flush=True)

    def exit(self) -> None:
        raise SystemExit(int(self.missed))
