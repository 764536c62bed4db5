"""One small model for each way in which transformers' models use attention and its mask."""

import inspect

import pytest
import torch
import transformers
from hf_checks import GROUPED, MIXED, padded_batch, real_logits, small
from transformers.masking_utils import create_chunked_causal_mask

from polyhead.hf.lazy_mask import Structure

pytestmark = pytest.mark.cpu

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
STRUCTURED = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},  # A cache that drops old keys, so keys have an offset.
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.7},
    "gpt_oss": {**MIXED, **EXPERTS},  # Sinks.
    "llama4_text": {**GROUPED, **EXPERTS, "attention_chunk_size": 4, "intermediate_size_mlp": 40},
}
caches = pytest.mark.parametrize("cache", ["dynamic", "static"])


def generation_cases():
    broken = pytest.mark.skipif(
        "block_sequence_ids" not in inspect.signature(create_chunked_causal_mask).parameters,
        reason="with a static cache, this release of transformers passes its chunked mask a wrong argument",
    )
    return [
        pytest.param(name, cache, marks=[broken] if (name, cache) == ("llama4_text", "static") else [])
        for name in STRUCTURED
        for cache in ("dynamic", "static")
    ]


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.setattr(Structure, "dense", lambda self: pytest.fail("a dense mask was built"))


@pytest.mark.usefixtures("backend", "no_dense_mask")
class TestStructured:
    @pytest.mark.parametrize(("model_type", "cache"), generation_cases())
    def test_generation(self, model_type, cache):
        trio = small(model_type, **STRUCTURED[model_type])
        trio.check_generation(padded_batch(), cache_implementation=cache)

    @caches
    def test_prefill_in_chunks(self, cache):
        trio = small("gemma2", **MIXED)
        trio.check_generation(padded_batch(), cache_implementation=cache, prefill_chunk_size=7)

    def test_bidirectional_window(self):
        trio = small("modernbert", transformers.AutoModelForMaskedLM, local_attention=6)
        trio.check(real_logits(padded_batch("right")))

    def test_decoder_used_as_encoder(self):
        inputs = padded_batch()
        trio = small("llama", **GROUPED)
        trio.check(real_logits(inputs, is_causal=False))
        trio.check(lambda model: model(inputs["input_ids"], is_causal=False).logits)

    @pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
    def test_packed_documents_match_separate_ones(self, by):
        documents = torch.randint(3, 97, (1, 23)).split([5, 11, 7], dim=1)
        options = {"position_ids": torch.cat([torch.arange(x.shape[1]) for x in documents])[None]}
        if by == "cu_seq_lens":  # With a cache, transformers does not look for documents in the positions.
            options["cu_seq_lens_q"] = options["cu_seq_lens_k"] = torch.tensor([0, 5, 16, 23])
        trio = small("gemma2", **MIXED)

        def run(model):
            if model is trio.ours:
                return model(torch.cat(documents, dim=1), use_cache=by == "cu_seq_lens", **options).logits
            return torch.cat([model(x).logits for x in documents], dim=1)

        trio.check(run)

    @pytest.mark.parametrize("cache", [None, "static"])
    def test_compiled_without_breaks(self, cache):
        torch.compiler.reset()
        trio = small("gemma2", **MIXED)
        trio.ours.forward = torch.compile(trio.ours.forward, backend="aot_eager", fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=3):
            trio.check_generation(padded_batch(), cache_implementation=cache)


@pytest.mark.parametrize("boolean", [False, True])
def test_users_4d_mask(backend, boolean):
    ids, seen = torch.randint(3, 97, (2, 19)), (torch.rand(2, 1, 19, 19) < 0.5) | torch.eye(19).bool()
    trio = small("llama", **GROUPED)

    def run(model):
        additive = torch.where(seen, 0, torch.finfo(model.dtype).min * torch.ones((), dtype=model.dtype))
        return model(ids, attention_mask=seen if boolean and model is trio.ours else additive).logits

    trio.check(run)


@caches
def test_model_that_edits_the_mask(backend, cache):
    small("doge", num_key_value_heads=2).check_generation(padded_batch("right"), cache_implementation=cache)


@caches
def test_model_with_its_own_attention_gets_the_eager_mask(cache):
    small("bloom").check_generation(padded_batch(), cache_implementation=cache)


def test_export_keeps_the_padding_an_input(backend):
    inputs, trio = padded_batch(), small("llama", **GROUPED)
    example = {**inputs, "attention_mask": torch.ones_like(inputs["attention_mask"]), "use_cache": False}
    trio.ours = torch.export.export(trio.ours, (), example).module()
    trio.check(real_logits(inputs, use_cache=False))
