"""Tensors and numbers that functions capture: indexing, gradients, changes between calls, and errors."""

import importlib

import pytest
import torch
from checks import both_layouts, both_passes, check, compare, indices, inputs, large, name_of, randn
from truth import formula

import polyhead as ph

# The table's shape, from the batch size, heads, queries and keys, and how a score function uses it.
TABLES = {
    "by_head": (lambda b, h, n, m: (h,), lambda s, b, h, i, j, t: s * t[h]),
    "by_key": (lambda b, h, n, m: (b, m), lambda s, b, h, i, j, t: s + t[b, j]),
    "by_distance": (lambda b, h, n, m: (h, n + m), lambda s, b, h, i, j, t: s + t[h, i - j]),
    "twice": (lambda b, h, n, m: (n + m,), lambda s, b, h, i, j, t: s * t[i] + t[-1 - j]),
    "scalar": (lambda b, h, n, m: (), lambda s, b, h, i, j, t: s * t),
    "by_query": (lambda b, h, n, m: (b, h, n), lambda s, b, h, i, j, t: s * t[b, h, i]),
    "transposed": (lambda b, h, n, m: (m, n), lambda s, b, h, i, j, t: s + t[j, i]),
    "colliding": (lambda b, h, n, m: (7,), lambda s, b, h, i, j, t: s + t[(i * j + h) % 7]),
    "constant_index": (lambda b, h, n, m: (h, 2), lambda s, b, h, i, j, t: s * t[h, 0] + t[h, -1] * (j % 2)),
    "replacing": (lambda b, h, n, m: (n, m), lambda s, b, h, i, j, t: t[i, j]),
}


@both_layouts
@pytest.mark.parametrize("name", [name if at < 4 else large(name) for at, name in enumerate(TABLES)])
def test_tables_and_their_gradients(backend, name, sizes):
    q, k, v = inputs(backend, **sizes)
    shape, score_mod = TABLES[name]
    table = randn(*shape(*q.shape[:3], k.shape[2]), like=q)
    check(q, k, v, score_mod=score_mod, captured=[table], mask=lambda b, h, i, j: j != i)


@pytest.mark.parametrize("dtype", [torch.bfloat16, large(torch.float16)], ids=name_of)
def test_tables_of_16_bits(backend, dtype):
    q, k, v = inputs(backend, dtype)
    check(q, k, v, score_mod=TABLES["by_distance"][1], captured=[randn(3, 56, like=q)])


@both_passes
@pytest.mark.parametrize("dtype", [torch.int32, large(torch.int64)], ids=name_of)
def test_nested_indices(backend, dtype, gradients):
    q, k, v = inputs(backend)
    kinds, pairs = (torch.randint(-5, 5, shape, dtype=dtype).to(backend) for shape in [(2, 37), (5, 5)])

    def score_mod(score, b, h, i, j, table):
        return score + table[pairs[kinds[b, i], kinds[b, j]], h]

    check(q, k, v, score_mod=score_mod, captured=[randn(5, 3, like=q)], gradients=gradients)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, large(torch.int16), large(torch.bool)], ids=name_of
)
def test_tables_of_narrow_integers(backend, dtype):
    table = torch.randint(-40000, 40000, (37,)).to(backend, dtype)

    def mask(b, h, i, j):
        return (table[i] + table[j]).long() % 7 + (table[j] > 0) < 4

    check(*inputs(backend), mask=mask, gradients=False)


def test_a_score_from_a_score(backend):
    q, k, v = inputs(backend)
    q, k = (q * 2).round(), (k * 2).round()  # Whole scores, so that rounding never changes the index.

    def score_mod(score, b, h, i, j, table):
        return score / 16 + table[score.long() % 11]

    check(q, k, v, score_mod=score_mod, captured=[randn(11, like=q)], scale=1.0)


def test_a_table_that_is_computed_inside_the_function(backend):
    q, k, v = inputs(backend)
    compare(
        lambda t: ph.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * t.exp()[h] + t[1] * j / 37),
        lambda t: formula(
            *(x.to(t.dtype) for x in (q, k, v)),
            score_mod=lambda s, b, h, i, j: s * t.exp()[h] + t[1] * j / 37,
        )[0],
        randn(3, like=q) / 4,
    )


def test_changes_in_place_and_rebinding_give_the_new_result(backend):
    q, k, v = inputs(backend)
    ids, slopes, width, gain = torch.arange(37, device=backend) // 9, randn(3, like=q), 5, 0.5

    def mask(b, h, i, j):
        return (ids[i] == ids[j]) | (j < width)

    def score_mod(score, b, h, i, j):
        return score * gain + slopes[h] * (j % 3)

    def check_now():
        check(q, k, v, mask=mask, score_mod=score_mod, gradients=False)

    check_now()
    ids.remainder_(2), slopes.data.neg_()
    check_now()
    ids, slopes = torch.arange(41, device=backend) // 4, randn(7, like=q)
    check_now()
    width, gain = 2**40, -1.5
    check_now()
    width, gain = 3.5, 2
    check_now()


@pytest.mark.parametrize("kind", ["padding", "cu_seqlens", "frozen", "tensor"])
def test_mask_objects_read_their_tensors_at_each_call(backend, kind):
    q, k, v = inputs(backend, queries=37)
    ends, j = torch.tensor([0, 11], device=backend), torch.arange(37, device=backend)
    table = j < 11
    mask = {
        "padding": lambda: ph.masks.padding(ends[1:]),
        "cu_seqlens": lambda: ph.masks.documents(cu_seqlens=ends),
        "frozen": lambda: ph.masks.frozen(lambda b, h, i, j: j < ends[h * 0 + 1]),
        "tensor": lambda: ph.masks.window(99) & table,
    }[kind]()
    for length in (11, 23):
        ends[1], table[:] = length, j < length
        seen = table[:, None] == table if kind == "cu_seqlens" else table
        check(q, k, v, mask=mask, seen=seen, gradients=False)


def test_backward_uses_the_numbers_of_its_own_forward(backend):
    gain = 0.5

    def ours(q, k, v):
        nonlocal gain
        out, gain = ph.attention(q, k, v, score_mod=lambda score, *_: score * gain), 7.0
        return out

    compare(ours, lambda *x: formula(*x, score_mod=lambda score, *_: score * 0.5)[0], *inputs(backend))


@both_passes
@both_layouts
def test_tables_may_end_where_the_sequences_do(backend, sizes, gradients):
    q, k, v = inputs(backend, **sizes)
    of_query, of_key = (torch.arange(x.shape[2], device=backend) // 50 for x in (q, k))

    def mask(b, h, i, j):
        return (of_query[i] <= of_key[j]) & (100 // (k.shape[2] - j) >= 0) & (100 % (q.shape[2] - i) >= 0)

    def score_mod(score, b, h, i, j, table):
        return score + table[i + j]

    table = randn(q.shape[2] + k.shape[2] - 1, like=q)
    check(q, k, v, mask=mask, score_mod=score_mod, captured=[table], gradients=gradients)


@both_layouts
def test_a_score_function_may_fail_where_the_mask_hides_it(backend, sizes):
    q, k, v = inputs(backend, **sizes)

    def score_mod(score, b, h, i, j, table):
        return score + table[j - i] * (j - i + 1).log() + 5 // (j - i + 1)

    def true_score(score, b, h, i, j, table):
        return score_mod(score, b, h, 0, (j - i).clamp(0, 6), table)

    check(
        q,
        k,
        v,
        mask=lambda b, h, i, j: (j >= i) & (j < i + 7),
        score_mod=score_mod,
        true_score=true_score,
        captured=[randn(7, like=q)],
    )


# From the indices and the last query and key, an index outside a table of five entries.
STRAY = {
    "last_element": lambda b, h, i, j, n, m: 5 * ((i == n) & (j == m)),
    "last_key": lambda b, h, i, j, n, m: j - m + 5,
    "last_query": lambda b, h, i, j, n, m: 5 * (i == n),
    "below": lambda b, h, i, j, n, m: -5 - (j == 1).long(),
    "batch": lambda b, h, i, j, n, m: b + 4,
    "head": lambda b, h, i, j, n, m: h + 4,
    "far": lambda b, h, i, j, n, m: (i + j) * 2**40,
    "wraps_in_32_bits": lambda b, h, i, j, n, m: j * 2**32,
}


def _expect(error, backend, call):
    with pytest.raises(error):
        call()
        if backend.type == "cuda":  # A call does not wait for its kernel.
            importlib.import_module("polyhead.cuda").synchronize()


@both_layouts
@pytest.mark.parametrize("argument", ["mask", "score_mod"])
@pytest.mark.parametrize("name", [name if at < 1 else large(name) for at, name in enumerate(STRAY)])
def test_an_index_out_of_range_raises(backend, name, argument, sizes):
    q, k, v = inputs(backend, **sizes)
    table = q.new_ones(5)

    def read(*at):
        return table[STRAY[name](*at, q.shape[2] - 1, k.shape[2] - 1)]

    function = (lambda *at: read(*at) > 0) if argument == "mask" else (lambda score, *at: score + read(*at))
    _expect(IndexError, backend, lambda: ph.attention(q, k, v, **{argument: function}))
    check(q, k, v, gradients=False)


@pytest.mark.parametrize("shape", [(3, 36), large((2, 37)), (0, 37)], ids=name_of)
def test_each_dimension_is_checked(backend, shape):
    q, k, v = inputs(backend)
    table = q.new_ones(9, 41)[: shape[0], : shape[1]]  # The memory beyond it is there to be read.
    _expect(IndexError, backend, lambda: ph.attention(q, k, v, mask=lambda b, h, i, j: table[h, j] > 0))


def test_integer_division_by_zero_raises(backend):
    q, k, v = inputs(backend)
    _expect(ZeroDivisionError, backend, lambda: ph.attention(q, k, v, mask=lambda b, h, i, j: i % j == 0))


def test_numpy_numbers(backend):
    numpy = pytest.importorskip("numpy")
    q, k, v = inputs(backend)
    width, gain = numpy.int64(5), numpy.float32(0.5)
    check(
        *(q, k, v),
        mask=ph.masks.window(width) | (lambda b, h, i, j: width > j),
        seen=(lambda b, h, i, j: ((i + 18 - j).abs() < 5) | (j < 5))(*indices(q, k)),
        score_mod=lambda score, *_: gain * score - score / numpy.sqrt(16),
        true_score=lambda score, *_: score / 4,
        gradients=False,
    )


@both_layouts
@pytest.mark.parametrize("kind", ["both", "keys", "queries"])
def test_a_mask_from_a_table_of_kinds(backend, kind, sizes):
    q, k, v = inputs(backend, **sizes)
    ids = (torch.arange(k.shape[2]) // 50 % 7).to(backend)
    allowed = (torch.rand(k.shape[2], k.shape[2]) < 0.5).to(backend)
    masks = {
        "both": lambda b, h, i, j: allowed[ids[i], ids[j]],
        "keys": lambda b, h, i, j: allowed[i, ids[j]],
        "queries": lambda b, h, i, j: allowed[ids[i], j],
    }
    check(q, k, v, mask=masks[kind], gradients=False)
