"""Exact, fused, programmable multi-head attention for PyTorch."""

import importlib
from types import ModuleType

from polyhead import masks, scores
from polyhead.explanation import Explanation, explain
from polyhead.functional import attention, attention_with_lse
from polyhead.sdpa import scaled_dot_product_attention
from polyhead.site import FallbackWarning

__all__ = [
    "Explanation",
    "FallbackWarning",
    "attention",
    "attention_with_lse",
    "explain",
    "masks",
    "scaled_dot_product_attention",
    "scores",
]


def __getattr__(name: str) -> ModuleType:
    if name == "hf":  # It imports transformers, so it loads on first use.
        return importlib.import_module("polyhead.hf")
    raise AttributeError(f"module 'polyhead' has no attribute {name!r}")
