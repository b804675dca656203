"""Cut a grid into slabs, compare with one device, and count the bytes exchanged. After building, run:

    torchrun --standalone --nproc-per-node 4 example_sharded.py

With a GPU for each process it uses NCCL. Otherwise it uses gloo, and they share a GPU or run on the CPU.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from kernels import get_local_kernel

sys.dont_write_bytecode = True  # Writing it into the build can fail another rank's load.
natten = get_local_kernel(Path(__file__).parent, backend="cuda" if torch.version.cuda else "cpu")
gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
sent: list[int] = []


def counting(operations: list[dist.P2POp], send: Any = dist.batch_isend_irecv) -> Any:
    sent.extend(each.tensor.nbytes for each in operations if each.op is dist.isend)
    return send(operations)


def measured(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, int]:
    """Its result, and the bytes that it gave torch.distributed to send to other ranks, point to point."""
    sent.clear()
    with mock.patch.object(dist, "batch_isend_irecv", counting):
        return function(*arguments, **options), sum(sent)


def slab(x: torch.Tensor) -> torch.Tensor:
    return x.tensor_split(ranks, dim=1)[rank]


# For the comparison, every rank makes the whole grid. A real program would hold only its slab.
torch.manual_seed(0)
*whole, grad = torch.randn(4, 1, 64, 32, 2, 64, dtype=torch.bfloat16).to(device)
whole = [x.clone().requires_grad_() for x in whole]
q, k, v = (slab(x).detach().requires_grad_() for x in whole)

for window in (
    {"kernel_size": 7},
    {"kernel_size": 7, "dilation": 2},
    {"kernel_size": 7, "is_causal": (True, False)},
    {"kernel_size": 7, "circular": (True, False)},
    {"kernel_size": 16, "stride": 16},
    {"kernel_size": (41, 7)},
):
    out, forward = measured(natten.sharded_na, q, k, v, **window)
    grads, backward = measured(torch.autograd.grad, out, (q, k, v), slab(grad))

    expected = natten.na2d(*whole, **window)
    wanted = [slab(x) for x in (expected, *torch.autograd.grad(expected, whole, grad))]
    torch.testing.assert_close([out, *grads], wanted, atol=0.03, rtol=0.03)

    counts: list[Any] = [None] * ranks
    dist.all_gather_object(counts, (forward, backward, k.nbytes + v.nbytes))
    if rank == 0:
        print(f"{window} matches one device")
        for each, (forward, backward, held) in enumerate(counts):
            print(
                f"  rank {each} sent {forward:,} bytes forward and {backward:,} backward; it holds {held:,} of k and v"
            )

dist.destroy_process_group()
