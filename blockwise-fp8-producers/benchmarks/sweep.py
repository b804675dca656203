"""Time the linear layers' tuning rules against their alternatives. docs/tuning.md says how to read the tables."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from types import ModuleType
from typing import Any

import _tool
from products import UNEVEN, Case, Dense, Experts

from hub_kernels.bench.sweep_command import main
from hub_kernels.bench.sweeps import Sweep, internal, the_opposite

PORTABLE = "_gpu.portable.plan"
HOPPER = "_gpu.hopper.plan"
NO_CUBLAS = {"_gpu.cublas.is_faster": False}

WEIGHTS = ((24576, 4096), (4096, 12288), (7168, 2048), (1536, 7168))
FEW_ROWS: list[Case] = [Dense(rows, n, k) for (n, k), rows in product(WEIGHTS, (4, 56))]
SOME_ROWS: list[Case] = [Dense(rows, n, k) for (n, k), rows in product(WEIGHTS, (128, 320, 640, 1024))]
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
        stages = plan.stages_for(tiles.block_m, tiles.block_n, resident, gpu)
        return tiles._replace(stages=min(max(stages, 2), plan.MAX_STAGES))

    splits = {max(choice.splits // 2, 1), choice.splits, 2 * choice.splits} if problem.is_dense else {1}
    heights = {choice.block_m} if problem.is_dense else {max(choice.block_m // 2, plan.MIN_ROWS), choice.block_m}
    for block_m, block_n, count in product(sorted(heights), (64, 128), sorted(splits)):
        blocks = problem.row_tiles(block_m) * -(-problem.columns // block_n) * count
        resident = min(-(-blocks // gpu.multiprocessors), 256 // block_n)
        yield fitted(choice._replace(block_m=block_m, block_n=block_n, splits=count), resident)
    yield from (choice._replace(stages=stages) for stages in (3, 4, 6, 8))


def hopper_shapes(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    plan = internal(kernel, HOPPER)
    heights = {choice.tile_rows} if problem.rows <= plan.FLAT_ROWS else {plan.FLAT_ROWS, plan.TALL_ROWS}
    for tile_rows, splits in product(sorted(heights), plan.SPLITS if problem.is_dense else (1,)):
        shape = plan.Shape(tile_rows, splits=splits)
        if plan.can_split(problem, shape, gpu, blocks_per_multiprocessor=2):
            yield shape
    if plan.TALL_ROWS in heights:
        yield from (plan.Shape(plan.TALL_ROWS, parts=2, paired=paired) for paired in {False, problem.is_dense})


def hopper_tilings(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    """Vary each setting alone."""
    most = internal(kernel, HOPPER).most_stages(choice, choice.staged, gpu)
    yield from (replace(choice, stages=stages) for stages in range(3 if choice.splits == 1 else 4, most + 1))
    yield from (replace(choice, prefetched_groups=groups) for groups in (0, 4))
    yield replace(choice, band=2 * choice.band)
    yield replace(choice, evicts_weight=not choice.evicts_weight)
    yield replace(choice, signals_early=not choice.signals_early)


def describe_tiling(tiling: Any) -> str:
    flags = [name for name in ("evicts_weight", "signals_early") if getattr(tiling, name)]
    return " ".join([f"s{tiling.stages} p{tiling.prefetched_groups} band {tiling.band}", *flags])


SWEEPS = [
    Sweep(
        name="tiles",
        summary="the portable kernel's tiles, splits and stages",
        rule=f"{PORTABLE}.plan",
        cases=FEW_ROWS + FEW_ROUTED,
        candidates=portable_tiles,
        describe=lambda tiles: f"{tiles.block_m}x{tiles.block_n} {tiles.splits} splits s{tiles.stages}",
        held={**NO_CUBLAS, "_gpu.hopper.launch.has_kernel": False},
    ),
    Sweep(
        name="hopper-shape",
        summary="the Hopper kernel's tiles and splits",
        rule=f"{HOPPER}.shape_of",
        cases=FEW_ROWS + SOME_ROWS + MANY_ROWS[::2] + FEW_ROUTED + MANY_ROUTED,
        candidates=hopper_shapes,
        describe=lambda shape: (
            f"{shape.tile_rows}x{128 * shape.parts} {shape.splits} splits" + " paired" * shape.paired
        ),
        held=NO_CUBLAS,
    ),
    Sweep(
        name="hopper-tiling",
        summary="the Hopper kernel's stages, prefetching, order of work, and hints",
        rule=f"{HOPPER}.plan",
        cases=FEW_ROWS + MANY_ROWS[::2] + FEW_ROUTED + MANY_ROUTED[-1:],
        candidates=hopper_tilings,
        describe=describe_tiling,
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
