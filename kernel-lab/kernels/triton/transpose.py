"""out[column, row] = x[row, column].

The kernel only says where a tile comes from and where it goes. Triton sees that the two are contiguous along different
axes, and turns the tile over in shared memory, which transpose.cu does by hand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from reference.checks import check_matrix

from .common import readable

SIDE, WARPS = 64, 8


@triton.jit
def transpose_kernel(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    # Neighbouring programs go down x, so that the writes are the side that stays in order.
    tiles_down = (rows - 1) // HEIGHT + 1
    row = (tl.program_id(0) % tiles_down).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) // tiles_down).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    tl.store(out + column * rows + row, tl.load(x + row * columns + column, inside), inside)


def triton_transpose(x: Tensor) -> Tensor:
    """A copy of a matrix with its rows as columns."""
    check_matrix(x)
    x = readable("x", x)
    rows, columns = x.shape
    out = x.new_empty(columns, rows)
    # A thin matrix would leave most of a square tile empty.
    short = min(triton.next_power_of_2(max(min(rows, columns), 1)), SIDE)
    height, width = (short, SIDE**2 // short) if rows < columns else (SIDE**2 // short, short)
    tiles = triton.cdiv(rows, height) * triton.cdiv(columns, width)
    with torch.cuda.device_of(x):
        transpose_kernel[(tiles,)](x, out, rows, columns, height, width, num_warps=WARPS)
    return out
