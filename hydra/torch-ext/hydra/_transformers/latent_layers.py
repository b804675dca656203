"""Finding the layers with latent attention, and keeping them from expanding their cache or storing an indexer's scores.

A layer keeps its own `forward`. Two wrappers do the work: one of its `expand_kv`, and one of its indexer's `forward`.
They belong to the classes and look at a layer's config in each call, so a model holds nothing of hydra's. For a model
on another attention they call transformers' own code.

A class gets its wrapper only if the digest of its code is listed here. Before adding a digest, check that the layer
hands the results of `expand_kv` straight to the attention function, and makes a sparse layer's mask of just the
`indices` that it passes. For an indexer, check that `indexer.choose` does what its `forward` does.
"""

from __future__ import annotations

import sys
from functools import cache, wraps
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import __version__, logging

from . import indexer, projections
from .attention import attention
from .indexer import Style
from .latent import Latents, can_absorb
from .torch_private import has_hooks
from .vouching import digest, runs_own_forward

# Each family has the digest of its attention's `forward` and `expand_kv`.
FAMILIES = {
    "axk1": "a9fc06c2c0a5",
    "axk2": "7f5c44b72bc5",
    "bailing_hybrid": "e1cabb988413",
    "deepseek_v2": "c71ff0c8e388",
    "deepseek_v3": "c7b86ba2ff62",
    "deepseek_v32": "d4d1a0909884",
    "dots3_note": "bd521d069889",
    "glm4_moe_lite": "c7b86ba2ff62",
    "glm5_next": "f33a500e4d36",
    "glm_moe_dsa": "102793aa24bf",
    "hy_v4": "37d36163cee0",
    "hy_v4_vl": "37d36163cee0",
    "kimi_linear": "aafb0fb2b69c",
    "longcat_flash": "955fd0295892",
    "minicpm3": "2d4dca76c21e",
    "mistral4": "3fe586406b01",
    "mistral_large4": "37b6935a9ea3",
    "youtu": "c7b86ba2ff62",
}
# These are the digests of an indexer's `forward` with the two functions through which it chooses.
INDEXERS = {
    "748fa6c7cbe7": Style("apply_rotary_pos_emb"),
    "8db2e24b4ebb": Style("apply_rotary_pos_emb_interleave"),
    "cd94f8278c86": Style("apply_rotary_pos_emb_interleave", rotates_last=True, casts_for_norm=True),
}
# The first one's indexer has a copy of the config, which no switch reaches. Those of the others work in another way.
OTHER_INDEXERS = ("dots3_note", "glm5_next", "mistral_large4")
FP8_LINEAR = "35c3d56d497a"  # This is the digest of its `forward`.

_indexer_forwards: dict[type, Any] = {}  # Each wrapped class has the `forward` that it had before.


def extend_latent_layers() -> None:
    """Wrap the classes of the families that have been imported, as that of a model has when it asks for hydra."""
    for name in FAMILIES:
        family = sys.modules.get(f"transformers.models.{name}.modeling_{name}")
        if family is not None:
            extend_family(name, family)
            learn_fp8_linear()


def rebind_indexers(model: torch.nn.Module) -> None:
    """Lead accelerate's hooks to the wrapper. Those of a model on several GPUs have bound an indexer's `forward`."""
    for module in model.modules():
        bound = getattr(module.__dict__.get("_old_forward"), "__func__", None)
        if bound is not None and bound is _indexer_forwards.get(type(module)):
            module.__dict__["_old_forward"] = MethodType(type(module).forward, module)


@cache
def extend_family(name: str, family: ModuleType) -> None:
    for kind in [x for x in vars(family).values() if isinstance(x, type) and issubclass(x, torch.nn.Module)]:
        if "expand_kv" in vars(kind):
            found = digest(kind.forward, vars(kind)["expand_kv"])
            if found == FAMILIES[name]:
                extend_attention(kind, family)
            else:
                warn_of_change(kind, found, consequence="expand their latent cache")
        elif kind.__name__.endswith("Indexer") and name not in OTHER_INDEXERS:
            found = digest(kind.forward, *choosers_of(family))
            if found in INDEXERS:
                extend_indexer(kind, family, INDEXERS[found])
            else:
                warn_of_change(kind, found, consequence="store all their scores")


def warn_of_change(kind: type, found: str | None, consequence: str) -> None:
    logging.get_logger("transformers").warning(
        f"hydra does not know the code of {kind.__name__} in transformers {__version__}, whose digest is {found}, so "
        f"such layers {consequence}. The results are right, but long contexts need more time and memory."
    )


@cache
def learn_fp8_linear() -> None:
    try:
        from transformers.integrations.finegrained_fp8 import FP8Linear
    except ImportError:
        return
    if digest(FP8Linear.forward) == FP8_LINEAR:
        projections.FORWARDS[FP8Linear] = FP8Linear.forward


def choosers_of(family: ModuleType) -> tuple[Any, Any]:
    return getattr(family, "select_indexer_tokens", None), getattr(family, "select_topk_indices", None)


def is_on_hydra(module: Any, family: ModuleType) -> bool:
    """Return whether a layer will call hydra's attention function. In `generate_batch` it calls another."""
    return family.ALL_ATTENTION_FUNCTIONS.get(module.config._attn_implementation) is attention


def extend_attention(kind: Any, family: ModuleType) -> None:
    forward = kind.forward
    expand = kind.expand_kv

    @wraps(expand)
    def expand_later(self: Any, kv_nope: Tensor, k_rot: Tensor) -> Any:
        # A subclass, or a later change to the class or the layer, could compute with the keys and values.
        known = type(self) is kind and kind.forward is forward and "expand_kv" not in self.__dict__
        if not (known and is_on_hydra(self, family) and runs_own_forward(self) and can_absorb(self, kv_nope, k_rot)):
            return expand(self, kv_nope, k_rot)
        latents = Latents(self, expand, latent=kv_nope, rope=k_rot)
        return latents, latents

    kind.expand_kv = expand_later


def extend_indexer(kind: Any, family: ModuleType, style: Style) -> None:
    forward = _indexer_forwards[kind] = kind.forward
    select_tokens, select_top = choosers_of(family)

    @wraps(forward)
    def choose_or_forward(self: Any, *args: Any, **given: Any) -> Any:
        # The layers pass everything by keyword.
        known = not args and "past_key_values" not in given and is_on_hydra(self, family)
        unchanged = family.select_indexer_tokens is select_tokens and family.select_topk_indices is select_top
        if not (known and unchanged and indexer.can_choose(self, given["hidden_states"], given["attention_mask"])):
            return forward(self, *args, **given)
        indices: Any = indexer.choose(self, family, style, **given)
        # No list repeats a key, unless other code gets the lists before the layer does, and changes them in place.
        outermost = type(self).forward is choose_or_forward and runs_own_forward(self)
        indices.hydra_distinct = outermost and not has_hooks(self)
        return indices

    kind.forward = choose_or_forward
