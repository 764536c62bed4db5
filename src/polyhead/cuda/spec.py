"""All that a kernel is compiled for."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from polyhead.cuda import functions
from polyhead.cuda.hardware import Card
from polyhead.cuda.lowering import Variant
from polyhead.cuda.tiles import Tiles
from polyhead.graph.nodes import Graph


@dataclass(frozen=True)
class Side:
    """A head size, and the power of two that holds it in a tile."""

    size: int
    padded: int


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


class Spec:
    """The constants and generated functions that kernels read. Equal keys give the same object."""

    def __init__(self, key: Key) -> None:
        graph, variant = key.graph, key.variant
        self.key, self.tma, self.deterministic = key, key.tma, key.deterministic
        self.queries, self.keys, self.warps, self.stages, self.persistent = key.tiles
        self.dim, self.v_dim = (Side(n, max(16, 1 << (n - 1).bit_length())) for n in (key.dim, key.v_dim))
        self.precision = "tf32" if key.tf32 else "ieee"
        self.tma_sums = key.tma and not key.deterministic  # The copy engine adds in no fixed order.

        # A program owns a tile of one side and meets tiles of the other: see `kernels.plan`.
        self.by_keys = key.slots is not None
        self.own, self.other = (self.keys, self.queries) if self.by_keys else (self.queries, self.keys)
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
