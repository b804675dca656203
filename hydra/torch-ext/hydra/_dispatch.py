"""From an eager call to the backend's prepared call.

Checking and planning take longer than a short decode, so both are done once per signature. The signature holds nothing
that changes as a cache grows.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from . import _cpu
from ._checks import MAX_TOKENS, Options, check_attention, check_plain

MAX_SIGNATURES = 4096

_calls: dict[object, Callable[..., tuple[Tensor, Tensor | None]]] = {}


def attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, scalars: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None]:
    try:
        batch, kv_heads, keys, head_dim = kv_shape = k.shape
        signature = (
            q.shape, batch, kv_heads, head_dim,
            q.dtype, k.dtype, v.dtype,
            q.device, k.device, v.device,
            type(q), type(k), type(v),
            lengths is None or (lengths.shape, lengths.dtype, lengths.device, type(lengths)),
            sinks is None or (sinks.shape, sinks.dtype, sinks.device, type(sinks)),
            scalars, *map(type, scalars),  # True == 1 == 1.0, but only one of them is a window
        )  # fmt: skip
        call = _calls.get(signature)
        if call is not None and not (
            v.shape != kv_shape
            or keys > MAX_TOKENS
            or q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (sinks is not None and sinks.requires_grad)
            or forward_ad._current_level >= 0
        ):
            return call(q, k, v, lengths, sinks, keys)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        _check(q, k, v, lengths, sinks, scalars)  # names the argument, if one is to blame
        raise

    options = _check(q, k, v, lengths, sinks, scalars)
    if call is None:
        if len(_calls) >= MAX_SIGNATURES:
            _calls.clear()
        call = _calls[signature] = backend(q).prepare(q, k, options)
    return call(q, k, v, lengths, sinks, keys)


def _check(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, scalars: tuple[Any, ...]
) -> Options:
    options = check_attention(q, k, v, lengths, sinks, *scalars)
    check_plain([("q", q), ("k", k), ("v", v), ("kv_lengths", lengths), ("sink_logits", sinks)])
    return options


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    check_plain([*(("outputs", output) for output in outputs), *(("lses", lse) for lse in lses)])
    return backend(outputs[0]).merge(outputs, lses)


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return _cpu
    from . import _launch  # imports Triton, which CPU-only installations lack

    return _launch
