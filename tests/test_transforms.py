"""Autocast, vmap, torch.func, higher derivatives and forward mode."""

import pytest
import torch
from checks import assert_formula, compare, inputs, randn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from truth import formula

import polyhead as ph
from polyhead import reference

SEEN = torch.ones(19, 37, dtype=torch.bool).tril(18)
SEEN[5] = False
KINDS = torch.arange(37) % 2


def score_mod(table):
    return lambda score, b, h, i, j: score.tanh() * table[h, KINDS[j]] + b * j / 37


def ours(q, k, v, bias, table, sinks=None):
    return ph.attention_with_lse(q, k, v, mask=SEEN, bias=bias, score_mod=score_mod(table), sinks=sinks)


def truth(q, k, v, bias, table, sinks=None):
    return formula(q, k, v, seen=SEEN, bias=bias, score_mod=score_mod(table), sinks=sinks)


def tensors():
    q, k, v = inputs(heads=6, kv_heads=2)
    return q, k, v, randn(19, 37, like=q), randn(6, 2, like=q)


def loss(function, outputs=2):
    return lambda *x: sum(y.clamp(min=-9).sin().sum() for y in function(*x)[:outputs])


def check_transform(transform, *arguments, gradients=False):
    compare(transform(ours), transform(truth), *arguments, gradients=gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_computes_in_its_dtype(dtype):
    q, k, v = inputs()
    compare(
        torch.autocast("cpu", dtype)(ph.attention),
        lambda *x: formula(*(y if y.dtype == torch.float64 else y.to(dtype) for y in x))[0],
        *(q, k, v.to(dtype)),
    )


def test_autocast_leaves_float64_and_the_reference_alone():
    q, k, v = inputs(dtype=torch.bfloat16)
    with pytest.warns(ph.FallbackWarning):
        expected = ph.attention(q, k, v, score_mod=lambda score, *_: score.asinh())
    with torch.autocast("cpu"), pytest.warns(ph.FallbackWarning):
        assert torch.equal(ph.attention(q, k, v, score_mod=lambda score, *_: score.asinh()), expected)
        assert ph.attention(q.double(), k.double(), v.double()).dtype == torch.float64


@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0, 0), (2, None, None, None, None), (None, 4, 0, None, None), (None, None, None, 1, 0)]
)
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "reference"])
def test_vmap(monkeypatch, fused, dims):
    if not fused:
        monkeypatch.setattr(ph.dispatch, "refusal", lambda *args: ph.dispatch.Refusal("the test chose it"))
    samples = zip(*(tensors() for _ in range(3)), strict=True)
    stacked = [x[0] if dim is None else torch.stack(x, dim) for x, dim in zip(samples, dims, strict=True)]
    check_transform(lambda function: torch.vmap(function, dims), *stacked, gradients=True)


def test_vmap_over_what_a_mask_captures():
    q, k, v = inputs()
    lengths = torch.tensor([[3, 37], [0, 11], [20, 1]])
    outs = torch.vmap(lambda n: ph.attention(q, k, v, mask=ph.masks.padding(n)))(lengths)
    for out, n in zip(outs, lengths, strict=True):
        assert_formula(out, q, k, v, seen=torch.arange(37) < n.view(2, 1, 1, 1))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_with_dropout(randomness):
    q, k, v = inputs()
    mapped = torch.vmap(lambda q: ph.attention(q, k, v, dropout=0.5), randomness=randomness)
    assert torch.equal(*mapped(torch.stack([q, q]))) == (randomness == "same")


def test_func_grad():
    check_transform(lambda function: torch.func.grad(loss(function), tuple(range(5))), *tensors())


def test_gradients_per_sample():
    q, *rest = tensors()

    def per_sample(function):
        return torch.vmap(torch.func.grad(loss(function), (0, 1, 4)), (0, None, None, None, None))

    check_transform(per_sample, torch.stack([q, q.flip(2)]), *rest)


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_jacobians(jacobian):
    check_transform(lambda function: jacobian(lambda *x: function(*x)[0][0, :, 7, 0], 4), *tensors())


@pytest.mark.parametrize("chunk", [2**22, 3000])
@pytest.mark.parametrize("outputs", [1, 2], ids=["out", "out_and_lse"])
def test_second_derivatives(monkeypatch, outputs, chunk):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", chunk)

    def first_derivatives(function):
        def derivatives(*x):
            x = [y if y.requires_grad else y.detach().requires_grad_() for y in x]
            return torch.autograd.grad(loss(function, outputs)(*x), x, create_graph=True)

        return derivatives

    check_transform(first_derivatives, *tensors(), gradients=True)


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
def test_hessian(outer):
    check_transform(lambda function: outer(torch.func.grad(loss(function), 4), 4), *tensors())


@pytest.mark.parametrize("chunk", [2**22, 3000])
def test_forward_mode(monkeypatch, chunk):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", chunk)

    def tangents(function):
        def run(*x):
            with forward_ad.dual_level():
                duals = function(*map(forward_ad.make_dual, x[:6], x[6:]))
                return [forward_ad.unpack_dual(y).tangent for y in duals]

        return run

    check_transform(tangents, *tensors(), torch.randn(6), *tensors(), torch.randn(6))


def test_gradients_of_a_tangent_computed_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 500)

    def by_hand(q, k, v):  # PyTorch cannot differentiate the tangent of its logsumexp.
        weights = (q @ k.mT / q.shape[3] ** 0.5).exp()
        return weights @ v / weights.sum(dim=3, keepdim=True)

    def tangent(function):
        def run(q, k, v, direction):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(function(forward_ad.make_dual(q, direction), k, v)).tangent

        return run

    compare(tangent(ph.attention), tangent(by_hand), *torch.randn(4, 1, 2, 37, 8), gradients=True)


def test_gradcheck_in_float64():
    q, k, v = inputs(dtype=torch.float64, batch=1, heads=2, kv_heads=1, queries=3, keys=5, dim=2)
    leaves = [x.requires_grad_() for x in (q, k, v, randn(2, like=q), randn(2, like=q))]

    def function(q, k, v, slopes, sinks):
        score_mod = ph.scores.chain(ph.scores.softcap(3), ph.scores.alibi(slopes))
        return ph.attention_with_lse(q, k, v, mask=ph.masks.causal(), score_mod=score_mod, sinks=sinks)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_changing_a_captured_tensor_before_backward_raises():
    q, k, v, bias, table = tensors()
    out, _ = ours(q.requires_grad_(), k, v, bias, table)
    table.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_values(mode, dtype):
    with mode():
        q, k = torch.empty(2, 6, 19, 16, dtype=dtype), torch.empty(2, 3, 37, 16, dtype=dtype)
        mask = ph.masks.documents(cu_seqlens=torch.zeros(3, dtype=torch.int64)) & ph.masks.dilated(3, 2)
        out, lse = ph.attention_with_lse(q, k, k[..., :7], mask=mask, score_mod=ph.scores.alibi())
    assert (out.shape, lse.shape, out.device) == ((2, 6, 19, 7), (2, 6, 19), q.device)


@pytest.mark.parametrize("outputs", [1, 2])
def test_vectorized_jacobian(outputs):
    def jacobian(function):
        def totals(*x):
            return sum(y.clamp(min=-9).sin().flatten(1).sum(1) for y in function(*x)[:outputs])

        return lambda *x: torch.autograd.functional.jacobian(totals, x, vectorize=True)

    check_transform(jacobian, *tensors())


def test_functionalize():
    check_transform(torch.func.functionalize, *tensors())


def test_vmap_over_no_samples():
    q, k, v = inputs()
    none = q.new_empty(0, *q.shape)
    assert torch.vmap(lambda q: ph.attention(q, k, v, mask=SEEN))(none).shape == (0, *q.shape[:3], v.shape[3])
    assert torch.vmap(torch.func.grad(lambda q: ph.attention(q, k, v).sum()))(none).shape == none.shape


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_names_what_to_use():
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(ph.attention, tuple(inputs()))


def test_lazily_negated_tensors():
    def negated(function):
        return lambda *x: function(*[torch._neg_view(y) for y in x])

    check_transform(negated, *tensors())
    check_transform(negated, *tensors(), gradients=True)


def test_a_gradient_of_lazy_zeros():
    q, k, v = inputs()
    ph.attention(q.requires_grad_(), k, v).sgn().sum().backward()
    assert torch.equal(q.grad, torch.zeros_like(q))


def test_freed_storage_raises():
    q, k, v = inputs()
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k has no memory"):
        ph.attention(q, k, v)
