"""The Python module of direct.cpp, which takes the calls that need nothing from torch's dispatcher but a backend."""

from __future__ import annotations

from importlib import import_module
from itertools import count
from typing import Any, Callable

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack

from ._common.torch_state import count_dispatch_modes, is_jit_tracing, make_guard
from ._library import NAMESPACE

MAX_TENSORS = 6  # in a call, as plain.h knows too
MAX_GUARDS = 8  # in a slot
# A guard takes microseconds to make, so once a slot is full only one miss in this many makes another.
MISSES_PER_GUARD = 61

# A guard compares tensors' dispatch keys and `requires_grad`, and the thread's dispatch state, with those that it was
# made from. That takes half as long as asking each tensor. A slot is for one number of tensors, in one grad mode.
_guards: list[tuple[Callable[..., bool], ...]] = [()] * (2 * MAX_TENSORS + 2)
_misses = count()

library = import_module(f".{NAMESPACE}", __package__)
shortcut = library.shortcut


def all_plain(values: tuple[Any, ...]) -> bool:
    """Whether no tracer, mode, subclass or gradient is involved, and each tensor's own memory holds its values."""
    return not is_dynamo_compiling() and (library.all_plain(values) or past_default_device(values))


def past_default_device(values: tuple[Any, ...]) -> bool:
    """Whether the call is plain but for a default device, which is a mode that has no interest in it."""
    if is_dynamo_compiling() or not _is_torch_function_mode_enabled():
        return False
    if any(type(mode).__name__ != "DeviceContext" for mode in _get_current_function_mode_stack()):
        return False
    with torch._C.DisableTorchFunction():
        return library.all_plain(values)


def _examine(slot: int, tensors: tuple[Tensor, ...]) -> bool:
    """Decides `PlainTensors::pass` where no guard matches, and makes a guard for tensors that pass."""
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if tracked or is_jit_tracing() or any(x.is_neg() or x.is_conj() for x in tensors):
        return False
    known = _guards[slot]
    if tensors and (len(known) < MAX_GUARDS or next(_misses) % MISSES_PER_GUARD == 0):
        any_size = [[None] * x.dim() for x in tensors]
        if guard := make_guard(tensors, sizes=any_size, strides=any_size):
            _guards[slot] = (guard, *known[: MAX_GUARDS - 1])
    return True


library.enable(
    getattr(Tensor, "__dlpack_c_exchange_api__", None),
    Tensor,
    torch.nn.Parameter,
    vars(forward_ad),
    count_dispatch_modes,
    _is_torch_function_mode_enabled,
    torch._C._increment_version,
    _guards,
    _examine,
)
