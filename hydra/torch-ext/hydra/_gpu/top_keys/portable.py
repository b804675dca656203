"""The family that scores keys in Triton."""

from __future__ import annotations

from ..._common.families import Accepted
from ..._device.top_keys.score import hydra_top_keys_score
from . import plan
from .passes import Passes
from .records import Call


def prepare(call: Call, max_members: int) -> Accepted:
    config = plan.portable_config(call.problem, call.gpu, max_members)
    return Accepted("portable", (config,), Passes(call, hydra_top_keys_score, config, plan.PORTABLE_BLOCKS).run)
