"""Making a model's `transformers_cache`."""

from __future__ import annotations

from functools import partial
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, PreTrainedModel, __version__
from transformers.cache_utils import get_layer_types_and_kwargs

from .._call.scalars import flag
from .._resident.checks import check_budget
from .resident_attention import attention, mask
from .resident_layers import Layer, Layers


def make_cache(model: Any, max_tokens: int | None, offload: bool, **budget: int) -> Layers:
    windows = windows_of(model)
    config = model.config.get_text_config(decoder=True)
    # The default of `max_tokens` depends on the other sizes, so they are checked first, with a stand-in for it.
    sizes = check_budget(1 if max_tokens is None else max_tokens, **budget)
    if max_tokens is None and sizes.budget > sizes.sink_tokens + sizes.recent_tokens:
        max_tokens = getattr(config, "max_position_embeddings", None)
    check_budget(max_tokens, **budget)
    options = {"max_tokens": max_tokens, "offload": flag("offload", offload)}
    name = switch_attention(model)

    def check_model() -> None:
        if config._attn_implementation != name:
            raise ValueError("the model's attn_implementation has changed: call transformers_cache again")

    def layer(window: int | None) -> Layer:
        if window is None:
            return Layer(options | budget, window, check_model)
        kept = min(window, max_tokens or window)
        return Layer(options | {"budget": kept, "sink_tokens": 0, "recent_tokens": kept}, window, check_model)

    restart_at = getattr(config, "original_max_position_embeddings", None) or 0
    return Layers([layer(window) for window in windows], restart_at)


def windows_of(model: Any) -> list[int | None]:
    """Return each layer's sliding window, or raise if the cache cannot serve the model."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers.PreTrainedModel, got {type(model).__name__}")
    if not hasattr(GenerationMixin, "_prefill"):
        raise RuntimeError(f"transformers_cache cannot tell a prompt from an answer in transformers {__version__}")
    config = model.config.get_text_config(decoder=True)
    crosses = model.config.is_encoder_decoder or getattr(config, "cross_attention_layers", None)
    if not crosses and model.is_backend_compatible():
        kinds, settings = get_layer_types_and_kwargs(config)
        if len(kinds) == config.num_hidden_layers and set(kinds) <= {"full_attention", "sliding_attention"}:
            return [each.get("sliding_window") for each in settings]
    raise ValueError(
        "model must be a decoder that uses transformers' AttentionInterface, with full or sliding attention and "
        f"keys of its own in every layer, which {type(model).__name__} is not"
    )


def switch_attention(model: Any) -> str:
    """Switch the model to attention functions that leave other caches to transformers, and return their name.

    Each loaded revision of hydra has a name of its own.
    """
    fallback = "sdpa" if model._supports_sdpa and not model.config._attn_implementation.endswith("eager") else "eager"
    name = f"{__package__}_resident_{fallback}"
    AttentionInterface.register(name, partial(attention, fallback))
    AttentionMaskInterface.register(name, partial(mask, fallback))
    model.set_attn_implementation(name)
    return name
