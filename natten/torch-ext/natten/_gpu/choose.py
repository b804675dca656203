"""The choice between the kernel families. No other module knows that there are several.

A family prepares a call, and answers `Accepted` with a function that runs it, or `Declined` with its reason.
"""

from __future__ import annotations

from functools import partial

from .._common import trust
from .._common.families import Accepted, Declined, Run, report
from . import hopper, portable
from .problem import Call
from .sample import sample

_SAMPLE = partial(sample, hopper, portable)


def forward(call: Call) -> Run:
    """Return `run(inputs, out, lse, stats, stream)`."""
    return _first_of("forward", hopper.prepare_forward(call), portable.prepare_forward(call), call)


def backward(call: Call) -> Run:
    """Return `run(inputs, outcome, stream)`, which returns the gradients that `differentiated` names."""
    return _first_of("backward", hopper.prepare_backward(call), portable.prepare_backward(call), call)


def _first_of(operation: str, specialised: Accepted | Declined, fallback: Accepted, call: Call) -> Run:
    if isinstance(specialised, Declined):
        report(operation, fallback, specialised)
        return fallback.run
    report(operation, specialised)
    return trust.prefer(specialised.run, fallback.run, _SAMPLE, call.inputs.q.device)
