"""A worker that times the cases (`compare`) or other tiles (`sweep`). `warm` only compiles both."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import board
import entrants
import torch
from triton.testing import do_bench

from polyhead.bench.case import Case, parse
from polyhead.cuda import tiles
from polyhead.cuda.tiles import Tiles

DEVICE = torch.device("cuda")
_WORDS = ("window=1024,train", "documents,train", "alibi,train", "softcap,train", "causal,train", "train")
CASES = [
    *(f"16,32/8,{queries}x16384,{dim},causal" for dim in (128, 64) for queries in (1, 4, 16)),
    "1,32/8,1x131072,128,causal",
    *(
        f"{size},{dim},{words}"
        for size in ("1,16,16384", "4,16,4096")
        for dim in (128, 64)
        for words in _WORDS
    ),
    "4,16,4096,128,causal",
    "4,16,4096,128",
]
_PREFILL = [(128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 4, 3), (64, 64, 4, 3)]
# A kernel, the cases to try it on, and tiles to try beside the table's.
SWEEPS = [
    (
        "prefill",
        [f"2,16,8192,{dim},{word}" for dim in (128, 64) for word in ("window=1024", "alibi")],
        [Tiles(*sizes, persistent) for sizes in _PREFILL for persistent in (False, True)],
    ),
    (
        "backward",
        [f"2,16,8192,{dim},{word},train" for dim in (128, 64) for word in ("window=1024", "softcap")],
        [
            Tiles(64, 128, 8, 2),
            Tiles(32, 128, 8, 3),
            Tiles(128, 128, 8, 3),
            Tiles(64, 64, 4, 3),
            Tiles(32, 64, 4, 3),
        ],
    ),
    (
        "decode",
        [CASES[0]],
        [Tiles(16, 128, 4, 3), Tiles(16, 64, 4, 4), Tiles(16, 32, 4, 4), Tiles(64, 64, 4, 3)],
    ),
    ("decode_many", [CASES[2]], [Tiles(64, 128, 4, 2), Tiles(64, 32, 4, 4), Tiles(64, 64, 4, 2)]),
]


def milliseconds(step: Callable[[], object]) -> float:
    """The median, with the card's cache flushed before each run."""
    return do_bench(step, warmup=10, rep=50, return_mode="median")


def captured(step: entrants.Step) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def distance(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative distance of two results. bfloat16 alone gives about 0.005."""
    pairs = [(x.detach().float(), y.detach().float()) for x, y in zip(got, expected, strict=True)]
    return torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max().item()


def compare(case: Case, timed: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    ours = None
    for name, step in entrants.everyone(case, entrants.inputs(case, DEVICE)).items():
        entry = found[name] = {}
        try:
            result = step()
            if name == "polyhead":
                ours = result
            elif ours is not None:
                entry["distance"] = distance(ours, result)
            if timed:
                entry["ms"] = milliseconds(step)
            if timed and case.decoding:  # Servers replay a graph, which leaves out the host's time.
                entry["graph_ms"] = milliseconds(captured(step))
        except Exception as error:
            entry["error"] = board.brief(error)
    return {"outcome": "failed" if "error" in found["polyhead"] else "passed", "entrants": found}


def try_tiles(kernel: str, case: Case, sizes: Tiles | None, timed: bool) -> dict[str, Any]:
    step, choose = entrants.ours(case, entrants.inputs(case, DEVICE), hand_over=False), tiles.choose
    expected = step()

    def replaced(name: str, *rest: Any) -> Tiles:
        return sizes if name == kernel and sizes else choose(name, *rest)

    with mock.patch.object(tiles, "choose", replaced):
        return {"distance": distance(step(), expected), "ms": milliseconds(step) if timed else None}


def copy_bandwidth() -> dict[str, Any]:
    source = torch.randn(2**28, device=DEVICE)
    target = torch.empty_like(source)
    return {"bytes_per_second": 2 * source.nbytes / milliseconds(lambda: target.copy_(source)) * 1e3}


def items(mode: str) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    if mode == "compare":
        yield "copy", copy_bandwidth
    if mode != "sweep":
        for text in CASES:
            yield text, functools.partial(compare, parse(text), mode != "warm")
    if mode != "compare":
        for kernel, texts, candidates in SWEEPS:
            for text in texts:
                for sizes in (None, *candidates):
                    name = f"{kernel} | {text} | {tuple(sizes) if sizes else 'table'}"
                    yield name, functools.partial(try_tiles, kernel, parse(text), sizes, mode != "warm")


if __name__ == "__main__":
    work = list(items(sys.argv[1]))
    board.announce(len(work))
    for item in work:
        board.attempt(*item)
