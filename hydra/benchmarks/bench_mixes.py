"""Check and time one call for a mixed batch on a paged cache, beside the sum of its parts run apart.

The sweep puts one request with a long cache beside decoding requests, and beside a new prompt. The parts of a random
mix are its decoding requests and its prompts. Without a GPU, every length is much smaller.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import _tool
import serving
import torch
from serving import Layout, Request

from hub_kernels.bench.clocks import SHORT_HEAT_SECONDS
from hub_kernels.bench.machine import card
from hub_kernels.bench.measure import Meter
from hub_kernels.bench.results import Row

QUERIES = [1, 2, 4, 8, 16, 17, 32, 64, 100, 128, 256, 512]
LONG_KEYS = 65536
COMPANIES = {"63 decoding": serving.STILL_RUNNING, "a prompt of 2,048": [(2048, 2048)]}
CPU_DIVISOR = 128


class Timer:
    """Measures lists of requests, each only once."""

    def __init__(self, kernel: ModuleType, device: torch.device, layout: Layout) -> None:
        self.kernel = kernel
        self.layout = layout
        self.meter = Meter("hydra", device, heat_seconds=SHORT_HEAT_SECONDS)
        self.rows: dict[tuple[Request, ...], Row] = {}

    def row(self, requests: Sequence[Request]) -> Row:
        key = tuple(requests)
        if key not in self.rows:
            device = self.meter.device
            if device.type != "cuda":
                requests = [_shrunk(request) for request in requests]
            work = serving.workload(self.kernel, requests, device=device, layout=self.layout)
            (self.rows[key],) = self.meter.measure(replace(work, peers={}, floor=None, floor_flops=0))
        row = self.rows[key]
        if row.wrong:
            sys.exit(f"error: {row.shape}: {row.wrong}")
        return row

    def compare(self, label: str, mix: Sequence[Request], parts: Sequence[Sequence[Request]]) -> float:
        """Print a row of the table, and return the time of the mix over that of its parts."""
        whole = self.row(mix)
        times = [self.row(part).us or 0.0 for part in parts]
        ratio = (whole.us or 0.0) / sum(times)
        apart = " + ".join(f"{us:,.1f}" for us in times)
        extra = "-" if whole.peak_extra_bytes is None else f"{whole.peak_extra_bytes / 1e6:.1f}"
        print(f"| {label} | {whole.us:,.1f} | {apart} | {ratio:.2f} | {extra} |", flush=True)
        return ratio


def _shrunk(request: Request) -> Request:
    queries, keys = request
    queries = min(queries, 2 + queries // CPU_DIVISOR)
    return queries, max(queries, keys // CPU_DIVISOR)


def random_mix(seed: int) -> list[Request]:
    """Return up to 128 decoding requests and up to 8 prompts, shuffled. Every order of magnitude is as likely."""
    chance = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** chance.random())

    mix = [(1, between(64, LONG_KEYS)) for _ in range(between(1, 128))]
    for _ in range(between(1, 8)):
        queries = between(2, 2048)
        cached = chance.choice([0, between(256, LONG_KEYS // 2)])
        mix.append((queries, cached + queries))
    chance.shuffle(mix)
    return mix


def sweep(timer: Timer, counts: Sequence[int]) -> list[float]:
    ratios = []
    for name, company in COMPANIES.items():
        _print_titles(f"Queries on {LONG_KEYS:,} keys, beside {name}")
        for queries in counts:
            request = (queries, LONG_KEYS)
            ratios.append(timer.compare(str(queries), [*company, request], parts=[[request], company]))
    return ratios


def mixes(timer: Timer, seeds: Sequence[int]) -> list[float]:
    ratios = []
    _print_titles("Random mix")
    for seed in seeds:
        mix = random_mix(seed)
        decoding = [request for request in mix if request[0] == 1]
        prompts = [request for request in mix if request[0] > 1]
        chunks = ", ".join(f"{queries} on {keys}" for queries, keys in prompts)
        label = f"Seed {seed}: {len(decoding)} decoding on up to {max(decoding)[1]}; {chunks}"
        ratios.append(timer.compare(label, mix, parts=[decoding, prompts]))
    return ratios


def _print_titles(first: str) -> None:
    print(f"\n| {first} | Together, µs | Apart, µs | Ratio | Extra MB |\n|---|--:|--:|--:|--:|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--queries", type=int, nargs="*", default=QUERIES, help="the sweep's counts, or none")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(12), help="those of the random mixes, or none")
    parser.add_argument("--page-size", type=int, default=16, help="0 packs the keys without pages")
    parser.add_argument("--fp8", action="store_true", help="make the cache e4m3")
    arguments = parser.parse_args()
    if not all(1 <= queries <= LONG_KEYS for queries in arguments.queries):
        parser.error(f"--queries must be from 1 to {LONG_KEYS}")
    if not arguments.queries and not arguments.seeds:
        parser.error("--queries and --seeds are both empty")
    if arguments.page_size < 0:
        parser.error("--page-size must not be negative")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layout = serving.PAGED if device.type == "cuda" else serving.SMALL
    layout = layout._replace(
        page_size=arguments.page_size or None,
        cache_dtype=serving.FP8 if arguments.fp8 else serving.DTYPE,
    )
    timer = Timer(_tool.load(arguments.repo), device, layout)
    print(card(device))
    if device.type != "cuda":
        print(f"No GPU found: lengths are about 1/{CPU_DIVISOR} of those shown, and say nothing about GPU speed.")
    ratios = sweep(timer, arguments.queries) if arguments.queries else []
    ratios += mixes(timer, arguments.seeds) if arguments.seeds else []
    print(f"\nThe worst ratio is {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
