# Generated from common/gpu.py by `scripts/run sync`. Edit that file, not this one.
"""A GPU, as plans see it."""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # Bytes that one block may use.
    bandwidth: float = 0.0  # Bytes per second, or 0 if it is unknown.

    @property
    def is_hopper(self) -> bool:
        """Whether it has warpgroup matrix products. The tuning rules also come from such GPUs."""
        return self.capability == (9, 0)

    @property
    def uses_tma(self) -> bool:
        """Whether kernels read through tensor maps. Later GPUs have them too, but none has been tested."""
        return self.is_hopper

    @property
    def uses_dependent_launch(self) -> bool:
        """Whether a kernel starts while the one before ends. Later GPUs can too, but none has been tested."""
        return self.is_hopper

    @property
    def has_fp8(self) -> bool:
        """Whether it converts e4m3 in hardware."""
        return self.capability >= (8, 9)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether its tensor cores keep their sums outside the registers, as data-centre Blackwell's do."""
        return self.capability[0] in (10, 11)

    @property
    def has_async_products(self) -> bool:
        """Whether its tensor cores read their operands from shared memory while the threads go on."""
        return self.is_hopper or self.has_tensor_memory
