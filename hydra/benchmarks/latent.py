"""Latent attention, over all of a row's keys or over listed ones. A key has 576 dims, of which 512 are the value."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from judges import MAX_GRADIENT_ERROR, output_judge, within
from torch import Tensor
from torch.nn.functional import pad

from hub_kernels.bench import Inputs, Workload

DTYPE = torch.bfloat16
FP8 = torch.float8_e4m3fn
DIM = 576
VALUE_DIM = 512
SCALE = DIM**-0.5
PAGE_SIZE = 64
FLOPS_OF_A_PAIR = 2 * (DIM + VALUE_DIM)  # This is for one query, head and key.
BACKWARD_PASSES = 2.5  # The backward pass counts as this many forward passes.
# In DeepSeek V3.2's FP8 format, a token has its value's codes, a scale for each 128 of them, and 64 dims in bf16.
FP8_PARTS = (VALUE_DIM, 16, 128)
# From this many heads times queries on, arithmetic binds decoding. Below it, reading does.
COMPUTE_BOUND_ROWS = 128
FLASH_MLA = "FlashMLA"
FLASH_MLA_SPARSE_HEADS = 64  # Its sparse kernels take no fewer, so it gets queries that are padded beforehand.
KEYS_PER_PART = 2**17  # The reference holds about this many keys in fp64 at a time.


class Dense(NamedTuple):
    """Causal decoding on shuffled pages."""

    heads: int
    lengths: Sequence[int]
    queries: int = 1

    def inputs(self, device: torch.device) -> Inputs:
        table, pages = shuffled_table(self.lengths, device)
        q = _random(device, len(self.lengths), self.queries, self.heads, DIM)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        return q, _random(device, pages, PAGE_SIZE, 1, DIM), table, lengths


class SparseDecode(NamedTuple):
    """Each query lists some of its batch row's keys, which lie in FP8 on shuffled pages."""

    heads: int
    batch: int = 128
    queries: int = 2
    keys: int = 8192
    listed: int = 2048

    def inputs(self, device: torch.device) -> Inputs:
        table, pages = shuffled_table([self.keys] * self.batch, device)
        chosen = _random_lists(device, self.batch * self.queries, self.keys, self.listed).view(self.batch, -1)
        slots = table.gather(1, chosen // PAGE_SIZE) * PAGE_SIZE + chosen % PAGE_SIZE
        q = _random(device, self.batch, self.queries, self.heads, DIM)
        return q, _random_fp8_cache(device, pages), slots.int().view(self.batch, self.queries, -1), _padded(q)


class SparsePrefill(NamedTuple):
    heads: int
    queries: int = 4096
    keys: int = 32768
    listed: int = 2048
    backward: bool = False

    def inputs(self, device: torch.device) -> Inputs:
        """Return those of the forward pass."""
        q, kv, indices = _prompt(self, device)
        return q, kv[:, None], indices[:, None], _padded(q)


Case = Dense | SparseDecode | SparsePrefill

# The longest request has 80 times the keys of the shortest. The mean is close to that of `mla-16`.
RAGGED = [round(455 * 1.035**index) for index in random.Random(0).sample(range(128), 128)]

GPU_CASES: dict[str, Case] = {
    "mla-16": Dense(16, [8192] * 128),
    "mla-128": Dense(128, [8192] * 128),
    "mla-128-drafts": Dense(128, [4096] * 128, queries=2),
    "mla-16-single": Dense(16, [32768]),
    "mla-16-ragged": Dense(16, RAGGED),
    "sparse-decode-128": SparseDecode(128),
    "sparse-decode-16": SparseDecode(16),
    "sparse-prefill-128": SparsePrefill(128),
    "sparse-prefill-16": SparsePrefill(16),
    "sparse-prefill-128-backward": SparsePrefill(128, backward=True),
}
CPU_CASES: dict[str, Case] = {
    "mla-small": Dense(4, [200, 70, 129], queries=2),
    "sparse-decode-small": SparseDecode(4, batch=2, keys=128, listed=40),
    "sparse-prefill-small": SparsePrefill(4, queries=24, keys=200, listed=40),
    "sparse-prefill-small-backward": SparsePrefill(4, queries=24, keys=200, listed=40, backward=True),
}


def workloads(kernel: ModuleType, device: torch.device) -> Iterator[Workload]:
    for name, case in (GPU_CASES if device.type == "cuda" else CPU_CASES).items():
        yield workload(kernel, case, device=device, name=name)


def workload(kernel: ModuleType, case: Case, *, device: torch.device, name: str = "latent") -> Workload:
    if isinstance(case, Dense):
        return _dense(kernel, case, device, name)
    if isinstance(case, SparseDecode):
        return _sparse_decode(kernel, case, device, name)
    return (_sparse_backward if case.backward else _sparse_prefill)(kernel, case, device, name)


def shuffled_table(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, int]:
    """Return a block table that gives each page to one row, and the number of pages."""
    counts = -(-torch.tensor(lengths) // PAGE_SIZE)
    used = torch.arange(int(counts.max())) < counts[:, None]
    pages = int(counts.sum())
    table = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, torch.randperm(pages, dtype=torch.int32))
    return table.to(device), pages


def _dense(kernel: ModuleType, case: Dense, device: torch.device, name: str) -> Workload:
    batch = len(case.lengths)
    keys = sum(case.lengths)

    def judge(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Callable[[Tensor], float]:
        key = torch.arange(table.shape[1] * PAGE_SIZE, device=device)
        ends = lengths[:, None] + torch.arange(1 - case.queries, 1, device=device)
        expected = []
        for rows in _parts(batch, len(key)):
            hidden = (key >= ends[rows, :, None]).repeat_interleave(case.heads, dim=1)
            expected.append(_attend(q[rows].flatten(1, 2), cache[table[rows].long()].flatten(1, 3), hidden))
        return output_judge(torch.cat(expected).unflatten(1, (case.queries, case.heads)), DTYPE)

    def call_of(library: ModuleType) -> Callable[..., Tensor]:
        metadata, splits = library.get_mla_metadata()
        return lambda *given: library.flash_mla_with_kvcache(*given, VALUE_DIM, metadata, splits, causal=True)[0]

    pairs = case.queries * keys - batch * case.queries * (case.queries - 1) // 2
    key_bytes = keys * DIM * DTYPE.itemsize
    lengths = f"Tk={case.lengths[0]}" if len(set(case.lengths)) == 1 else f"{keys} keys in all"
    return Workload(
        name=name,
        shape=f"B={batch} H={case.heads} Tq={case.queries} {lengths} shuffled pages of {PAGE_SIZE} bf16",
        inputs=lambda count: [case.inputs(device) for _ in range(count)],
        run=call_of(kernel),
        judge=judge,
        bytes=key_bytes + _query_bytes(batch * case.queries, case.heads),
        peers=_peers(device, call_of),
        **_decoding_floor(device, case.heads * case.queries, key_bytes, flops=case.heads * pairs * FLOPS_OF_A_PAIR),
    )


def _sparse_decode(kernel: ModuleType, case: SparseDecode, device: torch.device, name: str) -> Workload:
    queries = case.batch * case.queries

    def judge(q: Tensor, cache: Tensor, indices: Tensor, _: Tensor) -> Callable[[Tensor], float]:
        tokens = cache.flatten(0, 2)
        all_q = q.flatten(0, 1)
        lists = indices.flatten(0, 1).long()
        expected = [_attend(all_q[rows], _dequantise(tokens[lists[rows]])) for rows in _parts(queries, case.listed)]
        return output_judge(torch.cat(expected).unflatten(0, q.shape[:2]), DTYPE)

    def call_of(library: ModuleType) -> Callable[..., Tensor]:
        metadata, splits = library.get_mla_metadata()

        def call(q: Tensor, cache: Tensor, indices: Tensor, padded: Tensor) -> Tensor:
            given = (q if library is kernel else padded, cache, None, None, VALUE_DIM, metadata, splits)
            return library.flash_mla_with_kvcache(*given, is_fp8_kvcache=True, indices=indices)[0][:, :, : case.heads]

        return call

    pairs = queries * case.listed
    key_bytes = pairs * sum(FP8_PARTS)
    return Workload(
        name=name,
        shape=f"B={case.batch} H={case.heads} Tq={case.queries} {case.listed} of {case.keys} keys FP8",
        inputs=lambda count: [case.inputs(device) for _ in range(count)],
        run=call_of(kernel),
        judge=judge,
        bytes=key_bytes + _query_bytes(queries, case.heads),
        peers=_peers(device, call_of),
        **_decoding_floor(device, case.heads, key_bytes, flops=case.heads * pairs * FLOPS_OF_A_PAIR),
    )


def _sparse_prefill(kernel: ModuleType, case: SparsePrefill, device: torch.device, name: str) -> Workload:
    def judge(q: Tensor, kv: Tensor, indices: Tensor, _: Tensor) -> Callable[[Tensor], float]:
        expected = [_attend(q[rows], kv[indices[rows, 0].long(), 0]) for rows in _parts(case.queries, case.listed)]
        return output_judge(torch.cat(expected), DTYPE)

    def call_of(library: ModuleType) -> Callable[..., Tensor]:
        def call(q: Tensor, kv: Tensor, indices: Tensor, padded: Tensor) -> Tensor:
            out, _, _ = library.flash_mla_sparse_fwd(q if library is kernel else padded, kv, indices, SCALE)
            return out[:, : case.heads]

        return call

    return Workload(
        name=name,
        shape=f"H={case.heads} Tq={case.queries} {case.listed} of {case.keys} keys bf16",
        inputs=lambda count: [case.inputs(device) for _ in range(count)],
        run=call_of(kernel),
        judge=judge,
        bytes=case.keys * DIM * DTYPE.itemsize + _query_bytes(case.queries, case.heads),
        clocks=("call",),
        peers=_peers(device, call_of),
        flops=case.queries * case.listed * case.heads * FLOPS_OF_A_PAIR,
    )


def _sparse_backward(kernel: ModuleType, case: SparsePrefill, device: torch.device, name: str) -> Workload:
    """Return the workload of the backward pass alone. The forward pass is part of making its inputs."""
    forward = _sparse_prefill(kernel, case, device, name)
    assert forward.flops is not None

    def inputs() -> Inputs:
        q, kv, indices = _prompt(case, device)
        out = kernel.sparse_attention(q.requires_grad_(), kv.requires_grad_(), indices)
        return q, kv, indices, out, torch.randn_like(out)

    def judge(q: Tensor, kv: Tensor, indices: Tensor, _: Tensor, d_out: Tensor) -> Callable[[Sequence[Tensor]], float]:
        d_q = torch.empty_like(q, dtype=torch.float64)
        d_kv = torch.zeros_like(kv, dtype=torch.float64)
        for rows in _parts(case.queries, case.listed):
            lists = indices[rows].long()
            leaves = [x.detach().double().requires_grad_() for x in (q[rows], kv[lists])]
            d_q[rows], d_listed = torch.autograd.grad(_attend(*leaves), leaves, d_out[rows].double())
            d_kv.index_add_(0, lists.flatten(), d_listed.flatten(0, 1))
        return lambda gradients: max(map(_gradient_error, gradients, (d_q, d_kv)))

    return Workload(
        name=name,
        shape=forward.shape,
        inputs=lambda count: [inputs() for _ in range(count)],
        run=lambda q, kv, _, out, d_out: torch.autograd.grad(out, (q, kv), d_out, retain_graph=True),
        judge=judge,
        bytes=2 * forward.bytes,
        clocks=("call",),
        flops=int(BACKWARD_PASSES * forward.flops),
    )


def _attend(q: Tensor, kv: Tensor, hidden: Tensor | None = None) -> Tensor:
    """Return the attention of `[B, rows, 576]` over `[B, keys, 576]`, in fp64."""
    kv = kv.double()
    logits = q.double() @ kv.mT * SCALE
    if hidden is not None:
        logits = logits.masked_fill(hidden, -torch.inf)
    return logits.softmax(-1) @ kv[..., :VALUE_DIM]


def _gradient_error(gradient: Tensor, expected: Tensor) -> float:
    """Measure a row against its own norm, or against the usual one if that is larger, since some keys get nothing."""
    size = expected.norm(dim=-1)
    return within((gradient - expected).norm(dim=-1) / size.maximum(size.square().mean().sqrt()), MAX_GRADIENT_ERROR)


def _parts(rows: int, keys_of_a_row: int) -> list[slice]:
    step = max(KEYS_PER_PART // keys_of_a_row, 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _decoding_floor(device: torch.device, rows: int, key_bytes: int, flops: int) -> dict[str, Any]:
    """Return a workload's keywords for the floor, given the rows of scores that share a key. The cache comes second."""
    if rows >= COMPUTE_BOUND_ROWS:
        return {"floor_flops": flops, "flops": flops}
    if device.type != "cuda":
        return {}
    from hub_kernels.bench.reading import read_bytes  # This needs Triton.

    return {"floor": lambda q, cache, *_: read_bytes(cache, key_bytes)}


def _peers(device: torch.device, call_of: Callable[[ModuleType], Callable[..., Tensor]]) -> dict[str, Any]:
    if device.type != "cuda" or not find_spec("flash_mla"):
        return {}
    # It is imported at its first call, where a failure only leaves the peer out.
    call = lru_cache(lambda: call_of(import_module("flash_mla")))
    return {FLASH_MLA: lambda *given: call()(*given)}


def _query_bytes(queries: int, heads: int) -> int:
    return queries * heads * (DIM + VALUE_DIM) * DTYPE.itemsize


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=DTYPE)


def _random_lists(device: torch.device, queries: int, keys: int, listed: int) -> Tensor:
    """Return different keys for each query, in a random order."""
    return torch.rand(queries, keys, device=device).topk(listed).indices


def _prompt(case: SparsePrefill, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    indices = _random_lists(device, case.queries, case.keys, case.listed).int()
    return _random(device, case.queries, case.heads, DIM), _random(device, case.keys, DIM), indices


def _padded(q: Tensor) -> Tensor:
    missing = -q.shape[-2] % FLASH_MLA_SPARSE_HEADS
    return pad(q, (0, 0, 0, missing)) if missing else q


def _random_fp8_cache(device: torch.device, pages: int) -> Tensor:
    """Return the bytes of a cache whose scales differ, so that a kernel must apply the right ones."""
    tokens = (pages, PAGE_SIZE, 1)
    codes = _random(device, *tokens, VALUE_DIM).mul_(64).to(FP8)
    scales = torch.where(torch.rand(*tokens, 4, device=device) < 0.5, 1 / 64, 1 / 128)
    parts = (codes, scales, _random(device, *tokens, DIM - VALUE_DIM))
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _dequantise(tokens: Tensor) -> Tensor:
    codes, scales, rotated = (part.contiguous() for part in tokens.split(FP8_PARTS, -1))
    values = codes.view(FP8).float().unflatten(-1, (4, -1)) * scales.view(torch.float32)[..., None]
    return torch.cat([values.flatten(-2), rotated.view(DTYPE).float()], -1)
