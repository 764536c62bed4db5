"""Memory is linear in length, forward and backward."""

import itertools

import pytest
import torch
from checks import assert_formula, both_passes, inputs, results

import polyhead as ph
from polyhead import reference


def peak_bytes(function, device):
    """The most that PyTorch's allocator holds during `function`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(
        (x for x in profile.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.large
@both_passes
@pytest.mark.parametrize("case", ["causal", "dropout_and_tables"])
def test_memory_grows_no_faster_than_the_length(backend, monkeypatch, case, gradients):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 2**17)

    def peak(length):
        q, k, v = inputs(backend, batch=1, heads=2, kv_heads=1, queries=length, keys=length)

        def call(q, k, v, table):
            options = {"bias": table, "score_mod": lambda s, b, h, i, j: s + table[i - j], "dropout": 0.1}
            return ph.attention(q, k, v, mask=ph.masks.causal(), **({} if case == "causal" else options))

        tensors = (q, k, v, q.new_zeros(length))
        return peak_bytes(lambda: results(call, tensors, [q] if gradients else None), backend)

    assert peak(2048) <= 4.5 * peak(512)  # Quadratic would be 16.


@pytest.mark.parametrize("backend_name", [pytest.param("cpu", marks=pytest.mark.cpu)])
def test_long_causal_calls_on_the_cpu(backend):
    def causal(q, k, v):
        return ph.attention(q, k, v, mask=ph.masks.causal())

    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=1, queries=65536, keys=65536, dim=64)
    assert peak_bytes(lambda: causal(q, k, v), backend) - q.nbytes < 100e6
    q, k, v = (x[:, :, :32768] for x in (q, k, v))
    # The inputs, the output and a gradient of each make eight tensors, of which four exist already.
    held = 4 * q.nbytes + peak_bytes(lambda: results(causal, (q, k, v), [q]), backend)
    assert held <= 2 * 8 * q.nbytes


def test_an_expanded_float64_bias_is_not_written_out():
    q, k, v = inputs(batch=1, heads=2, queries=1024, keys=1024)
    bias = torch.randn(1024, dtype=torch.float64).expand(1, 2, 1024, 1024)
    assert peak_bytes(lambda: ph.attention(q, k, v, bias=bias), q.device) < 2 * q.nbytes
    assert_formula(ph.attention(q, k, v, bias=bias), q, k, v, bias=bias)
