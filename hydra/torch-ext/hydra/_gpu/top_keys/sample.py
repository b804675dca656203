"""The problem on which `_common.trust` compares the two families of `top_keys`."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from ..._call.checks import FP8
from ..._call.top_keys import Indexer, positions_of
from ..._common import runtime
from . import plan
from .records import call_of

PAGES = 40
QUERIES = 5
HEADS = 64
DIM = 128
COUNT = 256
# With so few, each block goes round its slots, and on from one group of queries to the next.
MULTIPROCESSORS = 2


def sample(specialised: ModuleType, portable: ModuleType, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return which keys each kind of product chooses, as flags, from the Hopper kernel and from the portable one.

    The inputs are small integers, so all scores are exact, and both families must choose the same keys.
    """
    generator = torch.Generator(device).manual_seed(0)
    shapes = (2, QUERIES, HEADS, DIM), (PAGES, plan.TILE, DIM), (2, QUERIES, HEADS)
    q, k, weights = (torch.randint(-2, 3, shape, generator=generator, device=device).float() for shape in shapes)
    scales = torch.randint(1, 3, k.shape[:2], generator=generator, device=device).float()
    table = torch.stack([torch.randperm(PAGES, generator=generator, device=device) for _ in q])
    ends = torch.arange(2 * QUERIES, device=device).view(2, QUERIES) * 31 + PAGES * plan.TILE // 2
    pairs = []
    for q_dtype, k_dtype in ((FP8, FP8), (torch.bfloat16, FP8), (torch.bfloat16, torch.bfloat16)):
        indexer = Indexer(
            q=q.to(q_dtype),
            k=k.to(k_dtype),
            weights=weights,
            starts=None,
            ends=ends,
            k_scales=scales if k_dtype == FP8 else None,
            block_table=table,
        )
        call = call_of(indexer, COUNT)
        call = call._replace(gpu=call.gpu._replace(multiprocessors=MULTIPROCESSORS))
        flags = []
        for accept in (specialised.accept, portable.prepare):
            lists = q.new_empty((2, QUERIES, COUNT), dtype=torch.int32)
            stream = runtime.current_stream(q.get_device())
            accept(call, plan.MAX_MEMBERS).run(indexer, positions_of(indexer), lists, stream)
            flags.append((lists[..., None] == torch.arange(scales.numel(), device=device)).any(2).float())
        pairs.append((flags[0], flags[1]))
    return pairs
