"""Reading and writing the rows of a latent cache on the CPU. A cache here is `[pages, rows, width]`."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call.checks import FP8
from .._call.latent import is_quantised
from .._call.latent_formats import FP8_FORMATS, MIN_SCALE_EXPONENT, NAN_EXPONENT, Format

_NAN_CODE = 0x7F


def read_rows(cache: Tensor, page: Tensor, token: Tensor, row: Format) -> Tensor:
    """Return these rows in fp32."""
    if not row.group:
        return cache[page, token].float()
    codes, scales, rope = (part[page, token].contiguous() for part in _parts(cache, row))
    scales = _power_of_two(scales[:, :-1]) if row.bare_width else scales.view(torch.float32)
    latent = codes.view(FP8).float().unflatten(1, (-1, row.group)) * scales[..., None]
    return torch.cat([latent.flatten(1), rope.view(torch.bfloat16)], 1)


def write_latent(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    # An inference tensor may be written only in inference mode, though a kernel could write it in any.
    with torch.inference_mode(cache.is_inference()), torch.no_grad():
        cache = cache.flatten(2)
        pages, page_size, width = cache.shape
        slots, order = slots.long().sort(stable=True)
        wanted = (slots >= 0) & (slots < pages * page_size)
        wanted[:-1] &= slots[:-1] != slots[1:]  # Of the rows that share a slot, only the last is written.
        place = slots[wanted] // page_size, slots[wanted] % page_size
        rows = rows.flatten(1)[order[wanted]]
        if not is_quantised(cache):
            cache[place] = rows
            return
        row = FP8_FORMATS[width]
        for part, data in zip(_parts(cache, row), _quantise(rows, row)):
            part[place] = data.contiguous().view(torch.uint8)


def _parts(cache: Tensor, row: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the bytes of the codes, of the scales and of the rotary part, each `[pages, rows, bytes]`."""
    cache = cache.view(torch.uint8)
    if not row.bare_width:
        return cache[..., : row.latent], cache[..., row.latent : row.rope_at], cache[..., row.rope_at :]
    page_size = cache.shape[1]
    rows = cache.flatten(1)[:, : page_size * row.bare_width].unflatten(1, (page_size, row.bare_width))
    scales = cache.flatten(1)[:, page_size * row.bare_width :].unflatten(1, (page_size, row.width - row.bare_width))
    return rows[..., : row.latent], scales, rows[..., row.rope_at :]


def _quantise(rows: Tensor, row: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, the scales and the rotary part."""
    groups = rows[:, : row.latent].float().unflatten(1, (-1, row.group))
    largest = groups.abs().amax(-1)
    finite = largest.isfinite()
    # The largest code is 448, which is 0.875 * 2^9.
    mantissa, exponent = torch.frexp(largest.clamp(min=torch.finfo(torch.float32).tiny))
    exponent = (exponent + (127 - 9) + (mantissa > 0.875)).clamp(min=MIN_SCALE_EXPONENT)
    exponent = exponent.masked_fill(~finite, NAN_EXPONENT).to(torch.uint8)
    scales = _power_of_two(exponent)
    codes = (groups / scales[..., None]).to(FP8).view(torch.uint8).masked_fill(~finite[..., None], _NAN_CODE)
    stored = torch.nn.functional.pad(exponent, (0, 1)) if row.bare_width else scales
    return codes.flatten(1), stored, rows[:, row.latent :].bfloat16()


def _power_of_two(e8m0: Tensor) -> Tensor:
    return (e8m0.int() << 23).view(torch.float32).masked_fill(e8m0 == NAN_EXPONENT, torch.nan)
