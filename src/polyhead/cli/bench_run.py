"""Measures and prints the tables of `polyhead bench`."""

import json

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from polyhead.bench import peers, report, runner, sweep
from polyhead.bench.case import Case
from polyhead.bench.record import record
from polyhead.bench.results import Section


def run(
    tables: dict[tuple[str, str], list[Case]],
    names: list[str],
    seconds: float,
    threads: int | None,
    as_json: bool,
) -> bool:
    """Each table, by title and dtype, beside the peers in `names`. Tells whether polyhead passed all."""
    if threads is not None:
        torch.set_num_threads(threads)
    roster, console = peers.load(names), Console(highlight=False, quiet=as_json)
    console.print(report.heading(roster))
    sections: list[Section] = []
    for (title, dtype), cases in tables.items():
        place = f"table {len(sections) + 1} of {len(tables)}"
        sections.append(_measure(title, cases, dtype, roster, seconds, place))
        console.print(report.render(sections[-1]))
    swept = [section for section in sections if section.title.startswith(sweep.TITLE)]
    if swept and roster.peers:
        console.print(report.spread(swept))
    if as_json:
        typer.echo(json.dumps(record(roster, sections, swept), indent=2))
    return all(result.passed for section in sections for result in section.results)


def _measure(
    title: str, cases: list[Case], dtype: str, roster: peers.Roster, seconds: float, place: str
) -> Section:
    console = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # A bar that redraws by itself would do so from a thread, in the middle of a timed call.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(place, total=len(cases))
        results, kind = [], getattr(torch, dtype)
        limits = runner.measure_limits(kind) if title.startswith(sweep.TITLE) else None  # Once will do.
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=f"{place}: {case.name}", refresh=True)
            results.append(runner.measure(case, kind, roster.peers, seconds, limits))
    return Section(title, dtype, results)
