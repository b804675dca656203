"""A server's batch: requests with their own queries and keys, laid out in pages, and judged one at a time."""

from dataclasses import dataclass

import torch
from support import FP8, assert_right_flash, starts


@dataclass
class Batch:
    q: torch.Tensor  # `[tokens, H, D]`, which may end in padding.
    k: torch.Tensor  # `[B, capacity, Hkv, D]`, with NaN past each length.
    v: torch.Tensor
    queries: list
    keys: list

    @property
    def cu_q(self):
        return starts(self.queries, self.q.device)

    @property
    def cu_k(self):
        return starts(self.keys, self.q.device)

    @property
    def lengths(self):
        return torch.tensor(self.keys, dtype=torch.int32, device=self.q.device)

    def packed(self):
        return [torch.cat([row[:n] for row, n in zip(x, self.keys, strict=True)]) for x in (self.k, self.v)]

    def paged(self, page_size):
        """Return k, v and the table. The pools are views of one `[pages, Hkv, page_size, D + Dv]` with both."""
        batch, capacity, kv_heads, _ = self.k.shape
        dims = self.k.shape[3], self.v.shape[3]
        columns, device = -(-capacity // page_size), self.q.device
        rows = torch.full((batch, columns * page_size, kv_heads, sum(dims)), torch.nan, device=device)
        rows[:, :capacity] = torch.cat([self.k.float(), self.v.float()], -1)
        pool = torch.full((batch * columns + 2, kv_heads, page_size, sum(dims)), torch.nan, device=device)
        table = torch.randperm(len(pool), device=device)[: batch * columns]
        pool[table] = rows.view(-1, page_size, kv_heads, sum(dims)).transpose(1, 2)
        return *pool.to(self.k.dtype).transpose(1, 2).split(dims, -1), table.view(batch, columns).int()

    def serve(self, kernel, cache, q=None, **options):
        """Make FlashAttention 3's causal call on what `paged` has returned, and return the output and the lse."""
        k, v, table = cache
        options |= {"cu_seqlens_q": self.cu_q, "max_seqlen_q": max(self.queries), "cache_seqlens": self.lengths}
        return kernel.flash3.flash_attn_with_kvcache(
            self.q if q is None else q, k, v, page_table=table, causal=True, return_softmax_lse=True, **options
        )

    def judge(self, result, **options):
        """`result` is an output, or an output and its lse. Scales are `[B, Hkv]`, and options are the reference's."""
        out, lse = result[:2] if isinstance(result, tuple) else (result, None)
        q = self.q.bfloat16() if self.q.dtype == FP8 else self.q
        assert out.shape == (*q.shape[:2], self.v.shape[3]) and (lse is None or lse.shape == (q.shape[1], len(q)))
        first = 0
        for row, (queries, keys) in enumerate(zip(self.queries, self.keys, strict=True)):
            own = slice(first, first + queries)
            first += queries
            scales = {name: x[row] for name, x in options.items() if name in ("k_scale", "v_scale")}
            if queries:
                got = out[None, own].contiguous(), None if lse is None else lse[None, :, own]
                tensors = q[None, own], self.k[None, row, :keys], self.v[None, row, :keys]
                assert_right_flash(got, *tensors, **options | scales)
        assert not out[first:].any()


def make_batch(
    device, queries, keys, *, padding=0, heads=4, kv_heads=2, dim=16, dtype=torch.bfloat16, kv_dtype=None, v_dim=None
):
    q = torch.randn(sum(queries) + padding, heads, dim, device=device)
    k, v = torch.randn(2, len(keys), max(*keys, 1), kv_heads, dim, device=device)
    if v_dim:
        v = torch.randn(*v.shape[:3], v_dim, device=device)
    for row, length in enumerate(keys):
        k[row, length:] = v[row, length:] = torch.nan
    return Batch(q.to(dtype), k.to(kv_dtype or dtype), v.to(kv_dtype or dtype), list(queries), list(keys))


def spoiled(q):
    """Return a buffer for the output of `q`, in which whatever is not written shows."""
    return torch.full(q.shape, torch.nan, dtype=torch.bfloat16 if q.dtype == FP8 else q.dtype, device=q.device)
