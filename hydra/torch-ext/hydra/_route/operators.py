"""Opaque operators for tracers. Eager calls bypass them, since a custom op costs more than a short decode.

An operator's arguments cannot nest, so they are q, k, v and the fields of the records, one by one. The schemas follow
from the records. An lse, stats or a mask's gradient that the options do not ask for are empty tensors, and so is an
output that goes into the caller's buffer.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .._call.arguments import Extras, Gradients, Options, Outcome, Results, lse_shape, output_shape
from .._call.checks import lacks_backward, output_dtype
from .._call.overlap import refuse_self_overlap, refuse_traced_overlap
from .._common.torch_state import operator_trains, refuse_second_order, register_flops
from .._ops import add_op_namespace_prefix
from . import calls, flops
from .gradients import differentiate, refuse_backward, save

_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}
_EXTRAS = ", ".join(f"Tensor? {name}" for name in Extras._fields)
_WRITTEN_EXTRAS = ", ".join(f"Tensor{'(a!)' * (name == 'out')}? {name}" for name in Extras._fields)
_OPTIONS = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(Options).items())
_GRADIENTS = ", ".join(["Tensor"] * len(Gradients._fields))
_OUTCOME = "Tensor result, Tensor stats, Tensor grad_out, Tensor? grad_lse"


def attend(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Results:
    _teach_counters()
    if operator_trains((q, k, v, extras.sink_logits, extras.attn_mask)) and not lacks_backward(k, extras):
        options = options.for_training(extras)
    if extras.out is None:
        operator = attention if extras.new_k is None else appending_attention
        out, lse, stats = operator(q, k, v, *extras, *options)
    else:
        out = extras.out
        _, lse, stats = attention_into(q, k, v, *extras, *options)
    return out, lse if options.return_lse else None, stats if options.train else None


def backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Gradients:
    _teach_counters()
    grads = Gradients(*gradients(*outcome, q, k, v, *extras, *options))
    return grads if options.differentiate_mask else grads._replace(attn_mask=None)


def _take(record: Any, arguments: Iterator[Any]) -> Any:
    return record._make(islice(arguments, len(record._fields)))


def _read_call(arguments: Iterator[Any]) -> tuple[Tensor, Tensor, Tensor, Extras, Options]:
    q, k, v = islice(arguments, 3)
    return q, k, v, _take(Extras, arguments), _take(Options, arguments)


def _attention(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, extras, options = _read_call(iter(arguments))
    with torch.no_grad():
        out, *optional = calls.forward(q, k, v, extras, options)
    if extras.out is not None:
        out = out.new_empty(0)
    return out, *(q.new_empty(0, dtype=torch.float32) if x is None else x for x in optional)


def _attention_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    q, _, v, extras, options = _read_call(iter(arguments))
    rows = lse_shape(q, options)
    lse = q.new_empty(rows if options.return_lse else 0, dtype=torch.float32)
    stats = q.new_empty((*rows, 2) if options.train else 0, dtype=torch.float32)
    return q.new_empty(output_shape(q, v) if extras.out is None else 0, dtype=output_dtype(q)), lse, stats


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    q, k, v, extras, options = _read_call(iter(inputs))
    # The graph may have been traced without gradients. Its cache may then have no backward pass, and it kept no stats.
    with torch.enable_grad():
        calls.checked(q, k, v, extras, options)
    out, lse, stats = output
    if lacks_backward(k, extras):
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]
    elif not options.train:
        with torch.no_grad():
            _, lse, stats = attention(q, k, v, *extras, *options.for_training(extras))
    save(ctx, q, k, v, extras, options, (out, lse, stats))


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if ctx.lacking:
        grad = grad_lse if grad_out is None else grad_out
        return tuple(None if x is None else missing_gradient(grad, *x, ctx.lacking) for x in ctx.layouts)
    grads = differentiate(ctx, grad_out, grad_lse if ctx.options.return_lse else None, backward)
    return *grads, *[None] * len(Options._fields)


attention = torch.library.custom_op(
    add_op_namespace_prefix("attention"),
    _attention,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_EXTRAS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(_attention_shapes)
attention.register_autograd(_differentiate, setup_context=_save)

appending_attention = torch.library.custom_op(
    add_op_namespace_prefix("appending_attention"),
    _attention,
    mutates_args=("k", "v"),
    schema=f"(Tensor q, Tensor(a!) k, Tensor(b!) v, {_EXTRAS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
appending_attention.register_fake(_attention_shapes)

attention_into = torch.library.custom_op(
    add_op_namespace_prefix("attention_into"),
    _attention,
    mutates_args=("out",),
    schema=f"(Tensor q, Tensor k, Tensor v, {_WRITTEN_EXTRAS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
attention_into.register_fake(_attention_shapes)


@torch.library.custom_op(add_op_namespace_prefix("check_apart"), mutates_args=())
def check_apart(out: Tensor, inputs: list[Tensor], names: str) -> None:
    """Check the caller's own tensors each time a graph runs. It may attend on copies, where no overlap would show."""
    refuse_self_overlap(out)
    refuse_traced_overlap(out, names.split(), inputs)


@check_apart.register_fake
def _check_traced(out: Tensor, inputs: list[Tensor], names: str) -> None:
    refuse_traced_overlap(out, names.split(), inputs)


# The operator has no result, so the compiler would drop it without this mark.
torch.fx.node.has_side_effect(attrgetter(add_op_namespace_prefix("check_apart.default").replace("::", "."))(torch.ops))


@torch.library.custom_op(add_op_namespace_prefix("missing_gradient"), mutates_args=())
def missing_gradient(grad: Tensor, shape: list[int], dtype: torch.dtype, lacking: str) -> Tensor:
    """Raise only when a backward pass runs. `torch.compile` traces one even for a caller who never runs it."""
    refuse_backward(lacking)


@missing_gradient.register_fake
def _missing_shape(grad: Tensor, shape: list[int], dtype: torch.dtype, lacking: str) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


@torch.library.custom_op(
    add_op_namespace_prefix("gradients"),
    mutates_args=(),
    schema=f"({_OUTCOME}, Tensor q, Tensor k, Tensor v, {_EXTRAS}, {_OPTIONS}) -> ({_GRADIENTS})",
)
def gradients(*arguments: Any) -> tuple[Tensor, ...]:
    remaining = iter(arguments)
    outcome = _take(Outcome, remaining)
    grads = calls.backward(*_read_call(remaining), outcome)
    grad_mask = grads.q.new_empty(0) if grads.attn_mask is None else grads.attn_mask
    return grads.q, grads.k, grads.v, grads.delta.clone(memory_format=torch.contiguous_format), grad_mask


@gradients.register_fake
def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    remaining = iter(arguments)
    stats = _take(Outcome, remaining).stats
    q, k, v, extras, options = _read_call(remaining)
    mask = extras.attn_mask
    grad_mask = mask.new_empty(mask.shape) if mask is not None and options.differentiate_mask else q.new_empty(0)
    return *(x.new_empty(x.shape) for x in (q, k, v)), stats.new_empty(stats.shape[:-1]), grad_mask


gradients.register_autograd(refuse_second_order)


@torch.library.custom_op(add_op_namespace_prefix("merge_states"), mutates_args=())
def merge_states(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return calls.merge(outputs, lses)


@merge_states.register_fake
def _merged_shapes(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outputs[0].new_empty(outputs[0].shape), lses[0].new_empty(lses[0].shape)


def _forward_flops(*arguments: Any, out_val: object) -> int:
    return flops.forward(*_read_call(iter(arguments)))


def _backward_flops(*arguments: Any, out_val: object) -> int:
    return flops.backward(*_read_call(iter(arguments[len(Outcome._fields) :])))


_FORMULAS = {
    add_op_namespace_prefix("attention"): _forward_flops,
    add_op_namespace_prefix("appending_attention"): _forward_flops,
    add_op_namespace_prefix("attention_into"): _forward_flops,
    add_op_namespace_prefix("gradients"): _backward_flops,
}
register_flops(_FORMULAS)


def _teach_counters() -> None:
    """Reach a counter of FLOPs that was made before this module was imported, and entered after."""
    if not torch.compiler.is_compiling():
        register_flops(_FORMULAS)
