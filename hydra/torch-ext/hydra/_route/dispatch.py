"""Where every public function enters: a call goes to an operator, through autograd, or straight to its launch."""

from __future__ import annotations

from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _cpu
from .._call.arguments import NO_EXTRAS, Extras, Results
from .._call.checks import named_tensors
from .._call.dropout import seeded
from .._common import prepared
from .._common.torch_state import (
    SURELY_MEMORY,
    count_dispatch_modes,
    has_memory,
    in_forward_mode,
    is_freed,
    is_transforming,
    make_guard,
    needs_gradients,
    needs_operator,
    refuse_freed,
    refuse_transforms,
)
from . import calls
from .autograd import Attend
from .calls import Parser, Prepared
from .copies import attend_by_copies, check_apart, wants_padding

MAX_GUARDS = 4  # For each request.


def attend(parse: Parser, q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: tuple[Any, ...]) -> Any:
    """Return a call's `Results`. If it must be checked, `parse` gets the four first arguments and then the scalars."""
    # Other tracers have a dispatch mode or fail the guards, so this need not ask the slower `is_compiling`.
    if is_dynamo_compiling() or count_dispatch_modes():
        return _through_operator(parse, q, k, v, extras, scalars)
    tensors: tuple[Any, ...] = (q, k, v)
    given = None
    if extras is not NO_EXTRAS:
        given = bytes(map(is_not, extras, NO_EXTRAS))
        tensors = q, k, v, *compress(extras, given)
    request = parse, scalars, given, *map(type, scalars)  # True == 1 == 1.0, but only one of them is a window.
    try:
        guards = prepared.known.get(request, ())
    except TypeError:  # An argument has no hash, and the checks will name it.
        guards = ()
    for matches, requires_grad, (run, _, dim, limit) in guards:
        if matches(*tensors) and not (requires_grad and torch.is_grad_enabled()):
            size = k.shape[dim]
            if v.shape[dim] == size <= limit and not in_forward_mode():
                q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
                stored = q_at > SURELY_MEMORY and k_at > SURELY_MEMORY and v_at > SURELY_MEMORY
                if stored and given is not None:
                    stored = min(map(Tensor.data_ptr, tensors[3:]), default=q_at) > SURELY_MEMORY
                if stored or not any(map(is_freed, tensors)):
                    return run(q, k, v, extras, size, (q_at, k_at, v_at))

    results, call = _attend_in_general(parse, q, k, v, extras, scalars)
    if call and prepared.wants_guard(request, call, MAX_GUARDS) and (matches := _guard(tensors, call.growing_dim)):
        prepared.add_guard(request, (matches, any(x.requires_grad for x in tensors), call), MAX_GUARDS)
    return results


def _attend_in_general(
    parse: Parser,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    scalars: tuple[Any, ...],
) -> tuple[Results, Prepared | None]:
    """Return the results, and the prepared call if a guard may lead such tensors straight to it."""
    tensors = [x for x in (q, k, v, *extras) if x is not None]
    refuse_transforms()
    if needs_operator(tensors, usable=has_memory):
        return _through_operator(parse, q, k, v, extras, scalars), None
    negated = any(x.is_neg() for x in tensors)
    if negated or in_forward_mode() or any(map(is_freed, tensors)):  # No signature tells these apart.
        _, names = parse(q, k, v, extras, *scalars)
        refuse_freed(named_tensors(q, k, v, extras, names))
    train = needs_gradients(tensors)
    copies_to_out = extras.out is not None and (train or negated or calls.dense(extras) is not extras)
    if copies_to_out or wants_padding(q, v, extras):
        return attend_by_copies(attend, q, k, v, extras, *parse(q, k, v, extras, *scalars)), None
    if negated:
        if extras.new_k is not None and (k.is_neg() or v.is_neg()):
            raise ValueError("k_cache and v_cache must not be negated views, since they are written")
        q, k, v = (x.resolve_neg() for x in (q, k, v))
        extras = Extras._make(x if x is None else x.resolve_neg() for x in extras)

    dense = extras if extras is NO_EXTRAS else calls.dense(extras)
    call = calls.prepared_forward(parse, q, k, v, dense, scalars, train)
    dense = seeded(q, dense, call.options)
    if train:
        out, lse = Attend.apply(call, q, k, v, *dense)
        return (out, lse, None), None
    results = call.run(q, k, v, dense, k.shape[call.growing_dim])
    guardable = dense is extras and not negated and extras.attn_mask is None  # A mask ties the growing dim.
    return results, call if guardable else None


def _guard(tensors: tuple[Tensor, ...], growing_dim: int) -> Any:
    """Return a guard that matches any strides of q, k and v, and any size of the dim that grows."""
    q, k, v, *extras = tensors
    cache_sizes = ([None if dim == growing_dim else size for dim, size in enumerate(x.shape)] for x in (k, v))
    sizes = [list(q.shape), *cache_sizes, *(list(x.shape) for x in extras)]
    strides = [[None] * q.ndim, [None] * k.ndim, [None] * k.ndim, *(list(x.stride()) for x in extras)]
    return make_guard(tensors, sizes, strides)  # type: ignore[arg-type]


def _through_operator(
    parse: Parser,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    scalars: tuple[Any, ...],
) -> Results:
    options, names = parse(q, k, v, extras, *scalars)
    if wants_padding(q, v, extras) or (extras.out is not None and not _operator_may_write(q, k, v, extras)):
        return attend_by_copies(attend, q, k, v, extras, options, names)
    from . import operators  # This needs a build.

    if extras.out is not None:
        check_apart(extras.out, named_tensors(q, k, v, extras._replace(out=None), names))
    return operators.attend(q, k, v, seeded(q, extras, options), options)


def _operator_may_write(q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> bool:
    """Return whether `out` can go to an operator, which then has no gradients.

    Only `torch.compile` traces again when an input comes to need them. Other graphs would lose them in silence.
    Under `torch.compile`, torch 2.11 claims to be exporting, which only costs a copy.
    """
    compiled = is_compiling() and not torch.compiler.is_exporting()
    return compiled and extras.new_k is None and not needs_gradients((q, k, v, *extras))


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Merge checked states. Where gradients are needed, they come from torch's own operators."""
    if needs_gradients((*outputs, *lses)) or is_transforming():
        return _cpu.merge(outputs, lses)
    if needs_operator((*outputs, *lses), usable=has_memory):
        from . import operators  # This needs a build.

        return operators.merge_states(outputs, lses)
    refuse_freed(zip(repeat("outputs"), outputs))
    refuse_freed(zip(repeat("lses"), lses))
    return calls.merge(outputs, lses)
