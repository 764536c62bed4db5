"""`polyhead bench`."""

import math
import random
from collections.abc import Collection
from typing import Annotated

import typer

from polyhead.bench import peers, sweep
from polyhead.bench.case import Case, parse
from polyhead.bench.suites import SUITES

_DTYPES = ("float32", "bfloat16", "float16")
_Tables = dict[tuple[str, str], list[Case]]  # By title and dtype.
_SHORT = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}

_SUITES_HELP = (
    "quick (the default: about a minute), prefill (real models, 128 to 8192 tokens), decode (1 to 16 queries "
    "over 8192 keys), small (call overhead), train (forward and backward, also with dropout or a learned "
    "bias), variants (window, packed documents, ALiBi, soft cap), all of those, or sweep (random cases "
    "of every kind, and how their speed-ups are spread)."
)
_SHAPE_HELP = (
    "A case of your own, such as 8,12,197,64 or 1,32/8,4x8192,128,causal: batch, heads or heads/KV heads, "
    "length or queries x keys, head size, and then any of these words: causal; cold (K and V are kept out "
    "of the CPU's cache); strided (tokens before heads in memory); train, dropout (0.1), bias (learned), "
    "which all add the backward pass; one of window=N, documents, alibi, softcap, which are all causal, or "
    "of padding, prefix, dilated, global, blocks, neighborhood, scattered; in place of plain functions, "
    "built-in, drop-in (SDPA's signature) or additive (that with a float mask). May be repeated."
)
_DTYPE_HELP = "float32 (f32), bfloat16 (bf16), float16 (f16) or all. Repeat it, or use commas."
_PEER_HELP = ", ".join(f"{name} ({source.title})" for name, source in peers.SOURCES.items())


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=_SUITES_HELP, show_default=False)] = None,
    shape: Annotated[
        list[str] | None, typer.Option("--shape", "-s", metavar="SHAPE", help=_SHAPE_HELP)
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option("--dtype", "-d", metavar="NAMES", help=_DTYPE_HELP, show_default="f32,bf16"),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            "--peer",
            "-p",
            metavar="NAMES",
            help=f"{_PEER_HELP}, all or none. Repeat it, or use commas.",
            show_default="all",
        ),
    ] = None,
    match: Annotated[
        str, typer.Option("--match", "-k", help="Only cases with this text in their name or shape.")
    ] = "",
    cases: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, metavar="N", help="Cases of the sweep in each dtype.", show_default="70"
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Draws the same sweep again.", show_default="a new one")
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="Time to spend on timing a case. Each gets at least three rounds.")
    ] = 1.5,
    threads: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1024,
            metavar="N",
            help="Threads for polyhead and every peer.",
            show_default="PyTorch's",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON document, times in seconds.")
    ] = False,
    only_list: Annotated[bool, typer.Option("--list", help="List the cases and run nothing.")] = False,
) -> None:
    """Time attention on this CPU, beside each installed peer.

    All get the same inputs, dtype and number of threads, and take turns. A peer is shown with the fastest of its operators and layouts whose result agrees with float64 on sampled rows; with dropout, results are only checked to be finite. Compiling, building masks and converting layouts are not timed. OpenVINO decodes without its own stateful cache. The peers' telemetry is turned off.

    The limit is the measured peak FLOP/s, counting visible scores only, or the read bandwidth where K and V come from memory and that takes longer. The exit status is 1 if polyhead fails or is wrong on a case.
    """  # noqa: E501  The help keeps line breaks.
    dtypes = _choose("--dtype", dtype or ["f32,bf16"], _DTYPES, _SHORT)
    tables = _matching(
        _tables(suites or ([] if shape else ["quick"]), shape or [], dtypes, cases, seed), match
    )
    names = [name for name in _choose("--peer", peer or ["all"], [*peers.SOURCES, "none"]) if name != "none"]
    if not 0 <= seconds < math.inf:
        raise typer.BadParameter(f"got {seconds}, expected a finite time, 0 or more", param_hint="--seconds")
    if only_list:
        listed = {
            f"{title}, {name}" if sweep.TITLE in title else title: x for (title, name), x in tables.items()
        }
        for title, table in listed.items():
            typer.echo("\n".join([title, *(f"  {case.name:<24}{case.spec}" for case in table)]))
        return

    from polyhead.cli.bench_run import run

    if not run(tables, names, seconds, threads, as_json):
        raise typer.Exit(1)


def _choose(
    option: str, given: list[str], known: Collection[str], short: dict[str, str] | None = None
) -> list[str]:
    """The names in comma-separated lists, each once."""
    names = [(short or {}).get(name.strip(), name.strip()) for text in given for name in text.split(",")]
    for name in names:
        if name not in known and name != "all":
            raise typer.BadParameter(f"got {name!r}, expected {', '.join(known)} or all", param_hint=option)
    return list(known if "all" in names else dict.fromkeys(names))


def _tables(
    suites: list[str], shapes: list[str], dtypes: list[str], count: int | None, seed: int | None
) -> _Tables:
    names = _choose("SUITES", suites, [*SUITES, sweep.TITLE])
    fixed = {title: cases for name in names for title, cases in SUITES.get(name, {}).items()}
    try:
        fixed["custom"] = [parse(shape) for shape in shapes]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--shape") from None
    tables = {(title, dtype): cases for title, cases in fixed.items() for dtype in dtypes}
    if any(sweep.TITLE in text for text in suites):  # It is no part of all.
        seed = random.randrange(10**6) if seed is None else seed
        for dtype in dtypes:
            tables[f"{sweep.TITLE} with seed {seed}", dtype] = sweep.draw(count or 70, f"{seed} {dtype}")
    elif (count, seed) != (None, None):
        raise typer.BadParameter(
            "these are for the sweep, which was not asked for", param_hint="--cases, --seed"
        )
    return tables


def _matching(tables: _Tables, match: str) -> _Tables:
    matching = {
        title: kept
        for title, cases in tables.items()
        if (kept := [case for case in cases if match.lower() in f"{case.name} {case.spec}".lower()])
    }
    if not matching:
        raise typer.BadParameter(
            f"no case has {match!r} in its name or shape; see --list", param_hint="--match"
        )
    return matching
