"""The time of a process's first call, and the changes that must not compile anything."""

import gc
import os
import tempfile
import time
from pathlib import Path

import torch
import typer
from harness import DTYPES, Targets, in_fresh_process, normal

import polyhead as ph


def first_call(cache: str, dtype: str, queries: int, own_functions: bool = False) -> float:
    """Seconds. PyTorch and polyhead are imported by then; LLVM is not."""
    os.environ["POLYHEAD_CACHE"] = cache
    q, kv = normal(8, queries, 64, dtype), normal(2, 256, 64, dtype)
    slopes = torch.rand(8)
    gc.collect()  # Else the full collection that importing PyTorch has made due may fall in the call.
    start = time.perf_counter()
    if own_functions:
        ph.attention(
            q,
            kv,
            kv,
            mask=lambda b, h, i, j: (i >= j) & ((i - j < 64) | (j % 16 == 0)),
            score_mod=lambda score, b, h, i, j: 30 * torch.tanh(score / 30) + slopes[h] * (j - i),
        )
    else:
        ph.attention(q, kv, kv, mask=ph.masks.causal())
    return time.perf_counter() - start


def recompiled(cache: str, dtype: str) -> tuple[int, int]:
    """How many kernels reach the cache for new lengths, and for new captured values."""
    os.environ["POLYHEAD_CACHE"] = cache

    def new_files(length: int, window: int) -> int:
        x, slopes, before = normal(8, length, 64, dtype), torch.rand(8), set(Path(cache).rglob("*"))
        ph.attention(
            x,
            x,
            x,
            mask=lambda b, h, i, j: abs(i - j) < window,
            score_mod=lambda score, b, h, i, j: score - slopes[h] * abs(i - j),
        )
        return len(set(Path(cache).rglob("*")) - before)

    if not new_files(256, 64):
        raise RuntimeError("the first call cached no kernel, so later compilations cannot be counted")
    return sum(new_files(n, 64) for n in (64, 197, 1500)), sum(new_files(256, n) for n in (7, 100, 512))


def main() -> None:
    """Time first calls, each in a fresh process with a temporary kernel cache."""
    targets = Targets()
    for dtype in DTYPES:
        for kind, queries in (("prefill", 256), ("decoding", 1)):
            with tempfile.TemporaryDirectory() as cache:
                for state, most in (("empty cache", 1.0), ("from the disk cache", 0.1)):
                    seconds = in_fresh_process(first_call, cache, dtype, queries)
                    targets.check(f"{dtype} {kind}, {state}", seconds, most, "s")
        with tempfile.TemporaryDirectory() as cache:
            seconds = in_fresh_process(first_call, cache, dtype, 256, True)
            targets.check(f"{dtype} new mask and score functions", seconds, 1.5, "s")
        with tempfile.TemporaryDirectory() as cache:
            lengths, values = in_fresh_process(recompiled, cache, dtype)
            targets.check(f"{dtype} compilations for new lengths", lengths, 0)
            targets.check(f"{dtype} compilations for new captured values", values, 0)
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
