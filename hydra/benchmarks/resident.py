"""Decoding from a `ResidentCache`, beside dense attention over all its tokens. These workloads need a GPU."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Literal

import torch
from caches import DTYPE, HEAD_DIM, HEADS, KV_HEADS, random
from judges import output_judge, reference
from peers import decode_peers
from torch import Tensor

from hub_kernels.bench import Inputs, Workload, WrongResult

BUDGET = 4096
DENSE = "hydra, dense"
# Of the true attention that the best tokens of as many pages hold. With random keys, a blind choice gets about 0.65.
MIN_RECALL = 0.85

Mode = Literal["", "offload", "offload-cold"]
"""With offload, either every chosen page is on the GPU already, or none is."""


def workloads(kernel: ModuleType, suite: str) -> Iterator[Workload]:
    yield workload(kernel, 131072, "")
    if suite == "full":
        yield workload(kernel, 131072, "offload")
        yield workload(kernel, 131072, "offload-cold")


def filled(kernel: ModuleType, k: Tensor, v: Tensor, offload: bool, spare: int = 0) -> Any:
    cache = kernel.ResidentCache(1, KV_HEADS, HEAD_DIM, k.shape[2] + spare, budget=BUDGET, offload=offload)
    cache.append(k, v)
    return cache


def workload(kernel: ModuleType, keys: int, mode: Mode) -> Workload:
    def inputs() -> Inputs:
        k, v = random(1, KV_HEADS, keys), random(1, KV_HEADS, keys)
        return random(1, HEADS, 1), k, v, filled(kernel, k, v, bool(mode))

    def run(q: Tensor, k: Tensor, v: Tensor, cache: Any) -> Tensor:
        if mode == "offload-cold":  # Forgetting the pages is timed too.
            cache._state.pool.page_frames.fill_(-1)
            cache._state.pool.frame_pages.fill_(-1)
        return cache.attend(q)

    cudnn = decode_peers(1, None, torch.device("cuda"), compiled=False)["cuDNN SDPA"]
    peers = {
        "cuDNN SDPA, dense": lambda q, k, v, _: cudnn(q, k, v),
        DENSE: lambda q, k, v, _: kernel.hydra(q, k, v),
    }
    index_bytes, token_bytes = keys * HEAD_DIM * 5 // 16, min(keys, BUDGET) * 2 * HEAD_DIM * DTYPE.itemsize
    return Workload(
        name="-".join(filter(None, ["decode-resident", mode])),
        shape=f"H={HEADS} Hkv={KV_HEADS} D={HEAD_DIM} B=1 Tk={keys} budget={BUDGET} bfloat16",
        inputs=lambda count: [inputs() for _ in range(count)],
        run=run,
        judge=judge,
        bytes=KV_HEADS * (index_bytes + token_bytes),
        clocks=("device",) if mode else ("device", "call"),
        peers=peers,
        floor=plain_copy(KV_HEADS * token_bytes) if mode == "offload-cold" else None,
        peer_judge=lambda q, k, v, _: output_judge(reference(q, k, v)[0], DTYPE),
    )


def plain_copy(size: int) -> Callable[..., Tensor]:
    """Of one piece of pinned memory to the GPU."""
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return lambda *_: host.to("cuda", non_blocking=True)


def judge(q: Tensor, k: Tensor, v: Tensor, cache: Any) -> Callable[[Tensor], float]:
    """The cache must read a full budget of well-chosen tokens, and be exact over them."""
    weights = (q.view(KV_HEADS, -1, HEAD_DIM).float() @ k[0].float().mT * HEAD_DIM**-0.5).softmax(-1).sum(1)
    best = weights.view(KV_HEADS, -1, 16).sum(-1).topk(BUDGET // 16).values.sum(-1)

    def error(output: Tensor) -> float:
        read = cache.tokens_read()[0]
        if read.shape[1] != BUDGET or read.min() < 0 or not (read.diff() > 0).all():
            raise WrongResult(f"it did not read {BUDGET} different tokens")
        if (recall := (weights.gather(1, read).sum(-1) / best).min().item()) < MIN_RECALL:
            raise WrongResult(f"its tokens hold {recall:.2f} of the attention that the best pages do")
        chosen = (x.take_along_dim(read[None, :, :, None], 2) for x in (k, v))
        return output_judge(reference(q, *chosen)[0], DTYPE)(output)

    return error
