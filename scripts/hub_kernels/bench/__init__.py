"""The benchmark harness. A kernel's `benchmarks/workloads.py` imports what it needs from here."""

from .workload import Inputs, Workload, WrongResult

__all__ = ["Inputs", "Workload", "WrongResult"]
