"""Attention for LLM decoding and prefill."""

from . import layers
from ._api import hydra, merge_states

__all__ = ["hydra", "layers", "merge_states"]
