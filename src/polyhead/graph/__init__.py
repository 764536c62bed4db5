"""The expression graph that masks, score functions and dropout are traced into."""

# They fill the table of functions.
from polyhead.graph import compound, conversions, functions, indexing, rows  # noqa: F401
