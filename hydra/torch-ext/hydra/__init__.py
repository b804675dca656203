"""Attention for LLM decoding and prefill."""

from ._api import hydra, merge_states

__all__ = ["hydra", "merge_states"]
