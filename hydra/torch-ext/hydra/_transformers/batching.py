"""Continuous batching, as in `generate_batch`.

transformers batches continuously only with SDPA, eager attention or a name that contains "flash". It would refuse
hydra, or switch to another kernel. So while a manager runs, a model on hydra goes by a second name that it accepts.
Such a name also gets batches without masks, and CUDA graphs by default. There are two second names, one of which tells
the cache that the model's layers can read its pages in place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from . import paged_cache, pages
from .attention import attention, run
from .keywords import KNOWN, read_keywords, refuse
from .masks import make_mask
from .plans import Band, Packed, Sequences

# The paged cache has used these before attention is called, or the sampler uses them after it.
KNOWN_IN_BATCHES = KNOWN | {"read_index", "write_index", "logits_indices", "logits_processor_args"}
KNOWN_WITH_PAGES = KNOWN_IN_BATCHES | {paged_cache.PAGES, "block_table", "k_cache", "v_cache"}


class SecondNames(NamedTuple):
    gathered: str
    paged: str


_second_names: dict[str, SecondNames] = {}


def register(name: str) -> None:
    # A digit after "flash" would pass for a version of FlashAttention.
    names = SecondNames(gathered=f"{name} in place of flash", paged=f"{name} on pages in place of flash")
    _second_names[name] = names
    for second in names:
        AttentionInterface.register(second, paged_attention)
        AttentionMaskInterface.register(second, make_mask)
    paged_cache.names.add(names.paged)
    extend_manager()


def is_second_name(name: str) -> bool:
    return any(name in names for names in _second_names.values())


@cache
def extend_manager() -> None:
    """Make the manager give a model on hydra its second name, just before it looks at the name."""
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None:
        return

    @wraps(switch)
    def switch_or_rename(manager: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        rename(manager, model)
        return switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_or_rename
    for step in ("__init__", "warmup", "start"):
        setattr(ContinuousBatchingManager, step, renamed_unless_failing(getattr(ContinuousBatchingManager, step)))


def rename(manager: Any, model: Any) -> None:
    name = model.config._attn_implementation
    if name in _second_names:
        model.config._attn_implementation = choose_second_name(model, name)
        manager._original_attn_impl = name  # The manager sets it again when it stops.


def renamed_unless_failing(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a step of a manager's start. If it fails, nothing else would give the model its first name back."""

    @wraps(step)
    def run_step(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(manager, "model"):  # An earlier attempt may have failed.
            rename(manager, manager.model)
        try:
            return step(manager, *args, **kwargs)
        except BaseException:
            if hasattr(manager, "model") and manager._original_attn_impl in _second_names and not manager.is_running():
                manager.model.config._attn_implementation = manager._original_attn_impl
                manager._original_attn_impl = None
            raise

    return run_step


def choose_second_name(model: Any, name: str) -> str:
    names = _second_names[name]
    model.config._attn_implementation = names.gathered
    try:
        # The manager puts the model into evaluation mode too.
        reads_pages = paged_cache.extend() and paged_cache.attends_what_it_caches(model.eval())
    finally:
        model.config._attn_implementation = name
    return names.paged if reads_pages else names.gathered


def paged_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:  # The manager begins with an ordinary forward pass.
        if paged_cache.WITNESS in given:
            given[paged_cache.WITNESS](key, value)
        return attention(module, query, key, value, attention_mask, **given)
    layer_pages = given.get(paged_cache.PAGES)
    softmax = read_keywords(module, query, given, known=KNOWN_IN_BATCHES if layer_pages is None else KNOWN_WITH_PAGES)
    q_starts = given.get("cu_seq_lens_q")
    k_starts = given.get("cu_seq_lens_k")
    if "write_index" not in given or not isinstance(q_starts, Tensor) or not isinstance(k_starts, Tensor):
        refuse(module, "during continuous batching it has neither a mask nor the paged cache")
    band = Band(causal=True, window=window_of(module, given.get("sliding_window")))
    if layer_pages is not None:
        return pages.attend(module, query, key, value, pages=layer_pages, band=band, softmax=softmax), None
    sequences = Sequences(band.window_size(), q_starts, k_starts, longest=given["max_length_q"])
    return run(Packed((sequences,)), module, query, key, value, softmax), None


def window_of(module: Any, passed: int | None) -> int | None:
    """Return a layer's sliding window, or None.

    There is no mask here. The config says which one the layer would get, and not every layer passes its window.
    """
    config = module.config
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    default_kind = "sliding_attention" if window else "full_attention"
    kind = kinds[module.layer_idx] if kinds else default_kind
    if kind not in ("full_attention", "sliding_attention") or not getattr(config, "is_causal", True):
        refuse(module, "continuous batching is for causal layers with full or sliding attention")
    return passed or (window if kind == "sliding_attention" else None)
