"""The choice between the kernel families. No other module knows that there are several.

A family prepares a call, and answers `Accepted` with a function that runs it, or `Declined` with its reason.
"""

from __future__ import annotations

from functools import partial

import torch

from .._common import trust
from .._common.families import Accepted, Declined, Run, report
from . import hopper, portable
from .layouts import BackwardCall, Extent, ForwardCall
from .sample import sample

_SAMPLE = partial(sample, hopper, portable)


def forward(call: ForwardCall, extent: Extent) -> Run:
    """Return `run(q, k, v, extras, out, lse, stats, stream)`."""
    fallback, splits = portable.prepare_forward(call, extent)
    return _first_of("forward", hopper.prepare_forward(call, extent, splits), fallback, call.device)


def backward(call: BackwardCall) -> Run:
    """Return `run(q, k, v, extras, outcome, stream)`, which returns `Gradients`."""
    return _first_of("backward", hopper.prepare_backward(call), portable.prepare_backward(call), call.device)


def _first_of(operation: str, specialised: Accepted | Declined, fallback: Accepted, device: torch.device) -> Run:
    if isinstance(specialised, Declined):
        report(operation, fallback, specialised)
        return fallback.run
    report(operation, specialised)
    return trust.prefer(specialised.run, fallback.run, _SAMPLE, device)
