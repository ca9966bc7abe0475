"""Soaks three servers, which take turns at rounds of mixed clients and faults. It needs Linux."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tools.soak.soak import Soak, soaking
from tools.soak.workloads import workloads

# From the second quarter of the rounds to the last. The first fills the allocators' pools.
MAX_GROWTH = 1.1
MIN_ROUNDS = 20


def is_flat(soak: Soak) -> bool:
    quarter = len(soak.usage) // 4
    early, late = soak.usage[quarter : 2 * quarter], soak.usage[-quarter:]
    sizes = [median(size for size, _ in part) / 1e6 for part in (early, late)]
    files = [max(count for _, count in part) for part in (early, late)]
    print(f"  {sizes[0]:.1f} to {sizes[1]:.1f} MB, and {files[0]} to {files[1]} open files")
    return sizes[1] <= MAX_GROWTH * sizes[0] and files[1] <= files[0]


parser = argparse.ArgumentParser(prog="python -m tools.soak", description=__doc__)
parser.add_argument("binary", type=Path)
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
    soaks = [
        stack.enter_context(soaking(args.binary, s, args.seed)) for s in workloads(Path(scratch))
    ]
    end = time.monotonic() + 60 * args.minutes
    while not soaks[0].usage or time.monotonic() < end:
        for soak in soaks:
            soak.round()
    for soak in soaks:
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(soak.counts.items()))
        print(f"{soak.workload.name}: {counts}")
        if len(soak.usage) < MIN_ROUNDS:
            print("  too few rounds to judge memory and files")
        elif not is_flat(soak):
            sys.exit(f"memory or files grew: {soak.usage}")
