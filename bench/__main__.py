"""Runs rollflow and its peers in turn on this machine, and prints their ratios.

python -m bench [--work FOLDER] [model] [families] [language] [start] [kernels] [server]
                                [lifecycle] [training]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import families, model, serving

ROOT = Path(__file__).parents[1]
PEER = (sys.executable, "-m", "bench.peer")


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
        variables = os.environ | {"PYTHONPATH": str(ROOT / "python")}
        child = subprocess.Popen(words, cwd=ROOT, env=variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(errors.read())
        unit = 1 if sys.platform == "darwin" else 1024
        return Run(output.read(), seconds, usage.ru_maxrss * unit)


def table(*rows: list[str]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")
    print()


class Bench:
    def __init__(self, work: Path) -> None:
        self.work = work
        run("cargo", "build", "--release", "--locked", "--workspace")
        target = run("cargo", "metadata", "--no-deps", "--format-version=1").json
        self.rollflow = Path(target["target_directory"]) / "release/rollflow"
        self.helper = self.rollflow.with_name("rollflow-bench")
        peak = run(self.helper, "peak").json
        self.peak: float = peak["flops"]
        print(
            f"{os.cpu_count()} cores, {peak['isa']}, f32 FMA peak {self.peak / 1e9:.0f} GFLOP/s\n"
        )

    def checkpoint(self) -> Path:
        folder = self.work / "sd3.5-medium-4-blocks"
        if not (folder / "vae/diffusion_pytorch_model.safetensors").exists():
            run(sys.executable, "-m", "bench.model", folder)
        return folder

    def demo_steps(self) -> int:
        return int(run(self.rollflow, "inspect", "demo", "--json").json["defaults"]["steps"])

    def model(self) -> None:
        folder = self.checkpoint()
        request = self.work / "request.json"
        request.write_text(json.dumps(model.REQUEST))
        ours = run(self.helper, "job", folder, request, model.REPEATS)
        peers = {dtype: run(*PEER, "job", folder, dtype) for dtype in ("f32", "bf16")}
        step = min(timings["denoise"] for timings in ours.json) / model.STEPS
        decode = min(timings["decode"] for timings in ours.json) / model.SAMPLES
        memory = ours.peak_bytes

        def against(name: str, seconds: float) -> list[str]:
            theirs = [peer.json[name] for peer in peers.values()]
            return [f"{seconds:.2f} s", *(f"{t:.2f} s ({t / seconds:.2f}×)" for t in theirs)]

        candle = run(self.helper, "candle-mmdit").json["seconds"]
        sizes = (
            f"{p.peak_bytes / 1e9:.2f} GB ({memory / p.peak_bytes:.2f}×)" for p in peers.values()
        )
        table(
            ["", "rollflow", "diffusers f32", "diffusers bf16", "candle-transformers f32"],
            ["Denoiser step", *against("step", step), f"{candle:.2f} s ({candle / step:.2f}×)"],
            ["VAE decode", *against("decode", decode), ""],
            ["Peak memory", f"{memory / 1e9:.2f} GB", *sizes, ""],
        )
        rate = model.denoiser_flops() / step
        print(
            f"The denoiser runs at {rate / 1e9:.0f} GFLOP/s, {rate / self.peak:.0%} of the peak.\n"
        )

    def families(self) -> None:
        peer = (sys.executable, "-m", "bench.families")
        rows = [["", "rollflow", "diffusers f32", "diffusers bf16"]]
        for job, names in (("denoise", families.DENOISERS), ("decode", families.DECODERS)):
            for name in names:
                folder = self.work / name / job
                if not (request := folder / "request.safetensors").exists():
                    run(*peer, "build", name, folder.parent)
                parts = [own.parent.name for own in folder.glob("*/*.safetensors")]
                ours = run(self.helper, "job", folder, request, families.REPEATS, ",".join(parts))
                seconds = min(timings[job] for timings in ours.json) / families.STEPS[job]
                theirs = [run(*peer, job, folder, dtype) for dtype in ("f32", "bf16")]
                times = (f"{own.json:.2f} s ({own.json / seconds:.2f}×)" for own in theirs)
                rows.append([f"{name}, {job}", f"{seconds:.2f} s", *times])
                if job == "decode":
                    peak = ours.peak_bytes
                    sizes = (
                        f"{o.peak_bytes / 1e9:.2f} GB ({peak / o.peak_bytes:.2f}×)" for o in theirs
                    )
                    rows.append(["its peak memory", f"{peak / 1e9:.2f} GB", *sizes])
        table(*rows)

    def language(self) -> None:
        contender = (sys.executable, "-m", "bench.language")
        peers: dict[str, tuple[str, ...]] = {
            f"transformers {dtype}": ("transformers", dtype) for dtype in ("f32", "bf16")
        }
        if shutil.which("llama-batched-bench"):
            peers |= {f"llama.cpp {t}": ("llama.cpp", str(self.work), t) for t in ("f16", "bf16")}
        else:
            print("llama.cpp was skipped: llama-batched-bench is not on the PATH.\n")
        ours = run(*contender, "rollflow", self.rollflow).json
        rows = [["", *(f"Group of {group}" for group in ours)]]
        rows.append(["rollflow", *(f"{seconds:.2f} s" for seconds in ours.values())])
        for name, words in peers.items():
            theirs = run(*contender, *words).json
            rows.append(
                [name, *(f"{t:.2f} s ({t / ours[group]:.2f}×)" for group, t in theirs.items())]
            )
        table(*rows)

    def start(self) -> None:
        picture = self.work / "demo.png"
        commands = (
            (self.rollflow, "generate", model.PROMPT, "-o", picture),
            (*PEER, "demo", ROOT / "assets/demo", self.demo_steps(), picture),
        )
        ours, theirs = (min(run(*command).seconds for _ in range(3)) for command in commands)
        print(f"Start to demo picture: {ours:.3f} s against {theirs:.2f} s", end=" ")
        print(f"for diffusers ({theirs / ours:.0f}×).\n")

    def kernels(self) -> None:
        ours = run(self.helper, "kernels").json
        peers = [run(*PEER, "kernels", dtype).json for dtype in ("f32", "bf16")]
        peers.append(run(self.helper, "candle-kernels").json)
        rows = [["", "rollflow", "of peak", "PyTorch f32", "PyTorch bf16", "stock candle f32"]]
        for name in peers[0]:
            seconds, flops = ours[name]["seconds"], ours[name]["flops"]
            share = f"{flops / seconds / self.peak:.0%}" if flops else ""
            others = (f"{1e3 * p[name]:.3g} ms ({p[name] / seconds:.2f}×)" for p in peers)
            rows.append([name, f"{1e3 * seconds:.3g} ms", share, *others])
        table(*rows)

    def server(self) -> None:
        share = serving.http_share(self.rollflow, self.checkpoint())
        print(f"HTTP adds at most {share:.2%} to a real-width rollout.")
        ours, waits = serving.throughput(self.rollflow)
        loop = (*PEER, "loop", ROOT / "assets/demo", self.demo_steps())
        theirs = max(1 / run(*loop, dtype).json["seconds"] for dtype in ("f32", "bf16"))
        print(f"{serving.CLIENTS} clients get {ours:.1f} demo pictures a second,", end=" ")
        print(f"against {theirs:.1f} for diffusers in a loop ({ours / theirs:.1f}×).")
        print(f"Of {len(waits)} calls to /health, the slowest took {1e3 * max(waits):.1f} ms.\n")

    def lifecycle(self) -> None:
        got = run(sys.executable, "-m", "bench.lifecycle", self.rollflow, self.checkpoint()).json
        copies = {"Wake": got["wake"]} | {f"Sync {way}": own for way, own in got["syncs"].items()}
        rows = ([k, f"{a:.3f} s", f"{b:.3f} s", f"{a / b:.2f}×"] for k, (a, b) in copies.items())
        table(["", "rollflow", "A plain copy", "Ratio"], *rows)
        asleep, awake = got["asleep"], got["awake"]
        print(f"Asleep it holds {asleep / 1e6:.0f} of {awake / 1e6:.0f} MB ({asleep / awake:.1%}).")
        print(f"The first sleep takes {got['first sleep']:.2f} s.")
        print(f"A rank-32 attention adapter adds {got['adapter'] - 1:.1%} to a step.\n")

    def training(self) -> None:
        got = run(sys.executable, "-m", "bench.training", self.rollflow, self.checkpoint()).json
        seconds = got["seconds"]
        times = (f"{own:.2f} s ({own / seconds['rollflow']:.2f}×)" for own in seconds.values())
        table(["", *seconds], ["Rollout phase", *times])
        rows = [["", "Trainer", "Mean drift", "Largest", *(f"Past {c:.0e}" for c in got["clips"])]]
        for case, trainers in got["drifts"].items():
            for name, (mean, most, *shares) in trainers.items():
                rows.append(
                    [case, name, f"{mean:.1e}", f"{most:.1e}", *(f"{s:.0%}" for s in shares)]
                )
        table(*rows)


def main() -> None:
    parts = {
        "model": Bench.model,
        "families": Bench.families,
        "language": Bench.language,
        "start": Bench.start,
        "kernels": Bench.kernels,
        "server": Bench.server,
        "lifecycle": Bench.lifecycle,
        "training": Bench.training,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--work", type=Path, help="keeps the models, 14 GB, between runs")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"unknown part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        work = (args.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        bench = Bench(work)
        for part in args.parts or parts:
            parts[part](bench)


main()
