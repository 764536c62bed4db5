"""NaN in a token that no query sees reaches no other token and no gradient."""

import math

import pytest
import torch
from layer_checks import randomized
from torch import nn

import polyhead as ph
from polyhead.nn import Attention, MultiheadAttention, RotaryEmbedding, TransformerBlock

LENGTHS = [7, 0, 4]
REAL = torch.arange(7) < torch.tensor(LENGTHS).view(3, 1)
QUERIES = torch.randn(3, 7, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PADDING = ph.masks.padding(LENGTHS)


def own():
    norms = {"q_norm": nn.LayerNorm(4), "k_norm": nn.LayerNorm(4)}
    return Attention(8, 2, 1, rotary=RotaryEmbedding(4), gated=True, **norms)


def cross():
    return Attention(8, 2, context_dim=8, k_norm=nn.LayerNorm(4))


def drop_in(**options):
    return lambda: MultiheadAttention(8, 2, **{"batch_first": True, **options})


def length_first(layer, x):
    x = x.transpose(0, 1)
    return layer(x, x, x, ~REAL)[0].transpose(0, 1)


CASES = {
    "lengths": (own, lambda m, x: m(x, lengths=LENGTHS)),
    "mask": (own, lambda m, x: m(x, mask=PADDING & ph.masks.causal())),
    "context's lengths": (cross, lambda m, x: m(QUERIES, x, lengths=LENGTHS)),
    "context's mask": (cross, lambda m, x: m(QUERIES, x, mask=REAL[:, None, None])),
    "pair": (
        lambda: Attention(8, 2, pair_dim=8),
        lambda m, x: m(QUERIES, pair=x.unsqueeze(1).expand(-1, 7, -1, -1), lengths=LENGTHS),
    ),
    "block": (lambda: TransformerBlock(own()), lambda m, x: m(x, lengths=LENGTHS)),
    "decoder block": (
        lambda: TransformerBlock(own(), cross_attention=cross(), norm_first=False),
        lambda m, x: m(x, x, mask=PADDING, context_lengths=LENGTHS),
    ),
    "drop-in": (drop_in(), lambda m, x: m(x, x, x, ~REAL, need_weights=False)[0]),
    "drop-in, length first": (drop_in(batch_first=False, add_bias_kv=True), length_first),
    "drop-in, shared memory": (drop_in(), lambda m, x: m(QUERIES, x, x, ~REAL)[0]),
    "drop-in, other values": (drop_in(), lambda m, x: m(x, x, 2 * x, ~REAL)[0]),
}


def results(layer, call, x):
    out = call(layer, x.requires_grad_())[REAL]
    return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("name", CASES)
def test_hidden_nan_has_no_effect(name, garbage):
    make, call = CASES[name]
    layer, x = randomized(make().double()), torch.randn(3, 7, 8, dtype=torch.float64)
    spoiled = x.masked_fill(~REAL.unsqueeze(-1), garbage)
    torch.testing.assert_close(results(layer, call, spoiled), results(layer, call, x))


@pytest.mark.parametrize("name", CASES)
def test_nan_that_is_seen_shows(name):
    make, call = CASES[name]
    x = torch.randn(3, 7, 8, dtype=torch.float64)
    x[2, 0, 5] = math.nan
    out = call(make().double(), x)
    assert out[2, :4].isnan().all() and out[0].isfinite().all()


def test_the_kernels_keep_it_out_too():
    make, call = CASES["block"]
    layer, x = make(), torch.randn(3, 7, 8)
    spoiled = x.masked_fill(~REAL.unsqueeze(-1), math.nan)
    torch.testing.assert_close(results(layer, call, spoiled), results(layer, call, x), rtol=0, atol=0)
