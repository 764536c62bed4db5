"""Rotary and sinusoidal positions against their definitions, and against transformers."""

import math

import pytest
import torch
from checks import compare, every_dtype, inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import turned
from truth import assert_accurate

from polyhead.nn import RotaryEmbedding, sinusoidal_positions


@settings(max_examples=30)
@given(st.integers(1, 8), st.booleans(), st.sampled_from([100, 5e5]), st.sampled_from([(5,), (1, 5), (2, 5)]))
def test_rotary_is_a_rotation_of_each_pair(pairs, interleaved, base, shape):
    torch.manual_seed(0)
    rotary, positions = (
        RotaryEmbedding(2 * pairs, base, interleaved=interleaved),
        torch.randint(-9, 999, shape),
    )
    compare(
        lambda q, k: rotary(q, k, positions),
        lambda *heads: [turned(x, positions, 2 * pairs, base, interleaved) for x in heads],
        *inputs(heads=6, kv_heads=3, queries=5, keys=5)[:2],
    )


@every_dtype
def test_rotary_is_right_at_long_positions_in_any_dtype(dtype):
    q, k, _ = inputs(dtype=dtype, queries=4, keys=4)
    positions = torch.tensor([257, 100_003, 2**24 + 1, 50_000_017])
    got = RotaryEmbedding(16).to(dtype)(q, k, positions)[0]
    assert got.dtype == dtype
    assert_accurate(got, turned(q.double(), positions, 16), turned(q, positions, 16))


def llama(q, k, positions):
    from transformers.models.llama import modeling_llama as model

    config = model.LlamaConfig(head_dim=16, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    return model.apply_rotary_pos_emb(q, k, *model.LlamaRotaryEmbedding(config)(q, positions))


def neox(q, k, positions):
    from transformers.models.gpt_neox import modeling_gpt_neox as model

    config = model.GPTNeoXConfig(hidden_size=48, num_attention_heads=3)  # It turns a quarter of each head.
    return model.apply_rotary_pos_emb(q, k, *model.GPTNeoXRotaryEmbedding(config)(q, positions))


def gptj(q, k, positions):
    from transformers.models.gptj import modeling_gptj as model

    sin, cos = model.create_sinusoidal_positions(64, 8)[positions].to(q.dtype).chunk(2, dim=-1)
    parts = [model.apply_rotary_pos_emb(x.transpose(1, 2)[..., :8], sin, cos).transpose(1, 2) for x in (q, k)]
    return [torch.cat([part, x[..., 8:]], dim=-1) for part, x in zip(parts, (q, k), strict=True)]


@pytest.mark.parametrize(
    ("theirs", "options"),
    [(llama, {"dim": 16, "base": 5e5}), (neox, {"dim": 4}), (gptj, {"dim": 8, "interleaved": True})],
    ids=["llama", "neox", "gptj"],
)
def test_rotary_matches_transformers(theirs, options):
    """In float16, beside which their float32 angles are exact."""
    pytest.importorskip("transformers")
    heads, positions = inputs(dtype=torch.float16, queries=7, keys=7)[:2], torch.randint(64, (2, 7))
    rotary = RotaryEmbedding(**options)
    compare(lambda q, k: rotary(q, k, positions), lambda q, k: theirs(q, k, positions), *heads)


def test_rotary_frequencies_can_be_overridden():
    class Stretched(RotaryEmbedding):
        def frequencies(self, device):
            return super().frequencies(device) / 4

    compare(
        Stretched(16),
        lambda *heads: [turned(x, torch.arange(5) / 4, 16) for x in heads],
        *inputs(queries=5, keys=5)[:2],
    )


@every_dtype
def test_sinusoids_are_those_of_the_paper(dtype):
    positions = torch.tensor([[0, 1, 2], [999, 65_537, 3_000_001]])
    waves = [(math.sin, math.cos)[i % 2] for i in range(10)]
    rows = [
        [wave(n / 10_000 ** (i // 2 * 2 / 10)) for i, wave in enumerate(waves)]
        for n in positions.flatten().tolist()
    ]
    exact = torch.tensor(rows, dtype=torch.float64).view(2, 3, 10)
    got = sinusoidal_positions(positions, 10, dtype=dtype)
    assert got.dtype == dtype and torch.equal(sinusoidal_positions(3, 10, dtype=dtype), got[0])
    assert_accurate(got, exact, exact.to(dtype))


X = torch.zeros(2, 3, 5, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RotaryEmbedding(7), ValueError, "dim is 7, expected an even"),
        (lambda: RotaryEmbedding(8, base=0), ValueError, "base is 0"),
        (lambda: RotaryEmbedding(10)(X, X), ValueError, "head size 8, expected at least the 10"),
        (lambda: RotaryEmbedding(8)(X, X[:, :, :1]), ValueError, "k has shape.*length=5"),
        (lambda: RotaryEmbedding(8)(X, X, torch.arange(1)), ValueError, r"positions has shape \(1,\)"),
        (lambda: RotaryEmbedding(8)(X, X, torch.arange(5).bfloat16()), TypeError, "positions has dtype"),
        (lambda: sinusoidal_positions(-1, 8), ValueError, "positions is -1"),
        (lambda: sinusoidal_positions(5, 8, dtype=torch.int64), TypeError, "expected a float"),
    ],
)
def test_bad_positions(call, error, message):
    with pytest.raises(error, match=message):
        call()
