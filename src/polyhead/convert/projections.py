"""An attention layer's weights by head, and a layer made from them."""

import copy
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from polyhead.nn.attention import Attention, inputs_of

Module = TypeVar("Module", bound=nn.Module)


class Projections(NamedTuple):
    """Each is (width, heads, head_dim). In `q`, `k` and `v` a bias is one more row, the last."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor

    @classmethod
    def of(cls, layer: Attention) -> "Projections":
        heads = [
            head
            for name, counts in inputs_of(layer).items()
            for head in _rows(getattr(layer, name)).unflatten(1, (-1, layer.head_dim)).split(counts, dim=1)
        ]
        q, k, v = heads
        return cls(q, k, v, layer.out.weight.detach().unflatten(1, (-1, layer.head_dim)))

    def in_place_of(self, layer: Attention) -> Attention:
        """A copy of `layer` with these weights."""
        new = copy.deepcopy(layer)
        new.kv_heads, parts = self.k.shape[1], iter(self)
        for name, counts in inputs_of(new).items():
            rows = torch.cat([next(parts) for _ in counts], dim=1).flatten(1)
            linear = getattr(new, name)
            assign(linear, rows[: linear.in_features].T, None if linear.bias is None else rows[-1])
        assign(new.out, self.out.flatten(1), new.out.bias)
        return new


def assign(linear: nn.Linear, weight: Tensor, bias: Tensor | None) -> None:
    """Gives `linear` a copy of these weights, of any size, in its own dtype."""
    old = linear.weight
    linear.out_features = len(weight)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            value = value.detach().to(dtype=old.dtype, copy=True).contiguous()
            setattr(linear, name, nn.Parameter(value, old.requires_grad))


def sharing_copy(module: Module) -> Module:
    """A copy of the module's structure that holds the same parameters and buffers."""
    return copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})


def _rows(linear: nn.Linear) -> Tensor:
    weight = linear.weight.detach().T
    return weight if linear.bias is None else torch.cat([weight, linear.bias.detach()[None]])
