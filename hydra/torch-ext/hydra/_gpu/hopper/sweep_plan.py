"""The sweeps into which a backward pass is divided, and their tiles: see `_common.hopper.sweeps`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._common.dims import Dim
from ..._common.gpu import Gpu
from ..problem import Problem
from .plan import MAX_WIDTH, MIN_WIDTH, ROWS, TILE, HopperConfig, base_config, in_parts, rearranging_bytes

# A thread has this many registers for its sums and a tile's two products. A column of a sum takes half of one, and a
# token of the tile a whole one.
TILE_REGISTERS = 192
# So many fit if the weights are rounded before the second product, which is done only without options.
FRUGAL_TILE_REGISTERS = 224
# A consumer that keeps both sums takes all the registers that the producer can spare.
CONSUMER_REGISTERS = 232
MOST_CONSUMER_REGISTERS = 240
# Beside its tiles, a block keeps barriers, tickets and summaries.
SMALL_BUFFER_BYTES = 3072
# A streamed tile has this many tokens, twice as many if the registers allow, or half as many at the widest dims.
STREAMED_TOKENS = 64


@dataclass(frozen=True)
class SweepConfig(HopperConfig):
    holds_keys: bool = False
    sums_qk: bool = False
    sums_v: bool = False
    v_stages: int = 2  # `stages` is for the streamed tiles of the dim `qk`.
    consumer_registers: int = CONSUMER_REGISTERS
    frugal: bool = False


def sweep_configs(problem: Problem, gpu: Gpu, members: int) -> tuple[SweepConfig, ...]:
    """Return the sweep for the queries, and one for the keys and values, or two if their sums are too large.

    Sweep: `hopper-sweeps`.
    """
    qk, v = _dims(problem)
    for_queries = _sweep(problem, gpu, members=1, holds_keys=False, sums_qk=True, sums_v=False)
    most_registers = TILE_REGISTERS if problem.changes_scores else FRUGAL_TILE_REGISTERS
    if _registers(_columns(qk) + _columns(v), STREAMED_TOKENS) <= most_registers:
        return for_queries, _sweep(problem, gpu, members, holds_keys=True, sums_qk=True, sums_v=True)
    for_keys = _sweep(problem, gpu, members, holds_keys=True, sums_qk=True, sums_v=False)
    return for_queries, for_keys, _sweep(problem, gpu, members, holds_keys=True, sums_qk=False, sums_v=True)


def _dims(problem: Problem) -> tuple[Dim, Dim]:
    """Return the two dims. If one is too wide for a consumer's sums, both have a part for each consumer."""
    sizes = problem.head_dim, problem.value_dim
    if problem.block_d > MAX_WIDTH:
        qk, v = (Dim(size, Dim.padded(size, 2 * MIN_WIDTH).tile // 2, parts=2) for size in sizes)
    else:
        qk, v = map(in_parts, sizes)
    return qk, v


def _columns(dim: Dim) -> int:
    return dim.parts * dim.tile


def _registers(columns: int, tokens: int) -> int:
    return columns // 2 + tokens


def _sweep(problem: Problem, gpu: Gpu, members: int, holds_keys: bool, sums_qk: bool, sums_v: bool) -> SweepConfig:
    """Return a sweep with the longest tiles that the registers and shared memory allow."""
    qk, v = _dims(problem)
    columns = sums_qk * _columns(qk) + sums_v * _columns(v)
    rows = TILE
    tokens = STREAMED_TOKENS
    if problem.block_d > MAX_WIDTH:  # The consumers share their rows.
        rows = ROWS
        tokens //= 2
    elif problem.block_d <= TILE and not problem.changes_scores and _registers(columns, 2 * tokens) <= TILE_REGISTERS:
        tokens *= 2

    base = base_config(problem, qk, v, block_n=tokens, members=members)
    qk_bytes, v_bytes = (_columns(dim) * problem.element_size for dim in (qk, v))
    held_bytes = rows * (qk_bytes + sums_qk * v_bytes)
    room = gpu.shared_memory - SMALL_BUFFER_BYTES - held_bytes - base.stages * tokens * qk_bytes
    v_stages = min(room // (tokens * v_bytes), base.stages)
    room -= v_stages * tokens * v_bytes
    rearranges_mask = not holds_keys and 0 < rearranging_bytes(problem, tokens) <= room
    sums_both = sums_qk and sums_v
    return SweepConfig(
        **vars(replace(base, block_m=rows, rearranges_mask=rearranges_mask)),
        holds_keys=holds_keys,
        sums_qk=sums_qk,
        sums_v=sums_v,
        v_stages=v_stages,
        consumer_registers=MOST_CONSUMER_REGISTERS if sums_both else CONSUMER_REGISTERS,
        frugal=sums_both and _registers(columns, tokens) > TILE_REGISTERS,
    )
