"""What a row of a latent cache holds."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

MAX_VALUE_DIM = 512
MAX_ROPE_DIM = 128


@dataclass(frozen=True)
class Format:
    """A row is a latent part and then a rotary part. All of it is a key, and its first `value_dim` numbers are a value.

    In an FP8 format the latent part is e4m3 codes, each `group` of which has a scale, and the rotary part is bf16.
    """

    latent: int
    rope: int
    value_dim: int  # Triton would take a field called `value` for its own.
    group: int = 0  # This is 0 if the row is not quantised.
    width: int = 0  # The bytes of a token, with its scales.
    rope_at: int = 0  # The byte of the row at which its rotary part starts.
    # Unless this is 0, a page holds its rows of so many bytes, and then their e8m0 scales. Otherwise a row holds its
    # own fp32 scales, after its codes.
    bare_width: int = 0


DEEPSEEK_V32 = Format(latent=512, rope=64, value_dim=512, group=128, width=656, rope_at=528)
DEEPSEEK_V4 = Format(latent=448, rope=64, value_dim=512, group=64, width=584, rope_at=448, bare_width=576)
FP8_FORMATS = {DEEPSEEK_V32.width: DEEPSEEK_V32, DEEPSEEK_V4.width: DEEPSEEK_V4}

# The widths of the rows that FlashMLA's functions take, and of the values in them.
FLASH_MLA_VALUE_DIMS = {576: 512, 512: 512, 320: 256}

# A scale is a power of two, with an exponent whose bias is 127. FlashMLA floors it at 1e-4, which rounds up to 2^-13.
MIN_SCALE_EXPONENT = 127 - 13
NAN_EXPONENT = 255


def refuse_cut_pages(name: str, pages: Tensor) -> None:
    """Refuse pages of bytes that could be `longer[:, :n]`, whose scales would have been left behind.

    Nothing tells such a slice from whole pages that lie as far apart, so this refuses any room for another row. It
    also refuses a single page, whose stride says nothing, since torch sets that of a new dim to fit.
    """
    if pages.shape[0] == 1 or pages.stride(0) >= (pages.shape[1] + 1) * pages.shape[-1]:
        raise ValueError(
            f"{name} must have whole pages, since their scales follow their rows, but with the shape "
            f"{list(pages.shape)} and the strides {pages.stride()} it could be a slice of longer ones. A copy of a "
            "slice lacks the scales too, so pass the unsliced pages. If these are whole, pass whole_pages=True"
        )
