"""From a public call to a backend.

Checking and planning take longer than a small window spends on the GPU, so an eager call does both once per signature.
Even building a signature is slow, so inference on aligned q, k and v alone first tries the guards of recent calls.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _calls
from ._autograd import RPB, Attend, refuse_tangents
from ._calls import SURELY_MEMORY, plain, recorded
from ._problem import PUBLIC_NAMES, Inputs, Results, Spec

MAX_GUARDS = 8  # for one set of settings; each costs a call with other tensors about 0.2 µs
# A guard takes longer to make than a signature, so once they are full only one miss in this many makes another.
MISSES_PER_GUARD = 61

_autocasting = torch._C._is_any_autocast_enabled
_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
# Compares tensors' metadata, and the thread's dispatch state, with those that it was made from, in a single C call.
# It overlooks dispatch modes.
_Guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_misses = count()


def attend(check: Callable[..., Spec], tensors: tuple[Any, ...], settings: tuple[Any, ...], want_lse: bool) -> Any:
    """The output and the lse come first. `tensors` are the fields of `Inputs`; `check` takes those and the settings."""
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    if _compiling():
        return _through_operator(check, tensors, settings)
    if _autocasting():
        tensors = autocast_inputs(tensors)
    q, k, v, extra_k, extra_v, rpb, padding, q_offsets, _ = tensors
    # Not the settings themselves: lists have no hash, and True == 1 == 1.0, but only one of them is a stride.
    try:
        request: tuple[Any, ...] = check, marshal.dumps(settings, 2), not want_lse
    except ValueError:  # a `torch.Size`, say
        request = check, repr([list(x) if isinstance(x, Sequence) else x for x in settings]), not want_lse
    if extra_k is extra_v is rpb is padding is q_offsets is None and not _dispatch_modes():
        for matches, run, shortcut in _calls.known.get(request, ()):
            if matches(q, k, v):
                q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
                stored = q_at > SURELY_MEMORY and k_at > SURELY_MEMORY and v_at > SURELY_MEMORY
                if (stored or all(x.untyped_storage().nbytes() for x in tensors[:3])) and not (q_at | k_at | v_at) & 15:
                    return shortcut(q_at, k_at, v_at) if shortcut else run(tensors)
    return _attend_in_general(request, Inputs(*tensors), settings, want_lse)


def _attend_in_general(request: tuple[Any, ...], inputs: Inputs, settings: tuple[Any, ...], want_lse: bool) -> Any:
    check, given = request[0], [x for x in inputs if x is not None]
    refuse_transforms()
    if recorded() or not all(map(plain, given)):
        return _through_operator(check, inputs, settings)
    _calls.refuse_freed(PUBLIC_NAMES, inputs)
    tracked = any(x.requires_grad for x in given)
    train = tracked and torch.is_grad_enabled()
    signature = request, train, *_calls.placement(inputs)
    found = _calls.known.get(signature)
    if found is None:
        spec = check(inputs, *settings)
        run = _calls.backend(inputs.q).prepare_forward(spec, inputs, want_lse, train)
        found = _calls.remember(signature, (spec, run))
    if train:
        return Attend.apply(*found, *inputs)
    run = found[1]
    results = run(inputs)
    guards = _calls.known.get(request, ())
    if len(guards) == MAX_GUARDS and next(_misses) % MISSES_PER_GUARD:
        return results
    distinct = len(given) == 3 == len(set(map(id, given)))  # A guard never matches one tensor twice.
    if _Guard and distinct and not tracked and not any(x.data_ptr() & 15 for x in given):
        guard = _Guard(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        entry = guard.check, run, run.shortcut() if hasattr(run, "shortcut") else None
        _calls.remember(request, (entry, *guards[: MAX_GUARDS - 1]))
    return results


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("natten does not support torch.func transforms: use torch.autograd, and a batch dim")


def autocast_inputs(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """The bias keeps its dtype, since it is added to scores in fp32."""
    return *[autocast(x) for x in tensors[:RPB]], *tensors[RPB:]


def autocast(x: Any) -> Any:
    """As torch treats its own attention."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not torch.float64 and (x.is_cuda or x.is_cpu):
        device = x.device.type
        return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    return x


def _through_operator(check: Callable[..., Spec], tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> Results:
    inputs = Inputs(*autocast_inputs(tensors))
    spec = check(inputs, *settings)
    from . import _library  # needs a build

    return _library.attend(inputs, spec)
