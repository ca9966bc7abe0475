"""Checks and times rollflow on this machine's GPU: python3 report.py [FOLDER]

It runs from the package that tools/gpu-report makes, ends within ten minutes, and leaves
report.txt and check.json in FOLDER. The exit status is 1 unless every stage ran and passed.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROLLFLOW = str(HERE / "rollflow")
TARGET_RATIO = 1.3


def environment() -> dict[str, str]:
    """Adds the packed wheels, and the CUDA libraries that PyTorch's own wheels bring."""
    libraries = [str(path) for root in sys.path for path in Path(root).glob("nvidia/*/lib")]

    def extended(name: str, paths: list[str]) -> str:
        return os.pathsep.join(filter(None, [os.environ.get(name), *paths]))

    paths = {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": [str(HERE / "python")]}
    return dict(os.environ) | {name: extended(name, more) for name, more in paths.items()}


class Report:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.failures: list[str] = []
        (folder / "report.txt").write_text("")

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.folder / "report.txt").open("a") as file:
            print(text, file=file)

    def run(self, title: str, limit: float, *command: str, show: bool = True) -> str | None:
        """Returns the standard output of a command that succeeded in time."""
        self.say(f"\n== {title}")
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=limit, env=environment()
            )
        except subprocess.TimeoutExpired as late:
            problem = f"{(late.stdout or b'').decode(errors='replace')}stopped after {limit:.0f} s"
        except OSError as error:
            problem = f"not run: {error}"
        else:
            if done.returncode == 0:
                if show:
                    self.say(done.stdout.rstrip())
                return done.stdout
            problem = f"{done.stdout}{done.stderr}exit status {done.returncode}"
        self.say(problem[-8000:])
        self.failures.append(title)
        return None

    def compare(self, ours: Any, theirs: Any) -> None:
        self.say(f"{ours['device']}; {theirs['versions']}")
        for timing in ours["timings"]:
            line = f"{timing['name']:<50} {1e3 * timing['seconds']:9.3f} ms"
            if timing["flops_per_second"]:
                line += f"  {timing['flops_per_second'] / 1e12:.0f} TFLOP/s"
            if timing["bytes_per_second"]:
                line += f"  {timing['bytes_per_second'] / 1e9:.0f} GB/s"
            for stage in ("step", "decode"):
                if timing["name"].startswith(f"SD3.5-medium {stage}") and stage in theirs:
                    ratio = theirs[stage] / timing["seconds"]
                    line += f"  diffusers bf16 {1e3 * theirs[stage]:.1f} ms ({ratio:.2f}×)"
                    if stage == "step" and "without" not in line and ratio < TARGET_RATIO:
                        self.failures.append(f"a step at {TARGET_RATIO} times diffusers' speed")
            self.say(line)


def main(folder: str = ".") -> None:
    report = Report(Path(folder))
    check = (ROLLFLOW, "check", "--device", "cuda")
    # The stages' limits add up to 580 seconds.
    report.run("rollflow check", 50, *check)

    ours = report.run("rollflow's timings", 100, *check, "--bench", "--json", show=False)
    peer = (sys.executable, str(HERE / "peer.py"), str(HERE / "sd3.5-medium.json"))
    theirs = report.run("diffusers' timings", 100, *peer, show=False)
    if ours:
        (report.folder / "check.json").write_text(ours)
        missing = {"versions": "diffusers did not run"}
        report.compare(json.loads(ours), json.loads(theirs.splitlines()[-1]) if theirs else missing)

    sanitizer = shutil.which("compute-sanitizer") or str(
        HERE / "compute-sanitizer/compute-sanitizer"
    )
    # Only memcheck is quick enough for whole models. The libraries' kernels are not ours to race.
    ours_only = ("--kernel-name", "regex=^(attention|conv3x3|group_norm|norm_|sampler_step)")
    for tool, options, scope in (
        ("memcheck", ("--track-stream-ordered-races", "all"), ()),
        ("racecheck", ours_only, ("--kernels-only",)),
        ("synccheck", ours_only, ("--kernels-only",)),
    ):
        # Polling an event, and asking whether a product is supported, are answered with "errors".
        flags = ("--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", *options)
        report.run(f"compute-sanitizer {tool}", 110, sanitizer, *flags, *check, *scope)

    failures = ", ".join(report.failures)
    report.say(f"\nFailed or not run: {failures}" if failures else "\nEvery stage passed.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
