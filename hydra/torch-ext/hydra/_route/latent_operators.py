"""The calls on a latent cache as opaque operators, for tracers. A result that is not asked for is an empty tensor."""

from __future__ import annotations

from typing import Any, get_type_hints

import torch
from torch import Tensor

from .._call.latent import LatentOptions, LatentResults, LatentTensors, lse_shape, output_shape
from .._call.latent_checks import check_write
from .._common.torch_state import register_flops
from .._ops import add_op_namespace_prefix
from . import flops, latent_calls, sparse_gradients
from .operators import _SCHEMA_TYPES, missing_gradient

_TENSORS = ", ".join(f"Tensor? {name}" for name in LatentTensors._fields)
_OPTIONS = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(LatentOptions).items())


def attend(tensors: LatentTensors, options: LatentOptions) -> LatentResults:
    if not torch.compiler.is_compiling():  # A counter of FLOPs may be older than this module.
        register_flops({add_op_namespace_prefix("latent_attention"): _flops})
    out, lse, max_logits = latent_attention(*tensors, *options)
    return out, lse if options.return_lse else None, max_logits if options.return_max_logits else None


def _read_call(arguments: tuple[Any, ...]) -> tuple[LatentTensors, LatentOptions]:
    count = len(LatentTensors._fields)
    return LatentTensors._make(arguments[:count]), LatentOptions._make(arguments[count:])


@torch.library.custom_op(
    add_op_namespace_prefix("latent_attention"),
    mutates_args=(),
    schema=f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def latent_attention(*arguments: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        out, *optional = latent_calls.forward(*_read_call(arguments))
    return out, *(out.new_empty(0, dtype=torch.float32) if x is None else x for x in optional)


@latent_attention.register_fake
def _shapes(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _read_call(arguments)
    q = tensors.q
    rows = lse_shape(tensors)
    lse = q.new_empty(rows if options.return_lse else 0, dtype=torch.float32)
    max_logits = q.new_empty(rows if options.return_max_logits else 0, dtype=torch.float32)
    return q.new_empty(output_shape(tensors, options)), lse, max_logits


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    tensors, options = _read_call(inputs)
    ctx.trainable = options.trainable
    if options.trainable:
        assert tensors.indices is not None
        scale = options.softmax_scale
        sparse_gradients.save(ctx, tensors.q, tensors.cache, tensors.indices, tensors.sink_logits, scale, *output[:2])
    else:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]


def _differentiate(ctx: Any, grad_out: Any, grad_lse: Any, _: Any) -> tuple[Tensor | None, ...]:
    if not ctx.trainable:
        lacking = latent_calls.FORWARD_ONLY
        return tuple(None if x is None else missing_gradient(grad_out, *x, lacking) for x in ctx.layouts)
    q, kv, _, sink_logits = sparse_gradients.differentiate(ctx, grad_out, grad_lse)
    assert q is not None and kv is not None
    return *LatentTensors(q=q, cache=kv, sink_logits=sink_logits), *[None] * len(LatentOptions._fields)


def _flops(*arguments: Any, out_val: object) -> int:
    return flops.latent(*_read_call(arguments))


latent_attention.register_autograd(_differentiate, setup_context=_save)
register_flops({add_op_namespace_prefix("latent_attention"): _flops})


@torch.library.custom_op(add_op_namespace_prefix("write_latent_cache"), mutates_args=("cache",))
def write_latent_cache(cache: Tensor, rows: Tensor, slots: Tensor, whole_pages: bool) -> None:
    check_write(cache, rows.detach(), slots, whole_pages)  # An exported program takes any strides.
    latent_calls.write(cache, rows, slots)
