"""`top_keys` on the GPU: allocate the lists, and run the kernels that suit the number of keys."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._call.top_keys import Indexer, positions_of
from ..._common import runtime
from ..._common.families import Run
from . import choose, plan
from .records import call_of


class TopKeys:
    """The calls that share a signature. They may differ in the first dim of the keys, and in `max_keys`."""

    def __init__(self, indexer: Indexer, count: int) -> None:
        self.call = call_of(indexer, count)
        self.device_index = indexer.q.get_device()
        self.lists = runtime.contiguous((*indexer.q.shape[:-2], count), torch.int32)
        self.runs: dict[int, Run] = {}  # By the most queries in a group, which falls only for millions of keys.

    def run(self, indexer: Indexer, max_keys: int) -> Tensor:
        if self.device_index != runtime.current_device():
            with torch.cuda.device(self.device_index):
                return self.run(indexer, max_keys)
        lists = runtime.allocate(*self.lists)
        if lists.numel():
            max_keys = min(max_keys, positions_of(indexer))
            members = plan.max_members(max_keys, self.call.problem.top_k)
            run = self.runs.get(members) or self.runs.setdefault(members, choose.passes(self.call, members))
            run(indexer, max_keys, lists, runtime.current_stream(self.device_index))
        return lists


def prepare_top_keys(indexer: Indexer, count: int) -> Callable[[Indexer, int], Tensor]:
    return TopKeys(indexer, count).run
