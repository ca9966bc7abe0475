"""Running a contender in a process of its own, and what all parts of the benchmark share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PEER = (sys.executable, "-m", "bench.peer")
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In close races the contenders take turns, since a shared machine's speed changes by the minute.
ROUNDS = 3


@dataclass
class Run:
    output: str
    seconds: float
    peak_bytes: int

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def run(*command: object) -> Run:
    """This process imports no PyTorch, since a child's peak memory starts from its parent's."""
    words = [str(word) for word in command]
    print("running", " ".join(words), file=sys.stderr)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        # Without bytecode, a peer's start would be charged for compiling PyTorch's source.
        variables = os.environ | {"PYTHONPATH": str(ROOT / "python"), "PYTHONDONTWRITEBYTECODE": ""}
        child = subprocess.Popen(words, cwd=ROOT, env=variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(errors.read())
        unit = 1 if sys.platform == "darwin" else 1024
        return Run(output.read(), seconds, usage.ru_maxrss * unit)


def times_beside(ours: float, theirs: Iterable[float]) -> list[str]:
    """Times, each peer's with how many times faster rollflow is."""
    return [f"{ours:.2f} s", *(f"{peer:.2f} s ({peer / ours:.2f}×)" for peer in theirs)]


def sizes_beside(ours: Run, theirs: Iterable[Run]) -> list[str]:
    """Peak memory, each peer's with the share of it that rollflow takes."""
    peak, others = ours.peak_bytes, (peer.peak_bytes for peer in theirs)
    return [
        f"{peak / 1e9:.2f} GB",
        *(f"{other / 1e9:.2f} GB ({peak / other:.2f}×)" for other in others),
    ]


def table(*rows: list[str]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


class Bench:
    def __init__(
        self, work: Path, peers: list[str], models: list[str], sd_cpp: Path | None
    ) -> None:
        self.work, self.peers, self.models, self.sd_cpp = work, peers, models, sd_cpp
        run("cargo", "build", "--release", "--locked", "--workspace")
        target = run("cargo", "metadata", "--no-deps", "--format-version=1").json
        self.rollflow = Path(target["target_directory"]) / "release/rollflow"
        self.helper = self.rollflow.with_name("rollflow-bench")
        cpu = run(self.helper, "peak").json
        print(f"{os.cpu_count()} cores, {cpu['isa']}, bf16 by {cpu['bf16']},", end=" ")
        print(f"f32 FMA peak {cpu['flops'] / 1e9:.0f} GFLOP/s\n")

    def peak(self) -> float:
        """Measured anew each time, since a shared machine's drifts."""
        return float(run(self.helper, "peak").json["flops"])

    def checkpoint(self) -> Path:
        folder = self.work / "sd3.5-medium-4-blocks"
        if not (folder / "vae/diffusion_pytorch_model.safetensors").exists():
            run(sys.executable, "-m", "bench.model", folder)
        return folder

    def demo_steps(self) -> int:
        return int(run(self.rollflow, "inspect", "demo", "--json").json["defaults"]["steps"])
