"""The family of latent attention for Hopper, in Gluon.

Its kernels are imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._common.families import Accepted, Declined, Run, lazily
from ..._common.launcher import Launcher
from .division import divide, shared_fields
from .launches import Launches
from .problem import LatentConfig, LatentProblem
from .records import call_of

NAME = "Hopper"
KEYS = 64
WIDE_ROWS = 64
NARROW_ROWS = (16, 32)
CODED_ROWS = 16
CODED_BLOCKS_PER_MULTIPROCESSOR = 2
VALUE_DIMS = (256, 512)
ROPE_DIM = 64


@dataclass(frozen=True)
class HopperConfig(LatentConfig):
    half_slots: int
    rope_slots: int  # It is 0 if the values are the whole row.
    early_halves: int  # The wide kernel starts so many halves of the next scores before it waits for its sums.
    producers: int
    producer_registers: int
    follower_registers: int
    warps: int = 4


@dataclass(frozen=True)
class CodedConfig(LatentConfig):
    warps: int = 4


def is_coded(problem: LatentProblem) -> bool:
    """Return whether to keep FP8 keys as codes in shared memory.

    Two such blocks fit on a multiprocessor only with few rows, and each block of a team would widen the keys anew.
    Sweep: `latent-coded`.
    """
    return bool(problem.row.group) and problem.rows <= CODED_ROWS


class Tuning(NamedTuple):
    block_m: int
    half_slots: int
    rope_slots: int
    early_halves: int
    producers: int
    producer_registers: int
    follower_registers: int


def tuning_for(problem: LatentProblem) -> Tuning:
    """Return the shape of the pipeline. Sweep: `latent-pipeline`.

    Widening FP8 rows makes a producer wait for their loads, and the narrow kernel has registers for a second producer
    that works meanwhile. An early half keeps the tensor cores busy, but frees a slot later. That pays for lists of
    16-bit rows, which a prompt's queries mostly find in the L2.
    """
    row = problem.row
    block_m = next((rows for rows in NARROW_ROWS if problem.rows <= rows), WIDE_ROWS)
    wide = block_m == WIDE_ROWS
    two_producers = bool(row.group) and not wide
    half_slots = 6 if row.value_dim < max(VALUE_DIMS) else 5 if not wide and problem.listed else 4
    return Tuning(
        block_m=block_m,
        half_slots=half_slots,
        rope_slots=(half_slots + 1) // 2 if row.latent + row.rope > row.value_dim else 0,
        early_halves=int(wide and problem.listed and not row.group),
        producers=2 if two_producers else 1,
        producer_registers=120 if row.group else 104,
        follower_registers=168 if wide else 0,
    )


def why_not(problem: LatentProblem) -> str | None:
    row = problem.row
    if not problem.gpu.is_hopper:
        return "the GPU is not a Hopper"
    if problem.dtype is not torch.bfloat16 and (row.group or problem.dtype is not torch.float16):
        return "they take only queries in bf16, or in fp16 on a 16-bit cache"
    if (
        row.value_dim not in VALUE_DIMS
        or row.rope not in (0, ROPE_DIM)
        or not (row.group or row.latent == row.value_dim)
    ):
        return f"they take only values of 256 or 512 dims, followed by {ROPE_DIM} more or by none"
    if not problem.aligned:
        return "a tensor's rows do not start at multiples of 16 bytes"
    return None


def prepare(problem: LatentProblem) -> Accepted | Declined:
    if reason := why_not(problem):
        return Declined(NAME, reason)
    return _prepare_coded(problem) if is_coded(problem) else _prepare_specialised(problem)


def _prepare_coded(problem: LatentProblem) -> Accepted:
    division = divide(problem, CODED_ROWS, KEYS, CODED_BLOCKS_PER_MULTIPROCESSOR * problem.gpu.multiprocessors)
    config = CodedConfig(**shared_fields(problem, division))

    def prepare_run(*_: Any) -> Run:
        from ..._device.latent.hopper.coded import hydra_hopper_latent_coded

        attention = Launcher(hydra_hopper_latent_coded, config, problem.device, call=call_of(problem, division))
        return Launches(problem, division, attention).run

    return Accepted(NAME, (config,), lazily(prepare_run))


def _prepare_specialised(problem: LatentProblem) -> Accepted:
    tuning = tuning_for(problem)
    division = divide(problem, tuning.block_m, KEYS, problem.gpu.multiprocessors)
    config = HopperConfig(**shared_fields(problem, division) | tuning._asdict())

    def prepare_run(*_: Any) -> Run:
        from ..._device.latent.hopper.narrow import hydra_hopper_latent_narrow
        from ..._device.latent.hopper.wide import hydra_hopper_latent_wide

        kernel = hydra_hopper_latent_wide if config.block_m == WIDE_ROWS else hydra_hopper_latent_narrow
        attention = Launcher(kernel, config, problem.device, call=call_of(problem, division))
        return Launches(problem, division, attention).run

    return Accepted(NAME, (config,), lazily(prepare_run))
