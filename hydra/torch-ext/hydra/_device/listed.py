"""The portable forward pass over a work list."""

import triton
import triton.language as tl

from .._common.device.ptx import follow_previous_kernel
from .blocks import Call, attend_tiles
from .geometry import key_range_of, rows_of
from .sequences import sequence_at
from .softmax import finish
from .splits import save_split
from .tile_sources import Turns
from .work_list import QUEUES, draw, item_at, queues_of, scratch_of


@triton.jit
def by_list(call: Call, V: tl.constexpr) -> None:
    """Attend over one item after the other, until none is left. `call.grid` is the `WorkList`."""
    work_list = call.grid
    follow_previous_kernel(V)
    emptied = 0
    while emptied < QUEUES:
        number = draw(work_list, queues_of(work_list), emptied)
        if number < 0:
            emptied += 1
        else:
            item = item_at(work_list, number)
            sequence = sequence_at(call.batch, item.row, V)
            num_rows = sequence.queries * V.group
            key_range = key_range_of(sequence, item.first, tl.minimum(item.first + V.block_m, num_rows), call.mask, V)
            rows = rows_of(sequence, item.kv_head, item.first, num_rows, V.block_m, V)
            turns = Turns(first=item.split, stop=tl.cdiv(key_range.slots, V.edge_n), step=item.splits)
            state = attend_tiles(call, sequence, item.kv_head, rows, key_range, turns, V)
            if item.splits == 1:
                finish(state, call.results, rows, V)
            else:
                save_split(state, scratch_of(work_list, item), item.split, rows, V)
