"""The benchmark harness. A kernel's `benchmarks/workloads.py` imports what it needs from here."""

from .workload import Clock, Inputs, Workload, WrongResult, deterministically

__all__ = ["Clock", "Inputs", "Workload", "WrongResult", "deterministically"]
