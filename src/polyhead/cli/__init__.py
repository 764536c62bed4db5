"""The `polyhead` command. To keep `--help` quick, a command imports PyTorch only once it runs."""

import warnings

import typer

from polyhead.cli.bench import bench
from polyhead.cli.convert import convert
from polyhead.cli.explore import explore
from polyhead.cli.generate import generate
from polyhead.cli.heads import heads
from polyhead.cli.uptrain import uptrain

app = typer.Typer(
    help="Exact, fused, programmable multi-head attention for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
)


@app.callback()
def _before_each() -> None:
    # PyTorch warns on being imported without NumPy, which only the extras need and bring.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")


app.command()(generate)
app.command()(bench)
app.command()(heads)
app.command()(explore)
app.command()(convert)
app.command()(uptrain)
