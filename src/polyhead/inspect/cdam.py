"""Class-discriminative attention maps (Brocki et al., arXiv 2312.02364) for vision transformers."""

import numbers
from typing import Any

import torch
from torch import Tensor, nn

from polyhead import reference
from polyhead.inspect.models import check_evaluating
from polyhead.inspect.watching import none_seen, watching


def cdam(
    model: nn.Module,
    pixel_values: Tensor,
    target: int | str | None = None,
    *,
    concept: Tensor | None = None,
    norm: nn.Module | None = None,
) -> Tensor:
    """Each token's evidence for a class or a concept, or against it if negative: (batch, tokens).

    It is the sum over features of a token times the score's gradient for it, at the output of the last
    block's first LayerNorm. The class token comes first, as in the model.

    Args:
        pixel_values: A batch of prepared images.
        target: The class, by number or by a label in `model.config`. Its logit is the score. By default,
            each image's most likely class.
        concept: Prepared example images. The score is then the dot product of the image's latent vector
            with the mean of theirs. A latent vector is the class token after the model's last norm, or the
            pooled tokens if there is none.
        norm: The module at whose output to measure. By default the first norm of the last block.
    """
    if target is not None and concept is not None:
        raise ValueError("target and concept are both given, expected at most one")
    if hasattr(model, "vision_model") and getattr(model, "main_input_name", "pixel_values") != "pixel_values":
        raise ValueError(f"{type(model).__name__} takes more than images: pass its vision_model")
    check_evaluating(model)
    for name, images in (("pixel_values", pixel_values), ("concept", concept)):
        if not (
            images is concept is None or (isinstance(images, Tensor) and images.dim() == 4 and len(images))
        ):
            raise ValueError(
                f"{name} must be a tensor of one or more images: (batch, channels, height, width)"
            )
    norm = _last_first_norm(model, pixel_values[:1]) if norm is None else norm

    direction = None
    if concept is not None:
        with torch.no_grad():
            direction = torch.cat([_latent(model, part) for part in concept.split(8)]).mean(dim=0)

    seen: list[Tensor] = []

    def cut(module: nn.Module, args: Any, out: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # Only what follows needs a graph.
        seen.append(out.detach().requires_grad_())
        return seen[-1]

    with torch.inference_mode(False), torch.no_grad(), norm.register_forward_hook(cut):
        if direction is None:
            scores = _logits(model, pixel_values, target)
        else:
            scores = _latent(model, pixel_values) @ direction.clone()
        if not seen:
            raise ValueError("norm did not run, expected a module of the model")
        (gradient,) = torch.autograd.grad(scores.sum(), seen[-1])
    return (reference.widened(seen[-1].detach()) * gradient).sum(dim=-1)


def _last_first_norm(model: nn.Module, image: Tensor) -> nn.Module:
    """In a block that normalises first, that is the norm just before its attention."""
    callers: list[str] = []

    def note(name: str, module: nn.Module, arguments: Any, out: Tensor) -> Tensor:
        if arguments.q.shape[2] == arguments.k.shape[2]:  # Not a head that pools the tokens.
            callers.append(name)
        return out

    with torch.no_grad(), watching(model, note):
        model(image)
    if not callers:
        raise none_seen(model)
    path = callers[-1].split(".")
    for depth in reversed(range(len(path))):
        for part in model.get_submodule(".".join(path[:depth])).children():
            if type(part).__name__.endswith("Norm"):
                return part
    raise ValueError(f"found no norm around {callers[-1]}: pass the last block's first one as `norm`")


def _logits(model: nn.Module, images: Tensor, target: int | str | None) -> Tensor:
    output = model(images)
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if logits is None or logits.dim() != 2:
        raise ValueError(f"{type(model).__name__} gives no class logits: pass example images as `concept`")
    return logits.amax(dim=1) if target is None else logits[:, class_number(model, target, logits.shape[1])]


def class_number(model: nn.Module, target: int | str, classes: int) -> int:
    """A label may be any of its comma-separated names, in any case, as "tabby" for "tabby, tabby cat"."""
    if not isinstance(target, str):
        if not (isinstance(target, (numbers.Integral, Tensor)) and 0 <= target < classes):
            raise ValueError(f"target is {target!r}, expected a label or a class from 0 to {classes - 1}")
        return int(target)
    labels: dict[int, str] = getattr(getattr(model, "config", None), "id2label", None) or {}
    found = [n for n, label in labels.items() if label == target] or [
        n for n, label in labels.items() if target.casefold() in map(str.strip, label.casefold().split(","))
    ]
    if len(found) != 1:
        near = found or [n for n, label in labels.items() if target.casefold() in label.casefold()][:5]
        hint = "".join(f"; {n} is {labels[n]!r}" for n in near)
        raise ValueError(f"{len(found)} classes have the label {target!r}, expected one{hint}")
    return found[0]


def _latent(model: nn.Module, images: Tensor) -> Tensor:
    body = getattr(model, "vision_model", getattr(model, "base_model", model))
    output = body(images)
    if isinstance(output, Tensor):
        return output[:, 0] if output.dim() == 3 else output
    pooled = getattr(output, "pooler_output", None)
    # ViT's pooler adds a layer that most checkpoints leave untrained. CLIP's last norm is in its pooling.
    if pooled is not None and not hasattr(getattr(body, "pooler", None), "dense"):
        return pooled
    states = output.last_hidden_state
    return states[:, 0] if any("cls" in name for name, _ in body.named_parameters()) else states.mean(dim=1)
