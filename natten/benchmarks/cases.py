"""The problems that natten is timed on."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from peers import FLEX, FULL_SDPA, UNFUSED, Sizes

from hub_kernels.bench import Clock

Option = Literal["rpb", "padded", "circular"]
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    grid: Sizes
    heads: int
    head_dim: int
    window: int | Sizes
    stride: int | Sizes = 1
    dilation: int | Sizes = 1
    dtype: torch.dtype = torch.bfloat16
    clocks: tuple[Clock, ...] = ("device",)
    quick: bool = False
    spread: float = 1.0  # the standard deviation of the scores
    tasks: tuple[bool, ...] = (False, True)  # whether to train
    peers: tuple[str, ...] = (FULL_SDPA, FLEX)
    option: Option | None = None
    v_dim: int | None = None
    extras: int = 0  # The additional keys.
    precision: str | None = None
    channels_first: bool = False  # The inputs are views of `[B, C, *grid]`.

    @property
    def geometry(self) -> list[Sizes]:
        """The window, stride and dilation of each axis."""
        return [(x,) * len(self.grid) if isinstance(x, int) else x for x in (self.window, self.stride, self.dilation)]

    @property
    def table(self) -> Sizes:
        return self.heads, *(2 * size - 1 for size in self.geometry[0])

    @property
    def description(self) -> str:
        grid, window, stride, dilation = ("x".join(map(str, each)) for each in (self.grid, *self.geometry))
        return (
            f"B={self.batch} grid={grid} H={self.heads} D={self.head_dim}{f' Dv={self.v_dim}' * bool(self.v_dim)} "
            f"window={window} stride={stride} dilation={dilation}{f' additional={self.extras}' * bool(self.extras)} "
            f"spread={self.spread:g} {DTYPE_NAMES[self.dtype]}"
        )


BACKBONE = Case("na-backbone", 64, (56, 56), 4, 32, 7, quick=True)
VIDEO = Case("na-video-strided", 1, (30, 48, 80), 24, 128, (18, 24, 24), (16, 8, 8), clocks=("call",))
# The feature upsampler NAF, from 28x28 to 448x448 with 384 channels.
NAF = Case("na-naf", 1, (448, 448), 4, 64, 9, dilation=16, tasks=(False,), peers=(UNFUSED,), v_dim=96)
SMALL = Case("na-small", 1, (32, 32), 2, 32, 7, dtype=torch.float32, quick=True)
GPU_CASES = [
    Case("na-client-7", 1, (64, 64), 8, 64, 7, clocks=("device", "call"), quick=True),
    Case("na-client-13", 1, (64, 64), 8, 64, 13),
    Case("na-client-21", 1, (64, 64), 8, 64, 21),
    Case("na-client-33", 1, (64, 64), 8, 64, 33, quick=True),
    replace(BACKBONE, peers=(FULL_SDPA, FLEX, UNFUSED)),
    Case("na-hourglass", 8, (128, 128), 4, 64, 7),
    Case("na-dilated", 8, (128, 128), 4, 64, 7, dilation=4),
    Case("na-volume", 1, (16, 64, 64), 8, 64, (3, 5, 5)),
    Case("na-volume-fp32", 1, (16, 64, 64), 8, 64, (3, 5, 5), dtype=torch.float32, peers=()),
    Case("na-fp32", 1, (64, 64), 8, 64, 13, dtype=torch.float32),
    Case("na-fp16", 1, (64, 64), 8, 64, 21, dtype=torch.float16, tasks=(False,)),
    Case("na-huge-scores", 1, (64, 64), 8, 64, 21, spread=40.0, tasks=(False,)),
    Case("na-sequence", 1, (32768,), 1, 128, 2048, quick=True),
    Case("na-image", 1, (256, 256), 24, 128, 80, clocks=("call",)),
    Case("na-image-strided", 1, (256, 256), 24, 128, 80, 16, clocks=("call",)),
    Case("na-video", 1, (30, 48, 80), 24, 128, (18, 24, 24), clocks=("call",)),
    VIDEO,
    replace(VIDEO, name="na-video-text", extras=256, peers=()),
    replace(VIDEO, name="na-video-8bit", precision="fp8", tasks=(False,), peers=()),
    replace(VIDEO, name="na-video-sliding-8bit", stride=1, precision="fp8", tasks=(False,), peers=()),
    Case("na-decoder", 1, (16, 64, 96), 8, 64, 11),
    Case("na-image-dim72", 4, (128, 128), 16, 72, 32, clocks=("call",)),
    replace(NAF, dtype=torch.float32, channels_first=True),
    replace(NAF, name="na-naf-bf16"),
]
CPU_CASES = [
    SMALL,
    replace(SMALL, name="na-small-text", extras=16, quick=False, peers=()),
    Case("na-small-8bit", 1, (32, 32), 2, 64, 16, precision="fp8", tasks=(False,), peers=()),
    Case("na-small-volume", 1, (6, 12, 12), 2, 32, (3, 5, 5), (1, 2, 2), (2, 1, 1), dtype=torch.float32),
]
