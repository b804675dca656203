"""NATTEN's global switches. All remember their settings, but only `use_deterministic_algorithms` changes anything."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import partial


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
    fused: bool = True
    tiled: bool = False
    gemm: bool = False
    tf32_in_gemm: bool = False
    tune_forward: bool = False
    tune_backward: bool = False
    thorough_forward: bool = False
    thorough_backward: bool = False


_settings = _Settings()


def use_deterministic_algorithms(mode: bool = True) -> None:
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
    """Takes hold only while `allow_flex_compile` is on."""
    _settings.flex_compile_backprop = bool(mode and _settings.flex_compile)


def disable_flex_compile() -> None:
    allow_flex_compile(False)


def disable_flex_compile_backprop() -> None:
    allow_flex_compile_backprop(False)


def is_flex_compile_allowed() -> bool:
    return _settings.flex_compile


def is_flex_compile_backprop_allowed() -> bool:
    return _settings.flex_compile_backprop


# The rest are those of NATTEN 0.17 and before.


def use_fused_na(
    mode: bool = True, kv_parallel: bool = True, use_flex_attention: bool = False, force_flex_attention: bool = False
) -> None:
    """For programs that branch on `is_fused_na_enabled`. The modules here do not."""
    _settings.fused = bool(mode)
    use_kv_parallelism_in_fused_na(mode and kv_parallel)


def is_fused_na_enabled() -> bool:
    return _settings.fused


use_fna, is_fna_enabled = use_fused_na, is_fused_na_enabled


def use_autotuner(
    forward_pass: bool | None = None,
    backward_pass: bool | None = None,
    thorough_mode_forward: bool | None = None,
    thorough_mode_backward: bool | None = None,
    warmup_steps_forward: int | None = None,
    warmup_steps_backward: int | None = None,
    steps_forward: int | None = None,
    steps_backward: int | None = None,
) -> None:
    """None leaves a setting as it is."""
    for name, mode in (
        ("tune_forward", forward_pass),
        ("tune_backward", backward_pass),
        ("thorough_forward", thorough_mode_forward),
        ("thorough_backward", thorough_mode_backward),
    ):
        if mode is not None:
            setattr(_settings, name, bool(mode))


def is_autotuner_enabled() -> bool:
    return _settings.tune_forward or _settings.tune_backward


def is_autotuner_enabled_for_forward() -> bool:
    return _settings.tune_forward


def is_autotuner_enabled_for_backward() -> bool:
    return _settings.tune_backward


def is_autotuner_thorough_for_forward() -> bool:
    return _settings.thorough_forward


def is_autotuner_thorough_for_backward() -> bool:
    return _settings.thorough_backward


def use_tiled_na(mode: bool = True) -> None:
    _settings.tiled = bool(mode)


def is_tiled_na_enabled() -> bool:
    return _settings.tiled


def use_gemm_na(mode: bool = True) -> None:
    _settings.gemm = bool(mode)


def is_gemm_na_enabled() -> bool:
    return _settings.gemm


def use_tf32_in_gemm_na(mode: bool = True) -> None:
    _settings.tf32_in_gemm = bool(mode)


def is_tf32_in_gemm_na_enabled() -> bool:
    return _settings.tf32_in_gemm


enable_fused_na, disable_fused_na = partial(use_fused_na, True), partial(use_fused_na, False)
enable_autotuner = partial(use_autotuner, True, True)
disable_autotuner = partial(use_autotuner, False, False, False, False)
enable_tiled_na, disable_tiled_na = partial(use_tiled_na, True), partial(use_tiled_na, False)
enable_gemm_na, disable_gemm_na = partial(use_gemm_na, True), partial(use_gemm_na, False)
enable_tf32, disable_tf32 = partial(use_tf32_in_gemm_na, True), partial(use_tf32_in_gemm_na, False)
