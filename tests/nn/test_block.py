"""`TransformerBlock` against PyTorch's layers and Llama's, and the layers with the rest of PyTorch."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_like, compare_modules, randomized
from torch import nn
from truth import assert_accurate

import polyhead as ph
from polyhead.nn import Attention, FeedForward, RotaryEmbedding, TransformerBlock


def as_pytorch_layer(block, *inputs, **masks):
    """Runs PyTorch's encoder or decoder layer on the block's parameters."""
    own, cross = block.attention, block.cross_attention
    kind = nn.TransformerEncoderLayer if cross is None else nn.TransformerDecoderLayer
    layer = kind(24, 3, 37, dropout=0.0, batch_first=True, norm_first=block.norm_first)
    norms = [x for x in (block.attention_norm, block.cross_attention_norm, block.feed_forward_norm) if x]
    sources = {f"norm{at + 1}.": [norm] for at, norm in enumerate(norms)}
    sources |= {"linear1.": [block.feed_forward.up], "linear2.": [block.feed_forward.down]}
    sources |= {"self_attn.in_proj_": [own.qkv], "self_attn.out_proj.": [own.out]}
    if cross is not None:
        sources |= {"multihead_attn.in_proj_": [cross.q, cross.kv], "multihead_attn.out_proj.": [cross.out]}
    parameters = {
        prefix + name: torch.cat([getattr(module, name) for module in modules])
        for prefix, modules in sources.items()
        for name in ("weight", "bias")
    }
    return torch.func.functional_call(layer, parameters, inputs, masks, strict=True)


@pytest.mark.parametrize("norm_first", [False, True])
def test_matches_pytorch_layers(norm_first):
    def block(**options):
        feed_forward = FeedForward(24, 37, activation=F.relu)
        return randomized(TransformerBlock(Attention(24, 3), feed_forward, norm_first=norm_first, **options))

    x, memory, lengths = torch.randn(2, 5, 24), torch.randn(2, 7, 24), torch.tensor([7, 4])
    padding, future = torch.arange(7) >= lengths[:, None], torch.ones(5, 5, dtype=torch.bool).triu(1)
    seen = torch.arange(7).expand(5, 7) != 1
    encoder = functools.partial(as_pytorch_layer, src_key_padding_mask=padding)
    compare_modules(block(), lambda m, x: m(x, lengths=lengths), encoder, memory)
    compare_modules(
        block(cross_attention=Attention(24, 3, context_dim=24)),
        lambda m, *x: m(*x, mask=ph.masks.causal(), context_mask=seen, context_lengths=lengths),
        functools.partial(
            as_pytorch_layer, tgt_mask=future, memory_mask=~seen, memory_key_padding_mask=padding
        ),
        x,
        memory,
    )


def test_matches_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = randomized(
        transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, vocab_size=3, **sizes))
    )
    layer, llama.norm = llama.layers[0], nn.Identity()
    own, mlp = layer.self_attn, layer.mlp

    block = TransformerBlock(
        Attention(32, 4, 2, bias=False, rotary=RotaryEmbedding(8)),
        FeedForward(32, 37, activation=F.silu, gated=True, bias=False),
        norm=functools.partial(nn.RMSNorm, eps=1e-6),
    )
    block.load_state_dict(
        {
            "attention_norm.weight": layer.input_layernorm.weight,
            "attention.qkv.weight": torch.cat([own.q_proj.weight, own.k_proj.weight, own.v_proj.weight]),
            "attention.out.weight": own.o_proj.weight,
            "feed_forward_norm.weight": layer.post_attention_layernorm.weight,
            **{
                f"feed_forward.{name}.weight": getattr(mlp, f"{name}_proj").weight
                for name in ("gate", "up", "down")
            },
        }
    )
    x = torch.randn(2, 7, 32)
    assert_like(block(x, mask=ph.masks.causal()), llama, lambda m, x: m(inputs_embeds=x).last_hidden_state, x)


def test_dropout_spares_the_residual_and_ends_with_training():
    block, x = TransformerBlock(Attention(24, 3), dropout=1.0), torch.randn(2, 5, 24)
    assert torch.equal(block(x), x) and not torch.equal(block.eval()(x), x)
    network = FeedForward(24, dropout=1.0)
    assert torch.equal(network(x), network.down.bias.expand_as(x))


def test_what_the_block_builds_follows_its_attention():
    block = TransformerBlock(Attention(24, 3, device="meta", dtype=torch.bfloat16))
    assert {(x.device.type, x.dtype) for x in block.parameters()} == {("meta", torch.bfloat16)}


X = torch.zeros(2, 5, 24)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TransformerBlock(24, 3), TypeError, "attention is 24, expected an Attention"),
        (lambda: TransformerBlock(Attention(24, 3), 96), TypeError, "feed_forward is 96"),
        (lambda: TransformerBlock(Attention(24, 3), norm=nn.LayerNorm(24)), TypeError, "makes a norm"),
        (
            lambda: TransformerBlock(Attention(24, 3), cross_attention=Attention(24, 3)),
            TypeError,
            "context_dim",
        ),
        (lambda: TransformerBlock(Attention(24, 3))(X, X), ValueError, "context is given"),
        (
            lambda: TransformerBlock(Attention(24, 3))(X, context_lengths=[1, 2]),
            ValueError,
            "context_lengths is",
        ),
        (lambda: TransformerBlock(Attention(24, 3))(X, causal=True), TypeError, "causal"),
        (lambda: TransformerBlock(Attention(12, 3))(X), ValueError, "x has shape.*dim=12"),
        (lambda: FeedForward(24, activation="relu"), TypeError, "activation is 'relu'"),
    ],
)
def test_bad_blocks_and_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def full_block():
    norms = {"q_norm": nn.LayerNorm(8), "k_norm": nn.LayerNorm(8)}
    own = Attention(32, 4, 2, rotary=RotaryEmbedding(4), gated=True, **norms)
    return TransformerBlock(own, cross_attention=Attention(32, 4, context_dim=32))


def run_block(block, x):
    return block(x, x.flip(1), mask=ph.masks.causal(), context_lengths=torch.tensor([5, 3]))


def run_drop_in(module, x):
    padding = torch.arange(x.shape[1]) >= torch.tensor([[5], [3]])
    out, weights = module(x, x, x, padding)
    return torch.cat([out, weights, module(x, x, x, need_weights=False, is_causal=True)[0]], dim=-1)


both_modules = pytest.mark.parametrize(
    ("build", "run"),
    [(full_block, run_block), (lambda: ph.nn.MultiheadAttention(32, 4, batch_first=True), run_drop_in)],
    ids=["block", "drop-in"],
)


@both_modules
def test_copies_pickles_and_meta_construction(build, run):
    module, x = randomized(build()), torch.randn(2, 7, 32)
    expected = run(module, x)
    with torch.device("meta"):
        late = build()
        assert run(late, x.to("meta")).shape == expected.shape
    late.to_empty(device="cpu").load_state_dict(module.state_dict())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), late):
        assert torch.equal(run(other, x), expected)


@both_modules
def test_autocast(build, run):
    module, x = randomized(build()), torch.randn(2, 7, 32)
    with torch.autocast("cpu", torch.bfloat16):
        out = run(module, x)
    out.sum().backward()
    assert all(y.grad.dtype == torch.float32 for y in module.parameters())
    exact, plain = (run(copy.deepcopy(module).to(t), x.to(t)) for t in (torch.float64, torch.bfloat16))
    assert_accurate(out, exact, plain)


@both_modules
def test_compiles_whole(build, run):
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True)
    module = randomized(build())
    for length in (7, 11):
        compare_modules(module, compiled, run, torch.randn(2, length, 32))
