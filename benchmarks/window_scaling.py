"""How time grows with length under a fixed window, tracing and planning included."""

import functools
from typing import Annotated, Any

import typer
from harness import DTYPES, Targets, medians, normal

import polyhead as ph
from polyhead.bench import variants
from polyhead.bench.case import parse

_HEADS, _DIM = 8, 64
_SECONDS = 3.0


def main(
    tokens: Annotated[int, typer.Option(min=1, help="The shorter length.")] = 8192,
    window: Annotated[int, typer.Option(min=1)] = 512,
) -> None:
    """Time a causal window over some length and over ten times that length.

    The first queries see less than a window, so the visible scores themselves grow a little over tenfold.
    """
    targets = Targets()
    print(f"{_HEADS} heads of size {_DIM}, window {window}: time for {10 * tokens:,} over {tokens:,} tokens")
    for dtype in DTYPES:
        for form, rules in (("lambda", variants.plain), ("built-in", variants.built_in)):
            entrants = {}
            for length in (tokens, 10 * tokens):
                mask: Any = rules(parse(f"1,{_HEADS},{length},{_DIM},window={window}")).mask
                inputs = [normal(_HEADS, length, _DIM, dtype) for _ in range(3)]
                entrants[str(length)] = functools.partial(ph.attention, *inputs, mask=mask)
            short, long = medians(entrants, _SECONDS).values()
            targets.check(
                f"{dtype} {form}, {long * 1e3:.1f} over {short * 1e3:.1f} ms", long / short, 12, "x"
            )
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
