"""hydra's workloads, peers and floor, for `hub-kernels bench`."""

import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from peers import decode_peers, last_keys, prefill_peers
from torch import Tensor

from hub_kernels.bench import Inputs, Workload, WrongResult
from hub_kernels.bench.workload import Clock

# From the source, so that the build under test does not judge itself.
reference = runpy.run_path(str(Path(__file__).parents[1] / "torch-ext" / "hydra" / "_reference.py"))["attention"]

DTYPE = torch.bfloat16
# Of a row's norm. Rounding the weights and the output to bf16 costs about 0.003; a lost tile of keys costs 0.02.
MAX_ROW_ERROR = 0.012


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
    kv_heads: int = 8
    head_dim: int = 128

    @property
    def queries(self) -> int:
        return self.keys if self.prefill else 1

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
    Case("prefill", 1, 32, 8192, prefill=True, clocks=("call",), quick=True),
    Case("prefill-window", 1, 32, 16384, window=4096, prefill=True, clocks=("call",)),
]
CPU_CASES = [
    Case("decode-small", 1, 8, 1024, kv_heads=2, head_dim=64, quick=True),
    Case("decode-small-window", 1, 8, 8192, window=256, kv_heads=2, head_dim=64, quick=True),
    Case("prefill-small", 1, 8, 256, prefill=True, kv_heads=2, head_dim=64, quick=True),
    Case("prefill-small-window", 1, 8, 1024, window=128, prefill=True, kv_heads=2, head_dim=64),
]


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    for case in GPU_CASES if on_gpu else CPU_CASES:
        if case.quick or suite == "full":
            yield workload(case, kernel, device, compiled_peers=on_gpu and suite == "full")


def workload(case: Case, kernel: ModuleType, device: torch.device, compiled_peers: bool = False) -> Workload:
    hydra, window = kernel.hydra, case.window

    def judge(q: Tensor, k: Tensor, v: Tensor) -> Callable[[Tensor], float]:
        expected, _ = reference(q, k, v, sliding_window=window)

        def error(output: Tensor) -> float:
            if output.shape != q.shape or output.dtype != q.dtype:
                raise WrongResult(f"got {output.dtype} {list(output.shape)} for {q.dtype} {list(q.shape)}")
            worst = ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
            if not worst <= MAX_ROW_ERROR:
                raise WrongResult(f"a row is off by {worst:.2g} of its norm; the limit is {MAX_ROW_ERROR}")
            return worst

        return error

    floor = flops = None
    if case.prefill:
        peers = prefill_peers(case.keys, window, device, compiled_peers)
        pairs = sum(min(position + 1, window or case.keys) for position in range(case.keys))
        flops = 4 * case.batch * case.heads * pairs * case.head_dim
    else:
        peers = decode_peers(case.batch, window, device, compiled_peers)
        floor = _floor(window) if device.type == "cuda" else None
    lengths = torch.full((case.batch,), case.keys, device=device) if case.served else None

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return hydra(q, k, v, sliding_window=window, kv_lengths=lengths)

    def in_context(function: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda q, k, v: function(q * 1, k, v)) if case.served else function

    rows = case.heads * case.queries + case.kv_heads * case.keys_read
    return Workload(
        name=case.name,
        shape=f"B={case.batch} H={case.heads} Hkv={case.kv_heads} Tq={case.queries} Tk={case.keys} "
        f"D={case.head_dim} window={window or 0} bf16",
        inputs=lambda count: _inputs(case, device, count),
        run=in_context(run),
        judge=judge,
        bytes=2 * case.batch * rows * case.head_dim * DTYPE.itemsize,
        clocks=case.clocks,
        peers={name: in_context(peer) for name, peer in peers.items()},
        floor=in_context(floor) if floor else None,
        flops=flops,
    )


def _floor(window: int | None) -> Callable[..., None]:
    from floor import read  # needs Triton

    return lambda q, k, v: read(last_keys(k, window), last_keys(v, window))


def _inputs(case: Case, device: torch.device, count: int) -> list[Inputs]:
    def random(heads: int, tokens: int) -> Tensor:
        return torch.randn(case.batch, heads, tokens, case.head_dim, device=device, dtype=DTYPE)

    if case.keys_read == case.keys:
        caches = [(random(case.kv_heads, case.keys), random(case.kv_heads, case.keys)) for _ in range(count)]
    else:  # Whole caches would take tens of gigabytes, so they overlap everywhere but in their windows.
        starts = range(0, count * case.keys_read, case.keys_read)
        k, v = (random(case.kv_heads, starts[-1] + case.keys) for _ in range(2))
        caches = [(k.narrow(2, start, case.keys), v.narrow(2, start, case.keys)) for start in starts]
    return [(random(case.heads, case.queries), k, v) for k, v in caches]
