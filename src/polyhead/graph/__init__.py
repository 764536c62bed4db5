"""The expression graph that masks, score functions and dropout are traced into."""

from polyhead.graph import functions, indexing, rows  # noqa: F401  They fill the table of functions.
