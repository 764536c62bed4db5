"""A decoding step on a cache far larger than the CPU's: by storage, and by the number of K/V heads."""

import functools
import random
from typing import Annotated

import torch
import typer
from harness import Targets, medians

import polyhead as ph
from polyhead.cache.kv_cache import PAGE_SIZE

_HEADS, _SECONDS = 32, 6.0


def scattered(k: torch.Tensor, v: torch.Tensor, int8: bool) -> ph.KVCache:
    """A cache whose sequences took their pages in a random order, as they do in a busy server."""
    batch, _, tokens, _ = k.shape
    cache = ph.KVCache(int8=int8, capacity=batch * (tokens + 2 * PAGE_SIZE))
    turns = [cache.add() for _ in range(batch)] * -(-tokens // PAGE_SIZE)
    random.Random(0).shuffle(turns)
    for row in turns:
        start = cache.lengths[row]
        cache.select([row]).append(*(x[row : row + 1, :, start : start + PAGE_SIZE] for x in (k, v)))
    return cache


def step(cache: ph.KVCache, q: torch.Tensor, new: torch.Tensor) -> None:
    ph.attention(q, *cache.append(new, new), mask=ph.masks.causal())
    cache.roll_back(1)


def main(
    batch: Annotated[int, typer.Option(min=1)] = 8,
    tokens: Annotated[int, typer.Option(min=1, help="In each sequence.")] = 16384,
    dim: Annotated[int, typer.Option(min=1, max=512)] = 128,
) -> None:
    """Time one token's append and attention in bfloat16, beside attention alone on contiguous tensors."""
    q, calls, sizes = torch.randn(batch, _HEADS, 1, dim).bfloat16(), {}, {}
    for kv_heads in (32, 8, 1):
        k, v = (torch.randn(batch, kv_heads, tokens, dim, dtype=q.dtype) for _ in range(2))
        name = f"{kv_heads} contiguous"
        calls[name], sizes[name] = functools.partial(ph.attention, q, k, v), k.nbytes + v.nbytes
        for storage in ("paged", "int8"):
            cache, name = scattered(k, v, storage == "int8"), f"{kv_heads} {storage}"
            calls[name], sizes[name] = functools.partial(step, cache, q, k[:, :, :1]), cache.nbytes
    # Taking turns, each evicts the others from the CPU's cache; only the smallest may partly stay in it.
    times = medians(calls, _SECONDS)

    print(f"{batch} sequences of {tokens:,} tokens, {_HEADS} query heads of size {dim}")
    print(f"{'K/V heads, storage':<20}{'MB':>8}{'ms':>8}{'GB/s':>8}")
    for name, seconds in times.items():
        print(f"{name:<20}{sizes[name] / 1e6:>8.0f}{seconds * 1e3:>8.2f}{sizes[name] / seconds / 1e9:>8.0f}")
    targets = Targets()
    for n in (32, 8):
        paged = times[f"{n} paged"]
        targets.check(
            f"{n} K/V heads: time of paged over contiguous", paged / times[f"{n} contiguous"], 1.1, "x"
        )
        targets.check(
            f"{n} K/V heads: speed of int8 over bfloat16", paged / times[f"{n} int8"], 1.6, "x", least=True
        )
    targets.check("speed of 8 K/V heads over 32", times["32 paged"] / times["8 paged"], 3.4, "x", least=True)
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
