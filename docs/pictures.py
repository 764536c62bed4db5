"""Draws the pictures of masks.md and scores.md from polyhead's own output: `python docs/pictures.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.colors import CenteredNorm, ListedColormap

import polyhead as ph
from polyhead import masks, scores

FOLDER = Path(__file__).with_suffix("")
LENGTH = 24


def final_scores(q, k, **options):
    """The scores of each head after `options`, recovered from the weights and the log-sum-exp."""
    identity = torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1)
    weights, lse = ph.attention_with_lse(q, k, identity, **options)
    return (weights.log() + lse[..., None])[0]


def seen(mask, queries=LENGTH, keys=LENGTH, **options):
    q, k = torch.zeros(1, 1, queries, 1), torch.zeros(1, 1, keys, 1)
    return final_scores(q, k, mask=mask, **options)[0].isfinite()


def panels(count, width=2.0, height=2.1):
    figure, axes = plt.subplots(
        1, count, figsize=(width * count, height), squeeze=False, layout="constrained"
    )
    return figure, axes[0]


def show(axis, title, matrix, labels=("key", "query"), **style):
    image = axis.imshow(matrix, interpolation="nearest", **style)
    axis.set(title=title, xlabel=labels[0], ylabel=labels[1])
    axis.set(xticks=[0, matrix.shape[1] - 1], yticks=[0, matrix.shape[0] - 1])
    return image


def save(figure, name):
    figure.savefig(FOLDER / f"{name}.png", dpi=110, metadata={"Software": None})
    plt.close(figure)


def draw_masks(name, matrices, labels=("key", "query"), height=2.1):
    figure, axes = panels(len(matrices), height=height)
    for axis, (title, matrix) in zip(axes, matrices.items(), strict=True):
        show(axis, title, matrix, labels, cmap=ListedColormap(["#eceff3", "#2166ac"]), vmin=0, vmax=1)
        axis.set_xticks(torch.arange(matrix.shape[1]) - 0.5, minor=True)
        axis.set_yticks(torch.arange(matrix.shape[0]) - 0.5, minor=True)
        axis.grid(which="minor", color="white", linewidth=0.4)
        axis.tick_params(which="minor", length=0)
    save(figure, name)


def draw_scores(name, matrices):
    figure, axes = panels(len(matrices), width=2.3)
    norm = CenteredNorm(halfrange=max(float(matrix.abs().max()) for matrix in matrices.values()))
    for axis, (title, matrix) in zip(axes, matrices.items(), strict=True):
        image = show(axis, title, matrix, cmap="RdBu_r", norm=norm)
    figure.colorbar(image, ax=axes, label="added to the score", shrink=0.9)
    save(figure, name)


def mask_pictures():
    causal, token = masks.causal(), torch.arange(LENGTH)
    packed = masks.documents(cu_seqlens=[0, 6, 16, 24])
    layout = torch.eye(6, dtype=torch.bool) | (torch.rand(6, 6) < 0.2)
    layout[0] = layout[:, 0] = True
    pairs = {
        "window": {"window(4)": masks.window(4), "causal() & window(4)": causal & masks.window(4)},
        "dilated": {"dilated(4, 3)": masks.dilated(4, 3)},
        "padding": {"padding([17])": masks.padding([17]), "padding(real)": masks.padding(token >= 5)},
        "prefix": {"prefix(9)": masks.prefix(9)},
        "documents": {"documents(ids)": packed, "causal() & documents(ids)": causal & packed},
        "global_tokens": {
            "global_tokens(2)": masks.global_tokens(2),
            "a tensor, with window(3)": masks.window(3) | masks.global_tokens(token % 15 == 0),
        },
        "blocks": {"blocks(layout, 4)": masks.blocks(layout, 4)},
    }
    for name, cases in pairs.items():
        draw_masks(name, {title: seen(mask) for title, mask in cases.items()})
    draw_masks(
        "causal",
        {"causal()": seen(causal), "8 queries": seen(causal, 8), "q_offset=4": seen(causal, 8, q_offset=4)},
    )
    near = seen(masks.neighborhood((7, 9), 3), 63, 63).view(7, 9, 7, 9)
    cases = {f"query at {at}": near[at] for at in [(3, 4), (0, 4), (6, 8)]}
    draw_masks("neighborhood", cases, ("column", "row"), height=1.8)


def score_pictures():
    zeros = torch.zeros(1, 8, LENGTH, 8)
    alibi = final_scores(zeros, zeros, score_mod=scores.alibi())
    draw_scores("alibi", {f"head {head} of 8": alibi[head] for head in (0, 2)})

    table, one_head = torch.linspace(-1, 1, 8)[:, None], zeros[:, :1]
    cases = {}
    for both in (True, False):
        score_mod = scores.relative_bias(table, bidirectional=both, max_distance=16)
        cases[f"bidirectional={both}"] = final_scores(one_head, one_head, score_mod=score_mod)[0]
    draw_scores("relative_bias", cases)

    q, embeddings = torch.randn(1, 1, LENGTH, 8), torch.randn(7, 8)
    shaw = final_scores(q, one_head, score_mod=scores.relative_keys(q, embeddings))[0]
    draw_scores("relative_keys", {"7 embeddings": shaw})

    figure, (axis,) = panels(1, width=3.2)
    raw = torch.linspace(-100, 100, 201)
    for cap in (50, 20):
        capped = final_scores(raw.view(1, 1, -1, 1), torch.ones(1, 1, 1, 1), score_mod=scores.softcap(cap))
        axis.plot(raw, capped[0, :, 0], label=f"softcap({cap})")
    axis.set(xlabel="score before", ylabel="score after")
    axis.legend(frameon=False)
    save(figure, "softcap")


if __name__ == "__main__":
    plt.rcParams.update({"font.size": 7, "axes.titlesize": 7, "axes.labelpad": 0})
    torch.manual_seed(0)
    mask_pictures()
    score_pictures()
