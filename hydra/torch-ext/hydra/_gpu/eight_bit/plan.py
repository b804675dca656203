"""What the kernels of `precision="fp8"` are compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from ..._common.dims import Dim
from ..._common.eight_bit.formats import ITEM_ROWS, TILE
from ..._common.eight_bit.tuning import AttentionTuning, QuantiseTuning
from ..problem import Layout, Problem


@dataclass(frozen=True)
class Shared:
    qk: Dim
    v: Dim
    group: int
    tokens_first: bool
    indirect: bool
    page_size: int = 0
    dependent_launch: bool = True


@dataclass(frozen=True)
class QuantiseConfig(QuantiseTuning, Shared):
    q_aligned: bool = True
    kv_aligned: bool = True
    block_heads: int = 4  # A block takes one tile of so many heads.


@dataclass(frozen=True)
class AttentionConfig(AttentionTuning, Shared):
    block_m: int = ITEM_ROWS
    block_n: int = TILE
    item_parts: int = 1  # The geometry of the 16-bit kernel reads these three.
    mask_aligned: bool = False
    has_sink_tokens: bool = False


def _shared(problem: Problem) -> Shared:
    return Shared(
        qk=Dim.padded(problem.head_dim),
        v=Dim.padded(problem.value_dim),
        group=problem.group,
        tokens_first=problem.options.tokens_first,
        indirect=problem.indirect,
    )


def quantise_config(problem: Problem) -> QuantiseConfig:
    return QuantiseConfig(
        **vars(_shared(problem)),
        q_aligned=problem.q_layout >= Layout.ROWS_ALIGNED,
        kv_aligned=problem.kv_layout >= Layout.ROWS_ALIGNED,
    )


def attention_config(problem: Problem) -> AttentionConfig:
    return AttentionConfig(**vars(_shared(problem)))
