"""The producers with a design of the caller's choice, from a library that has every build of the kernels."""

import ctypes
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int64, c_uint32, c_void_p
from functools import partial
from pathlib import Path
from types import ModuleType

import _tool
import torch
from torch import Tensor

from hub_kernels import toolchain

# These three have the order of the enums in problem.h and design.h.
OPS = [
    "quantize",
    "gelu_tanh_bias",
    "silu_mul",
    "layer_norm",
    "rms_norm",
    "residual_add_rms_norm",
    "adaptive_layer_norm",
]
WALKS = ["Rows", "Strips", "Warps", "Counted"]
VARIANTS = ["General", "Plain", "Lean", "Streaming"]

SOURCES = ["csrc/cuda/bf16.cu", "csrc/cuda/fp16.cu", "csrc/cuda/launch.cu", "benchmarks/any_design.cu"]
POISON = 0x55


class CannotRun(Exception):
    """The design does not serve this op or this shape."""


class Design(ctypes.Structure):
    """As in design.h. It prints as C++."""

    _fields_ = (
        *((name, c_uint32) for name in ("walk", "variant", "slots", "threads", "depth", "lead_kib")),
        *((name, c_bool) for name in ("prefetch_own", "early_start")),
    )

    def __str__(self) -> str:
        build = f"{{Walk::k{WALKS[self.walk]}, Variant::k{VARIANTS[self.variant]}, {self.slots}}}"
        rest = self.threads, self.depth, self.lead_kib, self.prefetch_own, self.early_start
        return f"{{{build}, {', '.join(str(field).lower() for field in rest)}}}"


def design(
    walk: str,
    variant: str,
    slots: int,
    threads: int,
    depth: int = 1,
    lead_kib: int = 0,
    prefetch_own: bool = False,
    early_start: bool = True,
) -> Design:
    return Design(
        WALKS.index(walk), VARIANTS.index(variant), slots, threads, depth, lead_kib, prefetch_own, early_start
    )


class Request(ctypes.Structure):
    """As in any_design.cu."""

    _fields_ = (
        *((name, c_void_p) for name in ("first", "second", "weight", "bias", "codes", "sum", "scales")),
        *((name, c_int64) for name in ("vector_stride", "scale_row_stride", "scale_column_stride")),
        *((name, c_uint32) for name in ("op", "fp16", "packed", "rows", "padded_rows", "batch_rows", "groups")),
        *((name, c_uint32) for name in ("sms", "device")),
    )


def compile_library(folder: Path, capability: tuple[int, int]) -> ctypes.CDLL:
    cuda = toolchain.find_cuda()
    nvcc = [str(cuda / "bin/nvcc"), "-ccbin", toolchain.find_cxx(), "-arch=sm_{}{}".format(*capability)]
    flags = ["-O3", "-std=c++17", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC", "-DFP8_EVERY_BUILD"]

    def make_object(source: str) -> Path:
        target = folder / f"{Path(source).stem}.o"
        subprocess.run([*nvcc, *flags, "-c", _tool.KERNEL / source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(make_object, SOURCES))
    subprocess.run([*nvcc, "-shared", f"-L{cuda / 'lib'}", *objects, "-o", folder / "designs.so"], check=True)
    return ctypes.CDLL(str(folder / "designs.so"))


def kernel_with(library: ctypes.CDLL, chosen: Design | None) -> ModuleType:
    """A module with the package's names, for plain calls on contiguous rows. None is the product's own choice."""
    module = ModuleType("designs")
    for op in OPS:
        setattr(module, f"{op}_fp8_block128_bf16", partial(_produce, library, chosen, op))
    return module


def _new_results(like: Tensor, padded_rows: int, layout: str) -> tuple[Tensor, Tensor]:
    """Codes and scales with flat rows, in storage that shows which bytes were written."""
    rows, width = math.prod(like.shape[:-1]), like.shape[-1]
    columns, dtype = (-(-width // 512), torch.int32) if layout == "packed_ue8m0" else (width // 128, torch.float32)
    codes = like.new_full((padded_rows, width), POISON, dtype=torch.uint8).view(torch.float8_e4m3fn)
    scales = like.new_full((padded_rows * columns * 4,), POISON, dtype=torch.uint8).view(dtype)
    return codes[:rows], scales.as_strided((rows, columns), (columns, 1) if layout == "row" else (1, padded_rows))


def _produce(
    library: ctypes.CDLL,
    chosen: Design | None,
    op: str,
    first: Tensor,
    *others: Tensor,
    scale_layout: str,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    rows = padded_rows = math.prod(first.shape[:-1])
    if output is None or scale is None:
        padded_rows += 0 if scale_layout == "row" else -rows % 4
        output, scale = _new_results(first, padded_rows, scale_layout)
    request = Request(
        first=first.data_ptr(),
        codes=output.data_ptr(),
        scales=scale.data_ptr(),
        scale_row_stride=4 * scale.stride(0),
        scale_column_stride=4 * scale.stride(1),
        op=OPS.index(op),
        fp16=first.dtype == torch.float16,
        packed=scale_layout == "packed_ue8m0",
        rows=rows,
        padded_rows=padded_rows,
        batch_rows=first.shape[-2],
        groups=first.shape[-1] // 128,
        sms=torch.cuda.get_device_properties(first.device).multi_processor_count,
        device=first.get_device(),
    )
    roles = {"gelu_tanh_bias": ["bias"], "silu_mul": ["second"], "residual_add_rms_norm": ["second", "weight"]}
    for role, tensor in zip(roles.get(op, ["weight", "bias"]), others, strict=False):
        setattr(request, role, tensor.data_ptr())
    if op == "adaptive_layer_norm":
        request.vector_stride = 2 * others[0].stride(0)
    totals = []
    if op == "residual_add_rms_norm":
        totals.append(torch.zeros_like(first) if residual_out is None else residual_out)
        request.sum = totals[0].data_ptr()

    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    status = library.launch(ctypes.byref(request), None if chosen is None else ctypes.byref(chosen), stream)
    if status == 1:
        raise CannotRun(str(chosen))
    if status:
        raise RuntimeError(f"cannot launch {op} with {chosen}")
    return (*totals, output, scale)
