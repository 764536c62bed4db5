"""Names the extra that a missing package belongs to."""

import contextlib
from collections.abc import Iterator

_EXTRAS = {
    "transformers": ("transformers", "accelerate", "safetensors"),
    "inspect": ("matplotlib", "PIL", "numpy", "conllu", "jinja2", "regex"),
}


@contextlib.contextmanager
def named(needed: str | None = None) -> Iterator[None]:
    """Around imports of optional packages: a missing one raises with the command that installs it.

    A job that needs more than its first import shows gives its extra as `needed`.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        for owner, packages in _EXTRAS.items():
            if error.name in packages:
                extra = needed or owner
                raise ModuleNotFoundError(
                    f'the {extra} extra is missing: run `pip install ".[{extra}]"` in a clone of polyhead',
                    name=error.name,
                ) from None
        raise
