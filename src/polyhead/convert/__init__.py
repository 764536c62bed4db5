"""Shrinks a model's K/V cache: converts MHA to GQA or MQA, and uptrains the result."""

import importlib
from typing import TYPE_CHECKING, Any

from polyhead import extras

if TYPE_CHECKING:
    from polyhead.convert.conversion import convert
    from polyhead.convert.report import Report
    from polyhead.convert.shrinking import shrink
    from polyhead.convert.uptraining import uptrain

__all__ = ["Report", "convert", "shrink", "uptrain"]

_WITH_TRANSFORMERS = {"Report": "report", "convert": "conversion", "uptrain": "uptraining"}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command's help can read `defaults` without PyTorch."""
    if name == "shrink":  # It needs no extra for polyhead's own layers.
        return importlib.import_module(f"{__name__}.shrinking").shrink
    if name not in _WITH_TRANSFORMERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with extras.named():
        importlib.import_module("polyhead.hf")
        return getattr(importlib.import_module(f"{__name__}.{_WITH_TRANSFORMERS[name]}"), name)
