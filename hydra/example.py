"""Prefill a prompt, then decode from a preallocated cache. Run it after building; it uses the GPU if there is one."""

from pathlib import Path

import torch
from kernels import get_local_kernel

kernel = get_local_kernel(Path(__file__).parent, backend="cuda" if torch.version.cuda else "cpu")
device = "cuda" if torch.cuda.is_available() else "cpu"


def random(heads: int, tokens: int) -> torch.Tensor:
    return torch.randn(2, heads, tokens, 64, device=device, dtype=torch.bfloat16)


# Two prompts of 100 tokens, with 8 query heads on 2 KV heads.
k, v = random(2, 100), random(2, 100)
print("prefill", kernel.hydra(random(8, 100), k, v).shape)

# The rest of the cache is never read, so it need not be initialised.
k_cache, v_cache = k.new_empty(2, 2, 512, 64), v.new_empty(2, 2, 512, 64)
k_cache[:, :, :100], v_cache[:, :, :100] = k, v
lengths = torch.full((2,), 100, device=device)
for position in range(100, 103):
    k_cache[:, :, position : position + 1], v_cache[:, :, position : position + 1] = random(2, 1), random(2, 1)
    lengths += 1
    out = kernel.hydra(random(8, 1), k_cache, v_cache, kv_lengths=lengths, sliding_window=64, sink_tokens=4)
    print("decode", out.shape)

# Attention over two halves of the keys merges into attention over all of them.
q = random(8, 1)
halves = [kernel.hydra(q, k[:, :, half], v[:, :, half], return_lse=True) for half in (slice(50), slice(50, None))]
merged, _ = kernel.merge_states([out for out, _ in halves], [lse for _, lse in halves])
torch.testing.assert_close(merged, kernel.hydra(q, k, v), atol=1e-2, rtol=1e-2)
print("merged halves match")
