"""From a public call to a backend.

Checking and planning take longer than a small window spends on the GPU, so an eager call does both once per signature.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _calls
from ._autograd import Attend, refuse_tangents
from ._problem import Inputs, Spec

_autocasting = torch._C._is_any_autocast_enabled
_transforming = torch._C._are_functorch_transforms_active


def attend(
    check: Callable[..., Spec], tensors: tuple[Any, ...], settings: tuple[Any, ...], want_lse: bool
) -> tuple[Tensor, Any]:
    """`tensors` are the fields of `Inputs`, and `check` takes those and the settings. An unwanted lse may be None."""
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    if recorded():
        return _through_operator(check, tensors, settings)
    if _transforming():
        raise NotImplementedError("natten does not support torch.func transforms: use torch.autograd, and a batch dim")
    if _autocasting():
        tensors = tuple(map(_autocast, tensors))
    try:
        train = False
        if torch.is_grad_enabled():
            for x in tensors:
                if x is not None and x.requires_grad:
                    train = want_lse = True
        typed = [x if x is None or type(x) is int else _with_types(x) for x in settings]
        signature: object = check, bool(want_lse), *typed, *_calls.placement(tensors)
        found = _calls.known.get(signature)
    except (AttributeError, TypeError, RuntimeError):
        signature = found = None  # The check names the argument, if one is to blame.
    if found is None:
        inputs = Inputs(*tensors)
        spec = check(inputs, *settings)
        if not all(x is None or plain(x) for x in inputs):
            return _through_operator(check, tensors, settings)
        found = spec, _calls.backend(inputs.q).prepare_forward(spec, inputs, want_lse)
        if signature is not None:
            _calls.remember(signature, found)
    return Attend.apply(*found, *tensors) if train else found[1](tensors)


def recorded() -> bool:
    """Whether something is watching torch's operators, and would miss a kernel that is launched outside one."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def plain(x: Tensor) -> bool:
    """Whether it has memory of its own to launch on, unlike a meta tensor or a subclass that intercepts operators."""
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not x.is_meta


def _with_types(setting: Any) -> tuple[object, ...]:
    """True == 1 == 1.0, but only one of them is a stride."""
    kind = type(setting)
    if kind is bool:
        return kind, setting
    return (*setting, *map(type, setting)) if isinstance(setting, (tuple, list)) else (kind, setting)


def _autocast(x: Any) -> Any:
    """As torch treats its own attention."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not torch.float64 and (x.is_cuda or x.is_cpu):
        device = x.device.type
        return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    return x


def _through_operator(
    check: Callable[..., Spec], tensors: tuple[Any, ...], settings: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    from . import _library

    inputs = Inputs(*[_autocast(x) for x in tensors])
    return _library.attend(inputs, check(inputs, *settings))
