"""The warp-specialised kernel family for Hopper, in Gluon.

Its kernels are imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from typing import Any

from ..._call.arguments import Inputs
from ..._common.families import Accepted, Declined, Run, lazily
from ..problem import Call, Problem, problem_of
from . import plan

NAME = "Hopper"


def prepare_forward(call: Call) -> Accepted | Declined:
    if reason := plan.why_not(call, _problem(call), backward=False):
        return Declined(NAME, reason)
    return accept_forward(call)


def prepare_backward(call: Call) -> Accepted | Declined:
    if reason := plan.why_not(call, _problem(call), backward=True):
        return Declined(NAME, reason)
    return accept_backward(call)


def accept_forward(call: Call) -> Accepted:
    spec = call.spec
    gpu = call.gpu
    config = plan.config_of(call, _problem(call), backward=False)

    def prepare(inputs: Inputs, out: Any, lse: Any, stats: Any, stream: int) -> Run:
        from .queries import Forward

        return Forward(spec, gpu, config, inputs, lse, stats).run

    return Accepted(NAME, (config,), lazily(prepare))


def accept_backward(call: Call) -> Accepted:
    spec = call.spec
    gpu = call.gpu
    configs = plan.backward_configs(call, _problem(call))

    def prepare(inputs: Inputs, outcome: Any, stream: int) -> Run:
        from .backward import Backward

        return Backward(spec, gpu, configs, inputs, outcome.grad_lse).run

    return Accepted(NAME, configs, lazily(prepare))


def _problem(call: Call) -> Problem:
    mapped = {"q": call.inputs.q, "k": call.inputs.k, "v": call.inputs.v}
    return problem_of(call, tokens=mapped, swept=mapped)
