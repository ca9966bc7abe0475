"""Soaks three servers, which take turns at rounds of mixed clients and mishaps. It needs Linux."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tools.soak.subjects import subjects
from tools.soak.trial import Trial, trial

# From the second quarter of the rounds to the last. The first fills the allocators' pools.
MOST_GROWTH = 1.1
LEAST_ROUNDS = 20


def is_flat(own: Trial) -> bool:
    quarter = len(own.holdings) // 4
    early, late = own.holdings[quarter : 2 * quarter], own.holdings[-quarter:]
    sizes = [median(size for size, _ in part) / 1e6 for part in (early, late)]
    files = [max(count for _, count in part) for part in (early, late)]
    print(f"  {sizes[0]:.1f} to {sizes[1]:.1f} MB, and {files[0]} to {files[1]} open files")
    return sizes[1] <= MOST_GROWTH * sizes[0] and files[1] <= files[0]


parser = argparse.ArgumentParser(prog="python -m tools.soak", description=__doc__)
parser.add_argument("binary", type=Path)
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
    trials = [
        stack.enter_context(trial(args.binary, s, args.seed)) for s in subjects(Path(scratch))
    ]
    end = time.monotonic() + 60 * args.minutes
    while not trials[0].holdings or time.monotonic() < end:
        for own in trials:
            own.round()
    for own in trials:
        print(f"{own.subject.name}:", ", ".join(f"{n} {k}" for k, n in sorted(own.counts.items())))
        if len(own.holdings) < LEAST_ROUNDS:
            print("  too few rounds to judge memory and files")
        elif not is_flat(own):
            sys.exit(f"memory or files grew: {own.holdings}")
