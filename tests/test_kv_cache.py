"""A cache's memory, its refusals, and how it fits in with the rest of PyTorch."""

import copy
import math
import pickle

import pytest
import torch
from checks import assert_formula, compare, indices, inputs
from truth import formula

import polyhead as ph

Q, K, V = inputs(heads=6, kv_heads=3, queries=2, keys=100)
TOKEN = 2 * 3 * 16 * 4  # The bytes of one sequence's key and value.


def filled(**options):
    cache = ph.KVCache(page_size=16, **options)
    cache.append(K, V)
    return cache


def step(cache):
    return cache.append(*torch.randn(2, len(cache.lengths), 3, 1, 16))


def test_appends_seldom_move_what_is_stored():
    growing, fixed = filled(), filled(capacity=4400)
    moves = {growing: 0, fixed: 0}
    for cache in [growing, fixed] * 2000:
        before = cache._pool.data[0]
        moves[cache] += step(cache)[0].data is not before
    assert moves[fixed] == 0 and 0 < moves[growing] <= math.log(2100 / 100, 1.5) + 1


def test_a_shared_prefix_is_stored_once():
    cache = filled()
    cache.reorder([0] * 50)
    step(cache)
    assert cache.nbytes == (96 + 50 * 16) * TOKEN


def test_a_window_takes_constant_memory_even_after_a_long_prompt():
    cache = ph.KVCache(window=32, page_size=16)
    cache.append(*torch.randn(2, 1, 3, 5000, 16))
    for _ in range(300):
        k, _ = step(cache)
        assert cache.nbytes <= 48 * TOKEN and k.data.shape[0] <= 6 and k.contents.table.numel() <= 3
    assert cache.lengths == (5300,)


def test_int8_takes_little_more_than_a_byte_an_element():
    cache = ph.KVCache(int8=True)
    cache.append(*torch.randn(2, 1, 2, 256, 128))
    assert cache.nbytes == 2 * 2 * 256 * (128 + 8)


def test_a_full_cache_raises_and_keeps_its_contents():
    cache = filled(capacity=224)
    with pytest.raises(ph.CacheFullError, match=r"16 pages of 16 tokens.*224 tokens gives it 14"):
        cache.append(K[:, :, :13], V[:, :, :13])
    assert cache.lengths == (100, 100)
    assert_formula(ph.attention(Q, *cache.read()), Q, K, V)
    cache.free(0)
    cache.append(K[:1], V[:1])


def test_history_lets_a_window_roll_back_further():
    short, long = filled(window=8), filled(window=8, history=30)
    for cache in [short, long] * 30:
        step(cache)
    with pytest.raises(ValueError, match="longer `history`"):
        short.roll_back(30)
    long.roll_back(30)
    assert (short.lengths, long.lengths) == ((130, 130), (100, 100))


BAD = [
    (lambda c: ph.KVCache(page_size=24), ValueError, "page_size is 24, expected a power of two"),
    (lambda c: ph.KVCache(window=0), ValueError, "window is 0"),
    (lambda c: ph.KVCache(history=3), ValueError, "only with a window"),
    (lambda c: ph.KVCache().read(), RuntimeError, "never been appended to"),
    (lambda c: c.append(K[0], V[0]), ValueError, r"k has shape \(3, 100, 16\)"),
    (lambda c: c.append(K, V[:, :, :5]), ValueError, "differ only in their head size"),
    (lambda c: c.append(K[:1], V[:1]), ValueError, "1 batch rows, expected the cache's 2"),
    (lambda c: c.append(K.half(), V.half()), ValueError, "float16.*expected the cache's.*float32"),
    (lambda c: c.append(K[:, :1], V[:, :1]), ValueError, "kv_heads=1.*kv_heads=3"),
    (lambda c: c.append(K, V, [5, 101]), ValueError, r"lengths is \[5, 101\]"),
    (lambda c: c.append(K.clone().requires_grad_(), V), RuntimeError, "torch.no_grad"),
    (lambda c: torch.vmap(c.append)(K[None], V[None]), RuntimeError, "inside vmap"),
    (lambda c: c.roll_back(101), ValueError, r"count is \[101, 101\]"),
    (lambda c: c.roll_back(-1), ValueError, "count is -1"),
    (lambda c: c.reorder([0, 2]), IndexError, "row 2 is not among the cache's 2"),
    (lambda c: c.select([0, -2]), ValueError, "at most once"),
    (lambda c: c.select([0]).free(0), TypeError, "a selection cannot"),
    (lambda c: ph.attention(Q[:1], *c.read()), ValueError, "q has 1 batch rows"),
    (lambda c: ph.attention(Q[..., :5], *c.read()), ValueError, "k has head size 16"),
    (lambda c: ph.attention(Q.half(), *c.read()), TypeError, "expected one dtype"),
    (lambda c: ph.attention(Q, c.read()[0], V), TypeError, "expected one pair"),
    (lambda c: ph.attention(Q, c.read()[0], c.read()[1]), TypeError, "expected one pair"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_bad_call_raises_and_changes_nothing(call, error, message):
    cache = filled()
    with pytest.raises(error, match=message):
        call(cache)
    assert_formula(ph.attention(Q, *cache.read()), Q, K, V)


@pytest.mark.parametrize("change", [step, lambda c: c.roll_back(1), lambda c: c.reorder([1, 0])])
def test_outdated_keys_and_values_raise(change):
    cache = filled()
    stored = cache.read()
    change(cache)
    with pytest.raises(RuntimeError, match="the cache has changed"):
        ph.attention(Q, *stored)


def test_a_selection_outlives_other_rows_but_not_its_own():
    cache = filled()
    second = cache.select([1])
    cache.free(0)
    assert_formula(ph.attention(Q[1:], *second.read()), Q[1:], K[1:], V[1:])
    cache.free(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        second.read()


def test_queries_that_need_dropped_keys_raise():
    cache = filled(window=8)
    with pytest.raises(ValueError, match="window has dropped"):
        ph.attention(torch.randn(2, 6, 40, 16), *step(cache))


def test_queries_get_gradients_though_the_cache_moves_on():
    def ours(q):
        cache = filled()
        out = ph.attention(q, *cache.read())
        cache.roll_back(50)
        cache.append(V, K)
        return out

    compare(ours, lambda q: formula(q, K.to(q), V.to(q))[0], Q)


def test_a_cache_filled_in_inference_mode_goes_on_outside_it():
    with torch.inference_mode():
        cache = filled()
    assert ph.attention(Q, *step(cache)).isfinite().all()


def test_autocast():
    with torch.autocast("cpu"):
        cache = filled()
        out = ph.attention(Q, *cache.read())
    assert cache.nbytes == 112 * TOKEN
    assert_formula(out, Q.bfloat16(), K.bfloat16(), V.bfloat16())


def test_explain():
    assert "decode" in ph.explain(Q, *filled(window=8).read()).reason


def test_decoding_under_torch_compile_does_not_keep_recompiling():
    torch.compiler.reset()
    cache, outs = ph.KVCache(page_size=16, window=9), []

    @torch.compile(backend="aot_eager")
    def decode(x):
        return ph.attention(x * 2, *cache.append(x, x + 1), mask=ph.masks.causal()).sin()

    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        outs = [decode(x) for x in K.split(1, dim=2)]
    expected = ph.attention(K * 2, K, K + 1, mask=ph.masks.causal() & ph.masks.window(9))
    torch.testing.assert_close(torch.cat(outs, dim=2), expected.sin())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_goes_on_by_itself_and_holds_only_its_tokens(duplicate):
    cache = filled()
    cache.roll_back(7)
    with torch.inference_mode():
        other = duplicate(cache)
    assert other._pool.data[1].count_nonzero() == V[:, :, :93].numel()
    cache.append(V, K)
    assert_formula(ph.attention(Q, *other.append(K[:, :, 93:], V[:, :, 93:])), Q, K, V)


def test_the_callers_tensors_may_be_reused_at_once():
    k, v = K.clone(), V.clone()
    stored = ph.KVCache().append(k, v)
    v.zero_()
    assert_formula(ph.attention(Q, *stored), Q, K, V)


@pytest.mark.parametrize("offset", [10, [3, 98]])
def test_the_window_follows_q_offset(offset):
    _, _, i, j = indices(Q, K, offset)
    out = ph.attention(Q, *filled(window=8).read(), mask=ph.masks.causal(), q_offset=offset)
    assert_formula(out, Q, K, V, seen=(j <= i) & (i - j < 8))
