"""All that tracing a rule can depend on, as a key under which its trace may be kept.

A function has a form if it only computes: it reaches numbers, tensors, rules, other such functions and the
element-wise part of `torch` and `math`, and it stores nothing. For anything else there is no telling.
"""

import builtins
import dis
import math
from types import CodeType, FunctionType, NoneType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from polyhead import masks, scores
from polyhead.graph.expr import FUNCTIONS

_PLAIN = frozenset({int, bool, NoneType, torch.dtype})
_HARMLESS = {id(x) for x in (torch, torch.nn.functional, math, abs, min, max, int, float, bool, range, len)}
_ATTRIBUTES = frozenset(
    (
        *FUNCTIONS,
        *(name for name in dir(math) if not name.startswith("_")),
        *("dtype", "device", "shape", "nn", "functional", "special", "finfo"),
        *("int32", "int64", "float16", "float32"),
    )
)
_EFFECTS = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR", "DELETE", "IMPORT")
_OURS = {id(vars(masks)), id(vars(scores))}  # Their rules read no global, and of a size only if it is 1.
_IS_ONE = (1).__eq__
_MOST_PARTS, _MOST_CODES = 16, 1024

Found: TypeAlias = dict[int, tuple[int, Tensor]]  # By its `id`, each tensor with its number.


class Opaque(Exception):
    """Something has no form."""


class _Code:
    """What a function's code reads. It stands for that code in a form, and keeps its `id` from reuse."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.pure, self.globals = code, True, list[str]()
        self._read(code)

    def _read(self, code: CodeType) -> None:
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                self.globals.append(step.argval)
            elif step.opname.startswith(_EFFECTS) or (
                step.opcode in dis.hasname and step.argval not in _ATTRIBUTES
            ):
                self.pure = False
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._read(inner)


_codes: dict[int, _Code] = {}


def form(x: Any, tensors: Found, sizes: bool = False, depth: int = 0) -> Any:
    """The key for `x`. The tensors in it are added to `tensors`: their values are no part of a trace.

    With `sizes`, a tensor's whole shape and its device count, as they do for a user's function.
    """
    kind = type(x)
    if kind in _PLAIN:
        return kind, x
    if kind is FunctionType and depth < _MOST_PARTS:
        return _function_form(x, tensors, sizes, depth + 1)
    if kind is Tensor or kind is torch.nn.Parameter:
        shape = (x.shape, x.device) if sizes else tuple(map(_IS_ONE, x.shape))
        return tensors.setdefault(id(x), (len(tensors), x))[0], x.dtype, x.layout, x.requires_grad, shape
    if (kind is masks.Mask or kind is scores.Score) and id(getattr(x.at, "__globals__", None)) in _OURS:
        return kind, form(x.at, tensors, sizes, depth)
    if kind is float:
        return x.hex()  # It tells the two zeros apart.
    if kind is tuple and len(x) <= _MOST_PARTS:
        return kind, *[form(part, tensors, sizes, depth) for part in x]
    if id(x) in _HARMLESS:
        return x
    raise Opaque


def forms(parts: tuple[Any, ...], tensors: Found) -> tuple[Any, ...] | None:
    """Those of a call's parts, if all have one."""
    try:
        return tuple([None if x is None else form(x, tensors) for x in parts])
    except Opaque:
        return None


def _function_form(function: FunctionType, tensors: Found, sizes: bool, depth: int) -> tuple[Any, ...]:
    code = _codes.get(id(function.__code__))
    if code is None:
        if len(_codes) >= _MOST_CODES:
            _codes.clear()
        code = _codes[id(function.__code__)] = _Code(function.__code__)
    scope, parts = function.__globals__, [code]
    if id(scope) not in _OURS:
        if not code.pure or function.__dict__ or function.__kwdefaults__:
            raise Opaque
        sizes = True
        for name in code.globals:
            x = scope[name] if name in scope else getattr(builtins, name, Opaque)
            parts.append(form(x, tensors, sizes, depth))
        for x in function.__defaults__ or ():
            parts.append(form(x, tensors, sizes, depth))
    try:
        for cell in function.__closure__ or ():
            parts.append(form(cell.cell_contents, tensors, sizes, depth))
    except ValueError:  # A variable is not bound yet.
        raise Opaque from None
    return tuple(parts)
