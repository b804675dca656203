"""Launching the kernels that add a chunk's terms in a fixed order."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._common import runtime
from ..._common.dims import Dim
from ..._common.launcher import Launcher
from ..._common.parameters import ALIGNED, pointer
from ..._device.sparse_gradients.ordered import Sorted, hydra_add_sparse_carries, hydra_add_sparse_terms
from .problem import Problem

# `torch.sort` returns a key and a 64-bit slot for each entry, and takes about twice as much again while it runs.
SORTING_BYTES = 36


@dataclass(frozen=True)
class OrderedConfig:
    dim: int
    block_d: int
    stretch: int = 32  # It divides the slots of a list.
    warps: int = 1
    stages: int = 1


class OrderedSums:
    def __init__(self, problem: Problem) -> None:
        config = self.config = OrderedConfig(problem.dim, block_d=Dim.padded(problem.dim).tile)
        self.bytes_per_slot = problem.dim * problem.dtype.itemsize + 4 * problem.dim // config.stretch + SORTING_BYTES
        job = Sorted(
            keys=pointer("keys", torch.int32),
            carries=pointer("carries", torch.float32, ALIGNED),
            sums=pointer("sums", torch.float32, ALIGNED),
        )
        self.add_terms = Launcher(
            hydra_add_sparse_terms,
            config,
            problem.device,
            job=job,
            terms=pointer("terms", problem.dtype, ALIGNED),
            slots=pointer("slots", torch.int64),
        )
        self.add_carries = Launcher(hydra_add_sparse_carries, config, problem.device, job=job)

    def add(self, sums: Tensor, terms: Tensor, keys: Tensor, stream: int) -> None:
        """Add each row of `terms` to the row of `sums` that `keys` names."""
        config = self.config
        keys, slots = keys.flatten().sort(stable=True)
        stretches = len(keys) // config.stretch
        carries = runtime.allocate(*runtime.contiguous((stretches, config.dim), torch.float32))
        shared = {"keys": keys, "carries": carries, "sums": sums}
        self.add_terms.run(stretches, stream, terms=terms, slots=slots, **shared)
        self.add_carries.run(stretches, stream, **shared)
