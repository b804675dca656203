"""A `ResidentCache`'s device time in µs and GPU memory in MB against the context's length, beside dense decoding."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import _tool
import torch
from caches import HEADS, KV_HEADS, random
from resident import DENSE, filled, workload

from hub_kernels.bench import clocks
from hub_kernels.bench.machine import card
from hub_kernels.bench.measure import Meter

COLUMNS = "Tokens", "Dense", "Resident", "Offload", "Offload, cold", "Copy", "Dense MB", "Resident MB", "Offload MB"
APPENDS, SPARE_TOKENS = 16, 2**19  # in a graph, and for all its replays


def times(kernel: ModuleType, keys: int) -> list[float]:
    meter = Meter("hydra", torch.device("cuda"))
    rows = []
    for mode in ("", "offload", "offload-cold"):
        work = workload(kernel, keys, mode)
        peers = {} if mode else {DENSE: work.peers[DENSE]}
        rows += meter.measure(replace(work, peers=peers, clocks=("device",)))
    for row in rows:
        if row.wrong:
            sys.exit(f"error: {row.workload} at {keys} tokens: {row.wrong}")
    return [rows[0].peers_us[DENSE], *(row.us or 0 for row in rows), rows[2].floor_us or 0]


def megabytes(kernel: ModuleType, keys: int) -> list[float]:
    """The peak while the cache is filled and attended to."""
    q, k, v = random(1, HEADS, 1), random(1, KV_HEADS, keys), random(1, KV_HEADS, keys)
    sizes = [k.nbytes + v.nbytes]
    for offload in (False, True):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        filled(kernel, k, v, offload).attend(q)
        sizes.append(torch.cuda.max_memory_allocated() - before)
    return [size / 1e6 for size in sizes]


def append_time(kernel: ModuleType, tokens: int, offload: bool) -> float:
    cache = filled(kernel, random(1, KV_HEADS, 131072), random(1, KV_HEADS, 131072), offload, SPARE_TOKENS)
    sets = [(random(1, KV_HEADS, tokens), random(1, KV_HEADS, tokens)) for _ in range(APPENDS)]
    cache.attend(random(1, HEADS, 1))
    sampler, _ = clocks.device_sampler(cache.append, sets)
    # Heating would fill the cache, and so small a kernel does not reach the card's power limit.
    time = clocks.medians({"": sampler}, clocks.DEVICE_ROUNDS, heat_seconds=0.0)[""]
    if cache.overflowed.any():
        sys.exit("error: the cache filled up while appending was timed")
    return time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--contexts", type=int, nargs="+", default=[2**n for n in range(13, 21)], metavar="TOKENS")
    arguments = parser.parse_args()
    if any(keys < 4096 or keys % 16 for keys in arguments.contexts):
        parser.error("--contexts must be multiples of 16, and at least the budget of 4096")
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU, with 40 KB for each token of context")
    kernel = _tool.load(arguments.repo)
    print(card(torch.device("cuda")), "\n\n|", " | ".join(COLUMNS), "|\n" + "|--:" * len(COLUMNS) + "|")
    for keys in arguments.contexts:
        print(f"| {keys:,} |", *(f"{x:,.1f} |" for x in (*times(kernel, keys), *megabytes(kernel, keys))), flush=True)
    for tokens in (1, 16):  # Each append of 16 completes a page, which is the most that one token can cost.
        plain, offloaded = (append_time(kernel, tokens, offload) for offload in (False, True))
        print(f"append of {tokens}: {plain:.1f} µs, and {offloaded:.1f} with offload")


if __name__ == "__main__":
    main()
