"""`polyhead generate`, as a user runs it."""

import re

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from polyhead.cli import app
from polyhead.cli.demo_prompt import demo_prompt
from polyhead.cli.generator import Generator, Timing

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTILE = "[bold]:smile:\x1b[2J\x9b\r"


def run(*arguments, input=None):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], input=input)


def save(folder, model_type, word):
    """A tiny model that answers everything by repeating `word`."""
    words = Tokenizer(models.WordLevel({word: 0, "?": 1}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=2, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.bos_token_id = config.eos_token_id = None
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), "gpt2", HOSTILE)


@pytest.fixture
def backend_name():
    return "cpu"


@pytest.mark.parametrize("cache", ["paged", "int8", "dynamic", "static"])
def test_chat_model_answers_on_our_kernel(backend, cache):
    result = run(SMOL, "What is the capital of France?", "--max-new-tokens", 12, "--cache", cache)
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("The capital of France is Paris")
    assert re.search(r"prefill: \d+ tokens, [\d.]+ tokens/s; decoding: \d+ tokens, [\d.]+", result.stderr)


def test_a_checkpoint_saved_without_a_cache_still_decodes_with_one(tmp_path):
    save(tmp_path, "gpt2", "word")
    for kind in (transformers.AutoConfig, transformers.GenerationConfig):
        config = kind.from_pretrained(tmp_path)
        config.use_cache = False
        config.save_pretrained(tmp_path)
    lengths = []

    def note(module, args):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(args[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        result = run(tmp_path, "word word", "--max-new-tokens", 4)
    assert result.exit_code == 0, result.output
    assert lengths[-1] == 1


def test_no_chat_sends_the_prompt_as_it_is():
    result = run(SMOL, "One two three", "--no-chat", "--max-new-tokens", 1, "--dtype", "float32")
    assert re.search(r"prefill: 3 tokens, [\d.]+ tokens/s\n", result.stderr)


def test_encoder_decoder(backend):
    assert run("google-t5/t5-small", "translate English to German: Good morning.").stdout == "Guten Morgen.\n"


def test_text_cannot_drive_the_terminal(tiny):
    assert run(tiny, "hello", "--max-new-tokens", 1).stdout == "[bold]:smile:\\x1b[2J\\x9b\\x0d\n"


def test_prompt_from_a_file_or_stdin(tiny, tmp_path):
    (tmp_path / "prompt").write_text(" one twö three", encoding="utf-8-sig")  # The mark would be a word.
    assert "prefill: 3 tokens" in run(tiny, "--file", tmp_path / "prompt", "--max-new-tokens", 2).stderr
    assert "prefill: 2 tokens" in run(tiny, "--file", "-", "--max-new-tokens", 2, input="one two").stderr


def test_compare_alternates_and_discards_the_first_round(tiny, monkeypatch):
    used, original = [], Generator.run

    def timed(self, attention, ids, new_tokens, **options):
        real = original(self, attention, ids, new_tokens, **options)
        used.append(self.model.config._attn_implementation)
        seconds = 100.0 if len(used) <= 4 else {"sdpa": 0.5, "polyhead": 0.2}[attention]
        return Timing(real.prompt_tokens, [seconds] * len(real.seconds))

    monkeypatch.setattr(Generator, "run", timed)
    result = run(tiny, "a b c d", "--compare", "--rounds", 1, "--max-new-tokens", 3)
    assert used[2:] == ["sdpa", "polyhead", "polyhead", "sdpa"]
    assert re.search(r"prefill\W+8\.0\W+20\.0\W+2\.50x", result.stderr)
    assert re.search(r"decoding\W+2\.0\W+5\.0\W+2\.50x", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        ([], None, "either a PROMPT or --file"),
        (["hello", "--file", "-"], "hello", "either a PROMPT or --file"),
        ([""], None, "empty"),
        ([" "], None, "no tokens"),
        (["--file", "-"], b"\xff", "utf-8"),
        (["\udcff"], None, "utf-8"),
        (["hello", "--chat"], None, "chat template"),
        (["hello", "--max-new-tokens", 1024], None, "1024 positions"),
    ],
)
def test_bad_input_gets_one_line(tiny, arguments, stdin, words):
    result = run(tiny, *arguments, input=stdin)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.match(f"error: .*{words}", result.stderr.splitlines()[-1])


def test_missing_weights_are_not_made_up(tmp_path):
    config = transformers.AutoConfig.from_pretrained(save(tmp_path, "gpt2", "word"))
    config.n_layer = 2
    config.save_pretrained(tmp_path)
    result = run(tmp_path, "word")
    assert result.exit_code == 1 and "lacks weights such as" in result.stderr


def test_folder_without_a_model(tmp_path):
    result = run(tmp_path, "hello")
    assert result.exit_code == 1
    assert result.stderr.startswith(f"error: cannot load {tmp_path}")


@pytest.mark.parametrize("model_type", ["vit", "whisper"])
def test_model_that_is_not_for_text(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert f"is a {model_type} model, expected" in run(tmp_path, "hello").stderr


def test_model_with_its_own_attention_is_refused(tmp_path):
    result = run(save(tmp_path, "bloom", "word"), "hello")
    assert result.exit_code == 1
    assert "BloomForCausalLM has its own attention" in result.stderr


def test_demo_prompt_has_about_4096_tokens():
    turn = [{"role": "user", "content": demo_prompt()}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert (
        round(len(tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]), -2) == 4100
    )
