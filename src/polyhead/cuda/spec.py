"""All that a kernel is compiled for."""

import functools
import hashlib
from typing import Any, NamedTuple

import torch

from polyhead.cuda import functions
from polyhead.cuda.hardware import Card
from polyhead.cuda.kernels.memory import tile_width
from polyhead.cuda.lowering import Variant
from polyhead.cuda.tiles import Tiles
from polyhead.graph.nodes import Graph

_STRIP = 16  # The least that a product takes. A careful sweep then needs fewer registers than the usual one.


class Key(NamedTuple):
    graph: Graph
    variant: Variant
    card: Card
    dtype: torch.dtype
    dim: int
    v_dim: int
    tiles: Tiles
    tma: bool
    tf32: bool
    slots: tuple[int, ...] | None = None  # The captured tensors that get gradients. None in the forward pass.
    deterministic: bool = False
    stored: torch.dtype | None = None  # That of the pages, if K and V lie in a cache.


class Spec:
    """The constants and generated functions that kernels read. Equal keys give the same object."""

    def __init__(self, key: Key) -> None:
        graph, variant = key.graph, key.variant
        self.key, self.tma, self.deterministic = key, key.tma, key.deterministic
        self.queries, self.keys, self.warps, self.stages, self.persistent = key.tiles
        self.dim, self.v_dim = key.dim, key.v_dim
        self.width, self.v_width = tile_width(key.dim), tile_width(key.v_dim)
        self.wgmma = key.card.hopper and key.variant.coarse
        self.tf32 = key.tf32
        self.tma_sums = key.tma and not key.deterministic  # The copy engine adds in no fixed order.

        # A program owns a tile of one side and meets tiles of the other: see `kernels.plan`.
        self.by_keys, self.learned = key.slots is not None, bool(key.slots)
        self.own, self.other = (self.keys, self.queries) if self.by_keys else (self.queries, self.keys)
        self.strip, self.strips = _STRIP, self.other // _STRIP
        self.header = 1 + self.keys if self.by_keys else 1

        self.masked, self.scored, self.dropped = (
            x is not None for x in (graph.mask, graph.score, graph.keep)
        )
        self.per_batch, self.per_head = (
            graph.mask is not None and x in graph.inputs[graph.mask] for x in "bh"
        )
        self.mask, self.mask_faults = functions.output(graph, variant, "mask")
        self.score, self.score_faults = functions.output(graph, variant, "score")
        self.keep = functions.output(graph, variant, "keep").function
        self.plan = functions.tile_plan(graph, variant) if self.masked else None
        self.gradient = (
            functions.gradient(graph, variant, key.slots) if self.scored and self.by_keys else None
        )

    @functools.cached_property
    def cache_key(self) -> str:
        """Keys Triton's cache on disk, which cannot see the functions that are reached through here."""
        values: list[Any] = [
            (name, getattr(x, "cache_key", x)) for name, x in vars(self).items() if name != "key"
        ]
        return hashlib.sha256(repr(values).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"spec_{self.cache_key[:16]}"


specialise = functools.cache(Spec)
