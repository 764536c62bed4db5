"""Tile sizes by kernel, architecture and head size. Lengths play no part, so they never recompile."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from polyhead.cache.stored import Keys
from polyhead.cuda.hardware import A100, INTERPRETER, Card
from polyhead.graph.nodes import Graph

_FEW = 16  # Up to so many queries are decoded, and up to so many packed rows take the small tile.


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # Of the pipeline that loads tiles ahead.
    persistent: bool = False


# For each kernel and family, the tiles for head sizes up to each key. `decode` has tiles of 16 packed rows
# and `decode_many` larger ones. Cards other than Hopper take Ampere's tiles, or if they have less shared
# memory than the A100 the small ones where there are any.
TABLE: dict[tuple[str, str], dict[int, Tiles]] = {
    ("prefill", "hopper"): {
        64: Tiles(128, 64, 4, 3, True),
        128: Tiles(128, 128, 8, 3, True),
        256: Tiles(128, 32, 8, 3, True),
        512: Tiles(32, 32, 8, 3, True),
    },
    ("prefill", "ampere"): {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 32, 8, 3),
        512: Tiles(16, 32, 8, 2),
    },
    ("prefill", "float32"): {64: Tiles(64, 32, 8, 2), 128: Tiles(16, 32, 8, 2), 512: Tiles(16, 16, 8, 1)},
    ("backward", "hopper"): {128: Tiles(64, 128, 8, 3), 256: Tiles(32, 32, 8, 3), 512: Tiles(16, 16, 8, 2)},
    ("backward", "ampere"): {
        64: Tiles(64, 128, 8, 3),
        128: Tiles(32, 128, 8, 3),
        256: Tiles(16, 32, 8, 2),
        512: Tiles(16, 16, 8, 1),
    },
    ("backward", "small"): {
        64: Tiles(32, 128, 8, 3),
        128: Tiles(32, 64, 8, 2),
        256: Tiles(16, 32, 8, 2),
        512: Tiles(16, 16, 8, 1),
    },
    ("backward", "float32"): {64: Tiles(16, 32, 8, 1), 512: Tiles(16, 16, 8, 1)},
    ("decode", "hopper"): {128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3), 512: Tiles(16, 32, 8, 2)},
    ("decode", "ampere"): {128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3), 512: Tiles(16, 32, 8, 2)},
    ("decode", "float32"): {128: Tiles(16, 32, 8, 2), 512: Tiles(16, 16, 8, 1)},
    ("decode_many", "hopper"): {128: Tiles(64, 64, 4, 3), 256: Tiles(32, 32, 8, 3), 512: Tiles(16, 32, 8, 2)},
    ("decode_many", "ampere"): {128: Tiles(32, 64, 4, 3), 256: Tiles(32, 32, 8, 3), 512: Tiles(16, 32, 8, 2)},
    ("decode_many", "float32"): {64: Tiles(32, 32, 8, 2), 128: Tiles(16, 32, 8, 2), 512: Tiles(16, 16, 8, 1)},
}


def forward_kernel(q: Tensor, k: Keys) -> str:
    if q.shape[2] > _FEW:
        return "prefill"
    return "decode" if q.shape[1] // k.shape[1] * q.shape[2] <= _FEW else "decode_many"


@functools.cache
def _heavy(graph: Graph) -> bool:
    """Whether the graph holds further tiles in registers: those of dropout, or of a tensor that it reads."""
    loads = [n for n in graph.needed(graph.mask, graph.score) if graph.nodes[n].op == "load"]
    return graph.keep is not None or any(graph.inputs[n] >= {"q", "k"} for n in loads)


@functools.cache
def _by_distance(graph: Graph) -> bool:
    """Whether the score computes a further tile from the indices, as ALiBi does."""
    return not _heavy(graph) and any(graph.inputs[n] >= {"q", "k"} for n in graph.needed(graph.score))


def _family(card: Card, dtype: torch.dtype) -> str:
    if dtype is torch.float32 and card != INTERPRETER:  # The interpreter is the faster for large tiles.
        return "float32"
    return "hopper" if card.hopper else "small" if card.shared_memory < A100.shared_memory else "ampere"


def choose(
    kernel: str, card: Card, dtype: torch.dtype, head_size: int, graph: Graph, burdens: int = 0
) -> Tiles:
    """The table's tiles, with the side that the kernel loops over halved for each further need of registers:
    a heavy graph and, as `burdens`, a cache's pages, determinism and gradients for captured tensors."""
    row = TABLE.get((kernel, _family(card, dtype))) or TABLE[kernel, "ampere"]
    tiles = next(tiles for largest, tiles in row.items() if head_size <= largest)
    if kernel == "prefill" and _by_distance(graph):
        tiles = tiles._replace(keys=min(tiles.keys, 64))
    halvings = 0 if card == INTERPRETER else _heavy(graph) + burdens
    if halvings and kernel == "backward":
        return tiles._replace(queries=max(tiles.queries >> halvings, 16))
    return tiles._replace(keys=max(tiles.keys >> halvings, 16)) if halvings else tiles
