"""Attention over a cache equals attention over the whole sequences, and reads the cache in place."""

import pytest
import torch
from caches import as_stored, spoil_unused_slots
from checks import assert_formula, every_dtype, indices, inputs, large, randn

import polyhead as ph
from polyhead import masks, scores
from polyhead.cache.stored import Stored

MODES = {
    "plain": {},
    "small_pages": {"page_size": 16},
    "fixed": {"capacity": 512},
    "window": {"window": 23, "page_size": 16},
    "int8": {"int8": True},
    "int8_window": {"int8": True, "window": 23, "page_size": 16},
}


@pytest.fixture(autouse=True)
def nothing_is_gathered(backend_name, monkeypatch):
    if backend_name != "reference":
        monkeypatch.setattr(Stored, "dense", lambda self: pytest.fail("the cache was copied"))


def in_steps(cache, q, k, v, steps, **options):
    outs = []
    for part in zip(*(x.split(steps, dim=2) for x in (q, k, v)), strict=True):
        stored = cache.append(*part[1:])
        spoil_unused_slots(cache)
        outs.append(ph.attention(part[0], *stored, **options))
    return torch.cat(outs, dim=2)


def causal(q, k, window=None):
    _, _, i, j = indices(q, k)
    return (j <= i) & (i - j < (window or k.shape[2]))


@every_dtype
@pytest.mark.parametrize("mode", MODES)
def test_decoding_equals_one_prefill(backend, mode, dtype):
    options, steps = MODES[mode], [37, 24, 1, 1, 1, 1, 3, 1]
    q, k, v = inputs(backend, dtype, heads=4, kv_heads=2, queries=69, keys=69, dim=24, v_dim=19)
    out = in_steps(ph.KVCache(**options), q, k, v, steps, mask=masks.causal())
    k, v = (as_stored(x, options.get("int8")) for x in (k, v))
    assert_formula(out, q, k, v, seen=causal(q, k, options.get("window")))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("queries", "dim"), [(1, 40), large(5, 128), large(70, 256)])
def test_long_sequences_in_scattered_pages(backend, int8, queries, dim):
    q, k, v = inputs(backend, torch.bfloat16, heads=4, kv_heads=2, queries=queries, keys=1100, dim=dim)
    cache = ph.KVCache(int8=int8, page_size=32, capacity=2300)
    for part in zip(k.split(50, dim=2), v.split(50, dim=2), strict=True):  # The two rows take pages in turn.
        cache.append(*part)
    spoil_unused_slots(cache)
    assert_formula(ph.attention(q, *cache.read()), q, as_stored(k, int8), as_stored(v, int8))


@pytest.mark.parametrize("window", [None, 21])
def test_functions_and_tensors_see_positions(backend, window):
    q, k, v = inputs(backend, queries=75, keys=75)
    table, bias, slopes = randn(75, like=q), randn(75, like=q), randn(3, like=q) / 8
    cache, outs = ph.KVCache(window=window, page_size=16), []

    def mask(b, h, i, j):
        return (j <= i) & (j % 7 != 3)

    def by_table(score, b, h, i, j):
        return score * table[i] + table[j]

    def true_score(score, b, h, i, j):
        return by_table(score, b, h, i, j) - slopes[h] * (i - j)

    for start, stop in [(0, 40), (40, 73), (73, 74), (74, 75)]:
        stored = cache.append(k[:, :, start:stop], v[:, :, start:stop])
        score_mod = scores.chain(by_table, scores.alibi(slopes))
        outs.append(
            ph.attention(q[:, :, start:stop], *stored, mask=mask, score_mod=score_mod, bias=bias[:stop])
        )
    seen = mask(*indices(q, k)) & causal(q, k, window)
    assert_formula(torch.cat(outs, dim=2), q, k, v, seen=seen, score_mod=true_score, bias=bias)


@pytest.mark.parametrize("window", [None, 21])
def test_ragged_rows(backend, window):
    lengths = [70, 5, 0]
    q, k, v = inputs(backend, batch=3, queries=72, keys=72)
    table, cache = randn(72, like=q), ph.KVCache(window=window, page_size=16)
    options = {"mask": masks.causal(), "score_mod": lambda score, b, h, i, j: score + table[j]}
    first = ph.attention(q[:, :, :70], *cache.append(k[:, :, :70], v[:, :, :70], lengths), **options)
    step = [torch.stack([x[row, :, n : n + 2] for row, n in enumerate(lengths)]) for x in (q, k, v)]
    stored = cache.append(*step[1:])
    spoil_unused_slots(cache)
    second = ph.attention(step[0], *stored, **options)
    assert cache.lengths == (72, 7, 2)
    for row, n in enumerate(lengths):
        own = [x[row : row + 1, :, : n + 2] for x in (q, k, v)]
        out = torch.cat([first[row : row + 1, :, :n], second[row : row + 1]], dim=2)
        assert_formula(out, *own, seen=causal(*own[:2], window), score_mod=options["score_mod"])


def test_sinks_and_an_offset_of_ones_own(backend):
    q, k, v = inputs(backend, queries=3, keys=37)
    cache, sinks = ph.KVCache(), randn(3, like=q)
    cache.append(k, v, [37, 20])
    _, _, i, j = indices(q, k, 18)
    seen = (j <= i) & (j < torch.tensor([37, 20], device=backend).view(-1, 1, 1, 1))
    out = ph.attention(q, *cache.read(), mask=masks.causal(), sinks=sinks, q_offset=18)
    assert_formula(out, q, k, v, seen=seen, sinks=sinks)


@pytest.mark.parametrize("dim", [8, large(512)])
def test_int8_at_the_ends_of_its_range(backend, dim):
    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=3, queries=1, keys=300, dim=dim)
    q[:, 0], k[:, 0, :150] = 1, 1  # The largest sum of integers.
    k[:, 1, 0], v[:, 1, 0] = q[:, 1, 0] * (9 / dim**0.5), 1e-3  # A sink, beside many small weights.
    q[:, 2], v[:, 2] = q[:, 2] * 1e-20, v[:, 2] * torch.logspace(-3, 1, 300).to(v)[:, None]
    out = ph.attention(q, *ph.KVCache(int8=True).append(k, v))
    assert_formula(out, q, as_stored(k, True), as_stored(v, True))


@pytest.mark.parametrize("where", [0, 1, 2], ids=["q", "k", "v"])
def test_int8_keeps_zeros_and_passes_nan_on(backend, where):
    q, k, v = tensors = inputs(backend, torch.bfloat16, heads=1, queries=1, keys=40)
    k[0], v[0], tensors[where][1, 0, -1, 3] = 0, 0, torch.nan
    out = ph.attention(q, *ph.KVCache(int8=True).append(k, v))
    assert not out[0].any() and out[1].isnan().all()
