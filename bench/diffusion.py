"""The parts of the benchmark that compare diffusion models with diffusers."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from bench import families, model, published, sd_cpp
from bench.harness import PEER, ROUNDS, Bench, Run, run, sizes_beside, table, times_beside
from tools.serving import header

FAMILIES = (sys.executable, "-m", "bench.families")
PUBLISHED = (sys.executable, "-m", "bench.published")
SD_CPP = (sys.executable, "-m", "bench.sd_cpp")


def headings(bench: Bench) -> list[str]:
    return ["", "rollflow", *(f"diffusers {peer}" for peer in bench.peers)]


def job(bench: Bench, request: dict[str, Any], repeats: int) -> Run:
    (file := bench.work / "request.json").write_text(json.dumps(request))
    return run(bench.helper, "job", bench.checkpoint(), file, repeats, "f32")


def share_of_peak(bench: Bench, runs: list[dict[str, float]]) -> str:
    """The last run has its prompt in the cache, so all that it counts is the denoiser's."""
    return f"{runs[-1]['flops'] / min(timings['denoise'] for timings in runs) / bench.peak():.0%}"


def stages(bench: Bench) -> None:
    ours = job(bench, model.REQUEST, model.REPEATS)
    share = share_of_peak(bench, job(bench, model.REQUEST | {"outputs": []}, model.REPEATS).json)
    peers = [run(*PEER, "job", bench.checkpoint(), peer) for peer in bench.peers]
    step = min(timings["denoise"] for timings in ours.json) / model.STEPS
    decode = min(timings["decode"] for timings in ours.json) / model.SAMPLES
    table(
        headings(bench),
        ["Denoiser step", *times_beside(step, (peer.json["step"] for peer in peers))],
        ["VAE decode", *times_beside(decode, (peer.json["decode"] for peer in peers))],
        ["Peak memory", *sizes_beside(ours, peers)],
    )
    print(f"The denoiser runs at {share} of the peak.\n")


def whole_requests(bench: Bench) -> None:
    rows = [headings(bench)]
    for name, request in model.WHOLE.items():
        ours = job(bench, request, 1).json[0]["whole"]
        peers = (run(*PEER, "whole", bench.checkpoint(), name, peer) for peer in bench.peers)
        rows.append([name, *times_beside(ours, (peer.json["seconds"] for peer in peers))])
    table(*rows)


def family(bench: Bench, name: str, stage: str) -> tuple[Path, Path, str]:
    """A cut model's folder, its request, and the components that have weights."""
    folder = bench.work / name / stage
    if not (request := folder / "request.safetensors").exists():
        run(*FAMILIES, "build", name, folder.parent)
    return folder, request, ",".join(file.parent.name for file in folder.glob("*/*.safetensors"))


def time_step(bench: Bench, name: str, dtype: str) -> tuple[float, list[dict[str, float]]]:
    """The seconds of a cut model's quickest step, and the timings of all its runs."""
    folder, request, components = family(bench, name, "denoise")
    runs = run(bench.helper, "job", folder, request, families.REPEATS, dtype, components).json
    return min(timings["denoise"] for timings in runs) / families.STEPS["denoise"], runs


def denoisers(bench: Bench) -> None:
    rows = [[*headings(bench), "Of the peak"]]
    for name in bench.models:
        folder, _, _ = family(bench, name, "denoise")
        seconds, runs = time_step(bench, name, "f32")
        share = share_of_peak(bench, runs)
        peers = (run(*FAMILIES, "denoise", folder, peer).json for peer in bench.peers)
        rows.append([name, *times_beside(seconds, peers), share])
    table(*rows)


def rolled(bench: Bench, request: Path, folder: Path, *flags: object) -> tuple[Run, Path, Any]:
    """A run of the command, the trajectory that it wrote, and that trajectory's timings."""
    made = bench.work / "trajectory.safetensors"
    ours = run(bench.rollflow, "rollout", request, "--model", folder, "-o", made, *flags)
    return ours, made, header(made.read_bytes())["timings"]


def bf16(bench: Bench) -> None:
    rows = [[*headings(bench), "rollflow f32", "rollflow's error", "diffusers bf16's error"]]
    for name in bench.models:
        folder, request, components = family(bench, name, "denoise")
        rounds = [
            [
                time_step(bench, name, "bf16")[0],
                *(run(*FAMILIES, "denoise", folder, peer).json for peer in bench.peers),
                time_step(bench, name, "f32")[0],
            ]
            for _ in range(ROUNDS)
        ]
        ours, *others = map(min, zip(*rounds, strict=True))
        flags = f"--components {components} --compute-dtype bf16 --sde dance --outputs velocities"
        _, made, _ = rolled(bench, request, folder, *flags.split())
        errors = run(sys.executable, "-m", "bench.precision", made, folder).json.values()
        rows.append([name, *times_beside(ours, others), *(f"{e:.1e}" for e in errors)])
    table(*rows)


def teacache(bench: Bench) -> None:
    print(run(sys.executable, "-m", "bench.teacache", bench.rollflow, bench.work).output, end="")


def decoders(bench: Bench) -> None:
    for name in families.DECODERS:
        folder, request, components = family(bench, name, "decode")
        ours, _, timings = rolled(bench, request, folder, "--components", components)
        peers = [run(*FAMILIES, "decode", folder, peer) for peer in bench.peers]
        table(
            headings(bench),
            [f"{name}'s VAE", *times_beside(timings["decode"], (peer.json for peer in peers))],
            ["Its peak memory", *sizes_beside(ours, peers)],
        )


def against_sd_cpp(bench: Bench, folder: Path) -> None:
    tokens = ("--max-sequence-length", sd_cpp.T5_TOKENS)
    _, _, ours = rolled(bench, folder / "request.json", folder, *tokens)
    theirs = run(*SD_CPP, bench.sd_cpp, folder, folder / "denoiser.safetensors").json
    rows = ([stage, *times_beside(ours[stage], [seconds])] for stage, seconds in theirs.items())
    table(["", "rollflow", "stable-diffusion.cpp"], *rows)


def quantized(bench: Bench) -> None:
    """Both programs read one Q8_0 file of SD3.5-medium's whole denoiser."""
    if not bench.sd_cpp:
        print("The quantized part needs --sd-cpp.\n")
        return
    folder = bench.work / "sd3.5-medium-short-t5"
    if not (request := folder / "request.json").exists():
        run(*PUBLISHED, "build", "sd3.5-medium", folder, 1)
    theirs = run(*SD_CPP, bench.sd_cpp, folder, file := folder / "Q8_0.gguf").json["denoise"]
    flags = ("--transformer-path", file, "--max-sequence-length", sd_cpp.T5_TOKENS)
    others = [*folder.glob("text_encoder*/*.safetensors"), *folder.glob("vae/*.safetensors")]
    size = sum(path.stat().st_size for path in [file, *others])
    rows = [["", "rollflow", "stable-diffusion.cpp", "Peak memory over the files' size"]]
    for dtype in ("f32", "bf16"):
        runs = [rolled(bench, request, folder, *flags, "--compute-dtype", dtype) for _ in range(2)]
        ours = min(timings["denoise"] for _, _, timings in runs)
        memory = f"{runs[0][0].peak_bytes / size:.2f}×"
        rows.append([f"Denoising in {dtype}", *times_beside(ours, [theirs]), memory])
    table(*rows)


def full_size(bench: Bench) -> None:
    """Each model is deleted when it has been measured, since together they take 47 GB."""
    rows = [["", "Weights", "Load", "Peak memory", "Encode", "Step", "Decode", *published.COMPARED]]
    for name in published.SIZES:
        folder = bench.work / f"{name}-whole"
        if not (folder / "request.json").exists():
            run(*PUBLISHED, "build", name, folder)
        size = sum(file.stat().st_size for file in folder.glob("*/*.safetensors"))
        ours, made, timings = rolled(bench, folder / "request.json", folder)
        load, step = ours.seconds - sum(timings.values()), timings["denoise"] / published.STEPS
        gaps = run(*PUBLISHED, "compare", folder, made).json
        sizes = [f"{size / 1e9:.1f} GB", f"{load:.1f} s", f"{ours.peak_bytes / 1e9:.1f} GB"]
        times = (f"{seconds:.1f} s" for seconds in (timings["encode"], step, timings["decode"]))
        rows.append([name, *sizes, *times, *(f"{gap:.1e}" for gap in gaps)])
        if bench.sd_cpp and name == "sd3.5-medium":
            against_sd_cpp(bench, folder)
        shutil.rmtree(folder)
    table(*rows)
