"""What only a real card can show."""

import pytest
import torch
from checks import inputs, results

import polyhead as ph
from polyhead import cuda

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]
both_kernels = pytest.mark.parametrize("queries", [4, 1500])


def problem(queries):
    """Inputs, and a function of them with a mask that is planned and a table that is learned."""
    tensors = inputs("cuda", torch.bfloat16, heads=8, kv_heads=2, queries=queries, keys=1500, dim=64)
    mask = ph.masks.causal() & ph.masks.documents(torch.arange(1500, device="cuda") // 400)

    def attend(q, k, v, table):
        return ph.attention(q, k, v, mask=mask, score_mod=lambda s, b, h, i, j: s + table[(i - j) % 16])

    return [*tensors, torch.randn(16, device="cuda")], attend


@both_kernels
def test_neither_pass_waits_for_the_card(queries):
    tensors, attend = problem(queries)
    expected = results(attend, tensors, tensors[:1])[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = results(attend, tensors, tensors[:1])[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got[0], expected[0])


@both_kernels
def test_a_captured_graph_follows_its_inputs(queries):
    tensors, attend = problem(queries)
    attend(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*tensors)
    for _ in range(2):
        for x in tensors:
            x.normal_()
        graph.replay()
        assert torch.equal(out, attend(*tensors))


def test_deterministic_gradients_have_the_same_bits(deterministic):
    tensors, attend = problem(1500)
    first = results(attend, tensors, tensors[:1])[1]
    for _ in range(10):
        assert all(map(torch.equal, first, results(attend, tensors, tensors[:1])[1]))


def test_an_index_out_of_range_is_reported_and_leaves_the_card_usable():
    q, k, v = inputs("cuda")
    table = torch.zeros(5, device="cuda")
    with pytest.raises(IndexError):
        ph.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[j])
        cuda.synchronize()
    assert ph.attention(q, k, v).isfinite().all()
    cuda.synchronize()
