"""The launch before a pass with an `attn_mask`. `_device.cells` says what it is for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._call.arguments import Extras
from .._common import runtime
from .._common.integers import ceil_div
from .._common.launcher import Launcher
from .._device.cells import CELL, MARKED_CELLS, hydra_mark_cells
from . import records
from .layouts import BackwardCall, ForwardCall, cells_layout, mask_shape


@dataclass(frozen=True)
class CellsConfig:
    mask_aligned: bool
    stages: int = 1


class Cells:
    def __init__(self, call: ForwardCall | BackwardCall) -> None:
        mask = call.extras.attn_mask
        _, heads, queries, keys = mask_shape(mask)
        self.layout = cells_layout(mask)
        self.blocks = math.prod(self.layout.shape[:3]) * ceil_div(keys, MARKED_CELLS.value * CELL.value)
        self.launcher = Launcher(
            hydra_mark_cells,
            CellsConfig(mask_aligned=call.problem.mask_aligned),
            call.device,
            mask=records.attn_mask_of(call.problem, call.extras, queries, keys),
            heads=heads,
        )

    def mark(self, extras: Extras, stream: int) -> Extras:
        """Return the extras with their `mask_cells`."""
        extras = extras._replace(mask_cells=runtime.allocate(*self.layout))
        if self.blocks:
            self.launcher.run(self.blocks, stream, extras=extras)
        return extras
