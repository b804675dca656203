"""The portable family, and the rules for its tiles. They follow from the sizes of registers and shared memory."""

from __future__ import annotations

import torch

from ..._common.dims import Dim
from ..._common.families import Accepted
from ..._common.gpu import Gpu
from ..._device.sparse_gradients.products import hydra_sparse_products
from ..._device.sparse_gradients.scores import hydra_sparse_scores
from .chunks import Backward, Kernel
from .problem import Config, Problem

# A team's terms are added as one, so larger teams need fewer atomic additions. fp32 has room only for small ones.
MAX_MEMBERS = {2: 128, 4: 32}
# With at least this much shared memory, a block has room for tiles that are twice as large.
ROOMY = 160 * 1024


def prepare(problem: Problem, gpu: Gpu) -> Accepted:
    members = problem.members(MAX_MEMBERS[problem.dtype.itemsize])
    scores = Kernel(hydra_sparse_scores, scores_config(problem, gpu, members))
    products = Kernel(hydra_sparse_products, products_config(problem, gpu, members))
    return Accepted("portable", (scores.config, products.config), Backward(problem, gpu, scores, products).run)


def scores_config(problem: Problem, gpu: Gpu, members: int) -> Config:
    fp32 = problem.dtype is torch.float32
    block_h = members if gpu.is_hopper else min(members, 64)
    return Config(
        dim=problem.dim,
        value_dim=problem.value_dim,
        members=members,
        block_h=block_h,
        block_n=64 if fp32 else 128,
        block_d=min(Dim.padded(problem.dim).tile, 32 if fp32 else 64),
        warps=8 if block_h >= 64 else 4,
        stages=4 if gpu.is_hopper else 3,
        sweeps=False,
        precision=problem.precision,
    )


def products_config(problem: Problem, gpu: Gpu, members: int) -> Config:
    fp32 = problem.dtype is torch.float32
    wide = not fp32 and members >= 64 and gpu.shared_memory >= ROOMY
    tall = not fp32 and (members < 64 or gpu.is_hopper)
    return Config(
        dim=problem.dim,
        value_dim=problem.value_dim,
        members=members,
        block_h=members,
        block_n=64 if tall else 32,
        block_d=min(Dim.padded(problem.dim).tile, 128 if wide else 64),
        warps=8 if members >= 64 else 4,
        stages=2 if members == 128 and not gpu.is_hopper else 3,
        precision=problem.precision,
    )
