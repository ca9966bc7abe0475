"""How time and memory grow with ten times the work, on models so small that overheads show."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import model
from bench.harness import Bench, run, table
from tools.memory_cap import status_bytes
from tools.serving import read_status, serving, wait_until

DEMO = {"prompts": [model.PROMPT], "sde": {}, "cfg_scale": 1}
CLIP = {"prompts": [model.PROMPT], "width": 96, "height": 96, "steps": 1, "cfg_scale": 1}
TWIN = "wan2.1-1.3b"
BUILD_TWIN = (
    "import sys, pathlib, tools.records.twins as t; t.build(sys.argv[1], pathlib.Path(sys.argv[2]))"
)
Measure = Callable[[int], tuple[float, int]]


def rollout(bench: Bench, source: Path | str, request: dict[str, Any]) -> tuple[float, int]:
    (file := bench.work / "request.json").write_text(json.dumps(request))
    done = run(bench.helper, "job", source, file, 3)
    return min(timings["whole"] for timings in done.json), done.peak_bytes


def queue(bench: Bench, count: int) -> tuple[float, int]:
    """The requests all wait in a pause, so that only the server is timed."""
    with serving(bench.rollflow) as served:
        served.http.post("/pause_generation").raise_for_status()
        bodies = ({"prompts": [model.numbered_prompt(index)], "steps": 4} for index in range(count))
        connections = [served.send_raw("/v1/rollouts", DEMO | body) for body in bodies]
        wait_until(lambda: sum(served.load()) == count)
        start = time.perf_counter()
        served.http.post("/continue_generation").raise_for_status()
        for connection in connections:
            with connection:
                assert read_status(connection) == 200
        return time.perf_counter() - start, status_bytes(served, "VmHWM")


def report(bench: Bench) -> None:
    if not (twin := bench.work / "twins" / TWIN).exists():
        run(sys.executable, "-c", BUILD_TWIN, TWIN, twin.parent)
    cases: dict[str, tuple[int, int, Measure]] = {
        "Rows": (40, 400, lambda n: rollout(bench, "demo", DEMO | {"samples_per_prompt": n})),
        "Steps": (100, 1000, lambda n: rollout(bench, "demo", DEMO | {"steps": n})),
        "Frames": (9, 89, lambda n: rollout(bench, twin, CLIP | {"frames": n})),
        "Queue": (80, 800, lambda n: queue(bench, n)),
    }
    rows = [["", "From", "To", "Time", "Peak memory"]]
    for name, (few, many, measure) in cases.items():
        (short, small), (long, large) = measure(few), measure(many)
        times = f"{short:.2f} to {long:.2f} s ({long / short:.1f}×)"
        sizes = f"{small / 1e6:.0f} to {large / 1e6:.0f} MB ({large / small:.1f}×)"
        rows.append([name, str(few), str(many), times, sizes])
    table(*rows)
