"""The choice between the kernel families. No other module knows that there are several.

A family prepares a call, and answers `Accepted` with a function that runs it, or `Declined` with its reason.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from .._common import trust
from .._common.families import Run
from .._common.gpu import Gpu
from . import hopper, portable
from .layouts import BackwardCall, Extent, ForwardCall
from .problem import Problem
from .sample import sample
from .work_list import MAX_SPLITS, may_be_mixed

_SAMPLE = partial(sample, hopper, portable)


def forward(call: ForwardCall, extent: Extent) -> Run:
    """Return `run(q, k, v, extras, out, lse, stats, stream)`."""
    mixed = may_be_mixed(call, extent.cache.keys)
    if mixed:
        fallback = portable.prepare_listed(call, extent)
        splits = MAX_SPLITS
    else:
        fallback, splits = portable.prepare_forward(call, extent)
    specialised = hopper.prepare_forward(call, extent, splits, mixed)
    return trust.prefer("forward", specialised, fallback, _SAMPLE, call.device)


def paged_config(problem: Problem, gpu: Gpu) -> Hashable:
    """Return what `forward` compiles for unpacked queries on pages, whatever the number of keys."""
    return hopper.paged_config(problem, gpu) or portable.forward_config(problem, gpu)


def backward(call: BackwardCall) -> Run:
    """Return `run(q, k, v, extras, outcome, stream)`, which returns `Gradients`."""
    specialised = hopper.prepare_backward(call)
    return trust.prefer("backward", specialised, portable.prepare_backward(call), _SAMPLE, call.device)
