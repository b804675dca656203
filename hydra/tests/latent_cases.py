"""Inputs for attention on a latent cache, and the judge of its results."""

from dataclasses import dataclass

import torch
from support import FP8, REFERENCES

VALUE_DIMS = {576: 512, 512: 512, 320: 256}
FP8_DIMS = {656: 576, 584: 512}

reference = REFERENCES["latent_attention"]


def judge(out, q, rows, counts, *, scale=None, sinks=None, lse=None, max_logits=None, flash_mla=True):
    """Judge results whose first dims are the tokens, as `support.assert_right` does. `lse` is `[tokens, heads]`."""
    q, out = q.flatten(0, -3), out.flatten(0, -3)
    value_dim = out.shape[-1]
    options = {"scale": scale or q.shape[-1] ** -0.5, "sink_logits": sinks}
    expected, expected_lse, peaks = reference(q, rows, counts, value_dim=value_dim, **options)
    # The weighted mean of |v| comes from more columns, which no query looks at.
    wider = torch.cat([rows[:, :value_dim].abs(), rows], 1)
    magnitude, *_ = reference(torch.nn.functional.pad(q, (value_dim, 0)), wider, counts, value_dim=value_dim, **options)
    eps = 1e-5 if q.dtype == torch.float32 else torch.finfo(q.dtype).eps
    assert (out.shape, out.dtype, out.device) == (expected.shape, q.dtype, q.device)
    wrong = ~((out - expected).abs() <= 1.05 * eps * magnitude + 1e-7)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}"
    assert (out - expected).norm() <= eps * expected.norm() + 1e-7
    if flash_mla:
        expected_lse = expected_lse.masked_fill(expected_lse == -torch.inf, torch.inf)
    elif sinks is not None:
        expected_lse = torch.logaddexp(expected_lse, sinks.double())
    for given, wanted in ((lse, expected_lse), (max_logits, peaks)):
        if given is not None:
            assert given.dtype == torch.float32
            torch.testing.assert_close(given.double(), wanted, rtol=1e-5, atol=3e-5)


def by_token(lse):
    """`[batch, heads, queries]` or `[heads, tokens]` as `[tokens, heads]`."""
    return lse.mT.flatten(0, -2)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_cache(device, pages, page_size, width, dtype=torch.bfloat16):
    """Return a cache `[pages, page_size, 1, width]` with gaps between its pages, and its rows' values in fp32.

    A width of 656 or 584 gives bytes. V3.2's scales are no powers of two, but their products with codes fit bf16.
    """
    slots = pages * page_size
    if width not in FP8_DIMS:
        cache = torch.randn(pages, page_size + 1, 1, width, device=device).to(dtype)[:, :page_size]
        return cache, cache.flatten(0, 2).float().clone()
    groups, group = (4, 128) if width == 656 else (7, 64)
    codes = (torch.randn(slots, groups, group) * 32).to(FP8)
    exponents = torch.randint(-6, -4, (slots, groups))
    scales = 2.0**exponents * (torch.randint(8, 16, (slots, groups)) / 8 if width == 656 else 1)
    rope = torch.randn(slots, 64).bfloat16()
    values = torch.cat([(codes.float() * scales[..., None]).flatten(1), rope], 1)
    codes, rope = codes.flatten(1).view(torch.uint8), rope.view(torch.uint8)
    if width == 656:
        data = torch.cat([codes, scales.view(torch.uint8), rope], 1).view(pages, -1)
    else:
        e8m0 = torch.nn.functional.pad(exponents + 127, (0, 1), value=255).to(torch.uint8)
        data = torch.cat([torch.cat([codes, rope], 1).view(pages, -1), e8m0.view(pages, -1)], 1)
    spaced = torch.nn.functional.pad(data, (0, -data.shape[1] % 576)).to(device)
    return spaced[:, : data.shape[1]].view(pages, page_size, 1, width).view(FP8), values.to(device)


def spoil_unseen(cache, counts):
    """Fill the rows that no query sees with NaN."""
    pages, page_size, _, width = cache.shape
    unseen = (counts.sum(0) == 0).view(pages, page_size)
    if cache.element_size() > 1:
        cache[unseen] = torch.nan
    elif width == 656:
        cache.view(torch.uint8)[unseen] = 255
    else:
        for part in cache.view(torch.uint8).flatten(1).split([page_size * 576, page_size * 8], 1):
            part.view(pages, page_size, -1)[unseen] = 255


def listed_counts(indices, rows, lengths=None):
    """Return how often each token lists each of so many rows. `lengths` runs along the first dim of `indices`."""
    if lengths is not None:
        lengths = lengths.view(-1, *[1] * (indices.ndim - 1))
        indices = indices.masked_fill(torch.arange(indices.shape[-1], device=indices.device) >= lengths, -1)
    return (indices.flatten(0, -2)[..., None] == torch.arange(rows, device=indices.device)).sum(1)


def random_lists(device, shape, rows, dtype=torch.int32):
    """A tenth of the entries lie outside the rows, and others repeat."""
    indices = torch.randint(0, max(rows, 1), shape, device=device)
    limits = torch.iinfo(dtype)
    garbage = torch.tensor([-1, -1, -7, rows, rows + 1, limits.max, limits.min, limits.max // 2 + 2], device=device)
    spoilt = garbage[torch.randint(0, len(garbage), shape, device=device)]
    return torch.where(torch.rand(shape, device=device) < 0.1, spoilt, indices).to(dtype)


@dataclass
class Paged:
    """Sequences in shuffled pages. Every row that no query sees holds NaN."""

    q: torch.Tensor  # [tokens, heads, dim]
    cache: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor
    rows: torch.Tensor
    counts: torch.Tensor

    def judge(self, out, lse=None, **options):
        judge(out, self.q, self.rows, self.counts, lse=None if lse is None else by_token(lse), **options)

    def decode(self, kernel, **options):
        """Call FlashMLA's function, for sequences that have equally many queries."""
        q = self.q.unflatten(0, (len(self.table), -1))
        options = {"causal": True, "is_fp8_kvcache": self.cache.element_size() == 1} | options
        return kernel.flash_mla_with_kvcache(
            q, self.cache, self.table, self.lengths, VALUE_DIMS[q.shape[-1]], *kernel.get_mla_metadata(), **options
        )

    def parts(self, value_dim):
        """Return FlashAttention 3's q, k, v and qv."""
        qv, q = self.q[..., :value_dim], self.q[..., value_dim:]
        return q, self.cache[..., value_dim:], self.cache[..., :value_dim], qv


def make_paged(
    device, queries, lengths, *, heads=16, width=576, page_size=64, dtype=torch.bfloat16, causal=True, holes=(), pads=()
):
    """`holes` has the `(sequence, column, entry)` of pages that are missing, and `pads` each sequence's first key."""
    needed = [-(-max(length, 0) // page_size) for length in lengths]
    pages = sum(needed) + 1
    cache, rows = make_cache(device, pages, page_size, width, dtype)
    free = torch.randperm(pages).tolist()
    table = [[free.pop() for _ in range(count)] + [-1] * (max(needed) + 1 - count) for count in needed]
    for sequence, column, entry in holes:
        table[sequence][column] = entry
    counts = torch.zeros(sum(queries), pages * page_size, dtype=torch.int64)
    token = 0
    for sequence, (count, length) in enumerate(zip(queries, lengths, strict=True)):
        slots = [
            page * page_size + at if 0 <= page < pages else None for page in table[sequence] for at in range(page_size)
        ]
        for later in reversed(range(count)):
            seen = slots[pads[sequence] if pads else 0 : max(length - later * causal, 0)]
            counts[token, [slot for slot in seen if slot is not None]] = 1
            token += 1
    counts = counts.to(device)
    spoil_unseen(cache, counts)
    q = torch.randn(sum(queries), heads, rows.shape[1], device=device).to(dtype)
    return Paged(q, cache, integers(table, device), integers(lengths, device), rows, counts)
