"""Lengths, head counts, head sizes and memory layouts."""

import pytest
import torch
from checks import both_passes, check, compare, every_dtype, indices, inputs, large, name_of, randn, results
from truth import assert_accurate, formula

import polyhead as ph


def causal(q, k):
    _, _, i, j = indices(q, k, k.shape[2] - q.shape[2])
    return {"mask": ph.masks.causal(), "seen": j <= i}


@both_passes
@every_dtype
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "causal"])
@pytest.mark.parametrize(
    "lengths",
    [
        (1, 1),
        (67, 131),
        *(large(x) for x in [(2, 3), (17, 5), (64, 128), (131, 67), (197, 197), (256, 256), (101, 769)]),
    ],
    ids=name_of,
)
def test_lengths(backend, lengths, masked, dtype, gradients):
    q, k, v = inputs(backend, dtype, batch=1, heads=2, queries=lengths[0], keys=lengths[1])
    check(q, k, v, gradients=gradients, **(causal(q, k) if masked else {}))


@both_passes
@pytest.mark.parametrize("queries", [large(1), large(5), 23])
@pytest.mark.parametrize("heads", [(6, 2), (5, 1), large((7, 7)), large((34, 2))], ids=name_of)
def test_grouped_heads(backend, heads, queries, gradients):
    q, k, v = inputs(backend, heads=heads[0], kv_heads=heads[1], queries=queries)
    check(q, k, v, gradients=gradients, **causal(q, k))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, large(torch.float16)], ids=name_of)
@pytest.mark.parametrize(
    "sizes",  # Heads, K/V heads, queries, keys.
    [
        (4, 1, 1, 1031),
        (4, 2, 3, 541),
        *(large(x) for x in [(3, 3, 1, 2), (3, 3, 1, 4099), (2, 2, 16, 1031), (2, 2, 17, 1031)]),
        *(large(x) for x in [(8, 1, 2, 2053), (6, 2, 7, 2053), (9, 3, 1, 512)]),
    ],
    ids=name_of,
)
@both_passes
def test_decoding(backend, sizes, dtype, gradients):
    heads, kv_heads, queries, keys = sizes
    q, k, v = inputs(backend, dtype, batch=1, heads=heads, kv_heads=kv_heads, queries=queries, keys=keys)
    check(q, k, v, gradients=gradients, **causal(q, k))


@both_passes
@pytest.mark.parametrize("queries", [large(3), 41])
@pytest.mark.parametrize(
    ("dtype", "dims"),
    [
        (torch.float32, (7, 13)),
        (torch.bfloat16, (7, 13)),
        large(torch.float16, (7, 13)),
        large(torch.float32, (1, 1)),
        large(torch.bfloat16, (1, 1)),
        large(torch.float32, (64, 64)),
        large(torch.bfloat16, (64, 64)),
        large(torch.float16, (80, 80)),
        (torch.bfloat16, (192, 128)),
        large(torch.float32, (509, 131)),
        large(torch.bfloat16, (512, 512)),
    ],
    ids=name_of,
)
def test_head_sizes(backend, dtype, dims, queries, gradients):
    q, k, v = inputs(backend, dtype, batch=1, heads=2, queries=queries, keys=53, dim=dims[0], v_dim=dims[1])
    check(q, k, v, gradients=gradients)


def _inside_nans(x):
    """`x` as an unaligned slice of a larger tensor, so that a read beside it spoils the result."""
    room = x.new_full([size + 3 for size in x.shape], torch.nan)
    return room[1:-2, 1:-2, 1:-2, 1:-2].copy_(x)


LAYOUTS = {
    "tokens_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "batch_last": lambda x: x.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3),
    "transposed": lambda x: x.mT.contiguous().mT,
    "every_other": lambda x: x.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)[:, :, ::2, ::2],
    "inside_nans": _inside_nans,
    "one_batch_row": lambda x: x[:1].expand_as(x),
    "one_head": lambda x: x[:, :1].expand_as(x),
    "one_token": lambda x: x[:, :, :1].expand_as(x),
}


@both_passes
@pytest.mark.parametrize(
    ("dtype", "queries"),
    [(torch.bfloat16, 19), large(torch.float32, 19), large(torch.bfloat16, 2), large(torch.float32, 2)],
    ids=name_of,
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(backend, layout, dtype, queries, gradients):
    tensors = inputs(backend, dtype, heads=4, kv_heads=2, queries=queries, dim=7, v_dim=13)
    q, k, v = (LAYOUTS[layout](x) for x in tensors)
    check(q, k, v, gradients=gradients, **causal(q, k))


@pytest.mark.parametrize(
    "shapes",  # Batch and heads of q, k and v.
    [((1, 4), (3, 2), (3, 2)), ((3, 4), (1, 2), (3, 1)), ((3, 4), (3, 1), (1, 4))],
    ids=["q", "k_batch_v_heads", "k_heads_v_batch"],
)
def test_dimensions_of_one_broadcast(backend, shapes):
    def truth(q, k, v):
        return formula(*(x.expand(3, -1, -1, -1) for x in (q, k, v)))

    like = torch.empty(0, device=backend)
    tensors = (randn(*shape, n, 16, like=like) for shape, n in zip(shapes, (19, 37, 37), strict=True))
    compare(ph.attention_with_lse, truth, *tensors)


@pytest.mark.parametrize("layout", ["tokens_first", "transposed", "inside_nans", "one_token"])
def test_strides_of_the_incoming_gradient(backend, layout):
    q, k, v = inputs(backend)
    grad_out = LAYOUTS[layout](torch.randn_like(q))
    grad_lse = LAYOUTS[layout](torch.randn_like(q))[..., 0]
    got, expected = (
        results(ph.attention_with_lse, (q, k, v), cotangents)[1]
        for cotangents in [(grad_out, grad_lse), (grad_out.contiguous(), grad_lse.contiguous())]
    )
    for x, y in zip(got, expected, strict=True):
        assert_accurate(x, y.double(), y, gradient=True)


@pytest.mark.no_kernel
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "causal"])
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "v_dim"])
def test_empty_tensors(backend, empty, masked):
    q, k, v = inputs(backend, **{empty: 0})
    check(q, k, v, **(causal(q, k) if masked else {}))


@pytest.mark.no_kernel
def test_no_heads(backend):
    assert ph.attention(*inputs(backend, heads=0), mask=ph.masks.causal()).shape == (2, 0, 19, 16)


@pytest.mark.no_kernel
def test_head_size_zero_averages_the_values(backend):
    check(*inputs(backend, dim=0, v_dim=7), scale=1.0)


def _spread(x, dim):
    """`x` with its last entry along `dim` beyond element 2**31. The memory between is never touched."""
    strides = list(x.stride())
    strides[dim] = 2**31 // (x.shape[dim] - 1) + 8
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


@pytest.mark.large
@both_passes
@pytest.mark.parametrize("queries", [3, 19])
@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "heads", "tokens"])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_offsets_beyond_32_bits(backend, name, dim, queries, gradients):
    tensors = dict(zip("qkv", inputs(backend, torch.bfloat16, batch=3, queries=queries, keys=7), strict=True))
    tensors["bias"] = randn(3, 3, queries, 7, like=tensors["q"])
    tensors[name] = _spread(tensors[name], dim)
    check(**tensors, gradients=gradients)


def test_inputs_are_left_alone(backend):
    q, k, v = inputs(backend)
    tensors = (q, k, v, randn(19, 37, like=q), torch.randn_like(q), torch.randn_like(q[..., 0]))
    before = [x.clone() for x in tensors]
    results(
        lambda q, k, v, bias: ph.attention_with_lse(q, k, v, bias=bias, mask=ph.masks.window(5)),
        tensors[:4],
        tensors[4:],
    )
    assert all(torch.equal(x, y) for x, y in zip(tensors, before, strict=True))
