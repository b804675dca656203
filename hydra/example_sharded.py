"""Decode from a cache that is cut into spans, compare with one device, and count the bytes. After building, run:

    torchrun --standalone --nproc-per-node 4 example_sharded.py

With a GPU for each process it uses NCCL. Otherwise it uses gloo, and they share a GPU or run on the CPU.
"""

import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from kernels import get_local_kernel

sys.dont_write_bytecode = True  # Writing it into the build can fail another rank's load.
kernel = get_local_kernel(Path(__file__).parent, backend="cuda" if torch.version.cuda else "cpu")
gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
all_gather = getattr(dist, ALL_GATHER)
sent: list[int] = []


def counting(rows: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    sent.append(own.nbytes)
    all_gather(rows, own, group)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).to(device)


# For the comparison, every rank makes the whole cache. A real program would hold only its span.
torch.manual_seed(0)
whole_k, whole_v = random(2, 1, 8, 4096, 128)
k, v = (x.tensor_split(ranks, dim=2)[rank] for x in (whole_k, whole_v))
spans = [x.shape[2] for x in whole_k.tensor_split(ranks, dim=2)]
lengths = torch.tensor([3070], device=device)  # of the row, through all spans
options = {"kv_lengths": lengths, "sliding_window": 2000, "sink_tokens": 4, "sink_logits": random(32)}

for step, queries in enumerate((1, 1, 4)):
    q = random(1, 32, queries, 128)
    lengths += queries
    sent.clear()
    # The first step has the ranks compare their arguments. The others skip that, since they name the spans.
    with mock.patch.object(dist, ALL_GATHER, counting):
        out = kernel.sharded_decode(q, k, v, spans=spans if step else None, **options)
    torch.testing.assert_close(out, kernel.hydra(q, whole_k, whole_v, **options), atol=2e-3, rtol=2e-2)

    counts: list[Any] = [None] * ranks
    dist.all_gather_object(counts, (sent, k.nbytes + v.nbytes))
    if rank == 0:
        print(f"step {step}, with Tq = {queries}, matches one device")
        for each, (sizes, held) in enumerate(counts):
            print(f"  rank {each} put {sizes} bytes into all-gathers; it holds {held:,} of k and v")

dist.destroy_process_group()
