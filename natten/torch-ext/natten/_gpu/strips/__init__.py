"""The kernel family for small windows on two axes, in Gluon.

Its kernels are imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._call.arguments import Inputs, Outcome
from ..._common.families import Accepted, Declined, Run, lazily
from ..problem import Call, Role
from . import plan

NAME = "strip"
# A prepared call outlives its tensors, and must not keep them.
NO_INPUTS: Any = None


def prepare_forward(call: Call) -> Accepted | Declined:
    if reason := plan.why_not(call, backward=False):
        return Declined(NAME, reason)
    return accept_forward(call)


def prepare_backward(call: Call) -> Accepted | Declined:
    if reason := plan.why_not(call, backward=True):
        return Declined(NAME, reason)
    return accept_backward(call)


def forward_by_address(call: Call) -> Run | None:
    """Return `run(stream, q, k, v, out, lse)`, which takes addresses, for a call that `prepare_forward` accepts."""
    from .launch import Forward

    forward = Forward(call, plan.plan(call, Role.FORWARD))
    launch = forward.launcher.by_address("inputs.q", "inputs.k", "inputs.v", "out", "lse")
    return None if launch is None else partial(launch, forward.blocks)


def accept_forward(call: Call) -> Accepted:
    planned = plan.plan(call, Role.FORWARD)
    bare = call._replace(inputs=NO_INPUTS, outcome=None)

    def prepare(inputs: Inputs, *_: Any) -> Run:
        from .launch import Forward

        return Forward(bare._replace(inputs=inputs), planned).run

    return Accepted(NAME, (planned.config,), lazily(prepare))


def accept_backward(call: Call) -> Accepted:
    for_queries = plan.plan(call, Role.QUERIES)
    for_keys = plan.plan(call, Role.KEYS)
    bare = call._replace(inputs=NO_INPUTS, outcome=None)

    def prepare(inputs: Inputs, outcome: Outcome, stream: int) -> Run:
        from .launch import Backward

        return Backward(bare._replace(inputs=inputs, outcome=outcome), for_queries, for_keys).run

    return Accepted(NAME, (for_queries.config, for_keys.config), lazily(prepare))
