# Generated from common/tests/offline.py by `scripts/run sync`. Edit that file, not this one.
"""Running the GPU backend with no GPU: Triton compiles for a given target, and launches are recorded, not made.

That takes a process of its own, where Triton's interpreter is off. A kernel's `offline_gpu.py` is that program:

    python offline_gpu.py PACKAGE CAPABILITY SHARED_MEMORY JOB...

If `SAVE_SASS` names a folder, every kernel that is loaded leaves its machine code there, to compare two revisions.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager

from . import PACKAGE
from .barriers import barrier_faults
from .loading import forget_calls, import_package, internal

SHARED_MEMORY = {80: 166912, 86: 101376, 90: 232448, 100: 232448, 120: 101376}
# The C launcher takes this many arguments before the kernel's own.
LEADING = 13


def offline(kernel, capability, *jobs):
    """Run these functions of `offline_gpu.py` for a GPU of this capability, and return their results."""
    tests = Path(__file__).parents[1]
    arguments = [tests / "offline_gpu.py", Path(kernel.__file__).parent, capability, SHARED_MEMORY[capability], *jobs]
    path = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def start(package, capability, shared_memory):
    """Return the package and the driver, which compiles for this target from now on."""
    driver = Driver(int(capability), int(shared_memory))
    triton.runtime.driver.set_active(driver)
    kernel = import_package(Path(package), f"_{PACKAGE}_offline")
    if Path(package, "_common/trust.py").exists():  # Only a package with Gluon kernels has it.
        internal(kernel, "_common.trust")._verdict = True
    internal(kernel, "_common.launcher").direct_route_works = lambda: True
    return kernel, driver


def both_routes(kernel, driver, call):
    """Return what the C launcher gets for each launch of `call`, from Triton's route and from the direct one."""

    def plain(value):
        if isinstance(value, (tuple, list)):
            return [plain(item) for item in value]
        if type(value).__name__ in ("LazyDict", "HookChain"):  # These are for launch hooks, which our route skips.
            return "None"
        return repr(value.data_ptr() if isinstance(value, torch.Tensor) else value)

    @cache
    def nth_allocation(number, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def allocate(*layout):
        allocations.append(nth_allocation(len(allocations), *layout))
        return allocations[-1]

    internal(kernel, "_common.runtime").allocate = allocate  # Both routes then see the same addresses.
    routes = []
    for direct in (False, True):
        internal(kernel, "_common.launcher").direct_route_works = lambda direct=direct: direct
        forget_calls(kernel, setattr)
        allocations = []
        driver.launches.clear()
        call()
        assert any(isinstance(value, torch.Tensor) for value in leaves(driver.launches)) != direct
        routes.append([plain([*launch[:LEADING], *run_time_values(launch[LEADING:])]) for launch in driver.launches])
    return routes


def run_time_values(arguments):
    """Return what reaches the GPU. Triton's route also passes constants, and keeps the records."""
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, (int, float, str, bytes, torch.Tensor))]


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, (tuple, list)) else [value]


def disassemble(cubin_path):
    """Return the instructions by their addresses. That takes a second, so Triton's cache keeps the listing."""
    listings = get_cache_manager(hashlib.sha256(Path(cubin_path).read_bytes()).hexdigest())
    saved = listings.get_file("listing.sass")
    if saved is None:
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin_path]
        saved = listings.put(subprocess.check_output(command), "listing.sass")
    listing = Path(saved).read_text()
    return {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?;)", listing)}


def stray_atomics(instructions):
    """Count the atomics that some threads branch around, and whose warp then comes to a barrier without rejoining."""
    count = 0
    for address in (address for address, text in instructions.items() if "ATOMG" in text):
        nearby = (instructions.get(address - 16 * back, "") for back in range(1, 12))
        branch = next(filter(None, (re.search(r"@.* BRA .*(0x[0-9a-f]+)", text) for text in nearby)), None)
        if branch and (target := int(branch[1], 16)) > address:
            later = (text for place, text in instructions.items() if place >= target)
            count += next((text for text in later if re.search(r"BSYNC|WARPSYNC|BAR\.", text)), "").count("BAR.")
    return count


def spoilt_descriptors(instructions):
    """Count the matrix products whose right factor's descriptor has a high word that does not come from constants.

    That word holds the layout. ptxas 12.8 can leave it unset when tiles of two layouts share their shared memory.
    """
    constant, count = set(), 0
    for text in instructions.values():
        operation, _, operands = re.sub(r"^@\S+ ", "", text).partition(" ")
        if operation.startswith("HGMMA"):
            count += int(re.search(r"gdesc\[UR(\d+)", operands)[1]) + 3 not in constant
        elif written := re.match(r"(?:P\w, )?UR(\d+),(.*)", operands):
            sources = [int(number) for number in re.findall(r"UR(\d+)", written[2])]
            for word in range(2 if ".64" in operation or "WIDE" in operation else 1):
                known = all(source + word * (".64" in operation) in constant for source in sources)
                mark = constant.add if known and not operation.startswith("ULDC") else constant.discard
                mark(int(written[1]) + word)
    return count


def unset_descriptors(instructions):
    """Count the matrix products that some path reaches without having written their descriptors.

    ptxas 12.8 can compute a descriptor inside a loop that may be skipped, and use it after that loop.
    """
    written_before, pending = {0: frozenset()}, [0]
    while pending:
        address = pending.pop()
        guard, operation, operands = re.match(r"(@\S+ )?(\S+) ?(.*)", instructions[address]).groups()
        written = written_before[address]
        if target := re.match(r"(?:P\w, )?UR(\d+),", operands):
            written |= {int(target[1]) + word for word in range(2 if ".64" in operation or "WIDE" in operation else 1)}
        jumps = [int(re.search(r"0x[0-9a-f]+", operands)[0], 16)] if operation.startswith("BRA") else []
        if operation.startswith("BRX"):  # The warps go to their parts, each of which first sets its registers.
            jumps = [place for place, text in instructions.items() if "USETMAXREG" in text]
        ends = operation.startswith(("BRA", "BRX", "EXIT")) and not guard and "," not in operands
        for following in jumps + ([] if ends or address + 16 not in instructions else [address + 16]):
            common = written & written_before.get(following, written)
            if written_before.get(following) != common:
                written_before[following] = common
                pending.append(following)
    count = 0
    for address, written in written_before.items():
        if product := re.search(r"GMMA\S* R\d+, (R\d+, )?gdesc\[UR(\d+)", instructions[address]):
            first = int(product[2])
            count += not written >= set(range(first + 2 * bool(product[1]), first + 4))
    return count


def save_sass(folder, name, cubin_path):
    """Write the instructions alone, without their addresses and encodings, to the next free file for this name."""
    folder.mkdir(parents=True, exist_ok=True)
    number = len(list(folder.glob(f"{name}-*.sass")))
    instructions = disassemble(cubin_path).values()
    (folder / f"{name}-{number:02}.sass").write_text("\n".join(instructions) + "\n")


class Driver:
    """Keeps Triton's own Python launcher, and replaces the C functions beneath it."""

    launcher_cls = nvidia.CudaLauncher
    looks_for_strays = False  # That takes a disassembly of each kernel that has an atomic.

    def __init__(self, capability, shared_memory):
        self.capability, self.loaded, self.launches = capability, [], []
        self.utils = SimpleNamespace(
            launch=lambda *arguments: self.launches.append(arguments),
            load_binary=self.load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": shared_memory},
            build_signature_metadata=lambda types: repr(types).encode(),
            fill_tma_descriptor=lambda *arguments: "tensor map",
            fill_tma_descriptor_tiled=lambda *arguments: "tensor map",
        )
        nvidia.compile_module_from_src = lambda **source: self.utils
        nvidia.library_dirs = list
        nvidia.PyKernelArg = SimpleNamespace
        load = triton.compiler.CompiledKernel._init_handles

        def load_and_inspect(compiled):
            fresh = compiled.module is None
            load(compiled)
            if fresh:
                self.inspect(compiled)

        triton.compiler.CompiledKernel._init_handles = load_and_inspect

    def load_binary(self, name, cubin, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
            if folder := os.environ.get("SAVE_SASS"):
                save_sass(Path(folder), name, file.name)
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
        self.loaded.append({"name": name, "shared": shared, "spilled": spilled, "stray_atomics": None})
        return 1, 2, 0, 0, 1024

    def inspect(self, compiled):
        if self.looks_for_strays and "atom." in compiled.asm["ptx"]:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                Path(file.name).write_bytes(compiled.asm["cubin"])
                instructions = disassemble(file.name)
            self.loaded[-1]["stray_atomics"] = stray_atomics(instructions)
            self.loaded[-1]["spoilt_descriptors"] = spoilt_descriptors(instructions)
            self.loaded[-1]["unset_descriptors"] = unset_descriptors(instructions)
        if compiled.src.language is Language.GLUON:
            self.loaded[-1]["barriers"], self.loaded[-1]["barrier_faults"] = barrier_faults(compiled)

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0
