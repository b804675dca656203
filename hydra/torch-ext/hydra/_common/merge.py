# Generated from common/merge.py by `scripts/run sync`. Edit that file, not this one.
"""Merging attention over disjoint sets of keys, on the GPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .device.merge import State, merge_states
from .integers import ceil_div, next_power_of_two

# The kernel is unrolled over its states.
MAX_STATES_PER_LAUNCH = 16
ELEMENTS_PER_BLOCK = 1024


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the merged output and its fp32 lse, both contiguous."""
    dtype = outputs[0].dtype
    with torch.cuda.device_of(outputs[0]):
        while len(outputs) > MAX_STATES_PER_LAUNCH:
            out, lse = _merge_once(outputs[:MAX_STATES_PER_LAUNCH], lses[:MAX_STATES_PER_LAUNCH], torch.float32)
            outputs = [out, *outputs[MAX_STATES_PER_LAUNCH:]]
            lses = [lse, *lses[MAX_STATES_PER_LAUNCH:]]
        return _merge_once(outputs, lses, dtype)


def _merge_once(outputs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out = outputs[0].new_empty(outputs[0].shape, dtype=dtype)
    lse = lses[0].new_empty(lses[0].shape, dtype=torch.float32)
    rows = lse.numel()
    if not rows:
        return out, lse
    middle, inner, width = (1, 1, *out.shape)[-3:]
    flat = all(x.is_contiguous() for x in (*outputs, *lses))
    states = []
    for own_out, own_lse in zip(outputs, lses):
        if flat:  # The strides are known without the views below, which take the host microseconds each.
            states.append(State(out=own_out, out_strides=(0, 0, width, 1), lse=own_lse, lse_strides=(0, 0, 1)))
        else:
            own_lse = own_lse.reshape(-1, middle, inner)
            own_out = own_out.reshape(*own_lse.shape, width)
            states.append(State(out=own_out, out_strides=own_out.stride(), lse=own_lse, lse_strides=own_lse.stride()))
    block_width = min(next_power_of_two(width), ELEMENTS_PER_BLOCK)
    block_rows = ELEMENTS_PER_BLOCK // block_width
    # This is Triton's own launch, which specialises on the strides, since users' states may lie in any way.
    merge_states[ceil_div(rows, block_rows), max(ceil_div(width, block_width), 1)](
        states=tuple(states),
        out=out,
        lse=lse,
        rows=rows,
        middle=middle,
        inner=inner,
        FLAT=flat,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        enable_fp_fusion=True,
    )
    return out, lse
