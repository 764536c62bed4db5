"""The ring's bookkeeping, for more ranks and lengths than processes could cover."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from truth import grid

from polyhead import masks
from polyhead.distributed.partial import Partial
from polyhead.distributed.schedule import schedule, wishes
from polyhead.distributed.sight import sight
from polyhead.distributed.zigzag import Zigzag
from polyhead.shape import Shape
from polyhead.trace import trace


@given(st.integers(0, 300), st.integers(1, 70))
def test_the_zigzag_covers_the_sequence_evenly(length, ranks):
    layout = Zigzag(length, ranks)
    assert [at for _, chunk in layout.in_order() for at in chunk] == list(range(length))
    held = [layout.held(rank) for rank in range(ranks)]
    assert max(held) - min(held) <= 1 and Zigzag.of("x", held) == layout


def some_masks(length, n):
    ids = torch.arange(length) // n
    return [
        masks.causal(),
        masks.causal() & masks.window(n),
        masks.window(n) | masks.global_tokens(ids == 1),
        masks.dilated(3, n) & masks.padding([length, length // 2]),
        ~masks.documents(ids),
        masks.prefix([n, 0]),
        masks.blocks(torch.rand(2, length, length) < 0.2, n),
        masks.Mask(lambda s: ids[(s.position + s.h) % length] > ids[s.k]),
    ]


@settings(max_examples=60)
@given(st.integers(1, 400), st.integers(1, 9), st.integers(1, 60), st.integers(0, 7))
def test_every_visible_score_is_in_one_block_whose_keys_arrive(length, ranks, n, which):
    shape, layout, mask = Shape(2, 2, length, length), Zigzag(length, ranks), some_masks(length, n)[which]
    visible = mask(*grid(*shape)).expand(shape)
    program = trace(torch.empty(2, 2, 1, 1), shape, mask, None, None, None, 0.0, None)
    chunks = [x for rank in range(ranks) for x in layout.chunks(rank)]
    seen = [sight(program, shape, layout.chunks(rank), chunks) for rank in range(ranks)]
    plans = [
        schedule(rank, layout.chunks(rank), layout, seen[rank], list(map(wishes, seen)))
        for rank in range(ranks)
    ]

    visits = torch.zeros(length, length)
    for rank, plan in enumerate(plans):
        work = [(plan.keys, plan.own)]
        for at, step in enumerate(plan.steps):
            sender = plans[step.source].steps[at]
            message = [
                chunk[part] for chunk, part in zip(layout.chunks(step.source), sender.sent, strict=True)
            ]
            assert sender.target == rank and list(map(len, message)) == step.received
            work.append((message, step.blocks))
        for held, blocks in work:
            for block in blocks:
                rows = plan.queries[block.chunk]
                place = ..., slice(rows.start, rows.stop), slice(block.keys.start, block.keys.stop)
                assert held[block.piece][block.held] == block.keys
                assert not block.full or visible[place].all()
                visits[place] += 1
    assert visits.max() <= 1 and (visits.expand(shape)[visible] == 1).all()


def test_merging_empty_and_far_apart_results():
    def part(values, peaks, totals):
        return Partial.of(torch.tensor(values).view(-1, 1), torch.tensor(peaks), torch.tensor(totals))

    least, most = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max
    first = [0.0, 0.0, 2.0, 2.0, 2.0], [0.0, 0.0, least, least, 0.0], [0.0, 0.0, 1.0, 3.0, 1.0]
    second = [0.0, 6.0, 6.0, 6.0, 6.0], [0.0, least, most, least, math.log(3)], [0.0, 2.0, 1.0, 1.0, 1.0]
    stacked = Partial(*map(torch.stack, zip(part(*first), part(*second), strict=True)))
    for merged in (part(*first).merge_(part(*second)), part(*second).merge_(part(*first)), stacked.merged()):
        torch.testing.assert_close(merged.out.view(-1), torch.tensor([0.0, 6.0, 6.0, 3.0, 5.0]))
        torch.testing.assert_close(merged.lse, torch.tensor([-math.inf, least, most, least, math.log(4)]))
