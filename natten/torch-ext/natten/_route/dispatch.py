"""Where every fused function enters: a call goes to an operator, through autograd or a transform, or to its launch."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from .._call.arguments import PUBLIC_NAMES, Inputs, Results, Spec
from .._common import prepared
from .._common.torch_state import (
    SURELY_MEMORY,
    autocast,
    count_dispatch_modes,
    in_forward_mode,
    is_autocasting,
    is_freed,
    is_transforming,
    make_guard,
    needs_gradients,
    needs_operator,
    operator_trains,
    refuse_freed,
)
from . import calls, transforms
from .autograd import Attend

# For each request. Every guard costs a call with other tensors about 0.2 microseconds.
MAX_GUARDS = 8

# Takes the inputs and a public function's settings. It checks them all, and returns their `Spec`.
Check = Callable[..., Spec]


def attend(check: Check, inputs: tuple[Any, ...], settings: tuple[Any, ...], want_lse: bool) -> Any:
    """Return a call's `Results`. Only inference on aligned q, k and v alone has guards.

    `inputs` may be a plain tuple of the fields of `Inputs`, since making the record slows a small eager call.
    """
    if is_compiling():
        return _while_compiling(check, Inputs(*inputs), settings)
    if in_forward_mode() and (is_transforming() or any(map(_has_tangent, inputs))):
        return _transformed(check, Inputs(*inputs), settings)
    if is_autocasting():
        inputs = autocast_inputs(Inputs(*inputs))
    # The settings cannot be the key themselves: lists have no hash, and True == 1 == 1.0, but only one is a stride.
    try:
        request: tuple[Any, ...] = check, marshal.dumps(settings, 2), not want_lse
    except ValueError:  # One of them is a `torch.Size`, say.
        request = check, repr([list(x) if isinstance(x, Sequence) else x for x in settings]), not want_lse
    q, k, v, extra_k, extra_v, rpb, padding, cu_seqlens_q, _, extra_padding, grid_sizes = inputs
    only_qkv = extra_k is extra_v is rpb is padding is cu_seqlens_q is extra_padding is grid_sizes is None
    if only_qkv and not count_dispatch_modes():
        for matches, run, shortcut in prepared.known.get(request, ()):
            if matches(q, k, v):
                q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
                stored = q_at > SURELY_MEMORY and k_at > SURELY_MEMORY and v_at > SURELY_MEMORY
                if (stored or not any(map(is_freed, inputs))) and not (q_at | k_at | v_at) & 15:
                    return shortcut(q_at, k_at, v_at) if shortcut else run(Inputs._make(inputs))
    return _attend_in_general(request, check, Inputs._make(inputs), settings, want_lse)


def _attend_in_general(
    request: tuple[Any, ...],
    check: Check,
    inputs: Inputs,
    settings: tuple[Any, ...],
    want_lse: bool,
) -> Results:
    given = [x for x in inputs if x is not None]
    if is_transforming():
        return _transformed(check, inputs, settings)
    if needs_operator(given):
        return _through_operator(check, inputs, settings)
    refuse_freed(zip(PUBLIC_NAMES, inputs))
    train = needs_gradients(given)
    signature = request, train, *calls.placement(inputs)
    found = prepared.known.get(signature)
    if found is None:
        spec = check(inputs, *settings)
        run = calls.backend(inputs.q).prepare_forward(spec, inputs, want_lse, train)
        found = prepared.remember(signature, (spec, run))
    spec, run = found
    if train:
        out, lse = Attend.apply(spec, run, *inputs)
        return out, lse, None
    results = run(inputs)
    guardable = len(given) == 3 and not any(x.requires_grad or x.data_ptr() & 15 for x in given)
    if guardable and prepared.wants_guard(request, run, MAX_GUARDS) and (matches := make_guard(given)):
        shortcut = calls.shortcut(spec, inputs, want_lse)
        prepared.add_guard(request, (matches, run, shortcut), MAX_GUARDS)
    return results


def autocast_inputs(inputs: Inputs) -> Inputs:
    """Cast the inputs as autocast asks. The bias keeps its dtype, since it is added to scores in fp32."""
    return inputs._replace(
        q=autocast(inputs.q),
        k=autocast(inputs.k),
        v=autocast(inputs.v),
        extra_k=autocast(inputs.extra_k),
        extra_v=autocast(inputs.extra_v),
    )


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and unpack_dual(x).tangent is not None


def _transformed(check: Check, inputs: Inputs, settings: tuple[Any, ...]) -> Results:
    inputs = autocast_inputs(inputs)
    return transforms.attend(check(inputs, *settings), inputs)


def _while_compiling(check: Check, inputs: Inputs, settings: tuple[Any, ...]) -> Results:
    if not (is_transforming() or in_forward_mode()):
        return _through_operator(check, inputs, settings)
    from . import compiled  # This needs a build.

    inputs = autocast_inputs(inputs)
    return compiled.attend(check(inputs, *settings), inputs)


def _through_operator(check: Check, inputs: Inputs, settings: tuple[Any, ...]) -> Results:
    inputs = autocast_inputs(inputs)
    spec = check(inputs, *settings)
    from . import operators  # This needs a build.

    return operators.attend(inputs, spec, operator_trains(inputs))
