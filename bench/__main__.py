"""Runs rollflow and its peers in turn on this machine, and prints their ratios."""

import argparse
import tempfile
from pathlib import Path

from bench import diffusion, folder, grammar, growth, services
from bench.families import DENOISERS
from bench.harness import Bench

PARTS = {
    "model": diffusion.stages,
    "requests": diffusion.whole_requests,
    "denoisers": diffusion.denoisers,
    "bf16": diffusion.bf16,
    "teacache": diffusion.teacache,
    "decoders": diffusion.decoders,
    "full-size": diffusion.full_size,
    "quantized": diffusion.quantized,
    "folder": folder.report,
    "growth": growth.report,
    "language": services.language,
    "grammar": grammar.report,
    "start": services.start,
    "kernels": services.kernels,
    "server": services.server,
    "lifecycle": services.lifecycle,
    "training": services.training,
    "fleet": services.fleet,
}
PEERS = ["f32", "compiled", "bf16", "compiled-bf16"]

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
parser.add_argument("--work", type=Path, help="keeps the cut models, 25 GB, between runs")
parser.add_argument(
    "--peer", action="append", choices=PEERS, help="diffusers, eager or under torch.compile"
)
parser.add_argument(
    "--model", action="append", choices=DENOISERS, help="for denoisers and bf16 (default: all)"
)
parser.add_argument(
    "--sd-cpp", type=Path, help="stable-diffusion.cpp's sd-cli, for full-size and quantized"
)
args = parser.parse_args()
if unknown := set(args.parts) - PARTS.keys():
    parser.error(f"unknown part {unknown.pop()}")
with tempfile.TemporaryDirectory() as scratch:
    work = (args.work or Path(scratch)).resolve()
    work.mkdir(parents=True, exist_ok=True)
    sd_cpp = args.sd_cpp and args.sd_cpp.resolve()
    bench = Bench(work, args.peer or PEERS, args.model or list(DENOISERS), sd_cpp)
    for part in args.parts or PARTS:
        PARTS[part](bench)
