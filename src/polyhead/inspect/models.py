"""What inspection asks of a model, whether it reads text or pictures."""

from typing import Any

from torch import nn


def tower(model: nn.Module, name: str) -> Any:
    """The model, or its "text_model" or "vision_model" if it has both, as CLIP and its kin do."""
    return getattr(model, name, model) if hasattr(model, "get_text_features") else model


def check_evaluating(model: nn.Module) -> None:
    if any(part.training for part in model.modules()):
        raise ValueError("the model is in training mode, where dropout would change it: call model.eval()")
