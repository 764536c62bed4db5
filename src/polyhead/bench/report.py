"""A run as text for a terminal. A case takes two lines, so that a table fits in 80 columns."""

import textwrap
from collections.abc import Callable, Sequence

import torch
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from polyhead.bench import distribution, machine
from polyhead.bench.peers import SOURCES, Roster
from polyhead.bench.results import BEST, BUILT_IN, OURS, Outcome, Result, Section

_LEGEND = (
    "Times are medians in ms, above the largest error against float64. A ratio above 1 means that polyhead "
    "is faster. Limit is the share of the measured peak FLOP/s, or of the read bandwidth where marked mem."
)
_NO_TIME = {"unsupported": ("-", "dim"), "failed": ("fail", "red"), "wrong": ("wrong", "red")}
_LONGEST_NOTE, _WORST = 200, 4


def heading(roster: Roster) -> Text:
    lines = [Text(f"{machine.cpu_name()}, {torch.get_num_threads()} threads", "bold")]
    lines += [
        Text(f"{name:>5}  {SOURCES[name].title}, {version}") for name, version in roster.versions.items()
    ]
    for name, why in roster.missing.items():
        lines.append(Text(f"{name:>5}  {SOURCES[name].title}: {_one_line(why)}", "yellow"))
    return Text("\n").join([*lines, Text(_LEGEND, "dim")])


def render(section: Section) -> Group:
    title = Text.assemble((f"\n{section.title}, {section.dtype}", "bold"))
    limits = [result.limits for result in section.results if result.limits]
    spans = _span([x.flops for x in limits], "GFLOP/s") + _span(
        [x.bandwidth for x in limits if x.bandwidth], "GB/s"
    )
    if spans:
        title.append(f"  (limits: {', '.join(spans)})", "dim")
    notes = _notes(section)
    if any(result.disturbed for result in section.results):
        notes.append(Text("* Threads had to wait for cores: run it again on an idle machine.", "yellow"))
    return Group(title, _table(section), *notes)


def spread_table(ranked: Sequence[distribution.Entry]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column("vs best")
    for header in ("cases", "mean", "worst", *(f"{p}%" for p in distribution.PERCENTILES[1:-1]), "best"):
        table.add_column(header, justify="right", no_wrap=True, min_width=5)
    for name, (cases, mean, percentiles) in distribution.spreads(ranked).items():
        table.add_row(name, str(cases), *map(_ratio, (mean, *percentiles)))
    return table


def spread(sections: Sequence[Section]) -> Group:
    """A sweep's speed-ups over the fastest peer, and its worst cases among the long and the short."""
    ranked = distribution.entries(sections)
    lines = [Text("\nThe worst cases", "bold")]
    for long in (True, False):
        for ratio, dtype, result in [x for x in ranked if (x.result.case.keys >= distribution.LONG) == long][
            :_WORST
        ]:
            lines.append(
                Text.assemble(_ratio(ratio), f" {result.best_peer:<5}-d {dtype} -s {result.case.spec}")
            )
    return Group(Text(f"\n{sections[0].title}", "bold"), spread_table(ranked), *lines)


def _span(values: list[float], unit: str) -> list[str]:
    ends = dict.fromkeys(f"{end(values) / 1e9:.0f}" for end in (min, max) if values)
    return [f"{'-'.join(ends)} {unit}"] if ends else []


def _table(section: Section) -> Table:
    outcomes = [item for result in section.results for item in result.outcomes.items()]
    present = {peer for peer, outcome in outcomes if outcome.status != "unsupported"}
    peers = [peer for peer in SOURCES if peer in present]
    rivals = [peer for peer in ("sdpa", "flex") if peer in present] + [BEST] * bool(peers)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column("case", overflow="fold")
    for header in ("ours", *peers, *(f"vs\n{peer}" for peer in rivals), "limit"):
        table.add_column(header, justify="right", no_wrap=True, min_width=5)
    for result in section.results:
        case, share = result.case, result.share()
        table.add_row(
            _stacked(
                Text.assemble(case.name, (" *" * result.disturbed, "yellow")),
                " ".join([case.sizes, *case.words]),
            ),
            *(_time(result.outcomes.get(peer)) for peer in (OURS, *peers)),
            *(_versus(result, peer) for peer in rivals),
            _stacked(_percent(share[0]), "mem" if share[1] == "memory" else "") if share else "",
        )
        if BUILT_IN in result.outcomes:
            table.add_row("  with built-ins", _time(result.outcomes[BUILT_IN]))

    def summary(label: str, of: Callable[[str], float | None], share: float | None) -> None:
        table.add_row(
            label, "", *(_ratio(of(peer)) for peer in peers + rivals), _percent(share), style="bold"
        )

    if len(section.results) > 1:
        table.add_row()
        summary("geometric mean", section.mean_speedup, section.mean_share())
        if peers:
            summary("worst", section.worst_speedup, None)
    return table


def _notes(section: Section) -> list[Text]:
    """Each reason for a gap or a warning, once."""
    counts: dict[tuple[str, str, str], int] = {}
    for result in section.results:
        for peer, outcome in result.outcomes.items():
            if outcome.note:
                key = (peer, outcome.status, _one_line(outcome.note))
                counts[key] = counts.get(key, 0) + 1
    return [
        Text(
            f"{peer}, {count} of {len(section.results)}: {note}",
            "dim" if status == "unsupported" else "yellow",
        )
        for (peer, status, note), count in counts.items()
    ]


def _one_line(message: str) -> str:
    return textwrap.shorten("".join(c if c.isprintable() else " " for c in message), _LONGEST_NOTE)


def _stacked(top: Text, bottom: str) -> Text:
    return Text.assemble(top, "\n", (bottom, "dim"))


def _time(outcome: Outcome | None) -> Text:
    if outcome is None:
        return Text()
    top = Text(*_NO_TIME[outcome.status]) if outcome.seconds is None else Text(_figure(outcome.seconds * 1e3))
    return _stacked(top, "" if outcome.error is None else f"{outcome.error:.0e}")


def _versus(result: Result, peer: str) -> Text:
    return _stacked(_ratio(result.speedup(peer)), (result.best_peer or "") if peer == BEST else "")


def _ratio(ratio: float | None) -> Text:
    return Text() if ratio is None else Text(_figure(ratio, 2) + "x", "green" if ratio >= 1 else "red")


def _percent(share: float | None) -> Text:
    return Text("" if share is None else f"{share:.0%}")


def _figure(value: float, most_decimals: int = 3) -> str:
    """About three significant digits."""
    decimals = sum(value < bound for bound in (99.95, 9.995, 0.9995))
    return f"{value:.{min(decimals, most_decimals)}f}"
