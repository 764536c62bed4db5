"""The model under study: runs it on token ids and gives the weights of its self-attention."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polyhead.inspect import tokens
from polyhead.inspect.call import Call
from polyhead.inspect.models import tower
from polyhead.inspect.recording import record

PASSAGE = 128  # The most tokens in a text that is put together here.


class Layer(NamedTuple):
    number: int
    weights: Tensor  # (batch, heads, tokens, tokens)
    on_start: Tensor  # (batch, heads, tokens): the weight on a decoder's start token, or on learned sinks.


class Subject:
    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        tokens.check_reads_text(model)
        self.model = tower(model, "text_model")
        self.tokenizer = tokenizer
        self._config = getattr(self.model, "config", None)
        self._has_decoder = getattr(self._config, "is_encoder_decoder", False)
        self._device = next(self.model.parameters(), torch.empty(0)).device

        # A causal model parks its spare weight on the first token, so that must not be a word.
        sample = tokens.tokenize(tokenizer, "a")
        opening = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None]
        self.opening = [] if None in sample.spans else opening[:1]
        inner = [place for place, span in enumerate(sample.spans) if span] or [len(sample.ids)]
        self.before, self.after = self.opening + sample.ids[: inner[0]], sample.ids[inner[-1] + 1 :]

        limit = tokens.context(self.model, tokenizer)
        self.limit = None if limit is None else limit - self._has_decoder
        self.room = min(self.limit or PASSAGE, PASSAGE) - len(self.before) - len(self.after)

    def framed(self, ids: Sequence[int]) -> list[int]:
        return [*self.before, *ids, *self.after]

    def layers(self, rows: Sequence[Sequence[int]]) -> Iterator[Layer]:
        """Runs rows of one length, which need no padding."""
        with torch.no_grad(), record(self.model) as calls:
            self.run(rows, logits=False)
        length = len(rows[0])
        for number, (call, start) in self.self_attention(calls, length).items():
            weights = call.weights()[:, :, start:, start:].cpu()
            missing = 1 - weights.sum(dim=-1)
            if missing.isnan().any():
                raise ValueError(f"the attention of layer {number} ({call.name}) has NaN weights")
            yield Layer(number, weights, missing.clamp(min=0))

    def self_attention(self, calls: Sequence[Call], length: int) -> dict[int, tuple[Call, int]]:
        """By number, each call from the text to itself, with the position at which the text starts."""
        own = {
            number: (call, call.shape[2] - length)
            for number, call in enumerate(calls)
            if call.shape[2] == call.shape[3] and call.shape[2] - length in (0, self._has_decoder)
        }
        if not own:
            name = type(self.model).__name__
            raise ValueError(f"no layer of {name} attends from its tokens to its tokens through polyhead")
        return own

    def run(self, rows: Sequence[Sequence[int]], logits: bool) -> Any:
        ids = torch.tensor(rows, device=self._device)
        if self._config is None:
            return self.model(ids)
        tokens.check_id(self.model, int(ids.max()))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self._has_decoder:  # It reads the text too. One token more tells its calls from the encoder's.
            inputs["decoder_input_ids"] = nn.functional.pad(ids, (1, 0), value=self._decoder_start())
        return self.model(**inputs, return_dict=True)[0] if logits else self.model.base_model(**inputs)

    def predicts_tokens(self) -> bool:
        """Whether it has logits for the tokens that it reads."""
        head = None if self._config is None else self.model.get_output_embeddings()
        return head is not None and len(head.weight) == len(self.model.get_input_embeddings().weight)

    def _decoder_start(self) -> int:
        holders = self._config, getattr(self.model, "generation_config", None)
        starts = [getattr(holder, "decoder_start_token_id", None) for holder in holders]
        starts += [self.tokenizer.bos_token_id, self.tokenizer.pad_token_id, 0]
        return next(start for start in starts if isinstance(start, int))
