"""For the CPU backend: which weights dropout keeps. It is `_device.dropout`, with each word in an int64."""

from __future__ import annotations

from torch import Tensor

from .._call.dropout import WORDS, threshold


def keeps(seed: Tensor, dropout_p: float, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Return whether each pair is kept. The four positions broadcast against each other."""
    stream = _mix(_mix(seed[0] ^ batch) + head)
    query_words = _mix(stream ^ _mix(seed[0] + query)) | 1
    key_words = _mix(seed[1] + key) | 1
    return (query_words * key_words).int() >= threshold(dropout_p)


def _mix(x: Tensor) -> Tensor:
    x = x % WORDS
    x = (x ^ (x >> 16)) * 0x85EBCA6B % WORDS
    x = (x ^ (x >> 13)) * 0xC2B2AE35 % WORDS
    return x ^ (x >> 16)
