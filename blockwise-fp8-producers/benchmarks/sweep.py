"""Time the linear layers' tuning rules against their alternatives. docs/tuning.md says how to read the tables."""

from collections.abc import Iterator
from itertools import product
from types import ModuleType
from typing import Any

import _tool
from products import UNEVEN, Case, Dense, Experts

from hub_kernels.bench.sweep_command import main
from hub_kernels.bench.sweeps import Sweep, describe_family, internal, the_opposite

PORTABLE = "_gpu.portable.plan"
HOPPER = "_gpu.hopper.plan"
NO_CUBLAS = {"_gpu.cublas.is_faster": False}

WEIGHTS = ((24576, 4096), (4096, 12288), (7168, 2048), (1536, 7168))
FEW_ROWS: list[Case] = [Dense(rows, n, k) for (n, k), rows in product(WEIGHTS, (4, 56))]
SOME_ROWS: list[Case] = [Dense(rows, n, k) for (n, k), rows in product(WEIGHTS, (128, 320, 1024))]
MANY_ROWS: list[Case] = [Dense(rows, n, k) for (n, k), rows in product(WEIGHTS, (2048, 6144))]
FEW_ROUTED: list[Case] = [
    Experts(UNEVEN[16:], 4096, 7168, capacity=128),
    Experts(UNEVEN, 7168, 2048, capacity=128),
    Experts((1, 0) * 8, 2048, 768, capacity=None),
]
MANY_ROUTED: list[Case] = [
    Experts(UNEVEN, 4096, 2048, capacity=512),
    *(Experts(tuple(factor * count for count in UNEVEN), 4096, 2048, capacity=None) for factor in (1, 3, 16)),
]


def portable_tiles(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    """Vary the shape and the splits together, and then each other setting alone."""
    plan = internal(kernel, PORTABLE)

    def fitted(tiles: Any, resident: int) -> Any:
        stages = plan.stages_for(tiles.block_m, tiles.block_n, resident, gpu) // tiles.unroll
        return tiles._replace(stages=min(max(stages, 2), plan.MAX_STAGES))

    splits = {max(choice.splits // 2, 1), choice.splits, 2 * choice.splits} if problem.is_dense else {1}
    heights = {choice.block_m} if problem.is_dense else {max(choice.block_m // 2, plan.MIN_ROWS), choice.block_m}
    for block_m, block_n, count in product(sorted(heights), (64, 128), sorted(splits)):
        blocks = problem.row_tiles(block_m) * -(-problem.columns // block_n) * count
        resident = min(-(-blocks // gpu.multiprocessors), 256 // block_n)
        yield fitted(choice._replace(block_m=block_m, block_n=block_n, splits=count), resident)
    yield from (choice._replace(stages=stages) for stages in (3, 4, 6, 8))
    yield choice._replace(unroll=2, stages=max(choice.stages // 2, 2))
    if choice.prefetched_groups:
        yield from (choice._replace(prefetched_groups=groups) for groups in (0, 16))


def describe_tiles(tiles: Any) -> str:
    shape = f"{tiles.block_m}x{tiles.block_n}"
    return f"{shape} {tiles.splits} splits s{tiles.stages} u{tiles.unroll} p{tiles.prefetched_groups}"


def hopper_tiles(kernel: ModuleType, choice: Any, *_: Any) -> Iterator[Any]:
    yield from (choice._replace(parts=parts, staged_parts=staged) for parts, staged in ((1, 1), (2, 1), (2, 2)))
    yield from (choice._replace(band=band) for band in (8, 32))


SWEEPS = [
    Sweep(
        name="tiles",
        summary="the portable kernel's tiles, splits, stages, unrolling and prefetching",
        rule=f"{PORTABLE}.plan",
        cases=FEW_ROWS + FEW_ROUTED,
        candidates=portable_tiles,
        describe=describe_tiles,
        held={**NO_CUBLAS, f"{HOPPER}.is_faster": False},
    ),
    Sweep(
        name="hopper-tiles",
        summary="the width of the Hopper kernel's tiles, its room for results, and the order of its work",
        rule=f"{HOPPER}.plan",
        cases=MANY_ROWS + SOME_ROWS[1::3] + MANY_ROUTED[-1:],
        candidates=hopper_tiles,
        describe=lambda tiles: f"128x{128 * tiles.parts} staged {tiles.staged_parts} band {tiles.band}",
        held={**NO_CUBLAS, f"{HOPPER}.is_faster": True},
    ),
    Sweep(
        name="family",
        summary="the portable or the Hopper kernel",
        rule=f"{HOPPER}.is_faster",
        cases=SOME_ROWS + FEW_ROUTED[:2] + MANY_ROUTED,
        candidates=the_opposite,
        describe=describe_family,
        held=NO_CUBLAS,
    ),
    Sweep(
        name="cublas",
        summary="torch's blockwise matmul or our kernels",
        rule="_gpu.cublas.is_faster",
        cases=SOME_ROWS + MANY_ROWS,
        candidates=the_opposite,
        describe=lambda is_torchs: "cuBLAS" if is_torchs else "ours",
    ),
]

if __name__ == "__main__":
    main(SWEEPS, _tool.load, _tool.KERNEL)
