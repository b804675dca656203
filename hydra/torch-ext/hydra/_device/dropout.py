"""Which weights dropout keeps. That is a function of a seed and of the positions, so no mask is stored.

Each query of each head gets a random odd word, and so does each key. A pair is kept if the product of its two words,
modulo 2**32, reaches a threshold. That costs one multiplication for each score, however a tile is laid out.
`_cpu.dropout` computes the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Dropout(NamedTuple):
    seed: tl.tensor  # It points to two integers.
    threshold: tl.tensor  # The products are compared with it as signed numbers.
    factor: tl.tensor  # It makes up for the weights that are dropped.


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """Scramble unsigned words, with the finaliser of Appleby's MurmurHash3."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def query_words(dropout: Dropout, batch: tl.tensor, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    seed = tl.load(dropout.seed).to(tl.uint32)
    stream = mix(mix(seed ^ batch.to(tl.uint32)) + head.to(tl.uint32))
    return mix(stream ^ mix(seed + query.to(tl.uint32))) | 1


@triton.jit
def key_seed(dropout: Dropout) -> tl.tensor:
    return tl.load(dropout.seed + 1).to(tl.uint32)


@triton.jit
def key_words(seed: tl.tensor, key: tl.tensor) -> tl.tensor:
    return mix(seed + key.to(tl.uint32)) | 1


@triton.jit
def reaches(dropout: Dropout, of_queries: tl.tensor, of_keys: tl.tensor) -> tl.tensor:
    """Return whether the products of these words reach the threshold."""
    return (of_queries * of_keys).to(tl.int32) >= dropout.threshold


@triton.jit
def keeps(dropout: Dropout, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Return whether each pair is kept. The four positions broadcast against each other."""
    return reaches(dropout, query_words(dropout, batch, head, query), key_words(key_seed(dropout), key))
