"""Derivatives of the fused call: the first by the fused backward, higher ones through the reference."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from polyhead import modes, operators, reference
from polyhead.graph.program import Program

_Gradient: TypeAlias = Tensor | None


def attend(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of the fused kernels, with gradients."""
    if torch.compiler.is_compiling():
        return operators.attention(q, k, v, *operators.fields(program))[:2]
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record attention: use torch.export or torch.compile")
    if modes.functionalized():  # It has no rule for a Function.
        return reference.attend(q, k, v, program)
    # torch.func cannot differentiate an operator, only a Function with its tensors as plain arguments.
    function = _Attention if modes.transformed() else _Untransformed
    return function.apply(_Settings(program), q, k, v, *program.tensors)[:2]


class _Settings:
    """A program without its tensors, as one argument that torch.func does not look into."""

    def __init__(self, program: Program, slots: Sequence[int] = ()) -> None:
        self.program = Program(program.text, (), *program[2:])
        self.slots = list(slots)

    def given(self, tensors: Sequence[Tensor]) -> Program:
        return Program(self.program.text, tensors, *self.program[2:])


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(settings: _Settings, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return operators.forward(inputs[0], inputs[1], inputs[2], settings.given(inputs[3:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        out, _, stats = output
        ctx.program = inputs[0].program
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)  # A back end can do better if the log-sum-exp goes unused.
        ctx.save_for_backward(out, stats, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad_out: _Gradient, grad_lse: _Gradient, _: None) -> tuple[_Gradient, ...]:
        return None, *_gradients(ctx, grad_out, grad_lse, ctx.needs_input_grad[4:])


class _Untransformed(torch.autograd.Function):
    """The same without `setup_context`, for which PyTorch inspects a signature on every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _Attention.forward(*inputs)
        _Attention.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(_Attention.backward)


def _gradients(ctx: Any, grad_out: _Gradient, grad_lse: _Gradient, wanted: Sequence[bool]) -> list[_Gradient]:
    """The gradients of q, k, v and every captured tensor."""
    out, stats, *inputs = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    slots = [slot for slot, want in enumerate(wanted) if want]
    if modes.batched_gradient(grad_out) or (grad_lse is not None and modes.batched_gradient(grad_lse)):
        grads = _by_reference(ctx.program, slots, grad_out, grad_lse, inputs)
    else:
        differentiable = torch.is_grad_enabled() or modes.transformed()
        run: Any = _Backward.apply if differentiable else _Backward.forward
        grads = run(_Settings(ctx.program, slots), out.detach(), stats, grad_out, grad_lse, *inputs)
    captured = dict(zip(slots, grads[3:], strict=True))
    return [*grads[:3], *(captured.get(slot) for slot in range(len(wanted)))]


def _by_reference(
    program: Program, slots: Sequence[int], grad_out: Tensor, grad_lse: _Gradient, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """For batches of gradients from `torch.autograd`, whose own vmap takes no rule for an operator."""
    wanted, nested = [0, 1, 2, *(3 + slot for slot in slots)], torch.is_grad_enabled()
    with torch.enable_grad():
        own = [x.view_as(x) if x.requires_grad else x.detach() for x in inputs]
        leaves = [own[at].requires_grad_() for at in wanted]
        out, lse = reference.attend(own[0], own[1], own[2], program._replace(tensors=own[3:]))
    outputs, grads = ([out], [grad_out]) if grad_lse is None else ([out, lse], [grad_out, grad_lse])
    return torch.autograd.grad(outputs, leaves, grads, create_graph=nested, materialize_grads=True)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(settings: _Settings, out: Tensor, stats: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(
            operators.backward((*inputs[:5], out, stats), settings.given(inputs[5:]), settings.slots)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.settings = inputs[0]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[_Gradient, ...]:
        saved, settings = list(ctx.saved_tensors), ctx.settings
        unused_lse = saved[1] is None
        if unused_lse:
            saved[1] = saved[0].new_zeros(saved[0].shape[:3], dtype=torch.float32)
        program = settings.given(saved[5:])
        slots = [slot for slot, x in enumerate(program.tensors) if x.is_floating_point()]

        def attend_rows(rows: slice, q: Tensor, k: Tensor, v: Tensor, *floats: Tensor) -> Any:
            given = dict(zip(slots, floats, strict=True))
            tensors = [given.get(slot, x) for slot, x in enumerate(program.tensors)]
            return reference.attend_rows(q, k, v, program._replace(tensors=tensors), rows)

        def first_derivatives(rows: slice, grad_out: Tensor, grad_lse: Tensor, *inputs: Tensor) -> Any:
            pull = torch.func.vjp(functools.partial(attend_rows, rows), *inputs)[1]
            grads = pull((grad_out[:, :, rows], grad_lse[:, :, rows]))
            return (*grads[:3], *(grads[3 + slots.index(slot)] for slot in settings.slots))

        # First derivatives are sums over the queries, so theirs are too: a chunk at a time stays linear.
        primals, totals = (*saved[:5], *(program.tensors[slot] for slot in slots)), None
        for rows in reference.chunks(saved[2], saved[3]):
            parts = torch.func.vjp(functools.partial(first_derivatives, rows), *primals)[1](cotangents)
            totals = parts if totals is None else [x + y for x, y in zip(totals, parts, strict=True)]
        assert totals is not None
        by_slot = dict(zip(slots, totals[5:], strict=True))
        captured = [by_slot.get(slot) for slot in range(len(program.tensors))]
        return None, None, None, totals[0], None if unused_lse else totals[1], *totals[2:5], *captured


def _setup_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    program = Program(*inputs[3:])
    _Attention.setup_context(ctx, (_Settings(program), *inputs[:3], *program.tensors), output)


def _operator_backward(ctx: Any, grad_out: _Gradient, grad_lse: _Gradient, _: None) -> tuple[Any, ...]:
    grads = _gradients(ctx, grad_out, grad_lse, ctx.needs_input_grad[4])
    # PyTorch takes an empty list for a list of tensors, and wants a list of gradients for it.
    numbers: list[Any] = [None if len(x) else [] for x in (ctx.program.integers, ctx.program.reals)]
    return *grads[:3], None, grads[3:], *numbers, None, None


torch.library.register_autograd(operators.attention, _operator_backward, setup_context=_setup_operator)
