"""Runs a mask's plan on each tile, beside what the tile's elements say."""

import dataclasses
import itertools

import torch

from polyhead.functional import prepare
from polyhead.graph.evaluate import evaluate
from polyhead.graph.nodes import Node
from polyhead.plan import plan


def verdicts(mask, seen, tile):
    """For each tile of heads, queries and keys: the plan's (some, every), and the true (any, all)."""
    batch, heads, queries, keys = seen.shape
    q, k = torch.empty(batch, heads, queries, 1), torch.empty(batch, heads, keys, 1)
    program = prepare(q, k, k, mask=mask)[3]
    graph, some, every = plan(program.graph)
    sides = [torch.arange(size).split(step) for size, step in zip(seen.shape, (1, *tile), strict=True)]
    for box in itertools.product(*sides):
        at = dict(zip("bhqk", torch.meshgrid(box, indexing="ij"), strict=True))
        given = dict(at, b=box[0])
        for name in "hqk":
            given[f"{name}_lo"], given[f"{name}_hi"] = at[name].min(), at[name].max()
        nodes = list(graph.nodes)
        for index, (op, kind, args, _) in enumerate(graph.nodes):
            if op in ("least", "most"):  # Only kernels have these, so they become constants.
                values = evaluate(graph, args[0], program, given)
                nodes[index] = Node("const", kind, (), int(values.min() if op == "least" else values.max()))
        settled, elements = dataclasses.replace(graph, nodes=tuple(nodes)), seen[tuple(at.values())]
        planned = tuple(bool(evaluate(settled, node, program, given)) for node in (some, every))
        yield planned, (bool(elements.any()), bool(elements.all()))
