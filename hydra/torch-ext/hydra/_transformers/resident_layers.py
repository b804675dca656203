"""The `Cache` that `transformers_cache` returns, with a `ResidentCache` in each layer.

A model hands the new keys to its cache, and the queries to its attention function, but choosing pages needs both. So a
layer of the cache returns the keys with itself attached, and the attention function does all the work.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .._resident.cache import ResidentCache


class ResidentOffset(int):
    """A key offset whose type tells the mask function, which never sees the cache, that the cache is ours."""


class Padding(NamedTuple):
    """What a layer gets in place of a mask. The tensors are None if all new tokens are real."""

    window: int | None
    prompt: bool
    order: Tensor | None = None  # `[B, 1, T, 1]`. It lists each row's real tokens first.
    counts: Tensor | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a ResidentCache has no mask tensor, and cannot serve a model that reads its `{name}`")


def is_prompt(tokens: int) -> bool:
    return tokens > 1 or generate_is_prefilling()


@torch.compiler.disable
def generate_is_prefilling() -> bool:
    """Return whether `generate` is passing the prompt, by a look at the call stack.

    A prompt's last chunk may be a single token, and nothing that a model is given tells it from a generated one.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_prefill" and frame.f_globals.get("__name__") == "transformers.generation.utils":
            return True
        frame = frame.f_back
    return False


class Layers(Cache):
    def __init__(self, layers: list[Layer], restart_at: int) -> None:
        """`restart_at` is the length past which the model throws away a cache to compute all keys anew, or 0."""
        super().__init__(layers=layers)
        self.restart_at = restart_at

    def __bool__(self) -> bool:
        """Be false up to `restart_at`. The model then keeps the cache, which can take a long prompt, or refuse."""
        return self.get_seq_length() > self.restart_at

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Refuse what the cache cannot follow. A forward pass begins with this, so no layer has changed yet."""
        seen = self.get_seq_length()
        if 0 < seen <= self.restart_at < seen + query_length:
            raise NotImplementedError(
                f"this model computes all keys anew when it passes original_max_position_embeddings = {self.restart_at}"
                ", which a ResidentCache cannot follow: stay below that, or start with a longer prompt in one chunk"
            )
        ring = next((layer for layer in self.layers if layer.forgets), None)
        if ring is not None and is_prompt(query_length):
            ring.check_nothing_is_lost()
        return super().get_mask_sizes(query_length, layer_idx)


class Layer(CacheLayerMixin):
    supports_early_init = False

    def __init__(self, options: dict[str, Any], window: int | None, check_model: Callable[[], None]) -> None:
        super().__init__()
        self.options = options
        self.window = window
        self.check_model = check_model
        room = options["budget"] - options["sink_tokens"] - options["recent_tokens"]
        self.forgets = window is None and room < options["page_size"]  # A ring drops tokens that the model would see.
        self.seen = 0  # This counts the tokens with their padding.
        self.resident: ResidentCache
        self.is_initialized: bool

    def check_nothing_is_lost(self) -> None:
        budget = self.options["budget"]
        if self.seen > budget and bool((self.resident.lengths > budget).any()):
            raise NotImplementedError(
                f"a prompt must see all earlier tokens, and this ring has kept only {budget}: reset it and pass the "
                "whole text in one chunk, or choose a budget of at least sink_tokens + recent_tokens + page_size"
            )

    def lazy_initialization(self, k: Tensor, v: Tensor) -> None:
        batch, heads, _, dim = k.shape
        if not self.is_initialized or (not self.seen and batch != len(self.resident.lengths)):
            self.resident = ResidentCache(batch, heads, dim, **self.options, dtype=k.dtype, device=k.device)
            self.is_initialized = True

    def append(self, k: Tensor, v: Tensor) -> None:
        """Take over the keys and values of an unpadded prompt that went into another cache."""
        self.lazy_initialization(k, v)
        self.resident.append(k, v)
        self.seen += k.shape[2]

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.check_model()
        k = k.view_as(k)
        k.resident_layer = self  # type: ignore[attr-defined]
        return k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: Padding, **options: Any) -> list[Tensor]:
        """Append the new tokens, and return the output, followed by the lse if `options` ask for it."""
        window, prompt, order, counts = padding
        if window != self.window:
            raise NotImplementedError(f"the model's mask has the window {window}, but its config says {self.window}")
        # Under autocast, rotating has widened q and k.
        q = q.to(v.dtype)
        k = k.to(v.dtype)
        self.lazy_initialization(k, v)
        if order is not None:
            order = order.to(q.device)
            q, k, v = (x.take_along_dim(order, 2) for x in (q, k, v))
        if counts is not None:
            counts = counts.to(q.device)
        if prompt:
            result = self.resident.prefill(q, k, v, counts, sliding_window=self.window, **options)
        else:
            self.resident.append(k, v, counts)
            result = self.resident.attend(q, **options)
        self.seen += q.shape[2]
        if options["return_lse"]:
            out, lse = result
            results = [out, lse[..., None]]
        else:
            results = [result]
        return results if order is None else [x.take_along_dim(order.argsort(2), 2) for x in results]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, ResidentOffset(self.seen)

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self.options["max_tokens"] or -1

    def reset(self) -> None:
        self.seen = 0
        if self.is_initialized:
            self.resident.reset()

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a ResidentCache cannot reorder rows or drop tokens, as beam search and assistants do"
        )

    reorder_cache = crop = batch_repeat_interleave = batch_select_indices = refuse
