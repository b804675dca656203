"""Time natten's tuning rules against their alternatives. docs/tuning.md says how to read the tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any, Literal

import _tool
import torch
from torch import Tensor

from hub_kernels.bench import Inputs
from hub_kernels.bench.sweep_command import main
from hub_kernels.bench.sweeps import Sweep, describe_family, internal, the_opposite, with_gradients

SCHEDULE = "_gpu.portable.plan.schedule"
HOPPER_PAYS = "_gpu.hopper.plan.pays"
STRIPS_PAY = "_gpu.strips.plan.pays"

# Each entry of these two has the rows, columns, warps and stages of a tile.
TILES = [(64, 32, 4, 2), (64, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 2)]
# fp32 must stay below 64 rows, for the reason that `schedule` gives.
FP32_TILES = [(32, 16, 2, 2), (32, 32, 2, 2), (32, 32, 4, 2)]
REGISTER_LIMITS = (None, 80, 96, 128, 168)


@dataclass(frozen=True)
class Case:
    batch: int
    grid: tuple[int, ...]
    heads: int
    head_dim: int
    window: tuple[int, ...]
    stride: int = 1
    dtype: torch.dtype = torch.bfloat16
    option: Literal["rpb", "padded", "circular"] | None = None
    train: bool = False

    @property
    def description(self) -> str:
        grid, window = ("x".join(map(str, sizes)) for sizes in (self.grid, self.window))
        words = [
            f"B={self.batch} grid={grid} H={self.heads} D={self.head_dim} window={window} stride={self.stride}",
            str(self.dtype).removeprefix("torch."),
            self.option,
        ]
        return " ".join(filter(None, words))

    def inputs(self, device: torch.device) -> Inputs:
        """Return the padding mask or None, then q, k, v, the bias if any, and in training the output's gradient."""
        random = partial(torch.randn, device=device, dtype=self.dtype)
        shape = self.batch, *self.grid, self.heads, self.head_dim
        tensors = [random(shape) for _ in range(3)]
        if self.option == "rpb":
            tensors.append(random(self.heads, *(2 * size - 1 for size in self.window)))
        if self.train:
            tensors.append(random(shape))
        padding = None
        if self.option == "padded":
            padding = torch.zeros(self.batch, *self.grid, dtype=torch.bool, device=device)
            padding[..., 3 * self.grid[-1] // 4 :] = True
        return padding, *tensors

    def run(self, kernel: ModuleType, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        padding, *tensors = inputs
        options = {"stride": self.stride, "key_padding_mask": padding, "circular": self.option == "circular"}

        def attend(q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None = None) -> Tensor:
            return kernel.neighborhood_attention_generic(q, k, v, self.window, rpb=rpb, **options)

        return with_gradients(attend, *tensors) if self.train else attend(*tensors)


def image(head_dim: int, window: int, **changes: Any) -> Case:
    return Case(batch=2, grid=(96, 96), heads=8, head_dim=head_dim, window=(window, window), **changes)


def volume(head_dim: int, window: tuple[int, int, int], **changes: Any) -> Case:
    return Case(batch=1, grid=(16, 48, 48), heads=4, head_dim=head_dim, window=window, **changes)


def sequence(length: int, window: int) -> Case:
    return Case(batch=1, grid=(length,), heads=4, head_dim=128, window=(window,))


OPTION_CASES = [image(32, 7, option="rpb"), image(32, 7, option="padded"), image(32, 7, option="circular")]
TILE_CASES = [
    *(image(dim, window) for dim, window in product((32, 64, 128), (7, 13, 33))),
    *(image(128, 48, stride=stride) for stride in (1, 16)),
    image(64, 48),
    image(256, 13),
    volume(64, (3, 5, 5)),
    image(32, 7, option="rpb"),
    image(64, 13, dtype=torch.float32),
]
REGISTER_CASES = [
    *(image(dim, window) for dim, window in product((32, 64), (7, 13, 33))),
    *(volume(dim, (3, 5, 5)) for dim in (32, 64)),
    *OPTION_CASES,
    image(32, 3, option="rpb"),
    image(128, 48, stride=16),
]
FAMILY_CASES = [
    *(image(128, window, stride=stride) for window, stride in product((16, 24, 32, 48, 64), (1, 16))),
    *(sequence(length, window) for length, window in product((4096, 32768), (256, 512, 2048))),
    *(volume(128, (8, 24, 24), stride=stride) for stride in (1, 8)),
    *(image(dim, window) for dim, window in product((64, 72, 256), (24, 32, 48, 64))),
]
STRIP_CASES = [
    Case(batch=batch, grid=(56, 56), heads=4, head_dim=dim, window=(window, window))
    for batch, dim, window in product((64, 8), (32, 64), (7, 3, 5, 9, 11))
]


def other_tiles(kernel: ModuleType, choice: Any, problem: Any, role: Any, gpu: Any) -> Iterator[Any]:
    """Yield each shape of tiles with no limit on registers, by addresses and, if it can be, through tensor maps."""
    tuning = internal(kernel, "_gpu.portable.tuning")
    for shape in FP32_TILES if problem.element_size == 4 else TILES:
        yield tuning.Tiles(*shape)
        if tuning.can_map(problem, role, gpu):
            yield tuning.Tiles(*shape, tma=True)


def other_limits(kernel: ModuleType, choice: Any, *arguments: Any) -> list[Any]:
    return [choice._replace(registers=limit) for limit in REGISTER_LIMITS]


def describe_tiles(tiles: Any) -> str:
    words = [
        f"{tiles.rows}x{tiles.columns} w{tiles.warps} s{tiles.stages}",
        "tma" if tiles.tma else "",
        f"r{tiles.registers}" if tiles.registers else "",
    ]
    return " ".join(filter(None, words))


def role_sweeps(prefix: str, role_name: str, result: str) -> list[Sweep]:
    """Return the sweeps of one portable kernel's tiles and of its limit on registers."""
    train = role_name != "FORWARD"
    tiles = Sweep(
        name=f"{prefix}-tiles",
        summary=f"the portable kernel's tiles for {result}",
        rule=SCHEDULE,
        cases=[replace(case, train=train) for case in TILE_CASES],
        candidates=other_tiles,
        describe=describe_tiles,
        applies=lambda problem, role, gpu: role.name == role_name,
        held={HOPPER_PAYS: False, STRIPS_PAY: False},
    )
    registers = replace(
        tiles,
        name=f"{prefix}-registers",
        summary=f"the portable kernel's limit on registers for {result}",
        cases=[replace(case, train=train) for case in REGISTER_CASES],
        candidates=other_limits,
    )
    return [tiles, registers]


def family_sweep(direction: str) -> Sweep:
    backward = direction == "backward"
    return Sweep(
        name=f"{direction}-family",
        summary=f"portable or Hopper kernels for the {direction} pass",
        rule=HOPPER_PAYS,
        cases=[replace(case, train=backward) for case in FAMILY_CASES],
        candidates=the_opposite,
        describe=describe_family,
        applies=lambda problem, config, *others: config.transposed == backward,
    )


def strip_sweep(direction: str) -> Sweep:
    backward = direction == "backward"
    return Sweep(
        name=f"{direction}-strips",
        summary=f"portable or strip kernels for the {direction} pass",
        rule=STRIPS_PAY,
        cases=[replace(case, train=backward) for case in STRIP_CASES],
        candidates=the_opposite,
        describe=lambda strips: "strips" if strips else "portable",
        applies=lambda call, is_backward: is_backward == backward,
    )


SWEEPS = [
    *role_sweeps("forward", "FORWARD", "the output"),
    *role_sweeps("query", "QUERIES", "the queries' gradients"),
    *role_sweeps("key", "KEYS", "the keys' gradients"),
    family_sweep("forward"),
    family_sweep("backward"),
    strip_sweep("forward"),
    strip_sweep("backward"),
    Sweep(
        name="strip-warps",
        summary="the warps of a block of the forward strip kernel",
        rule="_gpu.strips.plan.warps_for",
        cases=STRIP_CASES,
        candidates=lambda *arguments: (1, 2, 4),
        held={STRIPS_PAY: True},
    ),
]

if __name__ == "__main__":
    main(SWEEPS, _tool.load, _tool.KERNEL)
