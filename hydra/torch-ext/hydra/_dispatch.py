"""From an eager call to the backend's prepared call.

Checking and planning take longer than a short decode, so both are done once per signature. Even building a signature is
slow, so a call first tries the guards of recent ones. Neither holds anything that changes as a cache grows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _len_torch_function_stack, _TorchDispatchModeKey
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _cpu
from ._checks import MAX_TOKENS, Options, check_attention, check_plain

MAX_SIGNATURES = 4096
MAX_GUARDS = 4  # for one request
# A guard takes longer to make than several signatures, so once they are full only one miss in this many makes another.
MISSES_PER_GUARD = 61

# By signature, a prepared call. By request, which is all but the tensors, recent guards with their calls.
_calls: dict[object, Any] = {}
# Compares tensors' metadata, and the thread's dispatch state, with those that it was made from, in a single C call.
_Guard: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_misses = count()
_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is dropping `torch.jit.trace`.


def traced() -> bool:
    """Whether a graph is being recorded, which would miss a kernel that is launched outside an operator."""
    if is_compiling() or _jit_tracing():
        return True
    # `make_fx` always has a function mode too, which is far quicker to rule out.
    return _len_torch_function_stack() > 0 and (
        torch._C._get_dispatch_mode(_TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, scalars: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None]:
    causal, window, pinned, scale, softcap, return_lse = scalars
    request = (
        scalars, lengths is None, sinks is None,
        # True == 1 == 1.0, but only one of them is a window.
        type(causal), type(window), type(pinned), type(scale), type(softcap), type(return_lse),
    )  # fmt: skip
    tensors: tuple[Tensor, ...] = (q, k, v) if lengths is None else (q, k, v, lengths)
    if sinks is not None:
        tensors += (sinks,)
    try:
        guards = _calls.get(request, ())
    except TypeError:  # an argument without a hash, which the checks will name
        guards = ()
    for matches, tracked, call in guards:
        if matches(*tensors) and not (tracked and torch.is_grad_enabled()):
            keys = k.shape[2]
            if v.shape[2] == keys <= MAX_TOKENS and forward_ad._current_level < 0:
                return call(q, k, v, lengths, sinks, keys)

    results, call = _by_signature(q, k, v, lengths, sinks, request)
    if _Guard and k is not v and (len(guards) < MAX_GUARDS or next(_misses) % MISSES_PER_GUARD == 0):
        distinct = len(set(map(id, tensors))) == len(tensors)  # A guard never matches one tensor twice.
        if distinct and not any(x.is_neg() for x in tensors):
            entry = _guard(tensors), any(x.requires_grad for x in tensors), call
            _remember(request, (entry, *guards[: MAX_GUARDS - 1]))
    return results


def _by_signature(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, request: tuple[Any, ...]
) -> tuple[tuple[Tensor, Tensor | None], Callable[..., Any]]:
    """The results, and the prepared call that gave them."""
    try:
        batch, kv_heads, keys, head_dim = kv_shape = k.shape
        signature = (
            request, q.shape, batch, kv_heads, head_dim,
            q.dtype, k.dtype, v.dtype,
            q.device, k.device, v.device,
            type(q), type(k), type(v),
            lengths is None or (lengths.shape, lengths.dtype, lengths.device, type(lengths)),
            sinks is None or (sinks.shape, sinks.dtype, sinks.device, type(sinks)),
        )  # fmt: skip
        # A negated view's memory holds the opposite of its values.
        tensors: Sequence[Tensor | None] = q, k, v, lengths, sinks
        for x in tensors:
            if x is not None and x.is_neg():
                tensors = [None if each is None else each.resolve_neg() for each in tensors]
        call = _calls.get(signature)
        tracked = q.requires_grad or k.requires_grad or v.requires_grad or (sinks is not None and sinks.requires_grad)
        if call and not (tracked or v.shape != kv_shape or keys > MAX_TOKENS or forward_ad._current_level >= 0):
            return call(*tensors, keys), call
    except (AttributeError, TypeError, ValueError, RuntimeError):
        _check(q, k, v, lengths, sinks, request[0])  # names the argument, if one is to blame
        raise

    options = _check(q, k, v, lengths, sinks, request[0])
    call = call or _remember(signature, backend(q).prepare(q, k, options))
    return call(*tensors, keys), call


def _guard(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    """Matches any strides, and any number of keys."""
    sizes: list[list[int | None]] = [list(x.shape) for x in tensors]
    sizes[1][2] = sizes[2][2] = None
    return _Guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=[[None] * x.dim() for x in tensors]).check


def _remember(key: object, value: Any) -> Any:
    if len(_calls) >= MAX_SIGNATURES:
        _calls.clear()
    _calls[key] = value
    return value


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
