"""Draws the README's chart: `polyhead bench sweep -d all --json | python docs/chart.py`."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

KINDS = {"inference": ("#0072b2", "o"), "decoding": ("#009e73", "^"), "training": ("#d55e00", "s")}
RIVALS = {"sdpa": "PyTorch's SDPA", "best": "the fastest peer on each case"}

cases = [case for table in json.load(sys.stdin)["tables"] for case in table["cases"]]
figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
for axis, (rival, title) in zip(axes, RIVALS.items(), strict=True):
    timed = [case for case in cases if rival in case["speedups"]]
    for kind, (color, marker) in KINDS.items():
        points = [
            (x["outcomes"]["polyhead"]["seconds"], x["speedups"][rival]) for x in timed if x["name"] == kind
        ]
        axis.scatter(*zip(*points, strict=True), s=16, c=color, marker=marker, alpha=0.75, lw=0, label=kind)
    mean = statistics.geometric_mean(case["speedups"][rival] for case in timed)
    axis.axhline(1, color="black", lw=0.8)
    axis.axhline(mean, color="gray", lw=0.8, ls="--", label="geometric mean")
    axis.set(xscale="log", yscale="log", xlabel="polyhead's time for a call")
    axis.set_title(f"{mean:.1f}x {title}", loc="left")
    axis.set_xticks([1e-5, 1e-4, 1e-3, 1e-2, 1e-1], ["10 µs", "0.1 ms", "1 ms", "10 ms", "0.1 s"])
    axis.set_yticks(ticks := [0.3, 1, 3, 10, 30, 100], [f"{tick}x" for tick in ticks])
    axis.minorticks_off()
    axis.spines[["top", "right"]].set_visible(False)
figure.get_layout_engine().set(wspace=0.06)
axes[0].set_ylabel("times as fast")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig(Path(__file__).parent / "pictures" / "sweep.png", dpi=110)
