"""The sweep's random cases through the layers and through transformers, beside the same weights on SDPA."""

import copy
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import transformers
import typer
from harness import medians
from rich.console import Console
from torch import Tensor, nn

import polyhead as ph
from polyhead.bench import distribution, report, sweep
from polyhead.bench.case import Case
from polyhead.bench.results import OURS, Outcome, Result, Section
from polyhead.hf.load import cache_argument

Calls = dict[str, Callable[[], Tensor]]
_WIDEST, _MOST_FLOPS, _STEPS = 1024, 2e10, 8


def real_tokens(case: Case) -> Tensor | None:
    if case.variant != "padding":
        return None
    return torch.arange(case.keys) < case.keys - torch.randint(case.keys // 2 + 1, (case.batch, 1))


def dense_mask(case: Case, real: Tensor | None) -> Tensor | None:
    if case.window:
        return torch.ones(case.keys, case.keys, dtype=torch.bool).tril().triu(1 - case.window)
    return None if real is None else real[:, None, None]


def drop_in(case: Case, x: Tensor) -> Calls:
    theirs = nn.MultiheadAttention(x.shape[2], case.heads, batch_first=True, dtype=x.dtype)
    real, hidden = real_tokens(case), None
    if case.causal:
        hidden = ~dense_mask(dataclasses.replace(case, window=case.window or case.keys), None)
    options = {
        "key_padding_mask": None if real is None else ~real,
        "attn_mask": hidden,
        "is_causal": case.plainly_causal,
        "need_weights": False,
    }
    modules = {OURS: ph.nn.swap(copy.deepcopy(theirs)).train(case.train), "sdpa": theirs}
    if not case.train:
        modules["fast path"] = copy.deepcopy(theirs).eval()
    return {name: lambda m=m: m(x, x, x, **options)[0] for name, m in modules.items()}


def layer(case: Case, x: Tensor) -> Calls:
    ours, real = ph.nn.Attention(x.shape[2], case.heads, case.kv_heads, dtype=x.dtype), real_tokens(case)
    mask = ph.masks.causal() if case.causal else None if real is None else ph.masks.padding(real)
    mask, dense = mask & ph.masks.window(case.window) if case.window else mask, dense_mask(case, real)

    def by_hand() -> Tensor:
        heads = ours.qkv(x).unflatten(2, (-1, case.dim)).transpose(1, 2)
        q, k, v = heads.split([case.heads, case.kv_heads, case.kv_heads], dim=1)
        out = F.scaled_dot_product_attention(q, k, v, dense, is_causal=case.plainly_causal, enable_gqa=True)
        return ours.out(out.transpose(1, 2).flatten(2))

    return {OURS: lambda: ours(x, mask=mask), "sdpa": by_hand}


def models(case: Case, x: Tensor) -> dict[str, Any]:
    """One block of Mistral if the case is causal, and else of BERT."""
    sizes = {
        "hidden_size": x.shape[2],
        "intermediate_size": 2 * x.shape[2],
        "num_attention_heads": case.heads,
    }
    sizes |= {"num_hidden_layers": 1, "vocab_size": 8, "max_position_embeddings": case.keys + _STEPS}
    if case.causal:
        config = transformers.MistralConfig(
            num_key_value_heads=case.kv_heads, sliding_window=case.window, **sizes
        )
    else:
        config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    theirs = transformers.AutoModel.from_config(config, dtype=x.dtype).train(case.train)
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation("polyhead")
    return {OURS: ours, "sdpa": theirs}


def forward(case: Case, x: Tensor) -> Calls:
    options = {"inputs_embeds": x, "attention_mask": real_tokens(case), "use_cache": False}
    return {name: lambda m=m: m(**options).last_hidden_state for name, m in models(case, x).items()}


def decoding(case: Case, x: Tensor) -> Calls:
    """A few steps after a prompt, on polyhead's cache and on both of transformers'."""
    both = models(dataclasses.replace(case, causal=True, window=None), x)
    k, v = torch.randn(2, case.batch, case.kv_heads, case.keys, case.dim, dtype=x.dtype)

    def steps(model: Any, cache: Any) -> Tensor:
        for _ in range(_STEPS):
            out = model(inputs_embeds=x, **{cache_argument(model): cache}).last_hidden_state
        if isinstance(cache, transformers.StaticCache):
            cache.layers[0].cumulative_length -= added
        else:
            cache.crop(-added)
        return out

    added = _STEPS * case.queries
    static = transformers.StaticCache(both["sdpa"].config, max_cache_len=case.keys + added)
    caches = {OURS: ph.hf.Cache(), "sdpa": transformers.DynamicCache(), "static": static}
    for cache in caches.values():
        cache.update(k, v, 0)
    return {name: functools.partial(steps, both.get(name, both["sdpa"]), x) for name, x in caches.items()}


def fits(case: Case, interface: Callable[..., Calls]) -> bool:
    width, decodes = case.heads * case.dim, interface is decoding
    flops = case.batch * case.queries * width * (20 * width + 4 * case.keys) * (3 if case.train else 1)
    return (
        (case.name == "decoding" if decodes else case.name != "decoding" and case.queries == case.keys)
        and case.variant in ((None,) if decodes else (None, "padding", "window"))
        and not (case.dropout or case.bias)
        and width <= _WIDEST
        and flops * (_STEPS if decodes else 1) <= _MOST_FLOPS
    )


def measure(case: Case, dtype: torch.dtype, interface: Callable[..., Calls], seconds: float) -> Result:
    x = torch.randn(case.batch, case.queries, case.heads * case.dim, dtype=dtype, requires_grad=case.train)
    with torch.set_grad_enabled(case.train):
        calls = interface(case, x)
        truth = calls["sdpa"]().detach().float()
        for name, call in calls.items():
            if not (call().detach() - truth).norm() <= max(4 * torch.finfo(dtype).eps, 1e-4) * truth.norm():
                raise SystemExit(f"{interface.__name__}: {name} differs from SDPA on {case.spec}")
        if case.train:
            calls = {name: lambda call=call: call().backward(x.detach()) for name, call in calls.items()}
        times = medians(calls, seconds)
    return Result(case, {name: Outcome("ok", seconds=time) for name, time in times.items()})


def main(
    cases: Annotated[int, typer.Option(min=1, help="For each interface and dtype.")] = 8,
    seed: Annotated[int | None, typer.Option(show_default="a new one")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Spent on each case.")] = 0.3,
) -> None:
    """Time whole layers and blocks, projections included, in float32 and bfloat16."""
    ph.hf.register()
    seed, sections = random.randrange(10**6) if seed is None else seed, []
    interfaces = {"drop-in": drop_in, "layer": layer, "transformers": forward, "its decoding": decoding}
    for (name, interface), dtype in itertools.product(interfaces.items(), ("float32", "bfloat16")):
        drawn = (x for n in itertools.count() for x in sweep.draw(4, f"{seed} {name} {dtype} {n}"))
        results = []
        for case in itertools.islice((x for x in drawn if fits(x, interface)), cases):
            case = dataclasses.replace(case, name=name, strided=False, through=None)
            results.append(measure(case, getattr(torch, dtype), interface, seconds))
        sections.append(Section(f"seed {seed}", dtype, results))
    ranked = distribution.entries(sections)
    for ratio, dtype, result in ranked:
        own = result.outcomes[OURS].seconds
        print(f"{ratio:6.2f}x {own * 1e3:8.2f} ms  {result.case.name:<14}{dtype:<10}{result.case.spec}")
    Console().print(f"\nseed {seed}", report.spread_table(ranked))


if __name__ == "__main__":
    typer.run(main)
