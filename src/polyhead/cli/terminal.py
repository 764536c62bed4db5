"""What all commands share: text that cannot drive the terminal, and errors of one line."""

import contextlib
import re
from collections.abc import Iterator

import typer
from rich.console import Console

from polyhead import extras

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.


def new_console(stderr: bool = True) -> Console:
    """One that prints strings as they are."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def keep_bars_out_of_logs(console: Console) -> None:
    """transformers draws its progress bars whether or not there is a terminal."""
    import transformers

    if not console.is_terminal:
        transformers.logging.disable_progress_bar()


def plain(text: str) -> str:
    """`text` with its control characters spelled out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextlib.contextmanager
def reporting(console: Console, extra: str | None = None) -> Iterator[None]:
    """Ends the command with one line and status 1 on an error that bad input or a missing extra causes."""
    try:
        with extras.named(extra):
            yield
    except BrokenPipeError:  # The reader has had enough, and typer leaves quietly.
        raise
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        console.print(f"error: {plain(' '.join(str(error).splitlines()))}")
        raise typer.Exit(1) from None
