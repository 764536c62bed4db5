"""The plan settles the tiles of common masks exactly, without visiting their elements."""

import pytest
import torch
from tiles import verdicts
from truth import grid

from polyhead import masks

SHAPE = (2, 2, 53, 53)
IDS = torch.arange(53) // 19
LENGTHS = torch.tensor([53, 22])
LAYOUT = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1]]).bool()

EXACT = {
    "causal": masks.causal(),
    "causal_window": masks.causal() & masks.window(23),
    "window": masks.window(19),
    "outside_a_window": ~masks.window(19),
    "padding": masks.padding(LENGTHS),
    "padding_anywhere": masks.padding(IDS != 1),
    "prefix": masks.prefix(LENGTHS // 2),
    "documents": masks.documents(IDS),
    "documents_from_lengths": masks.documents(cu_seqlens=[0, 19, 38, 53]),
    "global_tokens": masks.global_tokens(11),
    "blocks": masks.blocks(LAYOUT, 16),
    "small_blocks": masks.blocks(LAYOUT.repeat_interleave(3, 0).repeat_interleave(3, 1), 5),
    "table_of_kinds": lambda b, h, i, j: LAYOUT[IDS[i], IDS[j]],
    "plain_window": lambda b, h, i, j: (i >= j) & (i - j < 23),
    "chunks": lambda b, h, i, j: i // 24 == j // 24,
    "shifted_chunks": lambda b, h, i, j: (i >> 4) >= (j >> 4),
    "window_by_head": lambda b, h, i, j: (i - j).abs() < 9 * (h + 1),
    "prefix_by_where": lambda b, h, i, j: j <= torch.where(i < 24, 23, i),
}


@pytest.mark.parametrize("name", EXACT)
def test_every_empty_and_every_full_tile_is_found(name):
    seen = EXACT[name](*grid(*SHAPE)).expand(SHAPE)
    results = list(verdicts(EXACT[name], seen, (1, 8, 16)))
    assert [planned for planned, _ in results] == [true for _, true in results]
    assert len({true for _, true in results}) > 1


@pytest.mark.parametrize(
    "mask",
    [
        masks.dilated(4, 3),
        masks.neighborhood((53, 1), (5, 1)),
        masks.window(5) | masks.global_tokens(IDS < 0),
    ],
    ids=["dilated", "neighborhood", "longformer"],
)
def test_every_empty_tile_is_found(mask):
    results = list(verdicts(mask, mask(*grid(*SHAPE)).expand(SHAPE), (2, 8, 16)))
    assert [planned[0] for planned, _ in results] == [true[0] for _, true in results]
