# Generated from common/eight_bit/emulation.py by `scripts/run sync`. Edit that file, not this one.
"""The rounding of `formats`, in PyTorch. It is the CPU's backend, and the judge of the kernels on a new Triton."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import formats
from .formats import MAX_E4M3, MAX_INT8, MIN_SCALE, SAMPLES, TILE


def sample_positions(start: int, stop: int, device: torch.device) -> Tensor:
    """Return the keys that the centre of those from `start` to before `stop` is made from."""
    return start + (2 * torch.arange(SAMPLES, device=device) + 1) * (stop - start) // (2 * SAMPLES)


def centre_of(samples: Tensor) -> Tensor:
    """Return `[..., 1, dim]` for samples `[..., SAMPLES, dim]`. A sample of zeros counts as absent."""
    samples = samples.float()
    size = _size_of(samples)
    usable = size.isfinite() & (size > 0)
    rank = (usable.mT & (size.mT <= size)).sum(-1, keepdim=True)
    reaches_quartile = usable & (4 * rank >= usable.sum(-2, keepdim=True))
    quartile = size.where(reaches_quartile, torch.inf).amin(-2, keepdim=True)
    kept = usable & (size <= formats.MAX_SAMPLE_OVER_QUARTILE * quartile)
    return (samples / kept.sum(-2, keepdim=True)).where(kept, 0).sum(-2, keepdim=True)


def rotated(x: Tensor) -> Tensor:
    """Multiply rows by a Hadamard matrix over their length. The products of two such rows shrink by that length."""
    dim = x.shape[-1]
    index = torch.arange(dim, device=x.device)
    # The second term flips some channels' signs, so that a constant row is spread like any other.
    bits = index[:, None] & (index ^ index[:, None] >> 1)
    parity = (bits[..., None] >> torch.arange(dim.bit_length(), device=x.device)).sum(-1) % 2
    return x.bfloat16().float() @ ((1 - 2 * parity) / dim).float()


def round_queries(q: Tensor, centre: Tensor, scale: float) -> Tensor:
    """Return rows whose products with those of `round_keys` are the scores. Their last channel is the shift."""
    spread = rotated(q)
    step = _step_for(_size_of(spread), MAX_INT8)
    shift = (q.float() * centre).sum(-1, keepdim=True) * scale
    return torch.cat([(spread / step).round() * (step * (scale * q.shape[-1])), shift.nan_to_num()], -1)


def round_keys(k: Tensor, centre: Tensor, present: Tensor, hidden: Tensor | None = None) -> Tensor:
    """Return keys `[..., keys, dim]` rounded, with one more channel that says whether they are centred.

    One that is not finite becomes NaN, one that is not `present` zeros, and a `hidden` one makes its tile irregular.
    Both are `[..., keys, 1]`.
    """
    k = k.float().where(present, 0)
    apart = present & (formats.MAX_CENTRE_OVER_KEY * _size_of(k) < _size_of(centre))
    centred = (present & ~apart).float()
    keys = _in_tiles(rotated(k - centred * centre))
    size = _size_of(keys)
    largest, least, mean = _survey(size.masked_fill(_in_tiles(apart if hidden is None else apart | hidden), torch.inf))
    limit = torch.minimum(formats.MAX_KEY_OVER_MEAN * mean, formats.MAX_KEY_OVER_LEAST * least)
    irregular = largest.isinf() | (largest > limit)
    step = _step_for(size.where(irregular, largest), MAX_INT8)
    return torch.cat([((keys / step).round() * step).flatten(-3, -2)[..., : k.shape[-2], :], centred], -1)


def round_values(v: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values' codes in fp32, and a scale for each. One that is not finite gets zeros, and a scale of NaN."""
    values = _in_tiles(v.float().where(present, 0))
    size = _size_of(values)
    largest, least, _ = _survey(size)
    irregular = largest.isinf() | (largest > formats.MAX_VALUE_OVER_LEAST * least)
    step = _step_for(size.where(irregular, largest), MAX_E4M3)
    codes = _to_e4m3(values / step).nan_to_num(0.0)
    return codes.flatten(-3, -2)[..., : v.shape[-2], :], step.flatten(-3, -2)[..., : v.shape[-2], :]


def _in_tiles(x: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, -x.shape[-2] % TILE)).unflatten(-2, (-1, TILE))


def _size_of(x: Tensor) -> Tensor:
    """Return each row's largest magnitude. NaN counts as infinite."""
    return x.abs().amax(-1, keepdim=True).nan_to_num(nan=torch.inf, posinf=torch.inf)


def _survey(size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the largest, the least and the mean of each tile's sizes above 0."""
    counts = size > 0
    mean = size.sum(-2, keepdim=True) / counts.sum(-2, keepdim=True).clamp_min(1)
    return size.amax(-2, keepdim=True), size.where(counts, torch.inf).amin(-2, keepdim=True), mean


def _step_for(size: Tensor, max_code: float) -> Tensor:
    return (size * (1 / max_code)).clamp_min(MIN_SCALE).masked_fill(size.isinf(), torch.nan)


def weighted_values(weights: Tensor, hidden: Tensor, value_codes: Tensor, value_scales: Tensor) -> Tensor:
    """Round weights `[..., rows, keys]` a tile at a time, and multiply them by the values."""
    keys = weights.shape[-1]
    tiles = pad((weights * value_scales.mT).masked_fill(hidden, 0), (0, -keys % TILE)).unflatten(-1, (-1, TILE))
    step = (tiles.amax(-1, keepdim=True) / 2**formats.WEIGHT_BITS).clamp_min(torch.finfo(torch.float32).tiny)
    return (_to_e4m3(tiles / step) * step).flatten(-2)[..., :keys] @ value_codes


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-MAX_E4M3, MAX_E4M3).to(torch.float8_e4m3fn).float()
