"""Functions that cannot be fused: the right answer and one warning, or an error that says what to write."""

import math
import warnings

import pytest
import torch
from checks import check, compare, inputs, randn
from truth import formula

import polyhead as ph
from polyhead import reference

EDGES = torch.tensor([-9, 0, 3, 11])
WIDE = torch.linspace(-1, 1, 37 * 23).view(37, 23)


class Reversed(torch.autograd.Function):
    """The identity, with the opposite gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Untouched(Reversed):
    @staticmethod
    def forward(x):
        return x


def partly_constant(score, *_):
    with torch.no_grad():
        gate = score.sigmoid()
    return score * gate


# What the warning names, the function, and the same for broadcast tensors where that differs.
SCORES = [
    ("lgamma", lambda s, b, h, i, j: s + torch.lgamma(s.abs() + 1), None),
    ("asinh", lambda s, b, h, i, j: s.asinh() + j, None),
    ("bucketize", lambda s, b, h, i, j: s * torch.bucketize(i - j, EDGES), None),
    ("round", lambda s, b, h, i, j: s + torch.round(j / 3, decimals=1), None),
    ("clamp_", lambda s, b, h, i, j: s + j.clamp_(max=5), lambda s, b, h, i, j: s + j.clamp(max=5)),
    ("shape (23,)", lambda s, b, h, i, j: s + WIDE[i] @ WIDE[j], lambda s, *_: s + WIDE[:19] @ WIDE.T),
    ("<class 'int'>", lambda s, b, h, i, j: s + (j / 4).to(int), None),
    ("real tensors", lambda s, b, h, i, j: s + torch.as_tensor(j % 3), None),
    ("autograd.Function", lambda s, *_: Reversed.apply(s), None),
    ("an autograd.Function", lambda s, *_: Untouched.apply(s), None),
    ("no_grad", partly_constant, None),
    ("float64", lambda s, *_: s.double().tanh(), None),
]


@pytest.mark.parametrize(("named", "score_mod", "true_score"), SCORES, ids=[case[0] for case in SCORES])
def test_score_function(named, score_mod, true_score):
    with pytest.warns(ph.FallbackWarning) as caught:
        check(*inputs(), score_mod=score_mod, true_score=true_score, mask=lambda b, h, i, j: j % 3 != b)
    assert [named in str(x.message) for x in caught if x.category is ph.FallbackWarning] == [True]


def test_mask_function_among_builtins_and_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 1000)
    i, j = torch.arange(19)[:, None], torch.arange(37)
    mask = ph.masks.causal() & (lambda b, h, i, j: torch.gcd(i, j) == 1)
    with pytest.warns(ph.FallbackWarning, match="mask cannot be fused because it uses `gcd`") as caught:
        check(*inputs(), mask=mask, seen=(j <= i + 18) & (torch.gcd(i, j) == 1))
    assert len(caught) == 1


def test_a_loop_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            ph.attention(*inputs(), score_mod=lambda score, *_: score.asinh())
    assert [warning.category for warning in caught] == [ph.FallbackWarning]


@pytest.mark.filterwarnings("ignore::polyhead.FallbackWarning")
@pytest.mark.parametrize("chunk", [2**22, 500])
def test_captured_tensors_get_gradients_and_hidden_positions_cannot_fail(monkeypatch, chunk):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", chunk)
    q, k, v = inputs()

    def score_mod(score, b, h, i, j, table):
        return score + table[h, i - j].asinh() * torch.log(i - j - 2)

    def true_score(score, b, h, i, j, table):
        return score_mod(score, b, h, (i - j).clamp(3, 6), 0, table)

    check(
        *(q, k, v),
        mask=lambda b, h, i, j: (i - j >= 3) & (i - j < 7),
        score_mod=score_mod,
        true_score=true_score,
        captured=[randn(3, 7, like=q)],
    )


@pytest.mark.filterwarnings("ignore::polyhead.FallbackWarning")
def test_an_index_out_of_range_raises_there_too():
    with pytest.raises(IndexError):
        ph.attention(*inputs(), score_mod=lambda score, b, h, i, j: score.asinh() + EDGES[j])


def test_the_reference_in_chunks_with_every_option(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 1000)
    monkeypatch.setattr(ph.dispatch, "refusal", lambda *args: ph.dispatch.Refusal("the test chose it"))
    q, k, v = inputs(heads=6, kv_heads=2)
    options = {"score_mod": lambda s, b, h, i, j: s * (i % 3), "q_offset": [2, 5]}
    seen = randn(19, 37, like=q) > 0
    compare(
        lambda q, k, v, bias: ph.attention_with_lse(q, k, v, mask=seen, bias=bias, **options),
        lambda q, k, v, bias: formula(q, k, v, seen=seen, bias=bias, **options),
        *(q, k, v, randn(19, 37, like=q)),
    )


@pytest.mark.parametrize(
    "mask",
    [
        lambda b, h, i, j: i > j if h == 0 else i < j,
        lambda b, h, i, j: i >= j and j > 0,
        lambda b, h, i, j: not i < j,
        lambda b, h, i, j: 0 <= i - j < 5,
        lambda b, h, i, j: max(i, j) < 5,
        lambda b, h, i, j: j in (1, 2),
    ],
)
def test_branching_suggests_where(mask):
    with pytest.raises(TypeError, match=r"torch\.where"):
        ph.attention(*inputs(), mask=mask)


@pytest.mark.parametrize(
    "use", [lambda h: [1, 2, 3][h], math.exp, float, int, lambda h: h.item(), lambda h: range(h), sum]
)
def test_arguments_are_not_python_numbers(use):
    with pytest.raises(TypeError, match="not Python numbers"):
        ph.attention(*inputs(), score_mod=lambda score, b, h, i, j: score + use(h))


def test_a_mistake_in_the_function_is_raised_as_it_is():
    with pytest.raises(KeyError, match="slope"):
        ph.attention(*inputs(), score_mod=lambda score, *_: score * {}["slope"])


def test_the_reference_in_chunks_notices_a_change_before_the_backward_pass(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 2**9)
    q, k, v = inputs(dtype=torch.float64)
    bias = randn(19, 37, like=q)
    out = ph.attention(q.requires_grad_(), k, v, bias=bias)
    bias.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore::polyhead.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_entry_sums_many_gradients(dtype):
    q, k, v = inputs(dtype=dtype, queries=300, keys=400)
    check(q, k, v, score_mod=lambda s, b, h, i, j, t: s.asinh() * t[h], captured=[randn(3, like=q)])
