"""Making the cache of transformers' continuous batching hand its pages to hydra.

transformers passes a block table only to FlashAttention 2 and 3, and only if every request decodes. In any other batch,
it copies each layer's keys and values out of the pages. Two wrappers change both, for the models that go by one of
`names`. For all other models they call transformers' own code.
"""

from __future__ import annotations

import inspect
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from .._call.checks import MAX_HEAD_DIM
from .pages import Batch, LayerPages, Mixed, decoding_batch, table_from_slots

# These keywords go from the cache's `update` to the attention function of the same layer.
PAGES = "hydra_pages"
WITNESS = "hydra_witness"

UPDATE_PARAMETERS = ["self", "key_states", "value_states", "layer_idx", "kwargs"]
PROBE_TOKENS = 16  # transformers probes with as many, so the same kernel serves both.

names: set[str] = set()
_batches: WeakKeyDictionary[Any, Batch] = WeakKeyDictionary()


@cache
def extend() -> bool:
    """Install the wrappers. Return False, and leave the copying as it is, if this release's cache is unfamiliar."""
    try:
        setup = continuous_batching.initialization
        paged_cache = continuous_batching.cache.PagedAttentionCache
        check_table = setup.ensure_block_table_is_available
        kinds_of_layers = setup.group_layers_by_attn_type
        update = paged_cache.update
    except AttributeError:
        return False
    if list(inspect.signature(update).parameters) != UPDATE_PARAMETERS:
        return False
    if not hasattr(continuous_batching.cache, "HookedDummyCache"):
        return False

    @wraps(check_table)
    def keep_table(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation not in names or set(kinds_of_layers(config)) != {"full_attention"}:
            check_table(config, *args, **kwargs)

    def update_in_place(self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> Any:
        if self.config._attn_implementation not in names:
            return update(self, key_states, value_states, layer_idx, kwargs)
        allocator = self.layer_to_allocator[layer_idx]
        slots = kwargs["read_index"][allocator.index]
        # A sliding layer keeps a ring, which no table describes. A batch of new prompts has nothing to read.
        if not allocator.supports_block_table or (kwargs.get("block_table") is None and not len(slots)):
            return update(self, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = [index[:0] for index in kwargs["read_index"]]  # Without these, it only writes.
        new_k, new_v = update(self, key_states, value_states, layer_idx, kwargs)
        k, v = allocator.get_cache_for_block_table(layer_idx)
        kwargs[PAGES] = LayerPages(_shared_batch(allocator, layer_idx, slots, kwargs), k, v, new_k, new_v)
        return new_k, new_v

    setup.ensure_block_table_is_available = keep_table
    paged_cache.update = torch.compiler.disable(update_in_place)  # transformers does not compile its own either.
    return True


def _shared_batch(allocator: Any, layer: int, slots: Tensor, given: dict[str, Any]) -> Batch:
    """Return the batch's table and lengths, which the first layer of each forward pass works out for all.

    They must not outlast the pass. A graph is captured just after a pass on the very same tensors, and it has to hold
    the kernels that derive them.
    """
    batch = _batches.pop(allocator, None)
    if batch is None or layer == allocator.layer_indices[0]:
        k_starts = given["cu_seq_lens_k"]
        if given.get("block_table") is not None:
            batch = decoding_batch(given["block_table"], k_starts)
        else:
            table = table_from_slots(slots, k_starts, allocator.tokens_per_page, most_keys=given["max_length_k"])
            batch = Mixed(table, given["cu_seq_lens_q"], k_starts, most_queries=given["max_length_q"])
    if layer != allocator.layer_indices[-1]:
        _batches[allocator] = batch
    return batch


@torch.no_grad()
def attends_what_it_caches(model: Any) -> bool:
    """Return whether every layer hands the cache's keys and values straight to attention, once, in a form for pages.

    JetMoE repeats them first, for example, and DiffLlama attends twice. Such layers need them gathered.
    """
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if "indexed_attention" in kinds:  # Its indexer needs more of a cache than the probe has.
        return False
    layers: list[list[bool]] = []

    def update(key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> tuple[Tensor, Tensor]:
        calls: list[bool] = []
        dim = key_states.shape[-1]
        fits = key_states.shape == value_states.shape and dim <= MAX_HEAD_DIM
        kwargs[WITNESS] = lambda k, v: calls.append(fits and k is key_states and v is value_states)
        layers.append(calls)
        return key_states, value_states

    probe = continuous_batching.cache.HookedDummyCache()
    probe.update = update
    positions = torch.arange(PROBE_TOKENS, device=model.device)[None]
    model(input_ids=torch.zeros_like(positions), position_ids=positions, attention_mask=None, cache=probe)
    return bool(layers) and all(calls == [True] for calls in layers)
