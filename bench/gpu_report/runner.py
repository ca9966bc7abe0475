"""Running stages, each in a process of its own, and recording their output as it arrives.

Only the standard library is imported here, so that a broken installation still gives a report.
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

# The exit status of a stage that this host cannot run and need not, such as NCCL with one GPU.
NOT_APPLICABLE = 77
MAX_LINES = 400


@dataclass
class Stage:
    name: str
    # Its share of the report's time. It may also use what earlier stages left.
    seconds: float
    command: list[str]


@dataclass
class Outcome:
    name: str
    verdict: str = "unfinished"
    seconds: float = 0
    lines: list[str] = field(default_factory=list)


class Report:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.environment = folder, environment
        self.outcomes: list[Outcome] = []
        (folder / "report.txt").write_text("")

    def write(self, text: str) -> None:
        with (self.folder / "report.txt").open("a", encoding="utf-8") as file:
            print(text, file=file)
        print(text, flush=True)

    def run_all(self, stages: list[Stage]) -> bool:
        """Returns whether every stage that applies passed."""
        deadline = time.monotonic()
        for stage in stages:
            deadline += stage.seconds
            self.run(stage, deadline)
        self.write("\n== Summary")
        for outcome in self.outcomes:
            self.write(f"{outcome.name:<18} {outcome.seconds:6.1f} s  {outcome.verdict}")
        return all(outcome.verdict in ("passed", "not applicable") for outcome in self.outcomes)

    def run(self, stage: Stage, deadline: float) -> None:
        self.write(f"\n== {stage.name}")
        outcome, start = Outcome(stage.name), time.monotonic()
        self.outcomes.append(outcome)
        try:
            outcome.verdict = self.watch(stage, outcome, deadline)
        except OSError as error:
            outcome.verdict = f"not run: {error}"
        outcome.seconds = round(time.monotonic() - start, 1)
        self.write(f"-- {outcome.verdict}, in {outcome.seconds} s")
        outcomes = [asdict(outcome) for outcome in self.outcomes]
        (self.folder / "report.json").write_text(json.dumps(outcomes, indent=1))

    def watch(self, stage: Stage, outcome: Outcome, deadline: float) -> str:
        process = subprocess.Popen(
            stage.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self.environment,
            start_new_session=True,
        )
        reader = threading.Thread(target=self.copy, args=(process.stdout, outcome), daemon=True)
        reader.start()
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            # Its children too, or they would keep the GPU from later stages.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            reader.join(1)
        if status < 0:
            return f"crashed: {signal.strsignal(-status)}"
        return {0: "passed", NOT_APPLICABLE: "not applicable"}.get(
            status, f"failed: status {status}"
        )

    def copy(self, output: IO[bytes], outcome: Outcome) -> None:
        with output:
            for line in output:
                # A sanitizer can find one fault a million times.
                if len(outcome.lines) < MAX_LINES:
                    outcome.lines.append(line.decode(errors="replace").rstrip())
                    self.write(outcome.lines[-1])
