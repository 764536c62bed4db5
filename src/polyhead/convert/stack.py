"""A transformers language model as a stack of polyhead's layers, and back."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.activations import NewGELUActivation

from polyhead import hf, masks
from polyhead.cache.kv_cache import KVCache
from polyhead.convert import families, precision
from polyhead.convert.projections import assign
from polyhead.nn import Attention, RotaryEmbedding


class _ModelRotary(RotaryEmbedding):
    """The model's own rotation, with whatever scaling it has."""

    def __init__(self, table: Any) -> None:
        super().__init__(2 * len(table.inv_freq))
        self.angles: Callable[..., Any] = table.forward  # Not a submodule: it stays in its dtype.
        self.turn = sys.modules[type(table).__module__].apply_rotary_pos_emb

    def forward(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert positions is not None
        return self.turn(q, k, *self.angles(q, torch.atleast_2d(positions)))


class Block(nn.Module):
    """One block in two halves, so that another attention can take the place of its own."""

    def __init__(self, stack: "Stack", index: int, dtype: torch.dtype) -> None:
        super().__init__()
        family, source = stack.family, stack.sources[index]
        self.attention = stack.attention(index, dtype)
        self.attention_norm = _in_dtype(getattr(source, family.attention_norm), torch.float32)
        self.mlp_norm = _in_dtype(getattr(source, family.mlp_norm), torch.float32)
        self.mlp, self.dtype = _in_dtype(source.mlp, dtype), dtype
        if isinstance(getattr(self.mlp, "act", None), NewGELUActivation):
            self.mlp.act = nn.GELU("tanh")  # The same function in one pass.
        owner = stack.model.config if family.windowed else getattr(source, family.attention)
        window = getattr(owner, "sliding_window", None)
        self.mask = masks.causal() if window is None else masks.causal() & masks.window(window)

    def normed(self, hidden: Tensor) -> Tensor:
        return self.attention_norm(hidden).to(self.dtype)

    def attend(
        self, hidden: Tensor, attention: Attention | None = None, cache: KVCache | None = None
    ) -> Tensor:
        with precision.mixed(hidden.device):
            return hidden + (attention or self.attention)(self.normed(hidden), mask=self.mask, cache=cache)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.mlp_norm(hidden).to(self.dtype))


class Stack:
    """Reads a model, and never changes it. The hidden states between blocks are float32."""

    def __init__(self, model: Any) -> None:
        self.model, self.family = model, families.family_of(model.config)
        if model.get_output_embeddings() is None:
            raise ValueError(f"cannot convert a {type(model).__name__}, expected a causal language model")
        self.base, self.device = model.base_model, model.device
        self.sources = getattr(self.base, self.family.blocks)
        self.final_norm = _in_dtype(getattr(self.base, self.family.final_norm), torch.float32)

    def blocks(self, dtype: torch.dtype | None = None) -> Iterable[Block]:
        """Each is made when it is asked for, by default in the fastest dtype."""
        dtype = dtype or precision.fastest(self.device)
        return (Block(self, index, dtype) for index in range(len(self.sources)))

    @torch.no_grad()
    def embed(self, ids: Tensor, first_position: int = 0) -> Tensor:
        hidden = self.model.get_input_embeddings()(ids.to(self.device)).float()
        if self.family.positions is None:
            return hidden
        return hidden + getattr(self.base, self.family.positions).weight[first_position:][: ids.shape[1]]

    @torch.no_grad()
    def unembedding(self, dtype: torch.dtype) -> Tensor:
        """(vocabulary, width), less its mean row. That changes no softmax, and GPT-2's logits, which lie
        around -100, then survive bfloat16."""
        weight = self.model.get_output_embeddings().weight
        return (weight - weight.mean(0)).to(dtype)

    def attention(self, index: int, dtype: torch.dtype) -> Attention:
        family, config = self.family, self.model.config
        source = getattr(self.sources[index], family.attention)
        inputs, out = [getattr(source, name) for name in family.qkv], getattr(source, family.out)
        layer = Attention(
            config.hidden_size,
            config.num_attention_heads,
            families.kv_heads_of(config),
            head_dim=source.head_dim,
            bias=inputs[0].bias is not None,
            out_bias=out.bias is not None,
            scale=source.scaling,
            device="meta",
            dtype=dtype,
        )
        for linear, parts in ((layer.qkv, inputs), (layer.out, [out])):
            weight = torch.cat([part.weight.T if family.transposed else part.weight for part in parts])
            assign(linear, weight, None if linear.bias is None else torch.cat([part.bias for part in parts]))
        if family.rotary is not None:
            layer.rotary = _ModelRotary(getattr(self.base, family.rotary))
        return layer.eval().requires_grad_(False)

    def with_attention(self, layers: Iterable[Attention]) -> Any:
        """A new model that has these layers, and shares all other weights with the old."""
        family, state = self.family, self.model.state_dict()
        for index, layer in enumerate(layers):
            prefix = f"{self.model.base_model_prefix}.{family.blocks}.{index}.{family.attention}"
            state |= {f"{prefix}.{name}": x.to(self.model.dtype) for name, x in self._weights(layer).items()}
        hf.register()
        config = families.with_kv_heads(self.model.config, layer.kv_heads)
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model, found = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=self.model.dtype,
            attn_implementation=self.model.config._attn_implementation,
            generation_config=self.model.generation_config,
            output_loading_info=True,
        )
        if strays := found["unexpected_keys"] or found["missing_keys"]:
            raise ValueError(
                f"cannot convert a model with wrapped or added modules, as at {min(strays)}: "
                "merge adapters, and compile or parametrize after the conversion"
            )
        # Loading made a new one, which may differ.
        model.generation_config = copy.deepcopy(self.model.generation_config)
        return model.to(self.device)

    def _weights(self, layer: Attention) -> dict[str, Tensor]:
        family, weights = self.family, {}
        sizes = [heads * layer.head_dim for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
        pairs = ((layer.qkv, family.qkv), (layer.out, (family.out,)))
        for (linear, names), kind in itertools.product(pairs, ("weight", "bias")):
            if (whole := getattr(linear, kind)) is not None:
                for name, part in zip(
                    names, whole.detach().split(sizes if names[1:] else len(whole)), strict=True
                ):
                    part = part.t() if family.transposed else part
                    weights[f"{name}.{kind}"] = part.clone(memory_format=torch.contiguous_format)
        return weights


def _in_dtype(module: nn.Module, dtype: torch.dtype) -> Any:
    """A frozen copy, which shares the weights' memory if they have that dtype."""
    frozen = {id(x): nn.Parameter(x.detach().to(dtype), requires_grad=False) for x in module.parameters()}
    return copy.deepcopy(module, frozen).eval()
