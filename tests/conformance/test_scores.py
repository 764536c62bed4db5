"""Each built-in score function against its definition elsewhere."""

import pytest
import torch
from checks import both_layouts, both_passes, check, compare, indices, inputs, large, name_of, randn
from truth import formula

import polyhead as ph
from polyhead import scores


def distances(q, k):
    """Key minus query position, as (queries, keys)."""
    _, _, i, j = indices(q, k, k.shape[2] - q.shape[2])
    return (j - i)[0, 0]


@both_passes
@pytest.mark.parametrize("heads", [6, large(1), large(8), large(13)])
def test_alibi_has_the_slopes_of_bloom(backend, heads, gradients):
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    slopes = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1].to(backend)
    q, k, v = inputs(backend, batch=1, heads=heads)
    far = distances(q, k).abs()

    def true_score(score, b, h, i, j):
        return score - slopes[h] * far[i, j]

    check(q, k, v, score_mod=scores.alibi(), true_score=true_score, gradients=gradients)


@both_layouts
def test_alibi_learns_its_slopes(backend, sizes):
    q, k, v = inputs(backend, **sizes)
    compare(
        lambda q, k, v, slopes: ph.attention_with_lse(q, k, v, score_mod=scores.alibi(slopes)),
        lambda q, k, v, slopes: formula(q, k, v, bias=-slopes[:, None, None] * distances(q, k).abs()),
        *(q, k, v, randn(q.shape[1], like=q).abs() / 8),
    )


@both_passes
@both_layouts
@pytest.mark.parametrize(
    ("cap", "dtype"),
    [(2, torch.float32), large(50.0, torch.float32), large(1e4, torch.float32), large(30.0, torch.bfloat16)],
    ids=name_of,
)
def test_softcap(backend, cap, dtype, sizes, gradients):
    def true_score(score, *_):
        return torch.tanh(score / cap) * cap

    q, k, v = inputs(backend, dtype, **sizes)
    check(q * 3, k, v, score_mod=scores.softcap(cap), true_score=true_score, gradients=gradients)


@both_layouts
@pytest.mark.parametrize(
    ("bidirectional", "buckets", "longest"),
    [(True, 32, 128), large(False, 32, 128), large(True, 14, 23), large(False, 7, 300)],
)
def test_relative_bias_has_the_buckets_of_t5(backend, bidirectional, buckets, longest, sizes):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    q, k, v = inputs(backend, **sizes)
    bucket = t5.T5Attention._relative_position_bucket(distances(q, k), bidirectional, buckets, longest)

    def ours(q, k, v, table):
        score_mod = scores.relative_bias(table, bidirectional=bidirectional, max_distance=longest)
        return ph.attention_with_lse(q, k, v, score_mod=score_mod)

    def truth(q, k, v, table):
        return formula(q, k, v, bias=table[bucket].permute(2, 0, 1))

    compare(ours, truth, q, k, v, randn(buckets, q.shape[1], like=q))


@both_layouts
@pytest.mark.parametrize(("left", "scale"), [(None, None), large(9, 0.4), large(0, None)])
def test_relative_keys_are_added_to_the_keys(backend, left, scale, sizes):
    q, k, v = inputs(backend, **sizes)
    before = 5 if left is None else left
    clipped = distances(q, k).clamp(-before, 10 - before) + before

    def ours(q, k, v, embeddings):
        score_mod = scores.relative_keys(q, embeddings, left=left, scale=scale)
        return ph.attention_with_lse(q, k, v, score_mod=score_mod, scale=scale)

    def truth(q, k, v, embeddings):
        logits = torch.einsum("bhid,ijd->bhij", q, embeddings[clipped])
        return formula(q, k, v, bias=logits * (scale or 0.25), scale=scale)

    compare(ours, truth, q, k, v, randn(11, 16, like=q))


@both_passes
def test_chain_runs_from_first_to_last(backend, gradients):
    q, k, v = inputs(backend)
    slopes, far = randn(3, like=q).abs() / 8, distances(q, k).abs()
    chain = scores.chain(scores.alibi(slopes), scores.softcap(2), lambda score, b, h, i, j: score * (i % 3))

    def true_score(score, b, h, i, j):
        return 2 * torch.tanh((score - slopes[h] * far[i, j]) / 2) * (i % 3)

    check(q, k, v, score_mod=chain, true_score=true_score, gradients=gradients)


def test_builtins_follow_q_offset(backend):
    q, k, v = inputs(backend)
    slopes = randn(3, like=q).abs() / 8

    def true_score(score, b, h, i, j):
        return score - slopes[h] * (i - j).abs()

    check(q, k, v, score_mod=scores.alibi(slopes), true_score=true_score, q_offset=[3, -2], gradients=False)


def test_relative_bias_ignores_the_default_dtype():
    table, at = torch.randn(32, 1), (torch.zeros(1), 0, 0, torch.tensor(150), torch.arange(300))
    expected = scores.relative_bias(table)(*at)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(scores.relative_bias(table)(*at), expected)
    finally:
        torch.set_default_dtype(torch.float32)
