"""The choice between the kernel families of dense attention. No other module knows that there are several.

A family prepares a call, and answers `Accepted` with a function that runs it, or `Declined` with its reason.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from .._common import trust
from .._common.eight_bit import formats
from .._common.families import Run, report
from .._common.gpu import Gpu
from . import eight_bit, hopper, portable
from .layouts import BackwardCall, Extent, ForwardCall
from .problem import Problem
from .sample import eight_bit_sample, sample
from .work_list import MAX_SPLITS, dividing_pays, may_be_mixed

_SAMPLE = partial(sample, hopper, portable)
_EIGHT_BIT_SAMPLE = partial(eight_bit_sample, eight_bit, portable)


def forward(call: ForwardCall, extent: Extent) -> Run:
    """Return `run(q, k, v, extras, out, lse, stats, stream)`."""
    if call.problem.options.eight_bit:
        return _in_eight_bits(call, extent)
    if may_be_mixed(call, extent.cache.keys):
        return _mixed(call, extent)
    fallback, splits = portable.prepare_forward(call, extent)
    specialised = hopper.prepare_forward(call, extent, splits, mixed=False)
    return trust.prefer("forward", specialised, fallback, _SAMPLE, call.device)


def _in_eight_bits(call: ForwardCall, extent: Extent) -> Run:
    """Return the run of `precision="fp8"`. Where its kernels cannot be trusted or find no memory, it keeps 16 bits."""
    accepted = eight_bit.accept_forward(call, extent)
    fallback, _ = portable.prepare_forward(call, extent)
    return trust.prefer("forward", accepted, fallback, _EIGHT_BIT_SAMPLE, call.device, formats.TOLERANCE)


def _mixed(call: ForwardCall, extent: Extent) -> Run:
    """Return the run of a batch that needs a work list. Its decoding requests may go to the decoding kernel."""
    divided = dividing_pays(call.problem) and portable.can_divide(call.problem, call.gpu)
    call = call._replace(problem=call.problem._replace(divided=divided))
    specialised = hopper.prepare_forward(call, extent, MAX_SPLITS, mixed=True)
    run_listed = trust.prefer("forward", specialised, portable.prepare_listed(call, extent), _SAMPLE, call.device)
    if not divided:
        return run_listed
    decoding, _ = portable.prepare_forward(call._replace(problem=call.problem._replace(queries=1)), extent)
    report("forward of the single queries", decoding)
    return lambda *arguments: run_listed(*arguments, decoding.run)


def paged_config(problem: Problem, gpu: Gpu) -> Hashable:
    """Return what `forward` compiles for unpacked queries on pages, whatever the number of keys."""
    return hopper.paged_config(problem, gpu) or portable.forward_config(problem, gpu)


def backward(call: BackwardCall) -> Run:
    """Return `run(q, k, v, extras, outcome, stream)`, which returns `Gradients`."""
    specialised = hopper.prepare_backward(call)
    run = trust.prefer("backward", specialised, portable.prepare_backward(call), _SAMPLE, call.device)
    return partial(portable.MaskGradients(call).run_after, run) if call.problem.options.differentiate_mask else run
