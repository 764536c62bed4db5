"""`polyhead explore`: writes a page that shows where a model's heads look."""

import contextlib
import io
import sys
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from polyhead.cli.terminal import keep_bars_out_of_logs, new_console, plain, reporting

_OUTPUT = Path("attention.html")


def explore(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A model's name on the Hugging Face Hub, or its folder. By default GPT-2 or ViT."
        ),
    ] = None,
    text: Annotated[str | None, typer.Option(help="The text. By default a built-in sentence.")] = None,
    file: Annotated[
        typer.FileText | None,
        typer.Option(encoding="utf-8-sig", help="Read the text from this UTF-8 file; - is standard input."),
    ] = None,
    translation: Annotated[
        str | None, typer.Option(help="An encoder-decoder's output to align. By default its own.")
    ] = None,
    image: Annotated[Path | None, typer.Option(help="A picture, for a vision transformer.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(help="A class to draw CDAM for, by name or number. Repeat it for more."),
    ] = None,
    concept: Annotated[
        list[Path] | None, typer.Option(help="An example of a concept to draw CDAM for. Repeat it for more.")
    ] = None,
    layer: Annotated[
        list[int] | None, typer.Option(help="Include only this layer, from 0. Repeat it for more.")
    ] = None,
    roles: Annotated[bool, typer.Option(help="Find the roles of a text model's heads.")] = True,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help=f"The page. Without it, {_OUTPUT} is written and opened."),
    ] = None,
) -> None:
    """Write one offline page that shows where a model's attention heads look."""
    console, path = new_console(), output or _OUTPUT
    with reporting(console, "inspect"):
        if sum(given is not None for given in (text, file, image)) > 1:
            raise ValueError("give only one of --text, --file and --image")
        from polyhead.inspect import explorer
        from polyhead.inspect.explorer.files import Source, check_destination

        sources: list[Source] = [source for source in (model, image, *(concept or ())) if source is not None]
        if file is not None:
            with contextlib.suppress(io.UnsupportedOperation):
                sources.append(file.fileno())
        check_destination(path, sources)
        keep_bars_out_of_logs(console)
        if console.is_terminal:
            console.print(
                "Running the model and finding its heads' roles" if roles and not image else "Running"
            )
        explorer.explore(
            model,
            text if file is None else file.read(),
            translation=translation,
            image=image,
            labels=[int(name) if name.isdecimal() else name for name in label or ()],
            concept=concept or (),
            layers=layer,
            roles=roles,
        ).save(path)
    console.print(plain(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)"))
    if output is None and sys.stdout.isatty():
        webbrowser.open(path.resolve().as_uri())
