"""The choice between the kernel families. No other module knows that there are several.

A family prepares a call, and answers `Accepted` with a function that runs it, or `Declined` with its reason.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType

from .._common import trust
from .._common.eight_bit import formats
from .._common.families import Declined, Run
from . import eight_bit, hopper, portable, strips
from .problem import Call
from .sample import eight_bit_sample, sample

_SAMPLE = partial(sample, hopper, strips, portable)
_EIGHT_BIT_SAMPLE = partial(eight_bit_sample, eight_bit, portable)


def forward(call: Call) -> Run:
    """Return `run(inputs, out, lse, stats, stream)`."""
    if call.spec.eight_bit:
        return _in_eight_bits(call)
    specialised = _specialised(call).prepare_forward(call)
    return trust.prefer("forward", specialised, portable.prepare_forward(call), _SAMPLE, call.inputs.q.device)


def _in_eight_bits(call: Call) -> Run:
    """Return the run of `precision="fp8"`. Where its kernels cannot be trusted or find no memory, it keeps 16 bits."""
    accepted = eight_bit.accept_forward(call)
    fallback = portable.prepare_forward(call)
    return trust.prefer("forward", accepted, fallback, _EIGHT_BIT_SAMPLE, call.inputs.q.device, formats.TOLERANCE)


def forward_by_address(call: Call) -> Run | None:
    """Return `run(stream, q, k, v, out, lse)` if `forward` would be one launch that needs only these addresses."""
    if call.spec.eight_bit:
        return None
    family = _specialised(call)
    if isinstance(family.prepare_forward(call), Declined):
        return portable.forward_by_address(call)
    # On another Triton, each call must be ready to fall back.
    return strips.forward_by_address(call) if family is strips and trust.TESTED else None


def backward(call: Call) -> Run:
    """Return `run(inputs, outcome, stream)`, which returns the gradients that `differentiated` names."""
    specialised = _specialised(call).prepare_backward(call)
    return trust.prefer("backward", specialised, portable.prepare_backward(call), _SAMPLE, call.inputs.q.device)


def _specialised(call: Call) -> ModuleType:
    """Return the one family that may be faster than the portable kernels for this kind of window."""
    return strips if strips.plan.is_small(call) else hopper
