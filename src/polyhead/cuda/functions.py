"""Generates the Triton functions through which kernels evaluate a graph.

Each takes `(b, h, q, k, captured)` first. `mask`, `score` and `keep` return a value and a fault code.
"""

import functools
import hashlib
import linecache
from typing import Any, NamedTuple

import triton.language as tl

from polyhead.cuda.kernels import arithmetic, language, sums
from polyhead.cuda.lowering import Lines, Variant
from polyhead.graph.gradient import differentiate
from polyhead.graph.nodes import Graph
from polyhead.plan import plan

_SCOPE = {
    "tl": tl,
    "add_gradient": sums.add_gradient,
    **{name: getattr(language, name) for name in ("convert", "fast_tanh", "libdevice")},
    **{name: getattr(arithmetic, name) for name in ("along", "floordiv", "mod", "power", "shl", "shr")},
}


class Generated(NamedTuple):
    function: Any = None
    faults: bool = False  # Whether it can index outside a tensor or divide by zero.


def _define(name: str, parameters: str, lines: list[str]) -> Any:
    body = f"(b, h, q, k, captured{parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    name += "_" + hashlib.sha256(body.encode()).hexdigest()[:16]
    source, path = f"def {name}{body}", f"<polyhead {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # Triton reads it.
    scope = {**_SCOPE, "__name__": "generated"}
    exec(compile(source, path, "exec"), scope)
    return language.inline(scope[name])


@functools.cache
def output(graph: Graph, variant: Variant, name: str) -> Generated:
    """The function for the graph's `mask`, `score` or `keep`. A fault makes a score NaN."""
    node = getattr(graph, name)
    if node is None:
        return Generated()
    body = Lines(graph, variant, node)
    lines = [*body.lines, f"value, code = x{node}, tl.full([], 0, tl.int32)"]
    for fault in body.faults:
        lines.append(f"code = tl.where({fault.condition}, {fault.code}, code)")
    if name == "score" and body.faults:
        lines.append(f"value = tl.where({' | '.join(x.condition for x in body.faults)}, float('nan'), value)")
    function = _define(name, ", score" if name == "score" else "", [*lines, "return value, code"])
    return Generated(function, bool(body.faults))


@functools.cache
def tile_plan(graph: Graph, variant: Variant) -> Any:
    """The plan's `some` and `every` for many tiles: each row of `h`, `q` and `k` spans a side of one.

    A tile whose plan meets a fault is left open, so that the mask itself meets and reports it.
    """
    planned = plan(graph)
    body = Lines(planned.graph, variant, planned.some, planned.every)
    lines = [f"{x}_lo, {x}_hi = tl.min(along({x}), 1), tl.max(along({x}), 1)" for x in "hqk"]
    lines += [*body.lines, f"some, every = x{planned.some}, x{planned.every}"]
    for node, condition, _ in body.faults:
        spanning = not planned.graph.inputs[node].isdisjoint("hqk")
        lines.append(
            f"fault = tl.max(along({condition}.to(tl.int32)), 1) != 0" if spanning else f"fault = {condition}"
        )
        lines.append("some, every = some | fault, every & ~fault")
    return _define("plan", "", [*lines, "return some, every"])


@functools.cache
def gradient(graph: Graph, variant: Variant, slots: tuple[int, ...]) -> Any:
    """From `grad` to the gradient of `score`. If `adding`, those of the tensors in `slots` go to `sums`."""
    derived = differentiate(graph, slots)
    body = Lines(derived.graph, variant, derived.score, *(node for pair in derived.loads for node in pair))
    lines = [*body.lines, "if adding:"] if derived.loads else body.lines
    for load, share in derived.loads:
        _, _, args, (slot, _) = graph.nodes[load]
        offset = f"tl.full([], 0, tl.{'int32' if variant.short else 'int64'})"
        for dim in range(len(args)):
            offset = f"({offset} * {body.size(load, dim)} + i{load}_{dim})"
        value, distinct = (
            f"tl.where(live & inside{load}, x{share}, 0.0)",
            graph.indexed_by(load) >= {"q", "k"},
        )
        lines.append(f"    add_gradient(sums[{slots.index(slot)}], {offset}, {value}, {distinct})")
    unchanged = derived.graph.nodes[derived.score].op == "input" and not derived.loads
    lines.append("return grad" if unchanged else f"return tl.where(live, x{derived.score}, 0.0)")
    return _define("gradient", ", score, grad, live, sums, adding: tl.constexpr", lines)
