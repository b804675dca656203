"""The warp-specialised family for Hopper, in Gluon.

Its kernels are imported when a prepared call first runs, where `_common.trust` catches what a changed Gluon raises.
"""

from __future__ import annotations

from typing import Any

from ..._common.families import Accepted, Declined, Run, lazily
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from .chunks import Backward, Kernel
from .problem import Config, Problem

NAME = "Hopper"
MAX_MEMBERS = 128
# The kernel of scores has room for so many heads' queries and output gradients.
MAX_HELD_HEADS = 64
PIECE = 64
SLICE = 3 * PIECE
# The barriers and the buffers' alignment take less than this many bytes.
RESERVED_SHARED_MEMORY = 1024
MAX_SCORE_STAGES = 6
MAX_PRODUCT_STAGES = 4
# An instruction's atomic additions then fill whole lines of the L2.
ADJACENT_COLUMNS = 32


def prepare(problem: Problem, gpu: Gpu) -> Accepted | Declined:
    if not gpu.is_hopper:
        return Declined(NAME, "they need compute capability 9.0")
    if problem.dtype.itemsize != 2:
        return Declined(NAME, "they take only 16-bit tensors")
    if problem.dim % 8 or problem.value_dim % 8:
        return Declined(NAME, "they copy 16 bytes at a time, so both dims must be multiples of 8")
    if not pays(problem):
        return Declined(NAME, "the rows would fill less than half of a slice")
    return accept(problem, gpu)


def pays(problem: Problem) -> bool:
    return 2 * problem.dim >= SLICE


def accept(problem: Problem, gpu: Gpu) -> Accepted:
    scores = scores_config(problem, gpu)
    products = products_config(problem, gpu)

    def prepare_kernels(*_: Any) -> Run:
        from ..._device.sparse_gradients.hopper_products import hydra_hopper_sparse_products
        from ..._device.sparse_gradients.hopper_scores import hydra_hopper_sparse_scores

        kernels = Kernel(hydra_hopper_sparse_scores, scores), Kernel(hydra_hopper_sparse_products, products)
        return Backward(problem, gpu, *kernels).run

    return Accepted(NAME, (scores, products), lazily(prepare_kernels))


def scores_config(problem: Problem, gpu: Gpu) -> Config:
    members = problem.members(MAX_MEMBERS)
    block_h = min(members, MAX_HELD_HEADS)
    block_n = 128
    held = 2 * block_h * ceil_div(problem.dim, PIECE) * PIECE
    return Config(
        dim=problem.dim,
        value_dim=problem.value_dim,
        members=members,
        block_h=block_h,
        block_n=block_n,
        block_d=PIECE,
        warps=4,  # These are the first consumer's. The kernel adds the others.
        stages=min(_stages_that_fit(gpu, held, stage=block_n * PIECE), MAX_SCORE_STAGES),
    )


def products_config(problem: Problem, gpu: Gpu) -> Config:
    members = problem.members(MAX_MEMBERS)
    block_n = 64
    stages = _stages_that_fit(gpu, held=2 * members * SLICE, stage=block_n * (2 * members + SLICE))
    return Config(
        dim=problem.dim,
        value_dim=problem.value_dim,
        members=members,
        block_h=members,
        block_n=block_n,
        block_d=SLICE,
        warps=4,
        stages=min(stages, MAX_PRODUCT_STAGES),
        adjacent=ADJACENT_COLUMNS,
    )


def _stages_that_fit(gpu: Gpu, held: int, stage: int) -> int:
    """The sizes count 16-bit elements."""
    return ((gpu.shared_memory - RESERVED_SHARED_MEMORY) // 2 - held) // stage
