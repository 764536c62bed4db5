"""A transformers model that generates with a chosen attention and times itself."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    EncoderDecoderCache,
    TextStreamer,
)

from polyhead import hf
from polyhead.cli.allocator import keep_freed_memory
from polyhead.hf import load

_WARM_UP_TOKENS = 64  # Enough for the prefill kernel to be chosen.
_OWN_CACHES = ("paged", "int8")


class Timing(NamedTuple):
    """The first new token ends the prefill; each later one is a decoding step."""

    prompt_tokens: int
    seconds: list[float]  # For each new token.

    @property
    def steps(self) -> int:
        return len(self.seconds) - 1

    @property
    def prefill(self) -> float:
        return self.prompt_tokens / self.seconds[0]

    @property
    def decoding(self) -> float | None:
        return self.steps / sum(self.seconds[1:]) if self.steps else None


class _Stopwatch(TextStreamer):
    """Times each token, leaving out the time taken to show it."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show
        self.seconds: list[float] = []
        self.start = time.perf_counter()

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt:  # An encoder has already run by now, so the clock runs on.
            super().put(value)
            return
        self.seconds.append(time.perf_counter() - self.start)
        super().put(value)
        self.start = time.perf_counter()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.show is not None:
            self.show(text)


def _kind_of(name: str) -> Any:
    """The Auto class that loads this model for generating text."""
    config = load.config(name)
    if config.is_encoder_decoder and type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return AutoModelForSeq2SeqLM
    if not config.is_encoder_decoder and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    raise ValueError(f"{name} is a {config.model_type} model, expected one that generates text from text")


class Generator:
    def __init__(self, name: str, dtype: str, cache: str) -> None:
        hf.register()
        kind = _kind_of(name)
        self.tokenizer: Any = load.tokenizer(name)
        self.model: Any = load.whole(kind, name, dtype=dtype)[0]
        keep_freed_memory()
        self.dtype = str(self.model.dtype).removeprefix("torch.")
        self._cache = cache
        if cache in _OWN_CACHES and not self.model._supports_default_dynamic_cache():
            if cache == "int8":
                raise ValueError(
                    f"{type(self.model).__name__} has a cache of its own, so --cache int8 cannot apply"
                )
            self._cache = "dynamic"
        self.stock: str = self.model.config._attn_implementation
        load.use_polyhead(self.model)

    def cache_for(self, attention: str) -> str:
        """Stock attention keeps transformers' default cache when polyhead gets its own."""
        return "dynamic" if attention != hf.NAME and self._cache in _OWN_CACHES else self._cache

    def _cache_options(self, attention: str) -> dict[str, Any]:
        kind, config = self.cache_for(attention), self.model.config
        if kind not in _OWN_CACHES:
            return {"cache_implementation": kind}
        cache: Any = hf.Cache(config, int8=kind == "int8")
        if config.is_encoder_decoder:
            cache = EncoderDecoderCache(cache, hf.Cache(int8=kind == "int8"))
        return {load.cache_argument(self.model): cache, "cache_implementation": None}

    def encode(self, prompt: str, chat: bool | None, new_tokens: int) -> Tensor:
        """The prompt's ids, (1, length), checked to leave room for the new tokens."""
        has_template = self.tokenizer.chat_template is not None
        if chat and not has_template:
            raise ValueError("--chat needs a chat template, and this model has none")
        if has_template and chat is not False:
            turn = [{"role": "user", "content": prompt}]
            encoded = self.tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            encoded = self.tokenizer(prompt, return_tensors="pt", verbose=False)
        ids, config = encoded["input_ids"], self.model.config
        length, limit = ids.shape[1], getattr(config.get_text_config(), "max_position_embeddings", None)
        if not length:
            raise ValueError("the prompt has no tokens")
        needed = max(length, new_tokens) if config.is_encoder_decoder else length + new_tokens
        if limit is not None and needed > limit:
            raise ValueError(
                f"{length} prompt tokens and {new_tokens} new ones exceed the model's {limit} positions: "
                "shorten the prompt or lower --max-new-tokens"
            )
        return ids

    def warm_up(self, attention: str, ids: Tensor, new_tokens: int) -> None:
        """Compiles the kernels and reads the weights in, so that neither counts as prefill."""
        self.run(attention, ids[:, :_WARM_UP_TOKENS], min(new_tokens, 2), exact=True)

    def run(
        self,
        attention: str,
        ids: Tensor,
        new_tokens: int,
        *,
        exact: bool = False,
        show: Callable[[str], None] | None = None,
    ) -> Timing:
        """Generates greedily, handing text to `show`. An `exact` run does not stop at the end of the text."""
        load.use_attention(self.model, attention)
        stopwatch = _Stopwatch(self.tokenizer, show)
        self.model.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens if exact else None,
            streamer=stopwatch,
            **self._cache_options(attention),
        )
        return Timing(ids.shape[1], stopwatch.seconds)
