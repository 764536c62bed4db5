"""The operators under opcheck, torch.compile and torch.export."""

import operator
import shutil

import pytest
import torch
from checks import compare, inputs, randn, results
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from truth import assert_accurate, formula

import polyhead as ph
from polyhead import masks, operators, scores
from polyhead.functional import prepare


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_like_eager(compiled, function, *tensors):
    """Eager calls are held to the formula elsewhere."""
    floats = [x for x in tensors if isinstance(x, torch.Tensor)]
    rest = tensors[len(floats) :]
    cotangents = [torch.randn_like(y) for y in results(lambda *x: function(*x, *rest), floats)[0]]

    def run(function):
        torch.manual_seed(1)
        outputs, grads = results(lambda *x: function(*x, *rest), floats, cotangents)
        return outputs + grads

    for got, expected in zip(run(compiled), run(function), strict=True):
        assert got.dtype == expected.dtype
        assert_accurate(got, expected.double(), expected)


@pytest.mark.parametrize("case", ["plain", "everything"])
def test_opcheck(case):
    q, k, v = inputs(heads=6, kv_heads=2)
    options = {}
    if case == "everything":
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        bias = randn(19, 37, like=q).requires_grad_()
        options = {
            "mask": masks.padding([5, 9]),
            "bias": bias,
            "score_mod": scores.softcap(3),
            "dropout": 0.25,
        }
    text, tensors, integers, reals, *scales, _ = prepare(q, k, v, **options)[3]
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    checks = torch.library.opcheck(
        operators.attention, (*leaves, text, list(tensors), list(integers), list(reals), *scales)
    )
    assert set(checks.values()) == {"SUCCESS"}

    fields = (text, [x.detach() for x in tensors], list(integers), list(reals), *scales)
    out, lse, stats = operators.attention(q, k, v, *fields)
    slots = [slot for slot, x in enumerate(tensors) if x.requires_grad]
    arguments = (torch.randn_like(out), torch.randn_like(lse) if slots else None, q, k, v, out, stats)
    checks = torch.library.opcheck(operators.attention_backward, (*arguments, *fields, slots))
    assert set(checks.values()) == {"SUCCESS"}


OFF_THE_GRID = ~masks.dilated(3, 2)  # The compiler takes `~` of tensors only.


def whole_numbers(t):
    return (t.detach().abs() * 3).long()


def user_functions(q, k, t):
    ids = whole_numbers(t)

    def mask(b, h, i, j):
        return (ids[0, i] == ids[h][j]) | ~(j % 3 > 0) | (ids[1, :2] == j).any()

    def score_mod(score, b, h, i, j):
        gain = torch.nn.functional.softplus(t[h, (i - j).abs()])
        return torch.where(i > 2, torch.tanh(score / 2.5) * gain, score.clamp(max=1)) + t[0, 0] * score

    return {"mask": mask, "score_mod": score_mod}


# Options, from q, k and a learned tensor t of shape (heads, keys).
OPTIONS = {
    "plain": lambda q, k, t: {},
    "window": lambda q, k, t: {
        "mask": masks.prefix(k.shape[2] // 9) & masks.window(k.shape[2] // 3),
        "q_offset": k.shape[2] // 2,
    },
    "tensors": lambda q, k, t: {"mask": t[0] > -1, "bias": t[:, None], "sinks": t[:, 0], "scale": 0.3},
    "dropout": lambda q, k, t: {"dropout": 0.25, "mask": masks.causal(), "q_offset": whole_numbers(t)[0, :2]},
    "padding": lambda q, k, t: {"mask": masks.padding([11, 30]) & masks.documents(whole_numbers(t)[:2])},
    "sparse": lambda q, k, t: {
        "mask": masks.documents(cu_seqlens=[0, 9, 30]) & masks.prefix(4) & OFF_THE_GRID
        | masks.global_tokens(t[0] > 1)
        | masks.blocks(t[:, :3] > 0, 32)
    },
    "scores": lambda q, k, t: {
        "score_mod": scores.chain(
            scores.alibi(),
            scores.softcap(5.0),
            scores.relative_bias(t.T[:8], max_distance=9),
            scores.relative_keys(q, t[:, :16]),
        )
    },
    "functions": user_functions,
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", OPTIONS)
def test_one_graph_with_gradients(name, dynamic):
    def function(q, k, v, t):
        return ph.attention_with_lse(q, k, v, **OPTIONS[name](q, k, t))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=counter)
    for queries, keys in [(19, 37), (23, 41) if dynamic else (19, 37)]:
        with torch.compiler.set_stance("default" if not counter.graphs else "fail_on_recompile"):
            assert_like_eager(compiled, function, *inputs(queries=queries, keys=keys), torch.randn(3, keys))
    assert "polyhead.attention" in counter.graphs[-1].code


OPERATORS = [
    *(
        f"{x} {op} {y}"
        for op in [
            "+",
            "-",
            "*",
            "/",
            "//",
            "%",
            "**",
            "&",
            "|",
            "^",
            "<<",
            ">>",
            "<",
            "<=",
            ">",
            ">=",
            "==",
            "!=",
        ]
        for x, y in ("xn", "nx")
    ),
    *(
        "x < n / 2",
        "n / 2 * x",
        "~x",
        "-x",
        "+x",
        "abs(x - n)",
        "abs(row - x).sum()",
        "x.clamp(1, n)",
        "(x / 2).clamp(1, n)",
        "x == y",
    ),
    *("operator.iadd(x + 0, n)", "operator.iand(x < n, y > 0)", "operator.itruediv(x / 1, n)"),
    *("row[0] < x", "x > row[0]", "row[1] - x", "(row == x[None]).any()", "(row[:2] * x).sum()"),
    *(
        "torch.where(x > n, x, 0.5)",
        "torch.nn.functional.softplus(x / 2, threshold=n)",
        "x.new_ones((), dtype=x.dtype) + x",
    ),
]


def test_every_operator_with_a_symbolic_number():
    values = eval(f"lambda x, y, n, row: [{', '.join(OPERATORS)}]", globals())

    def function(q, k, v, row):
        def score_mod(score, b, h, i, j):
            terms = values(j % 7 + 1, i % 3, q.shape[2] // 6, row)
            return score + sum(terms).sin()

        return ph.attention(q, k, v, score_mod=score_mod)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(compiled, function, *inputs(), torch.tensor([2.0, 5.0, 7.0]))


def test_captured_values_are_never_stale():
    width, table = 5, torch.randn(37)

    def function(q, k, v):
        return ph.attention(
            q,
            k,
            v,
            mask=lambda b, h, i, j: abs(i - j) < width,
            score_mod=lambda s, b, h, i, j: s * gain + table[j],
        )

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for width, gain in [(5, 0.5), (9, 0.5), (3, 2.0)]:  # noqa: B007
        table.normal_()
        assert_like_eager(compiled, function, *inputs())


def test_a_mask_object_made_outside():
    mask = masks.causal() & masks.padding([11, 30])

    def function(q, k, v):
        return ph.attention(q, k, v, mask=mask)

    assert_like_eager(torch.compile(function, fullgraph=True, backend="aot_eager"), function, *inputs())


def test_the_drop_in_under_autocast():
    @torch.autocast("cpu")
    def function(q, k, v):
        return ph.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True)

    assert_like_eager(torch.compile(function, fullgraph=True, backend="aot_eager"), function, *inputs())


def test_the_reference_is_one_graph_too():
    def function(q, k, v, t):
        return ph.attention(q, k, v, mask=masks.padding([11, 30]), score_mod=scores.alibi(t))

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_like_eager(compiled, function, *inputs(dtype=torch.float64), torch.rand(3).double())


@pytest.mark.filterwarnings("ignore::polyhead.FallbackWarning")
@pytest.mark.parametrize(
    "term", [lambda row: row[0].asinh(), lambda row: operator.sub(*row)], ids=["asinh", "unpacking"]
)
def test_what_cannot_be_fused_still_gives_the_answer(term):
    def function(q, k, v, t):
        return ph.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * term(t[h]))

    def truth(q, k, v, t):
        return formula(q, k, v, score_mod=lambda s, b, h, i, j: s * term(t.T).view(3, 1, 1))[0]

    compare(torch.compile(function, backend="aot_eager"), truth, *inputs(), torch.rand(3, 2))


def test_fullgraph_names_what_cannot_be_fused():
    def function(q, k, v):
        return ph.attention(q, k, v, score_mod=lambda score, *_: score.asinh())

    with pytest.raises(RuntimeError, match="cannot be fused because it uses `asinh`"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs())


@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
def test_inductor_keeps_to_the_strides_of_the_operators():
    def function(q, k, v, bias):
        return ph.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=masks.causal(), bias=bias)

    tensors = [x.transpose(1, 2).contiguous() for x in inputs()]
    assert_like_eager(torch.compile(function, fullgraph=True), function, *tensors, torch.randn(37))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_free_length(strict):
    class Block(torch.nn.Module):
        def forward(self, x):
            return ph.attention(x, x, x, mask=masks.causal() & masks.window(7), score_mod=scores.alibi())

    length = torch.export.Dim("length", max=4096)
    exported = torch.export.export(Block(), inputs()[:1], dynamic_shapes=[{2: length}], strict=strict)
    assert_like_eager(exported.module(), Block(), inputs(queries=53)[0])


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (1, torch.Tensor.half, "expected one dtype"),
        (1, lambda k: k[:, :, :5], "expected that of k, 5"),
        (2, lambda v: v[:1], "recorded without broadcasting"),
        (3, torch.Tensor.half, "torch.float16.*recorded with.*torch.float32"),
        (3, lambda bias: bias[0], r"\(1, torch.float32\).*recorded with.*\(2, torch.float32\)"),
    ],
)
def test_a_recorded_graph_refuses_other_inputs(at, change, message):
    tensors = [*inputs(), torch.randn(19, 37)]
    recorded = make_fx(lambda q, k, v, bias: ph.attention(q, k, v, bias=bias))(*tensors)
    tensors[at] = change(tensors[at])
    with pytest.raises((ValueError, TypeError), match=message):
        recorded(*tensors)


def test_the_backward_operator_refuses_a_gradient_of_another_shape():
    q, k, v = inputs()
    fields = (prepare(q, k, v)[3].text, [], [], [], 1.0, 1.0)
    out, _, stats = operators.attention(q, k, v, *fields)
    with pytest.raises(ValueError, match=r"grad_out is torch.float32 of shape \(1, 3, 19, 16\), expected"):
        operators.attention_backward(out[:1], None, q, k, v, out, stats, *fields, [])
