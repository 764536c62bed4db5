"""Resident memory over 100,000 calls of changing shapes and dtypes, with a fresh lambda in each.

    python benchmarks/soak.py [CALLS]

It starts with an empty cache folder, and compiles more than stays loaded. It reads Linux's counters.
"""

import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import Targets
from peak_memory import resident

import polyhead as ph
from polyhead.cpu import jit, launch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DIMS = (16, 40, 64)
NEW_EXPRESSIONS, NEW_HEAD_SIZES, TRAINING = 1 / 60, 1 / 400, 1 / 10  # Shares of the calls.
REPORTS = 20


def familiar(draw: random.Random, heads: int) -> dict[str, Any]:
    """One of a few shapes of expression, around new values."""
    reach, cap, slopes = draw.randint(1, 200), draw.uniform(1, 50), torch.rand(heads)
    choices: list[dict[str, Any]] = [
        {"mask": lambda b, h, i, j: (i - j).abs() < reach},
        {"mask": ph.masks.window(reach), "score_mod": lambda s, b, h, i, j: (s / cap).tanh() * cap},
        {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)},
        {"mask": ph.masks.causal() | (lambda b, h, i, j: j < reach), "dropout": 0.1},
    ]
    return draw.choice(choices)


def unheard_of(draw: random.Random) -> dict[str, Any]:
    """A random chain of operations, which is all but sure to need a compile."""
    steps: list[Callable[[Any, float], Any]] = [
        lambda x, c: x + c,
        lambda x, c: x * c,
        lambda x, c: c - x,
        lambda x, c: x.abs(),
        lambda x, c: x.clamp(max=c),
    ]
    chain = [(draw.choice(steps), draw.uniform(0.5, 1.5)) for _ in range(8)]

    def score_mod(score: Any, *indices: Any) -> Any:
        for step, constant in chain:
            score = step(score, constant)
        return score

    return {"score_mod": score_mod}


def call(draw: random.Random) -> None:
    batch, kv_heads, group = draw.randint(1, 3), draw.randint(1, 2), draw.randint(1, 3)
    queries, keys = (int(2 ** draw.uniform(0, most)) for most in (7, 9))
    odd = draw.random() < NEW_HEAD_SIZES
    dim, dtype = draw.randint(1, 128) if odd else draw.choice(DIMS), draw.choice(DTYPES)
    training = not odd and draw.random() < TRAINING
    q, k, v = (
        torch.rand(batch, heads, length, dim, dtype=dtype, requires_grad=training)
        for heads, length in ((kv_heads * group, queries), (kv_heads, keys), (kv_heads, keys))
    )
    if not odd and dim == DIMS[0] and draw.random() < 0.1:
        out = ph.linear_attention(k, k, v)[0]
    else:
        options = unheard_of(draw) if draw.random() < NEW_EXPRESSIONS else familiar(draw, q.shape[1])
        out = ph.attention(q, k, v, **options)
    if training:
        out.sum().backward()


def main(calls: int, folder: Path) -> None:
    draw, memory = random.Random(0), []
    print(f"{'calls':>8}{'resident MiB':>14}{'loaded':>8}{'files':>7}{'folder MiB':>12}")
    for report in range(1, REPORTS + 1):
        for _ in range(calls // REPORTS):
            call(draw)
        memory.append(resident("VmRSS") / 2**20)
        sizes = [path.stat().st_size / 2**20 for path in folder.iterdir()]
        row = f"{memory[-1]:>14.1f}{len(jit._engines):>8}{len(sizes):>7}{sum(sizes):>12.1f}"
        print(f"{report * calls // REPORTS:>8}{row}", flush=True)
    targets = Targets()
    targets.check(
        "kernels loaded, over those kept",
        launch._kernel.cache_info().misses / launch.MOST_KERNELS,
        1,
        "x",
        True,
    )
    targets.check(
        "graphs loaded, over those kept",
        launch._routines.cache_info().misses / launch.MOST_GRAPHS,
        1,
        "x",
        True,
    )
    targets.check(
        "growth over the last quarter of the calls", memory[-1] - memory[-1 - REPORTS // 4], 4, "MiB"
    )
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["POLYHEAD_CACHE"]:
        main(int(sys.argv[1]) if sys.argv[1:] else 100_000, Path(os.environ["POLYHEAD_CACHE"]))
