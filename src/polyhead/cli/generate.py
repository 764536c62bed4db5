"""`polyhead generate`: streams a model's text and reports how fast it came."""

import enum
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from polyhead.cli.terminal import keep_bars_out_of_logs, new_console, plain, reporting

if TYPE_CHECKING:
    from torch import Tensor

    from polyhead.cli.generator import Generator, Timing

_COMPARED_TOKENS = 32


class Dtype(enum.StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Cache(enum.StrEnum):
    paged = "paged"
    int8 = "int8"
    dynamic = "dynamic"
    static = "static"


def generate(
    model: Annotated[str, typer.Argument(help="A model's name on the Hugging Face Hub, or its folder.")],
    prompt: Annotated[str | None, typer.Argument(help="The text to answer or continue.")] = None,
    file: Annotated[
        typer.FileText | None,
        typer.Option(encoding="utf-8-sig", help="Read the prompt from this UTF-8 file; - is standard input."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 128,
    dtype: Annotated[Dtype, typer.Option(help="auto is the checkpoint's own.")] = Dtype.auto,
    cache: Annotated[
        Cache, typer.Option(help="The K/V cache: polyhead's, paged or int8, or one of transformers'.")
    ] = Cache.paged,
    chat: Annotated[
        bool | None, typer.Option(help="Wrap the prompt in the chat template. By default, if there is one.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time the model's stock attention.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each side for --compare.")] = 3,
) -> None:
    """Generate text greedily with polyhead's attention. Text goes to stdout, speeds to stderr."""
    console = new_console()
    with reporting(console):
        text = _read(prompt, file)
        import torch

        from polyhead import hf
        from polyhead.cli.generator import Generator

        keep_bars_out_of_logs(console)
        generator = Generator(model, dtype.value, cache.value)
        ids = generator.encode(text, chat, max_new_tokens)
        timing = _stream(console, generator, hf.NAME, ids, max_new_tokens)
    console.print(_summary(timing))
    if compare:
        sides = {f"stock ({generator.stock})": generator.stock, "polyhead": hf.NAME}
        caches = dict.fromkeys(map(generator.cache_for, sides.values()))
        tokens = min(max_new_tokens, _COMPARED_TOKENS)
        timings = _interleave(
            console, sides, rounds, lambda name: generator.run(name, ids, tokens, exact=True)
        )
        console.print(_table(timings))
        console.print(
            f"Medians of {rounds} alternating runs: {timing.prompt_tokens} prompt tokens, {tokens} new, "
            f"{generator.dtype}, {' against '.join(caches)} cache, {torch.get_num_threads()} threads."
        )


def _read(prompt: str | None, file: typer.FileText | None) -> str:
    if (prompt is None) == (file is None):
        raise ValueError("give either a PROMPT or --file")
    text = prompt if file is None else file.read()
    if not text:
        raise ValueError("the prompt is empty")
    text.encode()  # Bytes of an argument that are not UTF-8 arrive as surrogates, which tokenizers refuse.
    return text


def _stream(console: Console, generator: "Generator", name: str, ids: "Tensor", tokens: int) -> "Timing":
    with console.status("Preparing kernels", refresh_per_second=2) as status:
        generator.warm_up(name, ids, tokens)
        status.update(f"Reading {ids.shape[1]} prompt tokens")

        def show(text: str) -> None:
            status.stop()
            print(plain(text), end="", flush=True)

        timing = generator.run(name, ids, tokens, show=show)
    print(flush=True)
    return timing


def _summary(timing: "Timing") -> str:
    prefill = f"prefill: {timing.prompt_tokens} tokens, {timing.prefill:.1f} tokens/s"
    if timing.decoding is None:
        return prefill
    return f"{prefill}; decoding: {timing.steps} tokens, {timing.decoding:.1f} tokens/s"


def _interleave(
    console: Console, sides: dict[str, str], rounds: int, run: Callable[[str], "Timing"]
) -> dict[str, list["Timing"]]:
    """Each side's timings. An untimed round comes first, and the sides take turns to lead."""
    timings: dict[str, list[Timing]] = {label: [] for label in sides}
    order = [label for n in range(rounds + 1) for label in list(sides)[:: -1 if n % 2 else 1]]
    # A thread that redraws the bar would compete with the runs.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("Comparing", total=len(order))
        for label in order:
            progress.refresh()
            timings[label].append(run(sides[label]))
            progress.advance(task)
    return {label: runs[1:] for label, runs in timings.items()}


def _table(timings: dict[str, list["Timing"]]) -> Table:
    table = Table("tokens/s")
    for heading in (*timings, "speed-up"):
        table.add_column(heading, justify="right")
    for phase in ("prefill", "decoding"):
        rates = [[getattr(run, phase) for run in runs] for runs in timings.values()]
        if None not in rates[0]:
            stock, ours = map(statistics.median, rates)
            table.add_row(phase, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}x")
    return table
