"""Models, teachers and outputs as users have them: each is converted rightly, or refused."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import saved, tiny, token_ids
from transformers import AutoConfig, GenerationConfig

import polyhead as ph


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


@pytest.fixture
def convert(prose, tmp_path):
    return lambda model, output=tmp_path / "out": ph.convert.convert(
        model, 2, output, method="mean", text=prose
    )


def edit(file, *dropped, **settings):
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in dropped}
    file.write_text(json.dumps(kept | settings))


def add_weight(folder, key):
    save_file(load_file(folder / "model.safetensors") | {key: torch.ones(())}, folder / "model.safetensors")


@pytest.mark.parametrize("flaws", [{"temperature": 0.9, "top_p": 0.6}, {"pad_token_id": -1}])
def test_a_flawed_generation_config_survives(folder, convert, tmp_path, flaws):
    edit(folder / "generation_config.json", "_from_model_config", **flaws)
    convert(folder)
    assert GenerationConfig.from_pretrained(tmp_path / "out") == GenerationConfig.from_pretrained(folder)


def test_rotary_settings_keep_their_old_names(folder, convert, tmp_path):
    old = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    edit(folder / "config.json", "rope_parameters", **old)
    convert(folder)
    ph.convert.uptrain(tmp_path / "out", folder, tmp_path / "up", tokens=1)
    for result in (tmp_path / "out", tmp_path / "up"):
        assert json.loads((result / "config.json").read_text()).items() >= old.items()
        ours, theirs = (AutoConfig.from_pretrained(x).rope_parameters for x in (result, folder))
        assert ours == theirs


def test_licences_and_notices_go_with_the_model(folder, convert, tmp_path):
    terms = {"LICENSE": b"\xef\xbb\xbfTerms\r\n", "Notice.txt": b"\xa9"}
    for name, content in {**terms, "README.md": b"A card."}.items():
        (folder / name).write_bytes(content)
    (folder / "licenses").mkdir()
    convert(folder)
    ph.convert.uptrain(tmp_path / "out", folder, tmp_path / "up", tokens=1)
    for result in (tmp_path / "out", tmp_path / "up"):
        assert {name: (result / name).read_bytes() for name in terms} == terms
        assert set(terms) <= set(json.loads((result / "polyhead.json").read_text())["files"])
        assert not (result / "README.md").exists()


def test_wrapped_modules_are_refused():
    model = tiny()
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.down_proj)
    with pytest.raises(ValueError, match=r"wrapped or added modules, as at model.layers.0.mlp.down_proj"):
        ph.convert.shrink(model, 4)


def test_weights_that_would_be_dropped_are_refused(folder, convert, tmp_path):
    add_weight(folder, "model.layers.0.self_attn.rotary_emb.inv_freq")
    convert(folder, tmp_path / "old llama")
    add_weight(gpt2 := saved(tiny("gpt2"), tmp_path / "gpt2"), "transformer.h.0.attn.masked_bias")
    convert(gpt2, tmp_path / "old gpt2")
    add_weight(folder, "model.layers.0.self_attn.q_norm.weight")
    with pytest.raises(ValueError, match=r"would drop, such as .*q_norm"):
        convert(folder)


@pytest.mark.parametrize(("heads", "message"), [(2, "its config expects"), ("4", "num_key_value_heads")])
def test_a_wrong_config_is_named(folder, convert, heads, message):
    edit(folder / "config.json", num_key_value_heads=heads)
    with pytest.raises(ValueError, match=message):
        convert(folder)


def test_damaged_files_are_named(folder, convert):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    os.truncate(folder / "pytorch_model.bin", 999)
    with pytest.raises(ValueError, match="cannot load"):
        convert(folder)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        convert(folder)


def test_only_the_models_origin_can_teach(source, pooled, tmp_path):
    torch.manual_seed(1)
    with pytest.raises(ValueError, match=r"the teacher has another model\.embed_tokens"):
        ph.convert.uptrain(pooled, saved(tiny(), tmp_path / "other"), tmp_path / "up", tokens=1)
    with pytest.raises(ValueError, match="swapped"):
        ph.convert.uptrain(source, pooled, tmp_path / "up", tokens=1)


def test_the_current_folder_is_not_replaced(source, convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="the current folder"):
        convert(source, ".")


def test_converting_leaves_an_uptrainings_checkpoint(source, convert, tmp_path):
    checkpoint = tmp_path / "out.polyhead-partial" / "checkpoint.safetensors"
    checkpoint.parent.mkdir()
    checkpoint.touch()
    convert(source)
    assert checkpoint.exists()


def test_every_batch_counts_however_few_the_steps():
    model, ids = tiny(num_hidden_layers=1), token_ids(86 * 2).split(86)  # The closed form needs one of them.
    few, more = (ph.convert.shrink(model, 2, x, steps=2) for x in (ids, [*ids, token_ids(8)]))
    assert not torch.equal(few(ids[0][:1]).logits, more(ids[0][:1]).logits)


def test_the_source_gets_no_gradients():
    layer, slopes = ph.nn.Attention(64, 4), torch.randn(4, requires_grad=True)
    batch = {"x": torch.randn(2, 19, 64), "score_mod": lambda x, b, h, i, j: x + slopes[h] * (i - j) / 19}
    ph.convert.shrink(layer, 2, [batch], steps=1)
    assert slopes.grad is None


def test_overwriting_loses_no_file_of_the_users(source, convert, prose, tmp_path):
    convert(source)
    (tmp_path / "out" / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds README\.md"):
        ph.convert.convert(source, 1, tmp_path / "out", method="mean", text=prose, overwrite=True)
    assert (tmp_path / "out" / "README.md").read_text() == "mine"


@pytest.mark.parametrize("option", [{"steps": 3}, {"tokens": 99}, {"device": "meta"}], ids=str)
def test_options_that_cannot_apply_are_refused(source, tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ph.convert.convert(source, 2, tmp_path / "out", method="mean", **option)
