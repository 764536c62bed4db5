"""Tile sizes by kernel, architecture and head size. Lengths play no part, so they never recompile."""

from typing import NamedTuple

import torch
from torch import Tensor

from polyhead.cuda.hardware import Card

_FEW = 16  # Up to so many queries are decoded, and up to so many packed rows take the small tile.


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # Of the pipeline that loads tiles ahead.
    persistent: bool = False


# For each kernel and family, the tiles for head sizes up to each key. `decode` has tiles of 16 packed rows
# and `decode_many` larger ones. Cards other than Hopper take Ampere's tiles.
TABLE: dict[tuple[str, str], dict[int, Tiles]] = {
    ("prefill", "hopper"): {
        64: Tiles(128, 64, 8, 3, True),
        128: Tiles(128, 128, 8, 3, True),
        256: Tiles(128, 32, 8, 3, True),
        512: Tiles(32, 32, 8, 2, True),
    },
    ("prefill", "ampere"): {
        64: Tiles(128, 64, 4, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 32, 4, 2),
        512: Tiles(16, 32, 4, 2),
    },
    ("prefill", "float32"): {
        64: Tiles(64, 32, 8, 2),
        128: Tiles(32, 32, 8, 2),
        256: Tiles(16, 16, 8, 2),
        512: Tiles(16, 16, 8, 1),
    },
    ("backward", "hopper"): {
        64: Tiles(64, 128, 8, 3),
        128: Tiles(64, 128, 8, 2),
        256: Tiles(32, 32, 8, 2),
        512: Tiles(16, 16, 8, 1),
    },
    ("backward", "ampere"): {
        64: Tiles(64, 128, 8, 2),
        128: Tiles(32, 128, 8, 2),
        256: Tiles(32, 32, 8, 2),
        512: Tiles(16, 16, 8, 1),
    },
    ("backward", "float32"): {
        64: Tiles(32, 32, 8, 1),
        128: Tiles(16, 32, 8, 1),
        256: Tiles(16, 16, 8, 1),
        512: Tiles(16, 16, 8, 1),
    },
    ("decode", "hopper"): {128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3), 512: Tiles(16, 32, 4, 2)},
    ("decode", "ampere"): {128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3), 512: Tiles(16, 32, 4, 2)},
    ("decode", "float32"): {128: Tiles(16, 32, 8, 2), 512: Tiles(16, 16, 8, 1)},
    ("decode_many", "hopper"): {128: Tiles(64, 64, 4, 3), 256: Tiles(64, 32, 4, 3), 512: Tiles(16, 32, 4, 2)},
    ("decode_many", "ampere"): {128: Tiles(64, 64, 4, 3), 256: Tiles(64, 32, 4, 2), 512: Tiles(16, 32, 4, 2)},
    ("decode_many", "float32"): {128: Tiles(32, 32, 8, 2), 512: Tiles(16, 16, 8, 1)},
}


def forward_kernel(q: Tensor, k: Tensor) -> str:
    if q.shape[2] > _FEW:
        return "prefill"
    return "decode" if q.shape[1] // k.shape[1] * q.shape[2] <= _FEW else "decode_many"


def choose(kernel: str, card: Card, dtype: torch.dtype, head_size: int) -> Tiles:
    family = "float32" if dtype is torch.float32 else "hopper" if card.hopper else "ampere"
    return next(tiles for largest, tiles in TABLE[kernel, family].items() if head_size <= largest)
