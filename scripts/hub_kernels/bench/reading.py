"""The floor of workloads that reading binds: a kernel that reads and does nothing else. Importing it needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, PAGED_BLOCK = 512, 2048  # words. Larger blocks make up for the wait for a table's entry.
MAX_GRID_ROWS = 65535


@triton.jit
def _read(
    k: tl.tensor,
    v: tl.tensor,
    order: tl.tensor,
    sink: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    piece = tl.program_id(1)
    if order is not None:
        piece = tl.load(order + piece)
    offset = piece.to(tl.int64) * stride + word
    bits = tl.load(k + offset, word < words, 0) ^ tl.load(v + offset, word < words, 0)
    # The compiler cannot know that this almost never stores, so it keeps the loads.
    digest = tl.sum(bits)
    tl.store(sink, digest, digest == 0x7FC17FC1)


def read(k: Tensor, v: Tensor) -> None:
    """`k` and `v` are `[B, Hkv, T, D]` with equal strides, and dense within a head.

    If their head dims differ, each is read as a pair of its own halves, which takes an even `T`.
    """
    if k.shape != v.shape:
        read(*k.chunk(2, dim=2))
        read(*v.chunk(2, dim=2))
        return
    k, v = (x.view(torch.int32).view(x.shape[0] * x.shape[1], -1) for x in (k, v))
    heads, words = k.shape
    _read[triton.cdiv(words, BLOCK), heads](k, v, None, k.new_empty(1), k.stride(0), words, BLOCK)


def read_pages(k: Tensor, v: Tensor, table: Tensor) -> None:
    """In the table's order."""
    k, v = (x.view(torch.int32).flatten(1) for x in (k, v))
    words = k.shape[1]
    for pages in table.flatten().split(MAX_GRID_ROWS):
        _read[triton.cdiv(words, PAGED_BLOCK), len(pages)](k, v, pages, k.new_empty(1), words, words, PAGED_BLOCK)


def read_bytes(x: Tensor, count: int) -> None:
    """Read the first `count` bytes of a dense tensor, to within a few."""
    # Each half is a multiple of 16 words, so that the compiler makes the loads wide.
    halves = x.view(torch.uint8).view(-1)[: count // 128 * 128].view(2, 1, 1, 1, -1)
    read(*halves)
