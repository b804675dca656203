"""The family that scores keys on Hopper, in Gluon.

Its kernel is imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..._common.dims import MIN_TILE
from ..._common.families import Accepted, Declined, Run, lazily
from ..._common.gpu import Gpu
from ..._common.integers import next_power_of_two
from . import plan
from .passes import Passes
from .records import Call

NAME = "Hopper"
DIM_TILE = 128
MAX_HEADS = 256
# Queries are grouped until a product has so many columns. Keys that are widened take registers, which leaves fewer.
COLUMNS = 256
WIDENED_COLUMNS = 128
# The blocks on a multiprocessor, by a product's columns. Each column takes three quarters of a register in each thread.
BLOCKS = {64: 4, 128: 3, 256: 2}
MIN_SLOTS = 3
MAX_SLOTS = 4
REGISTERS = 65536
THREADS = 128
# The driver keeps this much shared memory for each block.
RESERVED = 1024
# Threads exchange the parts of each query's scores through at most so much.
EXCHANGE_BYTES = 1024


@dataclass(frozen=True)
class HopperConfig(plan.ScoreConfig):
    slots: int
    blocks: int  # For each multiprocessor. The next two fields see to it that exactly so many fit.
    registers: int
    min_shared_memory: int


def why_not(problem: plan.Problem, gpu: Gpu) -> str:
    if not gpu.is_hopper:
        return "the GPU is not a Hopper"
    if problem.q_dtype == torch.float32:
        return "they take no fp32"
    if problem.dim.tile != DIM_TILE:
        return f"they take only dims above {DIM_TILE // 2}"
    if problem.heads > MAX_HEADS:
        return f"they take at most {MAX_HEADS} heads"
    if not problem.aligned:
        return "the keys cannot be read 16 bytes at a time"
    return ""


def _slots(problem: plan.Problem, gpu: Gpu, members: int, columns: int, blocks: int) -> int:
    """Return how many tiles of keys, with their scales, fit in a block's shared memory beside its other buffers."""
    shared_memory = (gpu.shared_memory + RESERVED) // blocks - RESERVED
    others = columns * (DIM_TILE * problem.q_dtype.itemsize + 4) + members * EXCHANGE_BYTES
    key_bytes = DIM_TILE + 4 if problem.k_dtype.itemsize == 1 else 2 * DIM_TILE
    return (shared_memory - others) // (plan.TILE * key_bytes)


def config_of(problem: plan.Problem, gpu: Gpu, max_members: int) -> HopperConfig:
    head_tile = max(next_power_of_two(problem.heads), MIN_TILE)
    widens = problem.k_dtype != problem.q_dtype
    members = min(plan.members_of(problem, head_tile, WIDENED_COLUMNS if widens else COLUMNS), max_members)
    columns = members * head_tile
    blocks = BLOCKS[max(columns, min(BLOCKS))]
    while blocks > 2 and _slots(problem, gpu, members, columns, blocks) < MIN_SLOTS:
        blocks -= 1
    return HopperConfig(
        heads=problem.heads,
        head_tile=head_tile,
        members=members,
        dim=problem.dim,
        page_size=problem.page_size,
        tiles_in_pages=problem.tiles_in_pages,
        max_groups=plan.MAX_GROUPS,
        native_fp8=True,
        fp8_products=problem.is_fp8,
        dependent_launch=gpu.uses_dependent_launch,
        warps=THREADS // 32,
        stages=1,
        slots=min(_slots(problem, gpu, members, columns, blocks), MAX_SLOTS),
        blocks=blocks,
        registers=min(REGISTERS // (THREADS * blocks) // 8 * 8, 255),
        min_shared_memory=(gpu.shared_memory + RESERVED) // (blocks + 1),
    )


def prepare(call: Call, max_members: int) -> Accepted | Declined:
    if reason := why_not(call.problem, call.gpu):
        return Declined(NAME, reason)
    return accept(call, max_members)


def accept(call: Call, max_members: int) -> Accepted:
    config = config_of(call.problem, call.gpu, max_members)

    def prepare_passes(*_: Any) -> Run:
        from ..._device.top_keys.hopper import hydra_top_keys_hopper_score

        return Passes(call, hydra_top_keys_hopper_score, config, config.blocks).run

    return Accepted(NAME, (config,), lazily(prepare_passes))
