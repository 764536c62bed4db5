"""`polyhead heads`: lists the heads that are best at each role."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from polyhead.cli.terminal import keep_bars_out_of_logs, new_console, plain, reporting

if TYPE_CHECKING:
    from polyhead.inspect import HeadScore, Roles

_TOP = 5
_PIPED_WIDTH = 200


def heads(
    model: Annotated[str, typer.Argument(help="A model's name on the Hugging Face Hub, or its folder.")],
    conllu: Annotated[
        Path | None,
        typer.Option(help="Score syntax and coreference on this file, not on the built-in sentences."),
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help=f"Heads for each role. By default {_TOP}, and all with --json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print {role: [head, ...]}, best first.")] = False,
    evidence: Annotated[bool, typer.Option("--evidence", help="Give the evidence for each head.")] = False,
) -> None:
    """Find the roles of a text model's attention heads. Layers and heads are numbered from 0."""
    console = new_console()
    with reporting(console, "inspect"):
        roles = _find(console, model, conllu)
        if as_json:
            print(json.dumps({r: [_entry(roles, r, h, evidence) for h in roles[r][:top]] for r in roles}))
        else:
            _show(_table(roles, top or _TOP, evidence), built_in=conllu is None)


def _show(table: Table, built_in: bool) -> None:
    out = new_console(stderr=False)
    if not out.is_terminal:
        out.width = _PIPED_WIDTH
    out.print(table)
    out.print("Heads are layer.head:score, from 0. Those marked * score what the role needs.")
    if built_in:
        out.print("Syntax and coreference are scored on built-in, model-labelled English sentences.")


def _find(console: Console, name: str, conllu: Path | None) -> "Roles":
    from polyhead.hf import load
    from polyhead.inspect import head_roles, tokens

    if conllu is not None:
        conllu.stat()  # Before a download that may be long.
    keep_bars_out_of_logs(console)
    model = load.for_inspection(name)
    tokens.check_reads_text(model)
    tokenizer = load.tokenizer(name)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Scoring heads", total=None)
        return head_roles(model, tokenizer, conllu=conllu, progress=lambda x: bar.track(x, task_id=task))


def _entry(roles: "Roles", role: str, head: "HeadScore", evidence: bool) -> dict[str, Any]:
    entry = {"layer": head.layer, "head": head.head, "score": head.score}
    if not evidence:
        return entry
    more = {"threshold": roles.thresholds[role], "baseline": roles.baselines.get(role)}
    return {**entry, **more, "evidence": head.evidence}


def _table(roles: "Roles", top: int, evidence: bool) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("role", no_wrap=True)
    for heading in ("baseline", "needs", "have"):
        table.add_column(heading, justify="right", no_wrap=True)
    for heading in ("head", "evidence") if evidence else ("best heads",):
        table.add_column(heading, no_wrap=heading == "head", overflow="fold")
    for role, ranked in roles.items():
        needed, baseline = roles.thresholds[role], roles.baselines.get(role)
        lead = [plain(role), "" if baseline is None else f"{baseline:.2f}", f"{needed:.2f}"]
        lead.append(str(len(roles.holders(role))))
        shown = {
            f"{h.layer}.{h.head}:{h.score:.2f}{'*' * (h.score >= needed)}": plain(h.evidence)
            for h in ranked[:top]
            if h.score > 0
        }
        rows = list(shown.items()) if evidence else [("  ".join(shown),)]
        for row in rows or [()]:
            table.add_row(*lead, *row)
            lead = [""] * len(lead)
    return table
