"""The order of the steps, positions, empty rows, NaN, extreme numbers, sinks and the log-sum-exp."""

import math

import pytest
import torch
from checks import (
    assert_formula,
    both_layouts,
    both_passes,
    check,
    compare,
    every_dtype,
    indices,
    inputs,
    large,
    name_of,
    randn,
    results,
)
from truth import assert_accurate, formula

import polyhead as ph

some_dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, large(torch.bfloat16), large(torch.float16)], ids=name_of
)


def ones(q, v):
    """Gradients of one for the output and the log-sum-exp."""
    return q.new_ones(*q.shape[:3], v.shape[3]), q.new_ones(q.shape[:3])


def assert_like_float32(out, q, k, v):
    """For inputs on which the plain formula breaks down in 16 bits: it runs in float32 and is rounded."""
    plain = formula(q.float(), k.float(), v.float())[0].to(q.dtype)
    assert_accurate(out, formula(q.double(), k.double(), v.double())[0], plain)


@both_passes
@every_dtype
def test_order_is_scale_score_mod_bias_mask(backend, dtype, gradients):
    q, k, v = inputs(backend, dtype)
    check(
        q,
        k,
        v,
        scale=0.37,
        score_mod=lambda score, b, h, i, j: torch.tanh(score) * 3,
        bias=randn(19, 37, like=q),
        mask=lambda b, h, i, j: (i + j) % 3 != 0,
        gradients=gradients,
    )


@both_passes
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
@pytest.mark.parametrize("scale", [0.0, -0.5, large(1e-30), large(3)])
def test_scale(backend, scale, masked, gradients):
    mask = (lambda b, h, i, j: j < i) if masked else None
    check(*inputs(backend), scale=scale, mask=mask, gradients=gradients)


def test_a_causal_window_sees_n_keys(backend):
    q, k, v = inputs(backend)
    _, lse = ph.attention_with_lse(q * 0, k, v, mask=ph.masks.causal() & ph.masks.window(7))
    assert lse.exp().round().eq(7).all()


@both_passes
@pytest.mark.parametrize("lengths", [(19, 37), (37, 19), large((1, 37))], ids=name_of)
def test_builtins_align_the_ends_and_functions_get_rows(backend, lengths, gradients):
    q, k, v = inputs(backend, queries=lengths[0], keys=lengths[1])
    _, _, i, j = indices(q, k)
    mask = ph.masks.causal() & (lambda b, h, i, j: j != i)
    check(q, k, v, mask=mask, seen=(j <= i + lengths[1] - lengths[0]) & (j != i), gradients=gradients)


@pytest.mark.parametrize(
    "offset",
    [0, -5, [11, -3], *(large(x) for x in [7, 100, [4], torch.tensor(6), torch.tensor([2, 9]).int()])],
    ids=str,
)
def test_q_offset_moves_builtins_and_functions_but_not_tensors(backend, offset):
    q, k, v = inputs(backend)
    offset = offset.to(backend) if isinstance(offset, torch.Tensor) else offset
    _, _, i, j = indices(q, k, offset)
    table = randn(19, 37, like=q) > -1
    check(
        q,
        k,
        v,
        mask=ph.masks.causal() & (lambda b, h, i, j: j != i - 2) & table,
        seen=(j <= i) & (j != i - 2) & table,
        score_mod=lambda score, b, h, i, j: score + (i * j % 5) / 4,
        bias=randn(19, 37, like=q),
        q_offset=offset,
    )


@both_layouts
@some_dtypes
@pytest.mark.parametrize("by", ["mask", "bias", large("score_mod")])
def test_a_row_that_sees_nothing(backend, by, dtype, sizes):
    q, k, v = inputs(backend, dtype, **sizes)
    b, _, i, j = indices(q, k)
    seen = (i % 3 != 1) & (b == 0) & (j >= 0)
    options = {
        "mask": seen,
        "bias": torch.where(seen, 0, -math.inf).to(dtype),
        "score_mod": lambda score, b, h, i, j: torch.where(seen[b, 0, i, j], score, -math.inf),
    }
    check(q, k, v, **{by: options[by]})
    (out, lse), (grad_q, grad_k, grad_v) = results(
        lambda *x: ph.attention_with_lse(*x, **{by: options[by]}), (q, k, v), ones(q, v)
    )
    blind = ~seen.any(dim=-1).expand_as(lse)
    assert lse[blind].eq(-math.inf).all()
    assert not any(x.any() for x in (out[blind], grad_q[blind], grad_k[1], grad_v[1]))


@both_layouts
def test_a_mask_that_hides_everything(backend, sizes):
    q, k, v = (x.fill_(math.nan) for x in inputs(backend, **sizes))
    (out, lse), grads = results(
        lambda *x: ph.attention_with_lse(*x, mask=lambda b, h, i, j: j < 0), (q, k, v), ones(q, v)
    )
    assert lse.eq(-math.inf).all()
    assert not any(x.any() for x in (out, *grads))


@both_passes
@both_layouts
@some_dtypes
@pytest.mark.parametrize("junk", [math.nan, large(math.inf)])
@pytest.mark.parametrize("hidden", ["tail", "holes", large("by_head"), large("future"), large("capped")])
def test_slots_that_no_query_sees_have_no_effect(backend, hidden, junk, dtype, sizes, gradients):
    q, k, v = inputs(backend, dtype, **sizes)
    b, h, i, j = indices(q, k)
    lengths = torch.tensor([k.shape[2] - 5, 67], device=backend)
    holes, group = randn(2, k.shape[2], like=q) > 0, q.shape[1] // k.shape[1]
    seen, options = {
        "tail": (j < lengths[b], {"mask": ph.masks.padding(lengths)}),
        "holes": (holes[b, j], {"mask": ph.masks.padding(holes)}),
        "by_head": ((j + h // group) % 2 == 0, {"mask": lambda b, h, i, j: (j + h // group) % 2 == 0}),
        "future": (j <= i + 29, {"mask": ph.masks.causal(), "q_offset": 29}),
        "capped": (holes[b, j], {"mask": ph.masks.padding(holes), "score_mod": lambda s, *_: s.tanh()}),
    }[hidden]
    unused = ~seen.expand(*q.shape[:3], -1).any(dim=2)[:, ::group, :, None]

    def ours(q, k, v):
        # A sum, unlike masked_fill, passes on whatever gradient the unused slots get.
        spoil = torch.zeros_like(k).masked_fill(unused, junk)
        return ph.attention_with_lse(q, k + spoil, v + spoil, **options)

    def truth(q, k, v):
        return formula(q, k, v, seen=seen, score_mod=options.get("score_mod"))

    compare(ours, truth, q, k, v, gradients=gradients)


@both_layouts
def test_a_hidden_bias_may_be_nan(backend, sizes):
    q, k, v = inputs(backend, **sizes)
    seen = randn(q.shape[2], k.shape[2], like=q) > 0
    check(q, k, v, mask=seen, bias=randn(*seen.shape, like=q).where(seen, math.nan))


@both_layouts
@some_dtypes
@pytest.mark.parametrize("where", ["q", "k", "v", "bias"])
def test_a_nan_that_is_seen_comes_out(backend, where, dtype, sizes):
    q, k, v = inputs(backend, dtype, **sizes)
    tensors = {"q": q, "k": k, "v": v}
    if where == "bias":
        tensors["bias"] = q.new_zeros(*q.shape[:3], k.shape[2])
    tensors[where][1, 0, 2, 5] = math.nan
    check(**tensors, gradients=False)
    assert ph.attention(**tensors, mask=ph.masks.causal())[1, 0, 2, 5].isnan()


@both_layouts
@some_dtypes
@pytest.mark.parametrize("size", [30.0, large(1e4), 1e17])
def test_large_logits_give_finite_results(backend, size, dtype, sizes):
    q, k, v = inputs(backend, dtype, **sizes)
    size = min(size, torch.finfo(dtype).max / 8)
    q, k = q * size, k * size
    (out, lse), grads = results(ph.attention_with_lse, (q, k, v), [x / size for x in ones(q, v)])
    assert all(x.isfinite().all() for x in (out, lse, *grads))
    assert_like_float32(out, q, k, v)


@both_layouts
@some_dtypes
@pytest.mark.parametrize("fill", ["min", "inf"])
def test_additive_masks(backend, fill, dtype, sizes):
    q, k, v = inputs(backend, dtype, **sizes)
    b, _, i, j = indices(q, k)
    hidden = ((b == 0) & (j < k.shape[2] - 9)) | (i == 1) | (j % 5 == 0)
    value = torch.finfo(dtype).min if fill == "min" else -math.inf
    check(q, k, v, bias=q.new_zeros(hidden.shape).masked_fill(hidden, value))


def test_the_largest_finite_bias_wins_its_row(backend):
    q, k, v = inputs(backend)
    bias = q.new_full((37,), torch.finfo(torch.float32).min)
    bias[23] = torch.finfo(torch.float32).max
    check(q, k, v, bias=bias)


@both_layouts
@pytest.mark.parametrize("slope", [1.0, large(-1.0)])
def test_scores_that_keep_rising_or_falling(backend, slope, sizes):
    check(*inputs(backend, **sizes), score_mod=lambda score, b, h, i, j: score + slope * j)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 19, 37),
        (3, 19, 37),
        (2, 1, 1, 37),
        *(large(x) for x in [(), (37,), (19, 1), (19, 37), (1, 3, 1, 1), (2, 1, 19, 37), (2, 3, 1, 37)]),
    ],
    ids=name_of,
)
@both_passes
def test_bias_and_boolean_masks_broadcast(backend, shape, gradients):
    q, k, v = inputs(backend, kv_heads=1)
    check(q, k, v, bias=randn(*shape, like=q), mask=randn(*shape, like=q) > -1, gradients=gradients)


@both_layouts
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32),
        large((torch.bfloat16, torch.bfloat16)),
        large((torch.float16, torch.float16)),
        large((torch.float32, torch.float64)),
    ],
    ids=lambda pair: "-".join(map(name_of, pair)),
)
def test_bias_of_any_float_dtype(backend, dtypes, sizes):
    q, k, v = inputs(backend, dtypes[0], **sizes)
    check(q, k, v, bias=randn(q.shape[1], q.shape[2], k.shape[2], like=q).to(dtypes[1]))


@pytest.mark.parametrize("layout", ["transposed", "expanded", large("sliced")])
def test_strides_of_bias_and_mask(backend, layout):
    q, k, v = inputs(backend)
    arrange = {
        "transposed": lambda x: x[:37, :19].mT,
        "expanded": lambda x: x[0, :37].expand(2, 3, 19, 37),
        "sliced": lambda x: x[1:39:2, 3:77:2],
    }[layout]
    check(q, k, v, bias=arrange(randn(41, 79, like=q)), mask=arrange(randn(41, 79, like=q) > -1))


@both_passes
@both_layouts
@some_dtypes
def test_sinks(backend, dtype, sizes, gradients):
    q, k, v = inputs(backend, dtype, **sizes)
    sinks = randn(q.shape[1], like=q) + 3
    check(q, k, v, sinks=sinks, mask=lambda b, h, i, j: (i != 1) & (j % 2 == b), gradients=gradients)


def test_extreme_sinks(backend):
    q, k, v = inputs(backend)
    sinks = torch.tensor([-math.inf, 200.0, -200.0], device=backend)
    check(q, k, v, sinks=sinks, mask=lambda b, h, i, j: j < i)


@every_dtype
def test_log_sum_exp_is_float32(backend, dtype):
    assert ph.attention_with_lse(*inputs(backend, dtype))[1].dtype == torch.float32


@pytest.mark.parametrize("output", [0, 1], ids=["out", "lse"])
def test_gradient_from_one_output_alone(backend, output):
    compare(lambda *x: ph.attention_with_lse(*x)[output], lambda *x: formula(*x)[output], *inputs(backend))


@pytest.mark.parametrize("name", ["q", large("k"), large("v"), "bias"])
def test_gradient_of_one_input_alone(backend, name):
    tensors = dict(zip("qkv", inputs(backend), strict=True), bias=torch.randn(19, 37).to(backend))

    def varying(function):
        return lambda x: function(**{key: y.to(x.dtype) for key, y in tensors.items()} | {name: x})

    compare(varying(ph.attention_with_lse), varying(formula), tensors[name])


def test_halves_of_the_keys_merge_by_their_log_sum_exp(backend):
    def merged(q, k, v):
        halves = [ph.attention_with_lse(q, k[:, :, s], v[:, :, s]) for s in (slice(13), slice(13, None))]
        outs, lses = (torch.stack(x) for x in zip(*halves, strict=True))
        return (outs * lses.softmax(dim=0)[..., None]).sum(dim=0), lses.logsumexp(dim=0)

    compare(merged, formula, *inputs(backend))


@pytest.mark.large
@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
def test_halves_accumulate_in_float32(backend, dtype, queries):
    q, k, v = inputs(backend, dtype, batch=1, heads=1, queries=queries, keys=70001)
    q, v = q / 8, v + 3  # A sum in 16 bits would stall, or overflow.
    assert_like_float32(ph.attention(q, k, v), q, k, v)


@pytest.mark.no_kernel
def test_float64_runs_on_the_reference_without_a_warning(backend):
    q, k, v = inputs(backend, torch.float64)
    assert ph.explain(q, k, v).backend == "reference"
    options = {"score_mod": lambda score, *_: score * 0.1, "bias": randn(19, 1, like=q)}
    # Nothing is more exact than float64, so the plain formula is the same sum in another order.
    exact, plain = formula(q, k, v, **options)[0], formula(q, k.flip(2), v.flip(2), **options)[0]
    assert_accurate(ph.attention(q, k, v, **options), exact, plain)


@pytest.mark.large
@both_layouts
def test_same_inputs_give_the_same_bits(backend, sizes):
    q, k, v = inputs(backend, **sizes)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(backend.type == "cuda", warn_only=True)
    try:
        first, second = (
            results(lambda *x: ph.attention_with_lse(*x, mask=ph.masks.causal()), (q, k, v), ones(q, v))
            for _ in range(2)
        )
    finally:
        torch.use_deterministic_algorithms(before)
    assert all(map(torch.equal, first[0] + first[1], second[0] + second[1]))


def test_inference_mode(backend):
    with torch.inference_mode():
        q, k, v = inputs(backend)
        assert_formula(ph.attention(q, k, v), q, k, v)


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("v_dim", [64, 19])
def test_gradients_when_keys_and_values_share_a_large_part(backend, dtype, v_dim):
    q, k, v = inputs(backend, dtype, batch=1, heads=2, queries=200, keys=1500, dim=64, v_dim=v_dim)
    compare(ph.attention, lambda *x: formula(*x)[0], q / 4, k + 3, v + 3)
