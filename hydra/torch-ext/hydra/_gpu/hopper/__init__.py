"""The warp-specialised kernel family for Hopper, in Gluon.

Gluon is imported only when a prepared call first runs, where `_common.trust` catches what a changed release raises.
"""

from __future__ import annotations

from typing import Any

from ..._common.families import Accepted, Declined, Run, lazily
from ..layouts import BackwardCall, Extent, ForwardCall
from . import plan

NAME = "Hopper"


def prepare_forward(call: ForwardCall, extent: Extent, splits: int) -> Accepted | Declined:
    """`splits` is into how many the portable kernels would cut the keys."""
    keys = extent.cache.keys if extent.cache.cache_batch else 0
    if reason := plan.why_not_forward(call.problem, call.gpu, keys, splits):
        return Declined(NAME, reason)
    return accept_forward(call, extent)


def prepare_backward(call: BackwardCall) -> Accepted | Declined:
    if reason := plan.why_not_backward(call.problem, call.gpu, call.cache.keys):
        return Declined(NAME, reason)
    return accept_backward(call, plan.team_size(call.problem, call.gpu, call.cache.keys))


def accept_forward(call: ForwardCall, extent: Extent) -> Accepted:
    config = plan.config_of(call.problem)

    def prepare(*_: Any) -> Run:
        from .forward import Forward

        return Forward(call, extent, config).run

    return Accepted(NAME, (config,), lazily(prepare))


def accept_backward(call: BackwardCall, members: int) -> Accepted:
    config = plan.config_of(call.problem, members)

    def prepare(*_: Any) -> Run:
        from .backward import Backward

        return Backward(call, config).run

    return Accepted(NAME, (config,), lazily(prepare))
