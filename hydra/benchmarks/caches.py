"""Decoding workloads on the caches of a server: paged, FP8 and ragged. They need a GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from judges import output_judge, reference
from peers import decode_peers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hub_kernels.bench import Inputs, Workload
from hub_kernels.bench.reading import read, read_pages

DTYPE, FP8 = torch.bfloat16, torch.float8_e4m3fn
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
SCALE = 1 / 32  # of the FP8 cache


def workloads(kernel: ModuleType, suite: str) -> Iterator[Workload]:
    yield paged(kernel, "decode-paged", batch=16, keys=8192, page_size=16, dtype=DTYPE)
    yield fp8(kernel, keys=131072)
    yield ragged(kernel, [512] * 31 + [65536])
    if suite == "full":
        yield paged(kernel, "decode-paged-fp8", batch=16, keys=8192, page_size=16, dtype=FP8)


def paged(kernel: ModuleType, name: str, batch: int, keys: int, page_size: int, dtype: torch.dtype) -> Workload:
    """torch has no peer that reads pages."""
    pages, lengths = batch * keys // page_size, torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    scales = {"k_scale": SCALE, "v_scale": SCALE} if dtype == FP8 else {}

    def inputs() -> Inputs:
        pools = (random(pages, page_size, KV_HEADS, dtype=dtype) for _ in range(2))
        return random(batch, 1, HEADS), *pools, torch.randperm(pages, device="cuda").int().view(batch, -1)

    def judge(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Callable[[Tensor], float]:
        dense = (x.to(DTYPE)[table.long()].flatten(1, 2).transpose(1, 2) for x in (k, v))
        return output_judge(reference(q.transpose(1, 2), *dense, **scales)[0].transpose(1, 2), DTYPE)

    def run(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        return kernel.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, **scales)

    shape = f"B={batch} Tk={keys} shuffled pages of {page_size} {str(dtype).removeprefix('torch.')}"
    return _workload(
        name, shape, inputs, run, judge, batch, batch * keys, dtype, lambda _, *cache: read_pages(*cache), {}
    )


def fp8(kernel: ModuleType, keys: int) -> Workload:
    def inputs() -> Inputs:
        k, v = (random(1, KV_HEADS, keys, dtype=FP8) for _ in range(2))
        return random(1, HEADS, 1), k, v, k.to(DTYPE) * SCALE, v.to(DTYPE) * SCALE

    def run(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        return kernel.hydra(q, k, v, k_scale=SCALE, v_scale=SCALE)

    def judge(q: Tensor, *caches: Tensor) -> Callable[[Tensor], float]:
        return output_judge(reference(q, *caches[2:])[0], DTYPE)

    cudnn = decode_peers(1, None, torch.device("cuda"), compiled=False)["cuDNN SDPA"]
    peers = {"cuDNN SDPA on bf16": lambda q, *caches: cudnn(q, *caches[2:])}
    shape = f"B=1 Tk={keys} float8_e4m3fn"
    return _workload("decode-fp8", shape, inputs, run, judge, 1, keys, FP8, lambda _, k, v, *rest: read(k, v), peers)


def ragged(kernel: ModuleType, lengths: list[int]) -> Workload:
    """The peer is told the lengths on the host, and makes one call for each length."""
    on_device, batch = torch.tensor(lengths, dtype=torch.int32, device="cuda"), len(lengths)
    runs = [(slice(lengths.index(n), lengths.index(n) + lengths.count(n)), n) for n in dict.fromkeys(lengths)]

    def inputs() -> Inputs:
        k, v = torch.empty(2, batch, KV_HEADS, max(lengths), HEAD_DIM, dtype=DTYPE, device="cuda")
        for rows, length in runs:
            k[rows, :, :length].normal_()
            v[rows, :, :length].normal_()
        return random(batch, HEADS, 1), k, v, *(random(1, KV_HEADS, sum(lengths)) for _ in range(2))

    def by_length(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda q, k, v, *_: torch.cat([attention(q[r], k[r, :, :n], v[r, :, :n]) for r, n in runs])

    def judge(*given: Tensor) -> Callable[[Tensor], float]:
        return output_judge(by_length(lambda *qkv: reference(*qkv)[0])(*given), DTYPE)

    def run(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        return kernel.hydra(q, k, v, kv_lengths=on_device)

    def floor(*given: Tensor) -> None:
        read(given[3], given[4])  # as many bytes, in one piece

    peers = {"SDPA for each length": by_length(partial(scaled_dot_product_attention, enable_gqa=True))}
    shape = "Tk=" + "+".join(f"{rows.stop - rows.start}x{length}" for rows, length in runs) + " bfloat16"
    return _workload("decode-ragged", shape, inputs, run, judge, batch, sum(lengths), DTYPE, floor, peers)


def _workload(
    name: str,
    shape: str,
    inputs: Callable[[], Inputs],
    run: Callable[..., Tensor],
    judge: Callable[..., Callable[[Tensor], float]],
    batch: int,
    tokens: int,
    dtype: torch.dtype,
    floor: Callable[..., None],
    peers: dict[str, Callable[..., Tensor]],
) -> Workload:
    moved = 2 * HEAD_DIM * (batch * HEADS * DTYPE.itemsize + tokens * KV_HEADS * dtype.itemsize)
    shape = f"H={HEADS} Hkv={KV_HEADS} D={HEAD_DIM} {shape}"
    return Workload(
        name, shape, lambda count: [inputs() for _ in range(count)], run, judge, moved, peers=peers, floor=floor
    )


def random(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    x = torch.randn(*shape, HEAD_DIM, device="cuda", dtype=DTYPE)
    return (x / SCALE).to(FP8) if dtype == FP8 else x
