"""hydra's workloads, peers and floor, for `hub-kernels bench`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import dense
import indexer
import latent
import score_options
import serving
import torch
from judges import gradient_judge, output_judge, reference
from peers import decode_peers, draft_peers, last_keys, prefill_peers
from torch import Tensor

from hub_kernels.bench import Clock, Inputs, Workload, deterministically

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    keys: int
    window: int | None = None
    prefill: bool = False
    clocks: tuple[Clock, ...] = ("device",)
    quick: bool = False
    served: bool = False
    """As in a model: lengths are on the device, and each call follows a kernel that writes q, which is timed too."""
    train: bool = False
    deterministic: bool = False
    invariant: bool = False
    drafts: int = 1
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None

    @property
    def v_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def queries(self) -> int:
        return self.keys if self.prefill else self.drafts

    @property
    def keys_read(self) -> int:
        return self.keys if self.prefill else min(self.window or self.keys, self.keys)


GPU_CASES = [
    Case("decode-short", 1, 32, 1024, quick=True),
    Case("decode-client", 1, 32, 8192, clocks=("device", "call"), quick=True),
    Case("decode-long", 1, 32, 131072, quick=True),
    Case("decode-batch", 16, 32, 8192, quick=True),
    Case("decode-many", 64, 32, 2048),
    Case("decode-wide", 4, 64, 32768),
    Case("decode-window", 1, 32, 131072, window=1024, quick=True),
    Case("decode-short-served", 1, 32, 1024, served=True),
    Case("decode-client-served", 1, 32, 8192, served=True, quick=True),
    Case("decode-dim64", 16, 32, 16384, head_dim=64),
    Case("decode-dim256", 16, 32, 4096, head_dim=256),
    Case("decode-dim192", 16, 32, 1640, kv_heads=32, head_dim=192, value_dim=128),
    Case("decode-dim512", 16, 8, 4096, kv_heads=4, head_dim=512),
    Case("decode-drafts", 16, 32, 8192, drafts=4),
    Case("decode-few-keys", 11, 32, 257),
    Case("decode-odd-batch", 11, 32, 1025),
    Case("decode-one-kv-head", 37, 64, 257, kv_heads=1),
    Case("decode-short-invariant", 1, 32, 1024, invariant=True),
    Case("decode-client-invariant", 1, 32, 8192, invariant=True),
    Case("decode-long-invariant", 1, 32, 131072, invariant=True),
    Case("decode-batch-invariant", 16, 32, 8192, invariant=True),
    Case("decode-many-invariant", 64, 32, 2048, invariant=True),
    Case("prefill", 1, 32, 8192, prefill=True, clocks=("call",), quick=True),
    Case("prefill-window", 1, 32, 16384, window=4096, prefill=True, clocks=("call",)),
    Case("prefill-dim64", 1, 32, 8192, prefill=True, clocks=("call",), head_dim=64),
    Case("prefill-dim72", 1, 32, 8192, prefill=True, clocks=("call",), head_dim=72),
    Case("prefill-dim96", 1, 32, 8192, prefill=True, clocks=("call",), head_dim=96),
    Case("prefill-dim256", 1, 32, 8192, prefill=True, clocks=("call",), head_dim=256),
    Case("prefill-dim192", 1, 32, 8192, prefill=True, clocks=("call",), kv_heads=32, head_dim=192, value_dim=128),
    Case("prefill-dim512", 1, 8, 8192, prefill=True, clocks=("call",), kv_heads=4, head_dim=512),
    Case("prefill-many", 128, 32, 200, prefill=True),
    Case("prefill-train", 1, 32, 8192, prefill=True, clocks=("call",), train=True, quick=True),
    Case("prefill-window-train", 1, 32, 16384, window=4096, prefill=True, clocks=("call",), train=True),
    Case("prefill-train-deterministic", 1, 32, 8192, prefill=True, clocks=("call",), train=True, deterministic=True),
    Case("prefill-window-train-deterministic", 1, 32, 16384, 4096, True, ("call",), train=True, deterministic=True),
    Case("prefill-dim64-train", 1, 32, 8192, prefill=True, clocks=("call",), train=True, head_dim=64),
    Case("prefill-dim256-train", 1, 32, 8192, prefill=True, clocks=("call",), train=True, head_dim=256),
]
GPU_CASES += [
    replace(case, name=f"{case.name}-train", train=True)
    for case in GPU_CASES
    if case.name in ("prefill-dim96", "prefill-dim192", "prefill-dim512")
]
CPU_CASES = [
    Case("decode-small", 1, 8, 1024, kv_heads=2, head_dim=64, quick=True),
    Case("decode-small-window", 1, 8, 8192, window=256, kv_heads=2, head_dim=64, quick=True),
    Case("prefill-small", 1, 8, 256, prefill=True, kv_heads=2, head_dim=64, quick=True),
    Case("prefill-small-window", 1, 8, 1024, window=128, prefill=True, kv_heads=2, head_dim=64),
    Case("prefill-small-dim48-train", 1, 8, 256, prefill=True, train=True, kv_heads=2, head_dim=48, value_dim=32),
    Case("prefill-small-train", 1, 8, 256, prefill=True, train=True, kv_heads=2, head_dim=64),
]


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    serves = hasattr(kernel, "flash_attn_with_kvcache")  # The build under test may be an older one.
    takes_any_model = "attn_mask" in inspect.signature(kernel.hydra).parameters
    for case in GPU_CASES if on_gpu else CPU_CASES:
        if not takes_any_model and (case.value_dim or case.head_dim > 256):
            continue
        if (case.quick or suite == "full") and (serves or not (case.train or case.invariant)):
            yield workload(case, kernel, device, compiled_peers=on_gpu and suite == "full")
    if takes_any_model and suite == "full":
        yield from score_options.workloads(kernel, device)
    if on_gpu and serves:
        import caches  # needs Triton

        yield from caches.workloads(kernel, suite)
    if serves and suite == "full":
        yield from dense.workloads(kernel, device)
        yield from serving.workloads(kernel, device)
    if hasattr(kernel, "sparse_attention") and suite == "full":
        yield from latent.workloads(kernel, device)
    if hasattr(kernel, "top_keys") and suite == "full":
        yield from indexer.workloads(kernel, device)
    if on_gpu and hasattr(kernel, "ResidentCache"):
        import resident

        yield from resident.workloads(kernel, suite)


def workload(case: Case, kernel: ModuleType, device: torch.device, compiled_peers: bool = False) -> Workload:
    hydra, window = kernel.hydra, case.window

    def judge(*given: Tensor) -> Callable[[Any], float]:
        if case.train:
            return gradient_judge(given, window)
        return output_judge(reference(*given, sliding_window=window)[0], DTYPE)

    floor = flops = None
    if case.prefill:
        peers = {} if case.deterministic else prefill_peers(case.keys, window, device, compiled_peers)
        pairs = sum(min(position + 1, window or case.keys) for position in range(case.keys))
        flops = (7 if case.train else 2) * case.batch * case.heads * pairs * (case.head_dim + case.v_dim)
    else:
        # A batch-invariant row is for comparing with its twin, which has the peers.
        peers = {} if case.invariant else decode_peers(case.batch, window, device, compiled_peers)
        peers = draft_peers(case.drafts, case.keys) if case.drafts > 1 else peers
        floor = _floor(window) if device.type == "cuda" else None
    lengths = torch.full((case.batch,), case.keys, device=device) if case.served else None
    options = {"batch_invariant": True} if case.invariant else {}

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return hydra(q, k, v, sliding_window=window, kv_lengths=lengths, **options)

    def in_context(function: Callable[..., Any]) -> Callable[..., Any]:
        if case.train:
            return lambda q, k, v, d_out: torch.autograd.grad(function(q, k, v), (q, k, v), d_out)
        return (lambda q, k, v: function(q * 1, k, v)) if case.served else function

    rows = case.heads * case.queries + case.kv_heads * case.keys_read
    return Workload(
        name=case.name,
        shape=f"B={case.batch} H={case.heads} Hkv={case.kv_heads} Tq={case.queries} Tk={case.keys} "
        f"D={case.head_dim}{f' Dv={case.v_dim}' if case.value_dim else ''} window={window or 0} bf16",
        inputs=lambda count: _inputs(case, device, count),
        run=deterministically(in_context(run)) if case.deterministic else in_context(run),
        judge=judge,
        bytes=case.batch * rows * (case.head_dim + case.v_dim) * DTYPE.itemsize,
        clocks=case.clocks,
        peers={name: in_context(peer) for name, peer in peers.items()},
        floor=in_context(floor) if floor else None,
        flops=flops,
    )


def _floor(window: int | None) -> Callable[..., None]:
    from hub_kernels.bench.reading import read  # needs Triton

    return lambda q, k, v: read(last_keys(k, window), last_keys(v, window))


def _inputs(case: Case, device: torch.device, count: int) -> list[Inputs]:
    def random(heads: int, tokens: int, dim: int = case.head_dim) -> Tensor:
        return torch.randn(case.batch, heads, tokens, dim, device=device, dtype=DTYPE)

    def cache(tokens: int) -> tuple[Tensor, Tensor]:
        return random(case.kv_heads, tokens), random(case.kv_heads, tokens, case.v_dim)

    if case.keys_read == case.keys:
        caches = [cache(case.keys) for _ in range(count)]
    else:  # Whole caches would take tens of gigabytes, so they overlap everywhere but in their windows.
        starts = range(0, count * case.keys_read, case.keys_read)
        k, v = cache(starts[-1] + case.keys)
        caches = [(k.narrow(2, start, case.keys), v.narrow(2, start, case.keys)) for start in starts]
    sets = [(random(case.heads, case.queries), k, v) for k, v in caches]
    if case.train:
        return [(*(x.requires_grad_() for x in qkv), random(case.heads, case.queries, case.v_dim)) for qkv in sets]
    return list(sets)
