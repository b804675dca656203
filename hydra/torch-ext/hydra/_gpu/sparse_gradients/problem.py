"""What the plans depend on, and what the kernels are compiled for. The numbers of queries and keys are in neither."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._call.sparse_gradients import SparseOperands
from ..._common.dims import MIN_TILE
from ..._common.integers import next_power_of_two
from ..._common.torch_state import tf32_allowed


class Problem(NamedTuple):
    heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    tf32: bool
    index_dtype: torch.dtype
    has_sinks: bool
    has_grad_lse: bool
    deterministic: bool
    device: torch.device

    @property
    def precision(self) -> str:
        """That of the portable products. The scores must round as the forward pass's, or the lse would not fit them.

        Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores.
        """
        if self.tf32:
            return "tf32"
        return "bf16x6" if self.dtype is torch.float32 else "ieee"

    def members(self, most: int) -> int:
        """Return how many heads a team has, with its padding."""
        return min(max(next_power_of_two(self.heads), MIN_TILE), most)


def problem_of(operands: SparseOperands, deterministic: bool) -> Problem:
    q = operands.q
    return Problem(
        heads=q.shape[1],
        dim=q.shape[2],
        value_dim=operands.out.shape[2],
        dtype=q.dtype,
        tf32=q.dtype is torch.float32 and tf32_allowed(),
        index_dtype=operands.indices.dtype,
        has_sinks=operands.sink_logits is not None,
        has_grad_lse=operands.grad_lse is not None,
        deterministic=deterministic,
        device=q.device,
    )


@dataclass(frozen=True)
class Config:
    """A kernel of scores or of products. Its tile has `block_h` heads, `block_n` keys and `block_d` columns."""

    dim: int
    value_dim: int
    members: int
    block_h: int
    block_n: int
    block_d: int
    warps: int
    stages: int
    sweeps: bool = True  # Whether a block takes all of an item's tiles of keys, and not just one.
    precision: str = ""  # Only the portable kernels have one.
    adjacent: int = 0  # Only Hopper's kernel of products has this: see its `term_layout`.
