"""A model with its tokenizer, and the text that a job calibrates and measures it on."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import cached_file

from polyhead import hf
from polyhead.convert import families, precision, sampling, text, variations
from polyhead.convert.progress import Progress
from polyhead.convert.stack import Stack
from polyhead.hf import load

HELD_OUT = 4  # Windows.
_TERMS = ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY")  # How such files' names start.


def config_of(name: str) -> Any:
    """Raises, before any weights are fetched, for a model that cannot be converted."""
    hf.register()
    config = load.config(name)
    families.family_of(config)
    for saved in config.architectures or ():
        if not saved.endswith(("ForCausalLM", "LMHeadModel")):
            raise ValueError(f"cannot convert a {saved}, expected a causal language model")
    return config


def tokenizer_of(name: str) -> Any:
    tokenizer = load.tokenizer(name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one from no files.
        raise ValueError(f"{name} has no tokenizer")
    return tokenizer


def model_of(name: str, device: torch.device) -> Any:
    model, unused = load.whole(AutoModelForCausalLM, name, dtype="auto", attn_implementation=hf.NAME)
    blocks = families.family_of(model.config).blocks
    for key in unused:
        if blocks in key.split(".") and not key.endswith(".masked_bias"):  # A constant of older GPT-2s.
            raise ValueError(f"{name} has weights that {type(model).__name__} would drop, such as {key}")
    return model.to(device).requires_grad_(False)


def old_settings(name: str) -> dict[str, Any]:
    """The rotary settings under the names that transformers 4 reads, if the model has them so."""
    saved, _ = PreTrainedConfig.get_config_dict(name)
    return {key: saved[key] for key in ("rope_theta", "rope_scaling") if key in saved}


def terms_of(name: str) -> dict[str, bytes]:
    """The model's licence and notice files, which a derived model must carry. Offline, those in the cache."""
    if not Path(name).is_dir():
        patterns = [f"{spelled(term)}*" for term in _TERMS for spelled in (str.upper, str.title, str.lower)]
        with contextlib.suppress(LocalEntryNotFoundError):
            snapshot_download(name, allow_patterns=["config.json", *patterns])  # It warns if none matches.
    files = Path(cached_file(name, "config.json") or name).parent.iterdir()
    return {x.name: x.read_bytes() for x in files if x.name.upper().startswith(_TERMS) and x.is_file()}


class Texts:
    """Reads its files at once, so that a bad one ends the job before the model loads.

    Attributes:
        training: Whole windows of `files`, up to `most`, less those held out.
        held_out: The windows to measure on, by name. Without `eval_files` they are the first of `files`.
    """

    def __init__(
        self,
        tokenizer: Any,
        files: Sequence[Path],
        eval_files: Sequence[Path],
        window: int,
        most: int | None,
    ) -> None:
        self.window, self.tokenizer = window, tokenizer
        contents = [text.read(file) for file in files]
        found = text.windows(contents, tokenizer, window, None if most is None else most + 2 * HELD_OUT)
        self.training = [ids for ids in found if len(ids) == window]
        if files and not self.training:
            raise ValueError(
                f"the text has {sum(map(len, found))} tokens, expected a window of {window} or more: "
                "give more text, or lower --window"
            )
        self.held_out: dict[str, list[Tensor]] = {}
        for file in eval_files:
            if (content := text.read(file)) in contents:
                raise ValueError(f"{file} is also text to learn from, expected held-out text")
            self.held_out[str(file)] = text.windows([content], tokenizer, window, HELD_OUT)
            if not self.held_out[str(file)]:
                raise ValueError(f"{file} has fewer than two tokens")
        if not eval_files and len(self.training) >= 2 * HELD_OUT:
            self.held_out["held-out text"], self.training = self.training[:HELD_OUT], self.training[HELD_OUT:]
        self.training = self.training[:most]

    def calibration(self, model: Any, count: int, progress: Progress) -> list[Tensor]:
        """`count` windows. The model writes what the files lack, and held-out text if there is none."""
        own = self.training[:count]
        spare = 0 if self.held_out else HELD_OUT
        if missing := spare + count - len(own):
            stack, random = Stack(model), torch.Generator().manual_seed(0)
            dtype = min(precision.fastest(model.device), model.dtype, key=lambda x: x.itemsize)
            arguments = text.opening(self.tokenizer), missing, self.window, random
            sampled = sampling.sample(
                stack, list(stack.blocks(dtype)), *arguments, partial(progress, "Sampling")
            )
            own += list(sampled[spare:])
            self.held_out = self.held_out or {"sampled text": list(sampled[:spare])}
        return variations.varied(own, self.tokenizer, Random(0))
