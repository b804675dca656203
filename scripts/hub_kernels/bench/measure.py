"""Checking and timing one workload."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import clocks
from .results import Row
from .workload import Clock, Inputs, Workload, WrongResult

# Keys among the peers' names.
OURS, FLOOR = "\0ours", "\0floor"
ARITHMETIC = "\0arithmetic"


class Meter:
    """Measures the workloads of one kernel."""

    def __init__(self, kernel: str, device: torch.device, heat_seconds: float | None = None) -> None:
        self.kernel, self.device = kernel, device
        self.heat_seconds = heat_seconds if device.type == "cuda" else None
        self.kept_bytes = 0  # what the kernel's earlier calls allocated and did not free

    def measure(self, workload: Workload) -> list[Row]:
        on_gpu = self.device.type == "cuda"
        wanted: Sequence[Clock] = workload.clocks if on_gpu else ["call"]
        torch.manual_seed(0)
        sets = workload.inputs(clocks.cold_sets(self.device, workload.bytes) if "device" in wanted else 1)
        judge = workload.judge(*sets[0])
        output, extra_bytes = self._run_once(workload, sets[0])
        row = Row(self.kernel, workload.name, workload.shape, wanted[0], workload.bytes, workload.flops)
        try:
            row = replace(row, error=judge(output), peak_extra_bytes=extra_bytes)
            return [self._time(replace(row, clock=clock), workload, sets, judge) for clock in wanted]
        except WrongResult as wrong:
            return [replace(row, clock=clock, error=None, wrong=str(wrong) or "wrong") for clock in wanted]

    def _run_once(self, workload: Workload, inputs: Inputs) -> tuple[Any, int | None]:
        """The output, and the peak GPU memory beyond inputs and outputs."""
        if self.device.type != "cuda":
            return workload.run(*inputs), None
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        output = workload.run(*inputs)
        given = _storages(inputs)
        before += sum(size for address, size in _storages(output).items() if address not in given)
        extra = self.kept_bytes + max(torch.cuda.max_memory_allocated() - before, 0)
        self.kept_bytes += max(torch.cuda.memory_allocated() - before, 0)
        return output, extra

    def _time(self, row: Row, workload: Workload, sets: Sequence[Inputs], judge: Callable[[Any], float]) -> Row:
        def sampler(function: Callable[..., Any], check: Callable[[Any], object]) -> clocks.Sampler:
            if row.clock == "device":
                sample, output = clocks.device_sampler(function, sets)
            else:
                sample, output = clocks.call_sampler(function, sets[0], self.device), function(*sets[0])
            check(output)
            return sample

        samplers, skipped = {OURS: sampler(workload.run, judge)}, {}
        if workload.floor is not None and row.clock == "device":
            samplers[FLOOR] = sampler(workload.floor, lambda output: None)
        if workload.floor_flops and row.clock == "device":
            samplers[ARITHMETIC] = clocks.arithmetic_sampler(workload.floor_flops, self.device)
        peer_judge = workload.peer_judge(*sets[0]) if workload.peer_judge else judge
        for name, peer in workload.peers.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    samplers[name] = sampler(peer, (lambda output: None) if name in workload.unjudged else peer_judge)
            except Exception as error:  # A peer that cannot run here, or is wrong, is no fault of the kernel's.
                skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        rounds = clocks.DEVICE_ROUNDS if row.clock == "device" else clocks.CALL_ROUNDS
        times = clocks.medians(samplers, rounds, self.heat_seconds)
        floor_us = times.pop(FLOOR, 0.0) + times.pop(ARITHMETIC, 0.0)
        return replace(row, us=times.pop(OURS), floor_us=floor_us or None, peers_us=times, skipped_peers=skipped)


def _storages(tree: Any) -> dict[int, int]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
