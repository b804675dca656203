"""`merge_states` on the GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ._device.states import hydra_merge_states
from ._problem import ceil_div, power_of_two

# `hydra_merge_states` is unrolled over its states.
MAX_STATES_PER_LAUNCH = 16


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    dtype = outputs[0].dtype
    with torch.cuda.device_of(outputs[0]):
        while len(outputs) > MAX_STATES_PER_LAUNCH:
            out, lse = _merge_once(outputs[:MAX_STATES_PER_LAUNCH], lses[:MAX_STATES_PER_LAUNCH], torch.float32)
            outputs, lses = [out, *outputs[MAX_STATES_PER_LAUNCH:]], [lse, *lses[MAX_STATES_PER_LAUNCH:]]
        return _merge_once(outputs, lses, dtype)


def _merge_once(outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out, lse = outputs[0].new_empty(outputs[0].shape, dtype=dtype), lses[0].new_empty(lses[0].shape)
    if out.numel():
        heads, queries, width = (1, 1, *out.shape)[-3:]
        outputs = [output.reshape(-1, heads, queries, width) for output in outputs]
        lses = [state.reshape(-1, heads, queries) for state in lses]
        block_width = min(power_of_two(width), 1024)
        block_rows = 1024 // block_width
        hydra_merge_states[ceil_div(lse.numel(), block_rows), ceil_div(width, block_width)](
            tuple(outputs),
            tuple(output.stride() for output in outputs),
            tuple(lses),
            tuple(state.stride() for state in lses),
            out, lse, lse.numel(), heads, queries, width, block_rows, block_width,
            enable_fp_fusion=True,
        )  # fmt: skip
    return out, lse
