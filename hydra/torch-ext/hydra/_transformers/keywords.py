"""What a model hands to an attention function beside its mask. Each keyword is honoured, harmless or refused."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

HONOURED = "cu_seq_lens_k cu_seq_lens_q max_length_k max_length_q position_ids s_aux"
# These are inputs of other parts of a model. They reach attention only because layers pass on all their keywords.
HARMLESS = """
    cache_position decoder_attention_mask decoder_input_ids decoder_inputs_embeds decoder_position_ids
    encoder_attention_mask encoder_hidden_states encoder_outputs grid_thw image_grid_thw image_sizes input_features
    input_features_mask input_ids inputs_embeds labels logits_to_keep mm_token_type_ids num_items_in_batch
    pixel_attention_mask pixel_values pixel_values_videos position_embeddings second_per_grid_ts seq_idx shift_labels
    spatial_shapes token_type_ids video_grid_thw
"""
KNOWN = frozenset(HONOURED.split() + HARMLESS.split())


class Softmax(NamedTuple):
    """How dot products become weights."""

    scale: float
    softcap: float | None
    sink_logits: Tensor | None
    deterministic: bool
    dropout_p: float = 0.0

    def for_hydra(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "softcap": self.softcap,
            "sink_logits": self.sink_logits,
            "dropout_p": self.dropout_p,
        }

    def for_cache(self) -> dict[str, Any]:
        """Return the keywords that all of FlashAttention's functions take. The one for a cache has no dropout."""
        return {"softmax_scale": self.scale, "softcap": self.softcap or 0.0, "s_aux": self.sink_logits}

    def for_flash(self) -> dict[str, Any]:
        return {**self.for_cache(), "dropout_p": self.dropout_p, "deterministic": self.deterministic}


def refuse(module: torch.nn.Module, reason: str) -> NoReturn:
    raise NotImplementedError(
        f'hydra cannot serve {type(module).__name__}: {reason}. Write attn_implementation="eager" for this model, '
        "or for this part of it in a dict"
    )


def read_keywords(
    module: torch.nn.Module, query: Tensor, given: Mapping[str, Any], known: frozenset[str], drops: bool = False
) -> Softmax:
    """Return what the keywords say about the softmax, after refusing those that the caller cannot honour.

    Args:
        known: The keywords that may carry tensors.
        drops: Whether the caller can apply dropout.
    """
    for name, value in given.items():
        if name not in known and carries_tensor(value):
            refuse(module, f"it passes the tensor `{name}`, which hydra would ignore")
    dropout_p = (given.get("dropout") or 0.0) if module.training else 0.0
    if dropout_p and not drops:
        refuse(module, f"it has an attention dropout of {dropout_p}, which this cache cannot apply")
    if given.get("output_attentions"):
        refuse(module, "`output_attentions` asks for weights that hydra never stores")
    scale = given.get("scaling")
    deterministic = given.get("deterministic")
    if isinstance(scale, Tensor):
        refuse(module, "its `scaling` is a tensor")
    if deterministic is None:
        deterministic = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    return Softmax(
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        softcap=given.get("softcap") or None,
        sink_logits=given.get("s_aux"),
        deterministic=bool(deterministic),
        dropout_p=dropout_p,
    )


def carries_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(carries_tensor(item) for item in value.values())
    if isinstance(value, (list, tuple)):
        return any(carries_tensor(item) for item in value)
    return isinstance(value, Tensor)
