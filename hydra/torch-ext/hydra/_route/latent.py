"""Where the calls on a latent cache enter: each goes to an operator, through autograd, or straight to its launch."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.checks import Names, check_out
from .._call.latent import LatentOptions, LatentResults, LatentTensors, output_shape
from .._call.latent_checks import check_placement, check_rows, check_sequences, check_write, named_tensors
from .._call.scalars import count, flag, positive
from .._common.torch_state import (
    count_dispatch_modes,
    has_memory,
    needs_gradients,
    needs_operator,
    refuse_transforms,
)
from . import latent_calls, sparse_gradients
from .copies import check_memory
from .gradients import refuse_backward
from .latent_calls import FORWARD_ONLY, Parser, Prepared


def attend(parse: Parser, tensors: LatentTensors, scalars: tuple[Any, ...], out: Tensor | None = None) -> Any:
    """Return a call's `LatentResults`. If it must be checked, `parse` gets the tensors and then the scalars."""
    given = [x for x in (*tensors, out) if x is not None]
    if _is_opaque(given):
        options, names = parse(tensors, *scalars)
        _check_out(out, tensors, options, names)
        from . import latent_operators  # This needs a build.

        return _copied(latent_operators.attend(tensors, options), out)
    trains = needs_gradients(given)
    if trains or (out is not None and out.is_neg()):
        call = latent_calls.prepared_forward(parse, tensors, scalars, None)
        _check_out(out, tensors, call.options, call.names)
        return _copied(_with_gradients(call, tensors) if trains else call.run(tensors, None), out)
    return latent_calls.prepared_forward(parse, tensors, scalars, out).run(tensors, out)


def attend_unpaged(
    q: Tensor,
    cache: Tensor,
    *,
    value_dim: int,
    scale: float,
    q_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    causal: bool = True,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """Attend from q `[batch, queries, heads, dim]` to a cache `[batch, keys, dim]`. Any strides will do.

    With `q_rope` and `cache_rope`, the first two hold only the `value_dim` latent dims. A row's keys are those from
    `cache_leftpad` up to `kv_lengths`, which counts the padding, and its queries are the last positions.
    """
    tensors = LatentTensors(
        q=q,
        cache=cache.unsqueeze(2),
        q_rope=q_rope,
        cache_rope=None if cache_rope is None else cache_rope.unsqueeze(2),
        kv_lengths=kv_lengths,
        cache_leftpad=cache_leftpad,
        sink_logits=sink_logits,
    )
    out: Tensor = attend(_parse_unpaged, tensors, (value_dim, scale, causal))[0]
    return out


def _parse_unpaged(tensors: LatentTensors, value_dim: Any, scale: Any, causal: Any) -> tuple[LatentOptions, Names]:
    check_placement(named_tensors(tensors, {}))
    check_sequences(tensors, {})
    check_rows(tensors, count("value_dim", value_dim, 1), {})
    return LatentOptions(positive("scale", scale, 1.0), value_dim, causal=flag("causal", causal)), {}


def write(cache: Tensor, rows: Tensor, slots: Tensor, whole_pages: bool) -> None:
    opaque = _is_opaque([cache, rows, slots])
    check_write(cache, rows, slots, flag("whole_pages", whole_pages))
    if opaque:
        from . import latent_operators  # This needs a build.

        latent_operators.write_latent_cache(cache, rows, slots, whole_pages)
    else:
        latent_calls.write(cache, rows, slots)


def _is_opaque(given: list[Any]) -> bool:
    """Return whether the call must go through an operator."""
    if is_dynamo_compiling() or count_dispatch_modes():
        return True
    refuse_transforms()
    return needs_operator(given, usable=has_memory)


def _check_out(out: Tensor | None, tensors: LatentTensors, options: LatentOptions, names: Names) -> None:
    if out is not None:
        inputs = named_tensors(tensors, names)
        check_out(out, tensors.q.dtype, output_shape(tensors, options), tensors.q.device, inputs)
        check_memory(out, inputs)


def _copied(results: LatentResults, out: Tensor | None) -> LatentResults:
    return results if out is None else (out.copy_(results[0]), results[1], results[2])


def _with_gradients(call: Prepared, tensors: LatentTensors) -> Any:
    if not call.options.trainable:
        return _ForwardOnly.apply(call, *tensors)

    def forward(q: Tensor, kv: Tensor, indices: Tensor, sink_logits: Tensor | None) -> Any:
        return call.run(LatentTensors(q=q, cache=kv, indices=indices, sink_logits=sink_logits), None)[:2]

    assert tensors.indices is not None
    scale = call.options.softmax_scale
    return *sparse_gradients.attend(
        forward, tensors.q, tensors.cache, tensors.indices, tensors.sink_logits, scale
    ), None


class _ForwardOnly(torch.autograd.Function):
    """Servers often run without `torch.no_grad()`, so only a backward pass raises."""

    @staticmethod
    def forward(ctx: Any, call: Prepared, *tensors: Any) -> LatentResults:
        return call.run(LatentTensors._make(tensors), None)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_backward(FORWARD_ONLY)
