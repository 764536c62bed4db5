"""The drop-in against `torch.nn.MultiheadAttention`."""

import copy
import inspect
import itertools
import math

import pytest
import torch
from checks import every_dtype
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import assert_like, compare_modules, randomized
from torch import nn

import polyhead as ph
from polyhead.nn import multihead

WIDTH, HEADS = 24, 2
on_kernels = pytest.mark.parametrize("backend_name", ["cpu"])
pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:The PyTorch API of nested")


def torch_mask(kind, *shape):
    """A random mask in PyTorch's terms that leaves every query its first key."""
    hidden = torch.rand(shape) < 0.4
    hidden[..., 0] = False
    return hidden if kind == "bool" else torch.randn(shape).masked_fill(hidden, -math.inf)


def check(
    *,
    shared="none",
    layout="batch_first",
    padding=None,
    mask=None,
    sizes=(3, 5, 7),
    dtype=torch.float32,
    weights="none",
    gradients=True,
    **options,
):
    batch, queries, keys = sizes
    batch, keys = 1 if layout == "unbatched" else batch, queries if shared == "all" else keys
    options.update(batch_first=layout == "batch_first", dtype=dtype)
    ours = randomized(ph.nn.MultiheadAttention(WIDTH, HEADS, **options)).train(gradients)
    theirs = nn.MultiheadAttention(WIDTH, HEADS, **options).train(gradients)

    def tokens(length, width):
        leading = {"batch_first": (batch, length), "length_first": (length, batch), "unbatched": (length,)}
        return torch.randn(*leading[layout], width, dtype=dtype)

    inputs = [tokens(queries, WIDTH), tokens(keys, ours.kdim), tokens(keys, ours.vdim)]
    order = {"all": (0, 0, 0), "kv": (0, 1, 1), "none": (0, 1, 2)}[shared]
    masks = {}
    if padding:
        masks["key_padding_mask"] = torch_mask(padding, *[batch][: layout != "unbatched"], keys)
    if mask == "causal":
        masks["attn_mask"] = torch.ones(queries, keys, dtype=torch.bool).triu(1)
    elif mask:
        masks["attn_mask"] = torch_mask(mask[:-3], *[batch * HEADS][: mask.endswith("3d")], queries, keys)
    masks = {name: x.to(dtype) if x.is_floating_point() else x for name, x in masks.items()}
    learned = [name for name, x in masks.items() if x.is_floating_point()]
    flags = {"need_weights": weights != "none", "average_attn_weights": weights == "mean"}

    def run(module, *tensors):
        given = masks | dict(zip(learned, tensors[3:], strict=True))
        out, shares = module(*[tensors[at] for at in order], is_causal=mask == "causal", **given, **flags)
        assert (shares is None) == (weights == "none")
        return [out] if shares is None else [out, shares]

    tensors = [*inputs, *[masks[name] for name in learned]]
    compare_modules(ours, run, run, *tensors, true_module=theirs, gradients=gradients)


MASKS = [None, "bool 2d", "bool 3d", "float 2d", "float 3d", "causal"]
PADDINGS = [None, "bool", "float"]
LAYOUTS = ["batch_first", "length_first", "unbatched"]
WEIGHTS = ["none", "mean", "each"]


@on_kernels
@pytest.mark.parametrize(("mask", "padding"), list(itertools.product(MASKS, PADDINGS)))
def test_masks(backend, mask, padding):
    for weights, added in itertools.product(WEIGHTS, [False, True]):
        check(mask=mask, padding=padding, weights=weights, add_bias_kv=added, add_zero_attn=added)


@on_kernels
@every_dtype
@pytest.mark.parametrize("gradients", [False, True], ids=["eval", "train"])
def test_dtypes(backend, dtype, gradients):
    for weights in WEIGHTS:
        check(dtype=dtype, shared="all", weights=weights, sizes=(2, 67, 67), gradients=gradients)


@settings(max_examples=120)
@given(
    inputs=st.sampled_from(
        [{"shared": shared} for shared in ("all", "kv", "none")]
        + [{"kdim": 11}, {"vdim": 13}, {"kdim": 11, "vdim": 11, "shared": "kv"}]
    ),
    options=st.fixed_dictionaries(
        {
            "layout": st.sampled_from(LAYOUTS),
            "padding": st.sampled_from(PADDINGS),
            "mask": st.sampled_from(MASKS),
            "weights": st.sampled_from(WEIGHTS),
            "sizes": st.sampled_from([(3, 5, 7), (2, 7, 5), (1, 3, 3)]),
            **dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "gradients"], st.booleans()),
        }
    ),
)
def test_any_arguments(inputs, options):
    torch.manual_seed(0)
    check(**inputs, **options)


@pytest.mark.parametrize("mask", [None, "float 2d"])
@pytest.mark.parametrize("gradients", [False, True], ids=["eval", "train"])
def test_mean_weights_in_several_chunks(mask, gradients):
    check(sizes=(2, 150, 4099), padding="bool", mask=mask, weights="mean", gradients=gradients)


@pytest.mark.parametrize("options", [{}, {"kdim": 5, "add_bias_kv": True}, {"bias": False}])
def test_same_signature_and_initial_state(options):
    states = []
    for kind in (nn.MultiheadAttention, ph.nn.MultiheadAttention):
        torch.manual_seed(0)
        states.append(kind(WIDTH, HEADS, **options).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    for method in ("__init__", "forward"):
        theirs, ours = (
            [(p.name, p.default) for p in inspect.signature(getattr(kind, method)).parameters.values()]
            for kind in (nn.MultiheadAttention, ph.nn.MultiheadAttention)
        )
        assert ours == theirs


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_that_sees_nothing(kind, need_weights):
    module = randomized(ph.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))
    x, padding = torch.randn(2, 5, WIDTH, requires_grad=True), torch_mask(kind, 2, 5)
    padding[1] = True if kind == "bool" else -math.inf
    out, shares = module(x, x, x, padding, need_weights)
    assert torch.equal(out[1], module.out_proj.bias.expand(5, -1))
    assert not need_weights or not shares[1].any()
    (out.sum() + (shares.square().sum() if need_weights else 0)).backward()
    assert all(y.grad.isfinite().all() for y in (x, *module.parameters())) and not x.grad[1].any()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_nan_in_padding_has_no_effect(dropout):
    module = ph.nn.MultiheadAttention(WIDTH, HEADS, dropout, batch_first=True)
    x, memory = torch.randn(2, 5, WIDTH), torch.randn(2, 7, WIDTH)
    padding, results = torch.arange(7) >= torch.tensor([[7], [4]]), []
    for y in (memory, memory.masked_fill(padding[..., None], math.nan)):
        torch.manual_seed(1)
        results.append(module(x, y, y, padding))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_is_causal_needs_no_mask(need_weights, padded):
    theirs = randomized(nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True))
    x, hidden = torch.randn(5, 3, WIDTH), torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch_mask("bool", 3, 5) if padded else None
    out = ph.nn.swap(copy.deepcopy(theirs))(x, x, x, padding, need_weights, is_causal=True)[0]
    assert_like(out, theirs, lambda m, x: m(x, x, x, padding, need_weights, hidden, is_causal=True)[0], x)


def test_dropout_returns_the_weights_that_it_used():
    theirs = randomized(nn.MultiheadAttention(WIDTH, HEADS, dropout=0.5))

    def run(module, x):
        torch.manual_seed(1)
        return module(x, x, x, average_attn_weights=False)

    compare_modules(ph.nn.swap(copy.deepcopy(theirs)), run, run, torch.randn(5, 3, WIDTH), true_module=theirs)


def test_dropout_applies_in_training_only():
    theirs = randomized(nn.MultiheadAttention(WIDTH, HEADS, dropout=1.0))
    ours, x = ph.nn.swap(copy.deepcopy(theirs)), torch.randn(5, 3, WIDTH)
    assert torch.equal(ours(x, x, x, need_weights=False)[0], ours.out_proj.bias.expand_as(x))
    assert_like(ours.eval()(x, x, x, need_weights=False)[0], theirs.eval(), lambda m, x: m(x, x, x)[0], x)


@pytest.mark.parametrize("sizes", [(0, 5, 7), (3, 0, 7), (3, 5, 0)])
def test_empty_inputs(sizes):
    batch, queries, keys = sizes
    module, memory = ph.nn.MultiheadAttention(WIDTH, HEADS), torch.randn(keys, batch, WIDTH)
    out, shares = module(torch.randn(queries, batch, WIDTH), memory, memory, torch.zeros(batch, keys))
    assert out.shape == (queries, batch, WIDTH) and shares.shape == sizes and not out.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.zeros(5, 3, 9)}, ValueError, r"query has shape \(5, 3, 9\).*embed_dim=24"),
        ({"key": torch.zeros(7, 1, WIDTH)}, ValueError, r"key has shape.*batch=3"),
        ({"key": torch.zeros(7, WIDTH)}, ValueError, "key has shape"),
        ({"value": torch.zeros(6, 3, WIDTH)}, ValueError, "value has shape.*length=7"),
        ({"value": None}, TypeError, "value is a NoneType"),
        ({"attn_mask": torch.zeros(3, 5, 7)}, ValueError, r"attn_mask has shape.*batch \* num_heads=6"),
        ({"attn_mask": torch.zeros(7, 5), "is_causal": True}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(5, 7, dtype=torch.uint8)}, TypeError, "attn_mask has dtype"),
        ({"key_padding_mask": torch.zeros(7, 3)}, ValueError, r"expected \(batch=3, keys=7\)"),
    ],
)
def test_bad_calls(change, error, message):
    memory = torch.zeros(7, 3, WIDTH)
    arguments = {"query": torch.zeros(5, 3, WIDTH), "key": memory, "value": memory}
    with pytest.raises(error, match=message):
        ph.nn.MultiheadAttention(WIDTH, HEADS)(**arguments | change)


@pytest.fixture
def calls(monkeypatch):
    """The queries of each call that the drop-in makes to `polyhead.attention`."""
    seen = []
    monkeypatch.setattr(multihead, "attention", lambda q, *a, **k: seen.append(q) or ph.attention(q, *a, **k))
    return seen


def encoder():
    return randomized(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 37, batch_first=True), 2)
    )


@pytest.mark.parametrize("padded", [False, True], ids=["dense", "nested"])
@pytest.mark.parametrize("how", ["swapped", "assigned", "copied"])
def test_runs_inside_an_encoder_in_eval_mode(calls, how, padded):
    theirs, x = encoder().eval(), torch.randn(3, 7, WIDTH)
    ours = copy.deepcopy(theirs)
    if how == "assigned":
        for layer in ours.layers:
            layer.self_attn = ph.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        ours.eval().load_state_dict(theirs.state_dict())
    else:
        ours = ph.nn.swap(ours) if how == "swapped" else copy.deepcopy(ph.nn.swap(ours))
    padding = torch.arange(7) >= torch.tensor([[6], [2], [5]]) if padded else None
    with torch.no_grad():
        out = ours(x, src_key_padding_mask=padding)
    assert [q.shape[2] for q in calls] == [6 if padded else 7] * 2  # Nesting drops the last column.
    assert_like(out, theirs, lambda m, x: m(x, src_key_padding_mask=padding), x)


@pytest.mark.parametrize("average", [False, True])
def test_weights_of_a_nested_tensor(average):
    theirs = randomized(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)).eval()

    def run(module, *rows):
        x = torch.nested.as_nested_tensor(list(rows))
        out, shares = module(x, x, x, average_attn_weights=average)
        return [*out.unbind(), shares]

    rows = torch.randn(5, WIDTH), torch.randn(3, WIDTH)
    compare_modules(ph.nn.swap(copy.deepcopy(theirs)), run, run, *rows, true_module=theirs, gradients=False)


def test_nested_tensors_that_pytorch_refuses():
    module, rows = ph.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True), [torch.zeros(3, WIDTH)]
    x, jagged = (torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged))
    with pytest.raises(ValueError, match="query is nested, expected self-attention"):
        module(x, x, x, attn_mask=torch.zeros(3, 3))
    with pytest.raises(TypeError, match="query is nested with layout"):
        module(jagged, jagged, jagged)


def test_a_float32_mask_is_not_rounded_to_the_modules_float16():
    module, x = ph.nn.MultiheadAttention(WIDTH, HEADS, dtype=torch.float16), torch.randn(4, WIDTH).half()
    shares = module(x, x, x, attn_mask=torch.full((4, 4), -1e30))[1]
    assert shares.dtype == torch.float16 and (shares == 0.25).all()


def test_a_swapped_transformer_trains_alike(calls):
    theirs = randomized(nn.Transformer(WIDTH, HEADS, 1, 1, 37, dropout=0.0, batch_first=True))
    hidden, padding = torch.ones(5, 5, dtype=torch.bool).triu(1), torch_mask("bool", 3, 7)
    target_padding = torch_mask("bool", 3, 5)

    def run(model, source, target):
        return model(source, target, None, hidden, None, padding, target_padding, padding)

    inputs = torch.randn(3, 7, WIDTH), torch.randn(3, 5, WIDTH)
    compare_modules(ph.nn.swap(copy.deepcopy(theirs)), run, run, *inputs, true_module=theirs)
    assert len(calls) == 3


def test_swap_keeps_parameters_and_hooks():
    model, outputs = encoder(), []
    model.layers[0].self_attn.register_forward_hook(lambda module, args, out: outputs.append(out))
    before = dict(model.named_parameters())
    assert ph.nn.swap(ph.nn.swap(model)) is model
    assert all(type(layer.self_attn) is ph.nn.MultiheadAttention for layer in model.layers)
    assert all(x is before.pop(name) for name, x in model.named_parameters()) and not before
    model(torch.randn(3, 7, WIDTH))
    assert len(outputs) == 1


def test_swap_leaves_subclasses_and_says_so():
    class Custom(nn.MultiheadAttention):
        pass

    model = nn.ModuleDict({"own": Custom(WIDTH, HEADS)})
    with pytest.warns(UserWarning, match="leaves own as it is: Custom"):
        assert type(ph.nn.swap(model).own) is Custom


def test_swap_changes_nothing_if_a_module_cannot_run():
    model = nn.Sequential(nn.MultiheadAttention(WIDTH, HEADS), nn.MultiheadAttention(513, 1))
    with pytest.raises(ValueError, match="513, expected at most 512"):
        ph.nn.swap(model)
    assert type(model[0]) is nn.MultiheadAttention
