"""The checks of a call with `precision="fp8"`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._common.eight_bit import formats
from .arguments import Extras, Options
from .checks import Names, named_tensors


def with_precision(
    precision: Any, q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, names: Names
) -> Options:
    """Return the options of an otherwise checked call."""
    if not formats.is_asked_for(precision):
        return options
    check_eight_bit(q, k, v, extras, options, names)
    return options._replace(eight_bit=True)


def check_eight_bit(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, names: Names) -> None:
    formats.check_operands({"q": q, "k": k, "v": v})
    formats.refuse_options(
        {
            "attn_mask": extras.attn_mask is not None,
            "alibi_slopes": extras.alibi_slopes is not None,
            "block_table": extras.block_table is not None,
            "batch_invariant": options.batch_invariant,
            "dropout_p": options.dropout_p != 0,
            "sink_tokens": options.sink_tokens != 0,
            "softcap": options.softcap != 0,
        }
    )
    formats.refuse_gradients(dict(named_tensors(q, k, v, extras, names)))
