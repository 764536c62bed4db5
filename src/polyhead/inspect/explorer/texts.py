"""Runs a model on a text, and an encoder-decoder on its translation too."""

from typing import Any

import torch
from torch import Tensor

from polyhead.inspect import tokens
from polyhead.inspect.call import Call
from polyhead.inspect.explorer.projections import following
from polyhead.inspect.explorer.scene import Part, Scene, Token
from polyhead.inspect.watching import none_seen

MOST_TOKENS = 8192
_SENTENCE = "The barn owl hunted the mice because it was hungry, so the mice hid from the barn owl."
_TO_TRANSLATE = "The woman has read the book because she could not sleep."
_SPARE = 64  # The model may write twice as many tokens as it read, and so many more.


def scene(model: Any, tokenizer: Any, text: str | None, translation: str | None) -> Scene:
    ids, source = _encoded(model, tokenizer, _sentence(model) if text is None else text)
    notes = _unknown(tokenizer, ids, source)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if getattr(model.config, "is_encoder_decoder", False):
        return _translating(model, tokenizer, inputs, source, translation, notes)
    if translation is not None:
        raise ValueError(f"a translation is given, but {type(model).__name__} is no encoder-decoder")
    with following(model) as recorded:
        model.base_model(**inputs)
    return Scene(recorded, [Part(range(len(recorded.calls)), source, source)], notes)


def _sentence(model: Any) -> str:
    if not getattr(model.config, "is_encoder_decoder", False):
        return _SENTENCE
    tasks = getattr(model.config, "task_specific_params", None) or {}  # T5 must be told what to do.
    return tasks.get("translation_en_to_de", {}).get("prefix", "") + _TO_TRANSLATE


def _encoded(model: Any, tokenizer: Any, text: str, target: bool = False) -> tuple[Tensor, list[Token]]:
    encoded = tokens.encode(model, tokenizer, text, target=target)
    if len(encoded.ids) > MOST_TOKENS:
        raise ValueError(f"the text has {len(encoded.ids)} tokens, but a page holds {MOST_TOKENS}")
    if not target:
        tokens.check_id(model, max(encoded.ids))
    return torch.tensor([encoded.ids], device=model.device), _shown(encoded)


def _shown(encoded: tokens.Tokens) -> list[Token]:
    return [
        Token(label, piece) if span else Token(label, label, added=True)
        for label, piece, span in zip(encoded.labels, encoded.pieces, encoded.spans, strict=True)
    ]


def _unknown(tokenizer: Any, ids: Tensor, shown: list[Token]) -> list[str]:
    """A note on the tokens that appear as typed, though the model cannot tell them apart."""
    labels = (
        x.label.strip() for i, x in zip(ids[0].tolist(), shown, strict=True) if i == tokenizer.unk_token_id
    )
    unknown = " ".join(label for label in dict.fromkeys(labels) if label != tokenizer.unk_token)
    return [f"The model reads each of these as {tokenizer.unk_token}: {unknown}"] if unknown else []


def _translating(
    model: Any,
    tokenizer: Any,
    inputs: dict[str, Tensor],
    source: list[Token],
    translation: str | None,
    notes: list[str],
) -> Scene:
    if translation is None:
        ids, ended = _generated(model, tokenizer, inputs)
        read, output = ids[:, :-1], _shown(tokens.decode(tokenizer, ids[0].tolist()))
        if not ended:
            notes.append(
                f"The model had not finished after {read.shape[1]} tokens, so its output stops there."
            )
    else:
        ids, output = _encoded(model, tokenizer, translation, target=True)
        notes += _unknown(tokenizer, ids, output)
        read = _shifted(model, ids)
        output = _shown(tokens.decode(tokenizer, read[0, :1].tolist())) + output

    with following(model) as recorded:
        states = model.get_encoder()(**inputs)
        encoder = range(len(recorded.calls))
        model.base_model(
            encoder_outputs=states, attention_mask=inputs["attention_mask"], decoder_input_ids=read
        )
    if not encoder:
        raise none_seen(model)
    later = range(len(encoder), len(recorded.calls))
    decoder = [number for number in later if _is_causal(recorded.calls[number])]
    cross = [number for number in later if number not in decoder]
    so_far = output[:-1]
    parts = [
        Part(
            cross,
            output[1:],
            source,
            "Output to source",
            "of the output, to see where the model looks as it writes it",
        ),
        Part(encoder, source, source, "Within the source", "of the source"),
        Part(decoder, so_far, so_far, "Within the output", "that the decoder has read"),
    ]
    return Scene(recorded, parts, notes)


def _generated(model: Any, tokenizer: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, bool]:
    """The greedy output with its start token, and whether the model ended it."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} cannot write a translation: give one")
    most = min(
        2 * inputs["input_ids"].shape[1] + _SPARE, (tokens.context(model, tokenizer) or MOST_TOKENS) - 1
    )
    ids = model.generate(**inputs, max_length=most + 1, max_new_tokens=None, do_sample=False, num_beams=1)
    return ids, ids.shape[1] <= most


def _shifted(model: Any, ids: Tensor) -> Tensor:
    """What the decoder reads while it writes `ids`."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=ids)
    return torch.nn.functional.pad(ids[:, :-1], (1, 0), value=model.config.decoder_start_token_id)


def _is_causal(call: Call) -> bool:
    """The shape alone does not tell, since source and output may be equally long."""
    return call.shape.queries == call.shape.keys and not call.weights(0)[..., 1:].any()
