"""Switching a loaded model to this copy of hydra, without transformers' loader of kernels."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from . import batching
from .attention import attention
from .blocks import extend_indexer
from .latent_layers import extend_latent_layers, rebind_indexers
from .masks import make_mask

# Each loaded copy of hydra needs a name of its own. The module's name will not do, because transformers finds a meaning
# in words such as "flash" and "sdpa".
NAME = f"hydra_{crc32(__name__.encode()):08x}"


def switch(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers.PreTrainedModel, got {type(model).__name__}")
    before = model.config._attn_implementation
    if batching.is_second_name(before):  # A manager is running the model on hydra, and goes by that name.
        return
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    batching.register(NAME)
    extend_indexer()
    extend_latent_layers()
    rebind_indexers(model)
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:  # transformers has only logged a warning.
        raise NotImplementedError(
            f"hydra cannot serve {type(model).__name__}: transformers cannot switch its attention, which stays {before}"
        )
    # A manager that was kept for later calls holds the masks and the graphs of the earlier attention.
    if before != NAME and hasattr(model, "destroy_cached_continuous_batching_manager"):
        model.destroy_cached_continuous_batching_manager()
