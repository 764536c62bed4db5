"""From a model's name to a converted folder."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from polyhead import validate
from polyhead.convert import defaults, families, groups, report, shrinking, source
from polyhead.convert.folder import Output
from polyhead.convert.progress import Progress, silent
from polyhead.convert.text import File, paths, window_for


def convert(
    model: File,
    kv_heads: int,
    output: File,
    *,
    method: str = "fit",
    text: File | Sequence[File] = (),
    eval_text: File | Sequence[File] = (),
    tokens: int | None = None,
    steps: int | None = None,
    window: int | None = None,
    device: str | torch.device = "cpu",
    overwrite: bool = False,
    progress: Progress = silent,
) -> report.Report:
    """Writes `model`, a name on the Hub or a folder, to the folder `output` with `kv_heads` K/V heads.

    Args:
        method: "fit", or "mean" for the mean pooling of Ainslie et al. (2023).
        text: UTF-8 files to calibrate on. The model itself samples what they lack of `tokens`.
        eval_text: Files to measure on. By default a part of the calibration text is held out.
        tokens: How many "fit" calibrates on, by default 32768.
        steps: Its gradient steps for each layer after the closed form, by default 64.
        window: Tokens that the model reads together. By default 1024, or all its positions if fewer.
        overwrite: Whether an earlier output of polyhead may be replaced.
    """
    name, files, eval_files = str(model), paths(text), paths(eval_text)
    shrinking.checked_steps(method, steps)
    if method == "mean" and tokens is not None:
        raise ValueError("tokens is given, expected none: mean pooling is not calibrated")
    tokens = defaults.TOKENS if tokens is None else tokens
    device, config = _usable(device), source.config_of(name)
    groups.check_count(kv_heads, families.kv_heads_of(config))
    window = window_for(config, window)
    count = math.ceil(validate.positive("tokens", tokens) / window)
    with Output(output, [name, *files, *eval_files], overwrite) as folder:
        progress("Loading", 0)
        tokenizer = source.tokenizer_of(name)
        settings, terms = source.old_settings(name), source.terms_of(name)
        texts = source.Texts(tokenizer, files, eval_files, window, count)
        original: Any = source.model_of(name, device)
        folder.check_room(original.get_memory_footprint())
        fitting = method == "fit" and kv_heads != families.kv_heads_of(config)
        windows = texts.calibration(original, count if fitting else 0, progress)
        converted = shrinking.shrink(
            original, kv_heads, windows, method=method, steps=steps, progress=progress
        )
        found = report.compare(
            {"original": original, "converted": converted}, texts.held_out, window, progress
        )
        progress("Saving", 0)
        record = {"source": name, "method": method, **dataclasses.asdict(found)}
        folder.publish(converted, tokenizer, settings, terms, record)
    return found


def _usable(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=name).cpu().to(name).device  # A device without values fails too.
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
