"""Running the passes of a call, each of which scores some queries and then chooses their keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._call.top_keys import Indexer, positions_of
from ..._common import runtime
from ..._common.integers import ceil_div
from ..._common.launcher import Launcher
from ..._common.parameters import INT32, per_call, pointer
from ..._device.top_keys.choose import hydra_top_keys_list, hydra_top_keys_mark, hydra_top_keys_maxima
from . import plan
from .records import Call, Sizes


class Passes:
    """A call with one family's scoring kernel, of which `blocks` should run on each multiprocessor."""

    def __init__(self, call: Call, kernel: Any, config: plan.ScoreConfig, blocks: int) -> None:
        problem, gpu, device, operands, job = call
        self.call = call
        self.members = config.members
        self.groups = problem.sequences * ceil_div(problem.queries, config.members)
        self.blocks = blocks * gpu.multiprocessors
        self.score = Launcher(kernel, config, device, operands=operands, job=job)
        self.list = Launcher(
            hydra_top_keys_list,
            plan.list_config(problem, gpu),
            device,
            job=job,
            members=config.members,
            lists=pointer("lists", torch.int32),
            count=problem.top_k,
            is_marked=per_call("is_marked", INT32),
        )
        spread = plan.spread_config(problem, gpu)
        self.maxima = Launcher(hydra_top_keys_maxima, spread, device, job=job, members=config.members)
        self.mark = Launcher(hydra_top_keys_mark, spread, device, job=job, members=config.members, count=problem.top_k)
        self.loaded = False

    def run(self, indexer: Indexer, max_keys: int, lists: Tensor, stream: int) -> None:
        """`max_keys` is at most the number of positions."""
        if not self.loaded:
            self._load()
        groups, pitch, tiles = plan.cut_into_passes(self.groups, self.members, max_keys, self.call.problem.top_k)
        scratch = runtime.allocate((groups * self.members * pitch,), (1,), torch.int32)
        positions = positions_of(indexer)
        parts = self.mark.config.parts
        for first in range(0, self.groups, groups):
            sizes = Sizes(indexer.k.shape[0], positions, max_keys, first, min(groups, self.groups - first), pitch)
            rows = sizes.groups * self.members
            blocks = min(ceil_div(rows * tiles, plan.MIN_TILES_PER_BLOCK), self.blocks)
            self.score.run(blocks, stream, indexer=indexer, sizes=sizes, scratch=scratch)
            spreads = self.list.config.holds_list and plan.spreads(rows, max_keys, parts, self.call.gpu)
            if spreads:
                self.maxima.run(rows * parts, stream, indexer=indexer, sizes=sizes, scratch=scratch)
                self.mark.run(rows * parts, stream, indexer=indexer, sizes=sizes, scratch=scratch)
            self.list.run(
                rows, stream, indexer=indexer, sizes=sizes, scratch=scratch, lists=lists, is_marked=int(spreads)
            )

    def _load(self) -> None:
        """Compile now the kernels for long rows, which a growing cache would otherwise stop for."""
        if self.list.config.holds_list:
            self.maxima.load()
            self.mark.load()
        self.loaded = True
