"""Tracing, evaluating and differentiating single functions, against PyTorch running them itself."""

import pytest
import torch
from checks import name_of
from elementwise import FLOATS, INTEGERS, SPECIAL, UNDEFINED_AT_INFINITY, function, integer_pairs
from truth import assert_accurate

from polyhead.graph import compound, conversions, functions
from polyhead.graph.evaluate import evaluate
from polyhead.graph.expr import FUNCTIONS, Tape
from polyhead.graph.gradient import differentiate
from polyhead.graph.program import Program

FLOAT_SOURCES = [source for _, sources in FLOATS.values() for source in sources]
INTEGER_SOURCES = [source for sources in INTEGERS.values() for source in sources]


def traced(source, x, y):
    """The program of a function of the score `x` and a captured `y`, its inputs, and its dtype."""
    tape = Tape()
    result = function(source)(tape.input("score", x.dtype), tape.load(y, [tape.input("k")]))
    program = Program(tape.text(None, result, None), tape.tensors, tape.integers, tape.reals, 1.0, 1.0)
    return program, {"score": x, "k": torch.arange(len(y))}, result.dtype


def through_the_graph(source, x, y):
    program, inputs, dtype = traced(source, x, y)
    return evaluate(program.graph, program.graph.score, program, inputs).to(dtype).expand(x.shape)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=name_of)
@pytest.mark.parametrize("source", INTEGER_SOURCES)
def test_integers(source, dtype):
    x, y = torch.cartesian_prod(*integer_pairs(dtype)).T
    got, expected = through_the_graph(source, x, y), function(source)(x, y)
    assert got.dtype == expected.dtype
    assert torch.equal(got, expected)


@pytest.mark.parametrize("source", [s for s in FLOAT_SOURCES if s not in UNDEFINED_AT_INFINITY])
def test_special_floats(source):
    for x, y in torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).view(len(SPECIAL), -1, 2).mT:
        plain = function(source)(x, y)
        exact = function(source)(x.double(), y.double()).float().double()  # It may overflow in float32.
        assert_accurate(through_the_graph(source, x, y), exact, plain, what=f"at {x[0]}")


@pytest.mark.parametrize(
    "source", [s for name in ("arithmetic", "choices", "activations") for s in FLOATS[name][1]]
)
def test_gradients_at_ties_and_corners(source):
    x, y = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 0.5, 1.0, 6.0, 90.0, -90.0])] * 2).T
    program, inputs, _ = traced(source, x, y)
    gradient, inputs["grad"] = differentiate(program.graph, (0,)), torch.ones_like(x)
    of_y = [node for _, node in gradient.loads]
    got = [
        sum((evaluate(gradient.graph, node, program, inputs) for node in nodes), torch.zeros_like(x))
        for nodes in ([gradient.score], of_y)
    ]
    exact, plain = (
        torch.func.vjp(function(source), x.to(dtype), y.to(dtype))[1](torch.ones_like(x, dtype=dtype))
        for dtype in (torch.float64, torch.float32)
    )
    for values in zip(got, exact, plain, strict=True):
        assert_accurate(*values, gradient=True)


@pytest.mark.parametrize(
    "source", ["x + y", "x * 2", "x * 0.5", "x / y", "x.exp()", "torch.where(x > 0, y, 2)"]
)
def test_dtypes_promote_as_in_pytorch(source):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.half, torch.bfloat16]
    for first in (*dtypes, torch.float32):
        for second in (*dtypes, torch.float64):
            x, y = torch.ones(1, dtype=first), torch.ones(1, dtype=second)
            assert traced(source, x, y)[2] == function(source)(x, y).dtype, (first, second)


def test_every_traceable_function_has_a_case(monkeypatch):
    used, table = set(), dict(FUNCTIONS)

    def recording(name):
        return lambda *args, **kwargs: used.add(table[name]) or table[name](*args, **kwargs)

    for name in table:
        monkeypatch.setitem(FUNCTIONS, name, recording(name))
    for source in [*FLOAT_SOURCES, "x.double() * x.dim() * len(x.size()) * x.is_floating_point()"]:
        traced(source, torch.ones(1), torch.ones(1))
    for source in INTEGER_SOURCES:
        traced(source, *torch.ones(2, 1, dtype=torch.int64))
    elementwise = [module.__name__ for module in (compound, conversions, functions)]
    assert not [name for name, x in table.items() if x.__module__ in elementwise and x not in used]
