"""Cases drawn at random, so that nobody can have tuned to them."""

import math
import random

from polyhead.bench.case import VARIANTS, Case, parse

TITLE = "sweep"
_LONGEST, _LARGEST_BATCH = 32768, 256
_DIMS = (16, 32, 40, 48, 64, 72, 80, 96, 128, 160, 192, 256)
_KV_HEADS, _GROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 32), (1, 1, 1, 2, 3, 4, 8)
# What keeps the slowest peer to about a second a call.
_MOST_FLOPS, _MOST_ELEMENTS, _MOST_DENSE_SCORES = 3e10, 2**25, 2**26
_TRIES = 200


def draw(count: int, seed: str) -> list[Case]:
    """Half are inference on many queries, a quarter training and a quarter decoding."""
    rng, cases = random.Random(seed), list[Case]()
    while len(cases) < count:
        kind = ("inference", "training", "inference", "decoding")[len(cases) % 4]
        lengths, words = _lengths(rng, kind), _words(rng, kind)
        # The lengths stay while the rest is drawn again, or long cases would be rare.
        tries = (_case(rng, kind, *lengths, words) for _ in range(_TRIES))
        if case := next(filter(_fits, tries), None):
            cases.append(case)
    return cases


def _size(rng: random.Random, most: int) -> int:
    """Uniform in the logarithm. A third are powers of two, which peers and people favour."""
    exponent = rng.uniform(0, math.log2(most))
    return min(2 ** round(exponent) if rng.random() < 1 / 3 else round(2**exponent), most)


def _lengths(rng: random.Random, kind: str) -> tuple[int, int]:
    keys = _size(rng, _LONGEST)
    if kind == "decoding":
        return rng.choice((1, _size(rng, min(keys, 16)))), keys
    return keys if rng.random() < 0.75 else _size(rng, keys), keys


def _words(rng: random.Random, kind: str) -> list[str]:
    """A quarter have no mask, a quarter a causal one, and half some other variant."""
    mask = rng.choice(("", "causal", rng.choice(VARIANTS), rng.choice(VARIANTS)))
    drop_in = "" if mask == "softcap" else rng.choice(("drop-in", "additive"))
    through = rng.choice(("", "built-in", drop_in))
    words = [mask, through, rng.choice(("", "strided"))]
    if kind == "training":
        words += ["train", rng.choice(("", "", "", "dropout", "bias" if through in ("", "built-in") else ""))]
    return [word for word in words if word]


def _case(rng: random.Random, kind: str, queries: int, keys: int, words: list[str]) -> Case:
    kv_heads, batch, dim = rng.choice(_KV_HEADS), _size(rng, _LARGEST_BATCH), rng.choice(_DIMS)
    heads = kv_heads * rng.choice([group for group in _GROUPS if kv_heads * group <= 64])
    words = [f"window={_size(rng, keys)}" if word == "window" else word for word in words]
    return parse(",".join([f"{batch},{heads}/{kv_heads},{queries}x{keys},{dim}", *words]), kind)


def _fits(case: Case) -> bool:
    scores = case.batch * case.heads * case.queries * case.keys
    elements = 2 * case.batch * case.dim * (case.heads * case.queries + case.kv_heads * case.keys)
    dense = case.variant or case.dropout or case.bias  # Some peer then holds every score, or a whole mask.
    return (
        scores * case.dim * (14 if case.train else 4) <= _MOST_FLOPS
        and elements <= _MOST_ELEMENTS
        and not (dense and scores > _MOST_DENSE_SCORES)
    )
