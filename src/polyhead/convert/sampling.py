"""Text that a model writes itself, for calibration and distillation."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polyhead.cache.kv_cache import KVCache
from polyhead.convert.stack import Block, Stack

_PASSAGE = 512  # Tokens. Short passages decode in larger batches, and vary more.
_PAGE = 256
_CACHE_BYTES = 5 * 2**28


@torch.no_grad()
def sample(
    stack: Stack,
    blocks: Sequence[Block],
    opening: list[int],
    count: int,
    window: int,
    random: torch.Generator,
    progress: Callable[[float], None] = lambda done: None,
) -> Tensor:
    """(count, window) token ids: passages at temperature 1, each from two random tokens, end to end."""
    per_window = math.ceil(window / _PASSAGE)
    length, layer, dtype = math.ceil(window / per_window), blocks[0].attention, blocks[0].dtype
    unembedding, room = stack.unembedding(dtype), math.ceil(length / _PAGE) * _PAGE
    row_bytes = 2 * len(blocks) * layer.kv_heads * layer.head_dim * dtype.itemsize * room
    seeds = _random_tokens((count * per_window, 2), len(unembedding), random)
    seeds = torch.cat([seeds.new_tensor(opening).expand(len(seeds), -1), seeds], dim=1)
    rounds, passages = seeds.chunk(math.ceil(len(seeds) * row_bytes / _CACHE_BYTES)), []
    for index, new in enumerate(rounds):
        ids, caches = new[:, :0], [KVCache(capacity=len(new) * room, page_size=_PAGE) for _ in blocks]
        while ids.shape[1] + new.shape[1] < length:
            progress((index + ids.shape[1] / length) / len(rounds))
            hidden, ids = stack.embed(new, ids.shape[1]), torch.cat([ids, new], dim=1)
            for block, cache in zip(blocks, caches, strict=True):
                hidden = block.feed_forward(block.attend(hidden, cache=cache))
            new = _draw(stack.final_norm(hidden[:, -1]).to(dtype) @ unembedding.T, random)
        passages.append(torch.cat([ids, new], dim=1))
    return torch.cat(passages).view(count, -1)[:, :window]


def _random_tokens(shape: tuple[int, ...], vocabulary: int, random: torch.Generator) -> Tensor:
    """Half are uniform. Half favour low ids, where vocabularies keep signs, digits and common words."""
    place, kind = torch.rand(2, *shape, generator=random, dtype=torch.float64)
    offset = min(64, vocabulary)
    return torch.where(
        kind < 0.5, place * vocabulary, offset * ((vocabulary / offset + 1) ** place - 1)
    ).long()


def _draw(logits: Tensor, random: torch.Generator) -> Tensor:
    """One random number a row, where `torch.multinomial` takes one for every word."""
    totals = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    if not totals[:, -1].isfinite().all():
        raise ValueError("the model computes NaN or infinity when it samples")
    points = torch.rand(len(totals), 1, generator=random).to(totals) * totals[:, -1:]
    return torch.searchsorted(totals, points).cpu()
