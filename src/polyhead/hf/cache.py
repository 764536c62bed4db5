"""A cache for transformers' models that keeps each layer's keys and values in a `KVCache`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from polyhead import modes
from polyhead.cache.kv_cache import PAGE_SIZE, KVCache
from polyhead.cache.stored import Keys, Stored
from polyhead.hf.lazy import Lazy, densified, lazy
from polyhead.validate import MAX_LENGTH


class Cache(DynamicCache):
    """In place of `DynamicCache`: a step copies nothing that is stored, and beams share their pages.

    Args:
        config: The model's. With it, layers with a sliding window keep only that, and layers that keep
            something other than keys and values get transformers' own storage.
        capacity, int8, page_size: Those of `KVCache`, for each layer.
    """

    def __init__(
        self,
        config: PreTrainedConfig | None = None,
        *,
        capacity: int | None = None,
        int8: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> None:
        super().__init__(config=config)
        new_layer: Any = functools.partial(_Layer, capacity=capacity, int8=int8, page_size=page_size)
        new_layer()  # Bad options raise now.
        if self.layer_class_to_replicate is not None:
            self.layer_class_to_replicate = new_layer
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[index] = new_layer(window=getattr(layer, "sliding_window", None))
        if (int8 or capacity) and self.layers and not any(isinstance(x, _Layer) for x in self.layers):
            raise ValueError(
                "`int8` and `capacity` need layers of plain keys and values; this model has none"
            )

    @property
    def nbytes(self) -> int:
        """The size of the pages in use, over all layers."""
        return sum(layer.cache.nbytes for layer in self.layers if isinstance(layer, _Layer))


class _Held:
    """The source of a lazy tensor of keys or values. It starts at position 0, as the layer's mask does."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.built: Tensor | None = None  # Once built it may be edited in place, so it replaces the pages.

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = F.pad(self.stored.dense(), (0, 0, max(self.stored.contents.starts), 0))
        return self.built


def _as_tensor(stored: Stored) -> Tensor:
    if stored.given is not None:
        return stored.given
    batch, heads, _, dim = stored.shape
    return lazy(_Held(stored), (batch, heads, stored.contents.lengths[0], dim), stored.dtype, stored.device)


def in_place(key: Tensor, value: Tensor) -> tuple[Keys, Keys]:
    """The pages behind what a `Cache` gave a model, unless the model has touched it."""
    if isinstance(key, Lazy) and isinstance(value, Lazy):
        k, v = key.source, value.source
        if k.built is None and v.built is None and k.stored.contents is v.stored.contents:
            return k.stored, v.stored
    return densified(key), densified(value)


class _Layer(CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, **options: Any) -> None:
        self._options, self.sliding_window = options, options.get("window")
        self.is_sliding, self.record_past = self.sliding_window is not None, False
        self.reset()

    def reset(self) -> None:
        self.cache, self.is_initialized = KVCache(**self._options), False
        self._pair: tuple[Stored, Stored] | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    @modes.uncompiled
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        k, v = self.cache.append(key_states, value_states)
        self.lazy_initialization(key_states, value_states)
        self.cache.history = MAX_LENGTH if self.record_past else 0
        return _as_tensor(k), _as_tensor(v)

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._read(0)

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._read(1)

    @modes.uncompiled
    def _read(self, part: int) -> Tensor | None:
        """Cross-attention asks for its keys and its values one after the other, and needs one pair."""
        if self.is_initialized and (self._pair is None or not self._pair[0].contents.current):
            self._pair = self.cache.read()
        return None if self._pair is None else _as_tensor(self._pair[part])

    def get_seq_length(self) -> int:
        return max(self.cache.lengths, default=0)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """A window then drops keys only after a `crop`."""
        self.record_past, self.cache.history = True, MAX_LENGTH

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop got {tokens_to_remove}, expected minus the number of tokens to remove")
        self.cache.roll_back(min(-int(tokens_to_remove), self.get_seq_length()))
        self.cache.history = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self.cache.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.cache.lengths)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(len(self.cache.lengths))[torch.as_tensor(indices).cpu()])
