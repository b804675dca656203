"""Writing rows into a latent cache on the GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._call.latent import is_quantised
from ..._call.latent_formats import FP8_FORMATS, Format
from ..._common import prepared, runtime
from ..._common.integers import next_power_of_two
from ..._common.launcher import Launcher
from ..._common.parameters import INT64, per_call, pointer
from ..._device.latent.write import Sizes, hydra_latent_write

# Each row looks for its slot among the later rows of its launch, so this bounds that work.
ROWS_PER_LAUNCH = 4096


@dataclass(frozen=True)
class WriteConfig:
    row: Format
    tile: int  # It holds the latent part.
    page_size: int
    dense: bool  # The elements of a row are adjacent, in the cache and in the input.
    dependent_launch: bool
    warps: int = 2
    stages: int = 1


def write_latent(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    index = cache.get_device()
    if index != runtime.current_device():
        with torch.cuda.device(index):
            return write_latent(cache, rows, slots)
    if cache.dtype is torch.int8:
        cache = cache.view(torch.uint8)
    pages, page_size, *_, width = cache.shape
    dense = cache.stride(-1) == 1 == rows.stride(-1)
    signature = write_latent, cache.device, cache.dtype, rows.dtype, slots.dtype, page_size, width, dense
    launcher = prepared.known.get(signature) or prepared.remember(signature, _launcher(cache, rows, slots, dense))
    sizes = Sizes(
        slots=pages * page_size,
        page_stride=cache.stride(0),
        row_stride=cache.stride(1),
        dim_stride=cache.stride(-1),
        input_stride=rows.stride(0),
        input_dim_stride=rows.stride(-1),
        slots_stride=slots.stride(0),
    )
    stream = runtime.current_stream(index)
    while len(slots) > ROWS_PER_LAUNCH:
        launcher.run(ROWS_PER_LAUNCH, stream, cache=cache, rows=rows, slots=slots, sizes=sizes)
        rows = rows[ROWS_PER_LAUNCH:]
        slots = slots[ROWS_PER_LAUNCH:]
    launcher.run(len(slots), stream, cache=cache, rows=rows, slots=slots, sizes=sizes)


def _launcher(cache: Tensor, rows: Tensor, slots: Tensor, dense: bool) -> Launcher:
    width = cache.shape[-1]
    row = FP8_FORMATS[width] if is_quantised(cache) else Format(latent=width, rope=0, value_dim=width)
    config = WriteConfig(
        row=row,
        tile=next_power_of_two(row.latent),
        page_size=cache.shape[1],
        dense=dense,
        dependent_launch=runtime.describe(cache.device).uses_dependent_launch,
    )
    return Launcher(
        hydra_latent_write,
        config,
        cache.device,
        cache=pointer("cache", cache),
        rows=pointer("rows", rows),
        slots=pointer("slots", slots),
        sizes=per_call("sizes", Sizes._make([INT64] * len(Sizes._fields))),
    )
