"""`top_keys` with DeepSeek V3.2's indexer: 64 heads of 128 dims in e4m3, and a scale for each key."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from latent import FP8, PAGE_SIZE, shuffled_table
from torch import Tensor

from hub_kernels.bench import Inputs, Workload, WrongResult

HEADS = 64
DIM = 128
KEY_BYTES = DIM + 4
# A chosen key may score less than the last one that belongs to the list by this many standard deviations of the scores.
MAX_SHORTFALL = 0.01
SCORES_PER_PART = 2**19  # The reference holds about this many in fp64 for each head.


class Case(NamedTuple):
    """In decoding, each query has its own keys on shuffled pages. Otherwise the queries are the last of the keys."""

    queries: int
    keys: int
    listed: int = 2048
    decodes: bool = False


GPU_CASES = {"top-keys-decode": Case(64, 65536, decodes=True), "top-keys-prefill": Case(4096, 32768)}
CPU_CASES = {"top-keys-small-decode": Case(3, 256, 40, decodes=True), "top-keys-small-prefill": Case(24, 200, 40)}


def workloads(kernel: ModuleType, device: torch.device) -> Iterator[Workload]:
    for name, case in (GPU_CASES if device.type == "cuda" else CPU_CASES).items():
        yield (_decoding if case.decodes else _prefill)(kernel, case, device, name)


def _decoding(kernel: ModuleType, case: Case, device: torch.device, name: str) -> Workload:
    ends = torch.full((case.queries,), case.keys, dtype=torch.int32, device=device)
    key_bytes = case.queries * case.keys * KEY_BYTES

    def inputs() -> Inputs:
        table, pages = shuffled_table([case.keys] * case.queries, device)
        parts = [x.view(torch.uint8).view(pages, -1) for x in _random_keys(pages * PAGE_SIZE, device)]
        return *_random_queries(case, device), torch.cat(parts, 1).view(pages, PAGE_SIZE, 1, KEY_BYTES), table

    def judge(q: Tensor, weights: Tensor, cache: Tensor, table: Tensor) -> Callable[[Tensor], float]:
        scores = []
        for rows in _parts(case):
            codes, scales = cache.flatten(1)[table[rows].long()].split([PAGE_SIZE * DIM, PAGE_SIZE * 4], 2)
            k = codes.reshape(len(codes), case.keys, DIM).view(FP8)
            scores.append(_scores(q[rows], weights[rows], k, scales.flatten(1).view(torch.float32)))
        slots = (table[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten(1)
        # This finds a slot's score among those of all rows. Each slot belongs to one row.
        places = slots.flatten().argsort()
        firsts = torch.arange(case.queries, device=device)[:, None] * case.keys
        error = _list_judge(torch.cat(scores), case.listed)
        return lambda chosen: error(places[_inside(chosen, len(places))] - firsts)

    return Workload(
        name=name,
        shape=f"B={case.queries} J={HEADS} {case.listed} of {case.keys} keys shuffled pages of {PAGE_SIZE} e4m3",
        inputs=lambda count: [inputs() for _ in range(count)],
        run=lambda q, weights, k, table: kernel.top_keys(q, k, weights, case.listed, ends=ends, block_table=table),
        judge=judge,
        bytes=key_bytes + _query_bytes(case),
        floor=_reading_floor(key_bytes) if device.type == "cuda" else None,
    )


def _prefill(kernel: ModuleType, case: Case, device: torch.device, name: str) -> Workload:
    first_end = case.keys - case.queries + 1
    ends = torch.arange(first_end, case.keys + 1, dtype=torch.int32, device=device)

    def judge(q: Tensor, weights: Tensor, k: Tensor, scales: Tensor) -> Callable[[Tensor], float]:
        scores = torch.cat([_scores(q[rows], weights[rows], k, scales) for rows in _parts(case)])
        future = torch.arange(case.keys, device=device) >= ends[:, None]
        return _list_judge(scores.masked_fill_(future, -torch.inf), case.listed)

    return Workload(
        name=name,
        shape=f"Tq={case.queries} J={HEADS} {case.listed} of {case.keys} keys causal e4m3",
        inputs=lambda count: [(*_random_queries(case, device), *_random_keys(case.keys, device)) for _ in range(count)],
        run=lambda q, weights, k, scales: kernel.top_keys(q, k, weights, case.listed, ends=ends, k_scales=scales),
        judge=judge,
        bytes=case.keys * KEY_BYTES + _query_bytes(case),
        clocks=("call",),
        flops=HEADS * DIM * case.queries * (first_end + case.keys),
    )


def _reading_floor(key_bytes: int) -> Callable[..., None]:
    from hub_kernels.bench.reading import read_bytes  # This needs Triton.

    return lambda q, weights, cache, table: read_bytes(cache, key_bytes)


def _scores(q: Tensor, weights: Tensor, k: Tensor, scales: Tensor) -> Tensor:
    """Return `[queries, keys]` in fp64. The keys are the same for all queries, or have a leading dim for them."""
    products = (q.double() @ k.double().mT).relu_()
    return (weights[:, None].double() @ products)[:, 0] * scales


def _list_judge(scores: Tensor, count: int) -> Callable[[Tensor], float]:
    """Judge lists by the scores of their keys, since rounding may swap keys whose scores are almost equal."""
    threshold = scores.topk(count).values[:, -1]
    spread = scores[:, :count].std(1)

    def error(chosen: Tensor) -> float:
        if chosen.shape != (len(scores), count):
            raise WrongResult(f"got {list(chosen.shape)} for {[len(scores), count]}")
        keys = _inside(chosen, scores.shape[1]).sort().values
        if not (keys.diff() > 0).all():
            raise WrongResult("a list repeats a key")
        shortfall = ((threshold - scores.gather(1, keys).amin(1)) / spread).max().item()
        if not shortfall <= MAX_SHORTFALL:
            raise WrongResult(f"a chosen key scores {shortfall:.2g} deviations too low; the limit is {MAX_SHORTFALL}")
        return shortfall

    return error


def _inside(chosen: Tensor, keys: int) -> Tensor:
    if chosen.min() < 0 or chosen.max() >= keys:
        raise WrongResult("a list has a spare place, or a key that is not its query's")
    return chosen.long()


def _parts(case: Case) -> list[slice]:
    step = max(SCORES_PER_PART // case.keys, 1)
    return [slice(start, start + step) for start in range(0, case.queries, step)]


def _query_bytes(case: Case) -> int:
    return case.queries * (HEADS * (DIM + 4) + case.listed * 4)


def _random_queries(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    q = torch.randn(case.queries, HEADS, DIM, device=device)
    return q.to(FP8), torch.randn(case.queries, HEADS, device=device)


def _random_keys(keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    codes = torch.randn(keys, DIM, device=device, dtype=torch.bfloat16).to(FP8)
    return codes, torch.rand(keys, device=device) + 0.5
