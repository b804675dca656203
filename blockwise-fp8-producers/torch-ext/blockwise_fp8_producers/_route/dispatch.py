"""Where the public linear functions enter. A call like a recent one goes straight to its launch."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled
from torch.compiler import is_dynamo_compiling

from .._common import prepared
from .._common.torch_state import SURELY_MEMORY, count_dispatch_modes, in_forward_mode, is_freed, make_guard
from .._direct import all_plain
from .calls import Function, prepared_call

MAX_GUARDS = 4  # For each request.

_address = Tensor.data_ptr


def call(function: Function, tensors: tuple[Any, ...], *options: Any) -> Tensor:
    # Other tracers, and subclasses, fail the guards.
    if is_dynamo_compiling() or count_dispatch_modes() or _is_torch_function_mode_enabled() or in_forward_mode():
        return _call_in_general(function, tensors, options, request=None)
    given = tensors if tensors[-1] is not None else tensors[:-1]
    try:
        # A model's layers and batches differ in these shapes, so few calls share a request.
        request = function, options, len(given), tensors[0].shape, tensors[2].shape
        guards = prepared.known.get(request, ())
    except (AttributeError, RuntimeError, TypeError):  # The checks will name the argument.
        return _call_in_general(function, tensors, options, request=None)
    for matches, requires_grad, run in guards:
        if matches(*given) and not (requires_grad and is_grad_enabled()):  # noqa: SIM102
            if min(map(_address, given)) > SURELY_MEMORY or not any(map(is_freed, given)):
                return run(*tensors)
    return _call_in_general(function, tensors, options, request)


def _call_in_general(function: Function, tensors: tuple[Any, ...], options: tuple[Any, ...], request: Any) -> Tensor:
    """Check and run a call. If it is plain and has a `request`, leave a guard for the next one."""
    function.check(*tensors, *options)
    if not all_plain(tensors):
        return function.operator(*tensors, *options)
    run = prepared_call(function, tensors, options)
    given = [x for x in tensors if x is not None]
    if request is not None and prepared.wants_guard(request, run, MAX_GUARDS):
        sizes = [list(x.shape) for x in given]
        strides = [list(x.stride()) for x in given]
        if matches := make_guard(given, sizes, strides):
            prepared.add_guard(request, (matches, any(x.requires_grad for x in given), run), MAX_GUARDS)
    return run(*tensors)
