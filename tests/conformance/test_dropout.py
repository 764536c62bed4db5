"""Dropout: its statistics, its seeding, and that both passes drop the same weights."""

import math

import pytest
import torch
from checks import both_layouts, check, compare, indices, inputs, large, name_of, randn
from torch.utils.checkpoint import checkpoint
from truth import assert_accurate, formula

import polyhead as ph


def kept(q, k, probability, seed):
    """Which weights stay, read off calls whose values are columns of the identity."""
    parts = []
    for v in torch.eye(k.shape[2]).to(q).split(128, dim=1):
        torch.manual_seed(seed)
        v = torch.nn.functional.pad(v, (0, 128 - v.shape[1])).expand(*k.shape[:2], -1, -1)
        parts.append(ph.attention(q * 0, k, v, dropout=probability) > 0)
    return torch.cat(parts, dim=-1)[..., : k.shape[2]]


def assert_frequency(events, probability):
    """Within five standard deviations: by chance, one such check in two million fails."""
    deviation = math.sqrt(probability * (1 - probability) / events.numel())
    assert abs(events.double().mean() - probability) < 5 * deviation


@pytest.mark.parametrize("probability", [0.1, large(0.5), large(0.97), large(0.002)])
def test_draws_are_independent_and_have_the_right_rate(backend, probability):
    q, k, _ = inputs(backend, heads=4, kv_heads=2, queries=128, keys=128)
    stays, agree = kept(q, k, probability, seed=1), probability**2 + (1 - probability) ** 2
    assert_frequency(stays, 1 - probability)
    for dim in range(4):
        first, second = stays.unflatten(dim, (-1, 2)).unbind(dim + 1)
        assert_frequency(first == second, agree)
        assert_frequency(torch.eq(*stays.chunk(2, dim)), agree)
    assert_frequency(stays[..., 64:, :64] == stays[..., :64, 64:].mT, agree)
    assert_frequency(stays == kept(q, k, probability, seed=2), agree)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, large(torch.bfloat16)], ids=name_of)
def test_both_passes_drop_the_same_weights(backend, dtype, sizes):
    q, k, v = inputs(backend, dtype, **sizes)
    _, _, i, j = indices(q, k, k.shape[2] - q.shape[2])
    factor = kept(q.float(), k.float(), 0.25, seed=7).double() / 0.75

    def ours(q, k, v, bias, sinks):
        torch.manual_seed(7)
        return ph.attention_with_lse(q, k, v, mask=ph.masks.causal(), bias=bias, sinks=sinks, dropout=0.25)

    def truth(q, k, v, bias, sinks):
        return formula(q, k, v, seen=j <= i, bias=bias, sinks=sinks, kept=factor)

    compare(ours, truth, q, k, v, randn(q.shape[2], k.shape[2], like=q), randn(q.shape[1], like=q))


def test_the_seed_decides(backend):
    q, k, v = inputs(backend)

    def two_calls(seed):
        torch.manual_seed(seed)
        return [ph.attention(q, k, v, dropout=0.5) for _ in range(2)]

    first, again, other = two_calls(3), two_calls(3), two_calls(4)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], other[0])


def test_dropout_of_one_keeps_nothing(backend):
    check(*inputs(backend), dropout=1.0, kept=torch.zeros((), device=backend))


def test_dropout_of_zero_draws_nothing(backend):
    q, k, v = inputs(backend)
    state = (torch.cuda if backend.type == "cuda" else torch).get_rng_state
    before = state()
    ph.attention(q, k, v, dropout=0.0)
    assert torch.equal(state(), before)


@pytest.mark.parametrize("reentrant", [False, large(True)])
def test_checkpointing_drops_the_same_weights(backend, reentrant):
    tensors = inputs(backend)

    def block(q, k, v):
        return ph.attention(ph.attention(q, k, v, dropout=0.3), k, v, dropout=0.3)

    def gradients(function):
        torch.manual_seed(5)
        leaves = [x.clone().requires_grad_() for x in tensors]
        function(*leaves).square().sum().backward()
        return [x.grad for x in leaves]

    again = gradients(lambda *x: checkpoint(block, *x, use_reentrant=reentrant))
    for got, expected in zip(again, gradients(block), strict=True):
        assert_accurate(got, expected.double(), expected, gradient=True)
