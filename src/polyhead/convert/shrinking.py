"""Converts a model in memory, a layer at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from polyhead import modes, validate
from polyhead.convert import defaults, groups, layer
from polyhead.convert.probe import Sample
from polyhead.convert.progress import Progress, silent
from polyhead.convert.projections import Module, sharing_copy
from polyhead.nn.attention import Attention, inputs_of

METHODS = ("fit", "mean")


@torch.no_grad()
def shrink(
    model: Module,
    kv_heads: int,
    batches: Iterable[Any] = (),
    *,
    method: str = "fit",
    steps: int | None = None,
    progress: Progress = silent,
) -> Module:
    """A new model with `kv_heads` K/V heads. It shares its weights outside attention with `model`.

    Args:
        model: A causal language model of transformers, or a module with `polyhead.nn.Attention` layers.
        batches: Calibration data. For transformers, token ids without padding: (length,) or (batch, length).
            Otherwise each is the model's argument, or a tuple or dict of them.
        method: "fit", or "mean" for the mean pooling of Ainslie et al. (2023), which needs no data.
        steps: Gradient steps for each layer after the closed form of "fit", which share out the batches.
            By default 64.
    """
    steps = checked_steps(method, steps)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    if torch.is_inference_mode_enabled():
        raise RuntimeError("shrink takes gradients, so call it outside torch.inference_mode()")
    own = any(isinstance(part, Attention) for part in model.modules()) or not hasattr(
        model, "base_model_prefix"
    )
    convert = _shrink_layers if own else _shrink_language_model
    return convert(model, kv_heads, list(batches), method, steps, progress)


def checked_steps(method: str, steps: int | None) -> int:
    if method not in METHODS:
        raise ValueError(f"method is {method!r}, expected one of {', '.join(METHODS)}")
    if method == "mean" and steps is not None:
        raise ValueError("steps is given, expected none: mean pooling takes no gradient steps")
    return defaults.STEPS if steps is None else validate.positive("steps", steps, least=0)


def _need(batches: Sequence[Any]) -> None:
    if not batches:
        raise ValueError('batches is empty, expected calibration data for method="fit"')


def _shrink_language_model(
    model: Any, kv_heads: int, batches: list[Any], method: str, steps: int, progress: Progress
) -> Any:
    from polyhead.convert import families, text
    from polyhead.convert.stack import Stack

    stack, present = Stack(model), families.kv_heads_of(model.config)
    groups.check_count(kv_heads, present)
    count = len(stack.sources)

    def fitted() -> Iterator[Attention]:
        """Each layer gets the converted model's hidden states, and aims at the original's: so it also makes
        up for the errors of the layers before it."""
        original = [stack.embed(text.checked(ids, model.config)) for ids in batches]
        converted = list(original)
        for index, block in enumerate(stack.blocks()):
            progress("Converting", index / count)
            samples = []
            for at, hidden in enumerate(converted):
                goal = original[at] = block.attend(original[at])
                weight = 1 / goal.norm(dim=-1, keepdim=True).clamp(min=1e-6)  # As the next norm will.
                samples.append(Sample((block.normed(hidden),), {"mask": block.mask}, goal - hidden, weight))
            new = layer.fitted(stack.attention(index, torch.float32), kv_heads, samples, steps, reorder=True)
            del samples
            yield new
            if index + 1 < count:
                for at, hidden in enumerate(converted):
                    converted[at] = block.feed_forward(block.attend(hidden, new))
                    original[at] = block.feed_forward(original[at])

    if method == "mean" or kv_heads == present:
        return stack.with_attention(
            layer.mean_pooled(stack.attention(at, model.dtype), kv_heads) for at in range(count)
        )
    _need(batches)
    return stack.with_attention(fitted())


def _shrink_layers(
    source: Any, kv_heads: int, batches: list[Any], method: str, steps: int, progress: Progress
) -> Any:
    """Query heads keep their places here, because a mask, a bias or a gate may go by a head's number."""
    for name, part in source.named_modules():
        _check(name or "the model", part, kv_heads, method)
    model = sharing_copy(source)
    layers = {name: part for name, part in model.named_modules() if isinstance(part, Attention)}
    if not layers:
        raise ValueError(f"cannot convert a {type(model).__name__}: it has no polyhead.nn.Attention")
    with modes.evaluating(model):
        for index, (name, old) in enumerate(layers.items()):
            progress("Converting", index / len(layers))
            if method == "mean" or kv_heads == old.kv_heads:
                new = layer.mean_pooled(old, kv_heads)
            else:
                _need(batches)
                new = layer.fitted(old, kv_heads, _calls(model, name, batches), steps, reorder=False)
            for projection in (*inputs_of(old), "out"):
                like = getattr(old, projection).weight
                linear = getattr(new, projection).to(like.dtype).requires_grad_(like.requires_grad)
                setattr(old, projection, linear.train(source.get_submodule(name).training))
            old.kv_heads = kv_heads
    return model


def _check(name: str, part: nn.Module, kv_heads: int, method: str) -> None:
    if isinstance(part, nn.MultiheadAttention):
        raise ValueError(f"cannot convert {name}: MultiheadAttention has no place for fewer K/V heads")
    if isinstance(part, Attention):
        groups.check_count(kv_heads, part.kv_heads)
        if any(type(getattr(part, linear)) is not nn.Linear for linear in (*inputs_of(part), "out")):
            raise ValueError(f"cannot convert {name}: its projections are not plain torch.nn.Linear")
        if getattr(part, "mesh", None) is not None:
            raise ValueError(f"cannot convert {name}: its heads are spread over processes")
        if method == "fit" and kv_heads != part.kv_heads and (what := layer.obstacle(part)):
            raise ValueError(f'cannot fit {name}, which has {what}: use method="mean" and train')


def _calls(model: nn.Module, name: str, batches: Sequence[Any]) -> list[Sample]:
    """What the named layer takes and gives when the model runs on each batch."""
    samples = []

    def keep(_: object, args: tuple[Any, ...], options: dict[str, Any], output: Tensor) -> None:
        if options.get("cache") is not None or options.get("ring") is not None:
            raise ValueError(f"{name or 'the model'} is called with a cache or a ring, expected neither")
        args, options, output = tree_map_only(Tensor, _kept, (args, options, output))
        samples.append(Sample(args, options, output, output.new_ones(*output.shape[:2], 1)))

    with model.get_submodule(name).register_forward_hook(keep, with_kwargs=True):
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*(batch if isinstance(batch, tuple | list) else [batch]))
    if not samples:
        raise ValueError(f"cannot fit {name}: no batch makes the model call it")
    return samples


def _kept(x: Tensor) -> Tensor:
    return x.detach().to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)
