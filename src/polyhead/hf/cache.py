"""A cache for transformers' models that keeps each layer's keys and values in a `KVCache`."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from polyhead import modes
from polyhead.cache.kv_cache import PAGE_SIZE, KVCache
from polyhead.cache.pool import CacheFullError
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
        offloading: bool = False,  # Models that build a second cache like the given one pass it.
    ) -> None:
        if offloading:
            raise NotImplementedError("polyhead's cache cannot be offloaded: use transformers' DynamicCache")
        super().__init__(config=config)
        new_layer: Any = functools.partial(_Layer, capacity=capacity, int8=int8, page_size=page_size)
        new_layer()  # Bad options raise now.
        if self.layer_class_to_replicate is not None:
            self.layer_class_to_replicate = new_layer
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[index] = new_layer(window=getattr(layer, "sliding_window", None))
        others = [type(layer).__name__ for layer in self.layers if not isinstance(layer, _Layer)]
        if others and (capacity or (int8 and len(others) == len(self.layers))):
            option = "capacity" if capacity else "int8"
            raise ValueError(
                f"{option} needs layers of plain keys and values, but the model has a {others[0]}"
            )

    @property
    def _paged(self) -> list["_Layer"]:
        return [layer for layer in self.layers if isinstance(layer, _Layer)]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        except CacheFullError:  # Earlier layers with a window may have had room for this step.
            length = self.get_seq_length(layer_idx)
            for layer in self._paged:
                layer.cache.roll_back(max(layer.get_seq_length() - length, 0))
            raise

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self._paged:  # All layers are cropped, or none.
            layer.cache.lengths_without(layer.to_remove(tokens_to_remove))
        super().crop(tokens_to_remove)

    @property
    def nbytes(self) -> int:
        """The size of the pages in use, over all layers."""
        return sum(layer.cache.nbytes for layer in self._paged)


class _Held:
    """The source of a lazy tensor of keys or values."""

    unwritable = "keys and values in polyhead's cache cannot be edited: use transformers' DynamicCache"

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.built: Tensor | None = None

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = self.stored.dense()[:, :, -self.stored.contents.starts[0] :].contiguous()
        return self.built


def _counted_from(first: int, k: Stored, v: Stored) -> tuple[Stored, Stored]:
    """The pair with positions as transformers' masks count them, from the first key in the window."""
    if first:
        moved = {
            name: [x - first for x in getattr(k.contents, name)] for name in ("starts", "lengths", "ends")
        }
        k.contents = v.contents = k.contents._replace(**moved)  # type: ignore[arg-type]
    return k, v


def _as_tensor(stored: Stored) -> Tensor:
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

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pair": None}

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    @modes.uncompiled
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        exact_prompt = not self.get_seq_length() and not self._options["int8"]
        k, v = _counted_from(self._first_key(), *self.cache.append(key_states, value_states))
        self.lazy_initialization(key_states, value_states)
        self.cache.history = MAX_LENGTH if self.record_past else 0
        return (key_states, value_states) if exact_prompt else (_as_tensor(k), _as_tensor(v))

    def _refuse(self, value: Any) -> NoReturn:
        raise TypeError(_Held.unwritable)

    keys: Any = property(lambda self: self._read(0), _refuse)
    values: Any = property(lambda self: self._read(1), _refuse)

    @modes.uncompiled
    def _read(self, part: int) -> Tensor | None:
        """Cross-attention asks for its keys and its values one after the other, and needs one pair."""
        if self.is_initialized and (self._pair is None or not self._pair[0].contents.current):
            self._pair = _counted_from(self._first_key(), *self.cache.read())
        return None if self._pair is None else _as_tensor(self._pair[part])

    def get_seq_length(self) -> int:
        return max(self.cache.lengths, default=0)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_key()
        return self.get_seq_length() + query_length - first, first

    def _first_key(self) -> int:
        return max(self.get_seq_length() - self.sliding_window + 1, 0) if self.sliding_window else 0

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """A window then drops keys only after a `crop`."""
        self.record_past, self.cache.history = True, MAX_LENGTH

    def to_remove(self, cropped: int) -> int:
        if cropped > 0:
            raise ValueError(f"crop got {cropped}, expected minus the number of tokens to remove")
        return min(-int(cropped), self.get_seq_length())

    def crop(self, tokens_to_remove: int) -> None:
        self.cache.roll_back(self.to_remove(tokens_to_remove))
        self.cache.history = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self.cache.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.cache.lengths)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(len(self.cache.lengths))[torch.as_tensor(indices).cpu()])
