"""Time hydra's tuning rules against their alternatives. docs/tuning.md says how to read the tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product
from types import ModuleType
from typing import Any

import _tool
import latent_sweeps
import torch
from torch import Tensor

from hub_kernels.bench import Inputs
from hub_kernels.bench.sweep_command import main
from hub_kernels.bench.sweeps import Sweep, describe_family, internal, the_opposite, with_gradients

PORTABLE = "_gpu.portable.plan"
HOPPER = "_gpu.hopper.plan"
ONLY_PORTABLE = {f"{HOPPER}.forward_pays": False, f"{HOPPER}.listed_pays": False, f"{HOPPER}.backward_pays": False}

BLOCKS_PER_MULTIPROCESSOR = (1, 2, 4)
DECODE_STAGES = (3, 4, 6)
# Each entry of these two has the rows, keys, warps and stages of a tile.
PREFILL_TILES = [
    (16, 32, 4, 2),
    (32, 32, 4, 2),
    (64, 32, 4, 2),
    (64, 64, 4, 2),
    (64, 64, 4, 3),
    (128, 64, 8, 2),
    (128, 64, 8, 3),
    (128, 128, 8, 2),
    (128, 128, 8, 3),
]
GRADIENT_TILES = [
    (32, 16, 4, 2),
    (64, 32, 4, 2),
    (64, 32, 8, 2),
    (64, 64, 4, 2),
    (64, 64, 4, 3),
    (64, 64, 8, 2),
    (128, 32, 8, 2),
    (128, 64, 8, 2),
]
# With more rows, fp32 would use Hopper's asynchronous products, whose registers ptxas before 13.3 may reuse too early.
MAX_FP32_ROWS = 32


@dataclass(frozen=True)
class Case:
    """A causal call in FlashAttention's order of dims."""

    batch: int
    keys: int
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None  # Only training takes one.
    dtype: torch.dtype = torch.bfloat16
    window: int = 0
    fp8: bool = False
    page_size: int = 0
    ragged: bool = False  # The rows' lengths are on the device, and rise evenly to `keys`.
    train: bool = False
    decoding: int = 0  # This many more rows have one query. The batch is then packed.

    @property
    def description(self) -> str:
        words = [
            f"B={self.batch} H={self.heads} Hkv={self.kv_heads} Tq={self.queries} Tk={self.keys} D={self.head_dim}",
            f"Dv={self.value_dim}" if self.value_dim else "",
            "fp8" if self.fp8 else str(self.dtype).removeprefix("torch."),
            f"window={self.window}" if self.window else "",
            f"page={self.page_size}" if self.page_size else "",
            "ragged" if self.ragged else "",
            f"and {self.decoding} decoding" if self.decoding else "",
        ]
        return " ".join(filter(None, words))

    def inputs(self, device: torch.device) -> Inputs:
        random = partial(torch.randn, device=device, dtype=self.dtype)
        q = random(self.batch, self.queries, self.heads, self.head_dim)
        rows = self.batch + self.decoding
        k, v = (random(rows, self.keys, self.kv_heads, self.head_dim) for _ in range(2))
        if self.train:
            v = v[..., : self.value_dim].contiguous()
            return q, k, v, random(*q.shape[:-1], v.shape[-1])
        lengths = table = None
        if self.fp8:
            k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
        if self.page_size:
            k, v = (x.view(-1, self.page_size, self.kv_heads, self.head_dim) for x in (k, v))
            table = torch.randperm(len(k), device=device, dtype=torch.int32).view(rows, -1)
        if self.ragged:
            lengths = torch.arange(1, self.batch + 1, device=device, dtype=torch.int32) * self.keys // self.batch
        if self.decoding:
            q = random(self.batch * self.queries + self.decoding, self.heads, self.head_dim)
            lengths = torch.full((rows,), self.keys, device=device, dtype=torch.int32)
            starts = torch.tensor([0, *accumulate([self.queries] * self.batch + [1] * self.decoding)], device=device)
            return q, k, v, lengths, table, starts.int()
        return q, k, v, lengths, table

    def run(self, kernel: ModuleType, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        mask = {"causal": True, "window_size": (self.window - 1, -1)}
        if self.train:
            return with_gradients(partial(kernel.flash_attn_func, **mask), *inputs)
        q, k, v, lengths, table, *starts = inputs
        if self.decoding:
            paged = {
                "seqused_k": lengths,
                "block_table": table,
                "max_seqlen_q": self.queries,
                "max_seqlen_k": self.keys,
            }
            return kernel.flash_attn_varlen_func(q, k, v, *starts, cu_seqlens_k=None, **paged, **mask)
        return kernel.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, **mask)


def prefill(batch: int, tokens: int, **changes: Any) -> Case:
    return Case(batch, keys=tokens, queries=tokens, **changes)


def training(batch: int, tokens: int, **changes: Any) -> Case:
    return prefill(batch, tokens, train=True, **changes)


# With 8 KV heads on 132 multiprocessors, these batches fall on both sides of each threshold of the load.
DECODE_BATCHES = (1, 4, 9, 11, 13, 15, 16, 19, 27, 31, 50, 100)
DECODE_CASES = [
    *(Case(batch, keys) for batch, keys in product(DECODE_BATCHES, (1024, 8192))),
    *(Case(batch, 4096, head_dim=dim) for batch, dim in product((1, 11, 19), (64, 256))),
    *(Case(batch, 4096, queries=queries) for batch, queries in product((5, 19), (8, 16))),
    *(Case(batch, 8192, fp8=True) for batch in (1, 19)),
    *(Case(batch, 8192, window=1024, page_size=16, ragged=True) for batch in (19, 27)),
    Case(4, 4096, dtype=torch.float32),
]
SMALL_DECODE_CASES = [Case(batch, keys) for batch, keys in product((1, 2, 4, 8), (1024, 8192))]
SHORT_CACHE_CASES = [
    Case(batch, keys, heads=heads, kv_heads=kv_heads)
    for (batch, heads, kv_heads), keys in product(((11, 32, 8), (7, 128, 8), (19, 64, 1), (50, 64, 1)), (130, 300, 600))
]
MERGE_CASES = [
    *(replace(case, queries=queries) for case, queries in product(SMALL_DECODE_CASES, (1, 4))),
    *(Case(2, 8192, queries, window=window, page_size=16) for queries, window in product((1, 4), (128, 1024))),
]
SHARES_CASES = [
    *(Case(batch, 8192, ragged=True, page_size=page) for batch, page in product((2, 7, 16, 64), (0, 16))),
    *(Case(16, keys, ragged=True) for keys in (512, 2048)),
    *(Case(16, 8192, ragged=True, window=window) for window in (1024, 2048)),
    *(Case(16, 8192, ragged=True, page_size=page, fp8=True) for page in (0, 16)),
    Case(16, 8192, ragged=True, page_size=1),
    Case(2, 8192, ragged=True, queries=16),
]
LONG_DECODE_CASES = [
    *(Case(1, 131072, fp8=fp8) for fp8 in (False, True)),
    Case(4, 32768, heads=64),
    *(Case(batch, 16384, ragged=True, page_size=16, fp8=fp8) for batch, fp8 in product((16, 64), (False, True))),
    Case(32, 8192, ragged=True),
]
CHUNK_CASES = [Case(batch, 8192, queries=queries) for batch, queries in product((1, 4), (32, 96, 256, 640))]
PREFILL_CASES = [
    *(prefill(1, tokens, head_dim=dim) for tokens, dim in product((1024, 4096, 8192), (64, 128, 256))),
    *CHUNK_CASES,
    prefill(1, 8192, window=1024),
    prefill(1, 2048, dtype=torch.float32),
]
GRADIENT_CASES = [
    *(training(1, tokens, head_dim=dim) for tokens, dim in product((1024, 4096), (64, 128, 256))),
    training(1, 4096, kv_heads=32, head_dim=192, value_dim=128),
    training(1, 4096, heads=8, kv_heads=4, head_dim=512),
    training(1, 1024, dtype=torch.float32),
]
TRAINING_CASES = [
    *(training(batch, tokens) for batch, tokens in product((1, 4), (256, 512, 1024, 2048, 4096))),
    *(training(1, tokens, kv_heads=32) for tokens in (512, 2048)),
    training(1, 8192, window=512),
]
UNFUSED_CASES = [
    *(training(8192 // tokens, tokens, head_dim=dim) for tokens, dim in product((512, 2048, 8192), (64, 256))),
    training(1, 8192, kv_heads=32, head_dim=192, value_dim=128),
    training(1, 8192, heads=8, kv_heads=4, head_dim=512),
]
FORWARD_FAMILY_CASES = [
    *(prefill(batch, tokens) for batch, tokens in product((1, 16), (80, 140, 200, 280, 512, 2048))),
    *(prefill(1, 2048, head_dim=dim) for dim in (64, 256)),
    *CHUNK_CASES,
]
MIXED_CASES = [
    Case(1, keys, queries=queries, page_size=16, decoding=decoding, fp8=fp8)
    for (keys, queries, decoding), fp8 in product(((8192, 2048, 60), (8192, 256, 60), (32768, 64, 3)), (False, True))
]
LISTED_FAMILY_CASES = [
    *(Case(batch, 8192, queries=queries, page_size=16, ragged=True) for batch, queries in product((1, 16), (1, 8, 20))),
    *(Case(1, keys, queries=200, fp8=True) for keys in (256, 8192)),
    *MIXED_CASES,
]


def planner_rules(kernel: ModuleType, choice: Any, *others: Any) -> Iterator[Any]:
    yield from (choice._replace(waves=waves) for waves in range(1, choice.waves))
    yield from (choice._replace(thin_cost=cost) for cost in (0.3, 0.45, 0.8, 1.0))
    yield from (choice._replace(item_keys=keys) for keys in (128, 768))


def decode_tiles(kernel: ModuleType, problem: Any, gpu: Any) -> list[Any]:
    tuning = internal(kernel, "_gpu.portable.tuning")
    warps_by_key_bytes = {tuning.TINY: (1, 2), tuning.SMALL: (2, 4), tuning.NARROW: (4,), tuning.WIDE: (4,)}
    return [
        tuning.decode_tiles(problem, gpu, key_bytes, warps)
        for key_bytes, counts in warps_by_key_bytes.items()
        for warps in counts
    ]


def split_schedules(choice: Any, tiles: Any, items: int, gpu: Any) -> Iterator[Any]:
    """Yield schedules with no splits, and with as many as give each multiprocessor a few blocks."""
    filling = [max(blocks * gpu.multiprocessors // items, 1) for blocks in BLOCKS_PER_MULTIPROCESSOR]
    for splits in (*filling, 1):
        yield choice._replace(tiles=tiles, max_splits=splits, split_keys=tiles.keys, shares=False, exclusive=False)


def decode_schedules(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    for tiles in decode_tiles(kernel, problem, gpu):
        yield from split_schedules(choice, tiles, problem.items(tiles.rows), gpu)


def shared_schedules(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    for tiles, blocks in product(decode_tiles(kernel, problem, gpu), BLOCKS_PER_MULTIPROCESSOR):
        if problem.rows <= tiles.rows:
            shares = max(blocks * gpu.multiprocessors // problem.kv_heads, 1)
            yield choice._replace(tiles=tiles, max_splits=shares, split_keys=tiles.keys, shares=True, exclusive=False)
    yield from split_schedules(choice, choice.tiles, problem.items(choice.tiles.rows), gpu)


def schedules_in_flight(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    """Vary all that sets the bytes in flight, and keep the choice between shares and splits."""
    each_split = problem.kv_heads if choice.shares else problem.sequences
    for tiles, stages, blocks in product(decode_tiles(kernel, problem, gpu), DECODE_STAGES, (1, 2, 4, 8)):
        if 4 <= blocks * tiles.warps <= 16:  # Fewer warps leave a scheduler idle, and more lack registers.
            splits = max(blocks * gpu.multiprocessors // each_split, 1)
            staged = choice._replace(tiles=tiles._replace(stages=stages), max_splits=splits, split_keys=tiles.keys)
            yield staged._replace(exclusive=False)
            if blocks == 1:
                yield staged._replace(exclusive=True)


def listed_pipelines(kernel: ModuleType, choice: Any, problem: Any) -> Iterator[Any]:
    """Yield rings of tiles half as long. These are all that fit in shared memory at head dim 128."""
    keys = choice.block_n // 2
    for more in (-1, 0) if problem.fp8 else (-1, 0, 1):
        yield replace(choice, block_n=keys, edge_n=keys, stages=2 * choice.stages + more)


def usable_tiles(like: Any, shapes: list[tuple[int, int, int, int]], problem: Any) -> list[Any]:
    return [tiles for tiles in map(like._make, shapes) if not problem.full_fp32 or tiles.rows <= MAX_FP32_ROWS]


def prefill_schedules(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    for tiles in usable_tiles(choice.tiles, PREFILL_TILES, problem):
        yield from split_schedules(choice, tiles, problem.items(tiles.rows), gpu)


def gradient_tiles(kernel: ModuleType, choice: Any, problem: Any, gpu: Any) -> Iterator[Any]:
    """Vary one kernel's tiles at a time, since the two run one after the other."""
    for_queries, for_keys = choice
    for tiles in usable_tiles(for_queries, GRADIENT_TILES, problem):
        yield for_queries, tiles
        yield tiles, for_keys


def sweep_pipelines(kernel: ModuleType, choice: Any, *others: Any) -> Iterator[Any]:
    """Vary one kernel at a time, with one stage of values fewer, a stage more of both, or tiles half as long."""
    for index, config in enumerate(choice):
        for changes in ({"v_stages": 1}, {"stages": 3, "v_stages": 3}, {"block_n": max(config.block_n // 2, 32)}):
            yield *choice[:index], replace(config, **changes), *choice[index + 1 :]


def team_sizes(kernel: ModuleType, choice: int, problem: Any, *others: Any) -> list[int]:
    return [size for size in range(1, problem.group + 1) if problem.group % size == 0]


def describe_tiles(tiles: Any) -> str:
    return f"{tiles.rows}x{tiles.keys} w{tiles.warps} s{tiles.stages}"


def describe_schedule(schedule: Any) -> str:
    tiles = describe_tiles(schedule.tiles) + (" exclusive" if schedule.exclusive else "")
    if schedule.shares:
        return f"{tiles}, {schedule.max_splits} shares"
    if schedule.max_splits == 1:
        return f"{tiles}, unsplit"
    return f"{tiles}, {schedule.max_splits} splits of {schedule.split_keys}+"


SWEEPS = [
    Sweep(
        name="decode",
        summary="tiles and splits for a few queries",
        rule=f"{PORTABLE}.schedule",
        cases=DECODE_CASES,
        candidates=decode_schedules,
        describe=describe_schedule,
    ),
    Sweep(
        name="bandwidth",
        summary="tiles, stages and blocks for decoding on long caches",
        rule=f"{PORTABLE}.schedule",
        cases=LONG_DECODE_CASES,
        candidates=schedules_in_flight,
        describe=describe_schedule,
    ),
    Sweep(
        name="decode-registers",
        summary="the limit on a decoding thread's registers",
        rule=f"{PORTABLE}.register_limit",
        cases=[*SMALL_DECODE_CASES, *(Case(batch, 4096, fp8=fp8) for batch, fp8 in product((19, 100), (False, True)))],
        candidates=lambda *_: (None, 128, 168, 255),
        describe=lambda limit: f"{limit} registers" if limit else "no limit",
    ),
    Sweep(
        name="merge",
        summary="merging splits in the last block, or in a second kernel",
        rule=f"{PORTABLE}.in_place_pays",
        cases=MERGE_CASES,
        candidates=the_opposite,
        describe=lambda in_place: "last block" if in_place else "second kernel",
    ),
    Sweep(
        name="unsplit",
        summary="whether to split a few hundred keys",
        rule=f"{PORTABLE}.unsplit_keys",
        cases=SHORT_CACHE_CASES,
        candidates=lambda *_: (0, 1024),
        describe=lambda keys: f"one block up to {keys} keys",
    ),
    Sweep(
        name="shares",
        summary="shares or splits for rows of different lengths",
        rule=f"{PORTABLE}.schedule",
        cases=SHARES_CASES,
        candidates=shared_schedules,
        describe=describe_schedule,
    ),
    Sweep(
        name="prefill",
        summary="the portable kernel's tiles and splits for many queries",
        rule=f"{PORTABLE}.schedule",
        cases=PREFILL_CASES,
        candidates=prefill_schedules,
        describe=describe_schedule,
        held=ONLY_PORTABLE,
    ),
    Sweep(
        name="gradient-tiles",
        summary="the portable tiles for the queries' gradients / for the keys'",
        rule=f"{PORTABLE}.gradient_tiles",
        cases=GRADIENT_CASES,
        candidates=gradient_tiles,
        describe=lambda both: " / ".join(map(describe_tiles, both)),
        held=ONLY_PORTABLE,
    ),
    Sweep(
        name="teams",
        summary="query heads for each block of the portable keys' kernel",
        rule=f"{PORTABLE}.team_size",
        cases=TRAINING_CASES,
        candidates=team_sizes,
        held=ONLY_PORTABLE,
    ),
    Sweep(
        name="forward-family",
        summary="portable or Hopper kernels for the forward pass",
        rule=f"{HOPPER}.forward_pays",
        cases=FORWARD_FAMILY_CASES,
        candidates=the_opposite,
        describe=describe_family,
    ),
    Sweep(
        name="listed-family",
        summary="portable or Hopper kernels for pages, FP8 and mixed batches",
        rule=f"{HOPPER}.listed_pays",
        cases=LISTED_FAMILY_CASES,
        candidates=the_opposite,
        describe=describe_family,
    ),
    Sweep(
        name="listed-tiles",
        summary="the tiles of keys and the stages of the Hopper kernel on a work list",
        rule=f"{HOPPER}.listed_config",
        cases=[*MIXED_CASES, prefill(1, 8192, page_size=16), prefill(128, 208, page_size=16)],
        candidates=listed_pipelines,
        describe=lambda config: f"{config.block_m}x{config.block_n} s{config.stages}",
        held={f"{HOPPER}.listed_pays": True},
    ),
    Sweep(
        name="work-list",
        summary="the planner's waves of splits, and its estimates of time",
        rule="_gpu.work_list.rules_of",
        cases=MIXED_CASES,
        candidates=planner_rules,
        describe=lambda rules: f"{rules.waves} waves, thin {rules.thin_cost}, start {rules.item_keys}",
    ),
    Sweep(
        name="dividing",
        summary="a mixed batch's single queries on the work list, or in the decoding kernel",
        rule="_gpu.choose.dividing_pays",
        cases=MIXED_CASES,
        candidates=the_opposite,
        describe=lambda divided: "decoding kernel" if divided else "work list",
    ),
    Sweep(
        name="backward-family",
        summary="portable or Hopper kernels for the backward pass",
        rule=f"{HOPPER}.backward_pays",
        cases=[*TRAINING_CASES, *UNFUSED_CASES],
        candidates=the_opposite,
        describe=describe_family,
    ),
    Sweep(
        name="hopper-fusing",
        summary="one Hopper kernel for the backward pass, or one for each side",
        rule=f"{HOPPER}.fuses",
        cases=[training(1, tokens, head_dim=dim) for tokens, dim in product((2048, 8192), (72, 96, 128))],
        candidates=the_opposite,
        describe=lambda fused: "fused" if fused else "one for each side",
        held={f"{HOPPER}.backward_pays": True},
    ),
    Sweep(
        name="hopper-sweeps",
        summary="the streamed tiles and the stages of the Hopper kernels for each side's gradients",
        rule="_gpu.hopper.sweep_plan.sweep_configs",
        cases=UNFUSED_CASES,
        candidates=sweep_pipelines,
        describe=lambda configs: ", ".join(f"{x.block_m}x{x.block_n} s{x.stages}+{x.v_stages}" for x in configs),
        held={f"{HOPPER}.backward_pays": True},
    ),
    Sweep(
        name="hopper-teams",
        summary="query heads for each work item of the Hopper backward pass",
        rule=f"{HOPPER}.team_size",
        cases=TRAINING_CASES,
        candidates=team_sizes,
        held={f"{HOPPER}.backward_pays": True},
    ),
    *latent_sweeps.SWEEPS,
]

if __name__ == "__main__":
    main(SWEEPS, _tool.load, _tool.KERNEL)
