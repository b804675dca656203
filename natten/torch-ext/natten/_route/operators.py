"""Opaque operators for `torch.compile` and other tracers. Eager calls bypass them, and save tens of microseconds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._call.arguments import STATS, Axis, Inputs, Outcome, Results, Spec, differentiated, flatten_axes, unflatten_axes
from .._call.tangents import Tangents
from .._common.torch_state import example_size, records_tangents, refuse_second_order, register_flops
from .._cpu import working_dtype
from .._ops import add_op_namespace_prefix
from . import calls, flops
from .gradients import differentiate, save


def attend(inputs: Inputs, spec: Spec, train: bool) -> Results:
    _teach_counters()
    return forward(*inputs, flatten_axes(spec.axes), spec.scale, spec.eight_bit, train)


def gradients(spec: Spec, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
    _teach_counters()
    return backward(*inputs, *outcome, flatten_axes(spec.axes), spec.scale, spec.rpb_gradient)


def tangents(spec: Spec, inputs: Inputs, out: Tensor, given: Tangents) -> tuple[Tensor, Tensor]:
    _teach_counters()
    return tangent(*inputs, out, *given, flatten_axes(spec.axes), spec.scale)


@torch.library.custom_op(add_op_namespace_prefix("forward"), mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extra_k: Tensor | None,
    extra_v: Tensor | None,
    rpb: Tensor | None,
    padding: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    extra_padding: Tensor | None,
    grid_sizes: Tensor | None,
    axes: list[int],
    scale: float,
    eight_bit: bool,
    train: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse and the stats, which are empty unless it trains."""
    _refuse_forward_mode()
    inputs = Inputs(q, k, v, extra_k, extra_v, rpb, padding, cu_seqlens_q, cu_seqlens_k, extra_padding, grid_sizes)
    out, lse, stats = calls.forward(_spec(axes, scale, eight_bit=eight_bit), inputs, train)
    assert lse is not None
    return out, lse, out.new_empty(0, dtype=torch.float32) if stats is None else stats


@torch.library.custom_op(add_op_namespace_prefix("backward"), mutates_args=())
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extra_k: Tensor | None,
    extra_v: Tensor | None,
    rpb: Tensor | None,
    padding: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    extra_padding: Tensor | None,
    grid_sizes: Tensor | None,
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    axes: list[int],
    scale: float,
    rpb_gradient: bool,
) -> list[Tensor]:
    _refuse_forward_mode()
    inputs = Inputs(q, k, v, extra_k, extra_v, rpb, padding, cu_seqlens_q, cu_seqlens_k, extra_padding, grid_sizes)
    return calls.backward(_spec(axes, scale, rpb_gradient), inputs, Outcome(out, stats, grad_out, grad_lse))


@torch.library.custom_op(add_op_namespace_prefix("tangent"), mutates_args=())
def tangent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extra_k: Tensor | None,
    extra_v: Tensor | None,
    rpb: Tensor | None,
    padding: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    extra_padding: Tensor | None,
    grid_sizes: Tensor | None,
    out: Tensor,
    tangent_q: Tensor | None,
    tangent_k: Tensor | None,
    tangent_v: Tensor | None,
    tangent_extra_k: Tensor | None,
    tangent_extra_v: Tensor | None,
    tangent_rpb: Tensor | None,
    axes: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The tangents of the output and the lse."""
    _refuse_forward_mode()
    inputs = Inputs(q, k, v, extra_k, extra_v, rpb, padding, cu_seqlens_q, cu_seqlens_k, extra_padding, grid_sizes)
    given = Tangents(tangent_q, tangent_k, tangent_v, tangent_extra_k, tangent_extra_v, tangent_rpb)
    return calls.tangent(_spec(axes, scale), inputs, out, given)


def _refuse_forward_mode() -> None:
    """An operator cannot have a rule for tangents, and torch would drop them in silence."""
    if records_tangents():
        raise NotImplementedError(
            "natten has no forward-mode derivatives in a graph that was traced without them: "
            "call the original function, or compile or trace its torch.func.jvp as a whole"
        )


@forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    *_, train = rest
    rows = q.shape[:-1]
    stats = q.new_empty((*rows, STATS) if train else 0, dtype=torch.float32)
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=working_dtype(q)), stats


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    *tensors, axes, scale, rpb_gradient = arguments
    spec = _spec(axes, scale, rpb_gradient)
    inputs = Inputs._make(tensors[: len(Inputs._fields)])
    return [x.new_empty(x.shape) for x in differentiated(spec, inputs).values()]


@tangent.register_fake
def _tangent_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=working_dtype(q))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, axes, scale, eight_bit, train = inputs
    out, _, stats = output
    if not train:  # A graph that was traced without gradients now runs with them.
        with torch.no_grad():
            stats = forward(*tensors, axes, scale, eight_bit, True)[2]
    save(ctx, _spec(axes, scale, eight_bit=eight_bit), Inputs._make(tensors), out, stats)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    return *differentiate(ctx, ctx.needs_input_grad, grad_out, grad_lse, gradients), None, None, None, None


forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(refuse_second_order)
tangent.register_autograd(refuse_second_order)


def _spec(axes: list[int], scale: float, rpb_gradient: bool = False, eight_bit: bool = False) -> Spec:
    return Spec(unflatten_axes(axes), scale, rpb_gradient, eight_bit)


def _count(formula: Callable[[tuple[Axis, ...], Inputs], int], *arguments: Any, out_val: object) -> int:
    """Every operator starts with the inputs, and its only list is the axes."""
    (axes,) = (x for x in arguments if isinstance(x, (list, tuple)))
    inputs = Inputs._make(arguments[: len(Inputs._fields)])
    return formula(unflatten_axes([example_size(x) for x in axes]), inputs)


_FORMULAS = {
    add_op_namespace_prefix("forward"): partial(_count, flops.forward),
    add_op_namespace_prefix("backward"): partial(_count, flops.derivative),
    add_op_namespace_prefix("tangent"): partial(_count, flops.derivative),
}
register_flops(_FORMULAS)


def _teach_counters() -> None:
    """Reach a counter of FLOPs that was made before this module was imported, and entered after."""
    if not torch.compiler.is_compiling():
        register_flops(_FORMULAS)
