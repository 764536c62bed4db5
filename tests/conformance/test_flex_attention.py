"""Functions in the styles that people write for FlexAttention fuse, and mean what they mean there."""

import pytest
import torch
import torch.nn.functional as F
from checks import check, inputs, large, randn
from torch.nn.attention.flex_attention import and_masks, create_mask, noop_mask, or_masks

BATCH, HEADS, LENGTH = 2, 3, 77


def causal(b, h, i, j):
    return i >= j


def combinators(device):
    return or_masks(and_masks(causal, noop_mask, lambda b, h, i, j: i - j < 9), lambda b, h, i, j: j < 2)


def nothing_hidden(device):
    return noop_mask


def accumulated(device):
    def mask(b, h, i, j):
        seen = i >= j
        seen &= j > 3
        seen |= j == 70
        return seen

    return mask


def rule_within_documents(device):
    starts = torch.tensor([0, 13, 14, 50], dtype=torch.int32, device=device)
    document = torch.bucketize(torch.arange(LENGTH, device=device), starts, right=True) - 1

    def mask(b, h, i, j):
        return (document[i] == document[j]) & (i - starts[document[i]] >= 2 * (j - starts[document[j]]))

    return mask


def spans_of_text_by_image(device):
    spans = torch.tensor([[0, 30], [11, 30], [30, 70]], device=device)

    def mask(b, h, i, j):
        start, stop = spans[j // 26]
        return (start <= i) & (i < spans[j // 26][1]) & (stop > 0)

    return mask


def z_order_neighbours(device):
    def coordinate(code):
        return sum(((code >> (2 * bit)) & 1) << bit for bit in range(4))

    def near(i, j):
        return (coordinate(i).clamp(min=1, max=6) - coordinate(j)).abs() <= 1

    return lambda b, h, i, j: near(i, j) & near(i >> 1, j >> 1)


def chosen_blocks(device):
    chosen = torch.randint(10, (BATCH, HEADS, 10, 3)).to(device)
    return lambda b, h, i, j: (chosen[b, h, i // 8] == (j // 8).unsqueeze(-1)).any(dim=-1)


def listed_keys(device):
    listed = torch.tensor([3, 5, 76], device=device)
    return lambda b, h, i, j: torch.any(j[..., None] == listed) | torch.stack([i > 5, i < j, j < 9]).all()


def page_table(device):
    logical = torch.randperm(20).view(2, 10).to(device) - 5

    def mask(b, h, i, j):
        page = logical[b, torch.div(j, 8, rounding_mode="floor")]
        return torch.where(page >= 0, causal(b, h, i, page * 8 + j % 8), False)

    return mask


def block_diffusion(device):
    def mask(b, h, i, j):
        clean_i, clean_j = i >= 40, j >= 40
        block_i, block_j = torch.where(clean_i == 1, i - 40, i) // 4, (j - 40 * clean_j) // 4
        return ((block_i == block_j) & (clean_i == clean_j)) | ((block_i > block_j) & (clean_j == 1))

    return mask


@pytest.mark.parametrize(
    "make",
    [
        *(combinators, nothing_hidden, rule_within_documents, chosen_blocks, page_table),
        *map(large, [accumulated, spans_of_text_by_image, z_order_neighbours, listed_keys]),
        large(block_diffusion),
    ],
)
def test_masks(backend, make):
    mask = make(backend)
    seen = create_mask(mask, BATCH, HEADS, LENGTH, LENGTH, device=backend)
    check(*inputs(backend, queries=LENGTH, keys=LENGTH), mask=mask, seen=seen, gradients=False)


def _bucket(distance):
    with torch.no_grad():
        return torch.where(distance < 4, distance, (distance.clamp(min=1).float().sqrt() + 2.25).long())


# A function, the same for broadcast tensors where that differs, and the shape of the table that it learns.
SCORES = {
    "alibi": (lambda s, b, h, i, j, t: s + (j - i) * torch.exp2(-((h + 1) * 8.0 / HEADS)) * t, None, ()),
    "alibi_by_power": (lambda s, b, h, i, j, t: s - 2 ** (-8 * (h + 1) / 3) * (i - j).abs() * t, None, ()),
    "masking": (lambda s, b, h, i, j, t: torch.where(i >= j, s * t, -float("inf")), None, ()),
    "masking_by_finfo": (
        lambda s, b, h, i, j, t: (s * t).masked_fill(i < j, torch.finfo(s.dtype).min),
        None,
        (),
    ),
    "activation": (lambda s, b, h, i, j, t: torch.log(F.gelu(s * t) + 1.0), None, ()),
    "moved_table": (lambda s, b, h, i, j, t: s + t.to(s)[h].to(s.device) * j / 64, None, (HEADS,)),
    "chained_indices": (
        lambda s, b, h, i, j, t: s + t[b][h][i][j],
        lambda s, b, h, i, j, t: s + t,
        (BATCH, HEADS, 19, 37),
    ),
    "slices": (
        lambda s, b, h, i, j, t: s + t[h, 2:][j] * t[..., i][0] + t[:, None].take(j),
        lambda s, b, h, i, j, t: s + t[h, j + 2] * t[0, i] + t[0, j],
        (HEADS, 41),
    ),
    "embedding": (
        lambda s, b, h, i, j, t: s + F.embedding(_bucket((i - j).abs()), t)[h],
        lambda s, b, h, i, j, t: s + t[_bucket((i - j).abs()), h],
        (11, HEADS),
    ),
    "column": (
        lambda s, b, h, i, j, t: s + t[j].squeeze(-1) + t[i],
        lambda s, b, h, i, j, t: s + t[j, 0] + t[i, 0],
        (37, 1),
    ),
    "dot_of_rows": (
        lambda s, b, h, i, j, t: s + torch.dot(t[h, i], t[0, j]) + t[1, i] @ t[1, j],
        lambda s, b, h, i, j, t: s + (t[h, i] * t[0, j] + t[1, i] * t[1, j]).sum(dim=-1),
        (HEADS, 37, 2),
    ),
    "waves": (
        lambda s, b, h, i, j, t: s + torch.cos((i - j) * t / 8).mean() + (-t[:2] * s).sum() / 4,
        lambda s, b, h, i, j, t: s + torch.cos((i - j)[..., None] * t / 8).mean(-1) - t[:2].sum() * s / 4,
        (3,),
    ),
}


@pytest.mark.parametrize("name", [x if x in ("masking", "embedding") else large(x) for x in SCORES])
def test_scores(backend, name):
    score_mod, true_score, shape = SCORES[name]
    q, k, v = inputs(backend)
    check(q, k, v, score_mod=score_mod, true_score=true_score, captured=[randn(*shape, like=q) / 2])
