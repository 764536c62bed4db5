"""Which calls go to PyTorch's kernels, and that their results and ours can follow each other.

Without a card, the CPU's flash kernel stands in for them, after their own meta kernels have taken the
arguments and given the shapes.
"""

import math
from types import SimpleNamespace

import pytest
import torch
from checks import compare, indices, inputs
from truth import formula

import polyhead as ph
from polyhead.cuda import handover

aten = torch.ops.aten


def on_meta(operator, *args, **options):
    return operator(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args), **options)


def stand_ins(kernel):
    name = f"_scaled_dot_product_{kernel}_attention"

    def forward(q, k, v, *rest, scale):
        shapes = on_meta(getattr(aten, name), q, k, v, *rest, scale=scale)
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, rest[-1], scale=scale)
        return out, lse.reshape(shapes[1].shape)

    def backward(*args, scale):
        on_meta(getattr(aten, f"{name}_backward"), *args, scale=scale)
        causal = next(x for x in args if isinstance(x, bool))
        lse = args[5].reshape(args[0].shape[:3])
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *args[:5], lse, 0.0, causal, scale=scale
        )

    return SimpleNamespace(**{name: forward, f"{name}_backward": backward})


@pytest.fixture(params=["cudnn", "flash"])
def kernel(request, backend, monkeypatch):
    if backend.type == "cpu":
        monkeypatch.setattr(handover, "_aten", stand_ins(request.param))
    monkeypatch.setattr(handover, "available", lambda *args: request.param)
    return request.param


@pytest.mark.parametrize("causal", [False, True], ids=["dense", "causal"])
@pytest.mark.parametrize("with_lse", [False, True], ids=["their backward", "our backward"])
def test_both_passes(backend, kernel, launches, causal, with_lse):
    tensors = inputs(backend, torch.bfloat16, batch=1, heads=2, kv_heads=1, queries=130, keys=130, dim=64)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) if causal else x for x in tensors)
    _, _, i, j = indices(q, k)
    mask, seen = (ph.masks.causal(), j <= i) if causal else (None, None)
    count = 2 if with_lse else 1
    compare(
        lambda *x: ph.attention_with_lse(*x, mask=mask)[:count],
        lambda *x: formula(*x, seen=seen)[:count],
        q,
        k,
        v,
    )
    assert [name for name, *_ in launches if name in ("prefill", "backward")] == ["backward"] * with_lse
    assert ph.explain(q, k, v, mask=mask).backend == kernel


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dtype": torch.float32}, {}),
        ({"queries": 16}, {}),
        ({"v_dim": 32}, {}),
        ({"dim": 20}, {}),
        ({"keys": 200}, {"mask": ph.masks.causal()}),
        ({"keys": 200}, {"mask": ph.masks.causal(), "q_offset": 0}),  # No query sees the last keys.
        ({}, {"mask": ph.masks.causal(), "q_offset": -1}),  # The first query sees no key.
        ({}, {"mask": ph.masks.causal() & ph.masks.window(9)}),
        ({}, {"mask": ph.masks.causal(), "dropout": 0.1}),
        ({}, {"score_mod": ph.scores.softcap(math.e)}),
        ({}, {"scale": -1.0}),
    ],
)
def test_calls_that_stay_with_us(backend, kernel, sizes, options):
    tensors = inputs(backend, **{"dtype": torch.float16, "queries": 128, "keys": 128} | sizes)
    assert ph.explain(*tensors, **options).backend == "cuda"


def test_deterministic_gradients_are_ours(deterministic):
    assert not handover.takes_backward(None)
