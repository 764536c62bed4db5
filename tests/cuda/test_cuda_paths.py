"""The ways through the CUDA back end that depend on the card or on size, each at a small size."""

import math

import pytest
import torch
from checks import assert_formula, check, indices, inputs, name_of, randn, results

import polyhead as ph
from polyhead.cuda import attend, hardware, launch, scheduling

both_cards = pytest.mark.parametrize("card", [hardware.A100, hardware.H100], ids=["ampere", "hopper"])


def band(b, h, i, j):
    return (j <= i + 30) & (i - j < 50)


def names(launches):
    return [name for name, *_ in launches]


@both_cards
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"),
    [(torch.bfloat16, 128, 128), (torch.float16, 40, 200), (torch.float32, 64, 24)],
    ids=name_of,
)
def test_each_cards_tiles(backend, pretend, card, dtype, dim, v_dim):
    pretend(card, processors=1)
    check(
        *inputs(backend, dtype, batch=1, heads=2, kv_heads=1, queries=133, keys=150, dim=dim, v_dim=v_dim),
        mask=band,
    )


@pytest.mark.parametrize(("processors", "served"), [(1, 4), (2, 2), (100, 1)])
def test_a_groups_heads_are_shared_out_to_fill_the_card(backend, pretend, launches, processors, served):
    pretend(hardware.H100, processors)
    check(*inputs(backend, torch.bfloat16, batch=1, heads=4, kv_heads=1, queries=70, keys=300), mask=band)
    assert [programs for name, programs, *_ in launches if name == "backward"] == [3 * 4 // served]


@pytest.mark.parametrize(("heads", "queries"), [(2, 1), (6, 2), (10, 15)])
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
def test_decoding_splits_the_keys(backend, pretend, launches, heads, queries, masked):
    pretend(hardware.H100, processors=8)
    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=heads, kv_heads=2, queries=queries, keys=830)
    mask = (lambda b, h, i, j: (j < 70 * h + i) | (j > 825 + h)) if masked else None
    check(q, k, v, mask=mask, gradients=False)
    assert names(launches) == ["decode", "merge"]


def test_many_splits_merge_in_steps_and_feed_the_backward_pass(backend, monkeypatch):
    monkeypatch.setattr(attend, "count_splits", lambda *args: 35)
    q, k, v = inputs(backend, batch=1, heads=2, kv_heads=1, queries=2, keys=35 * 64 + 5)
    check(
        q,
        k,
        v,
        mask=lambda b, h, i, j: (j % 1000 > 900) & (i + h > 0),
        score_mod=lambda s, b, h, i, j: s + j / 1024,
    )


def test_unused_cache_may_hold_nan_when_keys_are_split(backend, pretend):
    pretend(hardware.H100, processors=8)
    q, k, v = inputs(backend, torch.float16, batch=1, heads=4, kv_heads=1, queries=3, keys=700)
    k[:, :, 333:], v[:, :, 333:] = math.nan, math.inf
    got = ph.attention(q, k, v, mask=ph.masks.causal(), q_offset=330)
    _, _, i, j = indices(q, k[:, :, :333], 330)
    assert_formula(got, q, k[:, :, :333], v[:, :, :333], seen=j <= i)


@pytest.mark.parametrize("jobs", [1, 8, 100, 128, 140, 300, 5000])
def test_splits_fill_their_last_wave(jobs):
    programs = jobs * attend.count_splits(jobs, 10**6, 264)
    assert programs / (math.ceil(programs / 264) * 264) >= 0.9
    assert attend.count_splits(jobs, 7, 264) == 1


def test_nan_in_queries_that_see_nothing_stays_out_of_the_gradients(backend):
    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=2, kv_heads=1, queries=90)
    grad_out, seen = torch.ones_like(q), (torch.arange(90, device=backend) % 7 != 3)[:, None]

    def gradients(filler):
        spoiled = q.where(seen, filler), k, v
        return results(lambda *x: ph.attention(*x, mask=seen), spoiled, [grad_out.where(seen, filler)])[1]

    torch.testing.assert_close(gradients(math.nan), gradients(0.0))


def test_a_long_call_is_planned_in_pieces(backend, monkeypatch, launches):
    monkeypatch.setattr(scheduling, "TABLE_ENTRIES", 1)
    q, k, v = inputs(backend, torch.bfloat16, batch=2, heads=1, queries=140, keys=150)
    check(q, k, v, mask=lambda b, h, i, j: j < i + 40 * b)
    assert names(launches).count("prefill") == names(launches).count("backward") == 2


@pytest.mark.parametrize("kind", ["window", "documents", "tensor"])
def test_the_plan_lists_exactly_the_tiles_that_show_something(backend, launches, kind):
    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=1, queries=384, keys=384)
    _, _, i, j = indices(q, k)
    ids = (torch.arange(384, device=backend) + 20) // 170
    seen = (abs(i - j) < 130 if kind == "window" else ids[i] == ids[j])[0, 0]
    mask = {"window": ph.masks.window(130), "documents": ph.masks.documents(ids), "tensor": seen}[kind]
    ph.attention(q, k, v, mask=mask)
    _, _, (schedule, *_), spec = launches[0]
    tiles = seen.view(-1, spec.queries, 384 // spec.keys, spec.keys)
    for (count, *entries), row in zip(schedule.table.view(len(tiles), -1).tolist(), tiles, strict=True):
        shown = [(n, tile) for n, tile in enumerate(row.unbind(1)) if tile.any()]
        assert entries[:count] == [2 * n + (not tile.all()) for n, tile in shown]


def test_a_plan_of_more_tiles_than_one_evaluation_settles(backend, pretend):
    pretend(hardware.A100, processors=1)
    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=1, queries=17, keys=17000)
    check(q, k, v, mask=lambda b, h, i, j: j % 8400 < 70 + i, gradients=False)


@both_cards
def test_deterministic_gradients(backend, pretend, launches, deterministic, card):
    pretend(card, processors=4)
    q, k, v = inputs(backend, torch.bfloat16, batch=1, heads=2, kv_heads=1, queries=40, keys=300)

    def score(s, b, h, i, j, table, slopes):
        return s * slopes[h] + table[(j - i).clamp(-4, 4)]

    check(q, k, v, score_mod=score, captured=[randn(9, like=q), randn(2, like=q)])
    assert [programs for name, programs, *_ in launches if name == "backward"] == [4, 4]  # For six tiles.


@pytest.mark.parametrize("size", [1.0, 2.0**-60, 2.0**60])
def test_deterministic_sums_keep_their_precision_at_any_size(backend, deterministic, size):
    q, k, v = inputs(backend, heads=1)
    bias, grad_out = randn(37, like=q), randn(*q.shape, like=q)

    def gradient(factor):
        return results(lambda x: ph.attention(q, k, v, bias=x), [bias], [grad_out * factor])[1][0]

    check(q, k, v, bias=bias)
    assert torch.equal(gradient(size), gradient(1.0) * size)
    assert gradient(math.nan).isnan().all()


@pytest.mark.parametrize("keys", [48, 45])
def test_dense_tensors_are_read_aligned_where_they_are(backend, launches, keys):
    q, k, v = inputs(backend, torch.float16, keys=keys)
    check(q, k, v, bias=randn(3, 19, keys, like=q), mask=randn(2, 1, 19, keys, like=q) > -1)
    assert {len(spec.key.variant.aligned) for *_, spec in launches} == {2 if keys == 48 else 0}


@pytest.mark.parametrize("factor", [2**27 - 1, 2**27, -(2**31), 2**31 + 5, 2**50])
def test_integers_are_narrowed_only_where_they_fit(backend, factor):
    def mask(b, h, i, j):
        return ((i + factor) * (j + 1) + factor - j) % 5 != 0

    check(*inputs(backend, batch=1, heads=1), mask=mask, gradients=False)


def test_lengths_and_numbers_do_not_change_what_is_compiled(backend, launches):
    def compiled(heads, queries, keys, window):
        launches.clear()
        q, k, v = inputs(
            backend, torch.bfloat16, batch=1, heads=heads, kv_heads=1, queries=queries, keys=keys, dim=24
        )
        results(lambda *x: ph.attention(*x, mask=ph.masks.window(window), scale=1 / window), (q, k, v), [q])
        return {
            (name, spec, launch._type_of(args), tuple(launch._divisors(args)))
            for name, _, args, spec in launches
        }

    assert compiled(1, 17, 1, 1) == compiled(2, 32, 144, 16) == compiled(1, 65, 33, 7)


def test_one_token_needs_no_causal_mask(backend, launches):
    q, k, v = inputs(backend, queries=1)
    assert_formula(ph.attention(q, k, v, mask=ph.masks.causal()), q, k, v)
    assert [spec.masked for *_, spec in launches] == [False]


@pytest.mark.no_kernel
@pytest.mark.parametrize(("queries", "word"), [(16, "decoding"), (17, "prefill")])
def test_explain_names_the_kernel(backend, queries, word):
    found = ph.explain(*inputs(backend, queries=queries), mask=ph.masks.window(3))
    assert found.backend == "cuda"
    assert word in found.reason
