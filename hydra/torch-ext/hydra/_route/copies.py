"""The calls that need copies around them, which are made with torch's own operators, so that autograd follows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call.arguments import Extras, Options, Results
from .._call.checks import HEAD_DIM_STEP, Names, named_tensors
from .._call.overlap import refuse_overlap, refuse_self_overlap
from .._common.torch_state import has_memory, refuse_freed
from .calls import checked


def wants_padding(q: Any, v: Any, extras: Extras) -> bool:
    """Return whether to pad the head dims, so that the faster kernels can run. The tensors may be unchecked.

    A cache is never padded. It may be far larger than the part that a call reads, and other calls may be writing it.
    """
    odd = any(isinstance(x, Tensor) and x.ndim > 0 and x.shape[-1] % HEAD_DIM_STEP != 0 for x in (q, v))
    return odd and not extras.on_cache


def attend_by_copies(
    attend: Callable[..., Results],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    options: Options,
    names: Names,
) -> Results:
    """Run a checked call without `out`, and padded if it wants that. Then copy the result to `out`."""
    out = extras.out
    extras = extras._replace(out=None)
    if out is not None:
        check_memory(out, named_tensors(q, k, v, extras, names))
    if wants_padding(q, v, extras):
        result, lse, stats = _padded(attend, q, k, v, extras, options)
    else:
        result, lse, stats = attend(checked, q, k, v, extras, (options,))
    return result if out is None else out.copy_(result), lse, stats


def check_memory(out: Tensor, inputs: list[tuple[str, Any]]) -> None:
    """Check the memory of an `out` that no prepared call will see, if it has any."""
    if not torch.compiler.is_compiling() and has_memory(out):
        refuse_freed([("out", out)])
        refuse_self_overlap(out)
    check_apart(out, inputs)


def check_apart(out: Any, inputs: list[tuple[str, Any]]) -> None:
    """Check `out` against inputs that the kernels will see only as copies."""
    if torch.compiler.is_compiling():
        if isinstance(out, Tensor):
            from . import operators  # This needs a build.

            traced = {name: x for name, x in inputs if isinstance(x, Tensor)}
            operators.check_apart(out, list(traced.values()), " ".join(traced))
    elif has_memory(out):
        real = {name: x for name, x in inputs if has_memory(x)}
        refuse_overlap(out, out.untyped_storage().nbytes(), real.keys(), real.values())


def _padded(
    attend: Callable[..., Results], q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options
) -> Results:
    result, lse, stats = attend(checked, pad_head_dim(q), pad_head_dim(k), pad_head_dim(v), extras, (options,))
    return result[..., : v.shape[-1]].contiguous(), lse, stats


def pad_head_dim(x: Tensor) -> Tensor:
    """Return `x`, or a copy whose head dim is filled with zeros up to a multiple of `HEAD_DIM_STEP`."""
    missing = -x.shape[-1] % HEAD_DIM_STEP
    return pad(x, (0, missing)) if missing else x
