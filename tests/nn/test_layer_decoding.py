"""Decoding through the layers with a cache gives what one call without a cache gives."""

import pytest
import torch
from checks import every_dtype
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import assert_like, randomized
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import polyhead as ph
from polyhead.nn import Attention, RotaryEmbedding, TransformerBlock

CAUSAL = ph.masks.causal()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def layer():
    norms = {"q_norm": nn.RMSNorm(8, 1e-6), "k_norm": nn.RMSNorm(8, 1e-6)}
    return randomized(Attention(32, 4, 2, rotary=RotaryEmbedding(8), gated=True, **norms))


def decoder():
    return randomized(TransformerBlock(layer(), cross_attention=Attention(32, 4, 1, context_dim=11)))


@every_dtype
@pytest.mark.parametrize("window", [None, 5])
def test_token_by_token(dtype, window):
    module, x = layer().to(dtype), torch.randn(2, 37, 32, dtype=dtype)
    cache, mask = ph.KVCache(window=window, page_size=16), CAUSAL & ph.masks.window(window or 37)
    steps = [module(part, mask=CAUSAL, cache=cache) for part in x.split([7] + [1] * 30, dim=1)]
    assert_like(torch.cat(steps, dim=1), module, lambda m, x: m(x, mask=mask), x)


def test_scores_and_pairs_see_absolute_positions():
    module, cache = randomized(Attention(32, 4, pair_dim=3)), ph.KVCache()
    x, pair, options = torch.randn(2, 5, 32), torch.randn(5, 5, 3), {"score_mod": ph.scores.alibi()}
    steps = [module(x[:, i : i + 1], pair=pair[i : i + 1, : i + 1], cache=cache, **options) for i in range(5)]
    assert_like(torch.cat(steps, 1), module, lambda m, x, z: m(x, pair=z, mask=CAUSAL, **options), x, pair)


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3).filter(any), min_size=1, max_size=5))
def test_ragged_steps_through_a_block(steps):
    """In each step, each row brings its own number of tokens. Each is held to a call on that row alone."""
    torch.manual_seed(0)
    block, memory, sizes = decoder(), torch.randn(3, 7, 11), [7, 2, 5]
    rows = [torch.randn(sum(counts), 32) for counts in zip(*steps, strict=True)]
    caches = {"cache": ph.KVCache(page_size=16), "context_cache": ph.KVCache()}
    first, outputs = {"context": memory, "context_lengths": sizes}, []
    parts = [row.split(counts) for row, counts in zip(rows, zip(*steps, strict=True), strict=True)]
    for counts, tokens in zip(steps, zip(*parts, strict=True), strict=True):
        x = pad_sequence(tokens, batch_first=True, padding_value=torch.nan)
        outputs.append(block(x, mask=CAUSAL, lengths=counts, **caches, **first))
        first = {}
    for at, row in enumerate(rows):
        got = torch.cat([out[at, : counts[at]] for out, counts in zip(outputs, steps, strict=True)])
        inputs = row[None], memory[at, None, : sizes[at]]
        assert_like(got[None], block, lambda m, *x: m(*x, mask=CAUSAL), *inputs)


def test_a_sequence_joins_a_batch():
    block, x, memory = decoder(), torch.randn(2, 6, 32), torch.randn(2, 7, 11)
    own, cross = ph.KVCache(), ph.KVCache()
    block(x[:1, :5], memory[:1], mask=CAUSAL, cache=own, context_cache=cross)
    joined = {"cache": own.select([own.add()]), "context_cache": cross.select([cross.add()])}
    block(x[1:, :2], memory[1:], mask=CAUSAL, **joined)
    out = block(x[[0, 1], [5, 2], None], mask=CAUSAL, cache=own, context_cache=cross)
    assert_like(out[:, 0], block, lambda m, *x: m(*x, mask=CAUSAL)[[0, 1], [5, 2]], x, memory)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")  # From nn.RMSNorm, whose weight stays float32.
def test_autocast_with_a_cache():
    module, x, cache = layer(), torch.randn(2, 5, 32), ph.KVCache()
    with torch.autocast("cpu", torch.bfloat16):
        out = torch.cat([module(token, cache=cache) for token in x.split(1, dim=1)], dim=1)
    assert_like(out, module.bfloat16(), lambda m, x: m(x, mask=CAUSAL), x.bfloat16())


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"bias": torch.zeros(99)}, "bias has shape"),
        ({"bias": torch.zeros(99), "lengths": [19, 4]}, "bias has shape"),
        ({"context_mask": torch.ones(99, dtype=torch.bool)}, "mask has shape"),
        ({"context": torch.zeros(2, 7, 11)}, "the cache has a context"),
    ],
)
def test_a_failed_call_leaves_the_caches_as_they_were(bad, message, window):
    block, x, memory = decoder(), torch.randn(2, 40, 32), torch.randn(2, 7, 11)
    caches = {"cache": ph.KVCache(window=window, page_size=16), "context_cache": ph.KVCache()}
    with pytest.raises(ValueError, match="mask has shape"):
        block(x, memory, context_mask=torch.ones(99, dtype=torch.bool), **caches)
    block(x[:, :21], memory, mask=CAUSAL, **caches)
    with pytest.raises(ValueError, match=message):
        block(-x[:, 21:], **caches, **bad)
    assert [cache.lengths for cache in caches.values()] == [(21, 21), (7, 7)]
    out, mask = block(x[:, 21:], mask=CAUSAL, **caches), CAUSAL & ph.masks.window(window or 40)
    assert_like(out, block, lambda m, *x: m(*x, mask=mask)[:, 21:], x, memory)


def test_the_layer_alone_rolls_back_too():
    module, x, cache = layer(), torch.randn(2, 5, 32), ph.KVCache()
    module(x, cache=cache, lengths=[5, 2])
    with pytest.raises(TypeError, match="mask is a str"):
        module(x, cache=cache, lengths=[1, 3], mask="causal")
    with pytest.raises(ValueError, match="x has 1 rows, expected the cache's 2"):
        module(x[:1], cache=cache)
    assert cache.lengths == (5, 2)


def test_a_block_needs_two_caches():
    cache = ph.KVCache()
    with pytest.raises(ValueError, match="a cache for each"):
        decoder()(torch.zeros(1, 2, 32), torch.zeros(1, 3, 11), cache=cache, context_cache=cache)


@pytest.mark.parametrize("q_offset", [None, 2])
@pytest.mark.parametrize(
    "rule",
    [{"mask": CAUSAL}, {"mask": lambda b, h, i, j: j <= i + 1}, {"score_mod": ph.scores.alibi()}],
    ids=["built-in", "function", "score"],
)
def test_a_cache_does_not_move_the_queries_of_cross_attention(rule, q_offset):
    module, cache = randomized(Attention(32, 4, context_dim=11)), ph.KVCache()
    x, memory, given = torch.randn(2, 3, 32), torch.randn(2, 9, 11), {"q_offset": q_offset, **rule}
    plain = module(x, memory, lengths=[7, 4], **given)
    first = module(x, memory, lengths=[7, 4], cache=cache, **given)
    for out in (plain, first, module(x, cache=cache, **given)):
        for row, n in enumerate([7, 4]):
            inputs = x[row, None], memory[row, None, :n]
            assert_like(out[row, None], module, lambda m, *x: m(*x, q_offset=q_offset or 0, **rule), *inputs)


def test_cross_attention_refuses_a_window():
    with pytest.raises(ValueError, match="the cache has a window"):
        Attention(32, 4, context_dim=11)(
            torch.zeros(1, 2, 32), torch.zeros(1, 9, 11), cache=ph.KVCache(window=4)
        )


def test_a_failed_first_call_leaves_no_rows():
    module, cache, x = Attention(32, 4, context_dim=11), ph.KVCache(), torch.zeros(2, 2, 32)
    with pytest.raises(TypeError, match="mask is a str"):
        module(x, torch.zeros(2, 9, 11), cache=cache, mask="causal")
    assert cache.lengths == ()
    with pytest.raises(TypeError, match="context is a NoneType"):
        module(x, cache=cache)
    module(x[:1], torch.zeros(1, 9, 11), cache=cache)
    assert cache.lengths == (9,)
