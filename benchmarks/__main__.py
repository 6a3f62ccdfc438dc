"""Run every benchmark, or those named: `python -m benchmarks linear nonlinear.hmm`."""

import importlib
import sys

import jax

from benchmarks.timing import ROWS

jax.config.update("jax_enable_x64", True)
print("| Workload | dynx | Peer | Peer's time | Ratio | Target | dynx's first call |\n|---|--:|---|--:|--:|--:|--:|")
for name in sys.argv[1:] or [
    "defaults",
    "fits",
    "guided",
    "iterated_filtering",
    "linear",
    "time_series",
    "nonlinear",
    "particles",
    "ode",
    "stiff",
    "doses",
    "paths",
    "control",
    "startup",
    "work_precision",
    "ablations",
]:
    module, _, function = name.partition(".")
    getattr(importlib.import_module(f"benchmarks.{module}"), function or "main")()
print(f"\n{sum('missed' in row for row in ROWS)} of {len(ROWS)} rows missed their target.")
