"""From an eager call to the backend's prepared call.

Checking and planning take longer than a short decode, so both are done once per signature. Even building a signature is
slow, so a call first tries the guards of recent ones. Neither holds anything that changes as a cache grows.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress, count
from operator import is_not
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _cpu
from ._arguments import MAX_TOKENS, NO_EXTRAS, Extras, Options, Outcome, Results, growing_dim
from ._checks import Names, check_tensors, named_tensors
from ._routes import SURELY_MEMORY, freed, needs_operator, refuse_freed, refuse_transforms

# Checks all of a public function's arguments, and makes `Options` of its scalars.
Parser = Callable[[Tensor, Tensor, Tensor, Extras, Any], tuple[Options, Names]]


class Prepared(NamedTuple):
    call: Callable[..., Results]
    dim: int  # of k and v, which may grow
    limit: int  # on its size


DENSE_EXTRAS = ("cache_rows", "leftpad", "q_starts", "k_starts", "cos", "sin")
MAX_SIGNATURES = 4096
MAX_GUARDS = 4  # for one request
# A guard takes longer to make than several signatures, so once they are full only one miss in this many makes another.
MISSES_PER_GUARD = 61

# By request, which is all but the tensors: recent guards with their calls. By family, which adds all but k's shape:
# the dim that grows. By signature, which adds k's other dims: a prepared call. Backward passes are here too.
_calls: dict[object, Any] = {}
# Compares tensors' metadata, and the thread's dispatch state, with those that it was made from, in a single C call.
# It overlooks dispatch modes.
_Guard: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_misses = count()
_address = Tensor.data_ptr


def attend(parse: Parser, q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: tuple[Any, ...]) -> Any:
    """A public call's `Results`."""
    if is_compiling() or _len_torch_dispatch_stack():
        return _through_operator(parse, q, k, v, extras, scalars)
    return eager(parse, q, k, v, extras, scalars)


def _through_operator(
    parse: Parser, q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: tuple[Any, ...]
) -> Results:
    options, _ = parse(q, k, v, extras, scalars)
    from . import _library  # needs a build

    return _library.attend(q, k, v, extras, options)


def eager(parse: Parser, q: Tensor, k: Tensor, v: Tensor, extras: Extras, scalars: tuple[Any, ...]) -> Results:
    tensors: tuple[Any, ...] = (q, k, v)
    given = None
    if extras is not NO_EXTRAS:
        given = bytes(map(is_not, extras, NO_EXTRAS))
        tensors = q, k, v, *compress(extras, given)
    request = parse, scalars, given, *map(type, scalars)  # True == 1 == 1.0, but only one of them is a window.
    try:
        guards = _calls.get(request, ())
    except TypeError:  # an argument without a hash, which the checks will name
        guards = ()
    for matches, tracked, (call, dim, limit) in guards:
        if matches(*tensors) and not (tracked and torch.is_grad_enabled()):
            size = k.shape[dim]
            if v.shape[dim] == size <= limit and forward_ad._current_level < 0:
                addresses = q.data_ptr(), k.data_ptr(), v.data_ptr()
                lowest = min(addresses if given is None else map(_address, tensors))
                if lowest > SURELY_MEMORY or not any(map(freed, tensors)):
                    return call(q, k, v, extras, size, addresses)

    if parse is not checked:  # Other calls come from an operator, or have passed here already.
        refuse_transforms()
        if needs_operator(*tensors):
            return _through_operator(parse, q, k, v, extras, scalars)
    if any(map(freed, tensors)):
        _, names = parse(q, k, v, extras, scalars)
        refuse_freed(named_tensors(q, k, v, extras, names))
    results, prepared = _by_signature(request, q, k, v, extras)
    distinct = len(set(map(id, tensors))) == len(tensors)  # A guard never matches one tensor twice.
    if _Guard and prepared and distinct and (len(guards) < MAX_GUARDS or next(_misses) % MISSES_PER_GUARD == 0):
        entry = _guard(tensors, prepared.dim), any(x.requires_grad for x in tensors), prepared
        _remember(request, (entry, *guards[: MAX_GUARDS - 1]))
    return results


def checked(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Any) -> tuple[Options, Names]:
    """The parser for calls that have their `Options` already."""
    check_tensors(q, k, v, extras, options.tokens_first, {})
    return options, {}


def _by_signature(
    request: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, extras: Extras
) -> tuple[Results, Prepared | None]:
    """The results, and the prepared call, if a guard may lead straight to it."""
    parse, scalars = request[:2]
    try:
        tensors = [q, k, v, *(x for x in extras if x is not None)]
        plain = not any(x.is_neg() for x in tensors) and (extras is NO_EXTRAS or dense(extras) is extras)
        family = (
            request, q.shape, k.ndim, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
            type(q), type(k), type(v), *[(x.shape, x.stride(), x.dtype, x.device, type(x)) for x in tensors[3:]],
        )  # fmt: skip
        dim, shape = _calls.get(family, 0), k.shape
        prepared = _calls.get((family, shape[:dim], shape[dim + 1 :]))
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        usual = plain and not tracked and forward_ad._current_level < 0
        if prepared and usual and v.shape == shape and shape[dim] <= prepared.limit:
            return prepared.call(q, k, v, extras, shape[dim]), prepared
    except (AttributeError, TypeError, ValueError, RuntimeError):
        parse(q, k, v, extras, scalars)  # names the argument, if one is to blame
        raise

    options, _ = parse(q, k, v, extras, scalars)
    if not plain:  # A negated view's memory holds the opposite of its values.
        if extras.new_k is not None and (k.is_neg() or v.is_neg()):
            raise ValueError("k_cache and v_cache must not be negated views, since they are written")
        resolved = dense(Extras(*(None if x is None else x.resolve_neg() for x in extras)))
        return eager(parse, q.resolve_neg(), k.resolve_neg(), v.resolve_neg(), resolved, scalars), None
    if tracked:
        from ._autograd import Attend

        out, lse = Attend.apply(options.for_training(extras), q, k, v, *extras)
        return (out, lse, None), None
    dim = _remember(family, growing_dim(k, extras, options.tokens_first))
    limit = MAX_TOKENS if extras.cos is None or extras.table is not None else min(len(extras.cos), MAX_TOKENS)
    prepared = prepared or Prepared(backend(q).prepare(q, k, extras, options), dim, limit)
    _remember((family, shape[:dim], shape[dim + 1 :]), prepared)
    return prepared.call(q, k, v, extras, shape[dim]), prepared


def dense(extras: Extras) -> Extras:
    """The kernels take no strides for these, and only a row stride for the table."""
    loose = {name: x for name in DENSE_EXTRAS if (x := getattr(extras, name)) is not None and not x.is_contiguous()}
    if extras.table is not None and not extras.table[:1].is_contiguous():
        loose["table"] = extras.table
    return extras._replace(**{name: x.contiguous() for name, x in loose.items()}) if loose else extras


def _guard(tensors: tuple[Tensor, ...], dim: int) -> Callable[..., bool]:
    """Matches any strides of q, k and v, and any size of the dim that grows."""
    sizes: list[list[int | None]] = [list(x.shape) for x in tensors]
    sizes[1][dim] = sizes[2][dim] = None
    strides = [[None] * x.dim() if at < 3 else list(x.stride()) for at, x in enumerate(tensors)]
    return _Guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _remember(key: object, value: Any) -> Any:
    if len(_calls) >= MAX_SIGNATURES:
        _calls.clear()
    _calls[key] = value
    return value


def gradients(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Any:
    places = (
        x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() & 15) for x in (q, k, v, *extras, *outcome)
    )
    signature = options, q.device, q.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision, *places
    call = _calls.get(signature) or _remember(
        signature, backend(q).prepare_gradients(q, k, v, extras, options, outcome)
    )
    return call(q, k, v, extras, outcome)


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return backend(outputs[0]).merge([x.resolve_neg() for x in outputs], [x.resolve_neg() for x in lses])


def backend(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return _cpu
    from . import _launch  # imports Triton, which CPU-only installations lack

    return _launch
