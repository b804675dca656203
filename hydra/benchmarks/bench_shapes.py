"""Check and time hydra on shapes around the suite's, and print the range of its device time over cuDNN's."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import _tool
import torch
from workloads import DTYPE, Case, workload

from hub_kernels.bench.clocks import SHORT_HEAT_SECONDS
from hub_kernels.bench.machine import card
from hub_kernels.bench.measure import Meter

PEER = "cuDNN SDPA"
SHORT_CACHES, LARGE_MB = (257, 1025), 200


def decodes(shapes: Iterable[tuple[int, int, int]]) -> list[list[Case]]:
    """For each column, a case of each batch, number of heads and number of KV heads."""
    cases = [Case("decode", batch, heads, 1, kv_heads=kv_heads) for batch, heads, kv_heads in shapes]
    token_bytes = [2 * case.batch * case.kv_heads * case.head_dim * DTYPE.itemsize for case in cases]
    large = [replace(case, keys=LARGE_MB * 10**6 // size) for case, size in zip(cases, token_bytes, strict=True)]
    return [*([replace(case, keys=keys) for case in cases] for keys in SHORT_CACHES), large]


def prefills(*shapes: tuple[int, int]) -> list[list[Case]]:
    """Forward and with backward, a case of each batch and number of tokens."""
    cases = [Case("prefill", batch, 32, tokens, prefill=True) for batch, tokens in shapes]
    return [cases, [replace(case, name="prefill-train", train=True) for case in cases]]


# By the titles of a table's columns, its rows.
TABLES = {
    ("Decoding", *(f"{keys:,} keys" for keys in SHORT_CACHES), f"{LARGE_MB} MB of keys and values"): {
        "Batch 1 to 8": decodes((batch, 32, 8) for batch in (1, 2, 3, 5, 8)),
        "Batch 9 to 13": decodes((batch, 32, 8) for batch in (9, 10, 12, 13)),
        "Batch 15 to 256": decodes((batch, 32, 8) for batch in (15, 19, 27, 33, 50, 100, 256)),
        "12 to 128 heads on 2 to 32, at batch 5 to 40": decodes([(40, 12, 2), (23, 28, 4), (7, 128, 8), (5, 32, 32)]),
        "32 or 64 heads on 1, at batch 19 and 50": decodes([(19, 32, 1), (19, 64, 1), (50, 32, 1), (50, 64, 1)]),
    },
    ("Causal prefill", "Forward", "With backward"): {
        "256 to 512 tokens, at batch 1 to 4": prefills((1, 256), (3, 333), (4, 512)),
        "768 to 4,097 tokens, at batch 1 to 4": prefills((4, 768), (3, 1500), (1, 4097)),
        "200 to 512 tokens, at batch 16 to 100": prefills((100, 200), (32, 256), (16, 512)),
    },
}


def cell(cases: list[Case], kernel: ModuleType, meter: Meter, peer: str = PEER) -> str:
    """The range of the ratios. A case that the peer cannot run is left out, with a note."""
    ratios = []
    for case in cases:
        work = workload(case, kernel, meter.device)
        (row,) = meter.measure(replace(work, peers={peer: work.peers[peer]}, floor=None))
        if row.us is None:
            sys.exit(f"error: {case.name} {row.shape}: {row.wrong}")
        if row.skipped_peers:
            print(f"left out {case.name} {row.shape}: {peer}: {row.skipped_peers[peer]}", file=sys.stderr)
        else:
            ratios.append(row.us / row.peers_us[peer])
    return f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU")
    kernel = _tool.load(arguments.repo)
    meter = Meter("hydra", torch.device("cuda"), heat_seconds=SHORT_HEAT_SECONDS)
    print(card(meter.device))
    for titles, rows in TABLES.items():
        print(f"\n| {' | '.join(titles)} |\n|---|" + "--:|" * (len(titles) - 1))
        for label, columns in rows.items():
            print(f"| {label} |", *(f"{cell(cases, kernel, meter)} |" for cases in columns), flush=True)


if __name__ == "__main__":
    main()
