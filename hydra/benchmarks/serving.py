"""A server's step: one causal `flash_attn_varlen_func` call for a batch of decoding requests and chunks of prompts."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from itertools import accumulate
from types import ModuleType
from typing import NamedTuple

import torch
from judges import output_judge, reference
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hub_kernels.bench import Inputs, Workload

DTYPE = torch.bfloat16
FP8 = torch.float8_e4m3fn
FP8_SCALE = 1 / 32
FLASH3 = "FlashAttention-3"
FLASH3_FP8 = "FlashAttention-3 with q already in FP8"

Request = tuple[int, int]
"""Its queries and its keys. The keys include those of the queries."""


class Layout(NamedTuple):
    """The heads of a model, and how its cache holds them."""

    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int | None = 16
    """With None, the keys are packed as the queries are."""
    cache_dtype: torch.dtype = DTYPE

    @property
    def scales(self) -> dict[str, float]:
        return {"k_scale": FP8_SCALE, "v_scale": FP8_SCALE} if self.cache_dtype == FP8 else {}


PAGED = Layout()
PAGED_FP8 = Layout(cache_dtype=FP8)
SMALL = Layout(heads=8, kv_heads=2, head_dim=64)

RUNNING = [(1, 512 + 249 * index) for index in random.Random(0).sample(range(64), 64)]
# A prompt takes the place of the request of median length.
STILL_RUNNING = [request for request in RUNNING if request != sorted(RUNNING)[32]]
MIXED = [*STILL_RUNNING, (2048, 8192)]
SMALL_MIXED = [(1, 300), (1, 77), (40, 200)]

GPU_CASES: dict[str, tuple[list[Request], Layout]] = {
    "serve-prefill": ([(8192, 8192)], PAGED),
    "serve-chunks": ([(2048, 8192)] * 4, PAGED),
    "packed-chunks": ([(2048, 8192)] * 4, Layout(page_size=None)),
    "serve-extend": ([(64, 32768)] * 4, PAGED),
    "serve-short": ([(200, 200)] * 128, PAGED),
    "serve-mixed": (MIXED, PAGED),
    "serve-mixed-small": ([*STILL_RUNNING, (256, 16384)], PAGED),
    "serve-decode": (RUNNING, PAGED),
    "serve-prefill-fp8": ([(8192, 8192)], PAGED_FP8),
    "serve-mixed-fp8": (MIXED, PAGED_FP8),
    "serve-decode-fp8": (RUNNING, PAGED_FP8),
}
CPU_CASES: dict[str, tuple[list[Request], Layout]] = {
    "serve-small": (SMALL_MIXED, SMALL),
    "serve-small-fp8": (SMALL_MIXED, SMALL._replace(cache_dtype=FP8)),
    "packed-small": (SMALL_MIXED, SMALL._replace(page_size=None)),
}


def workloads(kernel: ModuleType, device: torch.device) -> Iterator[Workload]:
    cases = GPU_CASES if device.type == "cuda" else CPU_CASES
    for name, (requests, layout) in cases.items():
        yield workload(kernel, requests, device=device, layout=layout, name=name)


def workload(
    kernel: ModuleType,
    requests: Sequence[Request],
    *,
    device: torch.device,
    layout: Layout = PAGED,
    name: str = "serve",
) -> Workload:
    """Return the workload of one call for `requests`, in their order.

    Its floor reads the keys and values of the decoding requests, and does the arithmetic of the others.
    """
    if not requests or not all(1 <= queries <= keys for queries, keys in requests):
        raise ValueError(f"requests must be pairs with 1 <= queries <= keys, got {requests}")
    step = Step(requests, layout, device)
    on_gpu = device.type == "cuda"

    def run(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, *_: Tensor) -> Tensor:
        return kernel.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=step.q_starts,
            cu_seqlens_k=step.k_starts,
            max_seqlen_q=step.most_queries,
            max_seqlen_k=step.most_keys,
            causal=True,
            block_table=table,
            **layout.scales,
        )

    peers = {}
    if on_gpu and find_spec("flash_attn_interface"):
        peers[FLASH3_FP8 if layout.cache_dtype == FP8 else FLASH3] = _flash3(step)
    prompts = [request for request in requests if request[0] > 1]
    query_bytes = sum(step.queries) * layout.heads * DTYPE.itemsize
    key_bytes = sum(step.keys) * layout.kv_heads * layout.cache_dtype.itemsize
    return Workload(
        name=name,
        shape=_shape(requests, layout),
        inputs=lambda count: [step.inputs() for _ in range(count)],
        run=run,
        judge=step.judge,
        bytes=2 * layout.head_dim * (query_bytes + key_bytes),
        peers=peers,
        floor=_reading_floor(step) if on_gpu and 1 in step.queries else None,
        floor_flops=_flops(prompts, layout),
        flops=_flops(requests, layout) if prompts else None,
        unjudged=[FLASH3_FP8],
    )


class Step:
    """The lengths of a batch, which all its sets of inputs share."""

    def __init__(self, requests: Sequence[Request], layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.queries = [queries for queries, _ in requests]
        self.keys = [keys for _, keys in requests]
        self.most_queries = max(self.queries)
        self.most_keys = max(self.keys)
        self.q_starts = torch.tensor([0, *accumulate(self.queries)], dtype=torch.int32, device=device)
        self.k_starts = torch.tensor([0, *accumulate(self.keys)], dtype=torch.int32, device=device)

    def inputs(self) -> Inputs:
        """Return q, k, v and the table, then the decoding requests' pages for the floor, and q for the peer."""
        layout = self.layout
        q = self._random(sum(self.queries), layout.heads, dtype=DTYPE)
        table = None
        decoding_pages = None
        if layout.page_size is None:
            rows: tuple[int, ...] = (sum(self.keys),)
        else:
            counts = [-(-keys // layout.page_size) for keys in self.keys]
            rows = (sum(counts), layout.page_size)
            pages = torch.randperm(sum(counts), device=self.device).int().split(counts)
            table = pad_sequence(list(pages), batch_first=True)
            decoding = [own for own, queries in zip(pages, self.queries, strict=True) if queries == 1]
            decoding_pages = torch.cat(decoding) if decoding else None
        k = self._random(*rows, layout.kv_heads, dtype=layout.cache_dtype)
        v = self._random(*rows, layout.kv_heads, dtype=layout.cache_dtype)
        return q, k, v, table, decoding_pages, q.to(layout.cache_dtype)

    def judge(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, *_: Tensor) -> Callable[[Tensor], float]:
        """Judge every row. The reference takes one request at a time, so it pads nothing and needs little memory."""
        expected = []
        for index, own_q in enumerate(q.split(self.queries)):
            qkv = (own_q, self._tokens(k, table, index), self._tokens(v, table, index))
            out, _ = reference(*(x.transpose(0, 1)[None] for x in qkv), **self.layout.scales)
            expected.append(out[0].transpose(0, 1))
        return output_judge(torch.cat(expected), DTYPE)

    def _tokens(self, cache: Tensor, table: Tensor | None, index: int) -> Tensor:
        if table is None:
            return cache.narrow(0, sum(self.keys[:index]), self.keys[index])
        # Not every release of torch can index an FP8 tensor.
        pages = cache.view(torch.uint8)[table[index].long()].view(cache.dtype)
        return pages.flatten(0, 1)[: self.keys[index]]

    def _random(self, *shape: int, dtype: torch.dtype) -> Tensor:
        x = torch.randn(*shape, self.layout.head_dim, device=self.device, dtype=DTYPE)
        return x.div_(FP8_SCALE).to(FP8) if dtype == FP8 else x


def _flops(requests: Sequence[Request], layout: Layout) -> int:
    pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in requests)
    return 4 * layout.heads * layout.head_dim * pairs


def _shape(requests: Sequence[Request], layout: Layout) -> str:
    decoding = [keys for queries, keys in requests if queries == 1]
    prompts = Counter(request for request in requests if request[0] > 1)
    parts = [f"{len(decoding)} decoding on {sum(decoding)} in all"] if decoding else []
    parts += [f"{count}x{queries} on {keys}" for (queries, keys), count in prompts.items()]
    cache = "packed" if layout.page_size is None else f"shuffled pages of {layout.page_size}"
    dtype = str(layout.cache_dtype).removeprefix("torch.")
    return f"H={layout.heads} Hkv={layout.kv_heads} D={layout.head_dim} {' + '.join(parts)} {cache} {dtype}"


def _reading_floor(step: Step) -> Callable[..., None]:
    from hub_kernels.bench.reading import read, read_pages  # This needs Triton.

    tokens = sum(keys for queries, keys in zip(step.queries, step.keys, strict=True) if queries == 1)

    def floor(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, pages: Tensor, *_: Tensor) -> None:
        if table is None:  # It reads as many bytes, in one piece.
            read(k[None, None, :tokens], v[None, None, :tokens])
        else:
            read_pages(k, v, pages)

    return floor


def _flash3(step: Step) -> Callable[..., Tensor]:
    """With an FP8 cache it needs an FP8 q, whose rounding is another problem than the one that the judge solves."""
    lengths = step.k_starts.diff()
    ones = torch.ones(len(step.keys), step.layout.kv_heads, device=step.device)
    descales = {}
    if step.layout.cache_dtype == FP8:
        descales = {"q_descale": ones, "k_descale": ones * FP8_SCALE, "v_descale": ones * FP8_SCALE}

    def peer(_: Tensor, k: Tensor, v: Tensor, table: Tensor | None, pages: Tensor | None, q: Tensor) -> Tensor:
        from flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache

        shared = {"cu_seqlens_q": step.q_starts, "max_seqlen_q": step.most_queries, "causal": True, **descales}
        if table is None:
            return flash_attn_varlen_func(q, k, v, cu_seqlens_k=step.k_starts, max_seqlen_k=step.most_keys, **shared)
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, page_table=table, **shared)

    return peer
