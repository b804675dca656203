"""hydra in transformers. Only the modules inside import it, when it loads the kernel or one of these is called."""

from __future__ import annotations

from typing import Any


def use_in_transformers(model: Any) -> Any:
    """Switch the attention of a loaded transformers model to hydra, and return the model.

    The model then behaves as one that was loaded with hydra as its `attn_implementation`, in `generate_batch` too.
    Layers with latent attention decode from their latent cache, and sparse ones read only the keys that they chose.
    `model.set_attn_implementation` switches it back.
    """
    from .switching import switch  # This imports transformers.

    switch(model)
    return model


def transformers_cache(
    model: Any,
    *,
    budget: int,
    max_tokens: int | None = None,
    sink_tokens: int = 16,
    recent_tokens: int = 128,
    page_size: int = 16,
    offload: bool = False,
) -> Any:
    """Return a `ResidentCache` for each layer of a transformers model, for `model.generate(..., cache=...)`.

    The prompt is attended densely, and each generated token within the budget. Layers with a sliding window keep just
    that window, whatever the budget. This switches the model's attention to functions that use SDPA, or eager
    attention, for other caches.

    Args:
        max_tokens: The most tokens of the prompt and the answer together. Memory for all of them is taken at the first
            call. By default it is the model's `max_position_embeddings`, or unlimited for a ring.
        budget: This and the others are `ResidentCache`'s.
    """
    from .resident import make_cache  # This imports transformers.

    sizes = {"budget": budget, "sink_tokens": sink_tokens, "recent_tokens": recent_tokens, "page_size": page_size}
    return make_cache(model, max_tokens, offload, **sizes)
