"""`polyhead.hf.Cache` in `generate`, against eager attention with transformers' own cache."""

import copy
import itertools

import pytest
import torch
import transformers
from hf_checks import GROUPED, MIXED, padded_batch, pretrained, small

import polyhead as ph
from polyhead.cache.stored import Stored

# transformers is renaming the argument to `cache`, which 5.17 does not know.
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]

MODELS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.7},
}


def small_pages(config):
    return ph.hf.Cache(config, page_size=16)


@pytest.fixture
def in_place(backend, monkeypatch):
    monkeypatch.setattr(Stored, "dense", lambda self: pytest.fail("the cache was copied"))


@pytest.mark.usefixtures("in_place")
class TestInPlace:
    @pytest.mark.parametrize("model_type", MODELS)
    @pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 7}], ids=str)
    def test_generation(self, model_type, options):
        trio = small(model_type, **MODELS[model_type])
        trio.check_generation(padded_batch(length=46), new_cache=small_pages, **options)

    def test_without_a_config(self):
        small("gemma2", **MIXED).check_generation(padded_batch(), new_cache=lambda config: ph.hf.Cache())

    def test_speculative_decoding_rolls_a_window_back(self):
        trio, ids = small("gemma2", **MIXED), torch.randint(3, 9, (1, 40))
        options = {"max_new_tokens": 40, "do_sample": False}
        cache = small_pages(trio.ours.config)
        out = trio.ours.generate(ids, past_key_values=cache, prompt_lookup_num_tokens=5, **options)
        assert out.tolist() == trio.eager.generate(ids, **options).tolist()
        assert cache.layers[0].cache.nbytes < cache.layers[1].cache.nbytes / 2

    def test_a_copied_prompt_serves_again(self):
        trio, ids = small("llama", **GROUPED), torch.randint(3, 97, (1, 30))
        prompt = ph.hf.Cache()
        with torch.no_grad():
            trio.ours(ids[:, :20], past_key_values=prompt)
        for _ in range(2):
            trio.check_generation({"input_ids": ids}, new_cache=lambda config: copy.deepcopy(prompt))

    @pytest.mark.parametrize("num_beams", [1, 2])
    def test_encoder_decoder(self, num_beams):
        trio = pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
        trio.check_generation(
            padded_batch("right"),
            new_cache=lambda config: transformers.EncoderDecoderCache(ph.hf.Cache(), ph.hf.Cache()),
            num_beams=num_beams,
        )

    def test_int8_halves_the_cache_and_keeps_the_text(self):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="polyhead")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids
        caches = ph.hf.Cache(), ph.hf.Cache(int8=True)
        for cache in caches:
            out = model.generate(ids, past_key_values=cache, max_new_tokens=3, do_sample=False)
            assert tokenizer.decode(out[0, ids.shape[1] :]) == " Thursday, Friday"
        assert caches[1].nbytes * 128 == caches[0].nbytes * 72


@pytest.mark.parametrize(("model_type", "settings"), [("doge", {"num_key_value_heads": 2}), ("bloom", {})])
def test_models_that_read_their_keys_themselves(model_type, settings):
    small(model_type, **settings).check_generation(padded_batch("right"), new_cache=small_pages)


def test_with_another_attention():
    trio = small("gemma2", **MIXED)
    trio.ours.set_attn_implementation("eager")
    trio.check_generation(padded_batch(length=46), new_cache=small_pages)


def test_other_kinds_of_layer_keep_their_own_storage(backend):
    trio = small("lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"])
    trio.check_generation(padded_batch(), new_cache=small_pages)


def test_a_refusal_keeps_the_layers_in_step():
    model = small("gemma2", **MIXED).ours
    cache = ph.hf.Cache(model.config, capacity=48, page_size=16)
    with pytest.raises(ph.CacheFullError):  # The layer with the window still has room.
        model.generate(torch.randint(3, 97, (1, 30)), past_key_values=cache, max_new_tokens=30)
    cache.layers.reverse()
    with pytest.raises(ValueError, match="dropped"):
        cache.crop(-30)
    assert [layer.get_seq_length() for layer in cache.layers] == [48, 48]


def test_a_layer_shows_what_transformers_own_would_and_refuses_edits():
    config = small("gemma2", **MIXED).ours.config
    ours, theirs = small_pages(config), transformers.DynamicCache(config=config)
    for tokens, index in itertools.product([37, 1, 1, 3], [0, 1]):
        k, v = torch.randn(2, 2, 2, tokens, 12)
        assert ours.get_mask_sizes(tokens, index) == theirs.get_mask_sizes(tokens, index)
        assert torch.equal(ours.update(k, v, index)[0].view(-1), theirs.update(k, v, index)[0].view(-1))
        assert torch.equal(ours.layers[index].values, theirs.layers[index].values)
    with pytest.raises(TypeError, match="cannot be edited"):
        ours.layers[1].values[:, :, :10] = 0
    with pytest.raises(TypeError, match="cannot be edited"):
        ours.layers[1].keys = k
