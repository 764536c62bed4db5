"""CDAM on a real photograph, the reading of images, and the figures."""

import io

import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

import polyhead as ph

NAME = "google/vit-base-patch16-224"


@pytest.fixture(scope="module", autouse=True)
def registered():
    ph.hf.register()


def test_deleting_the_patches_that_cdam_ranks_highest_beats_deleting_random_ones():
    model = transformers.AutoModelForImageClassification.from_pretrained(NAME, attn_implementation="polyhead")
    photo = ph.inspect.read_image(get_sample_data("grace_hopper.jpg", asfileobj=False))
    pixels = transformers.ViTImageProcessorPil.from_pretrained(NAME)(photo, return_tensors="pt").pixel_values
    ranked = (
        ph.inspect.patch_grid(ph.inspect.cdam(model, pixels, "military uniform"))
        .flatten()
        .argsort(descending=True)
    )

    @torch.no_grad()
    def mean_score(order):
        """With a fifth to four fifths of the patches deleted."""
        kept = (order.argsort() >= torch.arange(1, 5)[:, None] * 196 / 5).view(4, 1, 14, 14)
        logits = model(pixels * kept.repeat_interleave(16, 2).repeat_interleave(16, 3)).logits
        return logits[:, model.config.label2id["military uniform"]].mean()

    assert mean_score(ranked) < mean_score(torch.randperm(196))


class TestDefinition:
    @pytest.fixture
    def model(self):
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.ViTConfig(**sizes, image_size=12, patch_size=4, initializer_range=0.3)
        config.id2label = {0: "crane", 1: "tabby, Tabby cat", 2: "crane"}
        kind = transformers.AutoModelForImageClassification
        return kind.from_config(config, attn_implementation="polyhead").double().eval()

    images = torch.linspace(0, 999, 5 * 3 * 144, dtype=torch.double).sin().view(5, 3, 12, 12)

    def by_differences(self, model, score):
        """Token times gradient is the score's slope as that one token is scaled."""
        norm = [part for name, part in model.named_modules() if name.endswith("layernorm_before")][-1]

        def scaled(factors):
            with (
                torch.no_grad(),
                norm.register_forward_hook(lambda module, args, out: out * factors[:, None]),
            ):
                return score(self.images[:2])

        steps = torch.eye(10, dtype=torch.double) * 1e-5
        return torch.stack([(scaled(1 + step) - scaled(1 - step)) / 2e-5 for step in steps], dim=1)

    @pytest.mark.parametrize("target", [1, "tabby cat"])
    def test_for_a_class(self, model, target):
        with torch.inference_mode():
            found = ph.inspect.cdam(model, self.images[:2].clone(), target)
        torch.testing.assert_close(found, self.by_differences(model, lambda x: model(x).logits[:, 1]))
        assert all(x.grad is None for x in model.parameters())

    def test_for_a_concept(self, model):
        def latent(images):
            return model.vit(images).last_hidden_state[:, 0]

        concept = latent(self.images[2:]).mean(dim=0)
        found = ph.inspect.cdam(model, self.images[:2], concept=self.images[2:])
        torch.testing.assert_close(found, self.by_differences(model, lambda x: latent(x) @ concept))

    @pytest.mark.parametrize("kind", ["clip", "siglip"])
    def test_a_concept_is_measured_after_pooling(self, kind):
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            kind, vision_config={**sizes, "image_size": 12, "patch_size": 4}
        )
        classifier = transformers.AutoModelForImageClassification
        model = classifier.from_config(config, attn_implementation="polyhead").double().eval()
        tower, seen = model.vision_model, []
        concept = tower(self.images[2:]).pooler_output.mean(dim=0).detach()
        with tower.encoder.layers[0].layer_norm1.register_forward_hook(lambda *call: seen.append(call[2])):
            (gradient,) = torch.autograd.grad((tower(self.images[:2]).pooler_output @ concept).sum(), seen)
        found = ph.inspect.cdam(model, self.images[:2], concept=self.images[2:])
        torch.testing.assert_close(found, (seen[0] * gradient).sum(dim=-1))

    @pytest.mark.parametrize(
        ("target", "message"), [("crane", "2 classes"), ("tab", "1 is 'tabby"), (3, "from 0 to 2")]
    )
    def test_a_bad_target(self, model, target, message):
        with pytest.raises(ValueError, match=message):
            ph.inspect.cdam(model, self.images, target)


def test_images_as_a_viewer_shows_them(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=turned)
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (1, 1), 100 * 257).save(tmp_path / "deep.png")
    assert ph.inspect.read_image(tmp_path / "turned.jpg").size == (2, 4)
    assert ph.inspect.read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert ph.inspect.read_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "turned.jpg").read_bytes()[:300])
    for name in ("cut.jpg", "missing.png"):
        with pytest.raises(ValueError, match=f"cannot read .*{name} as an image"):
            ph.inspect.read_image(tmp_path / name)


def test_a_heat_map_of_a_wide_image():
    values = torch.arange(1.0 + 16 * 32)
    heat = ph.inspect.plot_heat_map(torch.rand(3, 224, 448), values)
    assert heat.axes[0].images[1].get_array().tolist() == values[1:].view(16, 32).tolist()
    with pytest.raises(ValueError, match=r"513 tokens are too many for 22 x 22.*`grid`"):
        ph.inspect.patch_grid(values)
    with pytest.raises(ValueError, match=r"values has shape \(2, 513\)"):
        ph.inspect.plot_heat_map(torch.rand(3, 224, 448), values.expand(2, -1), grid=(16, 32))


def test_figures_show_the_numbers_and_the_tokens_as_typed():
    weights, tokens = torch.rand(1, 2, 3, 3, requires_grad=True), ["$\\frac$", "a_b", "\n"]
    maps = ph.inspect.plot_weights(weights, tokens)
    heat = ph.inspect.plot_heat_map(torch.rand(1, 3, 8, 8), torch.arange(5.0)[None] - 3)
    heads = ph.inspect.plot_heads({"a": torch.ones(2), "b": torch.zeros(1)})
    for figure in (maps, heat, heads):
        figure.savefig(io.BytesIO(), dpi=30)
    assert maps.axes[1].images[0].get_array().tolist() == weights[0, 1].tolist()
    assert [text.get_text() for text in maps.axes[0].get_xticklabels()] == ["$\\frac$", "a_b", "\\n"]
    assert heat.axes[0].images[1].get_array().tolist() == [[-2, -1], [0, 1]]
    assert heat.axes[0].images[1].get_clim() == (-2, 2)
    assert heads.axes[0].images[0].get_array().tolist() == [[1, 1], [0, None]]
