"""The parts of the benchmark for text, start-up, kernels, the server, training and fleets."""

import shutil
import sys
from collections.abc import Sequence

from bench import load, model
from bench.harness import PEER, ROOT, ROUNDS, Bench, run, table


def compare_language(ours: dict[str, Sequence[object]], peers: dict[str, Sequence[object]]) -> None:
    best: dict[str, dict[str, float]] = {}
    for _ in range(ROUNDS):
        for name, words in (ours | peers).items():
            times = run(sys.executable, "-m", "bench.language", *words).json
            best[name] = {key: min(t, best.get(name, times)[key]) for key, t in times.items()}
    rows = [["", *(f"Group of {group}" for group in times)]]
    for name, times in best.items():
        cells = [f"{seconds:.2f} s" for seconds in times.values()]
        if name in ours:
            ratios = (min(best[peer][group] for peer in peers) / t for group, t in times.items())
            cells = [f"{cell} ({ratio:.2f}×)" for cell, ratio in zip(cells, ratios, strict=True)]
        rows.append([name, *cells])
    table(*rows)


def language(bench: Bench) -> None:
    dtypes = ("f32", "bf16")
    ours: dict[str, Sequence[object]] = {
        f"rollflow, computing in {dtype}": ("rollflow", bench.rollflow, dtype) for dtype in dtypes
    }
    if not shutil.which("llama-batched-bench"):
        print("llama-batched-bench is not on the PATH, so the peer is a much slower one.\n")
        return compare_language(ours, {f"transformers {t}": ("transformers", t) for t in dtypes})
    compare_language(
        ours, {f"llama.cpp {t}": ("llama.cpp", bench.work, t) for t in ("f16", "bf16")}
    )
    file = (bench.work, "q8_0")
    compare_language(
        {"rollflow Q8_0": ("rollflow", bench.rollflow, "f32", *file)},
        {"llama.cpp Q8_0": ("llama.cpp", *file)},
    )


def start(bench: Bench) -> None:
    image = bench.work / "demo.png"
    commands = (
        (bench.rollflow, "generate", model.PROMPT, "-o", image),
        (*PEER, "demo", ROOT / "assets/demo", bench.demo_steps(), image),
    )
    ours, theirs = (min(run(*command).seconds for _ in range(3)) for command in commands)
    print(f"Start to demo image: {ours:.3f} s against {theirs:.2f} s", end=" ")
    print(f"for diffusers ({theirs / ours:.0f}×).\n")


def kernels(bench: Bench) -> None:
    ours, peak = run(bench.helper, "kernels").json, bench.peak()
    peers = [run(*PEER, "kernels", dtype).json for dtype in ("f32", "bf16")]
    rows = [["", "rollflow", "of peak", "PyTorch f32", "PyTorch bf16"]]
    for name in peers[0]:
        seconds, flops = ours[name]["seconds"], ours[name]["flops"]
        share = f"{flops / seconds / peak:.0%}" if flops else ""
        others = (f"{1e3 * p[name]:.3g} ms ({p[name] / seconds:.2f}×)" for p in peers)
        rows.append([name, f"{1e3 * seconds:.3g} ms", share, *others])
    table(*rows)


def server(bench: Bench) -> None:
    share = load.http_share(bench.rollflow, bench.checkpoint())
    print(f"HTTP adds at most {share:.2%} to a real-width rollout.")
    ours, waits = load.throughput(bench.rollflow)
    loop = (*PEER, "loop", ROOT / "assets/demo", bench.demo_steps())
    theirs = max(1 / run(*loop, dtype).json["seconds"] for dtype in ("f32", "bf16"))
    print(f"{load.CLIENTS} clients get {ours:.1f} demo images a second,", end=" ")
    print(f"against {theirs:.1f} for diffusers in a loop ({ours / theirs:.1f}×).")
    print(f"Of {len(waits)} calls to /health, the slowest took {1e3 * max(waits):.1f} ms.\n")


def lifecycle(bench: Bench) -> None:
    got = run(sys.executable, "-m", "bench.lifecycle", bench.rollflow, bench.checkpoint()).json
    copies = {"Wake": got["wake"]} | {f"Sync {way}": times for way, times in got["syncs"].items()}
    rows = ([k, f"{a:.3f} s", f"{b:.3f} s", f"{a / b:.2f}×"] for k, (a, b) in copies.items())
    table(["", "rollflow", "A plain copy", "Ratio"], *rows)
    asleep, awake = got["asleep"], got["awake"]
    print(f"Asleep it holds {asleep / 1e6:.0f} of {awake / 1e6:.0f} MB ({asleep / awake:.1%}).")
    print(f"The first sleep takes {got['first sleep']:.2f} s.")
    print(f"A rank-32 attention adapter adds {got['adapter'] - 1:.1%} to a step.\n")


def training(bench: Bench) -> None:
    got = run(sys.executable, "-m", "bench.training", bench.rollflow, bench.checkpoint()).json
    seconds = got["seconds"]
    times = (
        f"{elapsed:.2f} s ({elapsed / seconds['rollflow']:.2f}×)" for elapsed in seconds.values()
    )
    table(["", *seconds], ["Rollout phase", *times])
    table(["", *got["rounds"]], ["A round", *(f"{t:.2f} s" for t in got["rounds"].values())])
    clips = [f"Past {clip:.0e}" for clip in got["clips"]]
    rows = [["", "Trainer", "Mean drift", "Largest", "Policy's error", *clips]]
    for case, trainers in got["drifts"].items():
        for name, (mean, most, error, *shares) in trainers.items():
            figures = [f"{figure:.1e}" for figure in (mean, most, error)]
            rows.append([case, name, *figures, *(f"{share:.0%}" for share in shares)])
    table(*rows)


def fleet(bench: Bench) -> None:
    got = run(sys.executable, "-m", "bench.fleet", bench.rollflow, bench.checkpoint()).json
    rows = [["", "One engine", "A fleet of one", "A fleet of two"]]
    for name, (alone, *fleets) in got["seconds"].items():
        rows.append([name, f"{alone:.2f} s", *(f"{t:.2f} s ({alone / t:.2f}×)" for t in fleets)])
    table(*rows)
    table(["Message", "Bytes"], *([name, f"{size:,}"] for name, size in got["bytes"].items()))
