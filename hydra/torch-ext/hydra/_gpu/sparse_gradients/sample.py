"""The problem on which `_common.trust` compares the two families' backward passes over listed keys."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from ..._call.sparse_gradients import SparseOperands
from ..._common import runtime
from .problem import problem_of

# With these, some heads, columns and slots are padding, and every ring goes round more than once.
QUERIES = 3
HEADS = 72
DIM = 328
VALUE_DIM = 256
KEYS = 200
LISTED = 300
SCALE = 0.05


def sample(specialised: ModuleType, portable: ModuleType, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return the gradients of q and of kv, each from the Hopper kernels and from the portable ones."""
    generator = torch.Generator(device).manual_seed(0)
    q, kv, grad_out = (
        torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
        for shape in ((QUERIES, HEADS, DIM), (KEYS, DIM), (QUERIES, HEADS, VALUE_DIM))
    )
    indices = torch.randint(-KEYS // 8, KEYS, (QUERIES, LISTED), generator=generator, device=device)
    with torch.autocast(device.type, enabled=False):
        rows = kv[indices].float()
        logits = (q.float() @ rows.mT * SCALE).masked_fill(indices[:, None] < 0, -torch.inf)
        out = (logits.softmax(-1) @ rows[..., :VALUE_DIM]).to(q.dtype)
    operands = SparseOperands(
        q=q,
        kv=kv,
        indices=indices,
        sink_logits=None,
        out=out,
        lse=logits.logsumexp(-1),
        grad_out=grad_out,
        grad_lse=None,
    )
    problem = problem_of(operands, deterministic=False)
    gpu = runtime.describe(device)
    stream = runtime.current_stream(q.get_device())
    results = specialised.accept(problem, gpu).run(operands, SCALE, stream)
    expected = portable.prepare(problem, gpu).run(operands, SCALE, stream)
    return [(results.q, expected.q), (results.kv, expected.kv)]
