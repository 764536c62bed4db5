"""What the scripts share: a fresh process for a measurement, and a line for each target."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")
DTYPES = ("float32", "bfloat16")


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def normal(heads: int, length: int, dim: int, dtype: str) -> torch.Tensor:
    return torch.randn(1, heads, length, dim, dtype=getattr(torch, dtype))


class Targets:
    """Prints each figure beside the most that it may be."""

    def __init__(self) -> None:
        self.missed = False

    def check(self, what: str, value: float, most: float, unit: str = "") -> None:
        met = value <= most
        self.missed |= not met
        figure, target = f"{value:.3g} {unit}", f"{most:g} {unit}"
        print(f"{what:<46}{figure:>10}  at most {target:<7}{'met' if met else 'MISSED'}", flush=True)

    def exit(self) -> None:
        raise SystemExit(int(self.missed))
