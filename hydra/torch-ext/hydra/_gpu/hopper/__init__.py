"""The warp-specialised kernel family for Hopper, in Gluon.

Its kernels are imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from typing import Any

from ..._common.families import Accepted, Declined, Run, lazily
from ..._common.gpu import Gpu
from ..layouts import BackwardCall, Extent, ForwardCall
from ..problem import Problem
from . import plan, sweep_plan

NAME = "Hopper"


def prepare_forward(call: ForwardCall, extent: Extent, splits: int, mixed: bool) -> Accepted | Declined:
    """`splits` is into how many the other kernels would cut the keys, and `mixed` whether they would need a list."""
    keys = extent.cache.keys if extent.cache.cache_batch else 0
    not_mapped = plan.why_not_forward(call.problem, call.gpu, keys, splits)
    if not not_mapped:
        return accept_forward(call, extent)
    not_listed = plan.why_not_listed(call.problem, call.gpu, mixed)
    if not not_listed:
        return accept_listed(call, extent)
    return Declined(NAME, not_mapped if not_mapped == not_listed else f"{not_mapped}; and {not_listed}")


def paged_config(problem: Problem, gpu: Gpu) -> plan.ListedConfig | None:
    """Return the config for unpacked queries on pages, or None if this family declines them."""
    return None if plan.why_not_listed(problem, gpu, mixed=False) else plan.listed_config(problem)


def prepare_backward(call: BackwardCall) -> Accepted | Declined:
    if reason := plan.why_not_backward(call.problem, call.gpu, call.cache.keys):
        return Declined(NAME, reason)
    accept = accept_fused if plan.fuses(call.problem) else accept_sweeps
    return accept(call, plan.team_size(call.problem, call.gpu, call.cache.keys))


def accept_forward(call: ForwardCall, extent: Extent) -> Accepted:
    config = plan.forward_config(call.problem)

    def prepare(*_: Any) -> Run:
        from .forward import Forward

        return Forward(call, extent, config).run

    return Accepted(NAME, (config,), lazily(prepare))


def accept_listed(call: ForwardCall, extent: Extent) -> Accepted:
    config = plan.listed_config(call.problem)

    def prepare(*_: Any) -> Run:
        from .listed import prepare_listed

        return prepare_listed(call, extent, config)

    return Accepted(NAME, (config,), lazily(prepare))


def accept_fused(call: BackwardCall, members: int) -> Accepted:
    config = plan.fused_config(call.problem, members)

    def prepare(*_: Any) -> Run:
        from .backward import Fused

        return Fused(call, config).run

    return Accepted(NAME, (config,), lazily(prepare))


def accept_sweeps(call: BackwardCall, members: int) -> Accepted:
    configs = sweep_plan.sweep_configs(call.problem, call.gpu, members)

    def prepare(*_: Any) -> Run:
        from .backward import Sweeps

        return Sweeps(call, configs).run

    return Accepted(NAME, configs, lazily(prepare))
