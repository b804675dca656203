# Generated from common/compiler.py by `scripts/run sync`. Edit that file, not this one.
"""Compiling a kernel for stated types, and finding its C launcher. Both rely on Triton's internals."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .parameters import Type, leaves_of, same_record

# Triton's C++ imports a submodule of Gluon when it first describes an argument. If another thread is importing Gluon
# just then, Python finds a deadlock and raises. So Gluon is imported here, before any thread can prepare a call.
with suppress(ImportError):  # The portable kernels must outlive this name.
    import_module("triton.experimental.gluon")


class DirectRoute(NamedTuple):
    """A C launcher that takes a kernel's arguments flat, and what Triton's wrapper would pass it, without hooks."""

    launch: Callable[..., None]
    leading: tuple[object, ...]  # What comes between the stream and the kernel's arguments.
    takes_tuple: bool  # Since Triton 3.7, the kernel's arguments are one tuple.


@cache
def compile_kernel(kernel: Any, types: tuple[Any, ...], config: Any, device: torch.device) -> Any:
    """Compile a kernel whose last parameter is `config`, and load it on `device`, which must be the current one.

    `config` is a frozen dataclass. Its fields `warps`, `stages`, `registers` and `dependent_launch` also set those
    options of the compiler, if it has them. With `min_shared_memory`, each block takes at least so many bytes.
    """
    constants: dict[tuple[int, ...], object] = {(len(types),): as_constants(config)}
    attributes = {}

    def declare(kind: Any, path: tuple[int, ...]) -> Any:
        if kind is None:
            constants[path] = None
            return "constexpr"
        if not isinstance(kind, Type):
            return same_record(kind, (declare(field, (*path, index)) for index, field in enumerate(kind)))
        if kind.divisor > 1:
            attributes[path] = [["tt.divisibility", kind.divisor]]
        return kind.name

    signature = dict(zip(kernel.arg_names, (*declare(types, ()), "constexpr")))
    options = {
        "num_warps": getattr(config, "warps", 4),
        "num_stages": getattr(config, "stages", 3),
        "maxnreg": getattr(config, "registers", None),
        "launch_pdl": getattr(config, "dependent_launch", False),
        "enable_fp_fusion": True,  # Triton's default is due to change.
        "sanitize_overflow": False,  # Offsets may wrap around where a mask hides them.
    }
    kernel.create_binder()  # This sets `ASTSource`, which differs between Triton and Gluon.
    compiled = triton.compile(kernel.ASTSource(kernel, signature, constants, attributes), options=options)
    if reserved := getattr(config, "min_shared_memory", 0):
        _reserve_shared_memory(compiled, reserved)
    compiled[1, 1, 1]  # Asking for a runner loads the binary.
    return compiled


def _reserve_shared_memory(compiled: Any, size: int) -> None:
    """Raise the shared memory that a kernel is loaded and launched with. Triton 3.6 has no option for that."""
    metadata = compiled.metadata._replace(shared=max(compiled.metadata.shared, size))
    compiled.metadata = metadata
    compiled.packed_metadata = triton.compiler.make_backend(metadata.target).pack_metadata(metadata)


def as_constants(value: Any) -> Any:
    """Wrap a dataclass's fields, since only then does the compiler take them for constants."""
    if not is_dataclass(value) or isinstance(value, type):
        return value
    return replace(value, **{name: tl.constexpr(as_constants(field)) for name, field in vars(value).items()})


@cache
def direct_route(compiled: Any, types: tuple[Any, ...]) -> DirectRoute | None:
    """Return None for an instrumented kernel, which needs memory that only the wrapper provides."""
    wrapper = compiled.run
    if wrapper.global_scratch_size or wrapper.profile_scratch_size or getattr(wrapper, "gsan_enabled", False):
        return None
    # Triton 3.6 takes over a microsecond to unpack our records, so we make a launcher for their fields alone.
    flat = [kind.name for kind in leaves_of(types) if kind is not None]
    wrapper = type(wrapper)(SimpleNamespace(signature=dict(enumerate(flat))), compiled.metadata)
    head = compiled.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl
    metadata_and_hooks = compiled.packed_metadata, None, None, None
    scratch = None, None
    if hasattr(wrapper, "kernel_signature"):
        leading = *head, *metadata_and_hooks, *scratch, wrapper.arg_annotations, wrapper.kernel_signature
        return DirectRoute(wrapper.launch, leading, takes_tuple=True)
    return DirectRoute(wrapper.launch, (*head, *scratch, *metadata_and_hooks), takes_tuple=False)
