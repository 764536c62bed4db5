"""A bad call raises before any kernel runs, naming the argument, what came and what was expected."""

import math

import pytest
import torch
from checks import inputs
from torch.nn.attention.flex_attention import create_block_mask, noop_mask

import polyhead as ph
from polyhead import dispatch, masks, scores

Q, K, V = inputs(heads=6, kv_heads=3)
IDS = torch.zeros(37, dtype=torch.int64)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


CALLS = [
    ({"q": [1.0]}, TypeError, "q is a list, expected a tensor"),
    ({"k": K.numpy()}, TypeError, "k is a ndarray, expected a tensor"),
    ({"v": None}, TypeError, "v is a NoneType, expected a tensor"),
    ({"q": Q[0]}, ValueError, r"q has shape \(6, 19, 16\), expected \(batch, heads, length, dim\)"),
    ({"v": V[None]}, ValueError, r"v has shape \(1, 2, 3, 37, 16\), expected"),
    ({"q": Q.long()}, TypeError, "q has dtype torch.int64, expected float32"),
    ({"k": K.half()}, TypeError, "dtypes torch.float32, torch.float16 and torch.float32, expected one"),
    ({"k": K.to_sparse()}, TypeError, "k is nested or sparse, expected a dense"),
    ({"v": V.to("meta")}, ValueError, "on cpu, cpu and meta, expected one device"),
    ({"k": K[..., :5]}, ValueError, "k has head size 5, expected that of q, 16"),
    ({"v": V[:, :, :5]}, ValueError, "v has length 5, expected that of k, 37"),
    ({"v": V.new_ones(2, 3, 37, 513)}, ValueError, "head sizes 16 and 513, expected at most 512"),
    ({"q": Q[:, :, :1].expand(-1, -1, 2**31, -1)}, ValueError, "lengths 2147483648 and 37, expected at most"),
    ({"q": Q[:, :4]}, ValueError, "q has 4 heads, expected a multiple of the 3"),
    ({"v": V[:, :2]}, ValueError, r"head counts \(3, 2\), expected"),
    ({"q": Q.new_ones(5, 6, 19, 16)}, ValueError, r"batch sizes \(5, 2, 2\), expected"),
    ({"scale": 1e39}, ValueError, "scale is 1e.39, expected a finite number that float32 can hold"),
    ({"mask": masks.documents(IDS), "q_offset": -1}, ValueError, "q_offset is -1, expected 0 to 18"),
    ({"mask": ~masks.documents(IDS), "q_offset": [0, 19]}, ValueError, "q_offset is 19, expected 0 to 18"),
    ({"mask": "causal"}, TypeError, "mask is a str, expected a mask"),
    ({"mask": True}, TypeError, "mask is a bool, expected a mask"),
    ({"mask": torch.ones(19, 37)}, TypeError, "mask has dtype torch.float32, expected torch.bool.*`bias`"),
    ({"mask": bools(37, 19)}, ValueError, r"mask has shape \(37, 19\), expected.*\(2, 6, 19, 37\)"),
    ({"mask": bools(1, 1, 1, 19, 37)}, ValueError, "mask has shape .* expected one that broadcasts"),
    ({"mask": bools(19, 37).to_sparse()}, TypeError, "mask is sparse, expected a dense"),
    ({"mask": lambda b, h, i, j: i - j}, TypeError, "mask must return a bool.*got torch.int64"),
    ({"mask": lambda b, h, i, j: None}, TypeError, "mask must return a value.*got NoneType"),
    ({"mask": lambda b, h, i, j: bools(19, 37)[i]}, TypeError, r"mask must return one.*shape \(37,\)"),
    ({"mask": lambda b, h, i, j: IDS[i, j] > 0}, IndexError, r"too many indices.*\(37,\)"),
    ({"mask": lambda i, j: i > j}, TypeError, r"mask .*expected \(b, h, q_idx, kv_idx\)"),
    ({"mask": masks.causal}, TypeError, r"mask .*expected \(b, h, q_idx, kv_idx\)"),
    ({"mask": lambda b, h, i, j: j < 2**70}, OverflowError, "does not fit in 64 bits"),
    (
        {"mask": masks.padding([1, 2, 3])},
        ValueError,
        r"lengths has shape \(3,\), expected \(batch\) = \(2,\)",
    ),
    (
        {"mask": masks.padding(bools(2, 19))},
        ValueError,
        r"mask has shape \(2, 19\), expected \(batch, keys\)",
    ),
    ({"mask": ~masks.prefix([1, 2, 3])}, ValueError, r"prefix's n has shape \(3,\), expected"),
    ({"mask": masks.causal() & masks.documents(IDS[1:])}, ValueError, r"ids has shape \(36,\), expected"),
    ({"mask": masks.documents(IDS, query_ids=IDS)}, ValueError, r"query_ids has shape \(37,\), expected"),
    (
        {"mask": masks.documents(cu_seqlens=[3, 37])},
        ValueError,
        "cu_seqlens is .* expected it to rise from 0",
    ),
    ({"mask": masks.documents(cu_seqlens=[0, 9, 5])}, ValueError, "cu_seqlens is .* expected"),
    ({"mask": masks.documents(cu_seqlens=[0, 38])}, ValueError, "cu_seqlens is .* at most 37"),
    ({"q": Q.repeat(1, 1, 2, 1), "mask": masks.documents(IDS)}, ValueError, "38 queries and 37 keys"),
    ({"mask": masks.global_tokens(bools(5))}, ValueError, r"tensor has shape \(5,\), expected \(keys\)"),
    ({"mask": masks.blocks(bools(4, 4), 8)}, ValueError, r"layout has shape \(4, 4\), expected .*5, 5"),
    ({"mask": masks.blocks(bools(3, 5, 5), 8)}, ValueError, r"layout has shape \(3, 5, 5\), expected \(\[6"),
    ({"mask": masks.neighborhood((6, 6), 3)}, ValueError, r"grid \(6, 6\) does not hold the call's 37"),
    ({"bias": 1.0}, TypeError, "bias is a float, expected a dense float tensor"),
    ({"bias": bools(19, 37)}, TypeError, "bias is a tensor of torch.bool, expected"),
    ({"bias": torch.ones(3, 19, 37)}, ValueError, r"bias has shape \(3, 19, 37\), expected"),
    ({"bias": torch.ones(37, device="meta")}, ValueError, "bias is on meta, expected it on cpu"),
    ({"score_mod": torch.ones(37)}, TypeError, "score_mod is a Tensor, expected a function.*`bias`"),
    ({"score_mod": noop_mask}, TypeError, r"score_mod .*expected \(score, b, h, q_idx, kv_idx\)"),
    ({"score_mod": masks.causal()}, TypeError, r"score_mod .*expected \(score, b, h, q_idx, kv_idx\)"),
    ({"score_mod": scores.alibi(torch.ones(3))}, ValueError, r"slopes has shape \(3,\), expected.*heads = 6"),
    ({"score_mod": scores.relative_bias(torch.ones(32, 3))}, ValueError, "table has shape.*heads = 6"),
    ({"score_mod": scores.relative_keys(Q[:, :, :3], K[0, 0])}, ValueError, "q has shape.*queries = 19"),
    ({"score_mod": lambda *at: scores.alibi()(*at)}, TypeError, "give it slopes"),
    ({"scale": "1"}, TypeError, "scale is a str, expected a number"),
    ({"scale": torch.ones(())}, TypeError, "scale is a Tensor, expected a number"),
    ({"scale": math.nan}, ValueError, "scale is nan, expected a finite"),
    ({"dropout": 1.5}, ValueError, "dropout is 1.5, expected a probability"),
    ({"dropout": math.nan}, ValueError, "dropout is nan, expected a probability"),
    ({"dropout": None}, ValueError, "dropout is None, expected a probability"),
    ({"sinks": torch.ones(3)}, ValueError, r"sinks has shape \(3,\), expected \(heads,\) = \(6,\)"),
    ({"sinks": [0.0] * 6}, TypeError, "sinks is a list, expected"),
    ({"q_offset": 1.5}, TypeError, "q_offset is a float, expected"),
    ({"q_offset": [1, 2, 3]}, ValueError, "q_offset has 3 entries, expected one or batch = 2"),
    ({"q_offset": torch.ones(2)}, TypeError, "q_offset has dtype torch.float32, expected integers"),
    ({"q_offset": 2**40}, ValueError, "q_offset is 1099511627776, expected at most"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), CALLS, ids=[case[2][:40] for case in CALLS])
def test_bad_call(monkeypatch, arguments, error, message):
    monkeypatch.setattr(dispatch, "refusal", lambda *args: pytest.fail("the call went on to a back end"))
    for function in (ph.attention, ph.attention_with_lse, ph.explain):
        with pytest.raises(error, match=message):
            function(**{"q": Q, "k": K, "v": V, **arguments})


BUILTINS = [
    (lambda: masks.window(0), ValueError, "window's n is 0, expected at least 1"),
    (lambda: masks.window(2.5), TypeError, "window's n is 2.5, expected an integer"),
    (lambda: masks.dilated(3, 0), ValueError, "dilation is 0, expected at least 1"),
    (lambda: masks.prefix(-1), ValueError, "prefix's n is -1, expected at least 0"),
    (lambda: masks.padding(5), TypeError, "lengths is a int, expected a tensor or list"),
    (lambda: masks.padding([1.5]), TypeError, "lengths has dtype torch.float32, expected integers"),
    (lambda: masks.padding(IDS[None]), TypeError, "tensor of torch.int64, expected torch.bool"),
    (lambda: masks.padding(bools(2, 1, 37)), ValueError, r"shape \(2, 1, 37\), expected \(length,\)"),
    (lambda: masks.documents(), TypeError, "either ids or cu_seqlens"),
    (lambda: masks.documents(IDS, cu_seqlens=[0]), TypeError, "either ids or cu_seqlens"),
    (lambda: masks.global_tokens(IDS), TypeError, "tensor of torch.int64, expected torch.bool"),
    (lambda: masks.blocks(IDS, 8), TypeError, "layout must be a boolean tensor"),
    (lambda: masks.neighborhood(9, 3), ValueError, r"grid 9 and size 3, expected \(height, width\)"),
    (
        lambda: masks.neighborhood((4, 9), 5),
        ValueError,
        r"size is 5, expected it to fit in the grid \(4, 9\)",
    ),
    (lambda: masks.causal() and masks.window(3), TypeError, "combine masks with `&`"),
    (lambda: masks.causal() & 3, TypeError, "mask is a int, expected"),
    (lambda: masks.causal() & create_block_mask(noop_mask, 1, 1, 9, 9, "cpu"), TypeError, "its `mask_mod`"),
    (lambda: scores.softcap(0), ValueError, "cap is 0, expected a positive number"),
    (lambda: scores.alibi(8), TypeError, r"slopes must be a float tensor of shape \(heads\), got 8"),
    (lambda: scores.relative_bias(torch.ones(2, 6)), ValueError, "buckets is 0, expected at least 1"),
    (lambda: scores.relative_bias(K[0, 0], max_distance=5), ValueError, "max_distance is 5, expected at"),
    (lambda: scores.relative_keys(Q, torch.ones(9, 5)), ValueError, r"shape \(9, 5\), expected.*size 16"),
    (lambda: scores.chain(scores.alibi(), None), TypeError, "score_mod is a NoneType, expected a function"),
]


@pytest.mark.parametrize(("make", "error", "message"), BUILTINS, ids=[case[2][:40] for case in BUILTINS])
def test_bad_builtin(make, error, message):
    with pytest.raises(error, match=message):
        make()
