"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("**/*.md"))]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def pages_with(pattern):
    chosen = [page for page in PAGES if re.search(pattern, page.read_text(encoding="utf-8"))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages_with(BLOCK)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # A traceback then points into the page.
        exec(compile(lines_before + textwrap.dedent(block[1]), str(page), "exec"), namespace)


@pages_with(r"\]\(")
def test_local_links_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]
