"""The K/V cache: `pages` keeps its books, `rows` its format, and `stored` is what attention reads."""
