"""Exact, fused, programmable multi-head attention for PyTorch."""

# ruff: noqa: F403, F405

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any


def _is_the_command() -> bool:
    """Whether this process was started as `polyhead` or as `python -m polyhead`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m" and len(sys.orig_argv) > len(sys.argv):  # The module stands before the arguments.
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program) in ("polyhead", "polyhead.exe")


# The command has to pass through here, and must not wait for PyTorch before it has read its options.
if TYPE_CHECKING or not _is_the_command():
    from polyhead.public import *

__all__ = [
    "CacheFullError",
    "Explanation",
    "FallbackWarning",
    "KVCache",
    "attention",
    "attention_with_lse",
    "explain",
    "linear_attention",
    "masks",
    "scaled_dot_product_attention",
    "scores",
    "weights",
]


def __getattr__(name: str) -> Any:
    if name in ("convert", "distributed", "hf", "inspect", "masks", "nn", "scores"):  # On first use.
        return importlib.import_module(f"polyhead.{name}")
    if name in __all__:  # In the command only.
        return getattr(importlib.import_module("polyhead.public"), name)
    raise AttributeError(f"module 'polyhead' has no attribute {name!r}")
