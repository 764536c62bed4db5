"""Each built-in mask against a definition written from its description, one query at a time."""

import pytest
import torch
from checks import both_passes, check, indices, inputs, large, name_of

from polyhead import masks

BATCH, HEADS = 2, 3


def spans(*sizes):
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


# Each case takes the number of keys and the device. It gives a mask, and a function from a batch row, a
# head and a query's position to the keys that it sees.


def causal(n, device):
    return masks.causal(), lambda b, h, i: range(i + 1)


def window(n, device):
    return masks.window(11), lambda b, h, i: range(i - 10, i + 11)


def causal_window(n, device):
    return masks.causal() & masks.window(n // 2), lambda b, h, i: range(i + 1 - n // 2, i + 1)


def dilated(n, device):
    return masks.dilated(5, 3), lambda b, h, i: range(i - 12, i + 13, 3)


def padding(n, device):
    lengths = [n - 3, 17]
    return masks.padding(lengths), lambda b, h, i: range(lengths[b])


def padding_anywhere(n, device):
    real = torch.rand(BATCH, n) > 0.3
    real[0, : n // 2] = False
    return masks.padding(real.to(device)), lambda b, h, i: real[b].nonzero()[:, 0]


def prefix(n, device):
    return masks.prefix(n - 7), lambda b, h, i: range(max(n - 7, i + 1))


def prefix_by_row(n, device):
    sizes = [0, n - 2]
    return masks.prefix(torch.tensor(sizes, device=device)), lambda b, h, i: range(max(sizes[b], i + 1))


def documents(n, device):
    ids = torch.stack([spans(5, n - 29, 1, 23), spans(n - 2, 2)]).int()
    return masks.documents(ids.to(device)), lambda b, h, i: (ids[b] == ids[b, i]).nonzero()[:, 0]


def interleaved_documents(n, device):
    ids = torch.randint(-2, 2, (n,)) * 2**40
    return masks.documents(ids.to(device)), lambda b, h, i: (ids == ids[i]).nonzero()[:, 0]


def documents_from_lengths(n, device):
    ends = [0, 5, 5, n - 13, n - 2]  # With an empty document, and two tokens left over.
    mask = masks.documents(cu_seqlens=torch.tensor(ends, dtype=torch.int32, device=device)) & masks.causal()
    return mask, lambda b, h, i: range(max(end for end in ends if end <= i), i + 1)


def longformer(n, device):
    mask = masks.window(4) | masks.global_tokens(3)
    return mask, lambda b, h, i: range(n) if i < 3 else [0, 1, 2, *range(i - 3, i + 4)]


def marked_tokens(n, device):
    chosen = [[7, n - 1], [n // 2]]
    marked = torch.zeros(BATCH, n, dtype=torch.bool)
    for row, at in zip(marked, chosen, strict=True):
        row[at] = True
    return masks.global_tokens(marked.to(device)), lambda b, h, i: range(n) if i in chosen[b] else chosen[b]


def _blocks(n, device, size, *heads):
    layout = torch.rand(*heads, -(-n // size), -(-n // size)) > 0.5
    dense = layout.repeat_interleave(size, -1).repeat_interleave(size, -2).expand(HEADS, -1, -1)
    return masks.blocks(layout.to(device), size), lambda b, h, i: dense[h, i].nonzero()[:, 0]


def small_blocks(n, device):
    return _blocks(n, device, 7)


def large_blocks_by_head(n, device):
    return _blocks(n, device, 256 if n > 512 else 64, HEADS)


def neighborhood(n, device):
    def nearest(centre, count, extent):
        return sorted(range(extent), key=lambda x: (abs(x - centre), x))[:count]

    def sees(b, h, i):
        return [y * 11 + x for y in nearest(i // 11, 5, n // 11) for x in nearest(i % 11, 4, 11)]

    return masks.neighborhood((n // 11, 11), (5, 4)), sees


def combined(n, device):
    mask = ~masks.window(3) & masks.causal() | (lambda b, h, i, j: j == n - 1 - h)
    return mask, lambda b, h, i: [*range(i - 2), n - 1 - h]


CASES = [
    *(causal_window, dilated, padding, padding_anywhere, prefix_by_row, documents, documents_from_lengths),
    *(longformer, marked_tokens, large_blocks_by_head, neighborhood, combined),
    *(large(case) for case in (causal, window, prefix, interleaved_documents, small_blocks)),
]


def dense(sees, queries, keys):
    seen = torch.zeros(BATCH, HEADS, queries, keys, dtype=torch.bool)
    for b in range(BATCH):
        for h in range(HEADS):
            for row in range(queries):
                at = torch.as_tensor(sees(b, h, row + keys - queries), dtype=torch.int64)
                seen[b, h, row, at[(at >= 0) & (at < keys)]] = True
    return seen


@pytest.mark.parametrize(
    ("lengths", "gradients"),
    [((29, 77), True), large((319, 319), False), large((319, 319), True), large((2, 1133), False)],
    ids=lambda x: {False: "forward", True: "backward"}.get(x, name_of(x)),
)
@pytest.mark.parametrize("case", CASES)
def test_builtin(backend, case, lengths, gradients):
    mask, sees = case(lengths[1], backend)
    q, k, v = inputs(backend, kv_heads=1, queries=lengths[0], keys=lengths[1])
    check(q, k, v, mask=mask, seen=dense(sees, *lengths).to(backend), gradients=gradients)


@both_passes
def test_documents_across_two_sequences(backend, gradients):
    query_ids, ids = spans(31, 0, 17, 11).to(backend), spans(7, 13, 17).to(backend)
    mask, seen = masks.documents(ids, query_ids=query_ids), query_ids[:, None] == ids
    check(*inputs(backend, queries=59), mask=mask, seen=seen, gradients=gradients)


def test_cumulative_lengths_as_a_list(backend):
    q, k, v = inputs(backend, batch=1, queries=37)
    sizes = [5, 19, 13]
    seen = torch.block_diag(*(torch.ones(n, n).tril() for n in sizes)).bool().to(backend)
    check(q, k, v, mask=masks.documents(cu_seqlens=[0, 5, 24, 37]) & masks.causal(), seen=seen)


@pytest.mark.parametrize(
    ("mask", "value"), [(masks.window(2**70), True), (masks.prefix(2**70), True), (masks.padding([0]), False)]
)
def test_extreme_arguments(backend, mask, value):
    check(*inputs(backend), mask=mask, seen=torch.tensor(value, device=backend), gradients=False)


@pytest.mark.parametrize(
    "case", [causal_window, documents_from_lengths, *map(large, [padding, neighborhood])]
)
def test_a_builtin_can_be_called_from_a_function(backend, case):
    mask, sees = case(77, backend)
    q, k, v = inputs(backend, queries=77, keys=77)
    check(q, k, v, mask=lambda *at: mask(*at), seen=dense(sees, 77, 77).to(backend), gradients=False)


@both_passes
@pytest.mark.parametrize("lengths", [(139, 293), large((5, 2053))], ids=name_of)
def test_boolean_tensor_with_empty_full_and_nearly_so_tiles(backend, lengths, gradients):
    q, k, v = inputs(backend, batch=1, heads=2, queries=lengths[0], keys=lengths[1])
    seen = torch.zeros(2, *lengths, dtype=torch.bool, device=backend)
    seen[0, :, :256] = True
    seen[0, -1, 255] = False
    seen[1, -1, -1] = seen[1, 0, 128] = True
    check(q, k, v, mask=seen, gradients=gradients)


def test_one_mask_object_serves_any_shape_and_offset(backend):
    mask = masks.causal() & masks.window(5)
    for queries, keys, offset in [(19, 37, None), (7, 11, 2), (7, 11, [0, 3]), (3, 41, None)]:
        q, k, v = inputs(backend, queries=queries, keys=keys)
        _, _, i, j = indices(q, k, keys - queries if offset is None else offset)
        check(q, k, v, mask=mask, seen=(j <= i) & (j > i - 5), q_offset=offset, gradients=False)


def test_masks_that_differ_a_little_do_not_share_a_trace(backend):
    q, k, v = inputs(backend)
    _, _, i, j = indices(q, k, 18)
    past, table = masks.causal(), torch.rand(19, 37).to(backend) > 0.5
    for n in (3, 5):
        near, is_near, is_past = masks.window(n), (i - j).abs() < n, j <= i
        for mask, seen in [
            (past & near, is_past & is_near),
            (past | near, is_past | is_near),
            (~past & near, ~is_past & is_near),
            (~(past & near), ~(is_past & is_near)),
            (table & near, table & is_near),
            (~table | near, ~table | is_near),
        ]:
            check(q, k, v, mask=mask, seen=seen, gradients=False)
