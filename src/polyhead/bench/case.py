"""One attention call to measure, and the short text that describes it."""

import re
from dataclasses import dataclass

_SIZES = re.compile(r"(\d+),(\d+)(?:/(\d+))?,(\d+)(?:x(\d+))?,(\d+)((?:,[^,]*)*)", re.ASCII)
_WINDOW = re.compile(r"window=(\d+)", re.ASCII)
_CAUSAL_VARIANTS = ("window", "documents", "alibi", "softcap")
VARIANTS = (
    *_CAUSAL_VARIANTS,
    "padding",
    "prefix",
    "dilated",
    "global",
    "blocks",
    "neighborhood",
    "scattered",
)
_INTERFACES = ("built-in", "drop-in", "additive")  # The last is the drop-in with a float mask.
_WORDS = ("causal", "cold", "strided", "train", "dropout", "bias", *VARIANTS[1:], *_INTERFACES)
_SYNTAX = "BATCH,HEADS[/KV_HEADS],QUERIES[xKEYS],DIM[,WORD...]"


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False  # The last query lines up with the last key.
    variant: str | None = None  # A mask or score function of `variants`.
    window: int | None = None
    train: bool = False  # Forward and backward.
    dropout: float = 0.0
    bias: bool = False  # A learned (heads, queries, keys) bias.
    cold: bool = False  # K and V come from memory, not from the CPU's cache.
    strided: bool = False  # Tokens come before heads in memory, as a projection leaves them.
    through: str | None = None  # One of `_INTERFACES`, in place of `attention` with plain functions.

    @property
    def plainly_causal(self) -> bool:
        """Whether SDPA's `is_causal` says it all."""
        return self.causal and self.queries == self.keys and not (self.variant or self.bias)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def decoding(self) -> bool:
        return self.queries <= 16 and self.queries < self.keys

    @property
    def sizes(self) -> str:
        heads = f"{self.heads}" if self.group == 1 else f"{self.heads}/{self.kv_heads}"
        length = f"{self.keys}" if self.queries == self.keys else f"{self.queries}x{self.keys}"
        return f"{self.batch},{heads},{length},{self.dim}"

    @property
    def words(self) -> list[str]:
        """The fewest words that describe the case."""
        variant = f"window={self.window}" if self.window else self.variant
        flags = {
            variant or "causal": variant or self.causal,
            "train": self.train and not (self.dropout or self.bias),
            "dropout": self.dropout,
            "bias": self.bias,
            "cold": self.cold,
            "strided": self.strided,
            self.through or "": self.through,
        }
        return [word for word, present in flags.items() if present]

    @property
    def spec(self) -> str:
        """The text from which `parse` makes this case."""
        return ",".join([self.sizes, *self.words])


def parse(spec: str, name: str = "custom") -> Case:
    """The case written as in `_SYNTAX`, such as `1,32/8,16x8192,128,causal`."""
    match = _SIZES.fullmatch(spec.replace(" ", ""))
    if match is None:
        raise ValueError(f"shape is {spec!r}, expected {_SYNTAX}, such as 1,32/8,2048,128,causal")
    batch, heads, queries, dim = (int(match[i]) for i in (1, 2, 4, 6))
    kv_heads, keys = int(match[3] or heads), int(match[5] or queries)

    words, window = set(), None
    for word in match[7].split(",")[1:]:
        if sized := _WINDOW.fullmatch(word):
            word, window = "window", int(sized[1])
        elif word not in _WORDS:
            raise ValueError(
                f"shape {spec!r} has the word {word!r}, expected {', '.join(_WORDS)} or window=N"
            )
        words.add(word)
    variants, interfaces = ([word for word in kind if word in words] for kind in (VARIANTS, _INTERFACES))
    causal = bool(words & {"causal", *_CAUSAL_VARIANTS})

    if 0 in (batch, heads, kv_heads, queries, keys, dim, window):
        raise ValueError(f"shape {spec!r} has a size of 0, expected all sizes to be positive")
    if heads % kv_heads:
        raise ValueError(f"shape {spec!r} has {kv_heads} KV heads, expected a divisor of its {heads} heads")
    exclusive = (
        variants,
        interfaces,
        [word for word in ("causal", *variants) if word in words and word not in _CAUSAL_VARIANTS],
        *([word for word in (*_INTERFACES[1:], other) if word in words] for other in ("softcap", "bias")),
    )
    for found in exclusive:
        if len(found) > 1:
            raise ValueError(f"shape {spec!r} has {' and '.join(found)}, expected at most one of them")
    if (causal or variants) and queries > keys:
        kind = "causal" if causal else "masked"
        raise ValueError(f"shape {spec!r} is {kind}, expected no more queries ({queries}) than keys ({keys})")
    return Case(
        name,
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        dim,
        causal=causal,
        variant=variants[0] if variants else None,
        window=window,
        train=bool(words & {"train", "dropout", "bias"}),
        dropout=0.1 if "dropout" in words else 0.0,
        bias="bias" in words,
        cold="cold" in words,
        strided="strided" in words,
        through=interfaces[0] if interfaces else None,
    )
