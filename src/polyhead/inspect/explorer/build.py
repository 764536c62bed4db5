"""From a model and its input to a page."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers

from polyhead.hf import load
from polyhead.inspect import tokens
from polyhead.inspect.explorer import layer, pictures, texts
from polyhead.inspect.explorer.layer import Layer
from polyhead.inspect.explorer.page import Page
from polyhead.inspect.explorer.scene import Part, Scene
from polyhead.inspect.images import read_image
from polyhead.inspect.models import check_evaluating, tower
from polyhead.inspect.roles import Roles, head_roles
from polyhead.inspect.watching import none_seen

MOST_BYTES = 400 * 10**6


def text_page(
    model: Any, tokenizer: Any, text: str | None, translation: str | None, layers: Any, roles: Roles | bool
) -> Page:
    if any(given is not None and not given.strip() for given in (text, translation)):
        raise ValueError(f"the {'text' if text is not None and not text.strip() else 'translation'} is empty")
    whole = _loaded(model)
    model = tower(whole, "text_model")
    tokens.check_reads_text(model)
    tokenizer = load.tokenizer(_name(whole, "tokenizer")) if tokenizer is None else tokenizer
    with torch.no_grad():
        scene = texts.scene(model, tokenizer, text, translation)
        parts = _packed(model, scene, layers)
    if not isinstance(roles, Roles):
        roles = head_roles(whole, tokenizer) if roles else Roles()
    return Page(_title(whole), parts, roles, scene.notes, [whole.name_or_path])


def picture_page(
    model: Any, processor: Any, image: Any, labels: Sequence[int | str], concept: Sequence[Any], layers: Any
) -> Page:
    given = [image, *concept]
    image, *examples = map(read_image, given)
    whole = _loaded(model)
    model = tower(whole, "vision_model")
    if model.main_input_name != "pixel_values":
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, expected a model of images")
    if processor is None:
        processor = load.image_processor(_name(whole, "processor"))
    with torch.no_grad():
        scene = pictures.scene(model, processor, image, labels, examples)
        parts = _packed(model, scene, layers)
    files = [x for x in (getattr(x, "filename", x) for x in given) if isinstance(x, (str, os.PathLike))]
    return Page(_title(whole), parts, Roles(), scene.notes, [whole.name_or_path, *files])


def _loaded(model: Any) -> Any:
    if isinstance(model, (str, os.PathLike)):
        return load.for_inspection(os.fspath(model))
    if not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        raise TypeError(
            f"model is a {type(model).__name__}, expected a transformers model, its name or its folder"
        )
    check_evaluating(model)
    return model


def _name(model: Any, wanted: str) -> str:
    if not model.name_or_path:
        raise ValueError(f"the model was not loaded by a name, so its {wanted} is unknown: pass `{wanted}`")
    return model.name_or_path


def _title(model: Any) -> str:
    """Of a folder only the last name, since the page may be passed on."""
    name = model.name_or_path
    return (os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name) or type(model).__name__


def _packed(model: Any, scene: Scene, wanted: Collection[int] | None) -> list[tuple[Part, list[Layer]]]:
    calls = scene.recorded.calls
    known = sorted(number for part in scene.parts for number in part.numbers)
    if not known:
        raise none_seen(model)
    if wanted is not None and not (len(wanted) and set(wanted) <= set(known)):
        raise ValueError(f"layers are {list(wanted)}, expected one or more from 0 to {known[-1]}")
    chosen = [(part, [n for n in part.numbers if wanted is None or n in wanted]) for part in scene.parts]
    for part, numbers in chosen:
        for call in (calls[number] for number in numbers):
            if (call.shape.batch, *call.shape[2:]) != (1, len(part.queries), len(part.keys)):
                raise NotImplementedError(
                    f"the page cannot express {call.name}: it has {call.shape}, "
                    f"expected one row of {len(part.queries)} queries and {len(part.keys)} keys"
                )
    projections = {number: scene.recorded.projection(number) for _, numbers in chosen for number in numbers}
    size = sum(layer.size(calls[number], projection) for number, projection in projections.items())
    if size > MOST_BYTES:
        raise ValueError(
            f"the page would take {size / 1e6:.0f} MB, and the limit is {MOST_BYTES / 1e6:.0f} MB: "
            f"choose fewer than {len(projections)} layers, or a shorter text"
        )
    return [
        (part, [layer.stored(number, calls[number], projections[number]) for number in numbers])
        for part, numbers in chosen
        if numbers
    ]
