"""The launch before a pass over packed sequences, with hydra's limits on their offsets."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._call.arguments import Extras
from .._common import packing
from .._common.device.packing import MAX_START


def begin_packed(
    q: Tensor, k: Tensor, extras: Extras, zeroed: Sequence[Tensor | None], lse: Tensor | None = None
) -> Extras:
    """Run `packing.begin_packed`, and give NaN for offsets outside a tensor. Clamping them would shift the mask."""
    k_limit = k.shape[0] if extras.offsets_bound_keys else MAX_START.value
    ordered: Extras = packing.begin_packed(extras, zeroed, lse, limits=(q.shape[0], k_limit))
    return ordered
