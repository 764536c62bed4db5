"""`Attention` against the formula, and against AlphaFold's published algorithms."""

import math

import pytest
import torch
from checks import every_dtype
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import assert_like, compare_modules, randomized, turned
from torch import nn
from truth import formula

import polyhead as ph
from polyhead.nn import Attention, RotaryEmbedding


def by_formula(layer, x, context=None, *, positions=None, gates=None, **options):
    """The layer written out, one head's slice of the projections at a time."""
    size, heads, kv_heads = layer.head_dim, layer.heads, layer.kv_heads
    outputs = [layer.qkv(x)] if context is None else [layer.q(x), layer.kv(context)]
    slices = [y[..., at : at + size] for y in outputs for at in range(0, y.shape[-1], size)]
    q, k, v = (torch.stack(s, dim=1) for s in (slices[:heads], slices[heads:-kv_heads], slices[-kv_heads:]))
    if layer.q_norm is not None:
        q, k = layer.q_norm(q), layer.k_norm(k)
    if layer.rotary is not None:
        positions = torch.arange(x.shape[1]) if positions is None else positions
        q, k = (turned(y, positions, layer.rotary.dim) for y in (q, k))
    out = formula(q, k, v, scale=layer.scale, **options)[0].unbind(1)
    if gates is not None:
        out = [y * gates[..., h, None, None] for h, y in enumerate(out)]
    out = torch.cat(out, dim=-1)
    return layer.out(out if layer.gate is None else out * layer.gate(x).sigmoid())


@every_dtype
@pytest.mark.parametrize("backend_name", ["cpu"])
def test_self_attention(backend, dtype):
    layer, x = randomized(Attention(48, 6, 2, dtype=dtype)), torch.randn(3, 37, 48, dtype=dtype)
    compare_modules(layer, Attention.__call__, by_formula, x)


@settings(max_examples=40)
@given(
    kv_heads=st.sampled_from([None, 2, 1]),
    context_dim=st.sampled_from([None, 24, 11]),
    scale=st.sampled_from([None, 0.5]),
    flags=st.sets(st.sampled_from(["bias", "gated", "norms", "rotary", "causal", "lengths"])),
)
def test_any_configuration(kv_heads, context_dim, scale, flags):
    torch.manual_seed(0)
    options = {"bias": "bias" in flags, "gated": "gated" in flags, "context_dim": context_dim, "scale": scale}
    if "norms" in flags:
        options.update(q_norm=nn.RMSNorm(8, 1e-6), k_norm=nn.LayerNorm(8))
    if "rotary" in flags and context_dim is None:
        options.update(rotary=RotaryEmbedding(6))
    layer = randomized(Attention(24, 4, kv_heads, head_dim=8, **options))
    inputs = [torch.randn(3, 5, 24)] + ([] if context_dim is None else [torch.randn(3, 7, context_dim)])

    keys, call = inputs[-1].shape[1], {}
    seen = torch.ones(3, 1, 5, keys, dtype=torch.bool)
    if "causal" in flags:
        call["mask"], seen = ph.masks.causal(), seen.tril()
    if "lengths" in flags:
        call["lengths"] = [keys, 0, 3]
        seen = seen & (torch.arange(keys) < torch.tensor(call["lengths"]).view(3, 1, 1, 1))
    compare_modules(layer, lambda m, *x: m(*x, **call), lambda m, *x: by_formula(m, *x, seen=seen), *inputs)


def test_functions_bias_and_positions_reach_attention():
    layer, positions = randomized(Attention(24, 3, rotary=RotaryEmbedding(8))), torch.randint(99, (2, 7))
    shared = {"score_mod": lambda score, b, h, i, j: score * (h + 1), "positions": positions}
    seen = (torch.arange(7) != 2) & (torch.arange(7) < torch.tensor([7, 4]).view(2, 1, 1, 1))
    compare_modules(
        layer,
        lambda m, x, bias: m(x, mask=lambda b, h, i, j: j != 2, lengths=[7, 4], bias=bias, **shared),
        lambda m, x, bias: by_formula(m, x, seen=seen, bias=bias, **shared),
        torch.randn(2, 7, 24),
        torch.randn(3, 7, 7),
    )


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_head_gates_are_differentiable(shape):
    def gated(layer, x, gates):
        layer.head_gates = gates
        return layer(x)

    layer, inputs = randomized(Attention(32, 4, 2)), (torch.randn(3, 7, 32), torch.randn(shape))
    compare_modules(layer, gated, lambda m, x, gates: by_formula(m, x, gates=gates), *inputs)


def test_head_gates_move_with_the_layer_and_are_saved_only_as_a_parameter():
    layer = Attention(32, 4)
    layer.head_gates = torch.ones(4)
    assert layer.double().head_gates.dtype == torch.float64 and "head_gates" not in layer.state_dict()
    layer.head_gates = nn.Parameter(torch.ones(4))
    assert "head_gates" in layer.state_dict()


def test_dropout_applies_in_training_only():
    layer, x = randomized(Attention(24, 3, dropout=1.0)), torch.randn(2, 7, 24)
    assert torch.equal(layer(x), layer.out.bias.expand_as(x))
    assert_like(layer.eval()(x), layer, by_formula, x)


def gated_attention(layer, m, z, logits, average):
    """What algorithms 7 and 13 in the supplement of Jumper et al. (2021) share, after their layer norms."""
    heads, c = layer.heads, layer.head_dim
    q, k, v = torch.einsum("sid,thcd->tsihc", m, layer.qkv.weight.view(3, heads, c, -1))
    b = torch.einsum("ijd,hd->ijh", z, layer.pair_bias.weight)
    g = torch.sigmoid(m @ layer.gate.weight.T + layer.gate.bias).unflatten(-1, (heads, c))
    a = torch.softmax(torch.einsum(logits, q, k) / math.sqrt(c) + b, dim=2)
    o = g * torch.einsum(average, a, v)
    return o.flatten(2) @ layer.out.weight.T + layer.out.bias


def test_alphafold_row_attention_with_pair_bias():
    layer = randomized(Attention(13, 3, head_dim=8, bias=False, out_bias=True, gated=True, pair_dim=11))
    compare_modules(
        layer,
        lambda layer, m, z: layer(m, pair=z),
        lambda layer, m, z: gated_attention(layer, m, z, "sihc,sjhc->sijh", "sijh,sjhc->sihc"),
        torch.randn(5, 7, 13),
        torch.randn(7, 7, 11),
    )


def test_alphafold_triangle_attention_around_the_starting_node():
    layer = randomized(Attention(11, 3, head_dim=8, bias=False, out_bias=True, gated=True, pair_dim=11))
    compare_modules(
        layer,
        lambda layer, z: layer(z, pair=z),
        lambda layer, z: gated_attention(layer, z, z, "ijhc,ikhc->ijkh", "ijkh,ikhc->ijhc"),
        torch.randn(7, 7, 11),
    )


def test_a_pair_for_each_row_adds_to_the_bias():
    def truth(layer, x, context, pair, bias):
        return by_formula(layer, x, context, bias=bias + layer.pair_bias(pair).permute(0, 3, 1, 2))

    compare_modules(
        randomized(Attention(24, 3, context_dim=13, pair_dim=11)),
        lambda layer, x, context, pair, bias: layer(x, context, pair=pair, bias=bias),
        truth,
        *[torch.randn(shape) for shape in [(2, 5, 24), (2, 7, 13), (2, 5, 7, 11), (5, 7)]],
    )


@pytest.mark.parametrize("shape", [(0, 5, 24), (2, 0, 24)])
def test_empty_input(shape):
    assert Attention(24, 3, 1, rotary=RotaryEmbedding(8))(torch.zeros(shape)).shape == shape


X = torch.zeros(2, 5, 24)


def with_gates(gates):
    layer = Attention(24, 3)
    layer.head_gates = gates
    return layer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Attention(25, 3), ValueError, "dim is 25, expected a multiple of heads = 3"),
        (lambda: Attention(24, 3, 2), ValueError, "kv_heads is 2, expected a divisor"),
        (lambda: Attention(24, 0), ValueError, "heads is 0"),
        (lambda: Attention(513, 1), ValueError, "head_dim is 513"),
        (lambda: Attention(24, 3, dropout=2), ValueError, "dropout is 2"),
        (lambda: Attention(24, 3, q_norm=nn.RMSNorm), TypeError, "q_norm is <class"),
        (lambda: Attention(24, 3, context_dim=24, rotary=RotaryEmbedding(8)), ValueError, "rotary is given"),
        (lambda: Attention(24, 3)(X[0]), ValueError, r"\(5, 24\), expected \(batch, length, dim=24\)"),
        (lambda: Attention(24, 3)(X, X), ValueError, "build with context_dim"),
        (lambda: Attention(24, 3, context_dim=24)(X), TypeError, "context is a NoneType"),
        (lambda: Attention(24, 3, context_dim=7)(X, X), ValueError, "context has shape.*context_dim=7"),
        (lambda: Attention(24, 3)(X, pair=X), ValueError, "without pair_dim"),
        (lambda: Attention(24, 3, pair_dim=7)(X), TypeError, "pair is a NoneType"),
        (lambda: Attention(24, 3, pair_dim=7)(X, pair=torch.zeros(5, 1, 7)), ValueError, "pair has.*keys=5"),
        (
            lambda: Attention(24, 3, pair_dim=5)(X, pair=torch.zeros(5, 5, 5), bias=X > 0),
            TypeError,
            "bias is a",
        ),
        (lambda: Attention(24, 3)(X, positions=torch.arange(5)), ValueError, "without rotary"),
        (lambda: Attention(24, 3)(X, lengths=[5]), ValueError, "lengths has shape.*batch=2"),
        (lambda: Attention(24, 3)(X, lengths=[5, 6]), ValueError, r"lengths is \[5, 6\]"),
        (lambda: Attention(24, 3)(X, cache=[]), TypeError, "cache is a list"),
        (lambda: with_gates(torch.ones(2))(X), ValueError, "head_gates has shape.*heads=3"),
    ],
)
def test_bad_layers_and_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
