"""The family for many rows on Hopper, in Gluon.

Its kernel is imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from typing import Any

from ..._common.families import Accepted, Declined, Run, lazily
from ..problem import Call
from . import plan

NAME = "Hopper"


def prepare(call: Call) -> Accepted | Declined:
    problem = call.problem
    if not call.gpu.is_hopper:
        return Declined(NAME, "the GPU is not a Hopper")
    if problem.columns * problem.out_dtype.itemsize % 16:
        return Declined(NAME, "a row of the result is no multiple of 16 bytes")
    if not plan.is_faster(problem, call.gpu):
        return Declined(NAME, "the product has too few rows or tiles")
    return accept(call)


def accept(call: Call) -> Accepted:
    config = plan.config_of(call.problem, call.gpu)

    def prepare_launches(*_: Any) -> Run:
        from .launch import Launches

        return Launches(call, config).run

    return Accepted(NAME, (config,), lazily(prepare_launches))
