"""Check and time the designs that csrc/cuda/choice.h could prefer, on the suite's device clock, beside the floor.

It compiles the kernels itself, and needs no build. It fails if a design's bytes differ from those of the product's.
"""

import argparse
import ctypes
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import _tool  # noqa: F401
import torch
from any_design import CannotRun, Design, compile_library, design, kernel_with
from torch import Tensor
from workloads import ADAPTIVE, KINDS, LAYOUTS, Case, workload

from hub_kernels.bench import Inputs, clocks
from hub_kernels.bench.machine import card

ELEMENTWISE = ["quantize", "gelu_bias", "silu_mul"]
# These leave threads, slots and strips partly idle, and rows to pad. A norm's batches end inside a strip.
AWKWARD_SHAPES = [(1, 128), (5, 384), (27, 1152), (42, 7168), (9, 16512)]
PRODUCT, FLOOR = "the product's choice", "the floor"
ROUNDS = 4


def large_designs(kind: str) -> Iterator[Design]:
    block_sizes = (128, 256) if kind in ELEMENTWISE else (0,)
    for slots, threads in product((1, 2, 4), block_sizes):
        yield design("Rows", "Plain", slots, threads)
        for lead_kib in (0, 2048, 8192):
            yield design("Rows", "Streaming", slots, threads, lead_kib=lead_kib)
    for variant, slots, depth, lead_kib in product(("Plain", "Streaming"), (1, 2), (4, 8), (0, 24, 4096)):
        yield design("Strips", variant, slots, block_sizes[0], depth, lead_kib)


def small_designs(kind: str) -> Iterator[Design]:
    shapes = [*product(["Rows"], (32, 64, 128)), *product(["Warps"], (128, 256, 512))] if kind in ELEMENTWISE else []
    for (walk, threads), prefetch_own, early_start in product(shapes, (True, False), (True, False)):
        yield design(walk, "Plain", 1, threads, prefetch_own=prefetch_own, early_start=early_start)


def stored_bytes(library: ctypes.CDLL, chosen: Design | None, case: Case, tensors: Inputs) -> list[Tensor]:
    """All the storage of a call's results, padding included."""
    produce = getattr(kernel_with(library, chosen), f"{KINDS[case.kind][0]}_fp8_block128_bf16")
    results = produce(*tensors, scale_layout=case.layout)
    return [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in results]


def checked(
    library: ctypes.CDLL, designs: Sequence[Design], case: Case, tensors: Inputs, wrong: list[str]
) -> list[Design]:
    """The designs that give the product's bytes. Those that give others are added to `wrong`."""
    wanted, right = stored_bytes(library, None, case, tensors), []
    for chosen in designs:
        try:
            found = stored_bytes(library, chosen, case, tensors)
        except CannotRun:
            continue
        if all(map(torch.equal, found, wanted)):
            right.append(chosen)
        else:
            wrong.append(f"{case.name} in {case.dtype}: {chosen}")
    return right


def check_awkward_cases(library: ctypes.CDLL, device: torch.device, wrong: list[str]) -> int:
    """Returns how many calls were right."""
    right = 0
    for index, (kind, (rows, dim), layout) in enumerate(product(KINDS, AWKWARD_SHAPES, LAYOUTS)):
        case = Case(kind, rows, dim, layout, dtype=("bf16", "fp16")[index % 2], batches=3 if kind == ADAPTIVE else 1)
        ((tensors, _, _),) = workload(case, kernel_with(library, None), device).inputs(1)
        x = tensors[0].view(-1, dim)
        x[::4] += 9  # A layer norm takes a second pass over these.
        x[2::11, 5], x[3::11, -1] = math.nan, math.inf
        right += len(checked(library, [*large_designs(kind), *small_designs(kind)], case, tensors, wrong))
    return right


def time_designs(
    library: ctypes.CDLL, designs: Sequence[Design], case: Case, heat: float, wrong: list[str]
) -> dict[str, float]:
    device = torch.device("cuda")
    work = workload(case, kernel_with(library, None), device)
    assert work.floor is not None
    sets = work.inputs(clocks.cold_sets(device, work.bytes))
    work.judge(*sets[0])(work.run(*sets[0]))
    runs = {FLOOR: work.floor, PRODUCT: work.run}
    for chosen in checked(library, designs, case, sets[0][0], wrong):
        runs[str(chosen)] = workload(case, kernel_with(library, chosen), device).run
    return clocks.medians({name: clocks.device_sampler(run, sets)[0] for name, run in runs.items()}, ROUNDS, heat)


def compare(
    library: ctypes.CDLL, designs: Sequence[Design], cases: Sequence[Case], heat: float, wrong: list[str]
) -> None:
    """Prints a column for each case, and first the design whose worst ratio to the floor is the lowest."""
    columns = [time_designs(library, designs, case, heat, wrong) for case in cases]
    names = [name for name in columns[0] if all(name in times for times in columns)]
    print(f"\n| {' | '.join(case.name for case in cases)} | Design |\n|{'--:|' * len(cases)}---|")
    for name in sorted(names, key=lambda name: max(times[name] / times[FLOOR] for times in columns)):
        cells = [f"{times[name]:.2f} ({times[name] / times[FLOOR]:.3f})" for times in columns]
        print(f"| {' | '.join(cells)} | {name} |", flush=True)


def shape(text: str) -> tuple[int, int]:
    rows, dim = map(int, text.split("x"))
    if rows < 1 or dim < 1 or dim % 128 or dim > 65536:
        raise ValueError(text)
    return rows, dim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    large_ops = [kind for kind in KINDS if kind != "residual_rms"]
    parser.add_argument("--large-ops", nargs="*", choices=list(KINDS), default=large_ops)
    parser.add_argument("--small-ops", nargs="*", choices=ELEMENTWISE, default=["quantize", "silu_mul"])
    parser.add_argument("--large", nargs="+", type=shape, default=[(16384, 7168)], metavar="ROWSxDIM")
    parser.add_argument("--small", nargs="+", type=shape, default=[(51, 4096)], metavar="ROWSxDIM")
    parser.add_argument("--heat", type=float, default=0.004, help="seconds before each design's samples")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU")
    device, wrong = torch.device("cuda"), list[str]()
    with tempfile.TemporaryDirectory() as folder:
        library = compile_library(Path(folder), torch.cuda.get_device_capability())
    torch.manual_seed(0)
    print(
        f"{card(device)}\n\n{check_awkward_cases(library, device, wrong)} calls on awkward shapes gave the same bytes."
    )
    print("Each cell has microseconds, and the ratio to the floor.")

    for kind, (rows, dim) in product(args.small_ops, args.small):
        case = Case(kind, rows, dim)
        compare(library, list(small_designs(kind)), [replace(case, served=True), case], args.heat, wrong)
    for kind, (rows, dim) in product(args.large_ops, args.large):
        batches = math.gcd(rows, 4) if kind == ADAPTIVE else 1
        cases = [Case(kind, rows // batches, dim, layout, batches=batches) for layout in ("row", "column")]
        compare(library, list(large_designs(kind)), cases, args.heat, wrong)
    if wrong:
        sys.exit("error: these differ from the product's bytes:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
