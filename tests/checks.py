"""Makes inputs, and holds a call and its gradients to the accuracy rule."""

import pytest
import torch
from truth import FUSED_DTYPES, assert_accurate, formula, grid

import polyhead as ph


def large(*values, id=None):
    """A case that Triton's interpreter leaves out."""
    return pytest.param(*values, marks=pytest.mark.large, id=id)


def name_of(value):
    """A test id for a dtype or a tuple of sizes."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removeprefix("torch.")


every_dtype = pytest.mark.parametrize("dtype", FUSED_DTYPES, ids=name_of)
both_passes = pytest.mark.parametrize("gradients", [False, True], ids=["forward", "backward"])
# Kernels lay few queries out differently from many, and split long keys between threads.
both_layouts = pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"heads": 2, "queries": 71, "keys": 139}, id="prefill"),
        pytest.param({"heads": 4, "kv_heads": 2, "queries": 3, "keys": 1031}, id="decoding"),
        large({"heads": 4, "kv_heads": 2, "queries": 293, "keys": 563}, id="long"),
    ],
)


def randn(*shape, like):
    """Normal values of the dtype and device of `like`, the same on every device."""
    return torch.randn(shape).to(like)


def inputs(
    device="cpu",
    dtype=torch.float32,
    *,
    batch=2,
    heads=3,
    kv_heads=None,
    queries=19,
    keys=37,
    dim=16,
    v_dim=None,
):
    like, kv_heads = torch.empty(0, dtype=dtype, device=device), heads if kv_heads is None else kv_heads
    return (
        randn(batch, heads, queries, dim, like=like),
        randn(batch, kv_heads, keys, dim, like=like),
        randn(batch, kv_heads, keys, dim if v_dim is None else v_dim, like=like),
    )


def indices(q, k, q_offset=0):
    """`truth.grid` for a call."""
    return grid(*q.shape[:3], k.shape[2], q_offset, q.device)


def results(function, tensors, cotangents=None):
    """The outputs of `function` and, given `cotangents`, the gradient of each tensor."""
    leaves = [x.detach().requires_grad_(cotangents is not None) for x in tensors]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    if cotangents is None:
        return outputs, []
    live = [(y, g.to(y.dtype)) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
    grads = torch.autograd.grad(
        [y for y, _ in live], leaves, [g for _, g in live], allow_unused=True, materialize_grads=True
    )
    return outputs, list(grads)


def assert_formula(got, q, k, v, **options):
    """Holds an output to the formula with these options."""
    exact = formula(q.double(), k.double(), v.double(), **options)[0]
    assert_accurate(got, exact, formula(q, k, v, **options)[0])


def compare(ours, truth, *tensors, gradients=True):
    """Holds `ours(*tensors)` and every tensor's gradient to `truth`, run in float64 and as they are."""
    cotangents = None
    if gradients:
        outputs, _ = results(truth, tensors)
        cotangents = [randn(*y.shape, like=y) for y in outputs]
    got = results(ours, tensors, cotangents)
    exact = results(truth, [x.double() for x in tensors], cotangents)
    plain = results(truth, tensors, cotangents)
    assert got[0][0].dtype == plain[0][0].dtype
    for gradient, what in enumerate(["output", "gradient"]):
        for at, values in enumerate(zip(got[gradient], exact[gradient], plain[gradient], strict=True)):
            assert_accurate(*values, gradient=bool(gradient), what=f"{what} {at}")


def check(q, k, v, *, seen=None, true_score=None, captured=(), kept=None, gradients=True, **options):
    """Holds `attention` and `attention_with_lse` with these options to the formula.

    Truth calls the user's own functions. A built-in needs its independent definition: the boolean tensor
    `seen`, or the function `true_score`. Score functions take the `captured` tensors as further arguments.
    """
    offset = options.get("q_offset")
    offset = 0 if offset is None else offset
    mask, score_mod = options.get("mask"), options.pop("score_mod", None)
    if seen is None and mask is not None:
        assert not isinstance(mask, ph.masks.Mask), "a built-in mask cannot be its own truth"
        seen = mask if isinstance(mask, torch.Tensor) else mask(*indices(q, k, offset))
    assert true_score or not isinstance(score_mod, ph.scores.Score), "a built-in cannot be its own truth"
    learned = {name: x for name in ("bias", "sinks") if (x := options.pop(name, None)) is not None}

    def arguments(function, rest):
        tables = rest[len(learned) :]
        bound = (lambda *args: function(*args, *tables)) if tables else function
        return dict(zip(learned, rest, strict=False), score_mod=bound)

    def ours(function):
        return lambda q, k, v, *rest: function(q, k, v, **arguments(score_mod, rest), **options)

    def truth(q, k, v, *rest):
        given = arguments(true_score or score_mod, rest)
        return formula(q, k, v, seen=seen, scale=options.get("scale"), kept=kept, q_offset=offset, **given)

    tensors = (q, k, v, *learned.values(), *captured)
    if gradients:
        compare(ours(ph.attention_with_lse), truth, *tensors)
    else:
        compare(ours(ph.attention), lambda *args: truth(*args)[0], *tensors, gradients=False)
