"""The family for Hopper, whose kernel is in csrc/hopper."""

from __future__ import annotations

from ..._common.families import Accepted, Declined
from ..problem import Call
from . import launch, plan

NAME = "Hopper"


def prepare(call: Call) -> Accepted | Declined:
    problem = call.problem
    if not call.gpu.is_hopper:
        return Declined(NAME, "the GPU is not a Hopper")
    if not launch.has_kernel(call.device):
        return Declined(NAME, "this build has no code for sm_90a")
    if problem.columns * problem.out_dtype.itemsize % 16:
        return Declined(NAME, "a row of the result is no multiple of 16 bytes")
    tiling = plan.plan(problem, call.gpu)
    run = launch.prepare(call, tiling)
    return Accepted(NAME, (tiling,), run) if run else Declined(NAME, "the GPU cannot hold one of its clusters")
