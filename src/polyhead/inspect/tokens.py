"""Encodes a text for a model, and shows its tokens as pieces of that text in any script."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

Span = tuple[int, int]

_NO_LIMIT = 10**9  # A tokenizer that knows no limit states a larger one.
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
_LOOK_AHEAD = 32


class Tokens(NamedTuple):
    text: str
    ids: list[int]
    spans: list[Span | None]  # Where each lies in the text. None for one that was added, such as [CLS].
    labels: list[str]  # Each to be shown alone. Tokens that share a character all show it whole.
    pieces: list[str]  # Joined, they are the text. An added token has "", as has the rest of a character.


def check_reads_text(model: nn.Module) -> None:
    if (name := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise ValueError(f"{type(model).__name__} reads {name}, expected a model that reads text")


def context(model: nn.Module, tokenizer: Any) -> int | None:
    """The most tokens that the model takes, if it states a limit."""
    config = model.config.get_text_config() if hasattr(model, "config") else None  # type: ignore
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not limit or limit < 0:
        return int(tokenizer.model_max_length) if tokenizer.model_max_length < _NO_LIMIT else None
    for name, module in model.named_modules():  # RoBERTa's positions start after that of its padding.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return limit - module.padding_idx - 1
    return limit


def encode(model: nn.Module, tokenizer: Any, text: str, *, target: bool = False) -> Tokens:
    """All of `text` with the tokenizer's special tokens. `target` is for the output of a translation."""
    if not text.strip():
        raise ValueError("the text is empty")
    tokens = tokenize(tokenizer, text, target=target, limit=context(model, tokenizer))
    if not any(tokens.spans):
        raise ValueError("the text has no character that the tokenizer reads")
    return tokens


def check_length(count: int, limit: int | None, what: str) -> None:
    if limit is not None and count > limit:
        raise ValueError(f"{what} has {count} tokens, but the model's context holds {limit}")


def check_id(model: Any, largest: int) -> None:
    if largest >= (size := len(model.get_input_embeddings().weight)):
        raise ValueError(f"the tokenizer gave the id {largest}, but the model has {size} tokens")


def tokenize(tokenizer: Any, text: str, *, target: bool = False, limit: int | None = None) -> Tokens:
    """`encode` without a model."""
    text.encode()  # Bytes of an argument that are not UTF-8 arrive as surrogates, which tokenizers refuse.
    encoded = tokenizer(
        **{"text_target" if target else "text": text},
        return_offsets_mapping=tokenizer.is_fast,
        return_special_tokens_mask=True,
        verbose=False,
    )
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    check_length(len(ids), limit, "the text")
    offsets = encoded["offset_mapping"] if tokenizer.is_fast else _found(tokenizer, ids, text)
    return _shown(tokenizer, text, ids, [None if a else s for a, s in zip(added, offsets, strict=True)])


def decode(tokenizer: Any, ids: Sequence[int]) -> Tokens:
    """The same for ids that have no text yet, such as those from `generate`."""
    ids, special = [int(i) for i in ids], set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    spans: list[Span | None] = [None] * len(ids)
    places = [place for place, i in enumerate(ids) if i not in special]

    def text_of(start: int, stop: int) -> str:
        return tokenizer.decode([ids[p] for p in places[start:stop]], clean_up_tokenization_spaces=False)

    text, before, first = "", 0, 0  # The tokens before tell whether a space belongs in front.
    for stop in range(1, len(places) + 1):
        piece = text_of(before, stop)[len(text_of(before, first)) :]
        unfinished = not piece or piece.endswith("\ufffd")
        if unfinished and stop < len(places) and stop - first < 2 * _LONGEST_CHARACTER:
            continue
        for place in places[first:stop]:
            spans[place] = len(text), len(text) + len(piece)
        text, before, first = text + piece, first, stop
    return _shown(tokenizer, text, ids, spans)


def _found(tokenizer: Any, ids: list[int], text: str) -> list[Span]:
    """Offsets for a tokenizer that gives none: each decoded token is looked for after the one before."""
    decoded, spans, end = decode(tokenizer, ids), {}, 0
    for span in filter(None, dict.fromkeys(decoded.spans)):
        piece = decoded.text[slice(*span)].strip()
        start = text.find(piece, end, end + len(piece) + _LOOK_AHEAD)
        spans[span] = (end, end) if start < 0 else (start, end := start + len(piece))
    return [spans[span] if span else (0, 0) for span in decoded.spans]


def _shown(tokenizer: Any, text: str, ids: list[int], spans: list[Span | None]) -> Tokens:
    import regex  # type: ignore[import-untyped]

    # A character as a reader sees it may be several code points: a letter with its marks, a flag.
    whole = [match.span() for match in regex.finditer(r"\X", text) for _ in match[0]]
    labels, cuts = [], [0]
    for i, span in zip(ids, spans, strict=True):
        if span and span[0] < span[1]:
            start, end = whole[span[0]][0], whole[span[1] - 1][1]
            labels.append(text[start:end])
        else:  # Some tokenizers trim a lone space to nothing.
            end = 0
            labels.append(tokenizer.decode([i]) or (" " if span else tokenizer.convert_ids_to_tokens(i)))
        cuts.append(max(cuts[-1], end))
    last = max((place for place, span in enumerate(spans) if span), default=len(ids))
    cuts[last + 1 :] = [len(text)] * (len(ids) - last)
    return Tokens(text, ids, spans, labels, [text[start:end] for start, end in pairwise(cuts)])
