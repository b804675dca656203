"""Opaque operators for `torch.compile` and other tracers. Eager calls bypass them, and save tens of microseconds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _calls
from ._cpu import working_dtype
from ._ops import add_op_namespace_prefix
from ._problem import Inputs, Outcome, Results, Spec, differentiated, flatten_axes, unflatten_axes


def attend(inputs: Inputs, spec: Spec) -> Results:
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    # `torch.jit.trace` checks that it gets the same graph without gradients.
    train = tracked or (not torch.compiler.is_compiling() and _calls.jit_tracing())
    return forward(*inputs, flatten_axes(spec.axes), spec.scale, train)


def gradients(spec: Spec, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
    return backward(*inputs, *outcome, flatten_axes(spec.axes), spec.scale, spec.rpb_gradient)


@torch.library.custom_op(add_op_namespace_prefix("forward"), mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extra_k: Tensor | None,
    extra_v: Tensor | None,
    rpb: Tensor | None,
    padding: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    axes: list[int],
    scale: float,
    train: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse and the stats, which are empty unless it trains."""
    inputs = Inputs(q, k, v, extra_k, extra_v, rpb, padding, q_offsets, k_offsets)
    out, lse, stats = _calls.forward(_spec(axes, scale), inputs, train)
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
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    axes: list[int],
    scale: float,
    rpb_gradient: bool,
) -> list[Tensor]:
    inputs = Inputs(q, k, v, extra_k, extra_v, rpb, padding, q_offsets, k_offsets)
    return _calls.backward(_spec(axes, scale, rpb_gradient), inputs, Outcome(out, stats, grad_out, grad_lse))


@forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    rows, train = q.shape[:-1], rest[-1]
    stats = q.new_empty((*rows, 2) if train else 0, dtype=torch.float32)
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=working_dtype(q)), stats


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    spec, inputs = _spec(*arguments[-3:]), Inputs(*arguments[: _autograd.FIELDS])
    return [x.new_empty(x.shape) for x in differentiated(spec, inputs).values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, axes, scale, train = inputs
    out, _, stats = output
    if not train:  # A graph that was traced without gradients now runs with them.
        with torch.no_grad():
            stats = forward(*tensors, axes, scale, True)[2]
    _autograd.save(ctx, _spec(axes, scale), tuple(tensors), (out, stats))


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    return *_autograd.differentiate(ctx, ctx.needs_input_grad, grad_out, grad_lse, gradients), None, None, None


forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(_autograd.refuse_second_order)


def _spec(axes: list[int], scale: float, rpb_gradient: bool = False) -> Spec:
    return Spec(unflatten_axes(axes), scale, rpb_gradient)
