"""The implementations that polyhead is measured against. Each loads only if it is asked for."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from polyhead.bench.peers.way import Peer


class Source(NamedTuple):
    title: str
    module: str
    packages: tuple[str, ...] = ("torch",)  # The first is the peer, and the rest is what else it needs.
    function: str = "ways"


SOURCES = {
    "sdpa": Source("PyTorch SDPA", "sdpa"),
    "rows": Source("SDPA with a group's heads as query rows", "sdpa", function="rows_ways"),
    "flex": Source("compiled FlexAttention", "flex"),
    "ort": Source("ONNX Runtime", "ort", ("onnxruntime", "onnx")),
    "ov": Source("OpenVINO", "ov", ("openvino",)),
    "zen": Source("zentorch", "zen", ("zentorch", "deprecated")),
}


class Roster(NamedTuple):
    peers: dict[str, "Peer"]
    versions: dict[str, str]
    missing: dict[str, str]  # Why, for each peer that cannot run.


def load(names: Iterable[str]) -> Roster:
    _turn_off_telemetry()
    roster = Roster({}, {}, {})
    for name in names:
        source = SOURCES[name]
        try:
            if not all(importlib.util.find_spec(package) for package in source.packages):
                roster.missing[name] = f"not installed (pip install {' '.join(source.packages)})"
                continue
            module = importlib.import_module(f"{__name__}.{source.module}")
            roster.versions[name] = str(sys.modules[source.packages[0]].__version__).split("-")[0]
            roster.peers[name] = getattr(module, source.function)
        except Exception as error:
            roster.missing[name] = f"does not load ({type(error).__name__}: {error})"
    return roster


def _turn_off_telemetry() -> None:
    """Both peers report on being imported. OpenVINO stays silent when its reporter cannot be imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = cast(Any, None)
