"""When the strip kernels are the faster ones, what they are compiled for, and how their blocks divide the grid.

A rule that names a sweep is timed against its alternatives by `python natten/benchmarks/sweep.py NAME`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._call.arguments import Axis
from ..._common.integers import ceil_div, next_power_of_two
from ..._common.parameters import INT32_LIMIT
from ..layouts import alignment_of, offset_bound
from ..problem import Call, Role

# A warp owns a patch of so many lines and so many tokens in each.
LINES = 2
WIDTH = 8
DIMS = 32, 64
MAX_WINDOW = 13
SUMMARY_BYTES = 16
# A multiprocessor keeps so many bytes of shared memory for each of its blocks.
RESERVED_BYTES = 1024
# Filling the ring at the start of a stretch takes about as long as so many steps.
START_STEPS = 2
# In the backward pass, blocks of one warp are faster on stretches of up to so many steps than on longer ones.
MAX_LONE_STEPS = 8
# For each head dim, the widest windows at which these kernels are ahead. Beyond, too few warps fit in shared memory.
BEST_FORWARD_WINDOWS = {32: 11, 64: 7}
BEST_BACKWARD_WINDOWS = {32: 7, 64: 3}
# Each multiprocessor needs so many tokens and heads, or the stretches are too short to pay for filling their rings.
MIN_FORWARD_ROWS = 1500
MIN_BACKWARD_ROWS = 2000
# This share of the warps must have a patch in the grid.
MIN_BUSY_WARPS = 0.85


@dataclass(frozen=True)
class StripConfig:
    """The terms are those of `_device.strips.walk`."""

    windows: tuple[int, ...]
    dilated: bool
    transposed: bool  # The rows are keys.
    group: int
    dim: int
    top: int  # A step's first band starts so many lines above its rows.
    bands: int
    patches: int  # A warp reads so many patches of a band.
    band_patches: int
    summaries: int  # For a band of queries, a warp keeps so many summaries. Each of its threads copies at least one.
    warps: int
    dependent_launch: bool = True


class Plan(NamedTuple):
    config: StripConfig
    lead: int
    strips: int
    stretches: int
    steps: int
    blocks: int


def is_small(call: Call) -> bool:
    """Return whether the window and the head dim are of the kind that these kernels are written for."""
    axes = call.spec.axes
    return len(axes) == 2 and all(axis.window <= MAX_WINDOW for axis in axes) and call.inputs.q.shape[-1] <= max(DIMS)


def why_not(call: Call, backward: bool) -> str | None:
    """Return the reason to leave a small window's pass to the portable kernels, if there is one."""
    q, k, v, *options = call.inputs
    axes = call.spec.axes
    tensors = [q, k, v, call.outcome.out, call.outcome.grad_out] if call.outcome else [q, k, v]
    if not call.gpu.is_hopper:
        return "the GPU is not a Hopper"
    if q.element_size() != 2 or q.shape[-1] not in DIMS or v.shape[-1] != q.shape[-1]:
        return f"they need bf16 or fp16, and one head dim for keys and values, of {list(DIMS)}"
    if any(x is not None for x in options) or not all(map(_is_plain, axes, q.shape[1:3], k.shape[1:3])):
        return "they take no option but dilation"
    if call.spec.scale < 0:
        return "they need a positive scale"
    if any(alignment_of(x, 2) < 8 or max(offset_bound(x), x[:1].numel()) >= INT32_LIMIT for x in tensors):
        return "a tensor is not aligned to 16 bytes, or a sample is too large"
    if backward and q.shape[-2] != k.shape[-2]:
        return "their backward pass takes no grouped heads"
    roles = (Role.QUERIES, Role.KEYS) if backward else (Role.FORWARD,)
    if not q.numel():
        return "there are no tokens"
    if any(_resident_blocks(config_of(call, role), role, call) == 0 for role in roles):
        return "the window's lines do not fit in shared memory"
    if not pays(call, backward):
        return "the portable kernels are faster for this window and grid"
    return None


def _is_plain(axis: Axis, queries: int, keys: int) -> bool:
    sliding = axis == Axis(window=axis.window, stride=1, dilation=axis.dilation, causal=False)
    return sliding and queries == keys >= axis.reach


def pays(call: Call, backward: bool) -> bool:
    """Return whether these kernels beat the portable ones. Sweeps: `forward-strips` and `backward-strips`."""
    q = call.inputs.q
    across = call.spec.axes[1]
    config = config_of(call, Role.KEYS if backward else Role.FORWARD)
    patches = ceil_div(ceil_div(q.shape[2], across.dilation), WIDTH)
    if patches < MIN_BUSY_WARPS * ceil_div(patches, config.warps) * config.warps:
        return False
    rows = math.prod(q.shape[:-1]) / call.gpu.multiprocessors
    window = max(config.windows)
    if backward:  # For some lengths of a line, the keys at its end need a third patch of queries.
        return window <= BEST_BACKWARD_WINDOWS[config.dim] and config.patches <= 2 and rows >= MIN_BACKWARD_ROWS
    return window <= BEST_FORWARD_WINDOWS[config.dim] and rows >= MIN_FORWARD_ROWS


def warps_for(dim: int, patches: int) -> int:
    """Return the warps of a block. Sweep: `strip-warps`.

    More warps share more of their halos, so more of them fit in shared memory. But they wait for each other at every
    step, so a single one is best while enough of those fit.
    """
    return 1 if dim == 32 and patches <= 2 else 4


def config_of(call: Call, role: Role) -> StripConfig:
    q, k, *_ = call.inputs
    down, across = call.spec.axes
    patches = ceil_div(sum(_halo(across, q.shape[2], role)), WIDTH)
    warps = warps_for(q.shape[-1], patches)
    return StripConfig(
        windows=(down.window, across.window),
        dilated=down.dilation * across.dilation > 1,
        transposed=role.transposed,
        group=q.shape[-2] // k.shape[-2],
        dim=q.shape[-1],
        top=(down.window - 1) // 2 if role.transposed else down.lag,
        bands=ceil_div(down.window + LINES - 1, LINES),
        patches=patches,
        band_patches=warps + patches - 1,
        summaries=max(next_power_of_two(patches), 2) * LINES * WIDTH,
        warps=warps,
    )


def _halo(axis: Axis, tokens: int, role: Role) -> tuple[int, int]:
    """Return how far to the left and to the right of a patch's first row its columns may lie.

    Keys near a border are seen by more queries. How far that reaches from their patch depends on the line's length.
    """
    after = (axis.window - 1) // 2
    if not role.transposed:
        return axis.lag, WIDTH + after
    left = max(after, (axis.window - 1) // WIDTH * WIDTH)
    lengths = tokens // axis.dilation, ceil_div(tokens, axis.dilation)
    right = max(length - (length - axis.window) // WIDTH * WIDTH for length in lengths)
    return left, max(right, WIDTH + axis.lag)


def _resident_blocks(config: StripConfig, role: Role, call: Call) -> int:
    """Return how many blocks fit in a multiprocessor's shared memory."""
    patch_bytes = LINES * WIDTH * config.dim * 2
    slots = config.bands + 1
    own_tensors = {Role.FORWARD: 1, Role.QUERIES: 3, Role.KEYS: 2}[role]
    size = (2 * slots * config.band_patches + own_tensors * config.warps) * patch_bytes
    if role.transposed:
        size += slots * config.warps * config.summaries * SUMMARY_BYTES
    return (call.gpu.shared_memory + RESERVED_BYTES) // (size + RESERVED_BYTES)


def plan(call: Call, role: Role) -> Plan:
    batch, lines, width, heads, _ = call.inputs.q.shape
    down, across = call.spec.axes
    config = config_of(call, role)
    strips = ceil_div(ceil_div(width, across.dilation), config.warps * WIDTH)
    whole_strips = batch * heads * down.dilation * across.dilation * strips
    length = ceil_div(ceil_div(lines, down.dilation), LINES)
    resident = _resident_blocks(config, role, call) * call.gpu.multiprocessors
    steps = stretch_steps(whole_strips, length, resident)
    if role is not Role.FORWARD and config.warps == 1:
        steps = ceil_div(length, ceil_div(length, min(steps, MAX_LONE_STEPS)))
    stretches = ceil_div(length, steps)
    return Plan(
        config=config,
        lead=_halo(across, width, role)[0],
        strips=strips,
        stretches=stretches,
        steps=steps,
        blocks=whole_strips * stretches,
    )


def stretch_steps(strips: int, length: int, resident: int) -> int:
    """Return the steps in a stretch. Short ones fill the last wave of blocks better, but each must fill its ring."""

    def duration(steps: int) -> int:
        return ceil_div(strips * ceil_div(length, steps), resident) * (steps + START_STEPS)

    return min((ceil_div(length, stretches) for stretches in range(1, min(length, resident) + 1)), key=duration)
