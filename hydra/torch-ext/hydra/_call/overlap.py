"""Whether the caller's output shares memory with itself or with an input.

This depends on addresses, which no signature holds, so every call with `out` checks it again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from torch import Tensor

# Views of ordinary tensors are decided in a few steps. Strides that take more than this count as overlapping.
MAX_STEPS = 100_000

# This is a stride in bytes, and the least and the most times that it may be taken.
Term = tuple[int, int, int]


def extent(x: Tensor) -> int:
    """Return how many bytes lie from a tensor's address to the end of its last element."""
    return sum(stride * most for stride, _, most in _terms(x)) + 1 if x.numel() else 0


def refuse_self_overlap(out: Tensor) -> None:
    terms = _terms(out)
    for index, (stride, _, most) in enumerate(terms):
        # Two indices with the same address differ first in this dim, and then in any way in the later ones.
        later = [(other, -count, count) for other, _, count in terms[index + 1 :]]
        if out.numel() and _reaches(((stride, 1, most), *later), 0):
            raise ValueError(f"out must not overlap itself, but has shape {list(out.shape)} and strides {out.stride()}")


def refuse_overlap(out: Tensor, size: int, names: Iterable[str], inputs: Iterable[Tensor]) -> None:
    """Refuse an `out`, whose `extent` is at most `size`, if it has a byte in common with one of the inputs."""
    start = out.data_ptr()
    stop = start + size
    for name, x in zip(names, inputs):
        at = x.data_ptr()
        # No tensor is longer than its storage, which is quicker to ask for than its shape and strides.
        if at < stop and start < at + x.untyped_storage().nbytes() and _meet(out, x):
            raise overlaps(name)


def refuse_traced_overlap(out: Tensor, names: Iterable[str], inputs: Iterable[Tensor]) -> None:
    """Do the same for a tracer's tensors, which have storages and offsets but no addresses."""
    for name, x in zip(names, inputs):
        if x.untyped_storage() is out.untyped_storage() and _share_a_byte(out, x, _offset(x) - _offset(out)):
            raise overlaps(name)


def overlaps(name: str) -> ValueError:
    return ValueError(f"out must not overlap {name}, which the call reads")


def _meet(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors share a byte. Slices of one buffer may interleave without doing so."""
    return not (_is_past(a, b) or _is_past(b, a)) and _share_a_byte(a, b, b.data_ptr() - a.data_ptr())


def _offset(x: Tensor) -> int:
    return int(x.storage_offset()) * x.element_size()


def _share_a_byte(a: Tensor, b: Tensor, distance: int) -> bool:
    """`b` starts `distance` bytes after `a`."""
    if not (a.numel() and b.numel()):
        return False
    backwards = [(stride, -most, 0) for stride, _, most in _terms(b)]
    return _reaches((*_terms(a), *backwards), distance)


def _is_past(a: Tensor, b: Tensor) -> bool:
    storage = b.untyped_storage()
    return a.data_ptr() >= storage.data_ptr() + storage.nbytes()


def _terms(x: Tensor) -> list[Term]:
    """Return the terms whose sums are the offsets of all bytes of a tensor."""
    width = x.element_size()
    sizes = map(int, x.shape)  # Under `torch.jit.trace` they are tensors.
    dims = [(int(stride) * width, 0, size - 1) for size, stride in zip(sizes, x.stride()) if size > 1]
    return [*dims, (1, 0, width - 1)]


@lru_cache(maxsize=256)
def _reaches(terms: Sequence[Term], target: int) -> bool:
    """Return whether the terms can sum to `target`. The search takes the longest strides first."""
    merged: dict[int, tuple[int, int]] = {}
    for stride, least, most in terms:
        if least > most:
            return False
        low, high = merged.get(stride, (0, 0))
        merged[stride] = low + least, high + most
    remaining = sorted((stride, *times) for stride, times in merged.items() if stride)
    targets = {target}
    while remaining:
        stride, least, most = remaining.pop()
        low = sum(other * times for other, times, _ in remaining)
        high = sum(other * times for other, _, times in remaining)
        choices = {x: range(max(least, -((high - x) // stride)), min(most, (x - low) // stride) + 1) for x in targets}
        if sum(map(len, choices.values())) > MAX_STEPS:
            return True
        targets = {x - stride * times for x, choice in choices.items() for times in choice}
    return 0 in targets
