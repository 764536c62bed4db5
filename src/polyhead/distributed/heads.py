"""Tensor parallelism for `polyhead.nn.Attention`, as in Megatron-LM (Shoeybi et al., 2019)."""

from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from polyhead.distributed.projections import FromHeads, Projection, ToHeads
from polyhead.distributed.ranks import Ranks
from polyhead.nn.attention import Attention, inputs_of

_Module = TypeVar("_Module", bound=nn.Module)


def shard_heads(model: _Module, mesh: DeviceMesh) -> _Module:
    """Shares out the heads of every `Attention` in `model` among the ranks of `mesh`, in place.

    Each rank keeps whole K/V groups. If ranks outnumber K/V heads, the groups are cut too, and the weights of
    K and V are replicated. All ranks take the state of the first one's model, and must give it the same
    input. All get the whole output, and whole gradients of whatever they all hold. Make the optimizer
    afterwards.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is {mesh!r}, expected a DeviceMesh; see `init_device_mesh`")
    layers, ranks = [x for x in model.modules() if isinstance(x, Attention)], Ranks(mesh)
    with ranks.agreement() as notes:
        if not layers:
            raise ValueError(f"the {type(model).__name__} has no polyhead.nn.Attention to shard")
        owners: list[nn.Module] = [model, *[child for x in model.modules() for child in x.children()]]
        uses = Counter(x for owner in owners for x in owner.parameters(recurse=False))
        for layer in layers:
            _check(layer, ranks.size, uses)
        state = [x for x in model.state_dict().values() if type(x) is Tensor]
        notes.digest("the model's shapes and dtypes", [(x.shape, x.dtype, x.is_meta) for x in state])
    for x in state:
        if ranks.size > 1 and not x.is_meta:
            ranks.broadcast(first := x.to(mesh.device_type).contiguous(), 0)
            x.copy_(first)
    for layer in layers:
        for name, heads in _inputs(layer).items():
            setattr(layer, name, ToHeads(getattr(layer, name), mesh, heads, layer.head_dim))
        layer.out, layer.mesh = FromHeads(layer.out, mesh), mesh  # type: ignore[assignment]
    return model


def _inputs(layer: Attention) -> dict[str, list[int]]:
    """The layer's projections to heads, and the heads of each of their parts."""
    return inputs_of(layer) | ({} if layer.gate is None else {"gate": [layer.heads]})


def _check(layer: Attention, ranks: int, uses: Counter[nn.Parameter]) -> None:
    if layer.mesh is not None:
        raise ValueError("a layer's heads are already sharded")
    if layer.heads % ranks or (layer.kv_heads % ranks and ranks % layer.kv_heads):
        raise ValueError(
            f"the mesh has {ranks} ranks, expected a divisor of heads = {layer.heads} "
            f"that is a divisor or a multiple of kv_heads = {layer.kv_heads}"
        )
    for name in (*_inputs(layer), "out"):
        linear = getattr(layer, name)
        if type(linear) is not nn.Linear or isinstance(linear.weight, DTensor):
            raise TypeError(
                f"a layer's {name} is a {type(linear).__name__}, expected a whole, plain nn.Linear"
            )
        if any(uses[x] > 1 for x in linear.parameters()):
            raise ValueError(f"a layer's {name} is tied to another module, which sharding would undo")


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    """On every rank, the state dict that `model` would have without `shard_heads`. All ranks must call it."""
    state = model.state_dict()
    for key, x in state.items():
        state[key] = x.full_tensor() if isinstance(x, DTensor) else x
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Projection):
            for key, parts in module.lists(f"{name}." if name else ""):
                state[key] = torch.cat([state.pop(part) for part in parts])
    return state
