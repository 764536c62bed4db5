"""The wheel holds all that an installed polyhead reads."""

import importlib.metadata
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

from polyhead.cli import app

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_the_package_its_data_and_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    wheel = tmp_path / build_wheel(str(tmp_path))
    assert wheel.name.endswith("-py3-none-any.whl")

    source = ROOT / "src"
    files = {
        x.relative_to(source).as_posix() for x in source.rglob("*") if x.is_file() and x.suffix != ".pyc"
    }
    assert "polyhead/py.typed" in files
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
        (metadata,) = (x for x in zipfile.Path(archive).iterdir() if x.name.endswith(".dist-info"))
        scripts = importlib.metadata.PathDistribution(metadata).entry_points
    assert scripts["polyhead"].load() is app
