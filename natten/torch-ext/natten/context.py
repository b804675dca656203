"""NATTEN's global switches. All remember their settings, but only `use_deterministic_algorithms` changes anything."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class MemoryUsagePreference(Enum):
    Default = 0
    Strict = 1
    Unrestricted = 2


@dataclass
class _Settings:
    deterministic: bool = False
    kv_parallelism: bool = True
    memory: MemoryUsagePreference = MemoryUsagePreference.Default
    flex_compile: bool = False
    flex_compile_backprop: bool = False


_settings = _Settings()


def use_deterministic_algorithms(mode: bool = True) -> None:
    """Make gradients repeat bit for bit, as `torch.use_deterministic_algorithms` also does."""
    _settings.deterministic = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    return _settings.deterministic


def use_kv_parallelism_in_fused_na(mode: bool = True) -> None:
    _settings.kv_parallelism = bool(mode)


def is_kv_parallelism_in_fused_na_enabled() -> bool:
    return _settings.kv_parallelism


def set_memory_usage_preference(pref: str = "default") -> None:
    choices = {choice.name.lower(): choice for choice in MemoryUsagePreference}
    if not isinstance(pref, str) or pref not in choices:
        raise ValueError(f"pref must be one of {list(choices)}, got {pref!r}")
    _settings.memory = choices[pref]


def get_memory_usage_preference() -> MemoryUsagePreference:
    return _settings.memory


def is_memory_usage_default() -> bool:
    return _settings.memory is MemoryUsagePreference.Default


def is_memory_usage_strict() -> bool:
    return _settings.memory is MemoryUsagePreference.Strict


def is_memory_usage_unrestricted() -> bool:
    return _settings.memory is MemoryUsagePreference.Unrestricted


def allow_flex_compile(mode: bool = True, backprop: bool = False) -> None:
    _settings.flex_compile = bool(mode)
    _settings.flex_compile_backprop = bool(mode and (backprop or _settings.flex_compile_backprop))


def allow_flex_compile_backprop(mode: bool = True) -> None:
    """Set the switch for the backward pass, which can be on only while `allow_flex_compile` is."""
    _settings.flex_compile_backprop = bool(mode and _settings.flex_compile)


def disable_flex_compile() -> None:
    allow_flex_compile(False)


def disable_flex_compile_backprop() -> None:
    allow_flex_compile_backprop(False)


def is_flex_compile_allowed() -> bool:
    return _settings.flex_compile


def is_flex_compile_backprop_allowed() -> bool:
    return _settings.flex_compile_backprop
