"""The two registered functions, called as a model calls them."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from truth import assert_accurate, formula, grid

SIZES = {"batch_size": 2, "q_length": 5, "kv_length": 7, "q_offset": 2}
PADDING = torch.tensor([[False, True, True, True, True, True, True], [True] * 7])


def build(**changes):
    return AttentionMaskInterface()["polyhead"](**{**SIZES, "attention_mask": PADDING, **changes})


def dense():
    return eager_mask(**SIZES, attention_mask=PADDING)


def attend(mask, queries=5, causal_module=False, **options):
    """The output as (batch, heads, queries, dim), and the inputs that gave it."""
    layer = torch.nn.Module().eval()
    layer.is_causal = causal_module
    q, k, v = torch.randn(2, 6, queries, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 8)
    out, _ = AttentionInterface()["polyhead"](layer, q, k, v, mask, **options)
    assert out.is_contiguous()
    return out.transpose(1, 2), (q, k, v)


def check(result, **expected):
    out, inputs = result
    exact = formula(*(x.double() for x in inputs), **expected)[0]
    assert_accurate(out, exact, formula(*inputs, **expected)[0])


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, -2:, :4],
        lambda mask: torch.ones(7) + mask,
        lambda mask: torch.cat(tensors=[mask, mask], dim=-1),
        lambda mask: mask.to(torch.float64),
        lambda mask: mask.contiguous().view(2, 35),
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: torch.from_numpy(mask.numpy()),
        copy.deepcopy,
    ],
)
def test_mask_reads_as_the_eager_one(use):
    assert torch.equal(use(build()), use(dense()))


def test_passing_the_mask_on_builds_nothing():
    mask = build().contiguous().to("cpu", torch.float32).detach()
    assert (mask.shape, mask.ndim, mask.dtype) == ((2, 1, 5, 7), 4, torch.float32)
    check(attend(mask), seen=dense() == 0)
    assert mask.source.built is None


def test_edits_to_the_mask_count():
    mask, expected = build(), dense()
    for x in (mask, expected):
        x[..., 3] = -torch.inf
        x[1].add_(torch.arange(7))
    check(attend(mask), bias=expected)


def test_offset_is_read_when_the_mask_is_built():
    offset = torch.tensor(2)
    mask = build(q_offset=offset)
    offset += 5
    check(attend(mask), seen=dense() == 0)
    assert torch.equal(mask, dense())


def test_mask_of_another_length_raises():
    with pytest.raises(ValueError, match="broadcasts"):
        attend(build(), queries=4)


@pytest.mark.parametrize("mask", [build, dense])
def test_cap_then_bias_then_mask(mask):
    bias, sinks = torch.randn(1, 6, 5, 7), torch.randn(6)
    check(
        attend(
            mask(), scaling=0.9, softcap=1.5, position_bias=bias, s_aux=sinks, dropout=0.5, use_cache=True
        ),
        scale=0.9,
        score_mod=lambda score, *_: 1.5 * torch.tanh(score / 1.5),
        bias=bias,
        sinks=sinks,
        seen=dense() == 0,
    )


def test_flags_decide_without_a_mask():
    _, _, i, j = grid(1, 1, 7, 7)
    check(attend(None, 7))
    check(attend(None, 7, causal_module=True), seen=j <= i)
    check(attend(None, 7, causal_module=True, is_causal=False))
    check(attend(None, 7, is_causal=True, sliding_window=3), seen=(j <= i) & (j > i - 3))
    check(attend(None, 7, sliding_window=3), seen=(i - j).abs() < 3)
    check(attend(None, 1, is_causal=True, sliding_window=3), seen=j >= 4)


def test_cumulative_lengths_run_through_the_batch():
    ends, ids = torch.tensor([0, 3, 7, 9, 14]), torch.tensor([[0, 0, 0, 1, 1, 1, 1], [2, 2, 3, 3, 3, 3, 3]])
    seen = ids[:, None, :, None] == ids[:, None, None, :]
    check(attend(None, 7, cu_seq_lens_q=ends, cu_seq_lens_k=ends), seen=seen)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"is_causal": True}, ValueError, "positions"),
        ({"mask": torch.ones(2, 1, 5, 7, dtype=torch.long)}, TypeError, "int64"),
        ({"mask": {}}, TypeError, "dict"),
        ({"cu_seq_lens_q": torch.tensor([0, 10])}, ValueError, "both"),
        (
            {"queries": 7, "cu_seq_lens_q": torch.tensor([0, 7]), "cu_seq_lens_k": torch.tensor([0, 7])},
            ValueError,
            "14 tokens",
        ),
        *(
            ({name: torch.zeros(2, 5, 3)}, NotImplementedError, name)
            for name in ("indices", "block_indices", "sinks", "head_mask", "read_index", "block_table")
        ),
    ],
)
def test_what_cannot_be_honoured_raises(options, error, words):
    with pytest.raises(error, match=words):
        attend(**{"mask": None, **options})


def test_missing_extra_is_named():
    code = "import sys; sys.modules['transformers'] = None; import polyhead; polyhead.hf.register()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[transformers]"' in result.stderr.splitlines()[-1]
