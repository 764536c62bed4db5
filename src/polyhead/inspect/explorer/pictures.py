"""Runs a vision transformer on a picture, and draws its rollout and CDAM."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from polyhead.inspect.cdam import cdam, class_number
from polyhead.inspect.explorer.packing import picture_url
from polyhead.inspect.explorer.projections import following
from polyhead.inspect.explorer.scene import Heat, Part, Picture, Scene, Token
from polyhead.inspect.images import patch_grid
from polyhead.inspect.rollout import rollout

_LIKELIEST = 3
_SATURATED = 0.95
_FOR, _AGAINST, _FLOW = (224, 130, 20), (94, 60, 153), (0, 114, 178)  # As in web/page.css.


def scene(
    model: Any, processor: Any, image: Image, labels: Sequence[int | str], concept: Sequence[Image]
) -> Scene:
    def prepared(images: Sequence[Image]) -> Tensor:
        return processor(images=list(images), return_tensors="pt")["pixel_values"].to(
            model.device, model.dtype
        )

    size = getattr(model.config, "patch_size", None)
    if not isinstance(size, int):
        raise ValueError(f"{type(model).__name__} is no vision transformer with square patches")
    pixels = prepared([image])
    with following(model) as recorded:
        logits = getattr(model(pixel_values=pixels), "logits", None)
    rows, columns = grid = pixels.shape[2] // size, pixels.shape[3] // size
    count = recorded.calls[0].shape.keys
    extras = count - rows * columns
    # YOLOS puts more tokens after the patches, and MAE shuffles them.
    if extras < 0 or any(hasattr(model.config, name) for name in ("num_detection_tokens", "mask_ratio")):
        raise ValueError(
            f"the {count} tokens of {type(model).__name__} do not end in {rows} x {columns} patches in order"
        )
    if concept and not extras:
        raise ValueError(f"{type(model).__name__} has no class token, by which a concept is measured")
    # SigLIP pools its tokens in one more call, which has a single query.
    numbers = [n for n, call in enumerate(recorded.calls) if call.shape.queries > 1]

    heats = []
    if extras:
        flow = patch_grid(rollout([recorded.calls[n] for n in numbers])[0], grid)
        heats.append(Heat("Rollout", "into [CLS]", _overlay(flow - flow.min(), _FLOW)))
    for caption, number in _classes(model, logits, labels):
        heats.append(Heat("CDAM", caption, _overlay(patch_grid(cdam(model, pixels, number)[0], grid))))
    if concept:
        evidence = cdam(model, pixels, concept=prepared(concept))
        heats.append(Heat("CDAM", "the concept in your examples", _overlay(patch_grid(evidence[0], grid))))

    names = ["[CLS]" if n == 0 else f"[extra {n}]" for n in range(extras)]
    shown = [Token(name, name, added=True) for name in names]
    patches = [f"row {row}, col {column}" for row in range(rows) for column in range(columns)]
    shown += [Token(name, name) for name in patches]
    seen = _unnormalised(pixels[0, :, : rows * size, : columns * size], processor)
    picture = Picture(picture_url(seen, "jpeg"), rows, columns, extras, heats)
    return Scene(recorded, [Part(numbers, shown, shown, hint="of what the model sees", picture=picture)])


def _classes(model: Any, logits: Tensor | None, labels: Sequence[int | str]) -> Iterator[tuple[str, int]]:
    """A caption and a number for each class asked for, or else for the likeliest."""
    if logits is None or logits.dim() != 2:
        if labels:
            raise ValueError(f"{type(model).__name__} has no classes: give example images of a concept")
        return
    chances = logits[0].float().softmax(dim=0)
    asked = [class_number(model, label, len(chances)) for label in labels]
    for number in asked or chances.argsort(descending=True)[:_LIKELIEST].tolist():
        yield f"{model.config.id2label[number].partition(',')[0]} ({chances[number]:.1%})", number


def _unnormalised(pixels: Tensor, processor: Any) -> Tensor:
    """(height, width, 3), from 0 to 1."""
    pixels = pixels.float().cpu().permute(1, 2, 0)
    if getattr(processor, "do_normalize", False):
        pixels = pixels * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    return (pixels / 255 if pixels.max() > 2 else pixels).expand(-1, -1, 3)


def _overlay(values: Tensor, above: tuple[int, ...] = _FOR) -> str:
    """A pixel for each patch, the more opaque the larger its value."""
    values = values.float().cpu().unsqueeze(2)
    colours = torch.where(values > 0, torch.tensor(above), torch.tensor(_AGAINST)) / 255
    full = values.abs().quantile(_SATURATED)  # A few patches often outweigh all the rest.
    strength = (values.abs() / full.clamp(min=1e-30)).clamp(max=1)
    return picture_url(torch.cat([colours, 0.85 * strength], dim=2))
