"""Loads models by their name on the Hub or their folder, and runs none of their code."""

import contextlib
import inspect
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel

from polyhead import hf


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise ValueError(f"cannot load {what}: its pickle is damaged, or holds more than tensors") from None
    except (KeyError, OSError, RuntimeError, ValueError, SafetensorError, StrictDataclassError) as error:
        reason = str(error).strip().partition("\n")[0]  # The rest is general advice.
        raise ValueError(f"cannot load {what}: {reason}") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' warnings."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def config(name: str) -> Any:
    with _naming(f"{name} as a folder or as a model on the Hub"):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def tokenizer(name: str) -> Any:
    with _naming(f"the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def pretrained(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained(name, **options)`, for a model or a processor."""
    with _naming(name):
        return kind.from_pretrained(name, trust_remote_code=False, **options)


def image_processor(name: str) -> Any:
    # In transformers 5.17, the name at the top of the package demands torchvision, which is not needed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with quietly():  # It advises installing torchvision.
        return pretrained(AutoImageProcessor, name)


def whole(kind: Any, name: str, **options: Any) -> tuple[Any, list[str]]:
    """A model of which no weight is filled in at random, and the names of saved weights that it drops."""
    with quietly():
        model, found = pretrained(
            kind, name, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    if missing := [key for key in found["missing_keys"] if "pooler" not in key]:  # It follows all attention.
        raise ValueError(f"{name} lacks weights such as {min(missing)}")
    if found["mismatched_keys"]:
        key, saved, wanted = min(found["mismatched_keys"])
        raise ValueError(f"{name} has {key} of shape {tuple(saved)}, and its config expects {tuple(wanted)}")
    return model, sorted(found["unexpected_keys"])


def for_inspection(name: str) -> Any:
    """The model in float32 on polyhead's attention, with the head that it was saved with."""
    hf.register()
    saved = (config(name).architectures or [""])[0]
    kind = getattr(transformers, saved, None)
    kind = kind if isinstance(kind, type) and issubclass(kind, PreTrainedModel) else AutoModel
    model, _ = whole(kind, name, dtype=torch.float32)
    use_polyhead(model)
    return model


def use_polyhead(model: Any) -> None:
    use_attention(model, hf.NAME)
    if model.config._attn_implementation != hf.NAME:
        raise ValueError(f"{type(model).__name__} has its own attention, which polyhead cannot replace")


def use_attention(model: Any, attention: str) -> None:
    for part in model.modules():  # In transformers 5.17, T5 does not hand the choice to its stacks.
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation(attention)


def cache_argument(model: Any) -> str:
    """The name under which this release of transformers takes a cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
