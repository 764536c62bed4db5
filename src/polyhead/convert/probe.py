"""Measures what an attention layer's projections take in, and how much their outputs matter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead.convert import precision
from polyhead.nn.attention import Attention, inputs_of

_TOKENS = 4096  # Enough for the covariance of one head.


class Sample(NamedTuple):
    """One call of a layer, and the output that it should give."""

    args: tuple[Any, ...]
    options: dict[str, Any]
    target: Tensor
    weight: Tensor  # Multiplies each token's error: (batch, length, 1).

    def weighted_output(self, layer: Attention) -> Tensor:
        with precision.mixed(self.target.device):
            return layer(*self.args, **self.options) * self.weight

    def loss(self, layer: Attention) -> Tensor:
        return (self.weighted_output(layer) - self.target * self.weight).square().sum(-1).mean()


class Traffic(NamedTuple):
    """A projection's inputs, (tokens, width), and the gradients of its outputs, (tokens, outputs)."""

    inputs: Tensor
    gradients: Tensor


def probe(layer: Attention, samples: Sequence[Sample], random: torch.Generator) -> dict[str, Traffic]:
    """Each projection's traffic when white noise is the gradient of the layer's weighted output.

    The gradients' covariance is then the curvature of the layer's squared error: it is large for a feature
    whose change would show in the output.
    """
    names = [*inputs_of(layer), "out"]
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    gradients: list[Tensor] = []

    def keep(_: object, args: tuple[Tensor], output: Tensor) -> None:
        inputs.append(args[0].detach())
        outputs.append(output.requires_grad_())

    hooks = [getattr(layer, name).register_forward_hook(keep) for name in names]
    tokens = 0
    with torch.enable_grad():
        for sample in samples:
            out = sample.weighted_output(layer)
            gradients += torch.autograd.grad(out, outputs, torch.randn(out.shape, generator=random).to(out))
            outputs.clear()
            tokens += sample.weight.numel()
            if tokens >= _TOKENS:
                break
    for hook in hooks:
        hook.remove()

    def joined(tensors: list[Tensor], first: int) -> Tensor:
        return torch.cat([x.flatten(0, -2) for x in tensors[first :: len(names)]]).float()

    return {name: Traffic(joined(inputs, at), joined(gradients, at)) for at, name in enumerate(names)}
