"""How the explorer's page is made and written, and what it refuses."""

import errno
import re

import pytest
import torch
import transformers
from browsing import T5, tiny, tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from probes import recorded
from truth import formula
from typer.testing import CliRunner

import polyhead as ph
from polyhead.cli import app
from polyhead.inspect.explorer import build, layer, texts
from polyhead.inspect.explorer.packing import Packed


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    """What is recorded does not depend on the back end, and this one compiles nothing."""
    monkeypatch.setattr(ph.dispatch, "refusal", lambda *args: ph.dispatch.Refusal("the test chose it"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny("gpt2", n_positions=32).save_pretrained(path)
    tokenizer().save_pretrained(path)
    return path


def run(*arguments, input=None):
    return CliRunner().invoke(app, ["explore", *map(str, arguments)], input=input)


def explore(model, text="One two three", **options):
    return ph.inspect.explore(model, text, tokenizer=tokenizer(), roles=False, **options)


def stored_weights(stored):
    q, k = (stored.tables[name].unpacked() for name in "qk")
    return stored.rule.weights(q, k, torch.arange(q.shape[1]))


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 50), st.data())
def test_any_window_cap_bias_and_sinks_are_understood(queries, keys, window, data):
    q, k = torch.randn(1, 4, queries, 8), torch.randn(1, 2, keys, 8)
    causal, capped, biased, sinks = (data.draw(st.booleans()) for _ in range(4))
    gaps = torch.arange(queries).unsqueeze(1) + keys - queries - torch.arange(keys)
    seen = (gaps.abs() < window) & ((gaps >= 0) | (not causal))
    options = {
        "score_mod": (lambda score, *_: 1.5 * torch.tanh(score / 1.5)) if capped else None,
        "bias": torch.randn(4, 99)[:, gaps] if biased else None,
        "sinks": torch.randn(4) if sinks else None,
    }
    stored = layer.stored(0, recorded((q, k, {"mask": seen, **options}))[0], None)
    identity = torch.eye(keys).expand(1, 2, -1, -1)
    expected = formula(q, k, identity, seen=seen, **options)[0][0]
    torch.testing.assert_close(stored_weights(stored), expected, rtol=0, atol=layer.TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": lambda b, h, i, j: (i - j) % 2 == 0},
        {"mask": lambda b, h, i, j: j <= i + h},
        {"bias": torch.arange(81.0).view(9, 9).square().sin()},
        {"score_mod": lambda score, *_: score.relu()},
    ],
)
def test_what_the_page_cannot_express_is_refused(options):
    q, k = torch.randn(2, 1, 2, 9, 8)
    with pytest.raises(NotImplementedError, match="cannot express the mask or the scores of layer 3"):
        layer.stored(3, recorded((q, k, options))[0], None)


@pytest.mark.parametrize(("shift", "bits"), [(0, 16), (100, 32)])
def test_large_scores_get_more_bits(shift, bits):
    q, k = torch.randn(2, 1, 2, 30, 8)
    q[..., 0] += shift
    k[..., 1] += shift
    k[..., 0] *= 0.01
    q[..., 1] *= 0.01
    stored = layer.stored(0, recorded((q, k, {}))[0], None)
    assert stored.tables["k"].bits == bits
    expected = (q @ k.mT / 8**0.5).softmax(dim=-1)[0]
    torch.testing.assert_close(stored_weights(stored), expected, rtol=0, atol=layer.TOLERANCE)


def test_page_grows_linearly():
    model = tiny("gpt2", spread=0.02)  # Every length then has the same bits.
    small, middle, large = (len(explore(model, " the" * n).html()) for n in (256, 512, 1024))
    assert large - middle == pytest.approx(2 * (middle - small), rel=0.05)


def test_the_model_is_left_as_it_was():
    model = tiny("gpt2").bfloat16()
    assert "1-projected-3" in explore(model).html()
    assert not any(module._forward_pre_hooks for module in model.modules())
    with pytest.raises(ValueError, match="training mode"):
        explore(model.train())


def test_an_output_that_does_not_end_is_said_to_be_cut():
    model = tiny("t5", transformers.AutoModelForSeq2SeqLM, **T5)
    assert "had not finished after 70 tokens" in explore(model).html()


def test_tokens_that_the_model_does_not_know_are_named():
    words = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    page = ph.inspect.explore(tiny("bert"), "An 🦉 and 🦉", tokenizer=words, roles=False)
    assert "each of these as [UNK]: 🦉</p>" in page.html()


def test_marian_has_its_projections_found():
    sizes = {
        "decoder_layers": 1,
        "decoder_attention_heads": 4,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
    }
    model = tiny("marian", transformers.AutoModelForSeq2SeqLM, **sizes)
    page = explore(model, translation="Eins zwei").html()
    assert re.findall(r'id="(\d)-projected-0"', page) == ["3", "0", "1", "2"]


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [("vit_mae", {"mask_ratio": 0.0}, "patches in order"), ("ijepa", {}, "no class token")],
)
def test_pictures_that_would_mislead_are_refused(kind, options, words):
    model, image = tiny(kind, image_size=16, patch_size=8, **options), Image.new("RGB", (16, 16))
    processor = transformers.ViTImageProcessorPil(do_resize=False)
    with pytest.raises(ValueError, match=words):
        ph.inspect.explore(model, image=image, concept=[image], processor=processor)


def test_an_image_in_memory_gives_the_page_of_its_file(tmp_path):
    model, image = tiny("vit", image_size=16, patch_size=8), Image.new("RGBA", (16, 16), (9, 9, 9, 0))
    image.save(tmp_path / "clear.png")
    processor = transformers.ViTImageProcessorPil(do_resize=False)
    pages = [ph.inspect.explore(model, image=x, processor=processor) for x in (image, tmp_path / "clear.png")]
    assert len({page.html() for page in pages}) == 1


def test_limits(monkeypatch):
    model = tiny("gpt2")
    monkeypatch.setattr(build, "MOST_BYTES", 2000)
    with pytest.raises(ValueError, match="choose fewer than 2 layers"):
        explore(model)
    assert 'id="0-q-0"' not in explore(model, layers=[1]).html()
    monkeypatch.setattr(texts, "MOST_TOKENS", 2)
    with pytest.raises(ValueError, match="has 3 tokens, but a page holds 2"):
        explore(model)


@pytest.mark.parametrize("options", [{"text": ["a", "b"]}, {"labels": "cat"}, {"layers": 0}, {"model": 3}])
def test_wrong_types_are_named(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} is a"):
        ph.inspect.explore(**options)


def test_command_with_its_defaults(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ph.inspect.explorer, "TEXT_MODEL", str(folder))
    result = run()
    assert re.fullmatch(r"Wrote attention.html \(0\.\d MB\)\n", result.stderr), result.output
    page = (tmp_path / "attention.html").read_text(encoding="utf-8")
    assert ">owl<" in page
    assert str(folder) not in page


def test_a_file_from_windows_gives_the_same_page(folder, tmp_path):
    (tmp_path / "text").write_bytes("twö\r\nlines".encode("utf-8-sig"))
    run(folder, "--no-roles", "--file", tmp_path / "text", "-o", tmp_path / "a")
    run(folder, "--no-roles", "--text", "twö\nlines", "-o", tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["--text", " the" * 33], None, "33 tokens, but the model's context holds 32"),
        (["--text", ""], None, "the text is empty"),
        (["--file", "-"], " \n", "the text is empty"),
        (["--file", "-"], b"\xff\xfe", "utf-8"),
        (["--text", "a", "--image", "b"], None, "only one of"),
        (["--image", __file__], None, "cannot read .* as an image"),
        (["--image", "missing.png"], None, "cannot read missing.png"),
        (["--image", "red.png"], None, "expected a model of images"),
        (["--label", "cat"], None, "for an image"),
        (["--translation", "Eule"], None, "no encoder-decoder"),
        (["--layer", 2], None, "from 0 to 1"),
        (["-o", "missing/page.html"], None, "folder does not exist"),
        (["-o", "."], None, "not a regular file"),
    ],
)
def test_bad_input_gets_one_line_and_no_page(folder, tmp_path, monkeypatch, arguments, stdin, words):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4), "red").save("red.png")
    result = run(folder, *arguments, input=stdin)
    assert result.exit_code == 1
    assert re.fullmatch(f"error: .*{words}.*\n", result.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["red.png"]


def test_unknown_model(tmp_path):
    result = run(tmp_path / "nothing", "-o", tmp_path / "page.html")
    assert re.fullmatch("error: cannot load .*nothing.*\n", result.stderr)


def test_no_input_is_written_over(folder, tmp_path):
    source, link = tmp_path / "input", tmp_path / "link"
    source.write_text("precious")
    link.symlink_to(source)
    for option in ("--file", "--image", "--concept"):
        assert "it is an input" in run(folder, option, source, "-o", link).stderr
    assert source.read_text() == "precious"
    with pytest.raises(ValueError, match="it is an input"):
        explore(folder).save(folder / "config.json")


def test_a_failed_write_leaves_the_old_page(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    page, path = explore(tiny("gpt2")), tmp_path / "page.html"
    path.write_text("old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"page\.html: No space"):
        patch.setattr(Packed, "text", full)
        page.save(path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("page.html", "old")]
    page.save(path)
    assert path.read_text(encoding="utf-8") == page.html()
