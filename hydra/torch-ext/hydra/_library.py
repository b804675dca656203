"""Opaque operators for tracers. Eager calls bypass them, since a custom op costs more than a short decode.

Their arguments are q, k, v, and the fields of `Extras` and of `Options`, one by one. An lse or stats that the
options do not ask for are empty tensors.
"""

from __future__ import annotations

from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import _autograd, _dispatch
from ._arguments import Extras, Options, Outcome, Results, lse_shape
from ._ops import add_op_namespace_prefix
from ._routes import jit_tracing

TENSORS = 3 + len(Extras._fields)
_TYPES = {"int": "SymInt", "float": "float", "bool": "bool"}
_REST = ", ".join(
    [f"Tensor? {name}" for name in Extras._fields]
    + [f"{_TYPES[kind.__name__]} {name}" for name, kind in get_type_hints(Options).items()]
)


def _parts(arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor, Extras, Options]:
    q, k, v = arguments[:3]
    return q, k, v, Extras(*arguments[3:TENSORS]), Options(*arguments[TENSORS:])


def _run(arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
    with torch.no_grad():
        out, *rest = _dispatch.eager(_dispatch.checked, *_parts(arguments))
    return out, *(out.new_empty(0, dtype=torch.float32) if x is None else x for x in rest)


def _shapes(*arguments: Any) -> tuple[Tensor, ...]:
    q, *_, options = _parts(arguments)
    rows = lse_shape(q, options)
    lse = q.new_empty(rows if options.return_lse else 0, dtype=torch.float32)
    stats = q.new_empty((*rows, 2) if options.train else 0, dtype=torch.float32)
    return q.new_empty(q.shape), lse, stats


@torch.library.custom_op(
    add_op_namespace_prefix("attention"),
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_REST}) -> (Tensor, Tensor, Tensor)",
)
def attention(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(arguments)


@torch.library.custom_op(
    add_op_namespace_prefix("appending_attention"),
    mutates_args=("k", "v"),
    schema=f"(Tensor q, Tensor(a!) k, Tensor(b!) v, {_REST}) -> (Tensor, Tensor, Tensor)",
)
def appending_attention(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(arguments)


@torch.library.custom_op(
    add_op_namespace_prefix("gradients"),
    mutates_args=(),
    schema=f"(Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, Tensor q, Tensor k, Tensor v, {_REST}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
def gradients(*arguments: Any) -> tuple[Tensor, ...]:
    *grads, delta = _autograd.backward(*_parts(arguments[4:]), Outcome(*arguments[:4]))
    return *grads, delta.clone(memory_format=torch.contiguous_format)


def attend(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Results:
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, extras.sinks))
    # `torch.jit.trace` checks that it gets the same graph without gradients.
    if tracked or (not torch.compiler.is_compiling() and jit_tracing()):
        options = options.for_training(extras)
    return (attention if extras.new_k is None else appending_attention)(q, k, v, *extras, *options)


def backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> tuple[Tensor, ...]:
    return gradients(*outcome, q, k, v, *extras, *options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    q, k, v, extras, options = _parts(inputs)
    # The graph may have been traced without gradients. Its cache may then have no backward pass, and it kept no stats.
    with torch.enable_grad():
        _dispatch.checked(q, k, v, extras, options)
    if not options.train:
        with torch.no_grad():
            _, lse, stats = attention(q, k, v, *extras, *options.for_training(extras))
        output = output[0], lse, stats
    _autograd.save(ctx, inputs[:TENSORS], options, output)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    grads = _autograd.differentiate(ctx, d_out, d_lse if ctx.options.return_lse else None, backward)
    return *grads, *[None] * len(Options._fields)


attention.register_fake(_shapes)
attention.register_autograd(_differentiate, setup_context=_save)
appending_attention.register_fake(_shapes)
gradients.register_autograd(_autograd.refuse_second_order)


@gradients.register_fake
def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    stats = arguments[1]
    return *(x.new_empty(x.shape) for x in arguments[4:7]), stats.new_empty(stats.shape[:-1])


@torch.library.custom_op(add_op_namespace_prefix("merge_states"), mutates_args=())
def merge_states(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return _dispatch.merge(outputs, lses)


@merge_states.register_fake
def _merged_shapes(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outputs[0].new_empty(outputs[0].shape), lses[0].new_empty(lses[0].shape)
