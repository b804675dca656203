"""Attention for serving and training LLMs."""

from . import layers
from ._api import hydra, merge_states, transformers_cache
from ._flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._resident.cache import ResidentCache
from ._sharded import sharded_decode

__all__ = [
    "ResidentCache",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "hydra",
    "layers",
    "merge_states",
    "sharded_decode",
    "transformers_cache",
]
