"""What forward-mode derivatives need beside a call's inputs."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Tangents(NamedTuple):
    """The tangents of the first fields of `Inputs`, with their shapes and dtypes. None stands for zeros."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    extra_k: Tensor | None
    extra_v: Tensor | None
    rpb: Tensor | None
