"""Check and time the producers at other widths and options than the suite's, as multiples of the floor."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import _tool
import torch
from workloads import ADAPTIVE, KINDS, Case, workload

from hub_kernels.bench.clocks import SHORT_HEAT_SECONDS
from hub_kernels.bench.machine import card
from hub_kernels.bench.measure import Meter
from hub_kernels.errors import ToolError
from hub_kernels.load import load_from
from hub_kernels.project import Project

ELEMENTS, DIM = 16384 * 7168, 7168
WIDTHS, WIDEST = (128, 384, 1152, 2048, 4096, 5120, 9216, 16384, 20480, 32768), (40960, 65536)


def columns(kind: str, elements: int) -> dict[str, list[Case]]:
    """An option that the op lacks has no cases."""
    op, _, vectors = KINDS[kind]
    plain = Case(kind, elements // DIM, DIM)
    has_weight = op.endswith("norm") and kind != ADAPTIVE
    number = {"weight_offset": 1.0} if has_weight else {"limit": 2.0} if op == "silu_mul" else {}
    return {
        f"Widths to {WIDTHS[-1]:,}": [Case(kind, elements // dim, dim) for dim in WIDTHS],
        " and ".join(f"{dim:,}" for dim in WIDEST): [Case(kind, elements // dim, dim) for dim in WIDEST],
        "fp16": [replace(plain, dtype="fp16")],
        "fp32 vectors": [replace(plain, vector_dtype="fp32")] if vectors else [],
        "`weight_offset` or `limit`": [replace(plain, options=number)] if number else [],
        "`round_intermediate`": [replace(plain, options={"round_intermediate": True})] if op != "quantize" else [],
    }


def floors(case: Case, kernel: ModuleType, meter: Meter) -> float:
    (row,) = meter.measure(replace(workload(case, kernel, meter.device), peers={}))
    if row.us is None or row.floor_us is None:
        sys.exit(f"error: {case}: {row.wrong}")
    return row.us / row.floor_us


def span(ratios: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end(ratios):.2f}" for end in (min, max) if ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["source", "installed"], default="source")
    parser.add_argument("--artifact", type=Path, help="a build, for --backend installed")
    parser.add_argument("--ops", nargs="+", choices=list(KINDS), default=list(KINDS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU")
    project = Project.open(_tool.KERNEL)
    try:
        kernel = load_from(project, args.backend, args.artifact)
    except ToolError as error:
        sys.exit(f"error: {error}")
    meter = Meter(project.name, torch.device("cuda"), heat_seconds=SHORT_HEAT_SECONDS)
    titles = columns(args.ops[0], ELEMENTS)
    print(f"{card(meter.device)}\n\n| | {' | '.join(titles)} |\n|---|" + "--:|" * len(titles))
    for kind in args.ops:
        cells = [span([floors(case, kernel, meter) for case in cases]) for cases in columns(kind, ELEMENTS).values()]
        print(f"| `{KINDS[kind][0]}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
