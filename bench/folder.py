"""`generate --prompts` against one `rollout` of the same work, each timed as a whole process.

python -m bench.folder BINARY WORK    # only the demo, with a binary that is already built
"""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from bench import model
from bench.harness import ROUNDS, Bench, Run, run, table


class Case(NamedTuple):
    title: str
    source: Path | str
    num_prompts: int
    flags: tuple[str, ...] = ()


DEMO = [
    Case("The demo, 200 prompts", "demo", 200),
    Case("The demo, 50 prompts with 4 samples each", "demo", 50, ("-n", "4")),
]


def race(binary: Path, work: Path, case: Case) -> tuple[Run, Run]:
    prompts, folder = work / "prompts.txt", work / "folder"
    prompts.write_text("\n".join(map(model.numbered_prompt, range(case.num_prompts))))
    flags = ("--prompts", prompts, "--model", case.source, "--seed", 0, *case.flags)
    folders, rollouts = [], []
    for _ in range(ROUNDS):
        shutil.rmtree(folder, ignore_errors=True)
        folders.append(run(binary, "generate", *flags, "-o", folder))
        rollouts.append(run(binary, "rollout", *flags, "--keep", "none", "-o", work / "rollout"))
    return min(folders, key=lambda done: done.seconds), min(rollouts, key=lambda done: done.seconds)


def compare(binary: Path, work: Path, cases: list[Case]) -> None:
    rows = [["", "Folder", "One rollout", "Ratio", "Peak memory of each"]]
    for case in cases:
        folder, rollout = race(binary, work, case)
        times = [f"{done.seconds:.2f} s" for done in (folder, rollout)]
        sizes = f"{folder.peak_bytes / 1e6:.0f} MB; {rollout.peak_bytes / 1e6:.0f} MB"
        rows.append([case.title, *times, f"{folder.seconds / rollout.seconds:.2f}×", sizes])
    table(*rows)


def report(bench: Bench) -> None:
    flags = ("--size", str(model.SIDE), "--steps", "4")
    wide = Case("SD3.5-medium cut to four blocks, 8 prompts", bench.checkpoint(), 8, flags)
    compare(bench.rollflow, bench.work, [*DEMO, wide])


if __name__ == "__main__":
    binary, work = (Path(argument).resolve() for argument in sys.argv[1:])
    work.mkdir(parents=True, exist_ok=True)
    compare(binary, work, DEMO)
