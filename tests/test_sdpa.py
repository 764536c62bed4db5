"""The drop-in against PyTorch's own `scaled_dot_product_attention`."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from checks import compare, inputs, name_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import polyhead as ph


@sdpa_kernel(SDPBackend.MATH)
def stock(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def same(*tensors, **options):
    compare(
        lambda *x: ph.scaled_dot_product_attention(*x, **options), lambda *x: stock(*x, **options), *tensors
    )


def test_signature():
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(ph.scaled_dot_product_attention).parameters.values()
    assert [
        (x.name, x.kind == x.KEYWORD_ONLY, None if x.default is x.empty else x.default) for x in ours
    ] == [(x.name, x.kwarg_only, x.default_value) for x in theirs]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [(19, 37), (37, 19), (1, 37)], ids=name_of)
def test_is_causal_starts_at_the_top_left(lengths, is_causal):
    same(*inputs(queries=lengths[0], keys=lengths[1]), is_causal=is_causal, scale=0.3)


@pytest.mark.parametrize(
    "leading",  # Of the query, the key, the value and the mask.
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((3,), (), (1,), ()),
        ((2, 3), (2, 3), (2, 3), (2, 1)),
        ((2, 3), (2, 1), (2, 1), (3,)),
        ((2, 1), (1, 3), (2, 3), (1, 3)),
        ((3,), (2, 3), (2, 1), (2, 3)),
        ((5, 2, 3), (5, 2, 3), (5, 2, 3), (2, 1)),
        ((5, 1, 3), (2, 3), (1, 2, 1), (5, 1, 1)),
        ((0, 2, 3), (0, 2, 3), (0, 2, 3), ()),
    ],
    ids=str,
)
def test_any_leading_dimensions(leading):
    shapes = [(19, 16), (37, 16), (37, 16), (19, 37)]
    tensors = [torch.randn(*first, *last) for first, last in zip(leading, shapes, strict=True)]
    same(*tensors)
    same(*tensors[:3], attn_mask=tensors[3] > -1)


@pytest.mark.parametrize("batch", [(), (2,), (5, 2)], ids=str)
@pytest.mark.parametrize("heads", [(6, 2, 2), (6, 1, 3), (6, 2, 3), (6, 6, 6)], ids=name_of)
def test_enable_gqa(heads, batch):
    tensors = (torch.randn(*batch, h, n, 16) for h, n in zip(heads, (19, 37, 37), strict=True))
    same(*tensors, enable_gqa=True, is_causal=True)


@pytest.mark.parametrize("fill", [False, -math.inf])
def test_a_row_that_sees_nothing(fill):
    mask = torch.ones(19, 37, dtype=torch.bool) if fill is False else torch.randn(19, 37)
    mask[3] = fill
    same(*inputs(), *([] if fill is False else [mask]), **({"attn_mask": mask} if fill is False else {}))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 18)])
def test_causal_bias_objects(bias, diagonal):
    compare(
        lambda *x: ph.scaled_dot_product_attention(*x, attn_mask=bias(19, 37)),
        lambda *x: stock(*x, attn_mask=torch.ones(19, 37, dtype=torch.bool).tril(diagonal)),
        *inputs(),
    )


def test_a_mask_together_with_is_causal():
    mask = torch.randn(19, 37) > -1
    compare(
        lambda *x: ph.scaled_dot_product_attention(*x, mask, is_causal=True),
        lambda *x: stock(*x, mask.tril()),
        *inputs(),
    )


def test_dropout_p():
    q, k, v = inputs()
    torch.manual_seed(1)
    expected = ph.attention(q, k, v, dropout=0.5)
    torch.manual_seed(1)
    assert torch.equal(ph.scaled_dot_product_attention(q, k, v, None, 0.5), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": torch.ones(16)}, TypeError, "query must be a tensor of shape"),
        ({"query": torch.ones(2, 6, 19, 16)}, ValueError, "pass enable_gqa=True"),
        ({"query": torch.ones(2, 4, 19, 16), "enable_gqa": True}, ValueError, "4 heads, expected a multiple"),
        ({"attn_mask": torch.ones(19, 37).long()}, TypeError, "attn_mask has dtype torch.int64"),
        ({"attn_mask": ph.masks.causal()}, TypeError, "attn_mask is a Mask"),
        ({"attn_mask": torch.ones(37, 19)}, ValueError, r"attn_mask has shape \(37, 19\)"),
        ({"attn_mask": torch.ones(5, 2, 3, 19, 37)}, ValueError, r"attn_mask has shape \(5, 2, 3, 19, 37\)"),
        ({"attn_mask": causal_upper_left(19, 37), "is_causal": True}, ValueError, "only one of them"),
    ],
)
def test_what_pytorch_refuses(arguments, error, message):
    arguments = dict(zip(("query", "key", "value"), inputs(), strict=True)) | arguments
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        stock(**arguments)
    with pytest.raises(error, match=message):
        ph.scaled_dot_product_attention(**arguments)
