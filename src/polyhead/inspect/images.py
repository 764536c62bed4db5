"""Reads images, and lays a vision transformer's tokens out as its patches."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from polyhead import extras

_MOST_EXTRAS = 9  # A class token and eight registers.


def read_image(path: Any) -> Any:
    """A file or PIL image as a viewer shows it: in RGB, upright, and white where it was transparent."""
    with extras.named():
        from PIL import Image, ImageOps

    try:
        with contextlib.nullcontext(path) if isinstance(path, Image.Image) else Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # `convert` would clip these greys, and not scale them.
                image = image.convert("I").point(lambda grey: grey / 257)
            layer = image.convert("RGBA")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path} as an image: {error}") from error
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")


def patch_grid(values: Tensor, grid: tuple[int, int] | None = None) -> Tensor:
    """(..., tokens) as (..., rows, columns), without the class and register tokens, which come first.

    By default the grid is the largest square that the tokens fill.
    """
    tokens = values.shape[-1]
    rows, columns = likely_grid(tokens) if grid is None else grid
    if min(rows, columns) < 1 or rows * columns > tokens:
        raise ValueError(f"a grid of {rows} x {columns} patches does not fit {tokens} tokens")
    return values[..., tokens - rows * columns :].unflatten(-1, (rows, columns))


def likely_grid(tokens: int, pixels: Sequence[int] | None = None) -> tuple[int, int]:
    """The finest grid that the tokens fill: of square patches over (height, width), or else a square."""
    rows = columns = math.isqrt(tokens)
    if pixels is not None and pixels[0] != pixels[1]:
        grids = ((pixels[0] // size, pixels[1] // size) for size in itertools.count(1))
        rows, columns = next(grid for grid in grids if math.prod(grid) <= tokens)
    if tokens - rows * columns > _MOST_EXTRAS:
        raise ValueError(
            f"{tokens} tokens are too many for {rows} x {columns} patches and a few class and register "
            "tokens: give the patches' (rows, columns) as `grid`"
        )
    return rows, columns
