"""Calls that between them reach every kernel and routine, each held to the accuracy rule.

No length or head size fills its last register, and each tensor fills its storage.
"""

import sys
from pathlib import Path

import torch
from caches import as_stored
from checks import assert_formula, check, compare, indices, inputs, randn

import polyhead as ph
from polyhead.cpu import isa
from polyhead.nn.additive_scores import additive_scores

sys.path.append(str(Path(__file__).parents[1] / "linear"))
import recurrence


def _dims(dtype):
    """Head sizes that end inside the last register of a product's block, and just past a block."""
    block = isa.required().lanes * isa.required().tile[1]
    dim, v_dim = (block + 1, block - 3) if dtype == torch.float16 else (block - 3, block + 1)
    return {"dim": 2 * block - 7 if dtype == torch.bfloat16 else dim, "v_dim": v_dim}


def dense(dtype):
    """Prefill, and decoding with and without split keys."""
    for queries, keys in [(51, 131), (1, 3), (3, 1153)]:
        q, k, v = inputs(dtype=dtype, heads=2, kv_heads=1, queries=queries, keys=keys, **_dims(dtype))
        check(q, k, v, gradients=False)
        if queries > 1:
            check(q, k, v, bias=randn(2, 2, queries, keys, like=q))


def captured():
    """Masks and tables of several dtypes, which are read to both ends."""
    for queries, keys in [(51, 131), (3, 1153)]:

        def bumpy(score, b, h, i, j, table, by_key, last=keys - 1):
            by_distance = table[h, (i - j + last) // 3] - (1 + (i - j).abs()).log()
            return torch.tanh(score / 4) * 4 + (-score.abs()).exp() + by_distance + by_key[j].atan()

        q, k, v = inputs(heads=2, kv_heads=1, queries=queries, keys=keys, **_dims(torch.float32))
        dense, parts = torch.rand(queries, keys) > 0.2, torch.arange(keys, dtype=torch.int32) // 30
        _, _, i, j = indices(q, k, keys - queries)
        mask = ph.masks.causal() & ph.masks.window(1100) & (lambda b, h, i, j, x=parts: x[j] != 1) & dense
        seen = (j <= i) & (i - j < 1100) & (parts[j] != 1) & dense
        tables = torch.randn(2, (queries + keys - 2) // 3 + 1), torch.randn(keys)
        check(q, k, v, mask=mask, seen=seen, score_mod=bumpy, captured=tables)


def dropout():
    """With the identity for values, the output shows which weights were kept."""
    q, k, _ = inputs(heads=2, queries=19, keys=_dims(torch.float32)["v_dim"], **_dims(torch.float32))
    v = torch.eye(k.shape[2]).expand(2, 2, -1, -1)
    out = ph.attention(q, k, v, dropout=0.25)
    assert 0.15 < (out == 0).float().mean() < 0.35
    assert_formula(out, q, k, v, kept=(out != 0) / 0.75)


def cached(dtype, int8):
    """The cache has no spare page."""
    for queries, keys in [(3, 144), (20, 141)]:
        q, k, v = inputs(dtype=dtype, heads=4, kv_heads=2, queries=queries, keys=keys, dim=37, v_dim=19)
        out = ph.attention(q, *ph.KVCache(int8=int8, page_size=16, capacity=2 * 144).append(k, v))
        assert_formula(out, q, as_stored(k, int8), as_stored(v, int8))


def linear(rule, dtype):
    """Token by token, and in chunks across a checkpoint."""
    for length in (3, 259):
        recurrence.check(rule, recurrence.tensors(rule, dtype, batch=1, heads=(4, 2, 2), length=length))


def additive():
    def formula(q, k, vector):
        return ((q.unsqueeze(2) + k.unsqueeze(1)).tanh() * vector).sum(dim=-1)

    tensors = torch.randn(2, 5, 19), torch.randn(2, 7, 19), torch.randn(19)
    compare(lambda *args: additive_scores(*args, None), formula, *tensors)


ALL = {
    "float32": lambda: dense(torch.float32),
    "bfloat16": lambda: dense(torch.bfloat16),
    "float16": lambda: dense(torch.float16),
    "captured": captured,
    "dropout": dropout,
    "float16_cache": lambda: cached(torch.float16, False),
    "bfloat16_int8_cache": lambda: cached(torch.bfloat16, True),
    "float32_linear": lambda: linear("sum", torch.float32),
    "bfloat16_linear": lambda: linear("delta", torch.bfloat16),
    "float16_linear": lambda: linear("normalized", torch.float16),
    "additive": additive,
}
